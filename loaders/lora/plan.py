"""Check a LoRA against a model and decide every change, before any weight is read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.errors import OtherKindError, WeightloomError
from ..core.report import Report
from ..core.weights import Plain
from ..core.wording import counted, first_few
from ..families import attention_config
from ..families.blocks import lbw_numbers, weights_by_name
from ..families.checkpoint import LoraEffect
from ..families.generic import is_all_in_one
from ..families.relatives import relative_in
from ..families.survey import survey
from ..files.shards import Tensors
from ..quant.unreadable import refuse_unreadable
from ..recipe.lora import Lora, OtherModel, telling_apart
from ..recipe.metadata import provenance_of, stated_triggers, trigger_words, with_triggers
from ..recipe.tree import Provenance
from .depth import possible_depths
from .file import LoraFile, Module, describe_modules, is_finite, read_lora
from .guess import family_of, made_for
from .names import Placement, Target
from .peft import PeftConfig, read_config
from .placement import for_another_model, is_junk, place_modules, report_left_out, unmatched_layers, without_misfits
from .repeats import without_repeats
from .scaling import NO_ALPHA_BY_TYPE, Scaling
from .sidecars import triggers_of
from .update import Update, updates_of


@dataclass(frozen=True, eq=False)
class LoraPlan:
    """Everything that one LoRA does to one model."""

    effect: LoraEffect
    modules: Mapping[str, Placement]
    """Where each module lands that has a place in this model, even with a block weight of 0."""
    tensor_names: Collection[str]
    """All that its file has."""
    updates: list[Update]
    unplaced: Sequence[Module]
    """The modules for this model that have no place in it, or do not fit theirs."""
    has_unknown_layers: bool
    scaling: Scaling
    asked: Lora
    """The LoRA as the user gave it."""
    lora: Lora
    """The same, with the strength that this model gets, and with its trigger words if its header has others."""
    read: Provenance
    """The files that it was read from."""
    metadata: Mapping[str, str]
    """Its header, with the trigger words that count."""
    attention_configs: Mapping[str, Plain]
    """Under the names that they get in the model."""
    order: int = 0
    """In a graph, a LoRA that was applied later has a higher one."""

    @property
    def with_both_strengths(self) -> Lora:
        """The LoRA for the recipe of a job that changes a model and its text encoder."""
        return replace(self.asked, trigger_words=self.lora.trigger_words)


@dataclass
class _PlannedUpdates:
    updates: list[Update] = field(default_factory=list)
    zeroed: list[str] = field(default_factory=list)
    """The weight of each module that has a block weight of 0."""
    scale_origins: list[str] = field(default_factory=list)
    """Where the modules' scales came from, each named once, for the report."""


def open_lora(lora: Lora) -> Tensors:
    """Read a LoRA's header, and refuse a file that is something else."""
    contents = survey(lora.source)
    if contents.found:
        family = contents.found[0].component.family
        raise WeightloomError(f"{contents.name} is a whole {family.label} model, not a LoRA; {family.remedy}.")
    relative = relative_in(contents.sets[0].weights)
    if relative:
        raise OtherKindError(f"{contents.name} is {relative.label}, not a LoRA.", relative.remedy)
    refuse_unreadable(contents.opened[0].weights)
    if not contents.is_lora:
        raise WeightloomError(
            f"{contents.name} is not a LoRA, or is an adapter type that Weightloom does not know: its tensors have "
            f"names such as {first_few(list(contents.sets[0].weights)[:2])}. Choose a LoRA, LoHa, LoKr or DoRA file."
        )
    return contents.sets[0]


def plan_loras(
    loras: Sequence[Lora], target: Target, report: Report, *, other: OtherModel = OtherModel.ELSEWHERE
) -> list[LoraPlan]:
    """Plan each LoRA of a stack, leaving out those that change nothing here."""
    plans = []
    for lora, label in zip(loras, telling_apart(loras), strict=True):
        plan = plan_lora(lora, label, target, report, other=other)
        if plan:
            plans.append(plan)
    return plans


def one_plan_each(loras: Sequence[Lora], plans: Sequence[LoraPlan]) -> list[LoraPlan]:
    """The first plan of each LoRA that has any, in the stack's order."""
    by_lora = {plan.asked: plan for plan in reversed(plans)}
    return [by_lora[lora] for lora in loras if lora in by_lora]


def refuse_unused(loras: Sequence[Lora], plans: Sequence[LoraPlan], target: Target) -> None:
    """Refuse a LoRA that has both its strengths and still no plan, on the model or on its text encoders."""
    planned = {plan.asked for plan in plans}
    for lora in loras:
        if lora not in planned and lora.strength and lora.strength_for(text=True):
            raise for_another_model(open_lora(lora), target)


def plan_lora(
    lora: Lora, label: str | None, target: Target, report: Report, *, other: OtherModel = OtherModel.ELSEWHERE
) -> LoraPlan | None:
    """Plan one LoRA, or return None if it changes nothing here. `label` replaces its file's name in messages."""
    tensors = open_lora(lora)
    source = label or tensors.name
    tensors = replace(tensors, name=source)
    file = _without_unfilled_projection(read_lora(tensors), source, report)

    target, modules = _modules_for(target, file, other)
    if not modules:
        if other is not OtherModel.SAME_REPORT:
            _explain_nothing_here(tensors, file.modules, target, report, other)
        return None
    strength = lora.strength_for(text=target.text)
    if target.text and lbw_numbers(lora.block_weights):
        strength *= _lbw_for_encoder(source, file, lbw_numbers(lora.block_weights))
    if strength == 0:
        report.note(f"{source} has strength 0 for {target.name}, so it was left out.")
        return None

    places = place_modules(tensors, modules, lora, target, report)
    unmatched = unmatched_layers(source, modules, places, target, report)
    places = without_misfits(tensors, modules, places, lora, target, report)
    report_left_out(source, file, unmatched, lora, target, report)
    if not places and target.is_optional:
        return None

    multipliers = _block_multipliers(source, lora, target)
    config = read_config(tensors, report)
    scaling = Scaling(tensors, file.modules, config)
    planned = _plan_updates(source, modules, places, target, scaling, strength=strength, multipliers=multipliers)
    planned.updates = without_repeats(planned.updates, report)

    applied = len({update.module for update in planned.updates}) + len(planned.zeroed)
    report.note(
        f"{source} at {strength:g}: {applied} of {counted(len(file.modules), 'layer')} applied to {target.name}. "
        f"({_describe_format(modules, places, planned.scale_origins)}.)"
    )
    if multipliers:
        _note_block_weights(source, lora, planned.zeroed, report)
    if other is not OtherModel.SAME_REPORT:
        _report_other_modules(source, len(file.modules) - len(modules), target, report, other)
    if target.text and lora.block_weights.strip() and not lbw_numbers(lora.block_weights):
        report.note(f"The block weights of {source} are for the diffusion model, not for the text encoder.")
    words = triggers_of(tensors, report) if lora.trigger_words is None else lora.trigger_words
    metadata = with_triggers(tensors.metadata, words)
    shown_words = trigger_words(metadata)
    if shown_words:
        report.note(f"Trigger words of {source}: {shown_words}")
    words_for_recipe = None if words == stated_triggers(tensors.metadata) else words

    return LoraPlan(
        effect=LoraEffect(source, target.family, zeroed=planned.zeroed),
        modules=places,
        tensor_names=list(tensors.weights),
        updates=planned.updates,
        unplaced=[module for module in modules if module.name not in places and not is_junk(module)],
        has_unknown_layers=bool(file.unknown),
        scaling=scaling,
        asked=lora,
        lora=replace(
            lora, strength=lora.strength_for(text=target.text), text_strength=None, trigger_words=words_for_recipe
        ),
        read=replace(_provenance_of(tensors, config), host_names=any(map(target.needs_the_host, places))),
        metadata=metadata,
        attention_configs=_place_attention_configs(source, file, target, report),
    )


def _without_unfilled_projection(file: LoraFile, source: str, report: Report) -> LoraFile:
    """Leave out a text_projection of NaN. The stock LoraSave extracts one from memory that SDXL never fills or uses."""
    modules = []
    for module in file.modules:
        is_suspect = module.name.endswith("clip_l.transformer.text_projection")
        if is_suspect and not is_finite(module.tensors):
            report.note(f"Left out of {source}, since the model never uses it: {module.name}.")
        else:
            modules.append(module)
    return replace(file, modules=modules)


def _modules_for(target: Target, file: LoraFile, other: OtherModel) -> tuple[Target, list[Module]]:
    """The target, and those of the file's modules that are for it.

    A lone model of no known family that only text-encoder modules match is a text encoder, and is returned as one.
    """
    modules = [module for module in file.modules if target.owns(module.name)]
    may_be_encoder = not modules and other is OtherModel.ABSENT and target.family.is_generic
    if may_be_encoder and any(target.find(module.name) for module in file.modules):
        return replace(target, text=True), file.modules
    return target, modules


def _explain_nothing_here(
    tensors: Tensors, modules: list[Module], target: Target, report: Report, other: OtherModel
) -> None:
    """Report a LoRA that has no module for this model, or refuse it if it cannot be for the other model either.

    One stack is often wired to both loaders, and most LoRAs have no text-encoder modules.
    """
    if other is OtherModel.ABSENT or not _may_be_for_other_model(tensors, modules, target):
        raise for_another_model(tensors, target)
    message = _other_modules_message(tensors.name, len(modules), target, other)
    if target.text:
        report.note(message)
    else:
        report.warn(message)


def _may_be_for_other_model(tensors: Tensors, modules: list[Module], target: Target) -> bool:
    """Whether a LoRA could be for the model that the target works with."""
    family = family_of(module.name for module in modules)
    served_label = target.family.companions.serves(target.shapes)
    if served_label:
        return family is not None and family.label == served_label
    if target.text:
        return made_for(tensors.weights, {}) is not None
    return family is not None


def _lbw_for_encoder(source: str, file: LoraFile, numbers: Sequence[float]) -> float:
    """The text encoder's number in an lbw= list, or 1 if it has none. The diffusion model may not be at hand."""
    names = [module.name for module in file.modules]
    depths = possible_depths(names, family_of(names))
    if numbers[0] == 1 or len(numbers) in depths:
        return 1.0
    if len(numbers) - 1 in depths:
        return numbers[0]
    raise WeightloomError(
        f"There is no telling whether the first of the lbw= numbers for {source} is the text encoder's. "
        "Leave lbw= out, and set the block weights and the CLIP strength in a row of the LoRAs node."
    )


def _block_multipliers(source: str, lora: Lora, target: Target) -> dict[str, float]:
    """The block weight of each weight that has one. A text encoder has none."""
    if target.text:
        return {}
    return weights_by_name(lora.block_weights, f"block weights of {source}", target.shapes, target.family)


def _plan_updates(
    source: str,
    modules: Sequence[Module],
    places: Mapping[str, Placement],
    target: Target,
    scaling: Scaling,
    *,
    strength: float,
    multipliers: Mapping[str, float],
) -> _PlannedUpdates:
    """Turn each module that has a place into updates, at its trained scale and its block's strength."""
    planned = _PlannedUpdates()
    for module in modules:
        if module.name not in places:
            continue
        slot = places[module.name].slot
        block_strength = strength * multipliers.get(slot.weight, 1.0)
        if block_strength == 0:
            planned.zeroed.append(slot.weight)
            continue
        scale = scaling.of(module)
        if scale.origin not in planned.scale_origins:
            planned.scale_origins.append(scale.origin)
        for update in updates_of(source, module, slot, scale.factor, block_strength):
            if update.slot.weight in target.shapes:  # the model may lack the bias
                planned.updates.append(update)
    return planned


def _describe_format(modules: Sequence[Module], places: Mapping[str, Placement], scale_origins: list[str]) -> str:
    """The adapter types, their ranks, how they are named and where their scales came from, as text."""
    kinds, rank = describe_modules(modules)
    origins = [origin for origin in scale_origins if origin != NO_ALPHA_BY_TYPE] or scale_origins
    return ", ".join(filter(None, [kinds, rank, _dialect(places), " and ".join(origins)]))


def _dialect(places: Mapping[str, Placement]) -> str:
    """How the modules are named, as in "diffusers names under transformer"."""
    layouts = {place.slot.layout for place in places.values()}
    other_layouts = sorted(layouts - {"native"})
    dialect = " and ".join(other_layouts or ["native"]) + " names"
    wrappers = sorted({place.wrapper for place in places.values() if place.wrapper})
    if wrappers:
        dialect += f" under {first_few(wrappers, 2)}"
    return dialect


def _note_block_weights(source: str, lora: Lora, zeroed: Sequence[str], report: Report) -> None:
    on_one_line = " ".join(lora.block_weights.split())
    message = f"{source} has the block weights {first_few([on_one_line])}"
    if zeroed:
        message += f", which set {counted(len(zeroed), 'layer')} to 0"
    report.note(f"{message}.")


def _report_other_modules(source: str, count: int, target: Target, report: Report, other: OtherModel) -> None:
    """Report the `count` modules, if any, that are for the model that the target works with."""
    if not count:
        return
    message = _other_modules_message(source, count, target, other)
    if is_all_in_one(target.family):  # its encoders seem to be included, so the user would not expect this
        report.warn(message)
    else:
        report.note(message)


def _other_modules_message(source: str, count: int, target: Target, other: OtherModel) -> str:
    if target.text:
        return f"{source} has {counted(count, 'layer')} for the diffusion model, not applied here."
    layers = counted(count, "text-encoder layer")
    remedy = "give the same LoRAs to the text encoder too"
    if other is OtherModel.OUTSIDE_THE_REGION:
        remedy = "give the same LoRAs to Apply LoRAs, encode region_positive with its CLIP, and leave its MODEL unused"
    return f"{source} has {layers}, not applied here. To use them, {remedy}."


def _provenance_of(tensors: Tensors, config: PeftConfig | None) -> Provenance:
    read = provenance_of(tensors.files[-1].path.name, tensors)
    if config and config.file:
        return replace(read, files=(*read.files, config.file))
    return read


def _place_attention_configs(source: str, file: LoraFile, target: Target, report: Report) -> dict[str, Plain]:
    """The file's attention settings, under the model's names. A text encoder takes none."""
    if target.text:
        return {}
    placed = {}
    for name, config in file.attention_configs.items():
        attention = target.find_block_part(name.removesuffix(attention_config.SUFFIX))
        if attention:
            placed[attention + attention_config.SUFFIX] = config
    left_out = len(file.attention_configs) - len(placed)
    if left_out:
        attention_config.report_left_out(source, left_out, target.name, report)
    return placed
