"""One file with a model, its text encoder and its VAE, under the names that the stock checkpoint loader looks for."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.wording import first_few, with_article
from .base import AllInOne
from .checkpoint import Checkpoint
from .identify import Component

MODEL_PREFIX = "model.diffusion_model."


def prefixes_for(model: Checkpoint, encoder: Checkpoint, vae: Checkpoint) -> tuple[str, str, str]:
    """Return the prefixes of the model, the text encoder and the VAE, after checking that the three go together."""
    family = model.family_or_generic
    all_in_one = family.companions.all_in_one
    if all_in_one is None:
        raise WeightloomError(
            f"{model.name} is not Anima or Z-Image, so only ComfyUI knows the names in its checkpoints. "
            "Use Weightloom's Save Checkpoint there."
        )
    for kind, part in (("text_encoder", encoder), ("vae", vae)):
        problem = mismatch(model, part, kind)
        if problem:
            raise WeightloomError(problem)
    return MODEL_PREFIX, all_in_one.encoder_prefix, all_in_one.vae_prefix


def mismatch(model: Checkpoint, part: Checkpoint, kind: str) -> str | None:
    """Say why a text encoder or a VAE is not the one for this model. None if it is, or if we cannot tell."""
    family = model.family_or_generic
    if family.companions.all_in_one is None or kind not in ("text_encoder", "vae"):
        return None
    part_family = part.family_or_generic
    if kind == "text_encoder" and part_family.companions.serves(part.shapes) == family.label:
        return None
    if kind == "vae" and part_family.name == family.companions.all_in_one.vae_family:
        return None
    what = _describe_part(part)
    wanted = family.companions.goes_with(model.sizes)[kind]
    return f"{part.name} is {what}, but {model.name} is {family.label}, which needs {wanted}. Choose that."


def _describe_part(part: Checkpoint) -> str:
    """Say which model a text encoder or a VAE is for, or failing that, what it is."""
    family = part.family_or_generic
    made_for = family.companions.goes_with(part.sizes).get("model")
    if made_for:
        return f"for {made_for}"
    first_facts = family.describe(part.sizes)[:2]
    return with_article(", ".join(first_facts))


def stock_objection(name: str, components: Sequence[Component]) -> str | None:
    """Say why the stock checkpoint loader would not find everything in a file that holds a model and more."""
    all_in_one = _first_all_in_one(components)
    if all_in_one is None:
        return None
    stock_prefixes = {
        "model": (MODEL_PREFIX, "net."),
        "text_encoder": (all_in_one.encoder_prefix,),
        "vae": (all_in_one.vae_prefix,),
    }
    parts = [component for component in components if component.family.kind in stock_prefixes]
    missed = []
    for part in parts:
        if part.prefix not in stock_prefixes[part.family.kind] or part.layout != "native":
            missed.append(part.family.label)
    if len(parts) < 2 or not missed:
        return None
    return (
        f"{name} holds several models, but the stock Load Checkpoint will not find its {first_few(missed)} under "
        "these names. Use Weightloom's loaders, "
        f"or make the file with Save Checkpoint{hint('convert --text-encoder --vae')}."
    )


def _first_all_in_one(components: Sequence[Component]) -> AllInOne | None:
    for component in components:
        if component.family.companions.all_in_one:
            return component.family.companions.all_in_one
    return None
