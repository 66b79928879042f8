"""Round float32 values, once, to a plain or a quantised type."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..core import dtypes
from ..core.devices import cpu_after_failure, usable_device, working_bytes
from ..core.errors import WeightloomError
from ..core.kernels import largest, pieces, rotate, widen
from ..core.meter import Meter
from ..core.report import Report
from ..core.weights import Plain, Quant, Stored, Weight, fill_for
from .quantised import Encoded, WritableCodec


class Rounder:
    """What the weights of one job share: a device, a reused buffer and the measured error."""

    def __init__(self, source: str, device: torch.device | str, report: Report, *, masks: bool = False) -> None:
        self.source, self.device, self.report = source, usable_device(device, report), report
        self.masks = masks
        """Whether a tensor may be an attention mask, in which minus infinity is no damage."""
        self.noise = Meter()
        self.working_bytes = 0
        """The most memory that any weight so far will take on a GPU. It is 0 while all are only copied."""
        self._buffer: torch.Tensor | None = None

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

    def peak(self, name: str, values: torch.Tensor, *, may_be_mask: bool) -> float:
        """The largest magnitude, which must be finite."""
        peak = largest(values)
        if peak == math.inf and self.masks and may_be_mask:
            peak = largest(values.float().masked_fill(values == -math.inf, 0))
        if not math.isfinite(peak):
            raise WeightloomError(
                f"{self.source} gives NaN or infinity in {name}. An input holds those, or a strength is far too high. "
                "Lower the strength, or use another save of that input."
            )
        return peak

    def buffer(self, rows: int, columns: int) -> torch.Tensor:
        """Fresh memory costs more than the arithmetic done in it, so one buffer serves every weight."""
        if self.device.type != "cpu":  # its allocator reuses memory anyway, and a merge must not hold on to any
            return torch.empty((rows, columns), dtype=torch.float32, device=self.device)
        if self._buffer is None or len(self._buffer) < rows * columns:
            self._buffer = None
            self._buffer = torch.empty(rows * columns, dtype=torch.float32, device=self.device)
        return self._buffer[: rows * columns].view(rows, columns)

    def release(self) -> None:
        """Give the buffer back, for a job that outlives its work."""
        self._buffer = None

    def run(self, chunks: Callable[[], Iterator[torch.Tensor]], *, resumable: bool = True) -> Iterator[torch.Tensor]:
        """Yield a weight's chunks on the CPU, and go on there if the GPU runs out of memory.

        It goes on from the row that it had reached if that is `resumable`, and otherwise starts the weight again.
        """
        done = 0
        try:
            made = (chunk.cpu() for chunk in chunks())
            for chunk in made if resumable or self.device.type == "cpu" else list(made):
                yield chunk
                done += len(chunk)
        except RuntimeError as error:
            self.device = cpu_after_failure(error, self.device, self.report)
        else:
            return
        for chunk in chunks():
            if done < len(chunk):
                yield chunk[done:]
            done = max(0, done - len(chunk))


@dataclass(frozen=True)
class Rounding:
    """One weight on its way to being rounded: what a codec's encoder is given."""

    rounder: Rounder
    name: str
    weight: Weight
    rotation: int = 0

    def chunks(
        self, into: torch.Tensor | None = None, *, may_be_mask: bool = False
    ) -> Iterator[tuple[torch.Tensor, float]]:
        """Each chunk in float32, rotated, which the caller may write to; and its largest magnitude before rotation."""
        device = self.rounder.device
        fill = fill_for(self.weight, device)
        for start, stop in self.weight.spans(device):
            values = self.rounder.buffer(stop - start, self.weight.columns) if into is None else into[start:stop]
            fill(values, start)
            peak = self.rounder.peak(self.name, values, may_be_mask=may_be_mask)
            if self.rotation:
                rotate(values, self.rotation)
            yield values, peak

    def pieces(self) -> Iterator[torch.Tensor]:
        return (piece for values, _ in self.chunks() for piece in pieces(values))

    def whole(self) -> tuple[torch.Tensor, float]:
        """For a format whose scale depends on every value."""
        whole = self.rounder.buffer(self.weight.rows, self.weight.columns)
        return whole, max(peak for _, peak in self.chunks(whole))

    def measure(self, original: torch.Tensor, rounded: torch.Tensor, scale: torch.Tensor | float) -> None:
        restored = torch.empty(original.shape, dtype=torch.float32, device=original.device)
        widen(rounded, restored)
        self.rounder.noise.add(self.name, self.weight.numel, original, restored.mul_(scale).sub_(original))

    def measure_blocks(self, original: torch.Tensor, restored: torch.Tensor) -> None:
        self.rounder.noise.add(self.name, self.weight.numel, original, restored.sub_(original))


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
        return self._job.rounder.run(self._round)

    def _round(self) -> Iterator[torch.Tensor]:
        dtype = dtypes.to_torch(self.dtype)
        for values, peak in self._job.chunks(may_be_mask=isinstance(self._job.weight, Plain)):
            if peak > torch.finfo(dtype).max and not torch.tensor(peak).to(dtype).isfinite():
                raise WeightloomError(
                    f"{self._job.rounder.source} overflows {dtypes.label(self.dtype)} in {self._job.name}, "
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
        yield from self._job.rounder.run(lambda: self._codec.encode(self._job, scales), resumable=not scales)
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
