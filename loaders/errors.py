"""The one exception that a user should ever see, and helpers for wording it."""

from __future__ import annotations

from collections.abc import Iterable


class WeightloomError(Exception):
    """A refused input. The message names the file, the cause and the remedy."""


def some(names: Iterable[str], limit: int = 4) -> str:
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
