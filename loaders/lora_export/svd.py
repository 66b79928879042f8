"""The best few components of a change: exactly from its factors, or by a randomised SVD of the matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_SEED = 0
_OVERSAMPLING = 16
_MOST_PASSES = 12
_SETTLED = 0.002  # a pass that removes less of the squared error than this is the last
_SETTLED_OF_TOTAL = 1e-6  # and so is one that gains less than this of the whole change
_FULL_SVD_BELOW = 256
NEGLIGIBLE = 1e-5
"""Singular values below this share of the largest are float32's own error."""


@dataclass(frozen=True)
class Pair:
    """A product whose factors are read when they are needed."""

    rank: int
    read: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    """Returns up and down, in float32."""


@dataclass(frozen=True)
class Components:
    """up @ down, largest first. Each side has the root of each singular value, which is safest in 16 bits."""

    up: torch.Tensor
    down: torch.Tensor
    energies: torch.Tensor
    """The squared singular values."""
    total: float
    """The squared size of the whole change."""

    def first(self, count: int) -> Components:
        """The largest `count` components, copied so that the memory of the rest can be freed."""
        if count >= len(self.energies):
            return self
        return Components(self.up[:, :count].clone(), self.down[:count].clone(), self.energies[:count], self.total)


def joined(pairs: Sequence[Pair], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The up and down of a sum of products: their factors, side by side."""
    ups, downs = zip(*(pair.read() for pair in pairs), strict=True)
    return torch.cat(ups, dim=1).to(device), torch.cat(downs).to(device)


def energy(matrix: torch.Tensor) -> float:
    """The sum of squares. It is taken by rows, since one float32 sum of millions loses digits."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).double().square().sum())


def energy_of_product(up: torch.Tensor, down: torch.Tensor) -> float:
    """The sum of squares of up @ down, without forming it: sum((up.T @ up) * (down @ down.T))."""
    up_gram = (up.T @ up).double()
    down_gram = (down @ down.T).double()
    return float((up_gram * down_gram).sum().clamp_min(0))


def _components(left: torch.Tensor, values: torch.Tensor, right: torch.Tensor, rank: int, total: float) -> Components:
    """The first `rank` components of the SVD left @ diag(values) @ right, less the negligible ones, on the CPU."""
    significant = int((values > NEGLIGIBLE * values[0]).sum())
    count = min(rank, significant)
    roots = values[:count].sqrt()
    up = left[:, :count] * roots
    down = roots[:, None] * right[:count]
    return Components(up.cpu(), down.cpu(), values[:count].cpu().double().square(), total)


def of_product(up: torch.Tensor, down: torch.Tensor, rank: int) -> Components:
    """The largest components of up @ down, exactly, without forming it.

    With up = Q1 @ R1 and down.T = Q2 @ R2, the product is Q1 @ (R1 @ R2.T) @ Q2.T. Only its small middle needs an SVD.
    """
    left, left_core = torch.linalg.qr(up)
    right, right_core = torch.linalg.qr(down.T)
    inner_left, values, inner_right = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    return _components(left @ inner_left[:, :rank], values, inner_right[:rank] @ right.T, rank, energy(values))


def of_matrix(matrix: torch.Tensor, rank: int, total: float) -> Components:
    """The largest components of a matrix whose squared size is `total`. A small one gets a full SVD.

    A large one gets a randomised SVD, by subspace iteration (Halko, Martinsson and Tropp 2011, arXiv:0909.4061). From
    a random `right`, each pass finds an orthonormal `left` for matrix @ right, and a new `right` for matrix.T @ left.
    The matrix is then close to left @ core.T @ right.T, and only the small core needs an SVD.
    """
    width = rank + max(_OVERSAMPLING, rank // 4)
    if min(matrix.shape) <= max(_FULL_SVD_BELOW, 2 * width):
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return _components(left, values, right, rank, total)

    # Drawn on the CPU, so that every device starts from the same numbers.
    generator = torch.Generator().manual_seed(_SEED)
    right = torch.randn(matrix.shape[1], width, generator=generator).to(matrix.device)
    captured = 0.0
    for _ in range(_MOST_PASSES):
        left = torch.linalg.qr(matrix @ right).Q
        right, core = torch.linalg.qr((left.T @ matrix).T)
        inner_left, values, inner_right = torch.linalg.svd(core.T)
        captured_before = captured
        captured = energy(values[:rank])
        squared_error = total - captured
        if captured - captured_before <= max(_SETTLED * squared_error, _SETTLED_OF_TOTAL * total):
            break
    return _components(left @ inner_left[:, :rank], values, inner_right[:rank] @ right.T, rank, total)
