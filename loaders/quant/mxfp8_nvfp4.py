"""Formats with swizzled block scales, which comfy-kitchen unpacks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..core.errors import WeightloomError
from ..core.weights import Fill, Plain, Quant, Shape, Weight
from .quantised import SCALE, Marker, Quantised, Runner, WritableCodec

if TYPE_CHECKING:
    import torch

    from .host_encoders import Encoding
    from .workspace import Rounding

OVERALL_SCALE = "weight_scale_2"
_BAND = 128
"""Scales are swizzled in tiles of this many rows by four blocks."""


class _Packed(WritableCodec):
    block: int
    """How many columns share a scale."""
    finer = "fp8_scaled"

    def _scale_shape(self, shape: Shape) -> Shape:
        return (-(-shape[0] // _BAND) * _BAND, -(-shape[1] // (4 * self.block)) * 4)

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        rows, columns = self._scale_shape(self.shape(data))
        if self.shape(data)[1] % self.block or not scales[SCALE].nbytes == scales[SCALE].numel == rows * columns:
            raise ValueError("its scales do not fit its shape")
        if OVERALL_SCALE in scales and scales[OVERALL_SCALE].numel != 1:
            raise ValueError(f"its {OVERALL_SCALE} is not one number")
        return scales

    def runners(self, weight: Quantised) -> Runner:
        return Runner.HOST

    def quant(self, rotation: int) -> Quant:
        return Quant(self.formats[0], self.label)

    @abstractmethod
    def unpack(self, kitchen: Any, weight: Quantised, data: torch.Tensor, scales: torch.Tensor) -> Any:
        """Some bands of rows in float32."""

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        try:
            import comfy_kitchen
        except ImportError:
            raise WeightloomError(
                f"{weight.origin} is stored as {self.label}, which only comfy-kitchen can unpack. "
                "Use precision keep, or run this with ComfyUI's Python, or install comfy-kitchen."
            ) from None
        scales = weight.scales[SCALE].read().view(self._scale_shape(weight.shape))

        @lru_cache(maxsize=1)
        def band(first: int) -> Any:
            data = weight.data.raw(first, min(first + _BAND, weight.rows))
            return self.unpack(comfy_kitchen, weight, data, scales[first : first + _BAND])

        def fill(out: torch.Tensor, start: int) -> None:
            for first in range(start - start % _BAND, start + len(out), _BAND):
                low, high = max(first, start), min(first + _BAND, start + len(out))
                out[low - start : high - start] = band(first)[low - first : high - first]

        return fill

    def _data_of(self, job: Rounding, encodings: Iterable[Encoding], swizzled: torch.Tensor) -> Iterator[torch.Tensor]:
        import torch

        plain, start = torch.zeros(swizzled.shape, dtype=torch.uint8, device="cpu"), 0
        for encoding in encodings:
            rows, columns = encoding.block_scales.shape
            plain[start : start + rows, :columns] = encoding.block_scales
            start += rows
            job.measure_blocks(encoding.original, encoding.restored)
            yield encoding.data
        tiles = plain.view(-1, 4, 32, plain.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
        swizzled.view(torch.uint8).copy_(tiles.reshape(plain.shape))


class Mxfp8(_Packed):
    label, formats, block, dtype = "mxfp8", ("mxfp8",), 32, "F8_E4M3"
    bits, typical_error, multiples = 8.25, 0.0265, (32, 32)
    options = {"group_size": (block,), "block_size": (block,)}
    needs = "ComfyUI 0.18 or later, on any GPU. It is fast only on an RTX 50"

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        has_exponents = SCALE in scales and scales[SCALE].dtype in ("U8", "F8_E8M0")
        return self.label if data.dtype == self.dtype and has_exponents else None

    def unpack(self, kitchen: Any, weight: Quantised, data: torch.Tensor, scales: torch.Tensor) -> Any:
        import torch

        return kitchen.dequantize_mxfp8(data, scales.view(torch.float8_e8m0fnu), torch.float32)

    def scales_of(self, weight: Weight) -> Mapping[str, tuple[Shape, str]]:
        return {SCALE: (self._scale_shape(weight.shape), "U8")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from .host_encoders import mxfp8

        return self._data_of(job, (mxfp8(values) for values, _ in job.chunks()), scales[SCALE])


class Nvfp4(_Packed):
    label, formats, block, dtype = "nvfp4", ("nvfp4",), 16, "U8"
    bits, typical_error, multiples = 4.5, 0.09, (16, 32)
    options = {"group_size": (block,), "block_size": (block,)}
    can_be_smoothed = True
    side_tensors = (SCALE, OVERALL_SCALE)
    needs = "ComfyUI 0.8 or later, on any GPU. It is fast only on an RTX 50"

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self.label if data.dtype == self.dtype and OVERALL_SCALE in scales else None

    def shape(self, data: Plain) -> Shape:
        return (data.rows, data.columns * 2)

    def data_shape(self, weight: Weight) -> Shape:
        return (weight.rows, weight.columns // 2)

    def unpack(self, kitchen: Any, weight: Quantised, data: torch.Tensor, scales: torch.Tensor) -> Any:
        import torch

        overall = weight.scales[OVERALL_SCALE].read().float()
        return kitchen.dequantize_nvfp4(data, overall, scales.view(torch.float8_e4m3fn), torch.float32)

    def scales_of(self, weight: Weight) -> Mapping[str, tuple[Shape, str]]:
        return {SCALE: (self._scale_shape(weight.shape), "F8_E4M3"), OVERALL_SCALE: ((), "F32")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from ..core.kernels import pieces
        from .host_encoders import E4M3_MAX, NVFP4_DIVISORS, nvfp4
        from .scale_search import TINY

        whole, peak = job.whole()
        overall = float(scales[OVERALL_SCALE].fill_(max(peak / (E4M3_MAX * min(NVFP4_DIVISORS)), TINY)))
        spans = job.weight.spans(whole.device)
        encodings = (nvfp4(piece, overall) for start, stop in spans for piece in pieces(whole[start:stop]))
        return self._data_of(job, encodings, scales[SCALE])
