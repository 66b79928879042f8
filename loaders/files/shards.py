"""Sets of shards: any one shard, or the index, stands for the whole set."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..core.errors import WeightloomError
from ..core.weights import Plain
from ..core.wording import counted, first_few
from .container import Container, open_container, read_json
from .limits import MAX_TENSORS, check_names
from .stored import SourceFile, display_name, unreadable

MAX_SHARDS = 1000
UNFINISHED = "weightloom-unfinished.txt"
"""The name of a marker file that is in a component's folder while a save replaces its files."""
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,9})-of-(?P<total>[0-9]{1,9})(?P<suffix>\..+)")
_INDEX = re.compile(r".+\.index(\.\w+)?\.json")


@dataclass(frozen=True)
class ShardSet:
    """The files of one model. A single file is a set of one."""

    shards: tuple[Path, ...]
    index: Path | None = None
    listed: frozenset[str] = frozenset()
    """The tensors that the index names."""

    @property
    def name(self) -> str:
        return display_name(self.index or self.shards[0])


@dataclass(frozen=True)
class Tensors:
    """An opened `ShardSet`: the tensors and metadata of all its shards together."""

    name: str
    weights: dict[str, Plain]
    metadata: dict[str, str]
    containers: tuple[Container, ...]
    index: SourceFile | None = None

    @property
    def shards(self) -> list[SourceFile]:
        return [container.file for container in self.containers]

    @property
    def files(self) -> list[SourceFile]:
        """The shards, and then the index if there is one."""
        if self.index:
            return [*self.shards, self.index]
        return self.shards


def is_index(path: Path) -> bool:
    """True if the file is named like a shard index, such as model.safetensors.index.json."""
    return bool(_INDEX.fullmatch(path.name))


def entries(folder: Path, having: str = "") -> list[Path]:
    """Return what a folder holds, sorted, or only the entries that have `having` in their names.

    Hidden files are left out, such as macOS's ._ companions and our own temporaries.
    """
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise unreadable(folder, error) from error
    return sorted(folder / name for name in names if having in name and not name.startswith("."))


def indexed_sets(folder: Path) -> dict[Path, ShardSet]:
    """Return the set that each shard belongs to, for the shards that a sound index in this folder lists."""
    sets: dict[Path, ShardSet] = {}
    for index in entries(folder, having=".index"):
        if not is_index(index):
            continue
        try:
            shard_set = _from_index(index)
        except WeightloomError:
            continue  # another model's broken index must not stop this one from opening
        sets.update(dict.fromkeys(shard_set.shards, shard_set))
    return sets


def refuse_unfinished(folder: Path) -> None:
    """Refuse a folder that a stopped save has left its marker in, since it may mix two models."""
    if (folder / UNFINISHED).exists():
        raise WeightloomError(
            f"{folder.parent.name}/{folder.name} is unfinished: a save was stopped while it replaced the model there. "
            "Run the same save again."
        )


def find_set(path: Path, indexed: dict[Path, ShardSet] | None = None) -> ShardSet:
    """Return the set that a shard, an index or a single file stands for.

    An index is trusted before the numbers in a name. `indexed` is the folder's `indexed_sets`, if the caller has them.
    """
    refuse_unfinished(path.parent)
    if is_index(path):
        return _from_index(path)
    numbered = _NUMBERED.fullmatch(path.name)
    if numbered:
        # Unlike any other index in the folder, the shard's own is an error if it is broken.
        own_index = path.with_name(f"{numbered['stem']}{numbered['suffix']}.index.json")
        if own_index.is_file():
            own_set = _from_index(own_index)
            if path in own_set.shards:
                return own_set
    if indexed is None:
        indexed = indexed_sets(path.parent)
    if path in indexed:
        return indexed[path]
    if numbered:
        return _from_numbers(path, numbered)
    return ShardSet((path,))


def _from_numbers(path: Path, numbered: re.Match[str]) -> ShardSet:
    """Return the set that a name such as model-00002-of-00005.safetensors implies."""
    total = int(numbered["total"])
    width = len(numbered["number"])
    _check_shard_count(path, total)

    def shard(number: int) -> Path:
        return path.with_name(f"{numbered['stem']}-{number:0{width}}-of-{numbered['total']}{numbered['suffix']}")

    # Some tools count from 0, up to the total or one short of it.
    if not shard(0).exists():
        numbers = range(1, total + 1)
    elif shard(total).exists():
        numbers = range(total + 1)
    else:
        numbers = range(total)
    if not numbers:
        return ShardSet((path,))
    return ShardSet(tuple(shard(number) for number in numbers))


def _check_shard_count(path: Path, count: int) -> None:
    if count > MAX_SHARDS:
        raise WeightloomError(
            f"{display_name(path)} names {count:,} shards, over the limit of {MAX_SHARDS:,}. "
            "Save the model in larger shards."
        )


def _from_index(path: Path) -> ShardSet:
    file = SourceFile.at(path)
    weight_map = read_json(file).get("weight_map")
    if not isinstance(weight_map, dict) or not _names_shards(weight_map):
        raise WeightloomError(f"{file.name} has no valid weight_map, so it is no shard index. Choose a shard.")
    check_names(file.name, weight_map)
    names = sorted(set(weight_map.values()))
    _check_shard_count(path, len(names))
    shards = []
    for name in names:
        if not _stays_in_folder(name):
            raise WeightloomError(
                f"{file.name} points outside its folder, at {first_few([ascii(name)])}. "
                "Put the shards beside it, and correct it."
            )
        shards.append(path.parent.joinpath(*PureWindowsPath(name).parts))  # which splits at both kinds of slash
    unique_shards = tuple(dict.fromkeys(shards))
    return ShardSet(unique_shards, index=path, listed=frozenset(weight_map))


def _names_shards(weight_map: dict[str, object]) -> bool:
    return bool(weight_map) and all(isinstance(shard, str) for shard in weight_map.values())


def _stays_in_folder(name: str) -> bool:
    """True if a name from an index is a plain relative path, on any system.

    It is judged by the text alone: in the Hugging Face cache every shard is a link to another folder.
    """
    relative = PureWindowsPath(name)
    if relative.anchor or not relative.parts or ".." in relative.parts:
        return False
    return ":" not in name and name.isprintable()


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name too long for the file system
        return False


def _refuse_missing_shards(shard_set: ShardSet) -> None:
    missing = [shard.name for shard in shard_set.shards if not _is_file(shard)]
    is_single_file = shard_set.index is None and len(shard_set.shards) <= 1  # which gets its own error when opened
    if missing and not is_single_file:
        raise WeightloomError(
            f"{shard_set.name} is missing {counted(len(missing), 'shard')}: {first_few(missing)}. "
            "Download the rest into its folder."
        )


def open_set(shard_set: ShardSet, *, any_type: bool = False) -> Tensors:
    """Open every shard, and check that together they are one whole model. `any_type` is as for `open_container`."""
    name = shard_set.name
    _refuse_missing_shards(shard_set)
    weights: dict[str, Plain] = {}
    shard_of_tensor: dict[str, str] = {}
    metadata: dict[str, str] = {}
    containers = []
    for shard in shard_set.shards:
        container = open_container(shard, any_type=any_type)
        for key in container.weights:
            if key in shard_of_tensor:
                raise WeightloomError(
                    f"{name} has {first_few([key])} in two shards, {shard_of_tensor[key]} and {shard.name}. "
                    "They come from different saves; download the set again."
                )
            shard_of_tensor[key] = shard.name
        weights.update(container.weights)
        if len(weights) > MAX_TENSORS:
            check_names(name, weights)  # which refuses so many
        metadata = {**container.metadata, **metadata}  # an earlier shard's value wins
        containers.append(container)
    absent = sorted(shard_set.listed - weights.keys())
    if absent:
        raise WeightloomError(f"{name} lists {first_few(absent)}, which no shard holds. Download the set again.")
    if not weights:
        raise WeightloomError(f"{name} holds no tensors. Check that it is the model file.")
    index = SourceFile.at(shard_set.index) if shard_set.index else None
    return Tensors(name, weights, metadata, tuple(containers), index)
