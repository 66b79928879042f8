"""The names that ComfyUI knows LoRAs to use, for models of no family that we know."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...core.weights import Shape
from ...families.checkpoint import Checkpoint
from ...families.generic import diffusion_prefix
from ...lora.names import Slot
from ..api import host
from ..loading.state_dict import meta_tensors


class _Place(NamedTuple):
    """Where the host's table puts a LoRA's module."""

    key: str
    offset: tuple[int, ...] | None = None
    """The axis, start and length of a part of the weight."""
    function: Callable[[torch.Tensor], torch.Tensor] | None = None
    """What the host does to the LoRA's change before it adds it."""


def host_spellings(
    model: Any, shapes: Mapping[str, Shape], our_prefix: str, host_prefix: str, *, text: bool
) -> dict[str, Slot]:
    """Each name that the host accepts in a LoRA for this model, and the rows of the weight that it means.

    `our_prefix` is what comes before a weight's name in `shapes`, and `host_prefix` in the host's model.
    """
    if text:
        lora_keys = host("comfy.lora:model_lora_keys_clip")
    else:
        lora_keys = host("comfy.lora:model_lora_keys_unet")
    spellings = {}
    for alias, entry in lora_keys(model, {}).items():
        place = _Place(entry) if isinstance(entry, str) else _Place(*entry[:3])
        name = our_prefix + place.key.removeprefix(host_prefix)
        slot = _slot_at(place, name, shapes)
        if slot is not None:
            spellings[alias] = slot
    return spellings


def _slot_at(place: _Place, name: str, shapes: Mapping[str, Shape]) -> Slot | None:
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
    prefix = diffusion_prefix(checkpoint)
    tensors = meta_tensors(checkpoint.weights)
    detect = host("comfy.model_detection:model_config_from_unet")
    try:
        config = detect(tensors, prefix, metadata=dict(checkpoint.metadata))
        config.set_inference_dtype(torch.float32, None)
        with torch.device("meta"):
            model = config.get_model(tensors, prefix)
    except Exception as error:  # the host may not know it either; its own names still match
        logging.getLogger("weightloom").debug("No LoRA names for %s: %r", checkpoint.name, error)
        return {}
    return host_spellings(model, checkpoint.shapes, prefix, "diffusion_model.", text=False)
