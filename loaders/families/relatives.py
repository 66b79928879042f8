"""Sound files that look like one of our families, or like a LoRA, and are something else."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.errors import SEE_ITS_PAGE


@dataclass(frozen=True)
class Relative:
    """A kind of file that we recognise only to say what it is and what to do with it."""

    label: str
    sign: str
    """A regular expression for a tensor that only it has, under any prefix."""
    remedy: str = SEE_ITS_PAGE


# The first whose sign is in a file counts.
_RELATIVES = (
    Relative("a pixel-space Z-Image", r"dec_net\.cond_embed\.weight"),
    Relative("a Z-Image with an image encoder (Omni)", r"siglip_embedder\.0\.weight"),
    Relative("a Lumina 2 model", r"noise_refiner\.0\.adaLN_modulation\.1\.weight"),
    Relative(
        "a Gemma text encoder, or one built like it",
        r"blk\.0\.post_ffw_norm\.weight",
        "For Gemma 3, use ComfyUI-GGUF's CLIP loader.",
    ),
    Relative("a language model with experts (MoE)", r"blk\.\d+\.ffn_gate_exps\.weight"),
    Relative("an Anima ControlNet-LLLite", r"lllite_(conditioning1|dit_\w+)\..+"),
    Relative("a ControlNet-LLLite", r"lllite_\w+\..+", "Use a ControlNet-LLLite node pack."),
)
_EMBEDDING = Relative("a textual-inversion embedding", "", "Put it in models/embeddings, and name it in the prompt.")
# One search for all the signs. Each is a group, named by its index in _RELATIVES.
_GROUP_PREFIX = "relative"
_SIGN_GROUPS = [f"(?P<{_GROUP_PREFIX}{index}>{relative.sign})" for index, relative in enumerate(_RELATIVES)]
_SIGNS = re.compile(rf"(?:^|\.)(?:{'|'.join(_SIGN_GROUPS)})$")
_EMBEDDING_NAME = re.compile(r"emb_params|string_to_(param|token)\b.*|clip_[lg]|t5xxl")


def is_embedding(name: str) -> bool:
    """True for a tensor of a textual-inversion embedding."""
    return bool(_EMBEDDING_NAME.fullmatch(name)) or name.startswith("bundle_emb")


def relative_in(names: Iterable[str]) -> Relative | None:
    """Return the relative that these names give away, if any."""
    names = list(names)
    if names and all(is_embedding(name) for name in names):
        return _EMBEDDING
    indices = []
    for name in names:
        match = _SIGNS.search(name)
        if match and match.lastgroup:
            indices.append(int(match.lastgroup.removeprefix(_GROUP_PREFIX)))
    return _RELATIVES[min(indices)] if indices else None
