"""Run a recipe. That reads headers and checks everything, but no weight is read until a sink asks for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.checkpoint import Checkpoint
from ..lora.names import Slot
from ..merge.merging import merge_checkpoints
from ..recipe.tree import OPAQUE_STEPS, FromFile, Merged, Recipe, WithLoras
from .opening import open_model

Spellings = Callable[[Checkpoint], Mapping[str, Slot]]
"""Gives more names that LoRAs use for the weights of a model of no known family."""


def build(recipe: Recipe, report: Report, *, alone: bool = True, spellings: Spellings | None = None) -> Checkpoint:
    """`alone` says that this is the job's only model, so that a LoRA which changes nothing in it is an error."""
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
            return apply_loras(model, step.loras, report, alone=alone, other_names=other_names)
        if isinstance(step, Merged):
            inputs = [once(model) for model in step.inputs]
            return merge_checkpoints(inputs, step.method, step.ratio, step.block_ratios, report)
        if step.model is not None and not step.weights:
            return once(step.model)
        raise WeightloomError(
            f"This recipe includes {OPAQUE_STEPS[step.what]}, which cannot be repeated. Run its workflow again."
        )

    return once(recipe)
