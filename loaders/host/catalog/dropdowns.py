"""The names in the drop-downs, and the files that they stand for."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from ...core.errors import WeightloomError
from ...core.wording import first_few
from ...families.anima import ADAPTER_FOLDERS
from ...families.t5 import TOKENIZER_FILES
from ...files import hub
from ...files.sources import files_behind, find_sidecar
from ...files.stored import SourceFile
from ...lora.peft import CONFIG_FILE
from ...lora.sidecars import sidecar_notes
from .listing import Listing, in_folder, in_hub, roots_of

_PIPELINE_FOLDERS = ("diffusers", "diffusion_models")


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
        """Every model folder that it offers something from, each once."""
        folders = []
        if self.home:
            folders.append(self.home)
        folders += self.others
        if self.components:
            folders += _PIPELINE_FOLDERS
        return list(dict.fromkeys(folders))


_EVERY_FOLDER = ("diffusion_models", "checkpoints", "text_encoders", "vae", "model_patches", "controlnet", "diffusers")
_EVERY_KIND = ("model", "adapter", "control", "text_encoder", "vae")
SHELVES = {
    "model": Shelf("diffusion_models", others=("checkpoints",), components=("transformer",), kinds=("model",)),
    "adapter": Shelf(
        "diffusion_models", others=("checkpoints", "text_encoders"), components=ADAPTER_FOLDERS, kinds=("adapter",)
    ),
    "control": Shelf(
        "model_patches", others=("controlnet", "diffusion_models"), components=("controlnet",), kinds=("control",)
    ),
    "text_encoder": Shelf(
        "text_encoders", others=("checkpoints",), components=("text_encoder", "text_encoder_2"), kinds=("text_encoder",)
    ),
    "vae": Shelf("vae", others=("checkpoints",), components=("vae",), kinds=("vae",)),
    "lora": Shelf("loras", kinds=("lora",)),
    "any_model": Shelf(None, others=_EVERY_FOLDER, kinds=_EVERY_KIND),
    "anything": Shelf(None, others=(*_EVERY_FOLDER, "loras"), kinds=(*_EVERY_KIND, "lora")),
}


def names_on(shelf_name: str, first: str | None = None, *, may_be_old: bool = False) -> list[str]:
    """The choices of a drop-down, which the caller must not change. `first` is an entry to put above the files.

    With `may_be_old`, folders that have been listed are not looked at again.
    """
    try:
        listings = tuple(in_folder(folder, may_be_old=may_be_old) for folder in SHELVES[shelf_name].folders)
        return _names_on(shelf_name, first, listings, in_hub())
    except WeightloomError:  # the host lacks a function: register anyway, and say so when the node runs
        return [first] if first else []


@lru_cache(maxsize=2 * len(SHELVES))
def _names_on(shelf_name: str, first: str | None, listings: tuple[Listing, ...], hub_listing: Listing) -> list[str]:
    shelf = SHELVES[shelf_name]
    names = [first] if first else []
    for folder, listing in zip(shelf.folders, listings, strict=True):
        for name in listing.names:
            if folder == shelf.home:
                names.append(name)
            elif folder in shelf.others or PureWindowsPath(name).parent.name in shelf.components:
                names.append(f"{folder}/{name}")
    for name in hub_listing.names:
        if hub_listing.kinds[name].intersection(shelf.kinds):
            names.append(name)
    return names


def in_model_folders(shelf_name: str, name: str) -> Path | None:
    """The file or folder that a name means in ComfyUI's model folders, or None. No name leads out of them."""
    shelf = SHELVES[shelf_name]
    for relative in _readings_of(name):
        for folder, inside in _places_to_look(shelf, relative):
            for root in roots_of(folder):
                path = os.path.join(root, *inside.parts)
                if os.path.exists(path):
                    return Path(path)
    return None


def _readings_of(name: str) -> Iterator[PurePosixPath]:
    """Each path that a name could mean and that stays inside a folder."""
    is_windows = os.name == "nt"
    if "\0" in name or (is_windows and ":" in name):  # there, a colon names a drive or a stream
        return
    spellings = [name.replace("\\", "/")]  # workflows travel between Windows and Linux
    if not is_windows:  # where a file's own name may have a backslash
        spellings.append(name)
    for spelling in dict.fromkeys(spellings):
        relative = PurePosixPath(spelling)
        if relative.parts and not relative.anchor and ".." not in relative.parts:
            yield relative


def _places_to_look(shelf: Shelf, relative: PurePosixPath) -> Iterator[tuple[str, PurePosixPath]]:
    """Each model folder and path inside it that a name could mean, the likeliest first."""
    if shelf.home:
        yield shelf.home, relative
    first, *rest = relative.parts
    if rest and first in shelf.folders:  # listed as folder/name
        yield first, relative.relative_to(first)
    for folder in shelf.folders:
        yield folder, relative


def resolve(shelf_name: str, name: str) -> Path:
    """The file or folder that a name means, in the model folders or the Hugging Face cache."""
    path = in_model_folders(shelf_name, name) or hub.find(name)
    if path:
        return path
    home = SHELVES[shelf_name].home
    where = f"models/{home}" if home else "one of ComfyUI's model folders"
    file_name = PureWindowsPath(name).name.casefold()
    alike = (one for one in names_on(shelf_name) if one.casefold().endswith(file_name))  # quick, among thousands
    namesakes = [one for one in alike if PureWindowsPath(one).name.casefold() == file_name]
    if namesakes:
        raise WeightloomError(f"{name[:200]} is not in {where}, but you have {first_few(namesakes)}. Choose that.")
    raise WeightloomError(f"{name[:200]} is not in {where}. Put it there and press R to refresh, or choose another.")


def fingerprint(shelf_name: str, name: str) -> str:
    """A text that changes when any file that this name loads does, so that the node runs again."""
    try:
        path = resolve(shelf_name, name)
        files = files_of_lora(path) if shelf_name == "lora" else _files_of_model(path)
    except WeightloomError as error:
        return str(error)
    return hashlib.sha256(ascii(files).encode()).hexdigest()


class ListedFile(NamedTuple):
    """A file, by its drop-down and its name there."""

    shelf: str
    name: str


def files_of_lora(path: Path) -> list[SourceFile]:
    """A LoRA's weights and sidecars. It does not look for shards, which would list thousands of files every run."""
    files = files_behind(path) if path.is_dir() else [SourceFile.at(path)]
    files += sidecar_notes(files[0].path).values()
    config = find_sidecar(path, CONFIG_FILE)
    if config:
        files.append(SourceFile.at(config))
    return files


def _files_of_model(path: Path) -> list[SourceFile]:
    """A model's weights, and every sidecar that loading it may read."""
    files = files_behind(path)
    for names in (ADAPTER_FOLDERS, TOKENIZER_FILES, (CONFIG_FILE,), ("config.json",)):
        sidecar = find_sidecar(path, *names)
        if sidecar:
            with suppress(WeightloomError):
                files += files_behind(sidecar)
    return files
