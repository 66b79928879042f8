"""The conditioning of regions. Each region is a pass of the model, and the host blends the passes by their masks.

A conditioning is a list of prompts. A region's has its mask, and a constant that tells the model whose pass it is.
The whole picture's is the host's `default`, which fills what the regions leave.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ...core.errors import WeightloomError
from ..api import host
from ..patcher.patches import Region

REGION = "weightloom_region"
"""The key of a prompt's Region, and of its constant among the prompt's model_conds."""
Prompt = dict[str, Any]
Conditioning = Sequence[Sequence[Any]]
"""As it is between nodes: pairs of a text encoder's states and a Prompt."""

_OF_THE_PICTURE = ("control_apply_to_uncond", "concat_latent_image", "concat_mask", "reference_latents", "guidance")
"""What other nodes put on a prompt that holds for every region too."""
_COVERING = 1 + 1e-6
"""Masks that add up to 1 may fall a last bit short once they are scaled, which would cost a pass for the rest."""
_SAME_SHAPE = 0.12
_CONNECT = "Connect the model, the positive and the negative of the last LoRAs in a Region node to the sampler."


@dataclass(frozen=True)
class _Unclaimed:
    """Stands for a region's constant, until a model that has the region's LoRAs reads the prompt."""

    region: Region

    def process_cond(self, **details: object) -> NoReturn:
        raise WeightloomError(f"The prompt has a region, {self.region}, whose LoRAs the model lacks. {_CONNECT}")


def with_region(
    conditioning: Conditioning, name: str, region: Region, mask: torch.Tensor | None, own: Conditioning | None = None
) -> list[list[Any]]:
    """Add a region to the conditioning of input `name`. The region has its `own` prompts, or the whole picture's."""
    whole = [(states, prompt) for states, prompt in conditioning if REGION not in prompt]
    _check_whole([prompt for _, prompt in whole], name)
    inside = whole
    if own is not None:
        _check_whole([prompt for _, prompt in own], "region_positive")
        inside = [(states, _with_the_pictures(prompt, whole[0][1])) for states, prompt in own]
    earlier = [[states, _as_the_rest(prompt)] for states, prompt in conditioning]
    return earlier + [[states, _in_region(prompt, region, mask)] for states, prompt in inside]


def regions_in(conditioning: Conditioning) -> set[Region]:
    return {prompt[REGION] for _, prompt in conditioning if REGION in prompt}


def _check_whole(prompts: Sequence[Prompt], name: str) -> None:
    """Refuse prompts that are not for the whole picture alike. The host takes no mask or strength of a default."""
    has_a_place = any(key in prompt for prompt in prompts for key in ("mask", "area", REGION))
    if has_a_place or len({prompt.get("strength", 1.0) for prompt in prompts}) != 1:
        raise WeightloomError(
            f"The {name} prompt has a mask, an area or parts of different strengths, so regions cannot share it. "
            "Connect a plain prompt. For a prompt in a place, add a LoRAs in a Region node with an empty stack."
        )


def _as_the_rest(prompt: Prompt) -> Prompt:
    return prompt if REGION in prompt else prompt | {"default": True}


def _in_region(prompt: Prompt, region: Region, mask: torch.Tensor | None) -> Prompt:
    inside = {key: value for key, value in prompt.items() if key not in ("default", "strength")} | {REGION: region}
    if mask is not None:
        inside |= {"mask": mask, "mask_strength": _COVERING}
    if region.has_loras:
        inside["model_conds"] = prompt.get("model_conds", {}) | {REGION: _Unclaimed(region)}
    return inside


def _with_the_pictures(prompt: Prompt, whole: Prompt) -> Prompt:
    """A region's own prompt, with the ControlNets and pictures that the whole picture's has."""
    joined = {key: whole[key] for key in _OF_THE_PICTURE if key in whole} | prompt
    if whole.get("control"):
        joined["control"] = _chained(prompt.get("control"), whole["control"])
    return joined


def _chained(control: Any, earlier: Any) -> Any:
    """A ControlNet and those before it, put after `earlier`."""
    if control is None or control is earlier:
        return earlier
    return control.copy().set_previous_controlnet(_chained(control.previous_controlnet, earlier))


def claim(region: Region) -> Any:
    """The constant that takes the place of _Unclaimed. The host never puts two different ones into a batch."""
    return host("comfy.conds:CONDConstant")(region)


def prepare_regions(conds: dict[str, list[Prompt]], of_models: Sequence[Collection[Region]], noise: Any) -> set[Region]:
    """Make a guider's prompts ready for its models' regions, in place. It returns the regions that will be drawn."""
    masks = {prompt[REGION]: prompt.get("mask") for prompts in conds.values() for prompt in prompts if REGION in prompt}
    for name, prompts in conds.items():
        present = {prompt.get(REGION) for prompt in prompts}
        for region in (region for regions in of_models for region in regions if region not in present):
            if region not in masks or (name == "positive" and region in of_models[0]):
                raise WeightloomError(f"The model has LoRAs for a region, {region}, that the prompt lacks. {_CONNECT}")
            if prompts and all(region in regions for regions in of_models):  # a plain negative, or a guider's third
                whole = [prompt for prompt in prompts if REGION not in prompt]
                _check_whole(whole, name)
                inside = [_in_region(prompt, region, masks[region]) | {"uuid": uuid.uuid4()} for prompt in whole]
                prompts = [*map(_as_the_rest, prompts), *inside]
                present.add(region)
        conds[name] = [fitted for prompt in prompts for fitted in _fitted(prompt, noise.shape)]
    return {prompt[REGION] for prompts in conds.values() for prompt in prompts if REGION in prompt}


def _fitted(prompt: Prompt, shape: Sequence[int]) -> list[Prompt]:
    """The prompt with a mask that the host can scale to this latent, or nothing if that mask is empty."""
    if REGION not in prompt or "mask" not in prompt:
        return [prompt]
    mask = prompt["mask"]
    if mask.shape[-2:] != prompt[REGION].mask_shape:
        _check_crop(prompt[REGION], mask.shape, shape)
    if not mask.any():
        return []
    is_video = len(shape) == 5 and shape[2] > 1  # for which several masks are its frames
    if mask.ndim == 3 and len(mask) > 1 and not is_video:
        mask = host("comfy.utils:repeat_to_batch_size")(mask, shape[0])
        mask = mask[:, None] if len(shape) == 5 else mask
    return [prompt | {"mask": mask}]


def _check_crop(region: Region, cropped: Sequence[int], latent: Sequence[int]) -> None:
    """Impact Pack's detailers crop the wrong part of a mask that has another shape than the picture."""
    if not math.isclose(cropped[-1] * latent[-2], cropped[-2] * latent[-1], rel_tol=_SAME_SHAPE) or 0 in cropped:
        raise WeightloomError(
            f"A detailer has cropped a region, {region}, whose mask has another shape than the picture, and may have "
            "taken the wrong part. Connect a mask of the picture's width and height to LoRAs in a Region."
        )
