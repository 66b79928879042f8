"""What the model folders and the Hugging Face cache hold.

ComfyUI asks each node for its drop-downs several times in every run, so nothing is listed again until a folder changes.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ...core.errors import WeightloomError
from ...families.survey import survey
from ...files import hub
from ...files.container import SUFFIXES
from ...files.shards import ShardSet, find_set, indexed_sets
from ...files.stored import SourceFile
from ..api import host

_HUB = "weightloom hub"


@dataclass(frozen=True, eq=False)
class Listing:
    """The same object stands for a place for as long as nothing changes there."""

    names: list[str]
    modified: Mapping[str, float | None]
    """Of each path that changes when the names do."""
    kinds: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """What each name holds, where its folder does not say."""

    def is_current(self) -> bool:
        return _modified(self.modified) == self.modified


_folders: dict[tuple[str, ...], Listing] = {}
_repositories: dict[str, Listing] = {}
_whole_hub: list[Listing] = []


def _modified(paths: Iterable[str]) -> dict[str, float | None]:
    times: dict[str, float | None] = {}
    for path in paths:
        try:
            times[path] = os.stat(path).st_mtime
        except OSError:
            times[path] = None
    return times


def roots_of(folder: str) -> list[str]:
    try:
        roots = list(host("folder_paths:get_folder_paths")(folder))
    except KeyError:
        return []
    if folder == "model_patches":  # the one kind whose output folder the host does not search
        roots.append(os.path.join(host("folder_paths:get_output_directory")(), folder))
    return roots


def in_folder(folder: str) -> Listing:
    """Its model files, with each set of shards once. The host's own list has no GGUF files and no diffusers folders."""
    roots = roots_of(folder)
    key = (folder, *roots)
    if key not in _folders or not _folders[key].is_current():
        modified = _modified(roots)
        homes: dict[str, str] = {}
        for root in reversed(roots):  # so that the first one wins
            names, folders = host("folder_paths:recursive_search")(root, [".git"])
            homes |= dict.fromkeys(filter(_is_model, names), root)
            modified |= folders
        if folder == "loras":  # never sharded, and there may be thousands
            _folders[key] = Listing(sorted(homes), modified)
        else:
            _folders[key] = Listing(_once_per_set({name: Path(homes[name], name) for name in homes}), modified)
    return _folders[key]


def _is_model(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and f"{os.sep}." not in os.sep + name


def _once_per_set(paths: dict[str, Path]) -> list[str]:
    indexes: dict[Path, dict[Path, ShardSet]] = {}
    covered: set[Path] = set()
    names = []
    for name, path in sorted(paths.items()):
        if path not in covered and os.path.exists(path):  # a link may lead nowhere
            names.append(name)
            with suppress(WeightloomError):  # a broken set is listed, and explains itself when it is chosen
                if path.parent not in indexes:
                    indexes[path.parent] = indexed_sets(path.parent)
                covered.update(find_set(path, indexes[path.parent]).shards)
    return names


def in_hub() -> Listing:
    """It is looked at again only when the page asks for every node, as it does when it loads and on R."""
    request = host("folder_paths:cache_helper")
    if not _whole_hub or (request.active and request.get(_HUB) is None):
        request.set(_HUB, True)
        parts = map(_in_repository, hub.repositories())
        kinds = {name: kinds for part in parts for name, kinds in part.kinds.items()}
        if not _whole_hub or kinds != _whole_hub[0].kinds:
            _whole_hub[:] = [Listing(list(kinds), {}, kinds)]
    return _whole_hub[0]


def _in_repository(folder: str) -> Listing:
    if folder not in _repositories or not _repositories[folder].is_current():
        files, watched = hub.files_of(Path(folder))
        modified, kinds = _modified(watched), {}
        for name in _once_per_set(files):
            with suppress(WeightloomError):
                kinds[name] = _kinds_in(SourceFile.at(files[name]), len(files))
        _repositories[folder] = Listing(list(kinds), modified, kinds)
    return _repositories[folder]


@lru_cache(maxsize=4096)
def _kinds_in(file: SourceFile, neighbours: int) -> frozenset[str]:
    """`neighbours` changes when the rest of its shards arrive."""
    try:
        contents = survey(file.path)
    except WeightloomError:
        return frozenset()
    return frozenset(["lora"] if contents.is_lora else (found.component.family.kind for found in contents.found))
