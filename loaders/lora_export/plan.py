"""Everything that goes into a new LoRA, from headers alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few
from ..families.attention_config import report_left_out
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..lora.apply import target_of
from ..lora.names import Slot, Target
from ..lora.plan import LoraPlan, plan_loras
from ..recipe.lora import Lora, OtherModel
from ..recipe.lora_export import Extracted, LoraFormat, Stacked
from ..recipe.tree import Recipe
from . import header
from .changes import Change
from .from_models import differences
from .from_stack import changes_of
from .infer_target import infer_target
from .naming import Changed, choose_naming

_NO_CHANGE = "These LoRAs change nothing together. Check their strengths and block weights."


@dataclass(frozen=True)
class NewLoraPlan:
    """The changes that a new LoRA has to hold, and what goes into its header."""

    family: Family
    changes: Sequence[Change]
    recipe: Stacked | Extracted
    names: str
    """Which names it really has. That may not be the choice in its recipe."""
    metadata: Mapping[str, str]
    if_empty: str
    """The error, should nothing turn out to have changed."""


@dataclass
class _StackPlanner:
    """Plans a stack on its diffusion model and then on its text encoder."""

    loras: Sequence[Lora]
    report: Report
    changed: list[Changed] = field(default_factory=list)
    """The models that any LoRA landed on."""
    taken: frozenset[str] = frozenset()
    """The modules that have landed on one of those."""

    def plan_on(self, base: Checkpoint | None, *, text: bool, other_names: Mapping[str, Slot]) -> None:
        """Plan the LoRAs on one model. Without a `base`, the model is inferred from the LoRAs."""
        target = self._target(base, text=text, other_names=other_names)
        if target is None:
            return
        plans = plan_loras(self.loras, target, self.report, other=OtherModel.SAME_REPORT)
        for plan in plans:
            if plan.attention_configs:
                report_left_out(plan.effect.name, len(plan.attention_configs), "a plain LoRA", self.report)
            self.taken = self.taken.union(plan.modules)
        if plans:
            self.changed.append(Changed(target, plans))

    def _target(self, base: Checkpoint | None, *, text: bool, other_names: Mapping[str, Slot]) -> Target | None:
        if base:
            return replace(target_of(base), text=text, other_names=other_names, taken=self.taken.__contains__)
        return infer_target(self.loras, text=text, taken=self.taken)


def from_stack(
    loras: Sequence[Lora],
    model: Checkpoint | None,
    encoder: Checkpoint | None,
    lora_format: LoraFormat,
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
    if not planner.changed:
        raise WeightloomError(_NO_CHANGE)

    naming = choose_naming(lora_format.names, planner.changed, report)
    changes = []
    for changed, dialect in zip(planner.changed, naming.dialects, strict=True):
        base = encoder if changed.target.text else model
        changes += changes_of(changed.plans, changed.target, base.weights if base else None, dialect)
    if not changes:
        raise WeightloomError(_NO_CHANGE)

    every_plan = [plan for changed in planner.changed for plan in changed.plans]
    if naming.names not in ("kohya", "source"):
        _warn_of_lost_trainer(every_plan, report)
    used = _one_plan_each(loras, every_plan)
    recorded = tuple(replace(plan.asked, trigger_words=plan.lora.trigger_words) for plan in used)
    recipe = Stacked(lora_format, recorded, tuple(plan.read for plan in used), _recipe_of(model), _recipe_of(encoder))

    target = planner.changed[0].target
    base_headers = [base.metadata for base in (model, encoder) if base]
    if len(used) == 1:
        metadata = header.of_one_lora(target, every_plan, base_headers, report)
    else:
        lora_headers = [plan.metadata for plan in used]
        metadata = header.of_several(target, loras=lora_headers, licensed=[*lora_headers, *base_headers])
    return NewLoraPlan(target.family, changes, recipe, naming.names, metadata, if_empty=_NO_CHANGE)


def _one_plan_each(loras: Sequence[Lora], plans: Sequence[LoraPlan]) -> list[LoraPlan]:
    """The first plan of each LoRA that has any, in the stack's order."""
    by_lora = {plan.asked: plan for plan in reversed(plans)}
    return [by_lora[lora] for lora in loras if lora in by_lora]


def _warn_of_lost_trainer(plans: Sequence[LoraPlan], report: Report) -> None:
    """Warn that a LoRA with kohya's names is getting others."""
    sources = [plan.effect.name for plan in plans if any(name.startswith("lora_unet_") for name in plan.modules)]
    if sources:
        report.warn(
            f"{first_few(sources, 2)} had kohya's names, and the new LoRA does not. sd-scripts and musubi-tuner will "
            "apply none of it, with no error. To use it there, set names to kohya (--names kohya)."
        )


def _recipe_of(base: Checkpoint | None) -> Recipe | None:
    return base.recipe if base else None


def from_models(pairs: Sequence[tuple[Checkpoint, Checkpoint]], lora_format: LoraFormat, report: Report) -> NewLoraPlan:
    """Plan a LoRA of the difference between tuned models and their bases.

    Each pair is a tuned model and its base: a diffusion model, a text encoder, or one of each.
    """
    targets = [target_of(base) for _, base in pairs]
    naming = choose_naming(lora_format.names, [Changed(target) for target in targets], report)
    changes = []
    licensed = []
    for (tuned, base), dialect in zip(pairs, naming.dialects, strict=True):
        kind = base.family_or_generic.kind
        if kind == "vae":
            raise WeightloomError(f"{base.name} is a VAE, which ComfyUI applies no LoRA to. Choose two models.")
        changes += differences(tuned, base, dialect, report, text=len(pairs) > 1 and kind == "text_encoder")
        licensed += [tuned.metadata, base.metadata]
    recipe = Extracted(lora_format, tuple((tuned.recipe, base.recipe) for tuned, base in pairs))
    metadata = header.of_several(targets[0], tuned=[tuned.metadata for tuned, _ in pairs], licensed=licensed)

    tuned, base = pairs[0]
    if_empty = (
        f"{tuned.name} and {base.name} have the same weights, apart from any rounding, so there is nothing to extract. "
        "Choose a changed model and the base that it came from."
    )
    return NewLoraPlan(targets[0].family, changes, recipe, naming.names, metadata, if_empty)
