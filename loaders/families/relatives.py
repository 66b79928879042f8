"""Sound files that look like one of our families, or like a LoRA, and are something else."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_STOCK_MODEL = "load it with the stock Load Diffusion Model"


@dataclass(frozen=True)
class Relative:
    label: str
    sign: str
    """A regular expression for a tensor that only it has, under any prefix."""
    remedy: str


_RELATIVES = (
    Relative("a pixel-space Z-Image", r"dec_net\.cond_embed\.weight", _STOCK_MODEL),
    Relative("a Z-Image with an image encoder (Omni)", r"siglip_embedder\.0\.weight", _STOCK_MODEL),
    Relative(
        "an Anima ControlNet-LLLite",
        r"lllite_(conditioning1|dit_\w+)\..+",
        "put it in models/model_patches, and use the stock Load Model Patch with Apply Anima LLLite",
    ),
    Relative("a ControlNet-LLLite", r"lllite_\w+\..+", "use a ControlNet-LLLite node pack"),
)
_EMBEDDING = Relative("a textual-inversion embedding", "", "put it in models/embeddings, and name it in the prompt")
_SIGNS = re.compile(r"(?:^|\.)(?:" + "|".join(f"(?P<r{n}>{one.sign})" for n, one in enumerate(_RELATIVES)) + ")$")
_EMBEDDING_NAME = re.compile(r"emb_params|string_to_(param|token)\b.*|clip_[lg]|t5xxl")


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING_NAME.fullmatch(name)) or name.startswith("bundle_emb")


def relative_in(names: Iterable[str]) -> Relative | None:
    names = list(names)
    if names and all(map(is_embedding, names)):
        return _EMBEDDING
    found = [int(match.lastgroup[1:]) for name in names if (match := _SIGNS.search(name)) and match.lastgroup]
    return _RELATIVES[min(found)] if found else None
