"""Find the largest share of a change without sorting it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy
import torch

from .mixing import Mixing

_SAMPLE = 1 << 14
_MARGIN = 320  # five standard deviations of a value's place in the sample


@dataclass(frozen=True)
class Trim:
    smallest: float
    """The smallest size that is kept."""
    end: int
    """Changes of just that size are kept only before this position, as a stable sort would have it."""

    def apply(self, change: torch.Tensor, position: int) -> None:
        flat = change.view(-1)
        split = min(max(self.end - position, 0), len(flat))
        just_below = float(numpy.nextafter(numpy.float32(self.smallest), numpy.float32(0)))
        for part, limit in ((flat[:split], just_below), (flat[split:], self.smallest)):
            part.copy_(torch.nn.functional.hardshrink(part, limit))


def trims_for(mixing: Mixing) -> list[Trim]:
    count = max(1, int(mixing.density * mixing.weight.numel))
    if count >= mixing.weight.numel:
        return [Trim(0.0, 0)] * len(mixing.models)
    assert mixing.base
    sizes, trims = torch.empty(mixing.weight.rows, mixing.weight.columns, device="cpu"), []
    for model in mixing.models:
        for change, start in mixing.chunks():
            model(change, start)
            mixing.base(base := change.new_empty(change.shape), start)
            sizes[start : start + len(change)] = change.sub_(base).abs_()
        trims.append(_trim(sizes.view(-1).numpy(), count))
    return trims


def _trim(sizes: Any, count: int) -> Trim:
    """A sample shows roughly where the limit is, so that only the sizes near it have to be ordered."""
    sample = numpy.sort(sizes[numpy.random.default_rng(0).integers(0, len(sizes), _SAMPLE)])
    place = _SAMPLE - count * _SAMPLE // len(sizes)
    guess = (sample[max(0, place - _MARGIN)], sample[min(_SAMPLE - 1, place + _MARGIN)])
    for low, high in (guess, (0, numpy.inf)):
        too_large = sizes > high
        positions = numpy.flatnonzero((sizes >= low) ^ too_large) if high else numpy.empty(0, int)
        wanted = count - numpy.count_nonzero(too_large)
        if not high and wanted > 0:  # most of it has not changed, so all that has is kept
            return Trim(0.0, 0)
        if 0 < wanted <= len(positions):
            near = sizes[positions]
            smallest = numpy.sort(near)[-wanted]  # partition is many times slower on the repeats that bf16 gives
            equal = positions[near == smallest]
            return Trim(float(smallest), int(equal[wanted - numpy.count_nonzero(near > smallest) - 1]) + 1)
    return Trim(0.0, 0)  # NaN, which the rounding will report
