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
    listed: dict[ListedFile, str]
    """With their fingerprints."""
    others: list[SourceFile]


_watched: dict[str, _Watched] = {}


def watch(listed: Sequence[ListedFile], others: Sequence[Path]) -> str:
    """Note how these files are now, and return a token to ask about them by."""
    token = uuid.uuid4().hex
    _watched[token] = _Watched({file: fingerprint(*file) for file in listed}, [SourceFile.at(path) for path in others])
    if len(_watched) > _MAX_REMEMBERED:
        del _watched[next(iter(_watched))]
    return token


def changed_files(token: str) -> list[str] | None:
    """The names of those that have been replaced or deleted since. None for a token from before a restart."""
    if token not in _watched:
        return None
    watched = _watched[token]
    names = [file.name for file, earlier in watched.listed.items() if fingerprint(*file) != earlier]
    return names + [file.path.name for file in watched.others if file.changed()]
