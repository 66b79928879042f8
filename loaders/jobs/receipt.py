"""What a repack read and which of it may go, noted in the cache so that a stopped removal can be finished.

It is not in the output, whose bytes do not depend on where the sources were.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..files.hashes import cache_folder


@dataclass
class Receipt:
    """The record of one repack."""

    proof: str
    """The proof in the output's header."""
    recipe: str
    sources: dict[str, str]
    """Each file's path and SHA-256."""
    removable: list[str]
    reasons_to_keep: list[str]
    """Why the sources that are not removable must stay."""
    removing: bool = False
    """Whether removal has begun, which alone explains a source that is missing."""

    def store(self, place: Path) -> None:
        """Write the receipt to `place`, whole or not at all."""
        with suppress(OSError):  # without it, a second run refuses or does the work again
            place.parent.mkdir(parents=True, exist_ok=True)
            draft = place.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(asdict(self)), "ascii")
            draft.replace(place)


def receipt_place(kind: str, job: Iterable[str]) -> Path:
    """The path in the cache for the receipt of the job that these strings identify."""
    job_hash = hashlib.sha256(ascii(list(job)).encode()).hexdigest()
    return cache_folder() / kind / job_hash


def read_receipt(place: Path) -> Receipt | None:
    """The receipt at `place`. None if it is missing or damaged."""
    try:
        return Receipt(**json.loads(place.read_text("ascii")))
    except (OSError, ValueError, TypeError):
        return None
