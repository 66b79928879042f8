"""Formats with swizzled block scales, which comfy-kitchen unpacks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..core.errors import WeightloomError
from ..core.weights import Fill, Plain, Quant, Shape, Weight
from .quantised import SCALE, Marker, Quantised, Runner, ScaleLayout, WritableCodec

if TYPE_CHECKING:
    import torch

    from .host_encoders import Encoding
    from .workspace import Rounding

OVERALL_SCALE = "weight_scale_2"
# Scales are swizzled in tiles of this many rows by this many blocks. A band is one row of tiles.
_BAND = 128
_TILE_BLOCKS = 4


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _swizzled(scales: torch.Tensor) -> torch.Tensor:
    """Reorder a matrix of scales tile by tile. Within a tile, rows i, i + 32, i + 64 and i + 96 come together."""
    tiles_across = scales.shape[1] // _TILE_BLOCKS
    # The axes are the band, the quarter of the band, the row in the quarter, the tile, and the block in the tile.
    tiles = scales.view(-1, 4, _BAND // 4, tiles_across, _TILE_BLOCKS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(scales.shape)


class _Swizzled(WritableCodec):
    """A format with a one-byte scale for each block of a row."""

    block: int
    """How many columns share a scale."""
    finer = "fp8_scaled"

    def _scale_shape(self, shape: Shape) -> Shape:
        """Return the shape of a weight's scales, padded to whole tiles."""
        rows = _round_up(shape[0], _BAND)
        columns = _round_up(shape[1], _TILE_BLOCKS * self.block)
        return (rows, columns // self.block)

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        shape = self.shape(data)
        scale_rows, scale_columns = self._scale_shape(shape)
        scale = scales[SCALE]
        has_a_byte_for_each_block = scale.nbytes == scale.numel == scale_rows * scale_columns
        if shape[1] % self.block or not has_a_byte_for_each_block:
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
        """Return whole bands of rows in float32. `kitchen` is the comfy_kitchen module."""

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
            stop = start + len(out)
            for first in range(start - start % _BAND, stop, _BAND):
                low = max(first, start)
                high = min(first + _BAND, stop)
                out[low - start : high - start] = band(first)[low - first : high - first]

        return fill

    def _data_of(self, job: Rounding, encodings: Iterable[Encoding], scales: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield each encoding's data. After the last, write all their block scales into `scales`, swizzled."""
        import torch

        in_row_order = torch.zeros(scales.shape, dtype=torch.uint8, device="cpu")
        start = 0
        for encoding in encodings:
            rows, columns = encoding.block_scales.shape
            in_row_order[start : start + rows, :columns] = encoding.block_scales
            start += rows
            job.measure_blocks(encoding.original, encoding.restored)
            yield encoding.data
        scales.view(torch.uint8).copy_(_swizzled(in_row_order))


class Mxfp8(_Swizzled):
    """FP8 values, with a power of two as each block's scale."""

    label = "mxfp8"
    formats = ("mxfp8",)
    block = 32
    dtype = "F8_E4M3"
    bits = 8.25
    typical_error = 0.0265
    multiples = (32, 32)
    options = {"group_size": (block,), "block_size": (block,)}
    needs = "ComfyUI 0.18 or later, on any GPU. It is fast only on an RTX 50"

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        has_exponents = SCALE in scales and scales[SCALE].dtype in ("U8", "F8_E8M0")
        if data.dtype == self.dtype and has_exponents:
            return self.label
        return None

    def unpack(self, kitchen: Any, weight: Quantised, data: torch.Tensor, scales: torch.Tensor) -> Any:
        import torch

        return kitchen.dequantize_mxfp8(data, scales.view(torch.float8_e8m0fnu), torch.float32)

    def scales_of(self, weight: Weight) -> Mapping[str, ScaleLayout]:
        return {SCALE: ScaleLayout(self._scale_shape(weight.shape), "U8")}

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from .host_encoders import mxfp8

        encodings = (mxfp8(chunk.values) for chunk in job.chunks())
        return self._data_of(job, encodings, scales[SCALE])


class Nvfp4(_Swizzled):
    """4-bit floats, two to a byte, with an FP8 scale for each block and one more scale for the whole weight."""

    label = "nvfp4"
    formats = ("nvfp4",)
    block = 16
    dtype = "U8"
    bits = 4.5
    typical_error = 0.09
    multiples = (16, 32)
    options = {"group_size": (block,), "block_size": (block,)}
    can_be_smoothed = True
    side_tensors = (SCALE, OVERALL_SCALE)
    needs = "ComfyUI 0.8 or later, on any GPU. It is fast only on an RTX 50"

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        if data.dtype == self.dtype and OVERALL_SCALE in scales:
            return self.label
        return None

    def shape(self, data: Plain) -> Shape:
        return (data.rows, data.columns * 2)

    def data_shape(self, weight: Weight) -> Shape:
        return (weight.rows, weight.columns // 2)

    def unpack(self, kitchen: Any, weight: Quantised, data: torch.Tensor, scales: torch.Tensor) -> Any:
        import torch

        overall = weight.scales[OVERALL_SCALE].read().float()
        return kitchen.dequantize_nvfp4(data, overall, scales.view(torch.float8_e4m3fn), torch.float32)

    def scales_of(self, weight: Weight) -> Mapping[str, ScaleLayout]:
        return {
            SCALE: ScaleLayout(self._scale_shape(weight.shape), "F8_E4M3"),
            OVERALL_SCALE: ScaleLayout((), "F32"),
        }

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from ..core.kernels import pieces
        from .host_encoders import E4M3_MAX, NVFP4_DIVISORS, nvfp4
        from .scale_search import TINY

        whole, peak = job.whole()
        scales[OVERALL_SCALE].fill_(max(peak / (E4M3_MAX * min(NVFP4_DIVISORS)), TINY))
        overall_scale = float(scales[OVERALL_SCALE])  # read back, so that it is rounded as it is stored

        def encodings() -> Iterator[Encoding]:
            for start, stop in job.weight.spans(whole.device):
                for piece in pieces(whole[start:stop]):
                    yield nvfp4(piece, overall_scale)

        return self._data_of(job, encodings(), scales[SCALE])
