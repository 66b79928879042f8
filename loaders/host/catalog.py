"""The names in the drop-downs, and the files that they stand for."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..core.errors import WeightloomError
from ..families.anima import ADAPTER_FOLDERS
from ..families.survey import survey
from ..families.t5 import TOKENIZER_FILES
from ..files import hub
from ..files.container import GGUF_SUFFIX, SUFFIXES
from ..files.shards import ShardSet, find_set, indexed_sets
from ..files.sources import beside, files_behind
from ..files.stored import SourceFile
from ..lora.peft import CONFIG_FILE
from .api import host


@dataclass(frozen=True)
class Shelf:
    """What one kind of drop-down offers."""

    home: str | None
    """The model folder whose files are listed by their own names, as the stock loaders list them."""
    others: tuple[str, ...] = ()
    """Folders listed whole, as folder/name."""
    components: tuple[str, ...] = ()
    """Subfolders of pipeline folders, wherever those were put."""
    kinds: tuple[str, ...] = ()
    """What to offer from the Hugging Face cache."""

    @property
    def folders(self) -> list[str]:
        pipelines = ("diffusers", "diffusion_models") if self.components else ()
        return list(dict.fromkeys([*filter(None, [self.home]), *self.others, *pipelines]))


_EVERY_FOLDER = ("diffusion_models", "checkpoints", "text_encoders", "vae", "model_patches", "controlnet", "diffusers")
_EVERY_KIND = ("model", "adapter", "control", "text_encoder", "vae")
SHELVES = {
    "model": Shelf("diffusion_models", ("checkpoints",), ("transformer",), ("model",)),
    "adapter": Shelf("diffusion_models", ("checkpoints", "text_encoders"), ADAPTER_FOLDERS, ("adapter",)),
    "control": Shelf("model_patches", ("controlnet", "diffusion_models"), ("controlnet",), ("control",)),
    "text_encoder": Shelf("text_encoders", ("checkpoints",), ("text_encoder", "text_encoder_2"), ("text_encoder",)),
    "vae": Shelf("vae", ("checkpoints",), ("vae",), ("vae",)),
    "lora": Shelf("loras", kinds=("lora",)),
    "any_model": Shelf(None, _EVERY_FOLDER, kinds=_EVERY_KIND),
    "anything": Shelf(None, (*_EVERY_FOLDER, "loras"), kinds=(*_EVERY_KIND, "lora")),
}
_UNLISTED_BY_HOST = ("diffusers", "model_patches")  # the first lists no files, the second not its output folder
_WITH_GGUF = ("diffusion_models", "text_encoders")


def _roots(folder: str) -> list[Path]:
    try:
        roots = [Path(root) for root in host("folder_paths:get_folder_paths")(folder)]
    except KeyError:
        return []
    return [*roots, Path(host("folder_paths:get_output_directory")(), folder)] if folder == "model_patches" else roots


def _files(folder: str) -> list[str]:
    """A folder's model files, with each set of shards once."""
    roots = _roots(folder)
    if folder in _UNLISTED_BY_HOST:
        names = sorted({name for root in roots for name in host("folder_paths:recursive_search")(str(root))[0]})
    else:
        names = host("folder_paths:get_filename_list")(folder) if roots else []
        if folder in _WITH_GGUF:  # which the host does not list
            found = (name for root in roots for name in host("folder_paths:recursive_search")(str(root))[0])
            names = sorted({*names, *(name for name in found if name.lower().endswith(GGUF_SUFFIX))})
    names = [name for name in names if name.lower().endswith(SUFFIXES) and not _is_hidden(name)]
    if folder == "loras":  # never sharded, and there may be thousands
        return names
    paths = {name: next((root / name for root in roots if (root / name).exists()), None) for name in names}
    return _once_per_set({name: path for name, path in paths.items() if path})


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in PureWindowsPath(name).parts)


def _once_per_set(paths: dict[str, Path]) -> list[str]:
    indexes: dict[Path, dict[Path, ShardSet]] = {}
    covered: set[Path] = set()
    names = []
    for name, path in sorted(paths.items()):
        if path not in covered:
            names.append(name)
            with suppress(WeightloomError):  # a broken set is listed, and explains itself when it is chosen
                if path.parent not in indexes:
                    indexes[path.parent] = indexed_sets(path.parent)
                covered.update(find_set(path, indexes[path.parent]).shards)
    return names


@lru_cache(maxsize=4096)
def _kinds_in(file: SourceFile) -> frozenset[str]:
    try:
        contents = survey(file.path)
    except WeightloomError:
        return frozenset()
    return frozenset(["lora"] if contents.is_lora else (found.component.family.kind for found in contents.found))


@lru_cache(maxsize=1)
def _cached_models(moment: int) -> dict[str, frozenset[str]]:
    """Every node asks at once when the page loads, so one scan serves them all."""
    files = hub.cached_files()
    kinds = {}
    for name in _once_per_set(files):
        with suppress(WeightloomError):
            kinds[name] = _kinds_in(SourceFile.at(files[name]))
    return kinds


def names_on(shelf_name: str) -> list[str]:
    shelf = SHELVES[shelf_name]
    names: list[str] = []
    try:
        for folder in shelf.folders:
            for name in _files(folder):
                if folder == shelf.home:
                    names.append(name)
                elif folder in shelf.others or PureWindowsPath(name).parent.name in shelf.components:
                    names.append(f"{folder}/{name}")
    except WeightloomError:  # the host lacks a function: register anyway, and say so when the node runs
        return []
    cached = _cached_models(int(time.monotonic() / 2))
    return names + [name for name, kinds in cached.items() if kinds & set(shelf.kinds)]


def resolve(shelf_name: str, name: str) -> Path:
    """The file or folder that a name means. No name leads out of the model folders or the cache."""
    shelf = SHELVES[shelf_name]
    relative = PurePosixPath(name.replace("\\", "/"))  # workflows travel between Windows and Linux
    if relative.parts and not (PureWindowsPath(name).anchor or ".." in relative.parts or ":" in name or "\0" in name):
        places = [(shelf.home, relative)] if shelf.home else []
        places += [(folder, relative.relative_to(folder)) for folder in shelf.folders if relative.parts[0] == folder]
        places += [(folder, relative) for folder in shelf.folders]
        for folder, inside in places:
            for root in _roots(folder):
                if inside.parts and os.path.exists(root / inside):
                    return root / inside
    if cached := hub.find(name):
        return cached
    where = f"models/{shelf.home}" if shelf.home else "one of ComfyUI's model folders"
    raise WeightloomError(f"{name[:200]} is not in {where}. Put it there and press R to refresh, or choose another.")


def fingerprint(shelf_name: str, name: str) -> str:
    """Changes when any file that this name loads does, so that the node runs again."""
    try:
        path = resolve(shelf_name, name)
        siblings = [beside(path, *ADAPTER_FOLDERS), beside(path, *TOKENIZER_FILES), beside(path, CONFIG_FILE)]
        files = files_behind(path)
        for sibling in filter(None, siblings):
            with suppress(WeightloomError):
                files += files_behind(sibling)
    except WeightloomError as error:
        return str(error)
    return hashlib.sha256(ascii(files).encode()).hexdigest()
