"""Find the files in a library that will not load.

LoRAs from one trainer at one rank have the same table of tensors, so each table is checked only once.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..core.errors import WeightloomError
from ..files.container import SAFETENSORS_SUFFIXES, unchecked_header
from ..files.formats import SAFETENSORS_LENGTH_BYTES
from ..files.proof import proven_keys
from ..files.shards import ShardSet
from ..files.sources import Source, find_sidecar, one_set
from ..files.stored import SourceFile
from ..lora.peft import CONFIG_FILE
from .inspection import Inspection, inspect, is_sound_lora, models_among


def find_problems(sources: Iterable[Source]) -> Iterator[tuple[Source, Inspection | None]]:
    """Yield each model under the sources, with its inspection if it has problems."""
    sound = _SoundLoras()
    for path in models_among(sources):
        if sound.has_one_like(Path(path)):
            yield path, None
        elif is_sound_lora(path):
            sound.add(Path(path))
            yield path, None
        else:
            inspection = inspect(path)
            yield path, inspection if inspection.problems else None


class _SoundLoras:
    """The LoRAs that have passed. Their tables are read again only once another file has as many bytes of data."""

    def __init__(self) -> None:
        self._unread: dict[int, list[Path]] = {}
        self._structures: set[bytes | None] = set()

    def add(self, path: Path) -> None:
        self._unread.setdefault(_data_size(path), []).append(path)

    def has_one_like(self, path: Path) -> bool:
        unread = self._unread.get(_data_size(path))
        if unread is None:
            return False
        self._structures.update(map(_structure_of, unread))
        unread.clear()
        structure = _structure_of(path)
        return structure is not None and structure in self._structures


def _data_size(path: Path) -> int:
    """The size of a safetensors file less its header, and for anything else a number of no meaning."""
    try:
        file = SourceFile.at(path)
        return file.size - int.from_bytes(file.read_bytes(0, min(file.size, SAFETENSORS_LENGTH_BYTES)), "little")
    except WeightloomError:
        return 0


def _structure_of(path: Path) -> bytes | None:
    """A hash of all that decides whether a LoRA loads. None unless that is all in one safetensors file."""
    if path.suffix.lower() not in SAFETENSORS_SUFFIXES or find_sidecar(path, CONFIG_FILE):
        return None
    try:
        if one_set(path) != ShardSet((path,)):
            return None
        file = SourceFile.at(path)
        table, metadata, data_start = unchecked_header(file)
    except WeightloomError:
        return None
    meaningful = {key: metadata[key] for key in proven_keys(metadata)}
    return hashlib.sha256(json.dumps([table, meaningful, file.size - data_start]).encode()).digest()
