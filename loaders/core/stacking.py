"""Weights one above the other, such as q, k and v as qkv."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .weights import Computed, Described, Fill, Plain, Reading, Shape, Weight

if TYPE_CHECKING:
    import torch


def _stacked_shape(pieces: Sequence[Described]) -> Shape:
    rows = sum(piece.rows for piece in pieces)
    return (rows, *pieces[0].shape[1:])


class _Overlap(NamedTuple):
    """The rows of one piece that lie within a range of the stack's rows."""

    piece_index: int
    start: int
    """Counted from the piece's first row, as `stop` is."""
    stop: int
    start_in_range: int


def _overlaps(pieces: Sequence[Described], start: int, stop: int) -> Iterator[_Overlap]:
    """Yield an overlap for each piece that the stack's rows `start` to `stop` touch."""
    piece_start = 0
    for index, piece in enumerate(pieces):
        low = max(start, piece_start)
        high = min(stop, piece_start + piece.rows)
        if low < high:
            yield _Overlap(index, start=low - piece_start, stop=high - piece_start, start_in_range=low - start)
        piece_start += piece.rows


class PlainStack(Plain):
    """A lazy `torch.cat` of plain weights, which must all have the same type."""

    def __init__(self, pieces: Sequence[Plain]) -> None:
        self.shape = _stacked_shape(pieces)
        self.dtype = pieces[0].dtype
        self.sources = pieces
        self._pieces = pieces

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        rows = []
        for overlap in _overlaps(self._pieces, start, stop):
            piece = self._pieces[overlap.piece_index]
            rows.append(piece.raw(overlap.start, overlap.stop))
        return rows[0] if len(rows) == 1 else torch.cat(rows)


class ComputedStack(Computed):
    """A lazy `torch.cat` of any weights."""

    def __init__(self, pieces: Sequence[Weight]) -> None:
        super().__init__(_stacked_shape(pieces), pieces)
        if not self.quant and any(piece.dtype != self.dtype for piece in pieces):
            self.dtype = "F32"  # the only type that holds all of them

    def filler(self, reading: Reading) -> Fill:
        fills = [reading.of(piece) for piece in self.sources]

        def fill(out: torch.Tensor, start: int) -> None:
            for overlap in _overlaps(self.sources, start, start + len(out)):
                fill_piece = fills[overlap.piece_index]
                stop_in_range = overlap.start_in_range + overlap.stop - overlap.start
                fill_piece(out[overlap.start_in_range : stop_in_range], overlap.start)

        return fill
