"""The ways of naming a LoRA's tensors: ComfyUI's, kohya's, diffusers', and the one that its inputs came in."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.weights import Shape
from ..families.base import Family
from ..families.layout import Layout
from ..lora.conventions import layer_names_of
from ..lora.keys import parse_key
from ..lora.names import NORM_SCALE
from ..lora.plan import LoraPlan
from .module_name import cut_up

_BLOCK_NUMBER = re.compile(r"(?<=blocks[._])[0-9]+")


class Suffixes(NamedTuple):
    """What follows a module's name in the names of its tensors."""

    down: str
    up: str
    alpha: str = ""
    """Empty if it has no alpha."""


PEFT = Suffixes(".lora_A.weight", ".lora_B.weight")
KOHYA = Suffixes(".lora_down.weight", ".lora_up.weight", ".alpha")


class Piece(NamedTuple):
    """Some rows of a weight, and the name of the module that changes them."""

    module: str
    start: int
    shape: Shape


@dataclass(frozen=True)
class Dialect:
    """How a new LoRA names its changes to one model."""

    pieces: Callable[[str, Shape], Sequence[Piece]]
    """Cuts up a weight, given its name and shape."""
    suffixes: Suffixes


def is_matrix(weight: str, shape: Shape) -> bool:
    """Whether a change to a weight can be stored as two factors. Any other is stored whole, as a diff."""
    return weight.endswith(".weight") and len(shape) > 1


def layer_of(weight: str) -> str:
    """A weight's module. ComfyUI renames the scale of Flux's and Chroma's norms to weight."""
    return re.sub(rf"\.(weight|bias)$|{NORM_SCALE}", "", weight)


def in_layout(family: Family, layout: Layout, module_for: Callable[[str], str], suffixes: Suffixes) -> Dialect:
    """The dialect that names each layer as a layout does, and then passes that name through `module_for`.

    A weight that the layout splits, such as a fused q, k and v, is cut into equal pieces.
    """

    def pieces(weight: str, shape: Shape) -> list[Piece]:
        name = family.lora_names([weight])[weight]
        if not is_matrix(weight, shape):
            return [Piece(module_for(layer_of(name)), 0, shape)]
        names = layout.names(name)
        rows = shape[0] // len(names)
        return [
            Piece(module_for(layer_of(name)), position * rows, (rows, *shape[1:]))
            for position, name in enumerate(names)
        ]

    return Dialect(pieces, suffixes)


def for_comfyui(family: Family, shapes: Mapping[str, Shape]) -> Dialect:
    prefix = family.lora.prefix(shapes)
    return in_layout(family, family.lora.layout, lambda layer: prefix + layer, PEFT)


def for_kohya(family: Family, prefix: str) -> Dialect:
    return in_layout(family, family.lora.layout, lambda layer: prefix + layer.replace(".", "_"), KOHYA)


def for_diffusers(family: Family, prefix: str) -> Dialect:
    part = family.companions.part

    def module_for(layer: str) -> str:
        if part and layer.startswith(part.folders[0]):  # it is a component of its own there, and already says so
            return layer
        return prefix + layer

    return in_layout(family, family.diffusers, module_for, PEFT)


def suffixes_of(plan: LoraPlan) -> Suffixes:
    """The suffixes of a LoRA's pairs. One that has no pairs, such as a LoHa, gets those that go with its names."""
    by_role: dict[str, str] = {}
    for name in plan.tensor_names:
        key = parse_key(name)
        if key and key.module in plan.modules and name.startswith(key.module):
            by_role.setdefault(key.role, name.removeprefix(key.module))
    if not {"down", "up"} <= by_role.keys():
        return KOHYA if is_underscored(plan.modules) else PEFT
    needs_alpha = "alpha" in by_role or by_role["down"] == KOHYA.down
    return Suffixes(by_role["down"], by_role["up"], KOHYA.alpha if needs_alpha else "")


def is_underscored(modules: Iterable[str]) -> bool:
    return any(cut_up(module).is_underscored for module in modules)


def as_in_sources(plans: Sequence[LoraPlan], family: Family, suffixes: Suffixes) -> Dialect | None:
    """The dialect that keeps each module's own name. None if the LoRAs cut a weight in ways that do not agree."""
    pieces_by_weight: dict[str, list[Piece]] = {}
    for plan in plans:
        if any(placement.slot.swapped for placement in plan.modules.values()):
            return None
        for update in plan.updates:
            slot = update.slot
            pieces = pieces_by_weight.setdefault(slot.weight, [])
            if any((piece.start, piece.shape) == (slot.start, slot.shape) for piece in pieces):
                continue
            if any(piece.start < slot.stop and slot.start < piece.start + piece.shape[0] for piece in pieces):
                return None
            pieces.append(Piece(_renumbered(update.module, slot.weight, family), slot.start, slot.shape))
    return Dialect(lambda weight, shape: pieces_by_weight[weight], suffixes)


def _renumbered(module: str, weight: str, family: Family) -> str:
    """A module's name with the number of the block that it landed in, which differs if it was remapped."""
    block = family.block_of(weight)
    if block is None or not family.blocks.depths:
        return module
    return _BLOCK_NUMBER.sub(str(block), module, count=1)


def are_named_alike(plans: Sequence[LoraPlan]) -> bool:
    """Whether the modules of these LoRAs could have come from one trainer, and so may share a file."""
    wrappers: dict[str, set[str]] = {}
    for plan in plans:
        for name in map(cut_up, plan.modules):
            wrappers.setdefault(name.part, set()).add(name.wrapper)
    styles = {(suffixes_of(plan), layer_names_of(plan.modules), _other_layouts(plan)) for plan in plans}
    has_one_wrapper_a_part = all(len(of_part) == 1 for of_part in wrappers.values())
    return len(plans) == 1 or (len(styles) == 1 and has_one_wrapper_a_part)


def _other_layouts(plan: LoraPlan) -> frozenset[str]:
    return frozenset(placement.slot.layout for placement in plan.modules.values()) - {"native"}
