"""Everything that goes into a new LoRA, from headers alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.report import Report
from ..core.wording import first_few
from ..families.attention_config import report_left_out
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..families.generic import refuse_llama_cpp
from ..lora.apply import target_of
from ..lora.names import Slot, Target
from ..lora.plan import LoraPlan, one_plan_each, plan_loras
from ..recipe.lora import Lora, OtherModel
from ..recipe.lora_export import Extracted, LoraFormat, Stacked
from ..recipe.tree import Recipe
from . import header
from .changes import Change
from .from_models import TunedAndBase, as_comfyui_holds_it, by_model, differences, refuse_unrelated
from .from_stack import changes_of, unplaced_changes
from .infer_target import infer_target
from .naming import Changed, choose_naming

_NO_CHANGE = "These LoRAs change nothing together. Check their strengths and block weights."


@dataclass(frozen=True)
class NewLoraPlan:
    """The changes that a new LoRA has to hold, and what goes into its header."""

    targets: Sequence[Target]
    """The models that it is for, the diffusion model first."""
    changes: Sequence[Change]
    recipe: Stacked | Extracted
    names: str
    """Which names it really has. That may not be the choice in its recipe."""
    metadata: Mapping[str, str]
    if_empty: str
    """The error, should nothing turn out to have changed."""
    is_all_measured: bool = True
    """False if it leaves out layers whose change has no size that we can tell."""

    @property
    def family(self) -> Family:
        return self.targets[0].family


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
            target = replace(target_of(base), text=text, other_names=other_names, taken=self.taken.__contains__)
            return replace(target, host_node="Save LoRA with a base_model")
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
    used = one_plan_each(loras, every_plan)
    recorded = tuple(plan.with_both_strengths for plan in used)
    recipe = Stacked(lora_format, recorded, tuple(plan.read for plan in used), _recipe_of(model), _recipe_of(encoder))

    target = planner.changed[0].target
    base_headers = [base.metadata for base in (model, encoder) if base]
    if len(used) == 1:
        metadata = header.of_one_lora(target, every_plan, base_headers, report)
    else:
        lora_headers = [plan.metadata for plan in used]
        metadata = header.of_several(target, loras=lora_headers, licensed=[*lora_headers, *base_headers])
    unplaced = unplaced_changes(every_plan)
    return NewLoraPlan(
        [changed.target for changed in planner.changed],
        [*changes, *unplaced],
        recipe,
        naming.names,
        metadata,
        if_empty=_NO_CHANGE,
        is_all_measured=all(_is_all_measured(plan, unplaced) for plan in every_plan),
    )


def _is_all_measured(plan: LoraPlan, unplaced: Sequence[Change]) -> bool:
    measured = {change.place.weight for change in unplaced}
    return not plan.has_unknown_layers and all(module.name in measured for module in plan.unplaced)


def _warn_of_lost_trainer(plans: Sequence[LoraPlan], report: Report) -> None:
    """Warn that a LoRA with kohya's names is getting others."""
    sources = [plan.effect.name for plan in plans if any(name.startswith("lora_unet_") for name in plan.modules)]
    if sources:
        report.warn(
            f"{first_few(sources, 2)} had kohya's names, and the new LoRA does not. sd-scripts and musubi-tuner will "
            f"apply none of it, with no error. To use it there, set names to kohya{hint('--names kohya')}."
        )


def _recipe_of(base: Checkpoint | None) -> Recipe | None:
    return base.recipe if base else None


def from_models(pairs: Sequence[tuple[Checkpoint, Checkpoint]], lora_format: LoraFormat, report: Report) -> NewLoraPlan:
    """Plan a LoRA of the difference between tuned models and their bases.

    Each pair is a tuned model and its base: diffusion models, text encoders, or VAEs that came with those.
    """
    parts = []
    for tuned, base in pairs:
        parts += by_model(TunedAndBase(tuned, as_comfyui_holds_it(base)))
    main = parts[0]
    if main.base.family_or_generic.kind == "vae":
        raise WeightloomError(f"{main.base.name} is a VAE, which ComfyUI applies no LoRA to. Choose two models.")
    refuse_llama_cpp(main.base.name, main.base)
    for tuned, base in pairs:
        refuse_unrelated(TunedAndBase(tuned, base))

    vaes = [part for part in parts if part.base.family_or_generic.kind == "vae"]
    models = [part for part in parts if part.base.family_or_generic.kind != "vae"]
    targets = [target_of(part.base) for part in models]
    naming = choose_naming(lora_format.names, [Changed(target) for target in targets], report)
    changes = []
    for part, target, dialect in zip(models, targets, naming.dialects, strict=True):
        changes += differences(part, dialect, report, text=target.text and len(models) > 1)
    for part in vaes:
        changes += differences(part, None, report, text=False)

    licensed = []
    for tuned, base in pairs:
        licensed += [tuned.metadata, base.metadata]
    recipe = Extracted(lora_format, tuple((tuned.recipe, base.recipe) for tuned, base in pairs))
    metadata = header.of_several(targets[0], tuned=[tuned.metadata for tuned, _ in pairs], licensed=licensed)

    tuned, base = pairs[0]
    if_empty = (
        f"{tuned.name} and {base.name} have the same weights, apart from any rounding, so there is nothing to extract. "
        "Choose a changed model and the base that it came from."
    )
    return NewLoraPlan(targets, changes, recipe, naming.names, metadata, if_empty)
