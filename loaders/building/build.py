"""Run a recipe. That reads headers and checks everything, but no weight is read until a sink asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.checkpoint import Checkpoint
from ..lora.names import Slot
from ..merge.merging import merge_checkpoints
from ..recipe.lora import OtherModel
from ..recipe.tree import OPAQUE_STEPS, FromFile, Merged, Opaque, Recipe, WithLoras, base_of, steps_in
from .opening import open_model

Spellings = Callable[[Checkpoint], Mapping[str, Slot]]
"""Gives more names that LoRAs use for the weights of a model of no known family."""


def build(
    recipe: Recipe,
    report: Report,
    *,
    other: OtherModel = OtherModel.ABSENT,
    spellings: Spellings | None = None,
    measure: bool = False,
) -> Checkpoint:
    """Return the checkpoint that a recipe makes. `measure` also reports how far a merge is from its inputs."""
    built: dict[Recipe, Checkpoint] = {}

    def once(step: Recipe) -> Checkpoint:
        if step not in built:
            built[step] = make(step)
        return built[step]

    def make(step: Recipe) -> Checkpoint:
        if isinstance(step, FromFile):
            return open_model(step, report)
        if isinstance(step, WithLoras):
            from ..lora.apply import apply_loras  # which imports torch

            model = once(step.model)
            other_names = spellings(model) if spellings and model.family is None else {}
            return apply_loras(model, step.loras, report, other=other, other_names=other_names)
        if isinstance(step, Merged):
            inputs = [once(model) for model in step.inputs]
            base = once(step.base) if step.base else None
            merged = merge_checkpoints(step, inputs, base, report)
            if measure and step is base_of(recipe):
                from ..merge.distances import report_distances  # which imports torch

                report_distances(merged, [*inputs, *([base] if base else [])], report)
            return merged
        refuse_unrepeatable([step])
        assert step.model is not None
        return once(step.model)

    return once(recipe)


def refuse_unrepeatable(recipes: Iterable[Recipe]) -> None:
    for step in (step for recipe in recipes for step in steps_in(recipe)):
        if isinstance(step, Opaque) and (step.model is None or step.weights):
            raise WeightloomError(
                f"This recipe includes {OPAQUE_STEPS[step.what]}, which cannot be repeated. Run its workflow again."
            )
