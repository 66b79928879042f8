"""The part of a sampling run in which a LoRA acts."""

from __future__ import annotations

from typing import NamedTuple

from ..core.errors import WeightloomError

LAST_STEP = 10_000
"""What KSampler (Advanced) has as its end_at_step, to go to the end."""


class StepRange(NamedTuple):
    """A part of the denoising, or some of a sampler's steps.

    `start` and `end` go from 0 to 1, as ComfyUI's start_percent and end_percent do. The others count as
    KSampler (Advanced) does.
    """

    start: float = 0.0
    end: float = 1.0
    start_at_step: int = 0
    end_at_step: int = LAST_STEP

    def __str__(self) -> str:
        if not self.counts_steps:
            return f"from {self.start:g} to {self.end:g} of the denoising"
        if self.end_at_step >= LAST_STEP:
            return f"from step {self.start_at_step + 1} on"
        return f"in {steps_text(range(self.start_at_step, self.end_at_step))}"

    @property
    def counts_steps(self) -> bool:
        return self.start_at_step != 0 or self.end_at_step < LAST_STEP

    @property
    def has_both_kinds(self) -> bool:
        return self.counts_steps and (self.start, self.end) != (0, 1)

    @property
    def is_empty(self) -> bool:
        return self.start >= self.end or self.start_at_step >= self.end_at_step

    def within(self, other: StepRange) -> StepRange:
        """The part that is in both, which may be empty."""
        return StepRange(
            max(self.start, other.start),
            min(self.end, other.end),
            max(self.start_at_step, other.start_at_step),
            min(self.end_at_step, other.end_at_step),
        )

    def overlaps(self, other: StepRange) -> bool:
        """Whether the two are known to share a step. Of two kinds, only a sampler can tell."""
        shared = self.within(other)
        return not (shared.is_empty or shared.has_both_kinds)

    def as_fields(self) -> dict[str, float]:
        """The two fields of its kind, as a row of the LoRAs node has them."""
        if self.counts_steps:
            return {"start_at_step": self.start_at_step, "end_at_step": self.end_at_step}
        return {"start": self.start, "end": self.end}

    def check(self, name: str) -> None:
        """Refuse a range that holds no step, or is of both kinds. `name` is its LoRA's."""
        name = name[:200]
        if self.has_both_kinds:
            raise WeightloomError(
                f"{name} has two kinds of range. Use start and end, or start_at_step and end_at_step, and not both."
            )
        if not 0 <= self.start_at_step < self.end_at_step <= LAST_STEP:
            raise WeightloomError(
                f"{name} has start_at_step {self.start_at_step} and end_at_step {self.end_at_step}. "
                f"Give both from 0 to {LAST_STEP}, and make start_at_step the smaller."
            )
        if not (0 <= self.start <= 1 and 0 <= self.end <= 1):
            raise WeightloomError(
                f"{name} is set to act {self}. Give start and end from 0 to 1, such as 0.3. "
                "To count steps, use start_at_step and end_at_step."
            )
        if self.is_empty:
            raise WeightloomError(f"{name} is set to act {self}, which is never. Make start less than end.")


ALL_STEPS = StepRange()


def steps_text(steps: range | list[int]) -> str:
    """Some steps in order, as people count them: [0, 1, 2, 5] is "steps 1\u20133, 6"."""
    runs: list[list[int]] = []
    for step in steps:
        if runs and runs[-1][-1] == step:
            runs[-1][1:] = [step + 1]
        else:
            runs.append([step + 1])
    noun = "step" if len(steps) == 1 else "steps"
    return f"{noun} " + ", ".join("\u2013".join(map(str, run)) for run in runs)


def cannot_bake(name: str, steps: StepRange) -> WeightloomError:
    """The error for a LoRA with a range that something would put into weights."""
    return WeightloomError(
        f"{name[:200]} acts only {steps}, which weights cannot hold. To sample with it, use Apply LoRAs after any "
        "merge, and one of ComfyUI's samplers. To bake it in, take its range off."
    )
