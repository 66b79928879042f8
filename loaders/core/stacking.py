"""Weights one above the other, such as q, k and v as qkv."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .weights import Computed, Described, Fill, Plain, Reading, Shape, Weight

if TYPE_CHECKING:
    import torch


def _shape_of(pieces: Sequence[Described]) -> Shape:
    return (sum(piece.rows for piece in pieces), *pieces[0].shape[1:])


def _overlaps(pieces: Sequence[Described], start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """For each piece that these rows touch: its index, its own start and stop row, and where that lands."""
    offset = 0
    for index, piece in enumerate(pieces):
        low, high = max(start, offset), min(stop, offset + piece.rows)
        if low < high:
            yield index, low - offset, high - offset, low - start
        offset += piece.rows


class PlainStack(Plain):
    """Of pieces of one type."""

    def __init__(self, pieces: Sequence[Plain]) -> None:
        self.shape, self.dtype = _shape_of(pieces), pieces[0].dtype
        self.sources = self._pieces = pieces

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        rows = [self._pieces[index].raw(low, high) for index, low, high, _ in _overlaps(self._pieces, start, stop)]
        return rows[0] if len(rows) == 1 else torch.cat(rows)


class ComputedStack(Computed):
    def __init__(self, pieces: Sequence[Weight]) -> None:
        super().__init__(_shape_of(pieces), pieces)
        if not self.quant and any(piece.dtype != self.dtype for piece in pieces):
            self.dtype = "F32"  # the only type that holds all of them

    def filler(self, reading: Reading) -> Fill:
        fills = [reading.of(piece) for piece in self.sources]

        def fill(out: torch.Tensor, start: int) -> None:
            for index, low, high, at in _overlaps(self.sources, start, start + len(out)):
                fills[index](out[at : at + high - low], low)

        return fill
