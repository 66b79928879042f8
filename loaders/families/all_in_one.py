"""One file with a model, its text encoder and its VAE, under the names that the stock checkpoint loader looks for."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.errors import WeightloomError
from ..core.wording import first_few, with_article
from .checkpoint import Checkpoint
from .identify import Component

MODEL_PREFIX = "model.diffusion_model."


def prefixes_for(model: Checkpoint, encoder: Checkpoint, vae: Checkpoint) -> tuple[str, str, str]:
    """It checks that the three go together."""
    family = model.family_or_generic
    if (names := family.companions.all_in_one) is None:
        raise WeightloomError(
            f"{model.name} is not Anima or Z-Image, and only those can be saved as one checkpoint here. "
            "Save the model alone, or use the stock Save Checkpoint."
        )
    for kind, part in (("text_encoder", encoder), ("vae", vae)):
        if problem := mismatch(model, part, kind):
            raise WeightloomError(problem)
    return MODEL_PREFIX, names.encoder_prefix, names.vae_prefix


def mismatch(model: Checkpoint, part: Checkpoint, kind: str) -> str | None:
    """Why a text encoder or a VAE is not the one for this model. None also where we cannot tell."""
    family = model.family_or_generic
    if family.companions.all_in_one is None or kind not in ("text_encoder", "vae"):
        return None
    if kind == "text_encoder" and part.family_or_generic.companions.serves(part.shapes) == family.label:
        return None
    if kind == "vae" and part.family_or_generic.name == family.companions.all_in_one.vae_family:
        return None
    made_for = part.family_or_generic.companions.goes_with(part.sizes).get("model")
    what = f"for {made_for}" if made_for else with_article(", ".join(part.family_or_generic.describe(part.sizes)[:2]))
    wanted = family.companions.goes_with(model.sizes)[kind]
    return f"{part.name} is {what}, but {model.name} is {family.label}, which needs {wanted}. Choose that."


def stock_objection(name: str, components: Sequence[Component]) -> str | None:
    """Why the stock checkpoint loader would not find everything in a file that holds a model and more."""
    model = next((component for component in components if component.family.companions.all_in_one), None)
    if model is None or (names := model.family.companions.all_in_one) is None:
        return None
    expected = {"model": (MODEL_PREFIX, "net."), "text_encoder": (names.encoder_prefix,), "vae": (names.vae_prefix,)}
    parts = [component for component in components if component.family.kind in expected]
    missed = [
        part.family.label for part in parts if part.prefix not in expected[part.family.kind] or part.layout != "native"
    ]
    if len(parts) < 2 or not missed:
        return None
    return (
        f"{name} holds several models, but the stock Load Checkpoint will not find its {first_few(missed)} under "
        "these names. Use Weightloom's loaders, or make the file with Save Checkpoint (convert --text-encoder --vae)."
    )
