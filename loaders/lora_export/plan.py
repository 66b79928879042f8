"""Everything that goes into a new LoRA, from headers alone."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.attention_config import report_left_out
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..lora.apply import target_of
from ..lora.depth import DEPTH_FIELD
from ..lora.names import Slot, Target
from ..lora.plan import LoraPlan, plan_loras
from ..recipe.lora import Lora, OtherModel
from ..recipe.lora_export import Extracted, LoraSize, Stacked
from ..recipe.metadata import TAGS_FIELD, common_tags, inherited, joined_triggers
from ..recipe.tree import Recipe
from .changes import Change
from .from_models import differences
from .from_stack import changes_of
from .infer_target import infer_target

_NO_CHANGE = "These LoRAs change nothing together. Check their strengths and block weights."


@dataclass(frozen=True)
class NewLoraPlan:
    """The changes that a new LoRA has to hold, and what goes into its header."""

    family: Family
    changes: Sequence[Change]
    recipe: Stacked | Extracted
    metadata: Mapping[str, str]
    if_empty: str
    """The error, should nothing turn out to have changed."""


def _metadata(
    family: Family, depth: int, *, licensed: Sequence[Mapping[str, str]], trained: Sequence[Mapping[str, str]]
) -> dict[str, str]:
    """A new LoRA's header: licences from the headers in `licensed`, and trigger words and tags from `trained`."""
    metadata = inherited([], licences_from=licensed) | joined_triggers(trained)
    tags: dict[str, int] = {}
    for header in trained:
        tags.update(common_tags(header))
    if tags:
        metadata[TAGS_FIELD] = json.dumps({"merged": tags})
    if family.blocks.depths:
        metadata[DEPTH_FIELD] = str(depth)
    return metadata


@dataclass
class _StackPlanner:
    """Plans a stack on its diffusion model and then on its text encoder, and gathers the changes to both."""

    loras: Sequence[Lora]
    report: Report
    changes: list[Change] = field(default_factory=list)
    plans: dict[Lora, LoraPlan] = field(default_factory=dict)
    """By the LoRA as it was asked for."""
    targets: list[Target] = field(default_factory=list)
    """The models that any LoRA landed on."""
    taken: frozenset[str] = frozenset()
    """The modules that have landed on one of those."""

    def plan_on(self, base: Checkpoint | None, *, text: bool, other_names: Mapping[str, Slot]) -> None:
        """Add the changes to one model. Without a `base`, the model is inferred from the LoRAs."""
        target = self._target(base, text=text, other_names=other_names)
        if target is None:
            return
        plans = plan_loras(self.loras, target, self.report, other=OtherModel.SAME_REPORT)
        keeps_own_names = base is None and target.family.is_generic
        prefix = "" if keeps_own_names else target.family.lora.prefix(target.shapes)
        base_weights = base.weights if base else None
        self.changes += changes_of(plans, target, base_weights, prefix)
        for plan in plans:
            if plan.attention_configs:
                report_left_out(plan.effect.name, len(plan.attention_configs), "a plain LoRA", self.report)
            self.plans[plan.asked] = plan
            self.taken = self.taken.union(plan.modules)
        if plans:
            self.targets.append(target)

    def _target(self, base: Checkpoint | None, *, text: bool, other_names: Mapping[str, Slot]) -> Target | None:
        if base:
            return replace(target_of(base), text=text, other_names=other_names, taken=self.taken.__contains__)
        return infer_target(self.loras, text=text, taken=self.taken)


def from_stack(
    loras: Sequence[Lora],
    model: Checkpoint | None,
    encoder: Checkpoint | None,
    size: LoraSize,
    report: Report,
    other_names: Mapping[str, Slot] | None = None,
) -> NewLoraPlan:
    """Plan one LoRA that does what a stack does. A model or encoder that is not given is inferred from the LoRAs."""
    if model and not encoder and model.family_or_generic.kind == "text_encoder":
        encoder = model
        model = None
    planner = _StackPlanner(loras, report)
    planner.plan_on(model, text=False, other_names=other_names or {})
    planner.plan_on(encoder, text=True, other_names={})
    if not loras:
        raise WeightloomError("There is no LoRA to save. Choose at least one.")
    if not planner.changes:
        raise WeightloomError(_NO_CHANGE)

    used = tuple(lora for lora in loras if lora in planner.plans)
    plans = [planner.plans[lora] for lora in used]
    recorded = tuple(replace(plan.asked, trigger_words=plan.lora.trigger_words) for plan in plans)
    recipe = Stacked(size, recorded, tuple(plan.read for plan in plans), _recipe_of(model), _recipe_of(encoder))
    target = planner.targets[0]
    metadata = _stack_metadata(target, plans, bases=(model, encoder))
    return NewLoraPlan(target.family, planner.changes, recipe, metadata, if_empty=_NO_CHANGE)


def _recipe_of(base: Checkpoint | None) -> Recipe | None:
    return base.recipe if base else None


def _stack_metadata(target: Target, plans: Sequence[LoraPlan], bases: Sequence[Checkpoint | None]) -> dict[str, str]:
    lora_headers = [plan.metadata for plan in plans]
    base_headers = [base.metadata for base in bases if base]
    return _metadata(target.family, target.depth, licensed=[*lora_headers, *base_headers], trained=lora_headers)


def from_models(pairs: Sequence[tuple[Checkpoint, Checkpoint]], size: LoraSize, report: Report) -> NewLoraPlan:
    """Plan a LoRA of the difference between tuned models and their bases.

    Each pair is a tuned model and its base: a diffusion model, a text encoder, or one of each.
    """
    changes = []
    licensed = []
    trained = []
    for tuned, base in pairs:
        kind = base.family_or_generic.kind
        if kind == "vae":
            raise WeightloomError(f"{base.name} is a VAE, which ComfyUI applies no LoRA to. Choose two models.")
        changes += differences(tuned, base, report, text=len(pairs) > 1 and kind == "text_encoder")
        licensed += [tuned.metadata, base.metadata]
        trained.append(tuned.metadata)
    recipe = Extracted(size, tuple((tuned.recipe, base.recipe) for tuned, base in pairs))

    tuned, base = pairs[0]
    family = base.family_or_generic
    metadata = _metadata(family, base.sizes.get("depth", 0), licensed=licensed, trained=trained)
    if_empty = (
        f"{tuned.name} and {base.name} have the same weights, apart from any rounding, so there is nothing to extract. "
        "Choose a changed model and the base that it came from."
    )
    return NewLoraPlan(family, changes, recipe, metadata, if_empty)
