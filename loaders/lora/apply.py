"""Merge LoRAs into a checkpoint: lazily, in float32, before anything is rounded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..core.meter import Meter, sample
from ..core.report import Report
from ..core.weights import Derived, Fill, Weight
from ..families.checkpoint import Checkpoint
from ..recipe.lora import Lora
from ..recipe.metadata import inherited
from .maths import Apply, Factors, prepare, read_factors
from .names import Target
from .plan import LoraPlan, Update, plan_lora


@dataclass(frozen=True)
class _Step:
    update: Update
    change: Meter
    factors: Factors | None


class Adapted(Derived):
    """A weight with an update on top. Its factors are read when it is, unless they are given.

    Updates on updates become one list, so that a long stack is not a deep one.
    """

    _steps: tuple[_Step, ...]

    def __init__(self, base: Weight, update: Update, change: Meter, factors: Factors | None = None) -> None:
        earlier: tuple[_Step, ...] = ()
        if isinstance(base, Adapted):
            earlier = base._steps
            base = base.sources[0]
        super().__init__(base.shape, [base])
        self._steps = (*earlier, _Step(update, change, factors))

    def filler(self, device: torch.device) -> Fill:
        fill_base = self.sources[0].filler(device)
        prepared: list[tuple[_Step, Apply]] = []

        def fill(out: torch.Tensor, start: int) -> None:
            fill_base(out, start)
            for step, apply in prepared:
                self._apply(step, apply, out, start)

        for step in self._steps:  # meanwhile `fill` gives the weight as it is ahead of this step
            prepared.append((step, prepare(step.update, step.factors or read_factors(step.update), fill, device)))
        return fill

    def _apply(self, step: _Step, apply: Apply, out: torch.Tensor, start: int) -> None:
        slot = step.update.slot
        low, high = max(start, slot.start), min(start + len(out), slot.stop)
        if low < high:
            rows = out[low - start : high - start]
            original = sample(self, rows).clone()
            apply(rows, low - slot.start)
            size = (slot.stop - slot.start) * self.columns
            step.change.add(slot.weight, size, original, sample(self, rows) - original, slot.start)


def target_of(checkpoint: Checkpoint) -> Target:
    family = checkpoint.family
    shapes = {name: weight.shape for name, weight in checkpoint.weights.items()}
    text = family is not None and family.kind == "text_encoder"
    return Target(checkpoint.name, shapes, family, text)


def adapt(weights: Mapping[str, Weight], plans: Iterable[LoraPlan]) -> dict[str, Weight]:
    """Put each update on its weight, where that weight is among these."""
    adapted = dict(weights)
    for plan in plans:
        for update in plan.updates:
            if (name := update.slot.weight) in adapted:
                adapted[name] = Adapted(adapted[name], update, plan.change)
    return adapted


def record(checkpoint: Checkpoint, plans: Sequence[LoraPlan]) -> Checkpoint:
    """Add LoRAs to a checkpoint's recipe and licences."""
    if not plans:
        return checkpoint
    licences = inherited([checkpoint.metadata], licences_from=[plan.metadata for plan in plans])
    recipe = {**checkpoint.recipe, "loras": [*checkpoint.recipe.get("loras", []), *(plan.recipe for plan in plans)]}
    metadata = {**checkpoint.metadata, **licences}
    return replace(checkpoint, metadata=metadata, recipe=recipe, loras=(*checkpoint.loras, *plans))


def with_loras(checkpoint: Checkpoint, loras: Sequence[Lora], report: Report, *, alone: bool = False) -> Checkpoint:
    target = target_of(checkpoint)
    plans = [plan for lora in loras if (plan := plan_lora(lora, target, report, alone=alone))]
    return record(replace(checkpoint, weights=adapt(checkpoint.weights, plans)), plans)
