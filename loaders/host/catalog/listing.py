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

_HUB_WAS_LISTED = "weightloom hub"
"""Our key in the cache that the host keeps for the length of one request."""


@dataclass(frozen=True, eq=False)
class Listing:
    """The names in one place. The same object stands for that place for as long as nothing changes there."""

    names: list[str]
    modified: Mapping[str, float | None]
    """The modification time of each path that changes when the names do."""
    kinds: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """What each name holds, where its folder does not say."""

    def is_current(self) -> bool:
        return _modification_times(self.modified) == self.modified


_folders: dict[tuple[str, ...], Listing] = {}
_repositories: dict[str, Listing] = {}
_whole_hub: list[Listing] = []
"""Empty until the Hugging Face cache is first listed, and then its one listing."""


def _modification_times(paths: Iterable[str]) -> dict[str, float | None]:
    times: dict[str, float | None] = {}
    for path in paths:
        try:
            times[path] = os.stat(path).st_mtime
        except OSError:
            times[path] = None
    return times


def roots_of(folder: str) -> list[str]:
    """The directories that one of ComfyUI's model folders, such as "loras", stands for."""
    try:
        roots = list(host("folder_paths:get_folder_paths")(folder))
    except KeyError:
        return []
    if folder == "model_patches":  # the one kind whose output folder the host does not search
        roots.append(os.path.join(host("folder_paths:get_output_directory")(), folder))
    return roots


def in_folder(folder: str, *, may_be_old: bool = False) -> Listing:
    """A model folder's files, with each set of shards once.

    The host's own list has no GGUF files and no diffusers folders.
    """
    roots = roots_of(folder)
    key = (folder, *roots)
    if key not in _folders or not (may_be_old or _folders[key].is_current()):
        _folders[key] = _list_folder(folder, roots)
    return _folders[key]


def _list_folder(folder: str, roots: list[str]) -> Listing:
    modified = _modification_times(roots)
    root_by_name: dict[str, str] = {}
    for root in reversed(roots):  # so that the first one wins
        names, subfolder_times = host("folder_paths:recursive_search")(root, [".git"])
        for name in names:
            if _is_model(name):
                root_by_name[name] = root
        modified |= subfolder_times
    if folder == "loras":  # never sharded, and there may be thousands
        return Listing(sorted(root_by_name), modified)
    paths = {name: Path(root, name) for name, root in root_by_name.items()}
    return Listing(_once_per_set(paths), modified)


def _is_model(name: str) -> bool:
    """True if it has a model's suffix, and neither it nor a folder that it is in is hidden."""
    return name.lower().endswith(SUFFIXES) and f"{os.sep}." not in os.sep + name


def _once_per_set(paths: dict[str, Path]) -> list[str]:
    """The names in order, with only the first of each set of shards."""
    indexes: dict[Path, dict[Path, ShardSet]] = {}
    covered: set[Path] = set()
    names = []
    for name, path in sorted(paths.items()):
        if path in covered or not os.path.exists(path):  # a link may lead nowhere
            continue
        names.append(name)
        with suppress(WeightloomError):  # a broken set is listed, and explains itself when it is chosen
            if path.parent not in indexes:
                indexes[path.parent] = indexed_sets(path.parent)
            covered.update(find_set(path, indexes[path.parent]).shards)
    return names


def in_hub() -> Listing:
    """The models in the Hugging Face cache.

    It is looked at again only when the page asks for every node, as it does when it loads and on R.
    """
    request_cache = host("folder_paths:cache_helper")
    if not _whole_hub or (request_cache.active and request_cache.get(_HUB_WAS_LISTED) is None):
        request_cache.set(_HUB_WAS_LISTED, True)
        kinds: dict[str, frozenset[str]] = {}
        for repository in hub.repositories():
            kinds.update(_in_repository(repository).kinds)
        if not _whole_hub or kinds != _whole_hub[0].kinds:
            _whole_hub[:] = [Listing(list(kinds), modified={}, kinds=kinds)]
    return _whole_hub[0]


def _in_repository(folder: str) -> Listing:
    if folder not in _repositories or not _repositories[folder].is_current():
        files, watched = hub.files_of(Path(folder))
        modified = _modification_times(watched)
        kinds = {}
        for name in _once_per_set(files):
            with suppress(WeightloomError):
                kinds[name] = _kinds_in(SourceFile.at(files[name]), len(files))
        _repositories[folder] = Listing(list(kinds), modified, kinds)
    return _repositories[folder]


@lru_cache(maxsize=4096)
def _kinds_in(file: SourceFile, neighbours: int) -> frozenset[str]:
    """The kinds of model that a file holds.

    `neighbours` is only part of the cache's key: it changes when the rest of the file's shards arrive.
    """
    try:
        contents = survey(file.path)
    except WeightloomError:
        return frozenset()
    if contents.is_lora:
        return frozenset(["lora"])
    return frozenset(model.component.family.kind for model in contents.found)
