"""Measure how far a step moves each weight, from a sample of its rows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from .weights import Described

_SAMPLED_ABOVE_ELEMENTS = 1 << 20
_SAMPLE_STRIDE = 32


def sample(weight: Described, rows: torch.Tensor) -> torch.Tensor:
    """Return the rows to measure: all of them for a small weight, and every 32nd for a large one."""
    if weight.numel > _SAMPLED_ABOVE_ELEMENTS:
        return rows[::_SAMPLE_STRIDE]
    return rows


@dataclass
class _Sums:
    """Sums of squares over the sampled values of one stretch of a weight."""

    size: int
    """The number of values in the stretch, sampled or not."""
    sampled: int = 0
    original: float = 0.0
    difference: float = 0.0


class Meter:
    """Adds up, for each weight by name, how large a change is and how large the weight was."""

    def __init__(self) -> None:
        self._sums: dict[str, dict[int, _Sums]] = {}  # by weight, then by stretch

    def add(self, name: str, size: int, original: torch.Tensor, difference: torch.Tensor, stretch: int = 0) -> None:
        """Record some sampled rows of a weight, and the change to them.

        `size` is the number of values that all the samples together stand for. Where runs of a weight's rows are
        changed separately, such as q, k and v in qkv, each has its own `stretch` number and its own size.
        """
        import torch

        stretches = self._sums.setdefault(name, {})
        sums = stretches.setdefault(stretch, _Sums(size))
        sums.original += float(torch.linalg.vector_norm(original)) ** 2
        sums.difference += float(torch.linalg.vector_norm(difference)) ** 2
        sums.sampled += original.numel()

    def take_over(self, other: Meter) -> None:
        """Add the sums of a meter that has measured other weights."""
        self._sums |= other._sums

    @property
    def names(self) -> list[str]:
        """The weights that have been measured."""
        return list(self._sums)

    def squared_size(self, name: str) -> float:
        """Return the sum of a weight's squares, over the stretches that were measured."""
        stretches = self._sums.get(name, {}).values()
        return sum(sums.original * sums.size / sums.sampled for sums in stretches if sums.sampled)

    def ratio(self, names: Iterable[str]) -> float:
        """Return the L2 norm of the difference over that of these weights. Unmeasured names are left out."""
        originals = []
        differences = []
        for name in names:
            for sums in self._sums.get(name, {}).values():
                if sums.sampled:
                    # Scale the sample up to the whole stretch.
                    originals.append(sums.original * sums.size / sums.sampled)
                    differences.append(sums.difference * sums.size / sums.sampled)
        original = sum(originals)
        if not original:
            return 0.0
        ratio = math.sqrt(sum(differences) / original)
        return ratio if math.isfinite(ratio) else 0.0
