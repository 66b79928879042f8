"""What the names in a LoRA show about a model of no family that we know."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from ..families.base import base_model_fields
from ..lora.names import flatten, is_text_module

# The parts of a pipeline that a LoRA can change, by kohya's names for them.
DIFFUSION_MODEL = "unet"
FIRST_ENCODER = "te1"
# What trainers put before the layers of each part.
_WRAPPERS = {
    FIRST_ENCODER: r"lora_te1?_|text_encoder\.|text_encoders\.clip_l\.transformer\.",
    "te2": r"lora_te2_|text_encoder_2\.|text_encoders\.clip_g\.transformer\.",
    "te3": r"lora_te3_|text_encoder_3\.|text_encoders\.t5xxl\.transformer\.",
    DIFFUSION_MODEL: (
        r"lora_unet_|lora_transformer_|lycoris_"
        r"|(base_model\.model\.|model\.(?=diffusion_model))?(unet\.|transformer\.|diffusion_model\.)?"
    ),
}
_SDXL = r"(input|output|middle|down|up|mid)_block\w*_transformer_blocks_[1-9]|label_emb|add_embedding"
# The names that give away a base model, and the header fields with which trainers state it.
_BASE_MODELS = {
    _SDXL: base_model_fields("sdxl_base_v1-0", "stable-diffusion-xl-v1-base"),
    r"double_blocks_[0-9]+_img_mod_lin(?!ear)": base_model_fields("flux1", "flux-1-dev"),
    r"transformer_blocks_[0-9]+_img_mod_1": base_model_fields("qwen_image", "Qwen-Image"),
}


class LayerNames(Enum):
    """The well-known ways of naming a diffusion model's layers, each by the words that give it away."""

    UNET = r"input_blocks|middle_block|output_blocks"
    UNET_IN_DIFFUSERS = r"down_blocks|mid_block|up_blocks"
    FLUX = r"double_blocks|single_blocks"
    FLUX_IN_DIFFUSERS = r"single_transformer_blocks|ff_context|norm1_context"
    TRANSFORMER_IN_DIFFUSERS = r"transformer_blocks"


UNETS = (LayerNames.UNET, LayerNames.UNET_IN_DIFFUSERS)
IN_DIFFUSERS = (LayerNames.FLUX_IN_DIFFUSERS, LayerNames.TRANSFORMER_IN_DIFFUSERS)


class ModuleName(NamedTuple):
    """A module's name, cut up."""

    part: str
    """DIFFUSION_MODEL, or a text encoder's number. Empty for an encoder whose wrapper we do not know."""
    wrapper: str
    layer: str

    @property
    def is_underscored(self) -> bool:
        """Whether its dots have become underscores, so that they cannot be put back."""
        return "." not in self.layer and self.wrapper.endswith("_")


def cut_up(module: str) -> ModuleName:
    """Cut a module's name into the trainer's wrapper and the layer, and say which part it is for."""
    is_text = is_text_module(module)
    for part, pattern in _WRAPPERS.items():
        wrapper = re.match(pattern, module)
        if wrapper and (wrapper[0] or not is_text):
            return ModuleName(part, wrapper[0], module[wrapper.end() :])
    return ModuleName("", "", module)


def _as_one_text(names: Iterable[str]) -> str:
    return " ".join(map(flatten, names))


def layer_names_of(names: Iterable[str]) -> LayerNames | None:
    """The first of the well-known namings that any of these weights or modules has."""
    text = _as_one_text(names)
    for layer_names in LayerNames:
        if re.search(layer_names.value, text):
            return layer_names
    return None


def is_sdxl(names: Iterable[str]) -> bool:
    """Whether a UNet's weights or modules are SDXL's, and not those of Stable Diffusion 1 or 2."""
    return bool(re.search(_SDXL, _as_one_text(names)))


def base_model_of(names: Iterable[str]) -> Mapping[str, str]:
    """The header fields that state the model which has these weights or modules. Empty if they do not show it."""
    text = _as_one_text(names)
    for pattern, fields in _BASE_MODELS.items():
        if re.search(pattern, text):
            return fields
    return {}
