"""Blocks and groups of layers, as users name them in text such as `0-9=0.5, llm_adapter=0`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..core.errors import WeightloomError
from ..core.numbers import DASHES, MAX_FACTOR, is_factor, read_number
from ..core.wording import counted
from .base import Family
from .checkpoint import Checkpoint

MAX_TEXT_LENGTH = 10_000
_RANGE = re.compile(r"(?:blocks?|layers?)?[ ._]*([0-9]{1,6})(?: *- *([0-9]{1,6}))?")
_EVERYTHING = ("*", "all")
_TYPOGRAPHY = str.maketrans(
    {**DASHES, "~": "-", "\u301c": "-", "\u3001": ",", "\t": " "}
    | dict.fromkeys("\ufeff\u200b\"'`\u201c\u201d\u2018\u2019", "")
)


def _groups(name: str, family: Family) -> list[str]:
    return [group for group, starts in family.blocks.groups.items() if name.startswith(starts)]


def by_block(names: Iterable[str], family: Family) -> dict[str, list[str]]:
    """Weights by block number, then by group."""
    numbered: dict[int, list[str]] = {}
    grouped: dict[str, list[str]] = {}
    for name in names:
        if (index := family.block_of(name)) is not None:
            numbered.setdefault(index, []).append(name)
        else:
            grouped.setdefault(next(iter(_groups(name, family)), "other"), []).append(name)
    return {str(index): numbered[index] for index in sorted(numbered)} | dict(sorted(grouped.items()))


def _parts(text: str, what: str) -> list[str]:
    if len(text) > MAX_TEXT_LENGTH:
        raise WeightloomError(f"The {what} are over the limit of {MAX_TEXT_LENGTH:,} characters. Use ranges.")
    text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    text = re.sub(r"#.*", "", text)
    return [part.strip() for part in re.split(r"[,;\r\n]", text) if part.strip()]


def _bad_part(what: str, position: int, part: str, cause: str) -> WeightloomError:
    return WeightloomError(f"Part {position} of the {what}, {part[:60]!r}, {cause}.")


def _bare_list(text: str, what: str) -> list[str] | None:
    """The numbers, if the text is nothing but one for each block, as people share them."""
    words = [word for part in _parts(text, what) for word in part.strip("[]()").split()]
    try:
        return words if [read_number(word) for word in words] else None
    except ValueError:
        return None


def parse_weights(text: str, what: str) -> list[tuple[str, str, float]]:
    """Each part as typed, its selector and its number. Needs no model, so a typo is caught at once."""
    parts = [f"{block}={number}" for block, number in enumerate(_bare_list(text, what) or ())] or _parts(text, what)
    parsed = []
    for position, part in enumerate(parts, 1):
        pieces = re.split(r"[=:]", part)
        if len(pieces) != 2 or not pieces[0].strip():
            hint = "should look like 0-9=0.5, with a point for decimals and a comma between parts"
            raise _bad_part(what, position, part, hint)
        try:
            value = read_number(pieces[1])
        except ValueError:
            raise _bad_part(what, position, part, "needs a number after the =, such as 0.5") from None
        if not is_factor(value):
            raise _bad_part(what, position, part, f"is over the limit of ±{MAX_FACTOR:,}; use a number such as 0.5")
        parsed.append((part, pieces[0].strip().lower(), value))
    return parsed


def _select(selector: str, names: Collection[str], family: Family) -> set[str]:
    """Raises ValueError, worded to follow the part that it is about."""
    if selector in _EVERYTHING:
        return set(names)
    if match := _RANGE.fullmatch(selector):
        first, last = int(match[1]), int(match[2] or match[1])
        indices = {name: index for name in names if (index := family.block_of(name)) is not None}
        highest = max(indices.values(), default=-1)
        if first > last:
            raise ValueError(f"runs backwards; write {last}-{first}")
        if last > highest:
            has = f"blocks 0-{highest}" if indices else "no numbered blocks"
            raise ValueError(f"goes past the end: this model has {has}")
        return {name for name, index in indices.items() if first <= index <= last}
    if (group := re.sub(r"[ -]", "_", selector)) in family.blocks.groups:
        return {name for name in names if group in _groups(name, family)}
    # A numbered block means a main one, and not the block of that number in an adapter or a refiner.
    stacks = [stack.rpartition(".")[2].lower() for stack in (family.blocks.stack, *family.blocks.later_stacks)]
    if numbered := re.fullmatch(r"([0-9]{1,6})\.(.+)", selector):
        names = [name for name in names if family.block_of(name) == int(numbered[1])]
        selector = f"*.{numbered[2]}" if "*" in numbered[2] else numbered[2]
    elif (in_stack := re.match(r"(\w+)\.[0-9]", selector)) and in_stack[1] in stacks:
        names = [name for name in names if family.block_of(name) is not None]
    pattern = selector if "*" in selector else f"*.{selector}.*"
    found = {name for name in names if any(fnmatchcase(text, pattern) for text in (name.lower(), f".{name.lower()}."))}
    if not found:
        groups = "".join(f"{group}, " for group in family.blocks.groups)
        raise ValueError(f"names nothing in this model; use a block, a range, {groups}all, or part of a layer's name")
    return found


def weights_by_name(text: str, what: str, names: Collection[str], family: Family) -> dict[str, float]:
    """The number for each weight that the text mentions. A later part wins."""
    values: dict[str, float] = {}
    blocks = 1 + max((block for name in names if (block := family.block_of(name)) is not None), default=-1)
    if (numbers := _bare_list(text, what)) and len(numbers) != blocks:
        raise WeightloomError(
            f"The {what} are a list of {counted(len(numbers), 'number')}, but this model has "
            f"{counted(blocks, 'block')}. Give {blocks}, one for each, or name the blocks, as in 0-9=0.5."
        )
    for position, (part, selector, value) in enumerate(parse_weights(text, what), 1):
        try:
            values |= dict.fromkeys(_select(selector, names, family), value)
        except ValueError as error:
            raise _bad_part(what, position, part, str(error)) from None
    return values


@dataclass
class Bars:
    """Block weights, taken apart so that one block's can be changed and the text written again."""

    values: list[float | None]
    """For each block. None where no range names it."""
    unnamed: float = 1.0
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    """The parts that name no blocks. A later part wins, so they keep their side of the ranges."""


def as_bars(text: str, what: str, blocks: int) -> Bars:
    bars = Bars([None] * blocks)
    for part, selector, value in parse_weights(text, what):
        match = _RANGE.fullmatch(selector)
        if selector in _EVERYTHING:
            bars = Bars([None] * blocks, value, [part])
        elif match and int(match[1]) <= (last := int(match[2] or match[1])) < blocks:
            for block in range(int(match[1]), last + 1):
                bars.values[block] = value
            bars.before, bars.after = bars.before + bars.after, []
        else:
            bars.after.append(part)
    return bars


def select_layers(text: str, checkpoint: Checkpoint) -> set[str]:
    what = f"layers to keep in {checkpoint.name}"
    selected: set[str] = set()
    for position, part in enumerate(_parts(text, what), 1):
        try:
            selected |= _select(part.lower(), checkpoint.weights, checkpoint.family_or_generic)
        except ValueError as error:
            raise _bad_part(what, position, part, str(error)) from None
    return selected
