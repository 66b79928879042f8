"""Encoders for ComfyUI's block formats. They take rows a chunk at a time, where comfy-kitchen needs them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .scale_search import TINY, as_columns, as_rows, best_of, inverse, squares

E4M3_MAX = 448.0
NVFP4_DIVISORS = (6.0, 4.0, 6.5, 4.35)
"""A block's scale is its largest value over one of these."""
_EXPONENT = 0x7F800000
_LOOKUP_STEPS = 512


@dataclass(frozen=True)
class Encoding:
    data: torch.Tensor
    block_scales: torch.Tensor
    original: torch.Tensor
    restored: torch.Tensor
    """In the same arrangement as `original`."""
    row_scales: torch.Tensor | None = None


def _e4m3(scales: torch.Tensor) -> torch.Tensor:
    """The nearest FP8 values. Adding a large power of two rounds off the other bits, faster than a cast and back."""
    rounded = scales.clamp(2.0**-9, E4M3_MAX)
    power = _power_below(rounded).clamp_min_(2.0**-6)
    return rounded.add_(power, alpha=2**20).sub_(power, alpha=2**20)


def _power_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _EXPONENT).view(torch.float32)


def mxfp8(values: torch.Tensor) -> Encoding:
    """A block's scale is the smallest power of two that brings it into range."""
    blocks = values.view(-1, 32)
    wanted = (blocks.abs().amax(dim=1, keepdim=True) / E4M3_MAX).clamp_min_(2.0**-126)
    exponents = (wanted.view(torch.int32) + 0x7FFFFF) >> 23
    scale = (exponents << 23).view(torch.float32)
    data = (blocks / scale).to(torch.float8_e4m3fn)
    some = max(1, len(blocks) // 32)  # FP8 is slow to widen
    exponents = exponents.to(torch.uint8).view(len(values), -1)
    return Encoding(data.view(values.shape), exponents, blocks[:some], data[:some].float() * scale[:some])


def _e2m1(magnitudes: torch.Tensor, out: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, in the same way."""
    torch.bitwise_and(magnitudes.view(torch.int32), _EXPONENT, out=power.view(torch.int32))
    torch.add(magnitudes, power.clamp_min_(1), alpha=2**22, out=out)
    return out.sub_(power, alpha=2**22).clamp_max_(6)


def nvfp4(values: torch.Tensor, overall: float) -> Encoding:
    columns = as_columns(values, 16)
    magnitudes = columns.abs()
    peaks = magnitudes.amax(dim=0).div_(overall)
    scaled, levels, spare = (torch.empty_like(magnitudes) for _ in range(3))

    def levels_at(scale: torch.Tensor) -> torch.Tensor:
        return _e2m1(torch.mul(magnitudes, (scale * overall).reciprocal_(), out=scaled), levels, spare)

    def error_of(scale: torch.Tensor) -> torch.Tensor:
        return squares(levels_at(scale).sub_(scaled)).mul_(scale.square())

    scale = best_of(_e4m3(peaks / peaks.new_tensor(NVFP4_DIVISORS)[:, None]), error_of)
    levels_at(scale)
    # Twice the level up to 2, then 5, 6 and 7.
    codes = torch.clamp_max(levels, 2, out=spare).add_(levels).clamp_max_(7).int()
    codes.sub_(columns.view(torch.int32) >> 31, alpha=8)  # the sign
    # Packed before they are turned back into rows, which is slow. An even column is a high nibble.
    pairs = torch.add(codes[1::2], codes[0::2], alpha=16)
    data = as_rows(torch.add(pairs[0::2], pairs[1::2], alpha=256).to(torch.int16), len(values)).view(torch.uint8)
    block_scales = scale.to(torch.float8_e4m3fn).view(torch.uint8).view(len(values), -1)
    return Encoding(data, block_scales, magnitudes, levels.mul_(scale * overall))


def codebook(device: torch.device) -> torch.Tensor:
    """Sixteen levels, closer together near zero, as normally distributed weights are."""
    curve = torch.linspace(-1.15, 1.15, 16, device=device).sinh()
    return curve * (0.98 / curve[-1])


def _on_int8_grid(
    values: torch.Tensor, top: float, stretches: tuple[float, ...], nearest: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, Encoding]:
    """Each value's level, and the rest. `nearest` gives the level of each scaled value, and `top` is the highest."""
    by_row = (values.abs().amax(dim=1, keepdim=True) / 127).clamp_min_(TINY)
    blocks = as_columns(values / by_row, 16)
    peaks = blocks.abs().amax(dim=0)

    def restored(levels: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return (levels * scale).round_().clamp_(-127, 127)

    def error_of(scale: torch.Tensor) -> torch.Tensor:
        return squares(restored(nearest(blocks * inverse(scale)), scale).sub_(blocks))

    scale = best_of((_e4m3(peaks * (stretch / top)) for stretch in stretches), error_of)
    levels, sizes = nearest(blocks * inverse(scale)), by_row.expand(-1, values.shape[1] // 16).flatten()
    block_scales = scale.to(torch.float8_e4m3fn).view(len(values), -1)
    return levels, Encoding(values, block_scales, blocks * sizes, restored(levels, scale).mul_(sizes), by_row.flatten())


def _with_data(encoding: Encoding, *planes: torch.Tensor) -> Encoding:
    data = torch.cat(planes, dim=1).view(torch.int8)
    return Encoding(data, encoding.block_scales, encoding.original, encoding.restored, encoding.row_scales)


def _nibble_pairs(codes: torch.Tensor) -> torch.Tensor:
    return codes[:, 0::2] & 15 | codes[:, 1::2] << 4


def w4a8(values: torch.Tensor) -> Encoding:
    book = codebook(values.device)
    grid = torch.linspace(-1, 1, 2 * _LOOKUP_STEPS + 1, device=values.device)
    code_at = (grid[:, None] - book).abs().argmin(dim=1)
    level_at = book[code_at]

    def looked_up(table: torch.Tensor, scaled: torch.Tensor) -> torch.Tensor:
        places = scaled.clamp(-1, 1).mul_(_LOOKUP_STEPS).add_(_LOOKUP_STEPS + 0.5).int()
        return table.index_select(0, places.flatten()).view(scaled.shape)

    levels, encoding = _on_int8_grid(values, 0.98, (0.92, 1.0, 1.09), lambda scaled: looked_up(level_at, scaled))
    return _with_data(encoding, _nibble_pairs(as_rows(looked_up(code_at.to(torch.uint8), levels), len(values))))


def w6a8(values: torch.Tensor) -> Encoding:
    levels, encoding = _on_int8_grid(
        values, 31, (0.99, 1.07, 1.16, 1.26), lambda scaled: scaled.round_().clamp_(-31, 31)
    )
    codes = as_rows(levels.add_(32).to(torch.uint8), len(values))
    tops = codes >> 4
    return _with_data(
        encoding, _nibble_pairs(codes), tops[:, 0::4] | tops[:, 1::4] << 2 | tops[:, 2::4] << 4 | tops[:, 3::4] << 6
    )
