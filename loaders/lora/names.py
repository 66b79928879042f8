"""Find the weight that a LoRA module means, whichever trainer named it.

Underscored names cannot be turned back into dotted ones, so both sides are flattened instead.
The longest ending of the module's name that is one of the model's own names, in any layout, wins,
and what comes before it must be the trainer's wrapper, and not a part that the model lacks.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from ..core.weights import Shape
from ..families import FAMILIES
from ..families.base import Family, Part
from ..families.layout import NATIVE, Layout
from .conventions import MODEL_WORDS, OTHER_WORDS, PART_WORDS, TEXT_WORDS, flatten

NORM_SCALE = r"(?:(?<=_norm)|(?<=\.norms\.\d))\.scale$"
"""Matches what follows a norm's name in the files that call its weight a scale."""
_NUMBER = re.compile(r"(?<![^_])[0-9]+(?![^_])")


def endings(flat: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into wrapper and ending, longest ending first."""
    yield "", flat
    for index, character in enumerate(flat):
        if character == "_":
            yield flat[:index], flat[index + 1 :]


def _is_wrapper(wrapper: str, name: str, *, control: bool = False) -> bool:
    """Whether what comes before a layer's name can stand for the whole model. `control` says it is a control model."""
    words = _words_of(wrapper)
    if any(_names_a_part(word, control=control) for word in words):
        return False
    if not is_doubtful(wrapper):
        return True
    if any(word in MODEL_WORDS for word in words):
        return False  # once the model has been named, any other word is a part of it
    return not _is_glued(wrapper, name)


def _names_a_part(word: str, *, control: bool) -> bool:
    if control and word.startswith("control"):
        return False
    return word.isdigit() or word in PART_WORDS


def _is_glued(wrapper: str, name: str) -> bool:
    """Whether a wrapper ends inside one piece of a dotted name. It is then a part, as vace is in vace_blocks.0."""
    pieces = re.split(r"[./:]", name)
    if len(pieces) == 1:
        return False
    prefixes = (".".join(pieces[:count]) for count in range(1, len(pieces)))
    return all(flatten(prefix) != wrapper for prefix in prefixes)


def _words_of(wrapper: str) -> list[str]:
    """A wrapper's words, with text_encoder, numbered or not, as the one word te."""
    return re.sub(r"text_encoders?(_[0-9](?![^_]))?", "te", wrapper).split("_")


def is_doubtful(wrapper: str) -> bool:
    """Whether a wrapper ends in a word that no trainer is known to use."""
    last = _words_of(wrapper)[-1]
    return not (last in MODEL_WORDS or OTHER_WORDS.fullmatch(last))


def _flat_module(weight_name: str) -> str:
    """The flattened name of the module that holds a weight."""
    return flatten(re.sub(rf"\.weight$|{NORM_SCALE}", "", weight_name))


def _templates_of(family: Family) -> set[str]:
    """The flattened names of a family's modules in every layout, with # for each number."""
    templates = set()
    for name in family.sample_names:
        if not name.endswith(".weight"):
            continue
        for layout in (NATIVE, *family.naming.layouts):
            for spelling in layout.names(name):
                templates.add(_NUMBER.sub("#", _flat_module(spelling)))
    return templates


@cache
def _families_by_template() -> dict[str, list[Family]]:
    table: dict[str, list[Family]] = {}
    for family in FAMILIES:
        if family.kind in ("model", "control", "text_encoder"):
            for template in _templates_of(family):
                table.setdefault(template, []).append(family)
    return table


class Recognised(NamedTuple):
    ending: str
    """A module's flattened name without its wrapper. Empty if no family has it."""
    families: list[Family]


def recognise(name: str) -> Recognised:
    """The longest ending that some family has, at any depth, and the families that have it."""
    for wrapper, ending in endings(flatten(name)):
        families = _families_by_template().get(_NUMBER.sub("#", ending))
        if not families:
            continue
        control = all(family.kind == "control" for family in families)
        if _is_wrapper(wrapper, name, control=control):
            return Recognised(ending, families)
    return Recognised("", [])


def has_text_wrapper(name: str) -> bool:
    """Whether a name has a trainer's word for a text encoder in it, such as te1."""
    return bool(TEXT_WORDS.search(flatten(name)))


def is_text_module(name: str) -> bool:
    """Whether a module is for a text encoder, judged by its name alone."""
    ending, families = recognise(name)
    if has_text_wrapper(name):  # some trainers count a model's adapter as a text encoder
        is_adapter_block = "blocks" in ending and any(family.companions.part for family in families)
        return not is_adapter_block
    return "_" in ending and all(family.kind == "text_encoder" for family in families)


@dataclass(frozen=True)
class Slot:
    """Some rows of one weight."""

    weight: str
    start: int
    shape: Shape
    layout: str = NATIVE.name
    """The layout in which the LoRA names these rows."""
    swapped: bool = False
    """Whether the LoRA has the two halves of these rows the other way round, as diffusers has scale and shift."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def stop(self) -> int:
        return self.start + self.rows

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def bias(self) -> str:
        """The name of the bias that goes with the weight, whether or not the model has it."""
        return self.weight.removesuffix("weight") + "bias"


class Placement(NamedTuple):
    """Where a module lands."""

    wrapper: str
    """What its trainer put before the model's own name for it, flattened."""
    slot: Slot


def _slots_in_layout(weight: str, shape: Shape, lora_name: str, layout: Layout) -> dict[str, Slot]:
    """A weight's slots by their flattened names in one layout. It has several where the layout splits it by rows."""
    spellings = layout.names(lora_name)
    piece_rows = 0
    piece_shape = shape
    if shape:
        piece_rows = shape[0] // len(spellings)
        piece_shape = (piece_rows, *shape[1:])
    slots = {}
    for position, spelling in enumerate(spellings):
        slots[_flat_module(spelling)] = Slot(weight, position * piece_rows, piece_shape, layout.name)
    if len(spellings) > 1:  # to_qkv, diffusers' name for the three once it has fused them
        slots[_flat_module(spellings[0]) + "kv"] = Slot(weight, 0, shape, layout.name)
    return slots


@dataclass
class Target:
    """A model that LoRAs can land on."""

    name: str
    shapes: Mapping[str, Shape]
    family: Family
    text: bool
    """Whether it is a text encoder."""
    other_names: Mapping[str, Slot] = field(default_factory=dict)
    """The host's spellings, for a model of no family that we know."""
    aliases: Mapping[str, Slot] = field(default_factory=dict)
    """The LoRAs' own spellings, for a model that was inferred from them."""
    only_a_part: bool = False
    """The family's separable part exists, but somewhere else."""
    is_optional: bool = False
    """Whether layers that do not fit here are only warned of, since the job is mainly about another model."""
    host_node: str = "Convert Model File"
    """The node that does this job with the host's spellings, for a remedy."""
    taken: Callable[[str], bool] = lambda module: False
    """Whether a module has gone to the other model of this job."""

    def owns(self, module: str) -> bool:
        """Whether a module is for this model rather than for the one that it works with."""
        if self.taken(module):
            return False
        if not self.family.is_generic:
            return is_text_module(module) == self.text
        # An unknown model may be named like a text encoder that we know, or may be one.
        if self.find(module) and (self.text or not has_text_wrapper(module)):
            return True
        return is_text_module(module) == self.text

    @property
    def label(self) -> str:
        """Its name for messages, with its family if that is known."""
        if self.family.is_generic:
            return self.name
        return f"{self.name} ({self.family.label})"

    @property
    def depth(self) -> int:
        """How many main blocks it has, and at least 1."""
        blocks = (self.family.block_of(name) or 0 for name in self.shapes)
        return 1 + max(blocks, default=0)

    @cached_property
    def _own_slots(self) -> dict[str, Slot]:
        """Every slot by the flattened names that we know without the host. Where names clash, native ones win."""
        slots = {flatten(name): slot for name, slot in self.aliases.items()}
        for name, shape in self.shapes.items():
            if name.endswith(".weight"):
                slots |= {_flat_module(alias): Slot(name, 0, shape) for alias in self.family.lora_aliases(name)}
        for layout in reversed((NATIVE, *self.family.naming.layouts)):
            for name, lora_name in self.family.lora_names(self.shapes).items():
                if not name.endswith(".bias"):
                    slots |= _slots_in_layout(name, self.shapes[name], lora_name, layout)
        return slots

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        return {flatten(name): slot for name, slot in self.other_names.items()} | self._own_slots

    def find(self, name: str) -> Placement | None:
        """Where a module lands, or None if the model has no such layer."""
        return self._find_among(self._slots, name)

    def needs_the_host(self, name: str) -> bool:
        """Whether a module would land elsewhere, or nowhere, without the host's spellings."""
        if not self.other_names:
            return False
        with_host = self.find(name)
        without_host = self._find_among(self._own_slots, name)
        if with_host is None:
            return False
        return without_host is None or without_host.slot != with_host.slot

    def _find_among(self, slots: Mapping[str, Slot], name: str) -> Placement | None:
        # control_layers.0 must not land on layers.0, nor a ninth adapter block on the ninth main one.
        shortest = 0 if self.family.is_generic else len(recognise(name).ending)
        control = self.family.kind == "control"
        for wrapper, ending in endings(flatten(name)):
            if len(ending) >= shortest and ending in slots and _is_wrapper(wrapper, name, control=control):
                return Placement(wrapper, slots[ending])
        return None

    def find_block_part(self, name: str) -> str | None:
        """The model's own name for a part that holds layers, such as an attention, given a LoRA's name for it."""
        parts = {}
        for weight, lora_name in self.family.lora_names(self.shapes).items():
            if lora_name.count(".") > 1:
                parts[flatten(lora_name.rsplit(".", 2)[0])] = weight.rsplit(".", 2)[0]
        for wrapper, ending in endings(flatten(name)):
            if ending in parts and _is_wrapper(wrapper, name):
                return parts[ending]
        return None

    def find_in_part(self, name: str, part: Part) -> Placement | None:
        """Like `find`, for a LoRA of one part alone, such as Anima's adapter, whose names do not say so."""
        for wrapper, ending in endings(flatten(name)):
            slot = self._slots.get(flatten(part.prefix + ending))
            if slot and _is_wrapper(wrapper, name):
                return Placement(wrapper, slot)
        return None
