"""Helpers for wording messages."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Control codes, line and paragraph separators, direction overrides and halves of surrogate pairs.
_NOT_PLAIN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_NAME_SHOWN = 160


def one_line(text: str) -> str:
    """Escape every character that would let a name from a file start a line of its own, or drive a terminal."""
    return _NOT_PLAIN.sub(_escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]  # without the quotes


def first_few(names: Iterable[str], limit: int = 4) -> str:
    """List the first few names and count the rest, so that a message stays one readable sentence."""
    shortened = [_shortened(name) for name in names]
    text = ", ".join(shortened[:limit])
    if len(shortened) > limit:
        text += f" and {len(shortened) - limit} more"
    return text


def _shortened(name: str) -> str:
    if len(name) > _MAX_NAME_SHOWN:
        return name[:_MAX_NAME_SHOWN] + "..."
    return name


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 shard" and "2 shards"."""
    if number == 1:
        return f"{number} {noun}"
    return f"{number} {noun}s"


def size_text(size: int) -> str:
    """Return a number of bytes in decimal units, as in "4.2 GB"."""
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} bytes"


def with_article(label: str) -> str:
    """Put "a" or "an" before a label. U takes "a", as in "a UMT5 encoder"."""
    article = "an" if label[0] in "AEIOaeio" else "a"
    return f"{article} {label}"
