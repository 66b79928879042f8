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
"""Is in a component's folder while a save replaces its files."""
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,9})-of-(?P<total>[0-9]{1,9})(?P<suffix>\..+)")
_INDEX = re.compile(r".+\.index(\.\w+)?\.json")


@dataclass(frozen=True)
class ShardSet:
    """The files of one model. A single file is a set of one."""

    shards: tuple[Path, ...]
    index: Path | None = None
    listed: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return display_name(self.index or self.shards[0])


@dataclass(frozen=True)
class Tensors:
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
        return [*self.shards, *([self.index] if self.index else [])]


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def entries(folder: Path, having: str = "") -> list[Path]:
    """What a folder holds, less hidden files such as macOS's ._ companions and our own temporaries."""
    try:
        return sorted(folder / name for name in os.listdir(folder) if having in name and not name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error) from error


def indexed_sets(folder: Path) -> dict[Path, ShardSet]:
    """The set of each shard that a sound index in this folder lists."""
    sets: dict[Path, ShardSet] = {}
    for index in filter(is_index, entries(folder, ".index")):
        try:
            shard_set = _from_index(index)
        except WeightloomError:
            continue  # another model's broken index must not stop this one from opening
        sets.update(dict.fromkeys(shard_set.shards, shard_set))
    return sets


def refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED).exists():
        raise WeightloomError(
            f"{folder.parent.name}/{folder.name} is unfinished: a save was stopped while it replaced the model there. "
            "Run the same save again."
        )


def find_set(path: Path, indexed: dict[Path, ShardSet] | None = None) -> ShardSet:
    refuse_unfinished(path.parent)
    if is_index(path):
        return _from_index(path)
    numbered = _NUMBERED.fullmatch(path.name)
    if numbered:
        own_index = path.with_name(f"{numbered['stem']}{numbered['suffix']}.index.json")
        if own_index.is_file() and path in (listed := _from_index(own_index)).shards:
            return listed
    if indexed is None:
        indexed = indexed_sets(path.parent)
    if path in indexed:
        return indexed[path]
    if not numbered:
        return ShardSet((path,))
    total, width = int(numbered["total"]), len(numbered["number"])
    _check_shard_count(path, total)

    def shard(number: int) -> Path:
        return path.with_name(f"{numbered['stem']}-{number:0{width}}-of-{numbered['total']}{numbered['suffix']}")

    # Some tools count from 0, up to the total or one short of it.
    first = 0 if shard(0).exists() else 1
    last = total if first or shard(total).exists() else total - 1
    return ShardSet(tuple(shard(number) for number in range(first, last + 1)) or (path,))


def _check_shard_count(path: Path, count: int) -> None:
    if count > MAX_SHARDS:
        raise WeightloomError(
            f"{display_name(path)} names {count:,} shards, over the limit of {MAX_SHARDS:,}. "
            "Save the model in larger shards."
        )


def _from_index(path: Path) -> ShardSet:
    file = SourceFile.at(path)
    weight_map = read_json(file).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(v, str) for v in weight_map.values())):
        raise WeightloomError(f"{file.name} has no valid weight_map, so it is no shard index. Choose a shard.")
    check_names(file.name, weight_map)
    names = sorted(set(weight_map.values()))
    _check_shard_count(path, len(names))
    shards = []
    for name in names:
        # Judged by the text alone: in the Hugging Face cache every shard is a link to another folder.
        relative = PureWindowsPath(name)
        if relative.anchor or ".." in relative.parts or ":" in name or not relative.parts or not name.isprintable():
            raise WeightloomError(
                f"{file.name} points outside its folder, at {first_few([ascii(name)])}. "
                "Put the shards beside it, and correct it."
            )
        shards.append(path.parent.joinpath(*relative.parts))
    return ShardSet(tuple(dict.fromkeys(shards)), path, frozenset(weight_map))


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name too long for the file system
        return False


def open_set(shard_set: ShardSet, *, any_type: bool = False) -> Tensors:
    name = shard_set.name
    missing = [shard.name for shard in shard_set.shards if not _exists(shard)]
    if missing and (shard_set.index or len(shard_set.shards) > 1):
        raise WeightloomError(
            f"{name} is missing {counted(len(missing), 'shard')}: {first_few(missing)}. "
            "Download the rest into its folder."
        )
    weights: dict[str, Plain] = {}
    homes: dict[str, str] = {}
    metadata: dict[str, str] = {}
    containers = []
    for shard in shard_set.shards:
        container = open_container(shard, any_type=any_type)
        for key in container.weights:
            if key in homes:
                raise WeightloomError(
                    f"{name} has {first_few([key])} in two shards, {homes[key]} and {shard.name}. "
                    "They come from different saves; download the set again."
                )
            homes[key] = shard.name
        weights.update(container.weights)
        if len(weights) > MAX_TENSORS:
            check_names(name, weights)
        metadata = {**container.metadata, **metadata}
        containers.append(container)
    if absent := sorted(shard_set.listed - weights.keys()):
        raise WeightloomError(f"{name} lists {first_few(absent)}, which no shard holds. Download the set again.")
    if not weights:
        raise WeightloomError(f"{name} holds no tensors. Check that it is the model file.")
    index = SourceFile.at(shard_set.index) if shard_set.index else None
    return Tensors(name, weights, metadata, tuple(containers), index)
