"""Find the weight that a LoRA module means, whichever trainer named it.

Underscored names cannot be turned back into dotted ones, so both sides are flattened instead.
The longest ending of the module's name that is one of the model's own names, in any layout, wins,
and what comes before it is the trainer's wrapper.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from ..core.weights import Shape
from ..families import FAMILIES
from ..families.anima import ADAPTER_PREFIX, ANIMA
from ..families.base import Family
from ..families.blocks import block_index
from ..families.layout import NATIVE

_NUMBER = re.compile(r"(?<![^_])[0-9]+(?![^_])")
_TEXT_WRAPPER = re.compile(r"(^|_)(te[0-9]?|text_encoders?|text_model|cond_stage_model)(_|$)")
# What torch.compile, activation checkpointing and PEFT put in the middle of a name.
_INSERTED = re.compile(r"_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|base_layer|processor)(?=_|$)")


def flatten(name: str) -> str:
    return _INSERTED.sub("", re.sub(r"[^a-z0-9]+", "_", name.lower())).strip("_")


def endings(flat: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into wrapper and ending, longest ending first."""
    yield "", flat
    for index, character in enumerate(flat):
        if character == "_":
            yield flat[:index], flat[index + 1 :]


def _is_wrapper(wrapper: str) -> bool:
    """A number there means a layer of some larger model, not a trainer's prefix."""
    return not _NUMBER.search(re.sub(r"text_encoder_[0-9]", "", wrapper))


def _module(name: str) -> str:
    return flatten(name.removesuffix(".weight"))


@cache
def _families_by_template() -> dict[str, list[Family]]:
    table: dict[str, list[Family]] = {}
    for family in FAMILIES:
        if family.kind in ("model", "control", "text_encoder"):
            names = (name for name in family.sample_names if name.endswith(".weight"))
            spellings = {n for name in names for layout in (NATIVE, *family.layouts) for n in layout.names(name)}
            for blanked in {_NUMBER.sub("#", _module(spelling)) for spelling in spellings}:
                table.setdefault(blanked, []).append(family)
    return table


def recognise(name: str) -> tuple[str, list[Family]]:
    """The longest ending that some family has, at any depth, and the families that have it."""
    for wrapper, ending in endings(flatten(name)):
        if (families := _families_by_template().get(_NUMBER.sub("#", ending))) and _is_wrapper(wrapper):
            return ending, families
    return "", []


def is_text_module(name: str) -> bool:
    ending, families = recognise(name)
    if _TEXT_WRAPPER.search(flatten(name)):
        return not any(family is ANIMA for family in families) or "blocks" not in ending
    return "_" in ending and all(family.kind == "text_encoder" for family in families)


@dataclass(frozen=True)
class Slot:
    """Some rows of one weight."""

    weight: str
    start: int
    shape: Shape
    layout: str = NATIVE.name

    @property
    def stop(self) -> int:
        return self.start + (self.shape[0] if self.shape else 1)


@dataclass
class Target:
    """A model that LoRAs can land on."""

    name: str
    shapes: Mapping[str, Shape]
    family: Family | None
    text: bool
    other_names: Mapping[str, Slot] = field(default_factory=dict)
    """More spellings, such as the host's for a model of no family that we know."""
    only_a_part: bool = False
    """The rest of the family's layers exist, but somewhere else."""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.family.label})" if self.family else self.name

    @property
    def depth(self) -> int:
        return 1 + max((block_index(name, self.family) or 0 for name in self.shapes), default=0)

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        slots = {flatten(name): slot for name, slot in self.other_names.items()}
        for layout in reversed((NATIVE, *(self.family.layouts if self.family else ()))):
            for name, shape in self.shapes.items():
                if name.endswith(".bias"):
                    continue
                spellings = layout.names(name)
                piece = (shape[0] // len(spellings), *shape[1:]) if shape else shape
                for position, spelling in enumerate(spellings):
                    slots[_module(spelling)] = Slot(name, position * piece[0] if shape else 0, piece, layout.name)
                if len(spellings) > 1:  # diffusers' name for the three once it has fused them
                    slots[_module(spellings[0]) + "kv"] = Slot(name, 0, shape, layout.name)
        return slots

    def find(self, name: str) -> tuple[str, Slot] | None:
        """The trainer's wrapper and the slot."""
        # control_layers.0 must not land on layers.0, nor a ninth adapter block on the ninth main one.
        shortest = len(recognise(name)[0]) if self.family else 0
        for wrapper, ending in endings(flatten(name)):
            if len(ending) >= shortest and ending in self._slots and _is_wrapper(wrapper):
                return wrapper, self._slots[ending]
        return None

    def find_in_adapter(self, name: str) -> tuple[str, Slot] | None:
        """For a LoRA of Anima's adapter alone, whose names do not say so."""
        if self.family is not ANIMA:
            return None
        for wrapper, ending in endings(flatten(name)):
            if (slot := self._slots.get(flatten(ADAPTER_PREFIX + ending))) and _is_wrapper(wrapper):
                return wrapper, slot
        return None
