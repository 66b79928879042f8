"""How a checkpoint file stores weights that ComfyUI holds under other keys: renamed, fused or transposed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..core.weights import Computed, Fill, InMemory, Plain, Reading, Weight
from ..quant.quantised import stack

if TYPE_CHECKING:
    import torch


class Joined(NamedTuple):
    """One tensor of a file, in terms of the weights that it holds."""

    keys: tuple[str, ...]
    """One weight, or several of equal size that are stacked by rows."""
    is_transposed: bool = False


Arrangement = Mapping[str, Joined]
"""By the tensor's name in the file."""


def take_apart(tensors: Mapping[str, Weight], arrangement: Arrangement) -> dict[str, Weight]:
    """Return the weights that a file's tensors hold, by key."""
    weights = {}
    for name, joined in arrangement.items():
        tensor = _transposed(tensors[name]) if joined.is_transposed else tensors[name]
        if len(joined.keys) == 1:
            weights[joined.keys[0]] = tensor
            continue
        rows = tensor.rows // len(joined.keys)
        for position, key in enumerate(joined.keys):
            weights[key] = tensor.slice(position * rows, (position + 1) * rows)
    return weights


def put_together(weights: Mapping[str, Weight], arrangement: Arrangement) -> dict[str, Weight]:
    """Return the tensors that a file of these weights has, by name."""
    tensors = {}
    for name, joined in arrangement.items():
        pieces = [weights[key] for key in joined.keys]
        tensor = pieces[0] if len(pieces) == 1 else stack(pieces)
        tensors[name] = _transposed(tensor) if joined.is_transposed else tensor
    return tensors


def _transposed(matrix: Weight) -> Weight:
    """Return a lazy `matrix.T`. Reading any row reads them all."""
    if isinstance(matrix, Plain):
        return _PlainTransposed(matrix)
    return _ComputedTransposed(matrix.shape[::-1], [matrix])


class _PlainTransposed(Plain):
    def __init__(self, matrix: Plain) -> None:
        self._matrix = matrix
        self.shape = matrix.shape[::-1]
        self.dtype = matrix.dtype
        self.sources = [matrix]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._matrix.read().T[start:stop].contiguous()


class _ComputedTransposed(Computed):
    def filler(self, reading: Reading) -> Fill:
        return InMemory(self.sources[0].values(reading.device).T.contiguous()).filler(reading)
