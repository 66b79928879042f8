"""What Weightloom remembers between runs. An entry that is missing, damaged or cannot be written only costs time."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any


def cache_folder() -> Path:
    from platformdirs import user_cache_dir

    return Path(os.environ.get("WEIGHTLOOM_CACHE") or user_cache_dir("weightloom", appauthor=False, opinion=False))


def remember(kind: str, key: object, value: object) -> None:
    """Keep JSON data, whole or not at all. `key` is any value whose repr tells it from every other of its kind."""
    text = json.dumps(value, default=str).encode()
    place = _place_of(kind, key)
    with suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        draft = place.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        draft.write_bytes(_sha256(text).encode() + b"\n" + text)
        draft.replace(place)


def recall(kind: str, key: object) -> Any:
    """Return what was remembered under this key, or None."""
    try:
        checksum, _, text = _place_of(kind, key).read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(text) if checksum == _sha256(text).encode() else None


def _place_of(kind: str, key: object) -> Path:
    return cache_folder() / kind / _sha256(ascii(key).encode())


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
