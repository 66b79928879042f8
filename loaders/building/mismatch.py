"""Say what a source is, to someone who wanted another kind of model from it."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.errors import OtherKindError, WeightloomError
from ..core.hints import hint
from ..core.wording import first_few, with_article
from ..families import FAMILIES
from ..families.base import Family
from ..families.identify import Component
from ..families.relatives import relative_in
from ..families.survey import Contents
from ..lora.guess import made_for
from ..quant.unreadable import refuse_unreadable

_KIND_NOUNS = {"model": " model", "text_encoder": " text encoder"}  # the other kinds' labels say what they are
_MAX_SPECIFIC_FAMILIES = 3  # someone who would take any of more than these just wants "a model"


def what_is(family: Family) -> str:
    """Name a family as a sentence would: "an Anima model", "a Flux VAE"."""
    return with_article(family.label) + _KIND_NOUNS.get(family.kind, "")


def wrong_kind(contents: Contents, families: Sequence[Family]) -> WeightloomError:
    """Return the error for a source that holds none of these families: what it is instead, and what to do with it."""
    if contents.errors:
        return contents.errors[0]
    wanted = _what_is_wanted(families)

    outside = []
    for opened in contents.opened:
        outside += opened.outside
    relative = relative_in(outside)
    if relative:
        return OtherKindError(f"{contents.name} is {relative.label}, not {wanted} that this can load.", relative.remedy)
    if contents.is_lora:
        model = made_for(contents.sets[0].weights, contents.sets[0].metadata)
        lora = with_article(f"{model} LoRA") if model else "a LoRA"
        return WeightloomError(
            f"{contents.name} is {lora}, not {wanted}; use the LoRAs node{hint('or --lora')} for it."
        )
    if not contents.found:
        refuse_unreadable(contents.opened[0].weights)
        return OtherKindError(
            f"{contents.name} is not {wanted} that Weightloom knows: its tensors have names such as "
            f"{first_few(list(contents.sets[0].weights)[:2])}."
        )
    main = min(contents.found, key=lambda model: FAMILIES.index(model.component.family)).component
    return WeightloomError(
        f"{contents.name} is {what_is(main.family)}{_encoder_width_text(main)}, not {wanted}; {main.family.remedy}."
    )


def _what_is_wanted(families: Sequence[Family]) -> str:
    kinds = {family.kind for family in families}
    if len(kinds) != 1 or len(families) > _MAX_SPECIFIC_FAMILIES:
        return "a model"
    if kinds == {"vae"}:
        return "a VAE"
    return what_is(families[0])


def _encoder_width_text(component: Component) -> str:
    """Return text such as " (4096 wide)" for a text encoder whose norms show its width, and otherwise nothing."""
    if component.family.kind != "text_encoder":
        return ""
    for name, weight in component.weights.items():
        if name.endswith(("layer_norm.weight", "norm1.weight")):
            return f" ({weight.rows} wide)"
    return ""
