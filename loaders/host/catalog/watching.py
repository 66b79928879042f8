"""Tell the browser whether the files that a report is about are still as they were."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...files.stored import SourceFile
from .dropdowns import ListedFile, fingerprint

_MAX_REMEMBERED = 10_000


class _Watched(NamedTuple):
    read: dict[ListedFile, str]
    """With their fingerprints."""
    written: list[SourceFile]


_watched: dict[str, _Watched] = {}


def watch(read: Sequence[ListedFile], written: Sequence[Path]) -> str:
    """Note how these files are now, and return a token to ask about them by. It is empty if there are none."""
    if not read and not written:
        return ""
    token = uuid.uuid4().hex
    _watched[token] = _Watched({file: fingerprint(*file) for file in read}, [SourceFile.at(path) for path in written])
    if len(_watched) > _MAX_REMEMBERED:
        del _watched[next(iter(_watched))]
    return token


def changed_files(token: str) -> list[str]:
    """The names of those that have been replaced or deleted since."""
    watched = _watched.get(token, _Watched({}, []))
    names = [file.name for file, earlier in watched.read.items() if fingerprint(*file) != earlier]
    return names + [file.path.name for file in watched.written if file.changed()]
