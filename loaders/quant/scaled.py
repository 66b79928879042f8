"""Formats in which a value is a stored number times a scale: FP8 and int8."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.meter import sample
from ..core.weights import Fill, InMemory, Plain, Quant, Weight
from .quantised import SCALE, Codec, Marker, Quantised, Runner, Scale, ScaledRows, ScaleLayout, WritableCodec

if TYPE_CHECKING:
    import torch

    from .workspace import Rounding

_SMALLEST_SCALE = 1e-30  # keeps 1 / scale finite for a weight of zeros
_E4M3_MAX = 448.0
_INT8_MAX = 127


class Scaled(Codec):
    """A weight that was cast up with its scales left in the file. It still has to be multiplied by them."""

    label = "scaled"
    typical_error = 0.0265
    formats: tuple[str, ...] = ()

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self.label if data.dtype in dtypes.FLOATS else None

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        scale = scales[SCALE]
        if scale.dtype not in dtypes.FLOATS or not scale.numel or not data.numel:
            raise ValueError("its scales are not numbers that Weightloom can use")
        if scale.numel == 1:
            scale = Scale([ScaledRows(scale, 1)], shape=())
        elif scale.rows == scale.numel == data.rows:
            scale = Scale([ScaledRows(scale, data.rows)], shape=(data.rows, 1))
        elif len(scale.shape) < 2 or data.rows % scale.rows or data.columns % scale.columns:
            raise ValueError(f"scales of shape {list(scale.shape)} do not fit a weight of shape {list(data.shape)}")
        return {**scales, SCALE: scale}

    def scaling(self, weight: Quantised) -> str:
        scale = weight.scales[SCALE]
        if scale.numel == 1:
            return "tensor"
        if scale.rows == scale.numel == weight.rows:
            return "row"
        return "block"

    def runners(self, weight: Quantised) -> Runner:
        return Runner.NOBODY

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        from ..core.kernels import widen

        scale = weight.scales[SCALE]
        # By row and by block of columns, which covers a scale for the tensor, for each row, or for each block.
        grid = scale.values(device).reshape(scale.rows, -1)
        grid = grid.repeat_interleave(weight.rows // scale.rows, dim=0)[:, :, None]

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            widen(weight.data.raw(start, stop), out)
            out.view(len(out), grid.shape[1], -1).mul_(grid[start:stop])

        return fill


class Fp8(Scaled, WritableCodec):
    """FP8 values times a scale. We write one scale for the whole weight."""

    label = "fp8_scaled"
    dtype = "F8_E4M3"
    bits = 8
    runner = Runner.HOST | Runner.MODULE
    needs = "ComfyUI 0.30 or later, on any GPU"
    _FORMATS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    formats = tuple(_FORMATS.values())

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self._FORMATS.get(data.dtype)

    def simplified(self, weight: Quantised) -> Quantised:
        """Replace row scales that are all equal with one, as in a qkv that was split and fused again."""
        if self.scaling(weight) != "row":
            return weight
        scales = weight.scales[SCALE].read().flatten()
        if (scales == scales[0]).all():
            return weight.with_parts(weight.data, InMemory(scales[0].clone()))
        return weight

    def runners(self, weight: Quantised) -> Runner:
        scaling = self.scaling(weight)
        if scaling == "tensor":
            return Runner.HOST | Runner.MODULE
        if scaling == "row":
            return Runner.HOST_CPU | Runner.MODULE  # the host's CUDA kernel insists on a single scale
        return Runner.NOBODY

    def quant(self, rotation: int) -> Quant:
        # Without full_precision the host would round the layer's inputs as well, with no scale.
        return Quant(self._FORMATS[self.dtype], self.label, full_precision=True)

    def adopt(self, weight: Plain, origin: str) -> Quantised | None:
        import torch

        if weight.dtype not in self._FORMATS:
            return None
        unit_scale = InMemory(torch.ones((), dtype=torch.float32, device="cpu"))
        quant = replace(self.quant(rotation=0), format=self._FORMATS[weight.dtype])
        return Quantised(self, weight, {SCALE: unit_scale}, quant, origin)

    def scales_of(self, weight: Weight) -> Mapping[str, ScaleLayout]:
        return {SCALE: ScaleLayout((), "F32")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        import torch

        whole, peak = job.whole()
        if peak:
            scales[SCALE].fill_(max(peak / _E4M3_MAX, _SMALLEST_SCALE))
        else:
            scales[SCALE].fill_(1.0)
        scale = float(scales[SCALE])  # read back, so that it is rounded as it is stored
        scaled = None
        for start, stop in job.weight.spans(whole.device):
            # Scaled into a small buffer, which the first chunk makes, so that the large one is only read.
            buffer = None if scaled is None else scaled[: stop - start]
            scaled = torch.mul(whole[start:stop], 1 / scale, out=buffer)
            # No clamp: anything under 464 rounds to 448, far more room than the product's error needs.
            yield scaled.to(torch.float8_e4m3fn)
        original = sample(job.weight, whole).contiguous()
        job.measure(original, (original * (1 / scale)).to(torch.float8_e4m3fn), scale)


class Int8(Scaled, WritableCodec):
    """int8 values, with a scale for each row. The host rounds the layer's inputs too, with a scale for each token."""

    label = "int8"
    formats = ("int8_tensorwise",)
    dtype = "I8"
    bits = 8
    typical_error = 0.009
    can_rotate = True
    runner = Runner.HOST | Runner.MODULE
    needs = "ComfyUI 0.27 or later, and an RTX 20 or later to be fast"

    def label_of(self, rotation: int) -> str:
        if rotation:
            return f"{self.label}_convrot"
        return self.label

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self.formats[0] if data.dtype == self.dtype else None

    def runners(self, weight: Quantised) -> Runner:
        if self.scaling(weight) == "block":
            return Runner.NOBODY
        return Runner.HOST | Runner.MODULE

    def quant(self, rotation: int) -> Quant:
        return Quant(self.formats[0], self.label_of(rotation), rotation)

    def scales_of(self, weight: Weight) -> Mapping[str, ScaleLayout]:
        return {SCALE: ScaleLayout((weight.rows, 1), "F32")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        import torch

        start = 0
        for values, _ in job.chunks():
            peaks = torch.maximum(values.amax(dim=1, keepdim=True), -values.amin(dim=1, keepdim=True))
            scale = peaks.div_(_INT8_MAX).clamp_min_(_SMALLEST_SCALE)
            original = sample(job.weight, values).clone()
            rounded = values.div_(scale).round_().to(torch.int8)
            job.measure(original, sample(job.weight, rounded), sample(job.weight, scale))
            scales[SCALE][start : start + len(scale)] = scale
            start += len(scale)
            yield rounded
