"""The text around a prompt's LoRA tags: their comments and schedules, and what is left without them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..core.numbers import read_number
from ..recipe.steps import ALL_STEPS, LAST_STEP, StepRange

TAG = re.compile(r"[<\uff1c]\s*(?:lora|lyco)\s*[:\uff1a]([^<>\uff1c\uff1e]*)[>\uff1e]", re.IGNORECASE)
_PLACE = "\ue000"
"""Stands for a tag, whose name may have any of the marks below."""
# A1111's and prompt-control's, but not a colour such as #ff0000; and the ComfyUI prompt box's, but not an address.
_COMMENT = re.compile(
    r"(?:^[ \t]*#(?![0-9a-fA-F]{6}\b)|(?<![\\\w])#(?!\w)|(?<![:/])//).*|/\*[\s\S]*?(?:\*/|\Z)", re.MULTILINE
)
_MARKS = re.compile(rf"\\.|[\[\]{{}}():|{_PLACE}]")
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_MAX_NESTING = 20
_ONLY_TAGS = re.compile(
    rf"(?<!\\)[(\[{{](?:[\s,:|]*{_PLACE})+[\s,:|]*(?::\s*[-0-9.]+(?:\s*,\s*[0-9.]+)?\s*)?[)\]}}]"
    rf"|(?:#|//)[ \t,]*{_PLACE}[ \t,{_PLACE}]*(?=\r?$)|/\*[\s,]*{_PLACE}[\s,{_PLACE}]*\*/",
    re.MULTILINE,
)
"""Brackets or a comment with nothing in them but tags, and perhaps a weight or a schedule."""
_IN_A_ROW = "Set its range in a row of the LoRAs node"


@dataclass
class Found:
    """A tag in its place."""

    inside: str
    is_commented: bool = False
    steps: StepRange = ALL_STEPS
    problem: str = ""
    """Why its schedule cannot be followed, worded to follow the tag."""


@dataclass
class _Brackets:
    """An open pair of brackets, and the tags in each of its parts so far."""

    opening: str
    last_part_at: int
    parts: list[list[Found]] = field(default_factory=lambda: [[]])
    has_choices: bool = False


def in_context(text: str) -> list[Found]:
    """Return each tag in a text, with what the text around it says."""
    found = [Found(inside) for inside in TAG.findall(text)]
    if not found:
        return []
    masked = TAG.sub(_PLACE, text.replace(_PLACE, " ")).replace("\\" + _PLACE, " " + _PLACE)
    places = [place.start() for place in re.finditer(_PLACE, masked)]
    by_place = dict(zip(places, found, strict=True))
    masked = _COMMENT.sub(lambda comment: " " * len(comment[0]), masked)
    for place, tag in by_place.items():
        tag.is_commented = masked[place] != _PLACE

    stack = [_Brackets("", 0)]
    for mark in _MARKS.finditer(masked):
        inner = stack[-1]
        if mark[0] == _PLACE:
            inner.parts[-1].append(by_place[mark.start()])
        elif mark[0] in _CLOSING:
            stack.append(_Brackets(mark[0], mark.end()))
        elif mark[0] == ":":
            inner.parts.append([])
            inner.last_part_at = mark.end()
        elif mark[0] == "|":
            inner.has_choices = True
        elif mark[0] in "]})":
            _close(stack, mark[0], masked, mark.start())
    return found


def _close(stack: list[_Brackets], closing: str, text: str, position: int) -> None:
    """Close the nearest brackets of this kind. Any opened since were no pair, as in a smiley."""
    if not any(_CLOSING.get(brackets.opening) == closing for brackets in stack[-_MAX_NESTING:]):
        return
    while True:
        brackets = stack.pop()
        tags = [tag for part in brackets.parts for tag in part]
        stack[-1].parts[-1] += tags
        if _CLOSING[brackets.opening] == closing:
            break
    try:
        if brackets.has_choices and closing != ")":
            raise ValueError(f"is one of several choices, between | signs. Choose one first. Or: {_IN_A_ROW}")
        if tags and closing == "]" and len(brackets.parts) > 1:
            ranges = _ranges(len(brackets.parts) - 1, text[brackets.last_part_at : position])
            for part, steps in zip(brackets.parts, ranges, strict=False):
                for tag in part:
                    tag.steps = tag.steps.within(steps)
    except ValueError as error:
        for tag in tags:
            tag.problem = str(error)


def _ranges(count: int, when: str) -> list[StepRange]:
    """The range of each of a schedule's parts, as in [before:after:0.5] and [before:during:after:3,7]."""
    unknown = ValueError(f"is in a schedule that Weightloom does not know. {_IN_A_ROW}")
    try:
        edges = [read_number(word) for word in when.split(",")]
    except ValueError:
        raise unknown from None
    if count > 3 or len(edges) > 2:
        raise unknown
    if re.fullmatch(r"0,[0-9]+", when.strip()) and edges[1] > 1:
        raise ValueError(
            f"has {when.strip()[:20]} in its schedule, which could be one number or two. Write 0.5, or 0, 5"
        )
    if when.strip() == "1" or max(edges) > 1:
        if not all(is_a_step(word) for word in when.split(",")):
            raise unknown  # in A1111, 1.5 is half way through the hires pass
        marks: list[float] = [0, *edges, LAST_STEP, LAST_STEP]
        before, during, after = (StepRange(0, 1, int(marks[i]), int(marks[i + 1])) for i in range(3))
    elif min(edges) < 0:
        raise unknown
    else:
        marks = [0, *edges, 1, 1]
        before, during, after = (StepRange(marks[i], marks[i + 1]) for i in range(3))
    if count == 3 or (count, len(edges)) == (2, 1):
        return [before, during, after]
    return [during, after]


def is_a_step(text: str) -> bool:
    """Whether a number is written as a count of steps is: whole, and with no point."""
    return text.strip().isdecimal() and read_number(text) <= LAST_STEP


def without_tags(text: str) -> str:
    """Return the text less its tags, and less the brackets, commas and spaces that were there only for them."""
    if not TAG.search(text):
        return text
    masked = TAG.sub(_PLACE, text.replace(_PLACE, " "))
    for _ in range(_MAX_NESTING):
        masked, count = _ONLY_TAGS.subn(_PLACE, masked)
        if not count:
            break
    result, *pieces = masked.split(_PLACE)
    for piece in pieces:
        result = _joined(result.rstrip(" \t"), piece.lstrip(" \t"))
    return result.strip(", \r\n")


def _joined(before: str, after: str) -> str:
    """The text on both sides of a tag, as one."""
    if not before.strip() or before.endswith((",", "\uff0c", "\n", "(", "[", "{", ":")):
        after = after.lstrip(",\uff0c ")
    if after.startswith((")", "]", "}", ":")):
        return before.rstrip(", ") + after
    if before.endswith("\n"):
        return before + after.removeprefix("\r").removeprefix("\n")
    if not before or not after or before.endswith(("(", "[", "{", ":")) or after.startswith((",", "\r", "\n")):
        return before + after
    return f"{before} {after}"
