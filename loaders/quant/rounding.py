"""Round float32 values, once, to a plain or a quantised type."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.kernels import E4M3_MAX, largest, rotate, widen
from ..core.meter import Meter, sample
from ..core.report import Report
from ..core.weights import Weight
from .quantised import SCALE, Quant, Quantised

if TYPE_CHECKING:
    from ..files.stored import Extent

_SMALLEST_SCALE = 1e-30  # keeps 1 / scale finite for a weight of zeros


class Rounder:
    """What the weights of one job share: a device, a reused buffer and the measured error."""

    def __init__(self, source: str, device: torch.device | str, report: Report, *, masks: bool = False) -> None:
        self.source, self.device, self.report = source, torch.device(device), report
        self.masks = masks
        """Whether a tensor may be an attention mask, in which minus infinity is no damage."""
        self.noise = Meter()
        self._buffer: torch.Tensor | None = None

    def cast(self, name: str, weight: Weight, dtype: str) -> Weight:
        unchanged = weight.exact and not weight.quant and weight.dtype == dtype
        return weight if unchanged else _Cast(self, name, weight, dtype)

    def quantise(self, name: str, weight: Weight, quant: Quant) -> Quantised:
        data = (_Fp8 if quant.is_fp8 else _Int8)(self, name, weight, quant)
        return Quantised(data, {SCALE: _ScaleOf(data)}, quant, self.source)

    def buffer(self, rows: int, columns: int) -> torch.Tensor:
        """Fresh memory costs more than the arithmetic done in it, so one buffer serves every weight."""
        if self.device.type != "cpu":  # its allocator reuses memory anyway, and a merge must not hold on to any
            return torch.empty((rows, columns), dtype=torch.float32, device=self.device)
        if self._buffer is None or len(self._buffer) < rows * columns:
            self._buffer = None
            self._buffer = torch.empty(rows * columns, dtype=torch.float32, device=self.device)
        return self._buffer[: rows * columns].view(rows, columns)

    def run(self, chunks: Callable[[], Iterator[torch.Tensor]]) -> Iterator[torch.Tensor]:
        """Yield a weight's chunks on the CPU, carrying on there if the GPU runs out of memory."""
        done = 0
        try:
            for chunk in chunks():
                yield chunk.cpu()
                done += len(chunk)
        except RuntimeError as error:
            if self.device.type == "cpu" or "out of memory" not in str(error).lower():
                raise
        else:
            return
        self.report.note(f"{self.device} ran out of memory, so the rest was computed on the CPU.")
        self.device = torch.device("cpu")
        for chunk in chunks():
            if done < len(chunk):
                yield chunk[done:]
            done = max(0, done - len(chunk))


def not_finite(source: str, name: str) -> WeightloomError:
    return WeightloomError(
        f"{source} gives NaN or infinity in {name}. One of the inputs is damaged, or a strength is far too high; "
        "download it again or lower the strength."
    )


class Finite(Weight):
    """An unchanged tensor that refuses to pass on NaN or infinity."""

    checked = True

    def __init__(self, source: str, name: str, weight: Weight) -> None:
        self._source, self._name, self._weight = source, name, weight
        self.shape, self.dtype = weight.shape, weight.dtype

    def extents(self) -> list[Extent]:
        return self._weight.extents()

    def chunks(self) -> Iterator[torch.Tensor]:
        for chunk in self._weight.chunks():
            if not math.isfinite(largest(chunk)):
                raise not_finite(self._source, self._name)
            yield chunk


class _Rounded(Weight):
    checked = True

    def __init__(self, rounder: Rounder, name: str, weight: Weight, dtype: str) -> None:
        self._rounder, self._name, self._weight = rounder, name, weight
        self.shape, self.dtype = weight.shape, dtype

    def extents(self) -> list[Extent]:
        return self._weight.extents()

    def chunks(self) -> Iterator[torch.Tensor]:
        return self._rounder.run(self._round)

    def _round(self) -> Iterator[torch.Tensor]:
        raise NotImplementedError

    def _values(self, whole: torch.Tensor | None = None) -> Iterator[tuple[torch.Tensor, float]]:
        """Each chunk in float32, with its largest magnitude; kept in `whole` if that is given."""
        device = self._rounder.device
        fill = self._weight.filler(device)
        for start, stop in self.spans(device):
            values = self._rounder.buffer(stop - start, self.columns) if whole is None else whole[start:stop]
            fill(values, start)
            peak = largest(values)
            if peak == math.inf and self._rounder.masks and self._weight.exact and self.dtype not in ("I8", "F8_E4M3"):
                peak = largest(values.masked_fill(values == -math.inf, 0))
            if not math.isfinite(peak):
                raise not_finite(self._rounder.source, self._name)
            yield values, peak


class _Cast(_Rounded):
    def _round(self) -> Iterator[torch.Tensor]:
        dtype = dtypes.to_torch(self.dtype)
        for values, peak in self._values():
            rounded = values.to(dtype, copy=True)
            if peak > torch.finfo(dtype).max and not torch.tensor(peak).to(dtype).isfinite():
                raise WeightloomError(
                    f"{self._rounder.source} overflows {dtypes.label(self.dtype)} in {self._name}, "
                    f"which reaches {peak:.3g}. Choose bf16 or fp32."
                )
            yield rounded


class _QuantisedData(_Rounded):
    has_scale = False
    """True once the data has been produced."""

    def __init__(self, rounder: Rounder, name: str, weight: Weight, quant: Quant) -> None:
        super().__init__(rounder, name, weight, "F8_E4M3" if quant.is_fp8 else "I8")
        self._quant = quant
        # Made now: small tensors that outlive the chunks around them would fragment the heap, block after block.
        self.scale = torch.empty(() if quant.is_fp8 else (self.rows, 1), dtype=torch.float32, device="cpu")

    def _measure(self, original: torch.Tensor, rounded: torch.Tensor, scale: torch.Tensor | float) -> None:
        restored = torch.empty(original.shape, dtype=torch.float32, device=original.device)
        widen(rounded, restored)
        self._rounder.noise.add(self._name, self.numel, original, restored.mul_(scale).sub_(original))


class _Fp8(_QuantisedData):
    def _round(self) -> Iterator[torch.Tensor]:
        whole = self._rounder.buffer(self.rows, self.columns)
        peak = max(peak for _, peak in self._values(whole))
        scale = float(self.scale.fill_(max(peak / E4M3_MAX, _SMALLEST_SCALE) if peak else 1.0))
        self.has_scale = True
        scaled = None
        for start, stop in self.spans(whole.device):
            # Scaled into a small buffer, so that the large one is only read.
            scaled = torch.mul(whole[start:stop], 1 / scale, out=None if scaled is None else scaled[: stop - start])
            # No clamp: anything under 464 rounds to 448, far more room than the product's error needs.
            yield scaled.to(torch.float8_e4m3fn)
        original = sample(self, whole).contiguous()
        self._measure(original, (original * (1 / scale)).to(torch.float8_e4m3fn), scale)


class _Int8(_QuantisedData):
    def _round(self) -> Iterator[torch.Tensor]:
        start = 0
        for values, _ in self._values():
            if self._quant.rotation:
                rotate(values, self._quant.rotation)
            peaks = torch.maximum(values.amax(dim=1, keepdim=True), -values.amin(dim=1, keepdim=True))
            scale = peaks.div_(127).clamp_min_(_SMALLEST_SCALE)
            original = sample(self, values).clone()
            rounded = values.div_(scale).round_().to(torch.int8)
            self._measure(original, sample(self, rounded), sample(self, scale))
            self.scale[start : start + len(scale)] = scale
            start += len(scale)
            yield rounded
        self.has_scale = True


class _ScaleOf(Weight):
    checked = True

    def __init__(self, data: _QuantisedData) -> None:
        self._data, self.shape, self.dtype = data, tuple(data.scale.shape), "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        if not self._data.has_scale:
            for _ in self._data.chunks():
                pass
        return self._data.scale.reshape(-1, 1)[start:stop]
