"""The trim step of TIES: find the largest values of a delta without sorting it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray

from .mixing import Mixing

_SAMPLE_SIZE = 1 << 14
_MARGIN = 320  # five standard deviations of a value's place in the sample


@dataclass(frozen=True)
class Trim:
    """Which values of one model's delta are kept."""

    threshold: float
    """The smallest magnitude that is kept."""
    end: int
    """Values of just that magnitude are kept only before this position, as a stable sort would have it."""

    def apply(self, delta: torch.Tensor, position: int) -> None:
        """Set the other values to 0, in a chunk whose first value is at `position` in the whole weight."""
        flat = delta.view(-1)
        split = min(max(self.end - position, 0), len(flat))
        just_below = float(numpy.nextafter(numpy.float32(self.threshold), numpy.float32(0)))
        _zero_up_to(flat[:split], just_below)
        _zero_up_to(flat[split:], self.threshold)


_KEEP_ALL = Trim(threshold=0.0, end=0)


def _zero_up_to(values: torch.Tensor, magnitude: float) -> None:
    values.copy_(torch.nn.functional.hardshrink(values, magnitude))


def trims_for(mixing: Mixing) -> list[Trim]:
    """Return each model's trim. It reads the whole of one delta at a time."""
    count = max(1, int(mixing.density * mixing.weight.numel))
    if count >= mixing.weight.numel:
        return [_KEEP_ALL] * len(mixing.models)
    assert mixing.base
    magnitudes = torch.empty(mixing.weight.rows, mixing.weight.columns, device="cpu")
    trims = []
    for fill_model in mixing.models:
        for rows, start in mixing.chunks():
            fill_model(rows, start)
            base = rows.new_empty(rows.shape)
            mixing.base(base, start)
            magnitudes[start : start + len(rows)] = rows.sub_(base).abs_()
        trims.append(_find_trim(magnitudes.view(-1).numpy(), count))
    return trims


def _find_trim(magnitudes: NDArray[numpy.float32], count: int) -> Trim:
    """Return the trim that keeps the `count` largest.

    A sample shows roughly where the threshold is, so that only the magnitudes near it have to be sorted.
    """
    generator = numpy.random.default_rng(0)
    sample = numpy.sort(magnitudes[generator.integers(0, len(magnitudes), _SAMPLE_SIZE)])
    place = _SAMPLE_SIZE - count * _SAMPLE_SIZE // len(magnitudes)
    low = sample[max(0, place - _MARGIN)]
    high = sample[min(_SAMPLE_SIZE - 1, place + _MARGIN)]
    trim = _trim_between(magnitudes, count, low, high)
    if trim is None:  # the sample misled
        trim = _trim_between(magnitudes, count, 0, numpy.inf)
    if trim is None:  # NaN, which the rounding will report
        return _KEEP_ALL
    return trim


def _trim_between(magnitudes: NDArray[numpy.float32], count: int, low: float, high: float) -> Trim | None:
    """Return the trim that keeps the `count` largest, or None if its threshold is not between `low` and `high`."""
    is_above = magnitudes > high
    still_wanted = count - numpy.count_nonzero(is_above)
    if still_wanted <= 0:
        return None
    if high == 0:  # most of the weight has not changed, so all that has is kept
        return _KEEP_ALL
    positions = numpy.flatnonzero((magnitudes >= low) ^ is_above)
    if still_wanted > len(positions):
        return None
    candidates = magnitudes[positions]
    threshold = numpy.sort(candidates)[-still_wanted]  # partition is many times slower on the repeats that bf16 gives
    tied_positions = positions[candidates == threshold]
    tied_wanted = still_wanted - numpy.count_nonzero(candidates > threshold)
    return Trim(float(threshold), end=int(tied_positions[tied_wanted - 1]) + 1)
