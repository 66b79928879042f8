"""Formats with swizzled block scales, which we pass through or have comfy-kitchen unpack."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core.errors import WeightloomError
from ..core.weights import Fill, Plain, Shape
from .quantised import SCALE, Codec, Marker, Quantised, Runner

if TYPE_CHECKING:
    import torch


class _Packed(Codec):
    block: int
    """How many columns share a scale."""

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        rows, columns = self.shape(data)
        padded = -(-rows // 128) * 128 * (-(-columns // (4 * self.block)) * 4)
        if columns % self.block or scales[SCALE].nbytes != padded or scales[SCALE].numel != padded:
            raise ValueError("its scales do not fit its shape")
        if "weight_scale_2" in scales and scales["weight_scale_2"].numel != 1:
            raise ValueError("its weight_scale_2 is not one number")
        return scales

    @abstractmethod
    def unpack(self, kitchen: Any, weight: Quantised) -> Any:
        """The whole weight in float32."""

    def runners(self, weight: Quantised) -> Runner:
        return Runner.HOST

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        try:
            import comfy_kitchen
        except ImportError:
            raise WeightloomError(
                f"{weight.origin} is stored as {self.label}, which only comfy-kitchen can unpack. "
                "Use precision keep, or run this with ComfyUI's Python, or install comfy-kitchen."
            ) from None
        unpacked = self.unpack(comfy_kitchen, weight)

        def fill(out: torch.Tensor, start: int) -> None:
            out.copy_(unpacked[start : start + len(out)])

        return fill


class Mxfp8(_Packed):
    label, formats, block = "mxfp8", ("mxfp8",), 32
    typical_error = 0.0265
    options = {"group_size": (block,), "block_size": (block,)}

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        has_exponents = SCALE in scales and scales[SCALE].dtype in ("U8", "F8_E8M0")
        return self.label if data.dtype == "F8_E4M3" and has_exponents else None

    def unpack(self, kitchen: Any, weight: Quantised) -> Any:
        import torch

        blocks = weight.scales[SCALE].read().view(torch.float8_e8m0fnu)
        return kitchen.dequantize_mxfp8(weight.data.read(), blocks, torch.float32)


class Nvfp4(_Packed):
    label, formats, block = "nvfp4", ("nvfp4",), 16
    typical_error = 0.095
    options = {"group_size": (block,), "block_size": (block,)}
    can_be_smoothed = True
    side_tensors = (SCALE, "weight_scale_2")

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return self.label if data.dtype == "U8" and "weight_scale_2" in scales else None

    def shape(self, data: Plain) -> Shape:
        return (data.rows, data.columns * 2)

    def unpack(self, kitchen: Any, weight: Quantised) -> Any:
        import torch

        overall = weight.scales["weight_scale_2"].read().float()
        blocks = weight.scales[SCALE].read().view(torch.float8_e4m3fn)
        return kitchen.dequantize_nvfp4(weight.data.read(), overall, blocks, torch.float32)
