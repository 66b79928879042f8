"""What each LoRA is known by besides its file name. It is remembered, since there may be thousands of files to read."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.cache import cache_folder, recall, remember
from ..files.formats import SAFETENSORS_LENGTH_BYTES
from ..files.hashes import sha256_of
from ..files.limits import MAX_HEADER_BYTES
from ..files.proof import HASH_FIELD, MODELSPEC_HASH_FIELD
from ..files.stored import SourceFile
from ..recipe.metadata import RECIPE_FIELD
from .sidecars import SIDECAR_ENDINGS, header_triggers, published_as, sidecar_triggers

HASH_DIGITS = 12
"""As many as A1111 writes."""
_DATA_HASH_FIELDS = ("sshs_model_hash", HASH_FIELD, MODELSPEC_HASH_FIELD)
_METADATA = b'"__metadata__"'
_LONGEST_WORDS = 200
_PROBE_BYTES = 4096


@dataclass
class Entry:
    """What one LoRA's header and sidecars say of it."""

    states: list[list[int]]
    """Of those files, when they were read."""
    output_name: str
    trigger_words: str
    hashes: list[str]
    """The first digits of each SHA-256 that is known, of its tensors or of its whole file."""
    has_data_hash: bool
    """Whether that of its tensors is among them. It is the one that A1111 and Forge write."""
    versions: list[int]
    """Its version's id on Civitai."""
    is_our_copy: bool


def first_with_hash(entries: Mapping[str, Entry], digits: str) -> str | None:
    """The name of the first LoRA that has a hash which starts so."""
    start = digits[:HASH_DIGITS]
    return next((name for name, entry in entries.items() for known in entry.hashes if known.startswith(start)), None)


@cache
def _entries(folder: Path) -> dict[str, Entry]:
    """By path. They are read once for each cache folder."""
    return {path: Entry(**fields) for path, fields in (recall("lora index", None) or {}).items()}


def store_index() -> None:
    remember("lora index", None, {path: vars(entry) for path, entry in list(_entries(cache_folder()).items())})


def remembered(paths: Mapping[str, Path]) -> dict[str, Entry]:
    """The entries that there are for these files, by name, without a look at the disk."""
    entries = _entries(cache_folder())
    return {name: entries[str(path)] for name, path in paths.items() if str(path) in entries}


def up_to_date(paths: Mapping[str, Path]) -> dict[str, Entry]:
    """An entry for each of these files that can be read, by name. Only what has changed is read again."""
    entries = _entries(cache_folder())
    names_in = cache(_names_in)
    found, has_learnt = {}, False
    for name, path in paths.items():
        folder, file_name = os.path.split(path)
        stem = file_name.rpartition(".")[0]
        sidecars = [path.with_name(stem + end) for end in SIDECAR_ENDINGS if stem + end in names_in(folder)]
        with suppress(WeightloomError):
            files = [SourceFile.at(one) for one in (path, *sidecars)]
            entry = entries.get(str(path))
            if entry is None or entry.states != [file.state for file in files]:
                entry = entries[str(path)] = _read(files)
                has_learnt = True
            found[name] = entry
    if has_learnt:
        store_index()
    return found


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def _read(files: list[SourceFile]) -> Entry:
    lora, *sidecars = files
    metadata = _metadata_of(lora)
    in_header = [metadata[key].lower().removeprefix("0x") for key in _DATA_HASH_FIELDS if metadata.get(key)]
    published = published_as(sidecars)
    words = (sidecar_triggers(lora.path, Report()) if sidecars else "") or header_triggers(metadata)
    return Entry(
        states=[file.state for file in files],
        output_name=metadata.get("ss_output_name", "")[:_LONGEST_WORDS],
        trigger_words=words[:_LONGEST_WORDS],
        hashes=[digits[:HASH_DIGITS] for digits in (*in_header, *published.hashes)],
        has_data_hash=bool(in_header) or published.has_data_hash,
        versions=published.versions,
        is_our_copy=RECIPE_FIELD in metadata,
    )


def _data_start(file: SourceFile) -> int:
    """Where a safetensors file's tensors start. 0 for any other file."""
    length = int.from_bytes(file.read_bytes(0, min(file.size, SAFETENSORS_LENGTH_BYTES)), "little")
    return (
        0 if length > min(MAX_HEADER_BYTES, file.size - SAFETENSORS_LENGTH_BYTES) else SAFETENSORS_LENGTH_BYTES + length
    )


def _metadata_of(file: SourceFile) -> dict[str, str]:
    """Parse only the header's metadata, which is many times quicker than parsing its tensors too."""
    after = file.read_bytes(0, _data_start(file)).partition(_METADATA)[2]
    try:
        metadata, _ = json.JSONDecoder().raw_decode(after.decode(errors="replace").lstrip(": \t\r\n"))
        return {key: value for key, value in metadata.items() if isinstance(value, str)}
    except (ValueError, AttributeError, RecursionError):
        return {}


def data_hash(file: SourceFile) -> str:
    """The SHA-256 of a LoRA's tensors."""
    return sha256_of(file, _data_start(file))


def learn_data_hash(path: Path, entry: Entry) -> None:
    """Read a LoRA whole for the hash that nothing states. `store_index` keeps it."""
    with suppress(WeightloomError):
        entry.hashes.append(data_hash(SourceFile.at(path))[:HASH_DIGITS])
    entry.has_data_hash = True


def by_weights(paths: Iterable[Path]) -> dict[Path, object]:
    """For each file, a value that is equal for files with the same tensors. Few are read whole."""
    alike: dict[object, list[SourceFile]] = {}
    for file in map(SourceFile.at, dict.fromkeys(paths)):
        size = file.size - _data_start(file)
        probe = file.read_bytes(file.size - (size + 1) // 2, min(_PROBE_BYTES, size // 2))
        alike.setdefault((size, probe), []).append(file)
    return {file.path: data_hash(file) if len(files) > 1 else file for files in alike.values() for file in files}
