"""The part of a sampling run in which a LoRA acts."""

from __future__ import annotations

from typing import NamedTuple

from ..core.errors import WeightloomError


class StepRange(NamedTuple):
    """From 0, where sampling starts, to 1, where it ends, as ComfyUI's start_percent and end_percent count."""

    start: float = 0.0
    end: float = 1.0

    def __str__(self) -> str:
        return f"from {self.start:g} to {self.end:g} of the steps"

    def within(self, other: StepRange) -> StepRange:
        """The part that is in both, which may be empty."""
        return StepRange(max(self.start, other.start), min(self.end, other.end))

    @property
    def is_empty(self) -> bool:
        return self.start >= self.end

    def check(self, name: str) -> None:
        """Refuse a range that holds no step. `name` is its LoRA's."""
        if not (0 <= self.start <= 1 and 0 <= self.end <= 1):
            raise WeightloomError(f"{name[:200]} is set to act {self}. Give start and end from 0 to 1, such as 0.3.")
        if self.is_empty:
            raise WeightloomError(f"{name[:200]} is set to act {self}, which is never. Make start less than end.")


ALL_STEPS = StepRange()


def cannot_bake(name: str, steps: StepRange) -> WeightloomError:
    """The error for a LoRA with a range that something would put into weights."""
    return WeightloomError(
        f"{name[:200]} acts only {steps}, which weights cannot hold. To sample with it, use Apply LoRAs after any "
        "merge, and one of ComfyUI's samplers. To bake it in, set its start to 0 and its end to 1."
    )
