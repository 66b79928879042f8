"""The names in the drop-downs, and the files that they stand for."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from ...core.errors import WeightloomError
from ...families.anima import ADAPTER_FOLDERS
from ...families.t5 import TOKENIZER_FILES
from ...files import hub
from ...files.sources import files_behind, find_sidecar
from ...files.stored import SourceFile
from ...lora.peft import CONFIG_FILE
from .listing import Listing, in_folder, in_hub, roots_of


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


def names_on(shelf_name: str) -> list[str]:
    try:
        folders = tuple(map(in_folder, SHELVES[shelf_name].folders))
        return list(_names_on(shelf_name, folders, in_hub()))
    except WeightloomError:  # the host lacks a function: register anyway, and say so when the node runs
        return []


@lru_cache(maxsize=2 * len(SHELVES))
def _names_on(shelf_name: str, folders: tuple[Listing, ...], cached: Listing) -> list[str]:
    shelf = SHELVES[shelf_name]
    names: list[str] = []
    for folder, listing in zip(shelf.folders, folders, strict=True):
        for name in listing.names:
            if folder == shelf.home:
                names.append(name)
            elif folder in shelf.others or PureWindowsPath(name).parent.name in shelf.components:
                names.append(f"{folder}/{name}")
    return names + [name for name in cached.names if cached.kinds[name] & set(shelf.kinds)]


def in_model_folders(shelf_name: str, name: str) -> Path | None:
    """No name leads out of them."""
    shelf = SHELVES[shelf_name]
    relative = PurePosixPath(name.replace("\\", "/"))  # workflows travel between Windows and Linux
    if not relative.parts or relative.anchor or ".." in relative.parts or ":" in name or "\0" in name:
        return None
    places = [(shelf.home, relative)] if shelf.home else []
    places += [(folder, relative.relative_to(folder)) for folder in shelf.folders if relative.parts[0] == folder]
    places += [(folder, relative) for folder in shelf.folders]
    paths = (
        os.path.join(root, *inside.parts) for folder, inside in places if inside.parts for root in roots_of(folder)
    )
    return next(map(Path, filter(os.path.exists, paths)), None)


def resolve(shelf_name: str, name: str) -> Path:
    """The file or folder that a name means."""
    if path := in_model_folders(shelf_name, name) or hub.find(name):
        return path
    home = SHELVES[shelf_name].home
    where = f"models/{home}" if home else "one of ComfyUI's model folders"
    raise WeightloomError(f"{name[:200]} is not in {where}. Put it there and press R to refresh, or choose another.")


def fingerprint(shelf_name: str, name: str) -> str:
    """Changes when any file that this name loads does, so that the node runs again."""
    try:
        path = resolve(shelf_name, name)
        files = files_of_lora(path) if shelf_name == "lora" else _files_of_model(path)
    except WeightloomError as error:
        return str(error)
    return hashlib.sha256(ascii(files).encode()).hexdigest()


def files_of_lora(path: Path) -> list[SourceFile]:
    """Without a look for shards, which would list a folder of thousands on every run."""
    files = files_behind(path) if path.is_dir() else [SourceFile.at(path)]
    config = find_sidecar(path, CONFIG_FILE)
    return [*files, *([SourceFile.at(config)] if config else [])]


def _files_of_model(path: Path) -> list[SourceFile]:
    files = files_behind(path)
    siblings = [
        find_sidecar(path, *ADAPTER_FOLDERS),
        find_sidecar(path, *TOKENIZER_FILES),
        find_sidecar(path, CONFIG_FILE),
    ]
    for sibling in filter(None, [*siblings, find_sidecar(path, "config.json")]):
        with suppress(WeightloomError):
            files += files_behind(sibling)
    return files
