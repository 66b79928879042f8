"""Say which model a LoRA was made for, so that an error can."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from ..families import FAMILIES
from ..families.base import Family
from ..families.relatives import is_embedding
from .keys import module_name
from .names import flatten, is_text_module, recognise

_FOREIGN = {
    "Flux": r"double_blocks|single_blocks|single_transformer_blocks",
    "Stable Diffusion or SDXL": r"input_blocks|output_blocks|down_blocks|up_blocks",
    "Qwen-Image": r"img_mlp|txt_mlp|img_mod",
    "SD3": r"joint_blocks",
}


def family_of(modules: Iterable[str]) -> Family | None:
    """The family that knows at least half of the names, text-encoder modules aside unless that is all."""
    modules = list(modules)
    modules = [name for name in modules if not is_text_module(name)] or modules
    votes = Counter(family for name in modules for family in recognise(name)[1])
    best = max(FAMILIES, key=lambda family: votes[family])
    return best if votes[best] and votes[best] * 2 >= len(modules) else None


def made_for(keys: Iterable[str], metadata: Mapping[str, str]) -> str | None:
    modules = {module_name(key) for key in keys if not is_embedding(key)}
    flat = " ".join(flatten(name) for name in modules)
    if foreign := next((label for label, pattern in _FOREIGN.items() if re.search(pattern, flat)), None):
        return foreign
    if family := family_of(modules):
        return family.lora.label or family.label
    stated = metadata.get("ss_base_model_version") or metadata.get("modelspec.architecture", "").partition("/")[0]
    return stated[:60] or None
