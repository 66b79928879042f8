"""A convolution's adapter may hold its kernel in a third factor, the core, which can be folded into the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.weights import Plain
from .kinds import Roles

if TYPE_CHECKING:
    import torch

# Each core, the factor on its input side, and the one on its output side if that is stored transposed.
_CORES = {
    "mid": ("down", None),
    "bm": ("b2", None),
    "hada_t1": ("hada_w1_b", "hada_w1_a"),
    "hada_t2": ("hada_w2_b", "hada_w2_a"),
    "lokr_t2": ("lokr_w2_b", "lokr_w2_a"),
}


class _Folded(Plain):
    """An input-side factor with the core multiplied into it, so that it has the kernel's dimensions."""

    def __init__(self, core: Plain, factor: Plain) -> None:
        self._core = core
        self._factor = factor
        self.sources = [core, factor]
        self.shape = (core.rows, factor.columns, *core.shape[2:])
        self.dtype = "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        core = self._core.raw(start, stop).float().view(stop - start, self._factor.rows, -1)
        factor = self._factor.raw(0, self._factor.rows).float()
        return (factor.T @ core).flatten(1)


class _Transposed(Plain):
    def __init__(self, factor: Plain) -> None:
        self._factor = factor
        self.sources = [factor]
        self.shape = (factor.columns, factor.rows)
        self.dtype = factor.dtype

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._factor.raw(0, self._factor.rows).T[start:stop].contiguous()


def without_cores(tensors: Roles) -> dict[str, Plain]:
    """A module's tensors with each core folded in. Raises ValueError(role) for one that does not go with the rest."""
    result = dict(tensors)
    for role, (inward, outward) in _CORES.items():
        if role not in result:
            continue
        core = result.pop(role)
        if inward not in result or core.shape[1:2] != (result[inward].rows,) or not core.numel:
            raise ValueError(role)
        result[inward] = _Folded(core, result[inward])
        if outward in result:
            result[outward] = _Transposed(result[outward])
    return result
