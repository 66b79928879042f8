"""Cut a module's name into its trainer's wrapper and its layer."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..lora.conventions import WRAPPERS
from ..lora.names import is_text_module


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
    for part, pattern in WRAPPERS.items():
        wrapper = re.match(pattern, module)
        if wrapper and (wrapper[0] or not is_text):
            return ModuleName(part, wrapper[0], module[wrapper.end() :])
    return ModuleName("", "", module)
