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
    """What `load_text_encoder` returns."""

    model: Any
    """A transformers Qwen3Model."""
    tokenizer: Any
    t5_tokenizer: Any | None
    """Anima's adapter takes T5 token ids too. None if none was given or found."""
    report: Report


def _tokenizer_folder(
    given: Source | None, model_path: Path, subfolders: tuple[str, ...], files: tuple[str, ...]
) -> Path | None:
    """The folder that was given, or else the first of these subfolders by the model that has one of the files."""
    if given:
        return locate(given)
    candidates: list[str] = []
    for subfolder in subfolders:
        candidates += [f"{subfolder}/{file}" for file in files]
    sidecar = find_sidecar(model_path, *candidates)
    return sidecar.parent if sidecar else None


def _load_tokenizer(tokenizer_class: Any, folder: Path, files: tuple[str, ...]) -> Any:
    # Given a folder with no vocabulary, transformers returns a tokenizer that knows no words.
    if not any((folder / file).is_file() for file in files):
        raise WeightloomError(f"{folder.name} holds no {' or '.join(files)}. Give the tokenizer's own folder.")
    return tokenizer_class.from_pretrained(folder, local_files_only=True)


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
    checkpoint = open_model(FromFile(path, take=(QWEN3.name,)), Report())
    qwen_folder = _tokenizer_folder(tokenizer, path, (".", "tokenizer"), _QWEN3_FILES)
    if qwen_folder is None:
        raise WeightloomError(
            f"{checkpoint.name} has no tokenizer beside it. Pass Qwen3's tokenizer folder as tokenizer=."
        )
    t5_folder = _tokenizer_folder(t5_tokenizer, path, ("t5_tokenizer",), _T5_FILES)
    loaded_tokenizer = _load_tokenizer(Qwen2TokenizerFast, qwen_folder, _QWEN3_FILES)
    loaded_t5_tokenizer = None
    if t5_folder:
        loaded_t5_tokenizer = _load_tokenizer(T5TokenizerFast, t5_folder, _T5_FILES)

    config = Qwen3Config.from_dict(transformers_config(checkpoint.sizes) | own_settings(checkpoint))
    with torch.device("meta"):
        model = Qwen3Model(config)
    model.rotary_emb = type(model.rotary_emb)(config=config)  # its frequencies are in no file, so they must be real
    report = load_into(model, path, loras=loras, precision=precision, device=device)
    return TextEncoder(model, loaded_tokenizer, loaded_t5_tokenizer, report)
