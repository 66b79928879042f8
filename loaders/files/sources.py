"""Turn what a user points at (a file, a shard, an index, a folder, a repository id) into files."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.wording import first_few
from . import hub
from .container import SUFFIXES
from .shards import UNFINISHED, ShardSet, entries, find_set, indexed_sets, is_index, refuse_unfinished
from .stored import SourceFile

Source = str | os.PathLike[str]
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8\w*|ema|non_ema)[.-]")
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state\w*|random_states\w*)\.")
_LIBRARY_STEMS = ("diffusion_pytorch_model", "pytorch_model", "adapter_model", "model")


def locate(source: Source) -> Path:
    """An absolute path. Links are not followed, because a cached file's siblings are beside its link."""
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and not os.path.exists(path) and (cached := hub.find(text)):
        return cached
    if not text or not os.path.exists(path):
        also = " here or in the Hugging Face cache" if hub.looks_like_id(text) else ""
        raise WeightloomError(f"{text or 'An empty path'} does not exist{also}. Check the name, or download it first.")
    return path


def has_library_name(path: Path) -> bool:
    """Whether it is named as transformers and diffusers name the one model in a folder."""
    return path.name.startswith(_LIBRARY_STEMS)


def sets_in(folder: Path) -> list[ShardSet]:
    """The models directly in a folder, without second copies in other formats or precisions."""
    indexed = indexed_sets(folder)
    files = [
        path
        for path in entries(folder)
        if path.suffix.lower() in SUFFIXES and not path.is_dir() and not _TRAINER_STATE.match(path.name)
    ] or list(filter(is_index, entries(folder)))
    safe = [path for path in files if path.suffix.lower() in (".safetensors", ".sft")]
    files = [path for path in files if path in safe or not (safe and has_library_name(path))]
    files = [path for path in files if not _VARIANT.search(path.name)] or files
    sets: list[ShardSet] = []
    for path in files:
        if not any(path in known.shards for known in sets):
            sets.append(find_set(path, indexed))
    return sets


def components_of(path: Path) -> dict[str, Path]:
    """What to open for a source: itself, or for a pipeline folder each subfolder that holds weights."""
    if not path.is_dir() or (sets_in(path) and not (path / "model_index.json").exists()):
        return {"": path}
    subfolders = {folder.name: folder for folder in entries(path) if _holds_weights(folder)}
    return subfolders or {"": path}


def _holds_weights(path: Path) -> bool:
    return path.is_dir() and any(
        file.suffix.lower() in SUFFIXES or is_index(file) or file.name == UNFINISHED for file in entries(path)
    )


def models_in(source: Source) -> list[Path]:
    """A source as it is, or each model in it if it is a folder of unrelated ones."""
    path = locate(source)
    return _models_under(path, set()) or [path]


def _models_under(path: Path, seen: set[Path]) -> list[Path]:
    if not path.is_dir() or (path / UNFINISHED).exists() or (path / "model_index.json").exists():
        return [path]
    if path.resolve() in seen:  # a link that leads back up
        return []
    seen.add(path.resolve())
    files = [file for file in entries(path) if file.suffix.lower() in SUFFIXES and not file.is_dir()]
    folders = [folder for folder in entries(path) if folder.is_dir()]
    parts = [path] if files else list(filter(_holds_weights, folders))
    if parts and all(map(_is_component, parts)):
        return [path]
    models: list[Path] = []
    covered: set[Path] = set()
    indexed = indexed_sets(path)
    for file in files:
        if file not in covered:
            models.append(file)
            with suppress(WeightloomError):  # it says what is wrong when it is opened
                covered.update(find_set(file, indexed).shards)
    return models + [model for folder in folders for model in _models_under(folder, seen)]


def _is_component(folder: Path) -> bool:
    """Whether it holds one model under a library's name for it."""
    try:
        sets = sets_in(folder)
    except WeightloomError:
        return True
    return len(sets) <= 1 and all(has_library_name(found.shards[0]) for found in sets)


def one_set(path: Path) -> ShardSet:
    if not path.is_dir():
        return find_set(path)
    refuse_unfinished(path)
    sets = sets_in(path)
    if not sets:
        raise WeightloomError(f"The folder {path.name} holds no model files. Choose the folder or file that does.")
    if len(sets) > 1:
        names = first_few(shard_set.shards[0].name for shard_set in sets)
        raise WeightloomError(f"The folder {path.name} holds several models ({names}). Choose one of its files.")
    return sets[0]


def find_sidecar(path: Path, *names: str) -> Path | None:
    """The first of these that exists in a source's folder or in the pipeline folder above it."""
    folder = path if path.is_dir() else path.parent
    candidates = (base / name for base in (folder, folder.parent) for name in names)
    return next((candidate for candidate in candidates if candidate.exists()), None)


def files_behind(path: Path) -> list[SourceFile]:
    """Every weights file that opening this source reads, without opening any."""
    sets = [one_set(component) for component in components_of(path).values()]
    return [SourceFile.at(file) for found in sets for file in (*found.shards, *filter(None, [found.index]))]
