"""The model that some LoRAs are for, worked out from the LoRAs alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.numbers import MAX_BLOCKS
from ..core.weights import Shape
from ..families import FAMILIES
from ..families.base import Family, template
from ..families.generic import generic_family
from ..files.shards import Tensors
from ..lora.depth import depth_of
from ..lora.file import Module, read_lora
from ..lora.guess import family_of, made_for
from ..lora.kinds import SIZES
from ..lora.names import Target, is_text_module, recognise
from ..lora.plan import open_lora
from ..lora.update import can_take
from ..recipe.lora import Lora

NAME = "the new LoRA"


@dataclass(frozen=True)
class _Opened:
    lora: Lora
    tensors: Tensors
    modules: list[Module]


def infer_target(loras: Sequence[Lora], *, text: bool, taken: frozenset[str] = frozenset()) -> Target | None:
    """For their text-encoder modules, or for the others. None if they have no such modules."""
    files = []
    for lora in (lora for lora in loras if lora.strength_for(text=text)):
        tensors = open_lora(lora)
        modules = [m for m in read_lora(tensors).modules if is_text_module(m.name) == text and m.name not in taken]
        files += [_Opened(lora, tensors, modules)] * bool(modules)
        for module in (module for module in modules if module.needs_weight):
            what, where = ("text encoder", "base_clip (--text-encoder)") if text else ("model", "base_model (--model)")
            raise WeightloomError(
                f"{tensors.name} is {module.label}, whose change depends on the weights that it is applied to. "
                f"Give the {what} that it is for as {where}."
            )
    if not files:
        return None
    names = [module.name for file in files for module in file.modules]
    family = family_of(names if text else (module.name for module in files[0].modules))
    family = next(
        (owner for owner in FAMILIES if owner.companions.part and owner.companions.part.family is family), family
    )
    if text and not (family and all(family in recognise(name)[1] for name in names)):
        return _under_own_names(files, taken)
    if family is None:
        model = made_for(files[0].tensors.weights, files[0].tensors.metadata) or "a model"
        raise WeightloomError(
            f"{files[0].tensors.name} is for {model}, whose layers Weightloom cannot name from a LoRA alone. "
            "Give that model as base_model (--model)."
        )
    return Target(NAME, _shapes(family, files, text), family, text, taken=taken.__contains__)


def _own_shape(module: Module) -> Shape:
    """Of the weight that it changes, or of that weight's rows if it changes only the bias."""
    tensors = module.tensors
    if module.kind == "diff":
        return tensors["diff" if "diff" in tensors else "diff_b"].shape
    rows, columns = SIZES[module.kind](tensors) or (0, 0)
    return (rows, *tensors["down"].shape[1:]) if "down" in tensors else (rows, columns)


def _under_own_names(files: Sequence[_Opened], taken: frozenset[str]) -> Target:
    """An encoder that we do not know, such as CLIP, keeps the names that its modules came with."""
    modules = [module for file in files for module in file.modules]
    shapes = {f"{module.name}.weight": _own_shape(module) for module in reversed(modules)}
    shapes |= {f"{m.name}.bias": _own_shape(m)[:1] for m in modules if m.tensors.keys() & {"diff_b", "up_bias"}}
    return Target(NAME, shapes, generic_family({}), True, taken=taken.__contains__)


def _shapes(family: Family, files: Sequence[_Opened], text: bool) -> dict[str, Shape]:
    """The published model's, except where the LoRAs show that theirs is another size."""
    depth = max(sizes.get("depth", 0) for sizes in family.published)
    if family.blocks.depths:
        found = [depth_of(f.tensors, [m.name for m in f.modules], f.lora.depth, family.blocks.depths) for f in files]
        depth = min(MAX_BLOCKS, max(filter(None, found), default=family.blocks.depths.known[0]))
    published = Target(NAME, family.shapes({**family.published[0], "depth": depth}), family, text)
    sized: dict[str, Shape] = {}
    for file in (file for file in files if not _all_fit(file.modules, published)):
        for module in file.modules:
            if found_at := published.find(module.name):
                slot, own = found_at[1], _own_shape(module)
                whole = published.shapes[slot.weight]
                rows = (own[0] * (whole[0] // slot.shape[0]),) if own and whole else ()
                bias = template(slot.weight.removesuffix("weight") + "bias")
                sized.setdefault(bias, rows)
                if module.factors:
                    sized.setdefault(template(slot.weight), (*rows, *own[1:]))
    return {name: sized.get(template(name), shape) for name, shape in published.shapes.items()}


def _all_fit(modules: Sequence[Module], target: Target) -> bool:
    part = target.family.companions.part
    ways = [[target.find(module.name) for module in modules]]
    ways += [[target.find_in_part(module.name, part) for module in modules]] if part else []
    return any(all(at and can_take(at[1], m) for at, m in zip(way, modules, strict=True)) for way in ways)
