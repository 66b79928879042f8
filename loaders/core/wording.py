"""Helpers for wording messages."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Control codes, line and paragraph separators, direction overrides and halves of character pairs.
_NOT_PLAIN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """Spell out whatever would let a name from a file start a line of its own, or drive a terminal."""
    return _NOT_PLAIN.sub(lambda match: ascii(match[0])[1:-1], text)


def first_few(names: Iterable[str], limit: int = 4) -> str:
    """List the first few names, so that a message stays one readable sentence."""
    listed = [name if len(name) <= 160 else name[:160] + "..." for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def size_text(size: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} bytes"


def with_article(label: str) -> str:
    return ("an " if label[0] in "AEIOaeio" else "a ") + label
