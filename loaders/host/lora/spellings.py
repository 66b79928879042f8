"""The names that ComfyUI knows LoRAs to use, for models of no family that we know."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...core.weights import Shape
from ...families.checkpoint import Checkpoint
from ...families.generic import diffusion_prefix
from ...lora.names import Slot
from ..api import host
from ..loading.state_dict import meta_tensors


def host_spellings(model: Any, shapes: Mapping[str, Shape], ours: str, theirs: str, *, text: bool) -> dict[str, Slot]:
    """`ours` and `theirs` are what comes before a weight's name in `shapes`, and in the host's model."""
    keys = host("comfy.lora:model_lora_keys_clip") if text else host("comfy.lora:model_lora_keys_unet")
    spellings = {}
    for alias, place in keys(model, {}).items():
        key, offset, *function = (place, None) if isinstance(place, str) else place
        name = ours + key.removeprefix(theirs)
        swapped = bool(function) and _swaps_halves(function[0])
        if name in shapes and (swapped or not function) and (offset is None or offset[0] == 0):
            start, shape = (offset[1], (offset[2], *shapes[name][1:])) if offset else (0, shapes[name])
            spellings[alias] = Slot(name, start, shape, swapped=swapped)
    return spellings


def _swaps_halves(function: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    rows = torch.arange(8.0).view(4, 2)
    return torch.equal(function(rows), rows.roll(2, 0))


def spellings_for_file(checkpoint: Checkpoint) -> dict[str, Slot]:
    """The host's table needs a model, so this builds one with no weights."""
    prefix, outline = diffusion_prefix(checkpoint), meta_tensors(checkpoint.weights)
    detect = host("comfy.model_detection:model_config_from_unet")
    try:
        config = detect(outline, prefix, metadata=dict(checkpoint.metadata))
        config.set_inference_dtype(torch.float32, None)
        with torch.device("meta"):
            model = config.get_model(outline, prefix)
    except Exception as error:  # the host may not know it either; its own names still match
        logging.getLogger("weightloom").debug("No LoRA names for %s: %r", checkpoint.name, error)
        return {}
    return host_spellings(model, checkpoint.shapes, prefix, "diffusion_model.", text=False)
