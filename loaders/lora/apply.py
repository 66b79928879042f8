"""Apply LoRAs to a checkpoint: lazily, in float32, before anything is rounded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..core.meter import Meter, sample
from ..core.report import Report
from ..core.weights import Computed, Fill, InMemory, Reading, Weight
from ..families.bundled_encoders import encoders_in, with_encoders
from ..families.checkpoint import Checkpoint
from ..recipe.lora import Lora, OtherModel
from ..recipe.metadata import inherited, joined_triggers
from ..recipe.tree import WithLoras
from .maths import Apply, Factors, grown, grown_shape, prepare, read_factors, reads_whole_weight, rows_of
from .names import Slot, Target
from .plan import LoraPlan, one_plan_each, plan_loras, refuse_unused
from .update import Update


@dataclass(frozen=True)
class _Step:
    update: Update
    change: Meter
    factors: Factors | None


class _Grown(Computed):
    """A weight padded with zeros to a larger shape."""

    def filler(self, reading: Reading) -> Fill:
        padded = grown(self.sources[0].values(reading.device), self.shape)
        return InMemory(padded).filler(reading)


class Adapted(Computed):
    """A weight with an update on top. Its factors are read when it is, unless they are given.

    Updates on updates become one list, so that a long stack is not a deep one.
    """

    _steps: tuple[_Step, ...]

    def __init__(self, base: Weight, update: Update, change: Meter, factors: Factors | None = None) -> None:
        earlier: tuple[_Step, ...] = ()
        shape = grown_shape(base.shape, update)
        if shape != base.shape:
            base = _Grown(shape, [base])
        if isinstance(base, Adapted):
            earlier = base._steps
            base = base.sources[0]
        super().__init__(base.shape, [base])
        self._steps = (*earlier, _Step(update, change, factors))
        self.also_reads = [tensor for step in self._steps for tensor in step.update.tensors.values()]

    def filler(self, reading: Reading) -> Fill:
        whole_weight_steps = [step for step in self._steps if reads_whole_weight(step.update)]
        if len(whole_weight_steps) > 1:
            return InMemory(self._compute_whole(reading)).filler(reading)
        fill_base = reading.of(self.sources[0])
        prepared: list[tuple[_Step, Apply]] = []

        def fill(out: torch.Tensor, start: int) -> None:
            fill_base(out, start)
            for step, apply in prepared:
                self._apply(step, apply, out, start)

        def before(out: torch.Tensor, start: int) -> None:
            """Fill in the weight as it is ahead of the step being prepared, less any columns that another has added."""
            rows = out
            if out.shape[1] != self.columns:
                rows = out.new_empty(len(out), self.columns)
            fill(rows, start)
            out.copy_(rows[:, : out.shape[1]])

        # `fill` applies only the steps that are prepared so far, which is what `before` needs.
        for step in self._steps:
            factors = step.factors or read_factors(step.update)
            prepared.append((step, prepare(step.update, factors, before, reading.device)))
        return fill

    def _compute_whole(self, reading: Reading) -> torch.Tensor:
        """Apply each step in turn to the whole weight.

        Chunk by chunk, each update that reads the whole weight would redo all those before it.
        """
        whole = torch.empty((self.rows, self.columns), dtype=torch.float32, device=reading.device)
        spans = list(self.spans(reading.device))
        fill_base = reading.of(self.sources[0])
        for start, stop in spans:
            fill_base(whole[start:stop], start)
        for step in self._steps:
            factors = step.factors or read_factors(step.update)
            apply = prepare(step.update, factors, rows_of(whole), reading.device)
            for start, stop in spans:
                self._apply(step, apply, whole[start:stop], start)
        return whole

    def _apply(self, step: _Step, apply: Apply, out: torch.Tensor, start: int) -> None:
        """Apply a step to those rows of a chunk that lie in its slot, and measure the change."""
        slot = step.update.slot
        low = max(start, slot.start)
        high = min(start + len(out), slot.stop)
        if low >= high:
            return
        rows = out[low - start : high - start, : slot.columns]
        original = sample(self, rows).clone()
        apply(rows, low - slot.start)
        difference = sample(self, rows) - original
        step.change.add(slot.weight, slot.rows * self.columns, original, difference, slot.start)


def target_of(checkpoint: Checkpoint) -> Target:
    """Describe a checkpoint as a model that LoRAs can land on."""
    family = checkpoint.family_or_generic
    return Target(checkpoint.name, checkpoint.shapes, family, text=family.kind == "text_encoder")


def adapt(weights: Mapping[str, Weight], plans: Iterable[LoraPlan]) -> dict[str, Weight]:
    """Put each update on its weight, where that weight is among these."""
    adapted = dict(weights)
    for plan in plans:
        for update in plan.updates:
            name = update.slot.weight
            if name in adapted:
                adapted[name] = Adapted(adapted[name], update, plan.effect.change)
    return adapted


def record(checkpoint: Checkpoint, plans: Sequence[LoraPlan]) -> Checkpoint:
    """Add LoRAs to a checkpoint's recipe, licences and attention settings."""
    if not plans:
        return checkpoint
    lora_metadata = [plan.metadata for plan in plans]
    licences = inherited([checkpoint.metadata], licences_from=lora_metadata)
    triggers = joined_triggers([checkpoint.metadata, *lora_metadata])
    loras = tuple(plan.lora for plan in plans)
    provenances = tuple(plan.read for plan in plans)
    recipe = WithLoras(checkpoint.recipe, loras, provenances, into_encoders=False)
    effects = (*checkpoint.loras, *(plan.effect for plan in plans))
    weights = dict(checkpoint.weights)
    for plan in plans:
        weights |= plan.attention_configs
    metadata = {**checkpoint.metadata, **licences, **triggers}
    return replace(checkpoint, weights=weights, metadata=metadata, recipe=recipe, loras=effects)


def apply_loras(
    checkpoint: Checkpoint,
    loras: Sequence[Lora],
    report: Report,
    *,
    other: OtherModel,
    other_names: Mapping[str, Slot] | None = None,
) -> Checkpoint:
    """The checkpoint with the LoRAs on its weights and in its recipe. None of its weights is read yet."""
    target = replace(target_of(checkpoint), other_names=other_names or {})
    plans = plan_loras(loras, target, report, other=other)
    adapted = replace(checkpoint, weights=adapt(checkpoint.weights, plans))
    return record(adapted, plans)


def apply_to_all_in_one(
    checkpoint: Checkpoint,
    loras: Sequence[Lora],
    report: Report,
    *,
    other: OtherModel,
    other_names: Mapping[str, Slot],
) -> Checkpoint:
    """Like `apply_loras`, for a file that may hold the text encoders too. Layers that fit none are only warned of."""
    encoders = encoders_in(checkpoint)
    if encoders is None:
        return apply_loras(checkpoint, loras, report, other=other, other_names=other_names)

    target = replace(target_of(checkpoint), other_names=other_names)
    plans = plan_loras(loras, target, report, other=OtherModel.SAME_REPORT)
    text_target = replace(target_of(encoders), is_optional=True)
    text_plans = plan_loras(loras, text_target, report, other=OtherModel.SAME_REPORT)
    used = one_plan_each(loras, [*plans, *text_plans])
    refuse_unused(loras, used, target)

    adapted = adapt(encoders.weights, text_plans)
    changed = {key: weight for key, weight in adapted.items() if weight is not encoders.weights[key]}
    result = with_encoders(replace(checkpoint, weights=adapt(checkpoint.weights, plans)), changed)
    if not text_plans:
        return record(result, plans)
    result = record(result, [replace(plan, lora=plan.with_both_strengths) for plan in used])
    assert isinstance(result.recipe, WithLoras)
    return replace(result, recipe=replace(result.recipe, into_encoders=True))
