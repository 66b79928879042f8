"""The node for LoRAs in a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from comfy_api.latest import io

from ..loaders.core.report import Report
from ..loaders.core.wording import counted
from ..loaders.host.catalog.lora_stack import loras_with_steps
from ..loaders.host.compare.grid import as_image
from ..loaders.host.lora.applying import apply_in_region
from ..loaders.host.lora.region_masks import EVERYWHERE, PLACES, feathered, mask_of
from ..loaders.host.lora.region_prompts import regions_in, with_region
from ..loaders.host.patcher.patches import Region
from ..loaders.recipe.model_card import thumbnail_url
from .common import LoraStack
from .loras import Applier


class WeightloomRegion(Applier):
    ID = "WeightloomRegion"
    TITLE = "LoRAs in a Region"
    ABOUT = "Give one part of the picture its own LoRAs and prompt. Chain one of these for each character."
    ALIASES = ("regional lora", "two characters", "masked lora", "regional prompt", "lora hook", "couple")

    @classmethod
    def inputs(cls) -> list[Any]:
        earlier = "From the region before, or for the first one"
        return [
            io.Model.Input("model", tooltip=f"{earlier}, from a loader or Apply LoRAs."),
            io.Conditioning.Input("positive", tooltip=f"{earlier}, the prompt of the whole picture."),
            io.Conditioning.Input("negative", tooltip=f"{earlier}, your negative prompt."),
            LoraStack.Input("lora_stack", tooltip="The LoRAs that act only here, from the LoRAs node."),
            io.Combo.Input("place", options=list(PLACES), default="left half", tooltip="Where the region is."),
            io.Float.Input(
                "feather",
                default=0.05,
                min=0.0,
                max=1.0,
                step=0.01,
                tooltip="How wide its soft edge is. 0.05 is a twentieth of the picture's width.",
            ),
            io.Mask.Input("mask", optional=True, tooltip="Any other place, at any size. It is used in place of place."),
            io.Conditioning.Input(
                "region_positive", optional=True, tooltip="The prompt here. Without one, the whole picture's is used."
            ),
        ]

    @classmethod
    def outputs(cls) -> list[Any]:
        prompts = (io.Conditioning.Output(display_name=name) for name in ("positive", "negative"))
        return [io.Model.Output(), *prompts, io.Mask.Output()]

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        given: torch.Tensor | None = inputs.get("mask")
        place = inputs["place"] if given is None else "mask"
        mask = feathered(mask_of(place) if given is None else given, inputs["feather"])
        if given is not None:
            report.thumbnail = thumbnail_url(as_image(mask[0, :, :, None]))
        if not mask.any():
            report.warn("The mask is empty, so this region does nothing. Paint it, or unplug it and choose a place.")

        number = len(regions_in(inputs["positive"])) + 1
        region = Region(f"number {number} ({place})", tuple(mask.shape[-2:]))
        model, applied = apply_in_region(
            inputs["model"], loras_with_steps(inputs["lora_stack"], report), region, report
        )
        report.summary = f"Region {number} · {place} · {counted(applied, 'LoRA')}"

        on_prompts = None if place == EVERYWHERE else mask  # which leaves a detailer nothing to crop
        positive = with_region(inputs["positive"], "positive", region, on_prompts, inputs.get("region_positive"))
        negative = with_region(inputs["negative"], "negative", region, on_prompts)
        return [model, positive, negative, mask]
