"""The name that each LoRA was trained under, which is remembered, since there may be thousands of headers to read."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..core.errors import WeightloomError
from ..files.cache import cache_folder, recall, remember
from ..files.formats import SAFETENSORS_LENGTH_BYTES
from ..files.limits import MAX_HEADER_BYTES
from ..files.stored import SourceFile

_FIELD = re.compile(rb'(?<!\\)"ss_output_name"\s*:\s*("(?:[^"\\]|\\.){0,1000}")')


@cache
def _remembered(folder: Path) -> dict[str, list[object]]:
    """By path: the state of the file that was read, and its name. It is read once for each cache folder."""
    return recall("output names", None) or {}


def output_names(paths: Sequence[Path]) -> list[str]:
    """Return each file's ss_output_name. It is empty for a file that has none or cannot be read."""
    remembered = _remembered(cache_folder())
    names, has_learnt = [], False
    for path in paths:
        try:
            file = SourceFile.at(path)
            if remembered.get(str(path), [None])[0] != file.state:
                remembered[str(path)] = [file.state, _read(file)]
                has_learnt = True
            names.append(str(remembered[str(path)][1]))
        except WeightloomError:
            names.append("")
    if has_learnt:
        remember("output names", None, dict(remembered))
    return names


def _read(file: SourceFile) -> str:
    """Search the header for the one field, which is many times quicker than parsing it."""
    length = int.from_bytes(file.read_bytes(0, min(file.size, SAFETENSORS_LENGTH_BYTES)), "little")
    if length > min(MAX_HEADER_BYTES, file.size - SAFETENSORS_LENGTH_BYTES):
        return ""
    header = file.read_bytes(SAFETENSORS_LENGTH_BYTES, length)
    found = _FIELD.search(header, max(0, header.find(b'"ss_output_name"') - 1))
    try:
        return str(json.loads(found[1])) if found else ""
    except ValueError:
        return ""
