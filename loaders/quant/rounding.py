"""Round float32 values, once, to a plain or a quantised type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch

from ..core import dtypes
from ..core.devices import working_bytes
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Computed, Fill, Plain, Quant, Stored, Weight
from .quantised import Encoded, ScaleLayout, WritableCodec
from .workspace import Rounding, Workspace


class Rounder(Workspace):
    """Turns the weights of one job into stored tensors, which are rounded when they are read."""

    def __init__(self, source: str, device: torch.device | str, report: Report, *, masks: bool = False) -> None:
        super().__init__(source, device, report, masks=masks)
        self.working_bytes = 0
        """The most memory that any weight so far will take on a GPU. It is 0 while all are only copied."""

    def cast(self, name: str, weight: Weight, dtype: str) -> Stored:
        """Return the weight in a plain type. One that is stored in it already keeps its bytes."""
        if isinstance(weight, Plain) and weight.dtype == dtype:
            return weight
        self._plan_for(weight, whole=not isinstance(weight, Plain))
        return _Cast(Rounding(self, name, weight), dtype)

    def quantise(self, name: str, weight: Weight, codec: WritableCodec, quant: Quant) -> Encoded:
        """Return the weight in the codec's format, with its scales."""
        self._plan_for(weight, whole=True)
        data = _EncodedData(Rounding(self, name, weight, quant.rotation), codec)
        scales = {suffix: _ScaleOf(data, suffix) for suffix in data.layouts}
        return Encoded(data, weight.shape, scales, quant)

    def _plan_for(self, weight: Weight, *, whole: bool) -> None:
        self.working_bytes = max(self.working_bytes, working_bytes(weight.numel, whole=whole))

    def checked(self, name: str, stored: Stored) -> Stored:
        """Return the same bytes, searched for NaN and infinity as they pass. Whatever we rounded is already."""
        if isinstance(stored, Plain) and stored.dtype in dtypes.FLOATS:
            return _Searched(self, name, stored)
        return stored


class _Searched(Stored):
    """A tensor that is copied unchanged, and searched for NaN and infinity as it is read."""

    def __init__(self, workspace: Workspace, name: str, plain: Plain) -> None:
        self._workspace = workspace
        self._name = name
        self._plain = plain
        self.shape = plain.shape
        self.dtype = plain.dtype
        self.sources = [plain]

    def chunks(self) -> Iterator[torch.Tensor]:
        for chunk in self._plain.chunks():
            if self.dtype != "BF16" or not chunk.sum().isfinite():  # a sum is quicker than the search for a peak
                self._workspace.peak(self._name, chunk, is_copy=True)
            yield chunk


class _Cast(Stored):
    """A weight that is rounded to a plain type as it is read."""

    def __init__(self, job: Rounding, dtype: str) -> None:
        self._job = job
        self.shape = job.weight.shape
        self.dtype = dtype
        self.sources = [job.weight]

    def chunks(self) -> Iterator[torch.Tensor]:
        fill = self._job.weight.filler_in(self.dtype, use_maps=False)
        return self._job.workspace.run(partial(self._fill_directly, fill) if fill else self._round)

    def read_into(self, memory: torch.Tensor) -> torch.Tensor:
        fill = self._job.weight.filler_in(self.dtype, use_maps=True)
        if not fill:
            return super().read_into(memory)
        out, start = memory.view(self.rows, self.columns), 0
        is_in_place = (self._job.workspace.device, dtypes.to_torch(self.dtype)) == (out.device, out.dtype)
        for rows in self._job.workspace.run(partial(self._fill_directly, fill, out if is_in_place else None)):
            if not is_in_place:
                out[start : start + len(rows)] = rows
            start += len(rows)
        return out.view(self.shape)

    def _fill_directly(self, fill: Fill, into: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        workspace, dtype = self._job.workspace, dtypes.to_torch(self.dtype)
        for start, stop in self.spans(workspace.device):
            if into is None:
                rows = torch.empty((stop - start, self.columns), dtype=dtype, device=workspace.device)
            else:
                rows = into[start:stop]
            fill(rows, start)
            if not rows.sum().isfinite():  # which is quicker than the search for a peak
                workspace.peak(self._job.name, rows, is_copy=False)
            yield rows

    def _round(self) -> Iterator[torch.Tensor]:
        dtype = dtypes.to_torch(self.dtype)
        is_copy = not isinstance(self._job.weight, Computed)
        for values, peak in self._job.chunks(is_copy=is_copy):
            # A value just over the type's largest still rounds down to it.
            if peak > torch.finfo(dtype).max and not torch.tensor(peak).to(dtype).isfinite():
                wider = "fp32" if self.dtype == "BF16" else "bf16 or fp32"
                raise WeightloomError(
                    f"{self._job.workspace.source} overflows {dtypes.label(self.dtype)} in {self._job.name}, "
                    f"which reaches {peak:.3g}. Choose {wider}."
                )
            yield values.to(dtype, copy=True)


class _EncodedData(Stored):
    """A weight that is quantised as it is read. Its scales are made on the way, and kept for `take_scale`."""

    def __init__(self, job: Rounding, codec: WritableCodec) -> None:
        self._job = job
        self._codec = codec
        self.shape = codec.data_shape(job.weight)
        self.dtype = codec.dtype
        self.sources = [job.weight]
        self.layouts = codec.scales_of(job.weight)
        # Made now: small tensors that outlive the chunks around them would fragment the heap, block after block.
        self._small_scales: dict[str, torch.Tensor] = {}
        for suffix, layout in self.layouts.items():
            if math.prod(layout.shape) <= job.weight.rows:
                self._small_scales[suffix] = _empty_scale(layout)
        self._unread_scales: dict[str, torch.Tensor] = {}

    def chunks(self) -> Iterator[torch.Tensor]:
        scales = {}
        for suffix, layout in self.layouts.items():
            if suffix in self._small_scales:
                scales[suffix] = self._small_scales[suffix]
            else:
                scales[suffix] = _empty_scale(layout)
        # Another device may choose other scales, so it must not carry on from rows that were made for these.
        yield from self._job.workspace.run(lambda: self._codec.encode(self._job, scales), resumable=not scales)
        self._unread_scales = scales

    def take_scale(self, suffix: str) -> torch.Tensor:
        """Return one of the scales. Block scales are let go, since together they would grow with the model."""
        if suffix not in self._unread_scales:
            # Scales are made while encoding, so encode first.
            for _ in self.chunks():
                pass
        if suffix in self._small_scales:
            return self._unread_scales[suffix]
        return self._unread_scales.pop(suffix)


def _empty_scale(layout: ScaleLayout) -> torch.Tensor:
    return torch.empty(layout.shape, dtype=dtypes.to_torch(layout.dtype), device="cpu")


class _ScaleOf(Stored):
    """One scale of a weight that we quantise. It is a by-product of the data, so it costs nothing if read after it."""

    def __init__(self, data: _EncodedData, suffix: str) -> None:
        self._data = data
        self._suffix = suffix
        self.shape = data.layouts[suffix].shape
        self.dtype = data.layouts[suffix].dtype

    def chunks(self) -> Iterator[torch.Tensor]:
        yield self._data.take_scale(self._suffix).reshape(self.rows, self.columns)
