"""Rotated integer formats of fewer than eight bits.

A row is stored as one or two bit planes: first the low bits of every code, then the high bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.weights import Fill, Plain, Quant, Shape, Weight
from .quantised import SCALE, Codec, Marker, Quantised, Runner, ScaleLayout, WritableCodec

if TYPE_CHECKING:
    import torch

    from .workspace import Rounding

GROUP_SCALE = "weight_s_rel"
ROW_SCALE = "weight_s_channel"
CODEBOOK = "weight_codebook"
GROUP = 16
"""How many columns share a scale, unless the marker says otherwise."""

_PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
"""The bits in each plane, by the bits in a code."""


def _unpack_codes(packed: torch.Tensor, code_bits: int) -> torch.Tensor:
    """Return one byte for each code of these rows. In each plane, a byte's first column is in its lowest bits."""
    import torch

    columns = packed.shape[1] * 8 // code_bits
    planes = torch.split(packed, [columns * bits // 8 for bits in _PLANES[code_bits]], dim=1)
    codes = packed.new_zeros(len(packed), columns)
    shift = 0
    for plane, bits in zip(planes, _PLANES[code_bits], strict=True):
        fields = [(plane >> position) & (2**bits - 1) for position in range(0, 8, bits)]
        codes |= torch.stack(fields, dim=-1).flatten(1) << shift
        shift += bits
    return codes


class _Rotated(Codec):
    """A format whose codes are packed into bytes, and whose weights are always rotated."""

    code_bits: int
    always_rotated = True
    can_rotate = True

    def shape(self, data: Plain) -> Shape:
        return (data.rows, data.columns * 8 // self.code_bits)

    def runners(self, weight: Quantised) -> Runner:
        return Runner.HOST


class W4A4(_Rotated):
    """Signed 4-bit integers, with a scale for each row."""

    label = "convrot_w4a4"
    formats = ("convrot_w4a4",)
    code_bits = 4
    since = "0.28"
    needs = "ComfyUI 0.28 or later, and an RTX 20 to 40 to be fast"
    typical_error = 0.15
    options = {"linear_dtype": ("int4", "int8"), "quant_group_size": (64,), "group_size": (64,)}

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        # Its tensors have int8's types, so only the marker can tell.
        if data.dtype in ("I8", "U8") and marker.get("format") == self.label:
            return self.label
        return None

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        if scales[SCALE].numel != data.rows or scales[SCALE].dtype not in dtypes.FLOATS:
            raise ValueError("its scales do not fit its shape")
        return scales

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        import torch

        scale = weight.scales[SCALE].values(device).reshape(-1, 1)

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            codes = _unpack_codes(weight.data.raw(start, stop).view(torch.uint8).to(device), self.code_bits)
            # Flipping the top bit and taking off 8 reads a code as two's complement.
            out.copy_(codes.bitwise_xor_(8)).sub_(8).mul_(scale[start:stop])

        return fill


class _Grouped(_Rotated):
    """A code stands for a level. That times its group's scale is rounded to int8, and multiplied by its row's scale."""

    side_tensors: tuple[str, ...] = (GROUP_SCALE, ROW_SCALE)
    options = {"group_size": (16, 4, 8, 32, 64, 128, 256)}

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        if data.dtype not in ("I8", "U8") or GROUP_SCALE not in scales:
            return None
        # These formats have the same tensors. Only the right code_bits gives as many columns as the scales cover.
        scaled_columns = scales[GROUP_SCALE].columns * marker.get("group_size", GROUP)
        if scaled_columns == self.shape(data)[1]:
            return self.formats[0]
        return None

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        rows_fit = scales[GROUP_SCALE].rows == scales[ROW_SCALE].numel == data.rows
        codebook_fits = CODEBOOK not in scales or scales[CODEBOOK].numel == 2**self.code_bits
        if not (rows_fit and codebook_fits):
            raise ValueError("its scales do not fit its shape")
        return scales

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        import torch

        levels = torch.arange(2.0**self.code_bits, device=device) - 2 ** (self.code_bits - 1)
        if CODEBOOK in weight.scales:
            levels = weight.scales[CODEBOOK].values(device).flatten()
        row_scales = weight.scales[ROW_SCALE].values(device).reshape(-1, 1)

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            group_scales = weight.scales[GROUP_SCALE].raw(start, stop).to(device)
            if group_scales.dtype == torch.uint8:
                group_scales = group_scales.view(torch.float8_e4m3fn)
            group_scales = group_scales.float()
            codes = _unpack_codes(weight.data.raw(start, stop).view(torch.uint8).to(device), self.code_bits)
            out.copy_(levels[codes.int()])
            out.view(*group_scales.shape, -1).mul_(group_scales[..., None])
            out.round_().clamp_(-127, 127).mul_(row_scales[start:stop])

        return fill


class _WritableGrouped(_Grouped, WritableCodec):
    dtype = "I8"
    multiples = (1, 256)
    finer = "int8"

    def quant(self, rotation: int) -> Quant:
        return Quant(self.formats[0], self.label, rotation, options=(("convrot_groupsize", rotation),))

    def data_shape(self, weight: Weight) -> Shape:
        return (weight.rows, weight.columns * self.code_bits // 8)

    def scales_of(self, weight: Weight) -> Mapping[str, ScaleLayout]:
        layouts = {
            GROUP_SCALE: ScaleLayout((weight.rows, weight.columns // GROUP), "F8_E4M3"),
            ROW_SCALE: ScaleLayout((weight.rows,), "F32"),
        }
        if CODEBOOK in self.optional_tensors:
            layouts[CODEBOOK] = ScaleLayout((2**self.code_bits,), "F32")
        return layouts

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from .host_encoders import codebook, w4a8, w6a8

        if CODEBOOK in scales:
            scales[CODEBOOK].copy_(codebook(job.workspace.device))
            encoder = w4a8
        else:
            encoder = w6a8
        start = 0
        for values in job.pieces():
            encoding = encoder(values)
            stop = start + len(values)
            scales[GROUP_SCALE][start:stop] = encoding.block_scales
            assert encoding.row_scales is not None
            scales[ROW_SCALE][start:stop] = encoding.row_scales
            start = stop
            job.measure_blocks(encoding.original, encoding.restored)
            yield encoding.data


class W3A8(_Grouped):
    label = "w3a8"
    formats = ("w3a8_int8",)
    code_bits = 3
    needs = "a ComfyUI that has w3a8_int8"
    typical_error = 0.15
    optional_tensors = (CODEBOOK,)


class W4A8(_WritableGrouped):
    label = "w4a8"
    formats = ("asym_w4a8_int8",)
    code_bits = 4
    bits = 4.5
    since = "0.31"
    needs = "ComfyUI 0.31 or later, and an RTX 30 or later to be fast"
    typical_error = 0.073
    optional_tensors = (CODEBOOK,)


class W5A8(_Grouped):
    label = "w5a8"
    formats = ("w5a8_int8",)
    code_bits = 5
    needs = "a ComfyUI that has w5a8_int8"
    typical_error = 0.04


class W6A8(_WritableGrouped):
    label = "w6a8"
    formats = ("w6a8_int8",)
    code_bits = 6
    bits = 6.5
    since = "0.44"
    needs = "ComfyUI 0.44 or later, and an RTX 30 or later to be fast"
    typical_error = 0.021
