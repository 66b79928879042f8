"""Notice what another node has changed in a live model's own tensors, so that a save does not lose it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from blake3 import blake3

from ...core import dtypes
from ...core.weights import Computed, Fill, Plain, Reading, Weight
from ...files.stored import bytes_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class LoadRecord:
    """What a loader gave the host, by weight."""

    dtypes: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, dict[str, str]] = field(default_factory=dict)
    """Of the tensors of each weight that was quantised or computed.

    Comparing those with their source is not enough: rounding hides a small edit, and computing a weight again on
    another device can give other values.
    """


def is_read_only(tensor: torch.Tensor) -> bool:
    """Whether it is still the host's map of a file under dynamic VRAM, which nobody can write to."""
    return hasattr(tensor.untyped_storage(), "_comfy_tensor_file_slice")


def checksum(tensor: torch.Tensor) -> str:
    return blake3(bytes_of(tensor), max_threads=blake3.AUTO).hexdigest()


@dataclass(frozen=True)
class _Comparison:
    held: Plain
    given_dtype: torch.dtype
    on_edit: Callable[[], None]

    def mended(self, rows: torch.Tensor, start: int, *, exact: bool) -> torch.Tensor:
        """The source's rows, except those in memory that are no longer the source's, rounded."""
        held = self.held.raw(start, start + len(rows)).to(rows.device).contiguous()
        edited = (self._unequal(rows, held) if exact else self._far(rows, held)).any(dim=1, keepdim=True)
        if not edited.any():
            return rows
        self.on_edit()
        return torch.where(edited, held.float(), rows.float()).to(rows.dtype)

    def _unequal(self, rows: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        bits = _INTEGERS[held.element_size()]  # torch compares no FP8, and finds NaN unequal to itself
        return rows.to(self.given_dtype).to(held.dtype).view(bits) != held.view(bits)

    def _far(self, rows: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        """Sums differ in their last bits between devices, which can move a rounded value by one step."""
        types = torch.finfo(self.given_dtype), torch.finfo(held.dtype)
        step = rows.abs() * max(kind.eps for kind in types) + max(kind.smallest_normal * kind.eps for kind in types)
        return (held.float() - rows).abs() > step + 1e-5 * rows.abs().amax(dim=1, keepdim=True)

    def filler(self, from_source: Fill, *, exact: bool) -> Fill:
        def fill(out: torch.Tensor, start: int) -> None:
            from_source(out, start)
            if (mended := self.mended(out, start, exact=exact)) is not out:
                out.copy_(mended)

        return fill


class _PlainUnlessEdited(Plain):
    def __init__(self, source: Plain, comparison: _Comparison) -> None:
        self._source, self._comparison = source, comparison
        self.shape, self.dtype, self.sources = source.shape, source.dtype, [source]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._comparison.mended(self._source.raw(start, stop), start, exact=True)

    def filler(self, reading: Reading) -> Fill:  # an edit may be finer than the source's type
        return self._comparison.filler(reading.of(self._source), exact=True)


class _ComputedUnlessEdited(Computed):
    def __init__(self, source: Weight, comparison: _Comparison, is_intact: Callable[[], bool]) -> None:
        super().__init__(source.shape, [source])
        self._comparison, self._is_intact = comparison, cache(is_intact)

    def filler(self, reading: Reading) -> Fill:
        from_source = reading.of(self.sources[0])
        return from_source if self._is_intact() else self._comparison.filler(from_source, exact=False)


def unless_edited(
    source: Weight,
    held: Plain,
    given_dtype: str,
    on_edit: Callable[[], None],
    is_intact: Callable[[], bool] = lambda: False,
) -> Weight:
    """The source's values, except in rows that have been edited in memory. `is_intact` may know that none have."""
    comparison = _Comparison(held, dtypes.to_torch(given_dtype), on_edit)
    if isinstance(source, Plain):
        return _PlainUnlessEdited(source, comparison)
    return _ComputedUnlessEdited(source, comparison, is_intact)


def differs(source: Weight, held: Plain, given_dtype: str, rows: int) -> bool:
    """Whether any of a weight's first rows in memory is not its source's."""
    edits: list[None] = []
    unless_edited(source, held, given_dtype, lambda: edits.append(None)).slice(0, rows).values(torch.device("cpu"))
    return bool(edits)
