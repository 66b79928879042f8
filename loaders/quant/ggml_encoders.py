"""Encoders for GGUF's types. Each takes float32 rows, and gives their bytes and the values that those stand for.

Like ggml's own, the K types try several scales for each sub-block, which beats plain minimum-to-maximum rounding.
The fields of a block have ggml's names, and each encoder's docstring lists them in the order that they are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from .scale_search import TINY, as_columns, best_of, inverse, sum_of_squares_

QK8_0 = 32
"""The values in a block of Q8_0."""
QK_K = 256
"""The values in a block of a K type. It is made of sub-blocks, each with a scale of its own."""

# The integer scales that Q6_K tries, as steps away from zero from the nearest one.
_Q6_K_STEPS = (0, -1, 1, 2, 3)
# The integer scale of a block's largest value, which leaves room for those steps in an int8.
_Q6_K_PEAK_SCALE = 125
# How many steps beyond the lowest and the highest code Q4_K and Q5_K try putting a sub-block's own ends.
_OVERHANGS = ((0.0, 0.0), (0.0, -0.5), (0.0, 0.5), (-0.35, 0.1), (0.35, -0.1), (0.35, 0.45), (-0.3, -0.45))
_LARGEST_6_BIT = 63


class Blocks(NamedTuple):
    """Some encoded blocks, with what is needed to measure their error."""

    data: torch.Tensor
    """A row of bytes for each block."""
    original: torch.Tensor
    restored: torch.Tensor
    """What the bytes stand for, in the same arrangement as `original`."""


def _to_fp16(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round one number for each block to fp16. Return them as a column of float32, and as two bytes each."""
    rounded = values.reshape(-1, 1).to(torch.float16)
    return rounded.float(), rounded.view(torch.uint8)


def _int8_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.int8).view(torch.uint8)


def _pack(fields: torch.Tensor, *, bits: int) -> torch.Tensor:
    """Fold the second last axis into bytes, with its first entry in the lowest bits. Return a row for each block."""
    packed = fields[..., 0, :].clone()
    for position in range(1, fields.shape[-2]):
        packed |= fields[..., position, :] << (bits * position)
    return packed.flatten(1)


def q8_0(values: torch.Tensor) -> Blocks:
    """Encode blocks of 32 values in 34 bytes, as `value = d * q`.

    d    2 bytes   fp16
    qs   32 bytes  each q, as an int8
    """
    blocks = values.view(-1, QK8_0)
    d, d_bytes = _to_fp16(blocks.abs().amax(dim=1) / 127)
    qs = (blocks * inverse(d)).round_().clamp_(-127, 127)
    data = torch.cat([d_bytes, _int8_bytes(qs)], dim=1)
    return Blocks(data, original=blocks, restored=qs.mul_(d))


def q6_k(values: torch.Tensor) -> Blocks:
    """Encode blocks of 16 sub-blocks of 16 values in 210 bytes, as `value = d * scale * (q - 32)`.

    ql      128 bytes  the low 4 bits of each q. In each half of the block, byte i has values i and i + 64
    qh      64 bytes   the high 2 bits. In each half, byte i has values i, i + 32, i + 64 and i + 96
    scales  16 bytes   each sub-block's scale, as an int8
    d       2 bytes    fp16
    """
    sub_blocks_per_block = QK_K // 16
    sub_blocks = as_columns(values, 16)
    low = sub_blocks.amin(dim=0)
    high = sub_blocks.amax(dim=0)
    peaks = torch.where(high > -low, high, low)

    block_peaks = peaks.view(-1, sub_blocks_per_block).abs().amax(dim=1)
    d, d_bytes = _to_fp16(block_peaks / (32 * _Q6_K_PEAK_SCALE))
    d = d.expand(-1, sub_blocks_per_block).flatten()

    def codes_at(scales: torch.Tensor) -> torch.Tensor:
        return (sub_blocks * inverse(scales * d)).round_().clamp_(-32, 31)

    def error_of(scales: torch.Tensor) -> torch.Tensor:
        return sum_of_squares_(codes_at(scales).mul_(scales * d).sub_(sub_blocks))

    # The scale's sign puts the peak at -32, on the side that has one more code.
    nearest = (peaks * inverse(d) / -32).round_()
    candidates = ((nearest + step * nearest.sign()).clamp_(-128, 127) for step in _Q6_K_STEPS)
    scales = best_of(candidates, error_of)
    codes = codes_at(scales)

    q = (codes + 32).to(torch.uint8).T.reshape(-1, 2, QK_K // 2)
    ql = _pack((q & 0x0F).view(-1, 2, 2, 64), bits=4)
    qh = _pack((q >> 4).view(-1, 2, 4, 32), bits=2)
    data = torch.cat([ql, qh, _int8_bytes(scales).view(-1, sub_blocks_per_block), d_bytes], dim=1)
    return Blocks(data, original=sub_blocks, restored=codes.mul_(scales * d))


def q5_k(values: torch.Tensor) -> Blocks:
    """Encode blocks of 8 sub-blocks of 32 values in 176 bytes, as `value = d * scale * q - dmin * min`.

    d       2 bytes    fp16
    dmin    2 bytes    fp16
    scales  12 bytes   each sub-block's scale and min, in 6 bits each
    qh      32 bytes   the high bit of each q. Bit j of byte i belongs to value i of sub-block j
    qs      128 bytes  the low 4 bits, arranged as in Q4_K
    """
    head, q, original, restored = _quantise_with_mins(values, largest_q=31)
    qh = _pack(q >> 4, bits=1)
    qs = _pack((q & 0x0F).view(-1, 4, 2, 32), bits=4)
    return Blocks(torch.cat([head, qh, qs], dim=1), original, restored)


def q4_k(values: torch.Tensor) -> Blocks:
    """Encode blocks of 8 sub-blocks of 32 values in 144 bytes, as `value = d * scale * q - dmin * min`.

    d       2 bytes    fp16
    dmin    2 bytes    fp16
    scales  12 bytes   each sub-block's scale and min, in 6 bits each
    qs      128 bytes  each q, in 4 bits. Every 32 bytes hold two sub-blocks, the first in their low nibbles
    """
    head, q, original, restored = _quantise_with_mins(values, largest_q=15)
    qs = _pack(q.view(-1, 4, 2, 32), bits=4)
    return Blocks(torch.cat([head, qs], dim=1), original, restored)


class _UnpackedBlocks(NamedTuple):
    """Blocks of Q4_K or Q5_K, which differ only in how many bits a q has."""

    head: torch.Tensor
    """The bytes of `d`, `dmin` and `scales`."""
    q: torch.Tensor
    """One byte each, by block, sub-block and value."""
    original: torch.Tensor
    restored: torch.Tensor


def _quantise_with_mins(values: torch.Tensor, *, largest_q: int) -> _UnpackedBlocks:
    sub_blocks_per_block = QK_K // 32
    sub_blocks = as_columns(values, 32)
    best_steps, best_offsets = _best_lines(sub_blocks, largest_q).view(2, -1, sub_blocks_per_block)

    d, d_bytes = _to_fp16(best_steps.amax(dim=1) / _LARGEST_6_BIT)
    dmin, dmin_bytes = _to_fp16(best_offsets.amax(dim=1) / _LARGEST_6_BIT)
    scales = (best_steps * inverse(d)).round_().clamp_(0, _LARGEST_6_BIT)
    mins = (best_offsets * inverse(dmin)).round_().clamp_(0, _LARGEST_6_BIT)

    # The codes are chosen for the steps and offsets as they are stored, not as they were fitted.
    steps = (scales * d).flatten()
    offsets = (mins * dmin).flatten()
    codes = _nearest_codes(sub_blocks, steps, offsets, largest_q)

    scale_bytes = _scale_bytes(scales.to(torch.uint8), mins.to(torch.uint8))
    q = codes.to(torch.uint8).T.reshape(-1, sub_blocks_per_block, 32)
    head = torch.cat([d_bytes, dmin_bytes, *scale_bytes], dim=1)
    return _UnpackedBlocks(head, q, original=sub_blocks, restored=codes.mul_(steps).sub_(offsets))


def _scale_bytes(scales: torch.Tensor, mins: torch.Tensor) -> list[torch.Tensor]:
    """Pack each block's 8 scales and 8 mins, of 6 bits each, into three runs of 4 bytes. For i from 0 to 3:

    byte i      scale i, under the high 2 bits of scale i + 4
    byte i + 4  min i, under the high 2 bits of min i + 4
    byte i + 8  the low 4 bits of scale i + 4, under those of min i + 4
    """
    return [
        scales[:, :4] | ((scales[:, 4:] >> 4) << 6),
        mins[:, :4] | ((mins[:, 4:] >> 4) << 6),
        (scales[:, 4:] & 0x0F) | (mins[:, 4:] << 4),
    ]


def _nearest_codes(sub_blocks: torch.Tensor, step: torch.Tensor, offset: torch.Tensor, largest_q: int) -> torch.Tensor:
    return (sub_blocks + offset).mul_(inverse(step)).round_().clamp_(0, largest_q)


def _best_lines(sub_blocks: torch.Tensor, largest_q: int) -> torch.Tensor:
    """Fit `value = step * q - offset` to each sub-block. Return a row of steps and a row of offsets, none negative."""
    low = sub_blocks.amin(dim=0).clamp_max_(0)
    high = sub_blocks.amax(dim=0)
    mean = sub_blocks.mean(dim=0)
    centred = sub_blocks - mean
    lines = []
    for below, above in _OVERHANGS:
        trial_step = (high - low) / (largest_q + below + above)
        codes = _nearest_codes(sub_blocks, trial_step, -low - trial_step * below, largest_q)

        # The least-squares line through those codes.
        code_mean = codes.mean(dim=0)
        covariance = (codes.sub_(code_mean) * centred).sum(dim=0)
        variance = sum_of_squares_(codes)
        fitted_step = torch.where(variance > 0, covariance / variance.clamp_min(TINY), trial_step)
        fitted_offset = fitted_step * code_mean - mean

        # A line that needs a negative offset is no use, so the one from minimum to maximum takes its place.
        is_usable = fitted_offset >= 0
        step = torch.where(is_usable, fitted_step, (high - low) / largest_q)
        offset = torch.where(is_usable, fitted_offset, -low)
        # Least squares gives the error too, less a constant. The mask gives an unusable line 0, which is the worst.
        error = -fitted_step * covariance * is_usable
        lines.append(torch.stack([step, offset, error]))
    return best_of(lines, error_of=lambda line: line[2])[:2]


ENCODERS: dict[str, Callable[[torch.Tensor], Blocks]] = {"Q8_0": q8_0, "Q6_K": q6_k, "Q5_K": q5_k, "Q4_K": q4_k}
