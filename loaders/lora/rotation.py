"""OFT and BOFT, which rotate blocks of a weight's rows: once, or in the stages of a butterfly.

OFT: W = R.T @ W, where R is block-diagonal and orthogonal. Qiu et al. 2023, arXiv:2306.07280.
BOFT: W = B_m @ ... @ B_1 @ W, where each B is such a matrix with its rows and columns interleaved, over twice the
reach of the one before. Liu et al. 2023, arXiv:2311.06243.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

_NORM_EPSILON = 1e-8


def rotations_from(blocks: torch.Tensor, limit: float) -> torch.Tensor:
    """Each block's rotation, by the Cayley transform: R = inverse(I - Q) @ (I + Q), where Q = block - block.T.

    The norm of Q over all blocks is first held to `limit`, if that is positive.
    """
    skew = blocks.float() - blocks.float().mT
    if limit > 0:
        skew *= min(1.0, limit / (float(skew.norm()) + _NORM_EPSILON))
    identity = torch.eye(blocks.shape[-1], device=blocks.device)
    rotations: torch.Tensor = torch.linalg.solve(identity - skew, identity + skew)
    return rotations.contiguous()


def rotated(weight: torch.Tensor, factors: Mapping[str, torch.Tensor], strength: torch.Tensor | float) -> torch.Tensor:
    """A rotated copy of a whole matrix. `strength` moves each rotation, and any `rescale`, from the identity."""
    blocks = factors["oft_blocks"]
    size = blocks.shape[-1]
    columns = weight.shape[1]
    blocks = torch.lerp(torch.eye(size, device=blocks.device), blocks, strength)
    if blocks.ndim == 3:  # OFT
        weight = (blocks.mT @ weight.view(-1, size, columns)).view(-1, columns)
    else:  # BOFT, whose first dimension is its stages
        for number, stage in enumerate(blocks):
            reach = 2**number * size // 2
            interleaved = weight.view(-1, 2, reach, columns).transpose(1, 2).reshape(-1, size, columns)
            weight = (stage @ interleaved).view(-1, reach, 2, columns).transpose(1, 2).reshape(-1, columns)
    if "rescale" in factors:
        weight = weight * (1 + strength * (factors["rescale"].reshape(-1, 1) - 1))
    return weight
