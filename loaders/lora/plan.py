"""Check a LoRA against a model and decide every change, before any weight is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Plain
from ..core.wording import counted, first_few, with_article
from ..families import attention_config
from ..families.blocks import weights_by_name
from ..families.checkpoint import LoraEffect
from ..families.generic import is_all_in_one
from ..families.identify import is_stray
from ..families.relatives import relative_in
from ..families.survey import survey
from ..files.shards import Tensors
from ..quant.unreadable import refuse_unreadable
from ..recipe.lora import Lora, OtherModel, telling_apart
from ..recipe.metadata import provenance, trigger_words
from ..recipe.tree import Provenance
from .depth import remap
from .file import LoraFile, Module, describe_modules, read_lora, unknown_type
from .guess import family_of, made_for
from .names import Slot, Target, is_doubtful, recognise
from .peft import read_config
from .repeats import without_repeats
from .scaling import Scaling
from .update import Update, can_take, updates_of


@dataclass(frozen=True, eq=False)
class LoraPlan:
    effect: LoraEffect
    modules: Collection[str]
    """Those that have a place in this model, even with a block weight of 0."""
    updates: list[Update]
    asked: Lora
    lora: Lora
    """The same, with the strength that this model gets."""
    read: Provenance
    metadata: Mapping[str, str]
    attention_configs: Mapping[str, Plain]
    """Under the names that they get in the model."""


def open_lora(lora: Lora) -> Tensors:
    contents = survey(lora.source)
    if contents.found:
        family = contents.found[0].component.family
        raise WeightloomError(f"{contents.name} is a whole {family.label} model, not a LoRA; {family.remedy}.")
    if relative := relative_in(contents.sets[0].weights):
        raise WeightloomError(f"{contents.name} is {relative.label}, not a LoRA; {relative.remedy}.")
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
    """For those that change anything here."""
    labelled = zip(loras, telling_apart(loras), strict=True)
    plans = (plan_lora(lora, label, target, report, other=other) for lora, label in labelled)
    return [plan for plan in plans if plan]


def plan_lora(
    lora: Lora, label: str | None, target: Target, report: Report, *, other: OtherModel = OtherModel.ELSEWHERE
) -> LoraPlan | None:
    """Plan one LoRA, or return None if it changes nothing here. `label` replaces its file's name in messages."""
    tensors = open_lora(lora)
    tensors = replace(tensors, name=label or tensors.name)
    strength = lora.strength_for(text=target.text)
    source = tensors.name
    file = read_lora(tensors)
    modules = file.modules
    mine = [module for module in modules if target.owns(module.name)]
    is_only_model = other is OtherModel.ABSENT
    if not mine and is_only_model and target.family.is_generic and any(target.find(module.name) for module in modules):
        target, strength = replace(target, text=True), lora.strength_for(text=True)  # the file is a text encoder
        mine = modules
    if not mine:
        if other is not OtherModel.SAME_REPORT:
            _explain_nothing_here(tensors, modules, target, report, other)
        return None
    if strength == 0:
        report.note(f"{source} has strength 0 for {target.name}, so it was left out.")
        return None

    places = _place(tensors, mine, lora, target, report)
    _check_fit(tensors, mine, places, target)
    _report_left_out(source, file, _unmatched(source, mine, places, target, report), lora, target, report)

    multipliers: dict[str, float] = {}
    if not target.text:
        multipliers = weights_by_name(lora.block_weights, f"block weights of {source}", target.shapes, target.family)
    config = read_config(tensors, report)
    scaling = Scaling(tensors, modules, config)
    updates: list[Update] = []
    origins: Counter[str] = Counter()
    zeroed: list[str] = []
    for module in (module for module in mine if module.name in places):
        scale, slot = scaling.of(module), places[module.name][1]
        origins[scale.origin] += 1
        if weighted := strength * multipliers.get(slot.weight, 1.0):
            made = updates_of(source, module, slot, scale.factor, weighted)
            updates += [update for update in made if update.slot.weight in target.shapes]
        else:
            zeroed.append(slot.weight)
    updates = without_repeats(updates, report)

    kinds, rank = describe_modules(mine)
    applied = len({update.module for update in updates}) + len(zeroed)
    report.note(
        f"{source} at {strength:g}: {applied} of {counted(len(modules), 'layer')} applied to {target.name}. "
        f"({kinds}, {rank}, {_dialect(places)}, {' and '.join(origins)}.)"
    )
    if multipliers:
        typed = first_few([" ".join(lora.block_weights.split())])
        off = f", which set {counted(len(zeroed), 'layer')} to 0" if zeroed else ""
        report.note(f"{source} has the block weights {typed}{off}.")
    if len(mine) < len(modules) and other is not OtherModel.SAME_REPORT:
        say = report.warn if is_all_in_one(target.family) else report.note  # whose encoders seem to be included
        say(_other_part(source, len(modules) - len(mine), target))
    if target.text and lora.block_weights.strip():
        report.note(f"The block weights of {source} are for the diffusion model, not for the text encoder.")
    if words := trigger_words(tensors.metadata):
        report.note(f"Trigger words of {source}: {words}")
    files = [*tensors.files, *([config.file] if config and config.file else [])]
    read = provenance(tensors.files[-1].path.name, files, tensors.metadata)
    applied_as = replace(lora, strength=strength, text_strength=None)
    effect = LoraEffect(source, target.family, zeroed=zeroed)
    attention_configs = {} if target.text else _place_attention_configs(source, file, target, report)
    return LoraPlan(effect, list(places), updates, lora, applied_as, read, tensors.metadata, attention_configs)


def _place_attention_configs(source: str, file: LoraFile, target: Target, report: Report) -> dict[str, Plain]:
    placed = {}
    for name, config in file.attention_configs.items():
        attention = target.find_block_part(name.removesuffix(attention_config.SUFFIX))
        if attention:
            placed[attention + attention_config.SUFFIX] = config
    if len(placed) < len(file.attention_configs):
        attention_config.report_left_out(source, len(file.attention_configs) - len(placed), target.name, report)
    return placed


def _spelling_hint(target: Target) -> str:
    if not target.family.is_generic or target.other_names:
        return ""
    return " If it is for this model under other names, such as diffusers', Convert Model File in ComfyUI knows those."


def _other_part(source: str, count: int, target: Target) -> str:
    if target.text:
        return f"{source} has {counted(count, 'layer')} for the diffusion model, not applied here."
    layers = counted(count, "text-encoder layer")
    return f"{source} has {layers}, not applied here. To use them, give the same LoRAs to the text encoder too."


def _for_another_model(tensors: Tensors, target: Target, detail: str = "") -> WeightloomError:
    model = made_for(tensors.weights, tensors.metadata)
    if model and model in target.family.label:
        model = f"another size of {model}"
    what = f"is a LoRA for {model}, and matches nothing" if model else "matches nothing"
    example = detail or f"its layers have names such as {first_few(list(tensors.weights)[:1])}"
    wanted = "a LoRA made for that model" if target.family.is_generic else with_article(target.family.label) + " LoRA"
    return WeightloomError(
        f"{tensors.name} {what} in {target.label}: {example}. Choose {wanted}.{_spelling_hint(target)}"
    )


def _explain_nothing_here(
    tensors: Tensors, modules: list[Module], target: Target, report: Report, other: OtherModel
) -> None:
    """One stack is often wired to both loaders, and most LoRAs have no text-encoder modules."""
    family = family_of(module.name for module in modules)
    fits = family is not None
    if served := target.family.companions.serves(target.shapes):
        fits = family is not None and family.label == served
    elif target.text:
        fits = made_for(tensors.weights, {}) is not None
    if other is OtherModel.ABSENT or not fits:
        raise _for_another_model(tensors, target)
    (report.note if target.text else report.warn)(_other_part(tensors.name, len(modules), target))


def _place(
    tensors: Tensors, modules: list[Module], lora: Lora, target: Target, report: Report
) -> dict[str, tuple[str, Slot]]:
    def all_fit(found: Mapping[str, tuple[str, Slot] | None]) -> bool:
        return all((place := found[module.name]) and can_take(place[1], module) for module in modules)

    names = [module.name for module in modules]
    places = {name: target.find(name) for name in names}
    family = target.family
    in_part = (
        {name: target.find_in_part(name, family.companions.part) for name in names} if family.companions.part else None
    )
    if in_part and not all_fit(places) and all_fit(in_part):
        places = in_part
    elif family.blocks.depths:
        ours = [name for name in names if family in recognise(name)[1]]
        for name, moved in remap(tensors, ours, lora.depth, target.depth, family.blocks.depths, report).items():
            places[name] = target.find(moved) if moved else None
    found = {name: place for name, place in places.items() if place}
    wrappers = {wrapper for wrapper, _ in found.values()}
    if len(wrappers) > 1:  # a prefix that only some of the modules have is a part of some other model
        return {name: place for name, place in found.items() if not is_doubtful(place[0])}
    for wrapper in filter(is_doubtful, wrappers):
        report.warn(
            f"{tensors.name} has {first_few([wrapper])} before every name, "
            "which was taken for its trainer's word for the "
            f"whole model. If it is a part that {target.name} lacks, do not use this LoRA."
        )
    return found


def _unmatched(
    source: str, modules: list[Module], places: Mapping[str, tuple[str, Slot]], target: Target, report: Report
) -> list[str]:
    names = [module.name for module in modules if module.name not in places]
    if junk := [name for name in names if is_stray(name) or is_stray(f"{name}.weight")]:
        report.note(f"Left out of {source}, since the model never uses it: {first_few(junk, 2)}.")
    names = [name for name in names if name not in junk]
    if target.only_a_part and (part := target.family.companions.part):
        names = [name for name in names if not any(folder in name for folder in part.folders)]
    for module in modules:
        if module.name in places and not module.tensors.keys().isdisjoint(("diff_b", "up_bias")):
            bias = places[module.name][1].weight.removesuffix("weight") + "bias"
            names += [f"the bias of {module.name}"] * (bias not in target.shapes)
    return names


def _report_left_out(
    source: str, file: LoraFile, unmatched: list[str], lora: Lora, target: Target, report: Report
) -> None:
    remedy = "To use the rest of it anyway, turn on allow_unmatched (--allow-unmatched)."
    if file.unknown:
        if not lora.allow_unmatched:
            raise unknown_type(source, file.unknown, remedy)
        report.warn(str(unknown_type(source, file.unknown, "Their layers were left out.")))
    if unmatched:
        message = (
            f"{source} has {counted(len(unmatched), 'layer')} with no place in {target.label}: {first_few(unmatched)}."
        )
        if not lora.allow_unmatched:
            raise WeightloomError(f"{message}{_spelling_hint(target)} {remedy}")
        report.warn(f"{message} They were left out.")
    if file.embeddings:
        report.warn(
            f"{source} has bundled embeddings ({first_few(file.embeddings, 2)}), "
            "which are no part of the LoRA and were "
            "left out. To use them, copy the file to models/embeddings and name it in the prompt."
        )


def _check_fit(tensors: Tensors, modules: list[Module], places: Mapping[str, tuple[str, Slot]], target: Target) -> None:
    source = tensors.name
    placed = [(module, places[module.name][1]) for module in modules if module.name in places]
    misfits = [(module, slot) for module, slot in placed if not can_take(slot, module)]
    detail = ""
    if misfits:
        module, slot = misfits[0]
        shapes = ", ".join(f"{role} {list(t.shape)}" for role, t in module.tensors.items() if role != "alpha")
        detail = f"{first_few([module.name])} has the wrong shape ({shapes}) for a weight of {list(slot.shape)}"
    if not placed and target.only_a_part:
        return
    if len(misfits) == len(placed) and not (len(placed) == 1 == len(modules)):
        raise _for_another_model(tensors, target, detail)
    if misfits:
        raise WeightloomError(f"{source} does not fit {target.label}: {detail}. Choose a LoRA made for this model.")


def _dialect(places: Mapping[str, tuple[str, Slot]]) -> str:
    layouts = {slot.layout for _, slot in places.values()}
    wrappers = sorted({wrapper for wrapper, _ in places.values() if wrapper})
    names = " and ".join(sorted(layouts - {"native"}) or ["native"])
    return f"{names} names" + (f" under {first_few(wrappers, 2)}" if wrappers else "")
