"""Turn what a user points at (a file, a shard, an index, a folder, a repository id) into files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.wording import first_few
from . import hub
from .container import SAFETENSORS_SUFFIXES, SUFFIXES
from .shards import UNFINISHED, ShardSet, entries, find_set, indexed_sets, is_index, refuse_unfinished
from .stored import SourceFile

Source = str | os.PathLike[str]
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8\w*|ema|non_ema)[.-]")
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state\w*|random_states\w*)\.")
_LIBRARY_NAME = re.compile(r"(diffusion_pytorch_|pytorch_|adapter_)?model(\.|-[0-9]+-of-[0-9]+\.)")
_CONFIGS = ("config.json", "adapter_config.json")
_PIPELINE_INDEX = "model_index.json"


def locate(source: Source) -> Path:
    """Return the absolute path of a file, a folder or a cached repository id. It must exist.

    Links are not followed, because a cached file's siblings are next to its link.
    """
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if not text:
        raise WeightloomError("An empty path does not exist. Check the name, or download it first.")
    if os.path.exists(path):
        return path
    cached = hub.find(text)
    if cached is not None:
        return cached
    where = " here or in the Hugging Face cache" if hub.looks_like_id(text) else ""
    raise WeightloomError(f"{text} does not exist{where}. Check the name, or download it first.")


def has_library_name(path: Path) -> bool:
    """True if the file is named as transformers and diffusers name the one model in a folder."""
    return bool(_LIBRARY_NAME.match(path.name))


def _is_weights_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def weights_files_under(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield each file of weights in these folders and below. Links are followed, as ComfyUI's lists follow them."""
    visited = set()
    for folder in folders:
        for root, subfolders, names in os.walk(folder, followlinks=True):
            if os.path.realpath(root) in visited:  # a link that leads back up, or to a folder that is listed twice
                subfolders.clear()
                continue
            visited.add(os.path.realpath(root))
            subfolders.sort()
            paths = (Path(root, name) for name in sorted(names) if name.lower().endswith(SUFFIXES))
            yield from filter(Path.is_file, paths)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in SAFETENSORS_SUFFIXES


def _is_pipeline(folder: Path) -> bool:
    return (folder / _PIPELINE_INDEX).exists()


def sets_in(folder: Path) -> list[ShardSet]:
    """Return the models directly in a folder, without second copies in other formats or precisions."""
    indexed = indexed_sets(folder)
    sets: list[ShardSet] = []
    for path in _without_second_copies(_model_files(folder)):
        if not any(path in shard_set.shards for shard_set in sets):
            sets.append(find_set(path, indexed))
    return sets


def _model_files(folder: Path) -> list[Path]:
    """Return the files of weights in a folder, less a trainer's state. If there are none, return its indexes."""
    files = [path for path in entries(folder) if _is_weights_file(path) and not _TRAINER_STATE.match(path.name)]
    if files:
        return files
    return [path for path in entries(folder) if is_index(path)]


def _without_second_copies(files: list[Path]) -> list[Path]:
    """Drop a library's other formats if there is a safetensors file, and variants such as .fp16 unless that is all."""
    if any(_is_safetensors(path) for path in files):
        files = [path for path in files if _is_safetensors(path) or not has_library_name(path)]
    main_files = [path for path in files if not _VARIANT.search(path.name)]
    return main_files or files


def components_of(path: Path) -> dict[str, Path]:
    """Return what to open for a source: a pipeline's subfolders with weights, by name, or else itself under ""."""
    if not path.is_dir():
        return {"": path}
    if sets_in(path) and not _is_pipeline(path):
        return {"": path}
    subfolders = {folder.name: folder for folder in entries(path) if _holds_weights(folder)}
    return subfolders or {"": path}


def _holds_weights(path: Path) -> bool:
    """True if this is a folder with weights, an index, or the marker of a stopped save directly in it."""
    if not path.is_dir():
        return False
    return any(file.suffix.lower() in SUFFIXES or is_index(file) or file.name == UNFINISHED for file in entries(path))


def models_in(source: Source) -> list[Path]:
    """Return the source alone, or each model under it if it is a folder of unrelated ones."""
    path = locate(source)
    return _models_under(path, visited=set()) or [path]


def _models_under(path: Path, visited: set[Path]) -> list[Path]:
    if not path.is_dir() or (path / UNFINISHED).exists() or _is_pipeline(path):
        return [path]
    real_path = path.resolve()
    if real_path in visited:  # a link that leads back up
        return []
    visited.add(real_path)
    files = [entry for entry in entries(path) if _is_weights_file(entry)]
    subfolders = [entry for entry in entries(path) if entry.is_dir()]
    if not files and _has_only_components(subfolders):
        return [path]
    below = [model for subfolder in subfolders for model in _models_under(subfolder, visited)]
    if files and _is_component(path) and _are_its_own(path, below):
        return [path]
    return _first_file_of_each_set(path, files) + below


def _has_only_components(subfolders: list[Path]) -> bool:
    """True if the subfolders that have weights are the components of one model."""
    with_weights = [subfolder for subfolder in subfolders if _holds_weights(subfolder)]
    if any(_is_peft_lora(subfolder) for subfolder in with_weights):  # a library of them
        return False
    return bool(with_weights) and all(_is_component(subfolder) for subfolder in with_weights)


def _are_its_own(component: Path, below: list[Path]) -> bool:
    """True if the models in a component's subfolders belong to it, as a trainer's checkpoints do."""
    has_config = any((component / name).is_file() for name in _CONFIGS)
    return all(has_config and model.is_dir() for model in below)


def _is_peft_lora(folder: Path) -> bool:
    return any(file.name.startswith("adapter_model.") for file in entries(folder))


def _first_file_of_each_set(folder: Path, files: list[Path]) -> list[Path]:
    first_files = []
    covered: set[Path] = set()
    indexed = indexed_sets(folder)
    for file in files:
        if file not in covered:
            first_files.append(file)
            with suppress(WeightloomError):  # it says what is wrong when it is opened
                covered.update(find_set(file, indexed).shards)
    return first_files


def _is_component(folder: Path) -> bool:
    """True if the folder holds at most one model, under a library's name for it. A broken folder counts too."""
    try:
        sets = sets_in(folder)
    except WeightloomError:
        return True
    return len(sets) <= 1 and all(has_library_name(shard_set.shards[0]) for shard_set in sets)


def one_set(path: Path) -> ShardSet:
    """Return the set that a file belongs to, or the only set in a folder. None, or several, is an error."""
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
    """Return the first of these names that exists in a source's folder, or else in the pipeline folder above it."""
    folder = path if path.is_dir() else path.parent
    for base in (folder, folder.parent):
        for name in names:
            if (base / name).exists():
                return base / name
    return None


def files_behind(path: Path) -> list[SourceFile]:
    """Return every shard and index that opening this source reads, without opening any shard."""
    sets = [one_set(component) for component in components_of(path).values()]
    paths: list[Path] = []
    for shard_set in sets:
        paths += shard_set.shards
        if shard_set.index:
            paths.append(shard_set.index)
    return [SourceFile.at(file) for file in paths]
