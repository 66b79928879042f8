"""The names that ComfyUI knows LoRAs to use, for models of no family that we know."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...core.weights import Shape
from ...families.checkpoint import Checkpoint
from ...families.generic import diffusion_prefix
from ...lora.names import Slot, Target
from ..api import host
from ..detection import detect, header_tensors
from ..loading.diffusion import published_model


class HostPlace(NamedTuple):
    """Where the host's table puts a LoRA's module."""

    key: str
    offset: tuple[int, ...] | None = None
    """The axis, start and length of a part of the weight."""
    function: Callable[[torch.Tensor], torch.Tensor] | None = None
    """What the host does to the LoRA's change before it adds it."""


def name_table(model: Any, *, text: bool) -> dict[str, HostPlace]:
    """Where the stock LoRA nodes put each name that they accept for one of the host's models."""
    if text:
        lora_keys = host("comfy.lora:model_lora_keys_clip")
    else:
        lora_keys = host("comfy.lora:model_lora_keys_unet")
    table = {}
    for alias, entry in lora_keys(model, {}).items():
        table[alias] = HostPlace(entry) if isinstance(entry, str) else HostPlace(*entry[:3])
    return table


def name_table_of_family(target: Target) -> dict[str, HostPlace]:
    """The same for a model that is not loaded. Empty unless it is of a family that the host can build."""
    family = target.family
    if family.is_generic:
        return {}
    if target.text:  # the host looks at nothing but an encoder's keys
        prefix = family.lora.prefix(target.shapes).removeprefix("text_encoders.")
        keys = dict.fromkeys(prefix + name for name in target.shapes)
        return name_table(SimpleNamespace(state_dict=lambda: keys), text=True)
    model = published_model(family, target.depth)
    return name_table(model, text=False) if model else {}


def host_spellings(
    model: Any, shapes: Mapping[str, Shape], our_prefix: str, host_prefix: str, *, text: bool
) -> dict[str, Slot]:
    """Each name that the host accepts in a LoRA for this model, and the rows of the weight that it means.

    `our_prefix` is what comes before a weight's name in `shapes`, and `host_prefix` in the host's model.
    """
    spellings = {}
    for alias, place in name_table(model, text=text).items():
        name = our_prefix + place.key.removeprefix(host_prefix)
        slot = _slot_at(place, name, shapes)
        if slot is not None:
            spellings[alias] = slot
    return spellings


def _slot_at(place: HostPlace, name: str, shapes: Mapping[str, Shape]) -> Slot | None:
    """One of the host's places as a slot in the weight `name`, or None if a slot cannot express it."""
    swapped = place.function is not None
    if place.function is not None and not _swaps_halves(place.function):
        return None
    if name not in shapes:
        return None
    if place.offset is None:
        return Slot(name, 0, shapes[name], swapped=swapped)
    axis, start, length = place.offset[:3]
    if axis != 0:
        return None
    return Slot(name, start, (length, *shapes[name][1:]), swapped=swapped)


def _swaps_halves(function: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """True if the function exchanges the top half of a weight's rows with the bottom half."""
    rows = torch.arange(8.0).view(4, 2)
    return torch.equal(function(rows), rows.roll(2, 0))


def spellings_for_file(checkpoint: Checkpoint) -> dict[str, Slot]:
    """The host's spellings for a model in a file. Its table needs a model, so this builds one with no weights."""
    detected = detect(header_tensors(checkpoint.weights), checkpoint.metadata, as_checkpoint=True)
    model = detected.empty_model() if detected else None
    if model is None:  # the host may not know it either; its own names still match
        return {}
    return host_spellings(model, checkpoint.shapes, diffusion_prefix(checkpoint), "diffusion_model.", text=False)
