"""What programs call things in a LoRA: the wrappers before a layer's name, and the words that give a model away.

A family's own names are in its file in families/. These tables are for the trainers, and for every other model.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ..families.base import base_model_fields

# The parts of a pipeline that a LoRA can change, by kohya's names for them.
DIFFUSION_MODEL = "unet"
FIRST_ENCODER = "te1"

WRAPPERS = {
    # For each part: kohya's, diffusers' and ComfyUI's.
    FIRST_ENCODER: r"lora_te1?_|text_encoder\.|text_encoders\.clip_l\.transformer\.",
    "te2": r"lora_te2_|text_encoder_2\.|text_encoders\.clip_g\.transformer\.",
    "te3": r"lora_te3_|text_encoder_3\.|text_encoders\.t5xxl\.transformer\.",
    DIFFUSION_MODEL: (
        r"lora_unet_|lora_transformer_|lycoris_"
        r"|(base_model\.model\.|model\.(?=diffusion_model))?(unet\.|transformer\.|diffusion_model\.)?"
    ),
}
"""The exact wrappers, which a new LoRA's names are made from. Reading goes by the words below, and so takes any."""

MODEL_WORDS = frozenset({"unet", "transformer", "model", "net", "dit", "lycoris", "te"})
"""Words that trainers use for the whole model."""
TEXT_WORDS = re.compile(r"(^|_)(te[0-9]?|text_encoders?|text_model|cond_stage_model)(_|$)")
"""Words that they use for a text encoder."""
OTHER_WORDS = re.compile(
    r"|lora|core|module|network|base|backbone|controlnet|llm|llama|te[0-9]|qwen\w*|u?m?t5\w*|[0-9]+b|clip|[lgh]"
)
"""Other words that a wrapper may end in. The first choice is empty, for a name with no wrapper."""
PART_WORDS = frozenset(
    "adapter audio connector control controlnet decoder double embedder encoder face lllite motion pose refiner "  # noqa: SIM905
    "single vace vae vision visual".split()
)
"""Words that name a part of a model, and so cannot stand for the whole of it."""
# What torch.compile, activation checkpointing and PEFT put in the middle of a name.
_INSERTED = re.compile(r"_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|base_layer|processor)(?=_|$)")


class LayerNames(Enum):
    """The well-known ways of naming a diffusion model's layers."""

    UNET = auto()
    UNET_IN_DIFFUSERS = auto()
    FLUX = auto()
    FLUX_IN_DIFFUSERS = auto()
    TRANSFORMER_IN_DIFFUSERS = auto()


UNETS = (LayerNames.UNET, LayerNames.UNET_IN_DIFFUSERS)
IN_DIFFUSERS = (LayerNames.FLUX_IN_DIFFUSERS, LayerNames.TRANSFORMER_IN_DIFFUSERS)


class _Sign(NamedTuple):
    """Words in a flattened name, and what they show."""

    words: str
    layer_names: LayerNames | None = None
    model: str = ""
    """What messages call the model."""
    header: Mapping[str, str] = {}
    """The fields with which trainers state it."""


_SDXL = _Sign(
    r"(input|output|middle|down|up|mid)_block\w*_transformer_blocks_[1-9]|label_emb|add_embedding",
    header=base_model_fields("sdxl_base_v1-0", "stable-diffusion-xl-v1-base"),
)
# The first sign that answers a question wins.
_SIGNS = (
    _SDXL,
    _Sign(r"input_blocks|middle_block|output_blocks", LayerNames.UNET, "Stable Diffusion or SDXL"),
    _Sign(r"down_blocks|mid_block|up_blocks", LayerNames.UNET_IN_DIFFUSERS, "Stable Diffusion or SDXL"),
    _Sign(r"double_blocks_[0-9]+_img_mod_lin(?!ear)", header=base_model_fields("flux1", "flux-1-dev")),
    _Sign(r"double_blocks|single_blocks", LayerNames.FLUX, "Flux"),
    _Sign(r"single_transformer_blocks", LayerNames.FLUX_IN_DIFFUSERS, "Flux"),
    _Sign(r"ff_context|norm1_context", LayerNames.FLUX_IN_DIFFUSERS),  # SD3 has these too
    _Sign(r"transformer_blocks_[0-9]+_img_mod_1", header=base_model_fields("qwen_image", "Qwen-Image")),
    _Sign(r"img_mlp|txt_mlp|img_mod", model="Qwen-Image"),
    _Sign(r"joint_blocks", model="SD3"),
    _Sign(r"transformer_blocks", LayerNames.TRANSFORMER_IN_DIFFUSERS),
)


def flatten(name: str) -> str:
    """A name in lower case, with one underscore for each separator, and without the words that tools insert."""
    underscored = re.sub(r"[^a-z0-9]+", "_", name.lower())
    return _INSERTED.sub("", underscored).strip("_")


def _signs_in(names: Iterable[str]) -> Iterator[_Sign]:
    text = " ".join(map(flatten, names))
    for sign in _SIGNS:
        if re.search(sign.words, text):
            yield sign


def layer_names_of(names: Iterable[str]) -> LayerNames | None:
    """The well-known naming that these weights or modules have."""
    for sign in _signs_in(names):
        if sign.layer_names:
            return sign.layer_names
    return None


def other_model_of(names: Iterable[str]) -> str:
    """What messages call the model of no family that has these weights or modules. Empty if they do not show it."""
    for sign in _signs_in(names):
        if sign.model:
            return sign.model
    return ""


def base_model_of(names: Iterable[str]) -> Mapping[str, str]:
    """The header fields that state the model which has these weights or modules. Empty if they do not show it."""
    for sign in _signs_in(names):
        if sign.header:
            return sign.header
    return {}


def is_sdxl(names: Iterable[str]) -> bool:
    """Whether a UNet's weights or modules are SDXL's, and not those of Stable Diffusion 1 or 2."""
    return _SDXL in _signs_in(names)
