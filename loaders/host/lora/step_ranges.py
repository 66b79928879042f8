"""A sampler's steps, and which of them a range holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...core.wording import counted
from ...recipe.steps import StepRange

_TOLERANCE = 1e-5
"""A step's sigma is a float32, so one that is meant to lie on the edge of a range may be just beside it."""

ToSigma = Callable[[float], float]
"""A model's percent_to_sigma."""


@dataclass
class Schedule:
    """The noise levels that a sampler goes through, and where it is now."""

    sigmas: list[float]
    adds_noise: bool
    """False for a sampler that takes over from another."""
    sigma: float
    step: int = 0

    @property
    def steps(self) -> range:
        return range(len(self.sigmas) - 1)

    def move_to(self, sigma: float) -> None:
        """Find the step of a noise level. The search starts at the present one, since levels may come twice."""
        self.sigma = sigma
        for step in (*self.steps[self.step :], *self.steps[: self.step]):
            first, last = self.sigmas[step : step + 2]
            is_inside = min(first, last) < sigma < max(first, last) and not _is_close(sigma, last)
            if is_inside or _is_close(sigma, first):
                self.step = step
                return

    def is_in(self, steps: StepRange, to_sigma: ToSigma) -> bool:
        start, end = _sigmas_of(steps, to_sigma)
        return end < self.sigma <= start and steps.start_at_step <= self.step < steps.end_at_step

    def why_never_in(self, steps: StepRange, to_sigma: ToSigma) -> str:
        """Why no step fell in a range, and the remedy. Empty if it belongs to another part of a split run."""
        count = counted(len(self.steps), "step")
        if steps.counts_steps:
            return f"the sampler has only {count}. Lower its start_at_step, or use more steps."
        start, end = _sigmas_of(steps, to_sigma)
        if 0 < start <= self.sigmas[-1] * (1 + 2 * _TOLERANCE):
            return ""
        if self.sigmas[0] > end:
            return f"none of the sampler's {count} begins there. Widen its range, or count it in steps."
        if self.adds_noise:
            return "the sampler starts after that. Raise its denoise, or count the range in steps."
        return ""


def _is_close(sigma: float, other: float) -> bool:
    return math.isclose(sigma, other, rel_tol=_TOLERANCE)


def _sigmas_of(steps: StepRange, to_sigma: ToSigma) -> tuple[float, float]:
    """The sigmas at which a range starts and ends. A step that begins at its end is outside it."""
    return (
        float(to_sigma(steps.start)) * (1 + _TOLERANCE) if steps.start > 0 else math.inf,
        float(to_sigma(steps.end)) * (1 + _TOLERANCE) if steps.end < 1 else -math.inf,
    )
