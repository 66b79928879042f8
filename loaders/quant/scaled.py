"""Formats in which a value is a stored number times a scale: FP8 and int8."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.meter import sample
from ..core.weights import Fill, InMemory, Plain, Quant, Shape, Weight
from .quantised import SCALE, Codec, Marker, Quantised, Runner, Scale, WritableCodec

if TYPE_CHECKING:
    import torch

    from .workspace import Rounding

_SMALLEST_SCALE = 1e-30  # keeps 1 / scale finite for a weight of zeros
_E4M3_MAX = 448.0


class Scaled(Codec):
    """A weight that was cast up with its scales left beside it. It still has to be multiplied by them."""

    label, typical_error = "scaled", 0.0265
    formats: tuple[str, ...] = ()

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self.label if data.dtype in dtypes.FLOATS else None

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        scale = scales[SCALE]
        if scale.dtype not in dtypes.FLOATS or not scale.numel or not data.numel:
            raise ValueError("its scales are not numbers that Weightloom can use")
        if scale.numel == 1:
            scale = Scale([(scale, 1)], ())
        elif scale.rows == scale.numel == data.rows:
            scale = Scale([(scale, data.rows)], (data.rows, 1))
        elif len(scale.shape) < 2 or data.rows % scale.rows or data.columns % scale.columns:
            raise ValueError(f"scales of shape {list(scale.shape)} do not fit a weight of shape {list(data.shape)}")
        return {**scales, SCALE: scale}

    def scaling(self, weight: Quantised) -> str:
        scale = weight.scales[SCALE]
        return "tensor" if scale.numel == 1 else "row" if scale.rows == scale.numel == weight.rows else "block"

    def runners(self, weight: Quantised) -> Runner:
        return Runner.NOBODY

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        from ..core.kernels import widen

        scale = weight.scales[SCALE]
        grid = scale.values(device).reshape(scale.rows, -1)
        grid = grid.repeat_interleave(weight.rows // scale.rows, dim=0)[:, :, None]

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            widen(weight.data.raw(start, stop), out)
            out.view(len(out), grid.shape[1], -1).mul_(grid[start:stop])

        return fill


class Fp8(Scaled, WritableCodec):
    label, dtype, bits = "fp8_scaled", "F8_E4M3", 8
    runner = Runner.HOST | Runner.MODULE
    needs = "ComfyUI 0.30 or later, on any GPU"
    _FORMATS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    formats = tuple(_FORMATS.values())

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self._FORMATS.get(data.dtype)

    def simplified(self, weight: Quantised) -> Quantised:
        """Row scales that are all equal, as in a qkv that was split and fused again, become one."""
        if self.scaling(weight) != "row":
            return weight
        scales = weight.scales[SCALE].read().flatten()
        all_equal = bool((scales == scales[0]).all())
        return weight.with_parts(weight.data, InMemory(scales[0].clone())) if all_equal else weight

    def runners(self, weight: Quantised) -> Runner:
        by_row = Runner.HOST_CPU | Runner.MODULE  # the host's CUDA kernel insists on a single scale
        return {"tensor": Runner.HOST | Runner.MODULE, "row": by_row}.get(self.scaling(weight), Runner.NOBODY)

    def quant(self, rotation: int) -> Quant:
        # Without full_precision the host would round the layer's inputs as well, with no scale.
        return Quant(self._FORMATS[self.dtype], self.label, full_precision=True)

    def adopt(self, weight: Plain, origin: str) -> Quantised | None:
        import torch

        if weight.dtype not in self._FORMATS:
            return None
        one = InMemory(torch.ones((), dtype=torch.float32, device="cpu"))
        return Quantised(self, weight, {SCALE: one}, replace(self.quant(0), format=self._FORMATS[weight.dtype]), origin)

    def scales_of(self, weight: Weight) -> Mapping[str, tuple[Shape, str]]:
        return {SCALE: ((), "F32")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        import torch

        whole, peak = job.whole()
        scale = float(scales[SCALE].fill_(max(peak / _E4M3_MAX, _SMALLEST_SCALE) if peak else 1.0))
        scaled = None
        for start, stop in job.weight.spans(whole.device):
            # Scaled into a small buffer, so that the large one is only read.
            scaled = torch.mul(whole[start:stop], 1 / scale, out=None if scaled is None else scaled[: stop - start])
            # No clamp: anything under 464 rounds to 448, far more room than the product's error needs.
            yield scaled.to(torch.float8_e4m3fn)
        original = sample(job.weight, whole).contiguous()
        job.measure(original, (original * (1 / scale)).to(torch.float8_e4m3fn), scale)


class Int8(Scaled, WritableCodec):
    """The host rounds such a layer's inputs too, with a scale for each token."""

    label, dtype, typical_error = "int8", "I8", 0.009
    formats = ("int8_tensorwise",)
    bits, can_rotate = 8, True
    runner = Runner.HOST | Runner.MODULE
    needs = "ComfyUI 0.27 or later, and an RTX 20 or later to be fast"

    def label_of(self, rotation: int) -> str:
        return self.label + "_convrot" * bool(rotation)

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self.formats[0] if data.dtype == self.dtype else None

    def runners(self, weight: Quantised) -> Runner:
        return Runner.NOBODY if self.scaling(weight) == "block" else Runner.HOST | Runner.MODULE

    def quant(self, rotation: int) -> Quant:
        return Quant(self.formats[0], self.label_of(rotation), rotation)

    def scales_of(self, weight: Weight) -> Mapping[str, tuple[Shape, str]]:
        return {SCALE: ((weight.rows, 1), "F32")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        import torch

        start = 0
        for values, _ in job.chunks():
            peaks = torch.maximum(values.amax(dim=1, keepdim=True), -values.amin(dim=1, keepdim=True))
            scale = peaks.div_(127).clamp_min_(_SMALLEST_SCALE)
            original = sample(job.weight, values).clone()
            rounded = values.div_(scale).round_().to(torch.int8)
            job.measure(original, sample(job.weight, rounded), sample(job.weight, scale))
            scales[SCALE][start : start + len(scale)] = scale
            start += len(scale)
            yield rounded
