"""Helpers for wording messages."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

# Control codes, line and paragraph separators, direction overrides and halves of surrogate pairs.
_NOT_PLAIN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_NAME_SHOWN = 160
_MAX_GROUPS_SHOWN = 8
_MAX_GROUP_DEPTH = 12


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


def grouped(names: Collection[str], among: Iterable[str]) -> str:
    """List some of a model's tensors, naming just the module wherever all of one is among them."""
    chosen = set(names)
    with_others: set[str] = set()
    for name in among:
        if name not in chosen:
            with_others.update(_modules_around(name))

    groups: dict[str, list[str]] = {}
    for name in names:
        whole_modules = (module for module in _modules_around(name) if module not in with_others)
        groups.setdefault(next(whole_modules, name), []).append(name)
    return first_few((_common_module(members) for members in groups.values()), _MAX_GROUPS_SHOWN)


def _modules_around(name: str) -> list[str]:
    """Return a and a.b, for a.b.c."""
    parts = name.split(".", _MAX_GROUP_DEPTH)
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def _common_module(names: list[str]) -> str:
    """Return the innermost module that holds all the names. For one name, that is the name."""
    common = []
    for parts in zip(*(name.split(".") for name in names), strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    return ".".join(common)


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
