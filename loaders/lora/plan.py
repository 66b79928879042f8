"""Check a LoRA against a model and decide every change, before any weight is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Plain
from ..core.wording import counted, some, with_article
from ..families.blocks import weights_by_name
from ..families.checkpoint import LoraEffect
from ..families.generic import is_all_in_one
from ..families.survey import survey
from ..files.shards import Tensors
from ..recipe.lora import Lora
from ..recipe.metadata import provenance
from ..recipe.tree import Provenance
from .depth import remap
from .file import Module, describe_modules, read_modules, trigger_words
from .guess import family_of, made_for
from .names import Slot, Target, recognise
from .scaling import read_config, trained_scale


@dataclass(frozen=True)
class Update:
    """One module's change to some rows of one weight."""

    source: str
    module: str
    kind: str
    tensors: Mapping[str, Plain]
    slot: Slot
    scale: float
    """As trained."""
    strength: float
    """As asked for."""


@dataclass(frozen=True, eq=False)
class LoraPlan:
    effect: LoraEffect
    modules: Collection[str]
    """Those that have a place in this model, even with a block weight of 0."""
    updates: list[Update]
    lora: Lora
    """As it was asked for, with the strength that this model gets."""
    read: Provenance
    metadata: Mapping[str, str]


def open_lora(lora: Lora) -> Tensors:
    contents = survey(lora.source)
    if contents.found:
        family = contents.found[0].component.family
        raise WeightloomError(f"{contents.name} is a whole {family.label} model, not a LoRA; {family.remedy}.")
    if not contents.is_lora:
        raise WeightloomError(
            f"{contents.name} is not a LoRA, or is an adapter type that Weightloom does not know: its tensors have "
            f"names such as {some(list(contents.sets[0].weights)[:2])}. Choose a LoRA, LoHa, LoKr or DoRA file."
        )
    return contents.sets[0]


def plan_lora(
    lora: Lora, target: Target, report: Report, *, alone: bool = False, with_other: bool = False
) -> LoraPlan | None:
    """None if it changes nothing here.

    A file may hold modules for both a model and its text encoder. `alone` says that the other one
    is nowhere in this job, and `with_other` that this same report covers it.
    """
    strength = lora.strength_for(text=target.text)
    tensors = open_lora(lora)
    source = tensors.name
    modules = read_modules(tensors)
    mine = [module for module in modules if target.owns(module.name)]
    if not mine and alone and target.family.is_generic and any(target.find(module.name) for module in modules):
        target, strength = replace(target, text=True), lora.strength_for(text=True)  # the file is a text encoder
        mine = modules
    if not mine:
        if not with_other:
            _explain_nothing_here(tensors, modules, target, report, alone)
        return None
    if strength == 0:
        report.note(f"{source} has strength 0 for {target.name}, so it was left out.")
        return None

    places = _place(source, mine, lora, target, report)
    unmatched = [module.name for module in mine if module.name not in places]
    if target.only_a_part and (part := target.family.part):
        unmatched = [name for name in unmatched if not any(folder in name for folder in part.folders)]
    _check_fit(tensors, mine, places, target)
    if unmatched:
        message = (
            f"{source} has {counted(len(unmatched), 'module')} with no place in {target.label}: {some(unmatched)}."
        )
        if not lora.allow_unmatched:
            raise WeightloomError(
                f"{message}{_spelling_hint(target)} Turn on allow_unmatched (--allow-unmatched) to apply the rest."
            )
        report.warn(f"{message} They were left out.")

    multipliers: dict[str, float] = {}
    if not target.text:
        multipliers = weights_by_name(lora.block_weights, f"block weights of {source}", target.shapes, target.family)
    config = read_config(tensors)
    updates: list[Update] = []
    origins: Counter[str] = Counter()
    for module in (module for module in mine if module.name in places):
        scale, origin = trained_scale(source, module, config)
        origins[origin] += 1
        slot = places[module.name][1]
        if weighted := strength * multipliers.get(slot.weight, 1.0):
            updates += _updates(source, module, slot, scale, weighted, target)

    kinds, rank = describe_modules(mine)
    applied = len({update.module for update in updates})
    report.note(
        f"{source} at {strength:g}: {kinds}, {rank}, {_dialect(places)}, {' and '.join(origins)}; "
        f"{applied} of {counted(len(modules), 'module')} applied to {target.name}."
    )
    if len(mine) < len(modules) and not with_other:
        say = report.warn if is_all_in_one(target.family) else report.note  # whose encoders seem to be included
        say(_other_part(source, len(modules) - len(mine), target))
    if target.text and lora.block_weights.strip():
        report.note(f"The block weights of {source} are for the diffusion model, not for the text encoder.")
    if words := trigger_words(tensors.metadata):
        report.note(f"Trigger words of {source}: {words}")
    files = [*tensors.files, *([config.file] if config and config.file else [])]
    read = provenance(tensors.files[-1].path.name, files, tensors.metadata)
    applied_as = replace(lora, strength=strength, text_strength=None)
    return LoraPlan(LoraEffect(source, target.family), list(places), updates, applied_as, read, tensors.metadata)


def _spelling_hint(target: Target) -> str:
    if not target.family.is_generic or target.other_names:
        return ""
    return " If it is for this model under other names, such as diffusers', Convert Model File in ComfyUI knows those."


def _other_part(source: str, count: int, target: Target) -> str:
    if target.text:
        return f"{source} has {counted(count, 'module')} for the diffusion model, not applied here."
    return f"{source} has {counted(count, 'text-encoder module')}, not applied here. Give it to the CLIP as well."


def _for_another_model(tensors: Tensors, target: Target, detail: str = "") -> WeightloomError:
    model = made_for(tensors.weights, tensors.metadata)
    if model and model in target.family.label:
        model = f"another size of {model}"
    what = f"is a LoRA for {model}, and matches nothing" if model else "matches nothing"
    example = detail or f"its modules have names such as {some(list(tensors.weights)[:1])}"
    wanted = "a LoRA made for that model" if target.family.is_generic else with_article(target.family.label) + " LoRA"
    return WeightloomError(
        f"{tensors.name} {what} in {target.label}: {example}. Choose {wanted}.{_spelling_hint(target)}"
    )


def _explain_nothing_here(tensors: Tensors, modules: list[Module], target: Target, report: Report, alone: bool) -> None:
    """One stack is often wired to both loaders, and most LoRAs have no text-encoder modules."""
    family = family_of(module.name for module in modules)
    fits = family is not None
    if served := target.family.serves(target.shapes):
        fits = family is not None and family.label == served
    elif target.text:
        fits = made_for(tensors.weights, {}) is not None
    if alone or not fits:
        raise _for_another_model(tensors, target)
    (report.note if target.text else report.warn)(_other_part(tensors.name, len(modules), target))


def _place(
    source: str, modules: list[Module], lora: Lora, target: Target, report: Report
) -> dict[str, tuple[str, Slot]]:
    def all_fit(found: Mapping[str, tuple[str, Slot] | None]) -> bool:
        return all((place := found[module.name]) and module.fits(place[1].shape) for module in modules)

    names = [module.name for module in modules]
    places = {name: target.find(name) for name in names}
    family = target.family
    in_part = {name: target.find_in_part(name, family.part) for name in names} if family.part else None
    if in_part and not all_fit(places) and all_fit(in_part):
        places = in_part
    elif family.depths:
        ours = [name for name in names if family in recognise(name)[1]]
        for name, moved in remap(source, ours, lora.depth, target.depth, family.depths, report).items():
            places[name] = target.find(moved) if moved else None
    return {name: place for name, place in places.items() if place}


def _check_fit(tensors: Tensors, modules: list[Module], places: Mapping[str, tuple[str, Slot]], target: Target) -> None:
    source = tensors.name
    placed = [(module, places[module.name][1]) for module in modules if module.name in places]
    misfits = [(module, slot) for module, slot in placed if not module.fits(slot.shape)]
    detail = ""
    if misfits:
        module, slot = misfits[0]
        shapes = ", ".join(f"{role} {list(t.shape)}" for role, t in module.tensors.items() if role != "alpha")
        detail = f"{some([module.name])} has the wrong shape ({shapes}) for a weight of {list(slot.shape)}"
    if not placed and target.only_a_part:
        return
    if len(misfits) == len(placed) and not (len(placed) == 1 == len(modules)):
        raise _for_another_model(tensors, target, detail)
    if misfits:
        raise WeightloomError(f"{source} does not fit {target.label}: {detail}. Choose a LoRA made for this model.")
    taken: dict[str, list[tuple[Module, Slot]]] = {}
    for module, slot in placed:
        for other, other_slot in taken.setdefault(slot.weight, []):
            if slot.start < other_slot.stop and other_slot.start < slot.stop:
                how = "two entries" if slot.shape == other_slot.shape else "both fused and split entries"
                raise WeightloomError(
                    f"{source} has {how} for one layer, {some([other.name, module.name])}, "
                    "which would apply it twice. Export it again with only one of them."
                )
        taken[slot.weight].append((module, slot))


def _updates(source: str, module: Module, slot: Slot, scale: float, strength: float, target: Target) -> list[Update]:
    updates = []
    if module.changes_weight:
        factors = {role: t for role, t in module.tensors.items() if role not in ("alpha", "diff_b", "up_bias")}
        updates.append(Update(source, module.name, module.kind, factors, slot, scale, strength))
    for role, factor in (("diff_b", 1.0), ("up_bias", scale)):
        if role in module.tensors:
            bias = slot.weight.removesuffix("weight") + "bias"
            if bias not in target.shapes:
                raise WeightloomError(
                    f"{source} changes the bias of {some([module.name])}, but that layer of {target.label} has none. "
                    "Choose a LoRA made for this model."
                )
            rows = Slot(bias, slot.start, slot.shape[:1])
            updates.append(Update(source, module.name, "diff", {"diff": module.tensors[role]}, rows, factor, strength))
    return updates


def _dialect(places: Mapping[str, tuple[str, Slot]]) -> str:
    layouts = {slot.layout for _, slot in places.values()}
    wrappers = sorted({wrapper for wrapper, _ in places.values() if wrapper})
    names = " and ".join(sorted(layouts - {"native"}) or ["native"])
    return f"{names} names" + (f" under {some(wrappers, 2)}" if wrappers else "")
