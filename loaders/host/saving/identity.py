"""What a save would write, as a value that is equal for saves of the same model, in any run and from any tab."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...core.weights import InMemory
from ...families.checkpoint import Checkpoint
from ...lora_export.plan import NewLoraPlan
from ...recipe.as_json import SaveRecipe, lora_to_json, to_json
from ...recipe.tree import RENAMED, Opaque, Recipe, steps_in
from ...sinks.options import ModelFormat
from ..bake.checksums import checksum_of_weights

Identity = list[object] | None
"""None where it cannot be told what another node has done."""


def identity_of_models(checkpoints: Sequence[Checkpoint], model_format: ModelFormat) -> Identity:
    """Their recipes, the states of their files, a checksum of other nodes' changes, and the format."""
    checksums = _checksums_in(checkpoint.recipe for checkpoint in checkpoints)
    if checksums is None:
        return None
    identity: list[object] = [checksums, model_format.layout, model_format.prefix]
    for checkpoint in checkpoints:
        precision = model_format.precision.after(checkpoint.loaded_as)
        recipe = to_json(SaveRecipe(checkpoint.recipe, checkpoint.family_or_generic.name, precision), hash_of=ascii)
        tensors = sorted((name, one.dtype, one.shape, ascii(one.quant)) for name, one in checkpoint.weights.items())
        # Such as a tokenizer or a marker, which are in no recipe.
        added = {name: one for name, one in checkpoint.weights.items() if isinstance(one, InMemory)}
        identity += [recipe, tensors, checksum_of_weights(added), sorted(checkpoint.metadata.items())]
    return identity


def identity_of_lora(plan: NewLoraPlan) -> Identity:
    """The same for a new LoRA."""
    checksums = _checksums_in(plan.recipe.models())
    if checksums is None:
        return None
    return [checksums, lora_to_json(plan.recipe, plan.family.name, hash_of=ascii), sorted(plan.metadata.items())]


def _checksums_in(recipes: Iterable[Recipe]) -> list[str] | None:
    """The checksum of each step that no recipe can repeat. None if one has none."""
    checksums = []
    for recipe in recipes:
        for step in dict.fromkeys(steps_in(recipe)):
            if not isinstance(step, Opaque) or step.what == RENAMED:
                continue
            checksum = step.checksum()
            if checksum is None:
                return None
            if checksum:
                checksums.append(checksum)
    return checksums
