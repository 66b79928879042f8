"""Encoders for ComfyUI's block formats. They take rows a chunk at a time, where comfy-kitchen needs them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from .scale_search import TINY, as_columns, as_rows, best_of, inverse, sum_of_squares_

E4M3_MAX = 448.0
_E4M3_SMALLEST_NORMAL = 2.0**-6
_E4M3_SMALLEST = 2.0**-9

# The fields of a float32.
_EXPONENT_MASK = 0x7F800000
_MANTISSA_MASK = 0x007FFFFF
_MANTISSA_BITS = 23
_FLOAT32_SMALLEST_NORMAL = 2.0**-126

_MXFP8_BLOCK = 32
_MXFP8_MEASURED_ONE_IN = 32  # FP8 is slow to widen, so the error is measured on only some blocks

_NVFP4_BLOCK = 16
NVFP4_DIVISORS = (6.0, 4.0, 6.5, 4.35)
"""A block's scale is its largest value over one of these."""

# The values that share a scale in w4a8 and w6a8, and each format's highest level.
_GROUP = 16
_W4A8_TOP = 0.98
_W6A8_TOP = 31
# The scales that they try, as multiples of the one that puts a group's largest value at the highest level.
_W4A8_STRETCHES = (0.92, 1.0, 1.09)
_W6A8_STRETCHES = (0.99, 1.07, 1.16, 1.26)
_LOOKUP_STEPS = 512  # from 0 to 1, in the table of the nearest level


@dataclass(frozen=True)
class Encoding:
    """Some encoded rows, with what is needed to measure their error."""

    data: torch.Tensor
    block_scales: torch.Tensor
    original: torch.Tensor
    restored: torch.Tensor
    """In the same arrangement as `original`."""
    row_scales: torch.Tensor | None = None


def _nearest_e4m3(scales: torch.Tensor) -> torch.Tensor:
    """Return the nearest positive FP8 values, in float32.

    Adding a large power of two rounds off all but three bits of the mantissa, faster than a cast and back.
    """
    shift = 2 ** (_MANTISSA_BITS - 3)
    rounded = scales.clamp(_E4M3_SMALLEST, E4M3_MAX)
    power = _power_of_two_below(rounded).clamp_min_(_E4M3_SMALLEST_NORMAL)
    return rounded.add_(power, alpha=shift).sub_(power, alpha=shift)


def _power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)


def mxfp8(values: torch.Tensor) -> Encoding:
    """Encode rows as FP8. A block's scale is the smallest power of two that brings it into range."""
    blocks = values.view(-1, _MXFP8_BLOCK)
    least_scale = (blocks.abs().amax(dim=1, keepdim=True) / E4M3_MAX).clamp_min_(_FLOAT32_SMALLEST_NORMAL)
    # Any bit of the mantissa carries into the exponent, which rounds it up.
    exponents = (least_scale.view(torch.int32) + _MANTISSA_MASK) >> _MANTISSA_BITS
    scale = (exponents << _MANTISSA_BITS).view(torch.float32)
    data = (blocks / scale).to(torch.float8_e4m3fn)
    measured = max(1, len(blocks) // _MXFP8_MEASURED_ONE_IN)
    exponents = exponents.to(torch.uint8).view(len(values), -1)
    return Encoding(
        data=data.view(values.shape),
        block_scales=exponents,
        original=blocks[:measured],
        restored=data[:measured].float() * scale[:measured],
    )


def _nearest_e2m1(magnitudes: torch.Tensor, *, out: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
    """Write the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 into `out`, rounding as `_nearest_e4m3` does."""
    shift = 2 ** (_MANTISSA_BITS - 1)
    torch.bitwise_and(magnitudes.view(torch.int32), _EXPONENT_MASK, out=scratch.view(torch.int32))
    power = scratch.clamp_min_(1)
    torch.add(magnitudes, power, alpha=shift, out=out)
    return out.sub_(power, alpha=shift).clamp_max_(6)


def nvfp4(values: torch.Tensor, overall_scale: float) -> Encoding:
    """Encode rows as 4-bit floats. Each is multiplied by its block's FP8 scale, and by the weight's overall scale."""
    blocks = as_columns(values, _NVFP4_BLOCK)
    magnitudes = blocks.abs()
    peaks = magnitudes.amax(dim=0).div_(overall_scale)
    scaled = torch.empty_like(magnitudes)
    levels = torch.empty_like(magnitudes)
    scratch = torch.empty_like(magnitudes)

    def round_at(scale: torch.Tensor) -> None:
        """Fill in `scaled` and `levels`."""
        torch.mul(magnitudes, (scale * overall_scale).reciprocal_(), out=scaled)
        _nearest_e2m1(scaled, out=levels, scratch=scratch)

    def error_of(scale: torch.Tensor) -> torch.Tensor:
        round_at(scale)
        return sum_of_squares_(levels.sub_(scaled)).mul_(scale.square())

    scale = best_of(_nearest_e4m3(peaks / peaks.new_tensor(NVFP4_DIVISORS)[:, None]), error_of)
    round_at(scale)
    # A code is twice its level up to level 2. Levels 3, 4 and 6 have the codes 5, 6 and 7.
    codes = torch.clamp_max(levels, 2, out=scratch).add_(levels).clamp_max_(7).int()
    # The shift gives -1 for a negative value, so this sets the code's sign bit.
    codes.sub_(blocks.view(torch.int32) >> 31, alpha=8)
    # Packed four to an int16 before they are turned back into rows, which is slow. An even column is a high nibble.
    pairs = torch.add(codes[1::2], codes[0::2], alpha=16)
    data = as_rows(torch.add(pairs[0::2], pairs[1::2], alpha=256).to(torch.int16), len(values))
    return Encoding(
        data=data.view(torch.uint8),
        block_scales=scale.to(torch.float8_e4m3fn).view(torch.uint8).view(len(values), -1),
        original=magnitudes,
        restored=levels.mul_(scale * overall_scale),
    )


def codebook(device: torch.device) -> torch.Tensor:
    """The sixteen levels of w4a8. They are closer together near zero, as normally distributed weights are."""
    curve = torch.linspace(-1.15, 1.15, 16, device=device).sinh()
    return curve * (_W4A8_TOP / curve[-1])


def _on_int8_grid(
    values: torch.Tensor,
    nearest_level: Callable[[torch.Tensor], torch.Tensor],
    *,
    top: float,
    stretches: tuple[float, ...],
) -> tuple[torch.Tensor, Encoding]:
    """Choose scales for `value = int8(level * group scale) * row scale`, where `top` is the highest level.

    Return each value's level, with a column for each group, and an encoding whose data the caller must replace.
    """
    row_scales = (values.abs().amax(dim=1, keepdim=True) / 127).clamp_min_(TINY)
    groups = as_columns(values / row_scales, _GROUP)
    peaks = groups.abs().amax(dim=0)

    def levels_at(scale: torch.Tensor) -> torch.Tensor:
        return nearest_level(groups * inverse(scale))

    def as_int8(levels: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return (levels * scale).round_().clamp_(-127, 127)

    def error_of(scale: torch.Tensor) -> torch.Tensor:
        return sum_of_squares_(as_int8(levels_at(scale), scale).sub_(groups))

    candidates = (_nearest_e4m3(peaks * (stretch / top)) for stretch in stretches)
    scale = best_of(candidates, error_of)
    levels = levels_at(scale)
    row_scale_by_group = row_scales.expand(-1, values.shape[1] // _GROUP).flatten()
    encoding = Encoding(
        data=values,
        block_scales=scale.to(torch.float8_e4m3fn).view(len(values), -1),
        original=groups * row_scale_by_group,
        restored=as_int8(levels, scale).mul_(row_scale_by_group),
        row_scales=row_scales.flatten(),
    )
    return levels, encoding


def _with_planes(encoding: Encoding, *planes: torch.Tensor) -> Encoding:
    """Return the encoding with these bit planes, side by side, as its data."""
    return replace(encoding, data=torch.cat(planes, dim=1).view(torch.int8))


def _low_plane(codes: torch.Tensor) -> torch.Tensor:
    """Pack the low 4 bits of each code, two to a byte, with the first lowest."""
    return (codes[:, 0::2] & 0x0F) | (codes[:, 1::2] << 4)


def _high_plane(codes: torch.Tensor) -> torch.Tensor:
    """Pack the high 2 bits of each 6-bit code, four to a byte, with the first lowest."""
    high = codes >> 4
    return high[:, 0::4] | (high[:, 1::4] << 2) | (high[:, 2::4] << 4) | (high[:, 3::4] << 6)


def w4a8(values: torch.Tensor) -> Encoding:
    """Encode rows as 4-bit indices into the codebook."""
    book = codebook(values.device)
    # The nearest code and level at each point of a fine grid, so that no value has to search the codebook.
    grid = torch.linspace(-1, 1, 2 * _LOOKUP_STEPS + 1, device=values.device)
    code_table = (grid[:, None] - book).abs().argmin(dim=1)
    level_table = book[code_table]

    def nearest_level(scaled: torch.Tensor) -> torch.Tensor:
        return _look_up(level_table, scaled)

    levels, encoding = _on_int8_grid(values, nearest_level, top=_W4A8_TOP, stretches=_W4A8_STRETCHES)
    plane = _low_plane(as_rows(_look_up(code_table.to(torch.uint8), levels), len(values)))
    return _with_planes(encoding, plane)


def _look_up(table: torch.Tensor, scaled: torch.Tensor) -> torch.Tensor:
    """Return the nearest entry to each value, in a table that runs from -1 to 1."""
    indices = scaled.clamp(-1, 1).mul_(_LOOKUP_STEPS).add_(_LOOKUP_STEPS + 0.5).int()
    return table.index_select(0, indices.flatten()).view(scaled.shape)


def w6a8(values: torch.Tensor) -> Encoding:
    """Encode rows as 6-bit codes. The levels are whole numbers, and a code is its level plus 32."""

    def nearest_level(scaled: torch.Tensor) -> torch.Tensor:
        return scaled.round_().clamp_(-_W6A8_TOP, _W6A8_TOP)

    levels, encoding = _on_int8_grid(values, nearest_level, top=_W6A8_TOP, stretches=_W6A8_STRETCHES)
    codes = as_rows(levels.add_(32).to(torch.uint8), len(values))
    return _with_planes(encoding, _low_plane(codes), _high_plane(codes))
