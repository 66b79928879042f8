"""Notice what another node has changed in a live model's own tensors, so that a save does not lose it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ...core import dtypes
from ...core.weights import Computed, Fill, Plain, Reading, Weight, fill_for

_INTEGER_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUM_TOLERANCE = 1e-5
"""How far two devices' sums may differ, as a share of the largest value in the row."""


@dataclass
class LoadRecord:
    """What a loader gave the host, by weight."""

    dtypes: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, dict[str, str]] = field(default_factory=dict)
    """The checksums of the tensors of each weight that was quantised or computed.

    Comparing those with their source is not enough: rounding hides a small edit, and computing a weight again on
    another device can give other values.
    """


def is_read_only(tensor: torch.Tensor) -> bool:
    """True if the tensor is still the host's map of a file under dynamic VRAM, which nobody can write to."""
    return hasattr(tensor.untyped_storage(), "_comfy_tensor_file_slice")


@dataclass(frozen=True)
class _Comparison:
    """Compares a source's rows with a live tensor's, allowing for how they were rounded on their way there."""

    live: Plain
    given_dtype: torch.dtype
    """The type that the loader gave the weight to the host in."""
    on_edit: Callable[[], None]

    def with_edits(self, rows: torch.Tensor, start: int, *, exact: bool) -> torch.Tensor:
        """The source's rows, with each edited one taken from memory. With no edit, it returns `rows` itself."""
        live_rows = self.live.raw(start, start + len(rows)).to(rows.device).contiguous()
        compare = self._unequal if exact else self._far_apart
        differences = compare(rows, live_rows).view(torch.uint8)  # a CPU searches bytes much faster than booleans
        is_edited = differences.any(dim=1, keepdim=True).bool()
        if not is_edited.any():
            return rows
        self.on_edit()
        return torch.where(is_edited, live_rows.float(), rows.float()).to(rows.dtype)

    def _unequal(self, rows: torch.Tensor, live_rows: torch.Tensor) -> torch.Tensor:
        """True where a live value is not the source's, rounded, bit for bit."""
        bits = _INTEGER_BY_SIZE[live_rows.element_size()]  # torch compares no FP8, and finds NaN unequal to itself
        return rows.to(self.given_dtype).to(live_rows.dtype).view(bits) != live_rows.view(bits)

    def _far_apart(self, rows: torch.Tensor, live_rows: torch.Tensor) -> torch.Tensor:
        """True where a live value is more than one rounding step from the source's.

        Sums differ in their last bits between devices, which can move a rounded value by one step.
        """
        given = torch.finfo(self.given_dtype)
        live = torch.finfo(live_rows.dtype)
        relative_step = max(given.eps, live.eps)
        subnormal_step = max(given.smallest_normal * given.eps, live.smallest_normal * live.eps)
        step = rows.abs() * relative_step + subnormal_step
        return (live_rows.float() - rows).abs() > step + _SUM_TOLERANCE * rows.abs().amax(dim=1, keepdim=True)

    def filler(self, from_source: Fill, *, exact: bool) -> Fill:
        def fill(out: torch.Tensor, start: int) -> None:
            from_source(out, start)
            rows = self.with_edits(out, start, exact=exact)
            if rows is not out:
                out.copy_(rows)

        return fill


class _PlainUnlessEdited(Plain):
    def __init__(self, source: Plain, comparison: _Comparison) -> None:
        self._source = source
        self._comparison = comparison
        self.shape = source.shape
        self.dtype = source.dtype
        self.sources = [source]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._comparison.with_edits(self._source.raw(start, stop), start, exact=True)

    def filler(self, reading: Reading) -> Fill:
        # Not by way of raw(), since an edit may be finer than the source's type.
        return self._comparison.filler(reading.of(self._source), exact=True)


class _ComputedUnlessEdited(Computed):
    def __init__(self, source: Weight, comparison: _Comparison, is_intact: Callable[[], bool]) -> None:
        super().__init__(source.shape, [source])
        self._comparison = comparison
        self._is_intact = is_intact

    def filler(self, reading: Reading) -> Fill:
        from_source = reading.of(self.sources[0])
        if self._is_intact():
            return from_source
        return self._comparison.filler(from_source, exact=False)


def unless_edited(
    source: Weight,
    live: Plain,
    given_dtype: str,
    on_edit: Callable[[], None],
    is_intact: Callable[[], bool] = lambda: False,
) -> Weight:
    """The source's values, except in rows that have been edited in memory. `is_intact` may know that none have."""
    comparison = _Comparison(live, dtypes.to_torch(given_dtype), on_edit)
    if isinstance(source, Plain):
        return _PlainUnlessEdited(source, comparison)
    return _ComputedUnlessEdited(source, comparison, is_intact)


def differs(source: Weight, live: Plain, given_dtype: str, rows: int) -> bool:
    """Whether any of a weight's first rows in memory is not its source's."""
    is_edited = False

    def on_edit() -> None:
        nonlocal is_edited
        is_edited = True

    compared = unless_edited(source, live, given_dtype, on_edit)
    if compared.shape and rows < compared.rows:
        compared = compared.slice(0, rows)
    cpu = torch.device("cpu")
    fill = fill_for(compared, cpu)
    for start, stop in compared.spans():  # reading the rows is what compares them
        fill(torch.empty(stop - start, compared.columns, dtype=torch.float32, device=cpu), start)
    return is_edited
