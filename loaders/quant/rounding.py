"""Round float32 values, once, to a plain or a quantised type."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from ..core import dtypes
from ..core.devices import working_bytes
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Plain, Quant, Stored, Weight
from .quantised import Encoded, WritableCodec
from .workspace import Rounding, Workspace


class Rounder(Workspace):
    """Turns the weights of one job into stored tensors, which are rounded when they are read."""

    def __init__(self, source: str, device: torch.device | str, report: Report, *, masks: bool = False) -> None:
        super().__init__(source, device, report, masks=masks)
        self.working_bytes = 0
        """The most memory that any weight so far will take on a GPU. It is 0 while all are only copied."""

    def cast(self, name: str, weight: Weight, dtype: str) -> Stored:
        if isinstance(weight, Plain) and weight.dtype == dtype:
            return weight
        self._plan_for(weight, whole=not isinstance(weight, Plain))
        return _Cast(Rounding(self, name, weight), dtype)

    def quantise(self, name: str, weight: Weight, codec: WritableCodec, quant: Quant) -> Encoded:
        self._plan_for(weight, whole=True)
        data = _EncodedData(Rounding(self, name, weight, quant.rotation), codec)
        return Encoded(data, weight.shape, {suffix: _ScaleOf(data, suffix) for suffix in data.layouts}, quant)

    def _plan_for(self, weight: Weight, *, whole: bool) -> None:
        self.working_bytes = max(self.working_bytes, working_bytes(weight.numel, whole=whole))

    def checked(self, name: str, stored: Stored) -> Stored:
        """The same bytes, refusing NaN and infinity as they pass. Whatever we rounded does that already."""
        return _Finite(self, name, stored) if isinstance(stored, Plain) and stored.dtype in dtypes.FLOATS else stored


class _Finite(Stored):
    def __init__(self, rounder: Rounder, name: str, plain: Plain) -> None:
        self._rounder, self._name, self._plain = rounder, name, plain
        self.shape, self.dtype, self.sources = plain.shape, plain.dtype, [plain]

    def chunks(self) -> Iterator[torch.Tensor]:
        for chunk in self._plain.chunks():
            self._rounder.peak(self._name, chunk, may_be_mask=True)
            yield chunk


class _Cast(Stored):
    def __init__(self, job: Rounding, dtype: str) -> None:
        self._job, self.shape, self.dtype, self.sources = job, job.weight.shape, dtype, [job.weight]

    def chunks(self) -> Iterator[torch.Tensor]:
        return self._job.workspace.run(self._round)

    def _round(self) -> Iterator[torch.Tensor]:
        dtype = dtypes.to_torch(self.dtype)
        for values, peak in self._job.chunks(may_be_mask=isinstance(self._job.weight, Plain)):
            if peak > torch.finfo(dtype).max and not torch.tensor(peak).to(dtype).isfinite():
                raise WeightloomError(
                    f"{self._job.workspace.source} overflows {dtypes.label(self.dtype)} in {self._job.name}, "
                    f"which reaches {peak:.3g}. Choose {'fp32' if self.dtype == 'BF16' else 'bf16 or fp32'}."
                )
            yield values.to(dtype, copy=True)


class _EncodedData(Stored):
    def __init__(self, job: Rounding, codec: WritableCodec) -> None:
        self._job, self._codec = job, codec
        self.shape, self.dtype, self.sources = codec.data_shape(job.weight), codec.dtype, [job.weight]
        self.layouts = {
            suffix: (shape, dtypes.to_torch(dtype)) for suffix, (shape, dtype) in codec.scales_of(job.weight).items()
        }
        # Made now: small tensors that outlive the chunks around them would fragment the heap, block after block.
        self._small = {
            suffix: torch.empty(shape, dtype=dtype, device="cpu")
            for suffix, (shape, dtype) in self.layouts.items()
            if math.prod(shape) <= job.weight.rows
        }
        self._unread: dict[str, torch.Tensor] = {}

    def chunks(self) -> Iterator[torch.Tensor]:
        scales = {
            suffix: self._small[suffix] if suffix in self._small else torch.empty(shape, dtype=dtype, device="cpu")
            for suffix, (shape, dtype) in self.layouts.items()
        }
        # Another device may choose other scales, so it must not carry on from rows that were made for these.
        yield from self._job.workspace.run(lambda: self._codec.encode(self._job, scales), resumable=not scales)
        self._unread = scales

    def take_scale(self, suffix: str) -> torch.Tensor:
        """Those with one for each block are let go, since together they would grow with the model."""
        for _ in () if suffix in self._unread else self.chunks():
            pass
        return self._unread[suffix] if suffix in self._small else self._unread.pop(suffix)


class _ScaleOf(Stored):
    """A by-product of the data, so it costs nothing when it is read afterwards."""

    def __init__(self, data: _EncodedData, suffix: str) -> None:
        self._data, self._suffix = data, suffix
        self.shape, dtype = data.layouts[suffix]
        self.dtype = dtypes.from_torch(dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        yield self._data.take_scale(self._suffix).reshape(self.rows, self.columns)
