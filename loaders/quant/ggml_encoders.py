"""Encoders for GGUF's types. Each takes float32 rows, and gives their bytes and the values that those stand for.

Like ggml's own they try several scales for each block, which plain minimum-to-maximum rounding loses to.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from .scale_search import TINY, as_columns, best_of, inverse, squares

Blocks = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The bytes of each block; then the values as they were and as they are restored, in any one arrangement."""
# How many steps beyond the lowest and the highest code a block's own ends are put.
_OVERHANGS = ((0.0, 0.0), (0.0, -0.5), (0.0, 0.5), (-0.35, 0.1), (0.35, -0.1), (0.35, 0.45), (-0.3, -0.45))


def _half(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounded to fp16, and those as bytes."""
    rounded = values.reshape(-1, 1).to(torch.float16)
    return rounded.float(), rounded.view(torch.uint8)


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Fold the second last axis into bytes, its first entry lowest."""
    result = codes[..., 0, :].clone()
    for position in range(1, codes.shape[-2]):
        result |= codes[..., position, :] << bits * position
    return result.flatten(1)


def q8_0(values: torch.Tensor) -> Blocks:
    blocks = values.view(-1, 32)
    scale, scale_bytes = _half(blocks.abs().amax(dim=1) / 127)
    codes = (blocks * inverse(scale)).round_().clamp_(-127, 127)
    return torch.cat([scale_bytes, codes.to(torch.int8).view(torch.uint8)], dim=1), blocks, codes.mul_(scale)


def q6_k(values: torch.Tensor) -> Blocks:
    blocks = as_columns(values, 16)
    low, high = blocks.amin(dim=0), blocks.amax(dim=0)
    peak = torch.where(high > -low, high, low)  # it gets the side that has one more code

    def codes_at(scale: torch.Tensor) -> torch.Tensor:
        return (blocks * inverse(scale)).round_().clamp_(-32, 31)

    overall, overall_bytes = _half(peak.view(-1, 16).abs().amax(dim=1) / (32 * 125))
    unit = overall.expand(-1, 16).flatten()
    nearest = (peak * inverse(unit) / -32).round_()
    candidates = ((nearest + step * nearest.sign()).clamp_(-128, 127) for step in (0, -1, 1, 2, 3))
    steps = best_of(candidates, lambda steps: squares(codes_at(steps * unit).mul_(steps * unit).sub_(blocks)))
    codes = codes_at(steps * unit)
    stored = (codes + 32).to(torch.uint8).T.reshape(-1, 2, 128)
    low_bits, high_bits = _packed((stored & 15).view(-1, 2, 2, 64), 4), _packed((stored >> 4).view(-1, 2, 4, 32), 2)
    data = torch.cat([low_bits, high_bits, steps.to(torch.int8).view(torch.uint8).view(-1, 16), overall_bytes], dim=1)
    return data, blocks, codes.mul_(steps * unit)


def _codes(blocks: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, top: int) -> torch.Tensor:
    return (blocks + offset).mul_(inverse(scale)).round_().clamp_(0, top)


def _best_line(blocks: torch.Tensor, top: int) -> torch.Tensor:
    """Each block's scale and offset, for value = scale * code - offset. Neither can be negative."""
    low, high = blocks.amin(dim=0).clamp_max_(0), blocks.amax(dim=0)
    mean = blocks.mean(dim=0)
    centred = blocks - mean
    lines = []
    for below, above in _OVERHANGS:
        step = (high - low) / (top + below + above)
        codes = _codes(blocks, step, -low - step * below, top)
        code_mean = codes.mean(dim=0)
        covariance = (codes.sub_(code_mean) * centred).sum(dim=0)
        variance = squares(codes)
        scale = torch.where(variance > 0, covariance / variance.clamp_min(TINY), step)
        offset = scale * code_mean - mean
        # Least squares gives the error too, less a constant. A line that needs a negative offset is no use.
        usable = offset >= 0
        plain_step = (high - low) / top
        line = [torch.where(usable, scale, plain_step), torch.where(usable, offset, -low), -scale * covariance * usable]
        lines.append(torch.stack(line))
    return best_of(lines, lambda line: line[2])[:2]


def _with_offsets(values: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """For Q4_K and Q5_K: the bytes of the scales, the codes by block, and the values as they were and are restored."""
    blocks = as_columns(values, 32)
    six_bits, overall_bytes, rounded = [], [], []
    for numbers in _best_line(blocks, top).view(2, -1, 8):
        overall, as_bytes = _half(numbers.amax(dim=1) / 63)
        steps = (numbers * inverse(overall)).round_().clamp_(0, 63)
        six_bits.append(steps.to(torch.uint8))
        overall_bytes.append(as_bytes)
        rounded.append((steps * overall).flatten())
    scale, offset = rounded
    codes = _codes(blocks, scale, offset, top)
    # The first four of each have a byte to themselves, whose top bits hold those of the last four.
    firsts = [steps[:, :4] | steps[:, 4:] >> 4 << 6 for steps in six_bits]
    lasts = six_bits[0][:, 4:] & 15 | six_bits[1][:, 4:] << 4
    stored = codes.to(torch.uint8).T.reshape(-1, 8, 32)
    return torch.cat([*overall_bytes, *firsts, lasts], dim=1), stored, blocks, codes.mul_(scale).sub_(offset)


def q5_k(values: torch.Tensor) -> Blocks:
    scales, codes, blocks, restored = _with_offsets(values, 31)
    data = torch.cat([scales, _packed(codes >> 4, 1), _packed((codes & 15).view(-1, 4, 2, 32), 4)], dim=1)
    return data, blocks, restored


def q4_k(values: torch.Tensor) -> Blocks:
    scales, codes, blocks, restored = _with_offsets(values, 15)
    return torch.cat([scales, _packed(codes.view(-1, 4, 2, 32), 4)], dim=1), blocks, restored


ENCODERS: dict[str, Callable[[torch.Tensor], Blocks]] = {"Q8_0": q8_0, "Q6_K": q6_k, "Q5_K": q5_k, "Q4_K": q4_k}
