"""How much two LoRAs do the same, from a sample of their changes that comes straight from their factors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..core.weights import Shape
from .formulas import ADDERS
from .kinds import KINDS
from .maths import Factors, grown_shape
from .update import Update

_SAMPLED_VALUES = 1_200_000
"""Of a whole model. For Anima that is some 48 rows by 48 columns of each matrix."""
_MARKED_VALUES = 8
Mark = tuple[int, tuple[float, ...]]


class _Grid(NamedTuple):
    """The rows and columns of one weight that are sampled, and where they lie in a sample."""

    shape: Shape
    rows: range
    columns: range
    offset: int


def grids_for(shapes: Mapping[str, Shape]) -> dict[str, _Grid]:
    """Choose evenly spaced rows and columns of each weight. An odd step keeps to no one place in the heads."""
    side = math.isqrt(_SAMPLED_VALUES // max(1, sum(len(shape) > 1 for shape in shapes.values()))) or 1
    grids, offset = {}, 0
    for name, shape in shapes.items():
        rows, columns = (range(0, size, size // side | 1) for size in (math.prod(shape[:1]), math.prod(shape[1:])))
        grids[name] = _Grid(shape, rows, columns, offset)
        offset += len(rows) * len(columns)
    return grids


def marks_of(tensors: Iterable[object]) -> frozenset[Mark]:
    """What tells some factors from any others: the size and the first few values of each."""
    factors = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.numel() > 1]
    return frozenset((one.numel(), tuple(one.reshape(-1)[:_MARKED_VALUES].tolist())) for one in factors)


class Imprint:
    """What one LoRA does to one model at strength 1, in a form that is small and quick to compare."""

    def __init__(self, changes: Sequence[tuple[Update, Factors]], strength: float, grids: Mapping[str, _Grid]) -> None:
        layers = [marks_of(factors.values()) for _, factors in changes]
        self.marks = [marks for marks in layers if marks and all(any(values) for _, values in marks)]
        """For each layer. An untrained one is left out, since two LoRAs may have started alike."""
        self.all_marks = {mark for marks in self.marks for mark in marks}
        self._sample = torch.zeros(sum(len(grid.rows) * len(grid.columns) for grid in grids.values()))
        self._products: WeakKeyDictionary[Imprint, float] = WeakKeyDictionary()
        self.is_sampled = True
        """False if it has layers whose change depends on the weight, such as OFT's. A DoRA's magnitude is ignored."""
        for update, factors in changes:
            grid = grids[update.slot.weight]
            if KINDS[update.kind].needs_weight or grown_shape(grid.shape, update) != grid.shape:
                self.is_sampled = False
            else:
                self._add(update, factors, update.scale * update.strength / strength, grid)

    def _add(self, update: Update, factors: Factors, gain: float, grid: _Grid) -> None:
        slot, step = update.slot, grid.rows.step
        rows = range(-slot.start % step, slot.rows, step)  # counted from the top of its slot
        columns = len(range(0, slot.columns, grid.columns.step))
        first = (slot.start + rows.start) // step
        place = self._sample[grid.offset :][: len(grid.rows) * len(grid.columns)].view(len(grid.rows), -1)
        values_per_sample = math.prod(grid.shape) / place.numel()
        sampled = _sampled_change(update, factors, rows, grid.columns.step)
        place[first : first + len(rows), :columns].add_(sampled, alpha=gain * math.sqrt(values_per_sample))

    def product_with(self, other: Imprint) -> float:
        """The sum, over all the weights, of the one change times the other."""
        if other not in self._products:
            self._products[other] = other._products[self] = float(self._sample @ other._sample)
        return self._products[other]

    def overlap_with(self, other: Imprint) -> float:
        """The cosine of the two changes: 1 if they are the same, and near 0 if they are unrelated."""
        lengths = math.sqrt(self.product_with(self) * other.product_with(other))
        return self.product_with(other) / lengths if lengths else 0.0


def _sampled_change(update: Update, factors: Factors, rows: range, column_step: int) -> torch.Tensor:
    """Some rows and columns of an update's change, before its scale."""
    chosen = slice(rows.start, None, rows.step)
    if update.kind == "LoRA":
        return factors["up"].flatten(1)[chosen].float() @ factors["down"].flatten(1)[:, ::column_step].float()
    if update.kind == "diff":
        return factors["diff"].reshape(update.slot.rows, -1)[chosen, ::column_step].float()
    add = ADDERS[update.kind]({role: one.float().reshape(len(one), -1) for role, one in factors.items() if one.ndim})
    change = torch.zeros(len(rows), update.slot.columns)
    for position, row in enumerate(rows):
        add(change[position : position + 1], row, 1.0)
    return change[:, ::column_step]
