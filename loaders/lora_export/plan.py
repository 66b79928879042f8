"""Everything that goes into a new LoRA, from headers alone."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.attention_config import report_left_out
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..lora.apply import target_of
from ..lora.depth import DEPTH_FIELD
from ..lora.names import Slot
from ..lora.plan import LoraPlan, plan_loras
from ..recipe.lora import Lora, OtherModel
from ..recipe.lora_export import Extracted, LoraSize, Stacked
from ..recipe.metadata import TAGS_FIELD, common_tags, inherited, joined_triggers
from .changes import Change
from .from_models import differences
from .from_stack import changes_of
from .infer_target import infer_target


@dataclass(frozen=True)
class NewLoraPlan:
    family: Family
    changes: Sequence[Change]
    recipe: Stacked | Extracted
    metadata: Mapping[str, str]
    if_empty: str
    """The error, should nothing turn out to have changed."""


def _metadata(
    family: Family, depth: int, licensed: Sequence[Mapping[str, str]], trained: Sequence[Mapping[str, str]]
) -> dict[str, str]:
    metadata = inherited([], licences_from=licensed) | joined_triggers(trained)
    if tags := {tag: count for one in trained for tag, count in common_tags(one)}:
        metadata[TAGS_FIELD] = json.dumps({"merged": tags})
    return metadata | ({DEPTH_FIELD: str(depth)} if family.blocks.depths else {})


def from_stack(
    loras: Sequence[Lora],
    model: Checkpoint | None,
    encoder: Checkpoint | None,
    size: LoraSize,
    report: Report,
    other_names: Mapping[str, Slot] | None = None,
) -> NewLoraPlan:
    if model and not encoder and model.family_or_generic.kind == "text_encoder":
        model, encoder = None, model
    changes: list[Change] = []
    plans: dict[Lora, LoraPlan] = {}
    made_for: list[tuple[Family, int]] = []
    taken: frozenset[str] = frozenset()
    for base, text in ((model, False), (encoder, True)):
        if base:
            names = {} if text else other_names or {}
            target = replace(target_of(base), text=text, other_names=names, taken=taken.__contains__)
        elif (outline := infer_target(loras, text=text, taken=taken)) is None:
            continue
        else:
            target = outline
        found = plan_loras(loras, target, report, other=OtherModel.SAME_REPORT)
        prefix = "" if base is None and target.family.is_generic else target.family.lora.prefix(target.shapes)
        changes += changes_of(found, target, base.weights if base else None, prefix)
        for plan in found:
            if plan.attention_configs:
                report_left_out(plan.effect.name, len(plan.attention_configs), "a plain LoRA", report)
        plans |= {plan.asked: plan for plan in found}
        taken |= {module for plan in found for module in plan.modules}
        made_for += [(target.family, target.depth)] * bool(found)
    nothing = "These LoRAs change nothing together. Check their strengths and block weights."
    if not changes:
        raise WeightloomError(nothing if loras else "There is no LoRA to save. Choose at least one.")
    used = [lora for lora in loras if lora in plans]
    bases = [base for base in (model, encoder) if base]
    read = tuple(plans[lora].read for lora in used)
    recipe = Stacked(size, tuple(used), read, model.recipe if model else None, encoder.recipe if encoder else None)
    trained = [plans[lora].metadata for lora in used]
    metadata = _metadata(*made_for[0], [*trained, *(base.metadata for base in bases)], trained)
    return NewLoraPlan(made_for[0][0], changes, recipe, metadata, nothing)


def from_models(pairs: Sequence[tuple[Checkpoint, Checkpoint]], size: LoraSize, report: Report) -> NewLoraPlan:
    """Each pair is a tuned model and its base: a diffusion model, a text encoder, or one of each."""
    changes = []
    for tuned, base in pairs:
        if base.family_or_generic.kind == "vae":
            raise WeightloomError(f"{base.name} is a VAE, which ComfyUI applies no LoRA to. Choose two models.")
        changes += differences(
            tuned, base, report, text=len(pairs) > 1 and base.family_or_generic.kind == "text_encoder"
        )
    tuned, base = pairs[0]
    recipe = Extracted(size, tuple((after.recipe, before.recipe) for after, before in pairs))
    licensed = [checkpoint.metadata for pair in pairs for checkpoint in pair]
    metadata = _metadata(
        base.family_or_generic, base.sizes.get("depth", 0), licensed, [after.metadata for after, _ in pairs]
    )
    equal = (
        f"{tuned.name} and {base.name} have the same weights, apart from any rounding, so there is nothing to extract. "
        "Choose a changed model and the base that it came from."
    )
    return NewLoraPlan(base.family_or_generic, changes, recipe, metadata, equal)
