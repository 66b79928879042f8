"""Find where each of a LoRA's modules lands in a model, and refuse or report those that land nowhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.report import Report
from ..core.wording import counted, first_few, with_article
from ..families.identify import is_stray
from ..files.shards import Tensors
from ..recipe.lora import Lora
from .depth import remap
from .file import LoraFile, Module, unknown_type
from .guess import made_for
from .names import Placement, Slot, Target, is_doubtful, recognise
from .update import can_take


def _use_the_rest() -> str:
    return f"To use the rest of it anyway, turn on allow_unmatched{hint('--allow-unmatched')}."


def place_modules(
    tensors: Tensors, modules: Sequence[Module], lora: Lora, target: Target, report: Report
) -> dict[str, Placement]:
    """Where each module lands, by its name. Those that have no place are left out."""
    candidates = _find_places(tensors, modules, lora, target, report)
    places = {name: place for name, place in candidates.items() if place}
    wrappers = {place.wrapper for place in places.values()}
    if len(wrappers) > 1:  # a prefix that only some of the modules have is a part of some other model
        return {name: place for name, place in places.items() if not is_doubtful(place.wrapper)}
    for wrapper in wrappers:
        if is_doubtful(wrapper):
            report.warn(
                f"{tensors.name} has {first_few([wrapper])} before every name, which was taken for its trainer's "
                f"word for the whole model. If it is a part that {target.name} lacks, do not use this LoRA."
            )
    return places


def _find_places(
    tensors: Tensors, modules: Sequence[Module], lora: Lora, target: Target, report: Report
) -> dict[str, Placement | None]:
    """Look each module up in the whole model, at the model's depth, or in its separable part if only that fits."""
    family = target.family
    names = [module.name for module in modules]
    places = {name: target.find(name) for name in names}

    part = family.companions.part
    if part:
        places_in_part = {name: target.find_in_part(name, part) for name in names}
        if not all_fit(modules, list(places.values())) and all_fit(modules, list(places_in_part.values())):
            return places_in_part

    if family.blocks.depths:
        recognised = [name for name in names if family in recognise(name).families]
        new_names = remap(tensors, recognised, lora.depth, target.depth, family.blocks.depths, report)
        for name, new_name in new_names.items():
            places[name] = target.find(new_name) if new_name else None
    return places


def all_fit(modules: Sequence[Module], places: Sequence[Placement | None]) -> bool:
    """Whether every module has a place, and the right shape for it. `places` has one entry for each module."""
    return all(place and can_take(place.slot, module) for module, place in zip(modules, places, strict=True))


def without_misfits(
    tensors: Tensors,
    modules: Sequence[Module],
    places: Mapping[str, Placement],
    lora: Lora,
    target: Target,
    report: Report,
) -> dict[str, Placement]:
    """The places of the modules that have the right shape. Any other is an error, unless that is allowed.

    A LoRA that fits nowhere is always refused, unless the model can do without it.
    """
    placed = [module for module in modules if module.name in places]
    if not placed and not (target.only_a_part or target.is_optional):
        raise for_another_model(tensors, target)
    misfits = [module for module in placed if not can_take(places[module.name].slot, module)]
    if not misfits:
        return dict(places)
    relative = _relative_with(misfits[0], places[misfits[0].name].slot, target)
    if relative and len(misfits) == 1 and len(placed) > 1:
        report.warn(
            f"{tensors.name} was made for {relative}, which {target.family.label} is built on. Its layer "
            f"{misfits[0].name} has another size there, so that was left out. The rest was applied."
        )
        return {name: place for name, place in places.items() if name != misfits[0].name}

    detail = _describe_misfit(misfits[0], places[misfits[0].name].slot)
    problem = f"{tensors.name} does not fit {target.label}: {detail}."
    if len(misfits) == len(placed) and not target.is_optional:
        if len(modules) > 1:
            raise for_another_model(tensors, target, detail)
        raise WeightloomError(f"{problem} Choose a LoRA made for this model.")
    if not (lora.allow_unmatched or target.is_optional):
        raise WeightloomError(f"{problem} Choose a LoRA made for this model. {_use_the_rest()}")
    names = [module.name for module in misfits]
    report.warn(
        f"{tensors.name} has {counted(len(names), 'layer')} of the wrong shape for {target.label}: {first_few(names)}. "
        "They were left out."
    )
    return {name: place for name, place in places.items() if name not in names}


def _relative_with(module: Module, slot: Slot, target: Target) -> str | None:
    """The close relative of the model that a module which does not fit was made for, if any."""
    relative, inputs = target.family.lora.relatives_layers.get(slot.weight, (None, 0))
    return relative if relative and module.fits((slot.rows, inputs)) else None


def _describe_misfit(module: Module, slot: Slot) -> str:
    shapes = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in module.tensors.items() if role != "alpha")
    return f"{first_few([module.name])} has the wrong shape ({shapes}) for a weight of {list(slot.shape)}"


def for_another_model(tensors: Tensors, target: Target, detail: str = "") -> WeightloomError:
    """The error for a LoRA that matches nothing. It names the model that the LoRA is for, if that can be told."""
    model = made_for(tensors.weights, tensors.metadata)
    if not model:
        problem = "matches nothing"
    elif model in target.family.label:
        problem = f"is a LoRA for another size of {model}, and matches nothing"
    else:
        problem = f"is a LoRA for {model}, and matches nothing"
    example = detail or f"its layers have names such as {first_few(list(tensors.weights)[:1])}"
    wanted = "a LoRA made for that model"
    if not target.family.is_generic:
        wanted = f"{with_article(target.family.label)} LoRA"
    return WeightloomError(
        f"{tensors.name} {problem} in {target.label}: {example}. Choose {wanted}.{_spelling_hint(target)}"
    )


def _spelling_hint(target: Target) -> str:
    if not target.family.is_generic or target.other_names:
        return ""
    return f" If it is for this model under other names, such as diffusers', {target.host_node} in ComfyUI knows those."


def unmatched_layers(
    source: str, modules: Sequence[Module], places: Mapping[str, Placement], target: Target, report: Report
) -> list[str]:
    """The modules and biases that the model has no place for. Junk that it never uses only gets a note."""
    unmatched = []
    junk = []
    for module in modules:
        if module.name in places:
            continue
        if is_junk(module):
            junk.append(module.name)
        elif not _is_in_absent_part(module.name, target):
            unmatched.append(module.name)
    if junk:
        report.note(f"Left out of {source}, since the model never uses it: {first_few(junk, 2)}.")

    for module in modules:
        place = places.get(module.name)
        if place and module.changes_bias and place.slot.bias not in target.shapes:
            unmatched.append(f"the bias of {module.name}")
    return unmatched


def is_junk(module: Module) -> bool:
    """Whether a module is for a buffer that no model uses."""
    return is_stray(module.name) or is_stray(f"{module.name}.weight")


def _is_in_absent_part(name: str, target: Target) -> bool:
    """Whether a module is for the family's separable part, and that part is somewhere else."""
    part = target.family.companions.part
    if not (target.only_a_part and part):
        return False
    return any(folder in name for folder in part.folders)


def report_left_out(
    source: str, file: LoraFile, unmatched: list[str], lora: Lora, target: Target, report: Report
) -> None:
    """Warn of whatever in the file is not applied. Unknown and unmatched layers are errors, unless they are allowed."""
    if file.unknown:
        if not lora.allow_unmatched:
            raise unknown_type(source, file.unknown, _use_the_rest())
        report.warn(str(unknown_type(source, file.unknown, "Their layers were left out.")))
    if unmatched:
        message = (
            f"{source} has {counted(len(unmatched), 'layer')} with no place in {target.label}: {first_few(unmatched)}."
        )
        if not (lora.allow_unmatched or target.is_optional):
            raise WeightloomError(f"{message}{_spelling_hint(target)} {_use_the_rest()}")
        report.warn(f"{message} They were left out.")
    if file.embeddings:
        report.warn(
            f"{source} has bundled embeddings ({first_few(file.embeddings, 2)}), which are no part of the LoRA and "
            "were left out. To use them, copy the file to models/embeddings and name it in the prompt."
        )
