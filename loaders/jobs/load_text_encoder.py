"""A ready transformers Qwen3 encoder, with the tokenizers that go with it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..building.opening import open_model
from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.qwen3 import QWEN3, transformers_config
from ..families.settings import own_settings
from ..files.sources import Source, find_sidecar, locate
from ..recipe.tree import FromFile
from .api import Loras
from .load_into import load_into

_QWEN3_FILES = ("tokenizer.json", "vocab.json")
_T5_FILES = ("tokenizer.json", "spiece.model")


@dataclass(frozen=True)
class TextEncoder:
    model: Any
    """A transformers Qwen3Model."""
    tokenizer: Any
    t5_tokenizer: Any | None
    """Anima's adapter takes T5 token ids too. None if none was given or found."""
    report: Report


def _folder_with(path: Path, subfolders: tuple[str, ...], files: tuple[str, ...]) -> Path | None:
    found = find_sidecar(path, *(f"{subfolder}/{file}" for subfolder in subfolders for file in files))
    return found.parent if found else None


def _tokenizer(kind: Any, folder: Path, files: tuple[str, ...]) -> Any:
    # Given a folder with no vocabulary, transformers returns a tokenizer that knows no words.
    if not any((folder / file).is_file() for file in files):
        raise WeightloomError(f"{folder.name} holds no {' or '.join(files)}. Give the tokenizer's own folder.")
    return kind.from_pretrained(folder, local_files_only=True)


def load_text_encoder(
    source: Source,
    *,
    tokenizer: Source | None = None,
    t5_tokenizer: Source | None = None,
    loras: Loras = (),
    precision: str = "keep",
    device: torch.device | str = "cpu",
) -> TextEncoder:
    """Load Qwen3 from a pipeline or transformers folder, or from a file plus a `tokenizer` folder."""
    from transformers import Qwen2TokenizerFast, Qwen3Config, Qwen3Model, T5TokenizerFast

    path = locate(source)
    checkpoint = open_model(FromFile(path, (QWEN3.name,)), Report())
    qwen_folder = locate(tokenizer) if tokenizer else _folder_with(path, (".", "tokenizer"), _QWEN3_FILES)
    if qwen_folder is None:
        raise WeightloomError(
            f"{checkpoint.name} has no tokenizer beside it. Pass Qwen3's tokenizer folder as tokenizer=."
        )
    t5_folder = locate(t5_tokenizer) if t5_tokenizer else _folder_with(path, ("t5_tokenizer",), _T5_FILES)
    words = _tokenizer(Qwen2TokenizerFast, qwen_folder, _QWEN3_FILES)
    t5_words = _tokenizer(T5TokenizerFast, t5_folder, _T5_FILES) if t5_folder else None
    config = Qwen3Config.from_dict(transformers_config(checkpoint.sizes) | own_settings(checkpoint))
    with torch.device("meta"):
        model = Qwen3Model(config)
    model.rotary_emb = type(model.rotary_emb)(config=config)  # its frequencies are in no file, so they must be real
    report = load_into(model, path, loras=loras, precision=precision, device=device)
    return TextEncoder(model, words, t5_words, report)
