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
from ..files.proof import proven_keys
from ..files.shards import ShardSet
from ..files.sources import Source, find_sidecar, one_set
from ..files.stored import SourceFile
from ..lora.peft import CONFIG_FILE
from .inspection import Inspection, inspect, models_among


def find_problems(sources: Iterable[Source]) -> Iterator[tuple[Source, Inspection | None]]:
    """Yield each model under the sources, with its inspection if it has problems."""
    sound: set[bytes | None] = set()
    for path in models_among(sources):
        structure = _structure_of(Path(path))
        if structure and structure in sound:
            yield path, None
            continue
        inspection = inspect(path)
        if inspection.kind == "lora" and not inspection.problems:
            sound.add(structure)
        yield path, inspection if inspection.problems else None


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
