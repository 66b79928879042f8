"""Blocks and groups of layers, as users name them in text such as `0-9=0.5, llm_adapter=0`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.numbers import DASHES, MAX_FACTOR, is_factor, read_number
from ..core.wording import counted
from .base import Family
from .checkpoint import Checkpoint

MAX_TEXT_LENGTH = 10_000
LBW = "lbw="
"""Starts a list from A1111's block-weight extension, which may have the text encoder's number first."""
_STABLE_DIFFUSION_COUNTS = (12, 17, 20, 26)
_RANGE = re.compile(r"(?:blocks?|layers?)?[ ._]*([0-9]{1,6})(?: *- *([0-9]{1,6}))?")
_IN_A_BLOCK = re.compile(r"(?P<block>[0-9]{1,6})\.(?P<rest>.+)")  # 3.mlp
_IN_A_STACK = re.compile(r"(?P<stack>\w+)\.[0-9]")  # blocks.3.mlp
_PREFIXES = re.compile(r"^((net|model|diffusion_model|transformer)\.)+")
_EVERYTHING = ("*", "all")
# Pasted text has other dashes and commas, quotation marks, and characters of no width.
_TYPOGRAPHY = str.maketrans(
    {**DASHES, "~": "-", "\u301c": "-", "\u3001": ",", "\t": " "}
    | dict.fromkeys("\ufeff\u200b\"'`\u201c\u201d\u2018\u2019", "")
)


class BlockWeight(NamedTuple):
    """One part of the text, such as `0-9=0.5`."""

    text: str
    """As it was typed."""
    selector: str
    value: float


def _groups_of(name: str, family: Family) -> list[str]:
    return [group for group, starts in family.blocks.groups.items() if name.startswith(starts)]


def _block_numbers(names: Iterable[str], family: Family) -> dict[str, int]:
    """Return the block number of each weight that is in a main block."""
    numbers = {}
    for name in names:
        block = family.block_of(name)
        if block is not None:
            numbers[name] = block
    return numbers


def by_block(names: Iterable[str], family: Family) -> dict[str, list[str]]:
    """Sort weights' names by block number, and then the rest of them by group."""
    numbered: dict[int, list[str]] = {}
    grouped: dict[str, list[str]] = {}
    for name in names:
        block = family.block_of(name)
        if block is not None:
            numbered.setdefault(block, []).append(name)
        else:
            groups = _groups_of(name, family) or ["other"]
            grouped.setdefault(groups[0], []).append(name)
    blocks = {str(block): numbered[block] for block in sorted(numbered)}
    return blocks | dict(sorted(grouped.items()))


def _split_parts(text: str, what: str) -> list[str]:
    """Split the text at commas, semicolons and line ends, leaving out # comments."""
    if len(text) > MAX_TEXT_LENGTH:
        raise WeightloomError(f"The {what} are over the limit of {MAX_TEXT_LENGTH:,} characters. Use ranges.")
    text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    text = re.sub(r"#.*", "", text)
    return [part.strip() for part in re.split(r"[,;\r\n]", text) if part.strip()]


def _bad_part(what: str, position: int, part: str, cause: str) -> WeightloomError:
    return WeightloomError(f"Part {position} of the {what}, {part[:60]!r}, {cause}.")


def _bare_numbers(text: str, what: str) -> list[str]:
    """Return the numbers if the text is nothing but one for each block, as people share them, and otherwise none."""
    words = []
    for part in _split_parts(text.strip().removeprefix(LBW), what):
        words += part.strip("[]()").split()
    try:
        for word in words:
            read_number(word)
    except ValueError:
        return []
    return words


def lbw_numbers(text: str) -> list[float]:
    """Return the numbers if the text is a list from A1111's extension, and otherwise none."""
    if not text.strip().startswith(LBW):
        return []
    return [read_number(word) for word in _bare_numbers(text, "block weights")]


def _for_blocks(text: str, block_count: int) -> str:
    """Return the text without a first number that is the text encoder's."""
    numbers = lbw_numbers(text)
    return ",".join(map(repr, numbers[1:])) if len(numbers) == block_count + 1 else text


def parse_weights(text: str, what: str) -> list[BlockWeight]:
    """Parse each part of the text, which messages call `what`. It needs no model, so a typo is caught at once."""
    parts = _split_parts(text, what)
    numbers = _bare_numbers(text, what)
    if numbers:
        parts = [f"{block}={number}" for block, number in enumerate(numbers)]
    return [_parse_part(what, position, part) for position, part in enumerate(parts, 1)]


def _parse_part(what: str, position: int, part: str) -> BlockWeight:
    pieces = re.split(r"[=:]", part)
    selector = pieces[0].strip().lower()
    if len(pieces) != 2 or not selector:
        hint = "should look like 0-9=0.5, with a point for decimals and a comma between parts"
        raise _bad_part(what, position, part, hint)
    try:
        value = read_number(pieces[1])
    except ValueError:
        raise _bad_part(what, position, part, "needs a number after the =, such as 0.5") from None
    if not is_factor(value):
        raise _bad_part(what, position, part, f"is over the limit of ±{MAX_FACTOR:,}; use a number such as 0.5")
    return BlockWeight(part, selector, value)


class _BlockRange(NamedTuple):
    first: int
    last: int


def _parse_range(selector: str) -> _BlockRange | None:
    """Return the blocks of a selector such as `3`, `0-9` or `blocks 0-9`, or None for any other selector."""
    match = _RANGE.fullmatch(selector)
    if match is None:
        return None
    return _BlockRange(first=int(match[1]), last=int(match[2] or match[1]))


def _select(selector: str, names: Collection[str], family: Family, *, takes_whole: bool = False) -> set[str]:
    """Return the names that a selector picks. Raises ValueError, worded to follow the part that it is about.

    Other tools put a dot at its end or a prefix before it, or use diffusers' names. Where one of those is a piece of
    a fused weight, `takes_whole` allows that it picks all of that weight.
    """
    plain = _PREFIXES.sub("", selector.strip("."))
    selected = _select_as_typed(selector, names, family) or _select_as_typed(plain, names, family)
    selected = selected or _select_by_other_names(plain, names, family, takes_whole)
    if not selected:
        groups = "".join(f"{group}, " for group in family.blocks.groups)
        raise ValueError(f"names nothing in this model; use a block, a range, {groups}all, or part of a layer's name")
    return selected


def _select_by_other_names(selector: str, names: Collection[str], family: Family, takes_whole: bool) -> set[str]:
    if _starts_with_main_stack(selector, family):
        names = list(_block_numbers(names, family))
    selected = set()
    for layout in family.naming.layouts:
        for name in names:
            pieces = [_matches(piece, selector) for piece in layout.names(name)]
            if any(pieces) and not (all(pieces) or takes_whole):
                fused = name.removesuffix(".weight").rpartition(".")[2]
                raise ValueError(f"is only a part of this model's {fused}, which has one number; name {fused} instead")
            if any(pieces):
                selected.add(name)
    return selected


def _select_as_typed(selector: str, names: Collection[str], family: Family) -> set[str]:
    if selector in _EVERYTHING:
        return set(names)
    block_range = _parse_range(selector)
    if block_range is not None:
        return _select_range(block_range, names, family)
    group = re.sub(r"[ -]", "_", selector)
    if group in family.blocks.groups:
        return {name for name in names if group in _groups_of(name, family)}
    return _select_by_name(selector, names, family)


def _select_range(block_range: _BlockRange, names: Collection[str], family: Family) -> set[str]:
    first, last = block_range
    if first > last:
        raise ValueError(f"runs backwards; write {last}-{first}")
    numbers = _block_numbers(names, family)
    if not numbers:
        raise ValueError("goes past the end: this model has no numbered blocks")
    highest = max(numbers.values())
    if last > highest:
        raise ValueError(f"goes past the end: this model has blocks 0-{highest}")
    return {name for name, block in numbers.items() if first <= block <= last}


def _select_by_name(selector: str, names: Collection[str], family: Family) -> set[str]:
    """Return the names that have the selector in them.

    A numbered block means a main one, and not the block of that number in an adapter or a refiner.
    """
    in_block = _IN_A_BLOCK.fullmatch(selector)
    if in_block:
        names = [name for name in names if family.block_of(name) == int(in_block["block"])]
        selector = in_block["rest"]
        if "*" in selector:
            selector = f"*.{selector}"
    elif _starts_with_main_stack(selector, family):
        names = list(_block_numbers(names, family))
    return {name for name in names if _matches(name, selector)}


def _starts_with_main_stack(selector: str, family: Family) -> bool:
    match = _IN_A_STACK.match(selector)
    if match is None:
        return False
    stacks = (family.blocks.stack, *family.blocks.later_stacks)
    return any(stack.rpartition(".")[2].lower() == match["stack"] for stack in stacks)


def _matches(name: str, selector: str) -> bool:
    """True if a name fits a selector with a *, or has a selector without one between dots or at either end."""
    pattern = selector if "*" in selector else f"*.{selector}.*"
    name = name.lower()
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}.", pattern)


def weights_by_name(text: str, what: str, names: Collection[str], family: Family) -> dict[str, float]:
    """Return the number for each weight that the text mentions. A later part wins."""
    block_count = 1 + max(_block_numbers(names, family).values(), default=-1)
    count = len(lbw_numbers(text))
    is_unet = any("input_blocks" in name or "down_blocks" in name for name in names) if count else False
    if is_unet or (count in _STABLE_DIFFUSION_COUNTS and count not in (block_count, block_count + 1)):
        raise WeightloomError(
            f"The {what} are {count} numbers for the blocks of Stable Diffusion or SDXL as A1111 counts them, which "
            "are not this model's. Leave lbw= out, and set the block weights in a row of the LoRAs node."
        )
    text = _for_blocks(text, block_count)
    numbers = _bare_numbers(text, what)
    if numbers and len(numbers) != block_count:
        raise WeightloomError(
            f"The {what} are a list of {counted(len(numbers), 'number')}, but this model has "
            f"{counted(block_count, 'block')}. Give {block_count}, one for each, or name the blocks, as in 0-9=0.5."
        )
    values: dict[str, float] = {}
    for position, part in enumerate(parse_weights(text, what), 1):
        try:
            selected = _select(part.selector, names, family)
        except ValueError as error:
            raise _bad_part(what, position, part.text, str(error)) from None
        values |= dict.fromkeys(selected, part.value)
    return values


@dataclass
class Bars:
    """Block weights, taken apart so that some blocks' can be set after all the rest and the text written again."""

    values: list[float | None]
    """For each block. None where no range names it."""
    last: list[float | None]
    """The same, from only the ranges that end the text."""
    unnamed: float = 1.0
    """The weight of a block that no range names."""
    before: list[str] = field(default_factory=list)
    """The parts before those ranges. A later part wins, so they must stay as they are."""


def as_bars(text: str, what: str, blocks: int) -> Bars:
    """Take the text apart for a model of this many blocks."""
    bars = Bars([None] * blocks, [None] * blocks)
    parts: list[str] = []
    for part in parse_weights(_for_blocks(text, blocks), what):
        parts.append(part.text)
        block_range = _parse_range(part.selector)
        if part.selector in _EVERYTHING:
            parts = [part.text]
            bars = Bars([None] * blocks, [None] * blocks, unnamed=part.value, before=[part.text])
        elif block_range is not None and block_range.first <= block_range.last < blocks:
            for block in range(block_range.first, block_range.last + 1):
                bars.values[block] = bars.last[block] = part.value
        else:
            bars.before, bars.last = list(parts), [None] * blocks
    return bars


def select_layers(text: str, checkpoint: Checkpoint) -> set[str]:
    """Return the names of the weights that a list of selectors, with no numbers, picks."""
    what = f"layers to keep in {checkpoint.name}"
    selected: set[str] = set()
    for position, part in enumerate(_split_parts(text, what), 1):
        try:
            selected |= _select(part.lower(), checkpoint.weights, checkpoint.family_or_generic, takes_whole=True)
        except ValueError as error:
            raise _bad_part(what, position, part, str(error)) from None
    return selected
