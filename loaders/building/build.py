"""Run a recipe. That reads headers and checks everything, but no weight is read until a sink asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.checkpoint import Checkpoint
from ..families.generic import is_all_in_one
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

    def build_once(step: Recipe) -> Checkpoint:
        """Build a step, or reuse its checkpoint if the recipe reaches it by several paths."""
        if step not in built:
            built[step] = build_step(step)
        return built[step]

    def build_step(step: Recipe) -> Checkpoint:
        if isinstance(step, FromFile):
            return open_model(step, report)
        if isinstance(step, WithLoras):
            from ..lora.apply import apply_loras, apply_to_all_in_one  # which imports torch

            model = build_once(step.model)
            other_names: Mapping[str, Slot] = {}
            if spellings and model.family is None:
                other_names = spellings(model)
            if step.into_encoders and is_all_in_one(model.family_or_generic):
                return apply_to_all_in_one(model, step.loras, report, other=other, other_names=other_names)
            return apply_loras(model, step.loras, report, other=other, other_names=other_names)
        if isinstance(step, Merged):
            inputs = [build_once(model) for model in step.inputs]
            base = build_once(step.base) if step.base else None
            merged = merge_checkpoints(step, inputs, base, report)
            if measure and step is base_of(recipe):
                from ..merge.distances import report_distances  # which imports torch

                compared = [*inputs, base] if base else inputs
                report_distances(merged, compared, report)
            return merged
        # An opaque step can be passed over only if it changed no weights of its model.
        refuse_unrepeatable([step])
        assert step.model is not None
        return build_once(step.model)

    return build_once(recipe)


def refuse_unrepeatable(recipes: Iterable[Recipe]) -> None:
    """Refuse a recipe in which an opaque step made the model or changed its weights."""
    for recipe in recipes:
        for step in steps_in(recipe):
            if isinstance(step, Opaque) and (step.model is None or step.weights):
                raise WeightloomError(
                    f"This recipe includes {OPAQUE_STEPS[step.what]}, which cannot be repeated. Run its workflow again."
                )
