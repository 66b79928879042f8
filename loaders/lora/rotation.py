"""OFT and BOFT, which rotate blocks of a weight's rows: once, or in the stages of a butterfly."""

from __future__ import annotations

from collections.abc import Mapping

import torch


def rotations_from(blocks: torch.Tensor, limit: float) -> torch.Tensor:
    """The Cayley transform of each block's skew part, whose norm over all blocks is first held to `limit`."""
    skew = blocks.float() - blocks.float().mT
    if limit > 0:
        skew *= min(1.0, limit / (float(skew.norm()) + 1e-8))
    identity = torch.eye(blocks.shape[-1], device=blocks.device)
    rotations: torch.Tensor = torch.linalg.solve(identity - skew, identity + skew)
    return rotations.contiguous()


def rotated(weight: torch.Tensor, factors: Mapping[str, torch.Tensor], strength: torch.Tensor | float) -> torch.Tensor:
    blocks = factors["oft_blocks"]
    size, columns = blocks.shape[-1], weight.shape[1]
    blocks = torch.lerp(torch.eye(size, device=blocks.device), blocks, strength)
    if blocks.ndim == 3:
        weight = (blocks.mT @ weight.view(-1, size, columns)).view(-1, columns)
    else:
        for number, stage in enumerate(blocks):
            reach = 2**number * size // 2
            interleaved = weight.view(-1, 2, reach, columns).transpose(1, 2).reshape(-1, size, columns)
            weight = (stage @ interleaved).view(-1, reach, 2, columns).transpose(1, 2).reshape(-1, columns)
    if "rescale" in factors:
        weight = weight * (1 + strength * (factors["rescale"].reshape(-1, 1) - 1))
    return weight
