"""Guess which model a LoRA was made for, so that an error can name it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from ..families import FAMILIES
from ..families.base import Family
from ..families.relatives import is_embedding
from .keys import module_name
from .names import flatten, is_text_module, recognise

_MAX_LABEL_LENGTH = 60
# Models that have no family here, and the words that give their LoRAs away.
_FOREIGN = {
    "Flux": r"double_blocks|single_blocks|single_transformer_blocks",
    "Stable Diffusion or SDXL": r"input_blocks|output_blocks|down_blocks|up_blocks",
    "Qwen-Image": r"img_mlp|txt_mlp|img_mod",
    "SD3": r"joint_blocks",
}


def family_of(modules: Iterable[str]) -> Family | None:
    """The family that knows at least half of the names, text-encoder modules aside unless that is all."""
    modules = list(modules)
    diffusion_modules = [name for name in modules if not is_text_module(name)]
    voters = diffusion_modules or modules
    votes: Counter[Family] = Counter()
    for name in voters:
        votes.update(recognise(name).families)
    best = max(FAMILIES, key=lambda family: votes[family])
    if votes[best] and votes[best] * 2 >= len(voters):
        return best
    return None


def made_for(keys: Iterable[str], metadata: Mapping[str, str]) -> str | None:
    """The name of the model that a LoRA is for, from its tensors' names or else its header. None if neither tells."""
    modules = {module_name(key) for key in keys if not is_embedding(key)}
    flat_names = " ".join(flatten(name) for name in modules)
    for label, pattern in _FOREIGN.items():
        if re.search(pattern, flat_names):
            return label
    family = family_of(modules)
    if family:
        return family.lora.label or family.label
    stated = metadata.get("ss_base_model_version")
    if not stated:
        stated = metadata.get("modelspec.architecture", "").partition("/")[0]
    return stated[:_MAX_LABEL_LENGTH] or None
