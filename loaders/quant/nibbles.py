"""Rotated integer formats of fewer than eight bits. Each starts a row with its columns' low four bits, in pairs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.weights import Fill, Plain, Shape
from .quantised import SCALE, Codec, Marker, Quantised, Runner

if TYPE_CHECKING:
    import torch

GROUP_SCALE, ROW_SCALE, CODEBOOK = "weight_s_rel", "weight_s_channel", "weight_codebook"
GROUP = 16


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    """The even column is in the low half of a byte."""
    import torch

    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)


class _Rotated(Codec):
    bits: int
    always_rotated = can_rotate = True

    def shape(self, data: Plain) -> Shape:
        return (data.rows, data.columns * 8 // self.bits)

    def runners(self, weight: Quantised) -> Runner:
        return Runner.HOST


class W4A4(_Rotated):
    label, formats, bits, since = "convrot_w4a4", ("convrot_w4a4",), 4, "0.28"
    typical_error = 0.15
    options = {"linear_dtype": ("int4", "int8"), "quant_group_size": (64,), "group_size": (64,)}

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        # Its tensors have int8's types, so only the marker can tell.
        return self.label if data.dtype in ("I8", "U8") and marker.get("format") == self.label else None

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        if scales[SCALE].numel != data.rows or scales[SCALE].dtype not in dtypes.FLOATS:
            raise ValueError("its scales do not fit its shape")
        return scales

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        import torch

        scale = weight.scales[SCALE].values(device).reshape(-1, 1)

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            codes = _nibbles(weight.data.raw(start, stop).view(torch.uint8).to(device))
            out.copy_(codes.bitwise_xor_(8)).sub_(8).mul_(scale[start:stop])

        return fill


class _Grouped(_Rotated):
    """A code stands for a level. That times its group's scale is rounded to int8, and multiplied by its row's scale."""

    side_tensors: tuple[str, ...] = (GROUP_SCALE, ROW_SCALE)
    options = {"group_size": (16, 4, 8, 32, 64, 128, 256)}

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        if data.dtype not in ("I8", "U8") or GROUP_SCALE not in scales:
            return None
        has_its_width = scales[GROUP_SCALE].columns * marker.get("group_size", GROUP) == self.shape(data)[1]
        return self.formats[0] if has_its_width else None

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        levels = scales[CODEBOOK].numel if CODEBOOK in scales else 2**self.bits
        if (scales[GROUP_SCALE].rows, scales[ROW_SCALE].numel, levels) != (data.rows, data.rows, 2**self.bits):
            raise ValueError("its scales do not fit its shape")
        return scales

    def _codes(self, packed: torch.Tensor) -> torch.Tensor:
        return _nibbles(packed)

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        import torch

        levels = torch.arange(2.0**self.bits, device=device) - 2 ** (self.bits - 1)
        if CODEBOOK in weight.scales:
            levels = weight.scales[CODEBOOK].values(device).flatten()
        by_row = weight.scales[ROW_SCALE].values(device).reshape(-1, 1)

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            by_group = weight.scales[GROUP_SCALE].raw(start, stop).to(device)
            by_group = (by_group.view(torch.float8_e4m3fn) if by_group.dtype == torch.uint8 else by_group).float()
            out.copy_(levels[self._codes(weight.data.raw(start, stop).view(torch.uint8).to(device)).int()])
            out.view(*by_group.shape, -1).mul_(by_group[..., None])
            out.round_().clamp_(-127, 127).mul_(by_row[start:stop])

        return fill


class W4A8(_Grouped):
    label, formats, bits, since = "w4a8", ("asym_w4a8_int8",), 4, "0.31"
    typical_error = 0.073
    optional_tensors = (CODEBOOK,)


class W6A8(_Grouped):
    label, formats, bits, since = "w6a8", ("w6a8_int8",), 6, "0.44"
    typical_error = 0.021

    def _codes(self, packed: torch.Tensor) -> torch.Tensor:
        """The last third of a row has each code's top two bits, four to a byte."""
        import torch

        low, high = torch.split(packed, packed.shape[1] * 2 // 3, dim=1)
        tops = torch.stack([(high >> shift) & 3 for shift in (0, 2, 4, 6)], dim=-1).flatten(1)
        return _nibbles(low) | tops << 4
