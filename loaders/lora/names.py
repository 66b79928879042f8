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

from ..core.weights import Shape
from ..families import FAMILIES
from ..families.base import Family, Part
from ..families.layout import NATIVE

_NUMBER = re.compile(r"(?<![^_])[0-9]+(?![^_])")
_TEXT_WRAPPER = re.compile(r"(^|_)(te[0-9]?|text_encoders?|text_model|cond_stage_model)(_|$)")
# What torch.compile, activation checkpointing and PEFT put in the middle of a name.
_INSERTED = re.compile(r"_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|base_layer|processor)(?=_|$)")
_MODEL_WORDS = frozenset({"unet", "transformer", "model", "net", "dit", "lycoris", "te"})
_OTHER_WORDS = re.compile(
    r"|lora|core|module|network|base|backbone|controlnet|llm|llama|te[0-9]|qwen\w*|u?m?t5\w*|[0-9]+b|clip|[lgh]"
)
_PARTS = frozenset(
    "adapter audio connector control controlnet decoder double embedder encoder face lllite motion pose refiner "  # noqa: SIM905
    "single vace vae vision visual".split()
)


def flatten(name: str) -> str:
    return _INSERTED.sub("", re.sub(r"[^a-z0-9]+", "_", name.lower())).strip("_")


def endings(flat: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into wrapper and ending, longest ending first."""
    yield "", flat
    for index, character in enumerate(flat):
        if character == "_":
            yield flat[:index], flat[index + 1 :]


def _is_wrapper(wrapper: str, name: str, *, control: bool = False) -> bool:
    """Whether what comes before a layer's name can stand for the whole model."""
    words = _words_of(wrapper)
    if any(word.isdigit() or (word in _PARTS and not (control and word.startswith("control"))) for word in words):
        return False
    if not is_doubtful(wrapper):
        return True
    # Once the model has been named, any other word is a part of it. So is vace in vace_blocks.0.
    pieces = re.split(r"[./:]", name)
    is_glued = len(pieces) > 1 and all(flatten(".".join(pieces[:n])) != wrapper for n in range(1, len(pieces)))
    return not is_glued and not any(word in _MODEL_WORDS for word in words)


def _words_of(wrapper: str) -> list[str]:
    return re.sub(r"text_encoders?(_[0-9](?![^_]))?", "te", wrapper).split("_")


def is_doubtful(wrapper: str) -> bool:
    """Whether it ends in a word that no trainer is known to use."""
    last = _words_of(wrapper)[-1]
    return not (last in _MODEL_WORDS or _OTHER_WORDS.fullmatch(last))


def _module(name: str) -> str:
    return flatten(re.sub(r"\.weight$|(?<=_norm)\.scale$", "", name))


@cache
def _families_by_template() -> dict[str, list[Family]]:
    table: dict[str, list[Family]] = {}
    for family in FAMILIES:
        if family.kind in ("model", "control", "text_encoder"):
            names = (name for name in family.sample_names if name.endswith(".weight"))
            spellings = {n for name in names for layout in (NATIVE, *family.naming.layouts) for n in layout.names(name)}
            for blanked in {_NUMBER.sub("#", _module(spelling)) for spelling in spellings}:
                table.setdefault(blanked, []).append(family)
    return table


def recognise(name: str) -> tuple[str, list[Family]]:
    """The longest ending that some family has, at any depth, and the families that have it."""
    for wrapper, ending in endings(flatten(name)):
        families = _families_by_template().get(_NUMBER.sub("#", ending))
        if families and _is_wrapper(wrapper, name, control=all(family.kind == "control" for family in families)):
            return ending, families
    return "", []


def has_text_wrapper(name: str) -> bool:
    return bool(_TEXT_WRAPPER.search(flatten(name)))


def is_text_module(name: str) -> bool:
    ending, families = recognise(name)
    if has_text_wrapper(name):  # some trainers count a model's adapter as a text encoder
        return not any(family.companions.part for family in families) or "blocks" not in ending
    return "_" in ending and all(family.kind == "text_encoder" for family in families)


@dataclass(frozen=True)
class Slot:
    """Some rows of one weight."""

    weight: str
    start: int
    shape: Shape
    layout: str = NATIVE.name
    swapped: bool = False
    """Whether the LoRA has the two halves of these rows the other way round, as diffusers has scale and shift."""

    @property
    def stop(self) -> int:
        return self.start + (self.shape[0] if self.shape else 1)

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])


@dataclass
class Target:
    """A model that LoRAs can land on."""

    name: str
    shapes: Mapping[str, Shape]
    family: Family
    text: bool
    other_names: Mapping[str, Slot] = field(default_factory=dict)
    """More spellings, such as the host's for a model of no family that we know."""
    only_a_part: bool = False
    """The family's separable part exists, but somewhere else."""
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
        return self.name if self.family.is_generic else f"{self.name} ({self.family.label})"

    @property
    def depth(self) -> int:
        return 1 + max((self.family.block_of(name) or 0 for name in self.shapes), default=0)

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        slots = {flatten(name): slot for name, slot in self.other_names.items()}
        for layout in reversed((NATIVE, *self.family.naming.layouts)):
            for name, lora_name in self.family.lora_names(self.shapes).items():
                if name.endswith(".bias"):
                    continue
                shape, spellings = self.shapes[name], layout.names(lora_name)
                piece = (shape[0] // len(spellings), *shape[1:]) if shape else shape
                for position, spelling in enumerate(spellings):
                    slots[_module(spelling)] = Slot(name, position * piece[0] if shape else 0, piece, layout.name)
                if len(spellings) > 1:  # diffusers' name for the three once it has fused them
                    slots[_module(spellings[0]) + "kv"] = Slot(name, 0, shape, layout.name)
        return slots

    def find(self, name: str) -> tuple[str, Slot] | None:
        """The trainer's wrapper and the slot."""
        # control_layers.0 must not land on layers.0, nor a ninth adapter block on the ninth main one.
        shortest = 0 if self.family.is_generic else len(recognise(name)[0])
        control = self.family.kind == "control"
        for wrapper, ending in endings(flatten(name)):
            if len(ending) >= shortest and ending in self._slots and _is_wrapper(wrapper, name, control=control):
                return wrapper, self._slots[ending]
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

    def find_in_part(self, name: str, part: Part) -> tuple[str, Slot] | None:
        """For a LoRA of one part alone, such as Anima's adapter, whose names do not say so."""
        for wrapper, ending in endings(flatten(name)):
            if (slot := self._slots.get(flatten(part.prefix + ending))) and _is_wrapper(wrapper, name):
                return wrapper, slot
        return None
