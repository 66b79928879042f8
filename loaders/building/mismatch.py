"""Say what a source is, to someone who wanted another kind of model from it."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.errors import WeightloomError
from ..core.wording import first_few, with_article
from ..families import FAMILIES
from ..families.base import Family
from ..families.relatives import relative_in
from ..families.survey import Contents
from ..lora.guess import made_for
from ..quant.unreadable import refuse_unreadable


def what_is(family: Family) -> str:
    kind = {"model": " model", "text_encoder": " text encoder"}.get(family.kind, "")
    return with_article(family.label) + kind


def wrong_kind(contents: Contents, families: Sequence[Family]) -> WeightloomError:
    if contents.errors:
        return contents.errors[0]
    kinds = {family.kind for family in families}
    wanted = (
        "a model" if len(kinds) != 1 or len(families) > 3 else "a VAE" if kinds == {"vae"} else what_is(families[0])
    )
    if relative := relative_in(name for one in contents.opened for name in one.outside):
        return WeightloomError(
            f"{contents.name} is {relative.label}, not {wanted} that this can load; {relative.remedy}."
        )
    if contents.is_lora:
        model = made_for(contents.sets[0].weights, contents.sets[0].metadata)
        lora = with_article(f"{model} LoRA") if model else "a LoRA"
        return WeightloomError(f"{contents.name} is {lora}, not {wanted}; use the LoRAs node (or --lora) for it.")
    if not contents.found:
        refuse_unreadable(contents.opened[0].weights)
        return WeightloomError(
            f"{contents.name} is not {wanted} that Weightloom knows: its tensors have names such as "
            f"{first_few(list(contents.sets[0].weights)[:2])}. Use the stock loader for it."
        )
    found = min(contents.found, key=lambda found: FAMILIES.index(found.component.family)).component
    width = ""
    if found.family.kind == "text_encoder":
        norms = (
            weight for name, weight in found.weights.items() if name.endswith(("layer_norm.weight", "norm1.weight"))
        )
        width = next((f" ({norm.rows} wide)" for norm in norms), "")
    return WeightloomError(f"{contents.name} is {what_is(found.family)}{width}, not {wanted}; {found.family.remedy}.")
