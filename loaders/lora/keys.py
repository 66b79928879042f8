"""Cut the name of a LoRA's tensor into its module and its role."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from ..core.weights import Plain

# Roles that every file spells in the same way.
_OWN_NAMES = (
    *(f"hada_{factor}" for factor in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")),
    *(f"lokr_{factor}" for factor in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")),
    *("a1", "a2", "b1", "b2", "bm", "oft_blocks", "rescale", "set_weight", "reshape_weight"),
)
# The role that each spelling means.
_ROLES = {
    **dict.fromkeys(("lora_down", "lora_A", "lora_a", "lora.down", "lora_linear_layer.down"), "down"),
    **dict.fromkeys(("lora_up", "lora_B", "lora_b", "lora.up", "lora_linear_layer.up"), "up"),
    **dict.fromkeys(("dora_scale", "lora_magnitude_vector", "magnitude"), "magnitude"),
    **dict.fromkeys(("alpha", "lora_alpha"), "alpha"),
    **dict.fromkeys(("diff", "w_norm"), "diff"),
    **dict.fromkeys(("diff_b", "b_norm"), "diff_b"),
    "lora_mid": "mid",
    **{name: name for name in _OWN_NAMES},
}
_ANY_ROLE = "|".join(map(re.escape, sorted(_ROLES, key=len, reverse=True)))
# After the role may come PEFT's name for the adapter, such as .default, and then .weight.
_KEY = re.compile(
    rf"(?P<module>.+?)[._/:](?P<role>{_ANY_ROLE})"
    rf"(?:[./](?!weight$|bias$|(?:{_ANY_ROLE})\b)(?P<adapter>[\w-]+))?(?:[._/](?P<param>weight|bias))?"
)
_USO_LAYERS = {
    "qkv_lora1": "img_attn.qkv",
    "qkv_lora2": "txt_attn.qkv",
    "proj_lora1": "img_attn.proj",
    "proj_lora2": "txt_attn.proj",
    "qkv_lora": "linear1_qkv",
    "proj_lora": "linear2",
}
_USO_KEY = re.compile(rf"((?:double|single)_blocks\.[0-9]+)\.processor\.({'|'.join(_USO_LAYERS)})\.(up|down)\.weight")
_FLUX_NORM = re.compile(r"(.+\.(?:query|key)_norm)\.scale")


@dataclass(frozen=True)
class Key:
    """The name of a LoRA's tensor, cut up."""

    module: str
    role: str
    """What the tensor is to its adapter: down, up, alpha and so on."""
    spelling: str
    """What the file calls that role."""


@lru_cache(maxsize=1 << 14)  # a name is asked about several times, and LoRAs share their names
def parse_key(key: str) -> Key | None:
    """Cut up a tensor's name, or return None for a tensor of no adapter type that we know."""
    uso = _USO_KEY.fullmatch(key)
    if uso:  # USO names a LoRA after the attention processor that holds it
        block, layer, role = uso.groups()
        return Key(f"diffusion_model.{block}.{_USO_LAYERS[layer]}", role, spelling=role)

    norm = _FLUX_NORM.fullmatch(key)
    if norm:  # Flux's control LoRAs hold these whole
        return Key(norm[1], "set_weight", spelling="scale")

    match = _KEY.fullmatch(key)
    if not match:
        return None
    role = _ROLES[match["role"]]
    if match["param"] == "bias":
        if role != "up":
            return None
        role = "up_bias"
    return Key(match["module"], role, spelling=match["role"])


def module_name(key: str) -> str:
    """The module that a tensor belongs to. For a tensor of no known type, that is all before the last dot."""
    parsed = parse_key(key)
    return parsed.module if parsed else key.rpartition(".")[0]


def is_flux_control(tensors: Mapping[str, Plain]) -> bool:
    """True for a Flux control LoRA, which widens the first layer to take the control picture, and does not say so."""
    return "img_in.lora_A.weight" in tensors and any(map(_FLUX_NORM.fullmatch, tensors))
