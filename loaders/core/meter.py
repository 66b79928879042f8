"""Measure how far a step moves each weight, from a sample of its rows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from .weights import Described

_SAMPLED_ABOVE = 1 << 20
_STRIDE = 32


def sample(weight: Described, rows: torch.Tensor) -> torch.Tensor:
    """The rows to measure: all of a small weight's, every 32nd of a large one's."""
    return rows[::_STRIDE] if weight.numel > _SAMPLED_ABOVE else rows


class Meter:
    def __init__(self) -> None:
        # By weight, then by stretch of it: the sums of squares, the values seen and the values in all.
        self._sums: dict[str, dict[int, list[float]]] = {}

    def add(self, name: str, size: int, original: torch.Tensor, difference: torch.Tensor, stretch: int = 0) -> None:
        import torch

        sums = self._sums.setdefault(name, {}).setdefault(stretch, [0.0, 0.0, 0.0, size])
        sums[0] += float(torch.linalg.vector_norm(original)) ** 2
        sums[1] += float(torch.linalg.vector_norm(difference)) ** 2
        sums[2] += original.numel()

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    def ratio(self, names: Iterable[str]) -> float:
        """The L2 norm of the difference over that of the weights. Unmeasured names are left out."""
        stretches = [sums for name in names for sums in self._sums.get(name, {}).values() if sums[2]]
        original = sum(squares * size / seen for squares, _, seen, size in stretches)
        difference = sum(squares * size / seen for _, squares, seen, size in stretches)
        ratio = math.sqrt(difference / original) if original else 0.0
        return ratio if math.isfinite(ratio) else 0.0
