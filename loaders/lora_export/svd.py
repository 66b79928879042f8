"""The best few components of a change: exactly from its factors, or by a randomised SVD of the matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_SEED = 0
_OVERSAMPLING = 16
_MOST_PASSES = 12
_SETTLED = 0.002  # a pass that removes less of the squared error than this is the last
_FULL_SVD_BELOW = 256
NEGLIGIBLE = 1e-5
"""Against the largest singular value. Smaller ones are float32's own error."""


@dataclass(frozen=True)
class Pair:
    """A product whose factors are read when they are needed."""

    rank: int
    read: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    """Up and down, in float32."""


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
        if count >= len(self.energies):
            return self
        return Components(self.up[:, :count].clone(), self.down[:count].clone(), self.energies[:count], self.total)


def joined(pairs: Sequence[Pair], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A sum of products is one product of the factors side by side."""
    ups, downs = zip(*(pair.read() for pair in pairs), strict=True)
    return torch.cat(ups, dim=1).to(device), torch.cat(downs).to(device)


def energy(matrix: torch.Tensor) -> float:
    """By rows, since one float32 sum of millions loses digits."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).double().square().sum())


def _components(left: torch.Tensor, values: torch.Tensor, right: torch.Tensor, rank: int, total: float) -> Components:
    count = min(rank, int((values > NEGLIGIBLE * values[0]).sum()))
    roots = values[:count].sqrt()
    up, down = left[:, :count] * roots, roots[:, None] * right[:count]
    return Components(up.cpu(), down.cpu(), values[:count].cpu().double().square(), total)


def of_product(up: torch.Tensor, down: torch.Tensor, rank: int) -> Components:
    left, left_core = torch.linalg.qr(up)
    right, right_core = torch.linalg.qr(down.T)
    inner_left, values, inner_right = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    return _components(left @ inner_left[:, :rank], values, inner_right[:rank] @ right.T, rank, energy(values))


def of_matrix(matrix: torch.Tensor, rank: int, total: float) -> Components:
    width = rank + max(_OVERSAMPLING, rank // 4)
    if min(matrix.shape) <= max(_FULL_SVD_BELOW, 2 * width):
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return _components(left, values, right, rank, total)
    # Drawn on the CPU, so that every device starts from the same numbers.
    right = torch.randn(matrix.shape[1], width, generator=torch.Generator().manual_seed(_SEED)).to(matrix.device)
    held = 0.0
    for _ in range(_MOST_PASSES):
        left = torch.linalg.qr(matrix @ right).Q
        right, core = torch.linalg.qr((left.T @ matrix).T)
        inner_left, values, inner_right = torch.linalg.svd(core.T)
        earlier, held = held, energy(values[:rank])
        if held - earlier <= max(_SETTLED * (total - held), 1e-6 * total):
            break
    return _components(left @ inner_left[:, :rank], values, inner_right[:rank] @ right.T, rank, total)
