"""Key maps as data, anchored to whole names and usable in both directions.

In a rule, {i} and {j} stand for numbers, {param} for the last part of a name, and any other
{word} for one or more parts.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from ..core.errors import WeightloomError
from ..core.weights import Weight
from ..core.wording import first_few
from ..quant.quantised import stack

NOT_AS_PUBLISHED = (
    "The file is intact, so it is a variant that Weightloom does not know, or was exported wrongly. "
    "Try the stock loader, or export it again."
)
_PLACEHOLDERS = {"i": "[0-9]+", "j": "[0-9]+", "param": "[^.]+"}


@cache
def _compile(pattern: str) -> tuple[str, re.Pattern[str]]:
    """The pattern's longest literal, which rules most names out cheaply, and its regular expression."""
    pieces = re.split(r"\{(\w+)\}", pattern)
    regex = "".join(
        f"(?P<{piece}>{_PLACEHOLDERS.get(piece, '.+')})" if index % 2 else re.escape(piece)
        for index, piece in enumerate(pieces)
    )
    return max(pieces[::2], key=len), re.compile(regex)


def _match(pattern: str, name: str) -> dict[str, str] | None:
    literal, regex = _compile(pattern)
    match = regex.fullmatch(name) if literal in name else None
    return match.groupdict() if match else None


@dataclass(frozen=True)
class Rule:
    native: str
    others: tuple[str, ...]
    """One name, or the names of equal stretches of the native weight's rows."""
    flat: bool = False
    """The other layout stores this 1x1 convolution as a matrix."""


def rename(native: str, other: str, *, flat: bool = False) -> Rule:
    return Rule(native, (other,), flat)


def split(native: str, *, into: Iterable[str]) -> Rule:
    return Rule(native, tuple(into))


class Layout:
    """How one way of naming a model differs from ours. Names that no rule matches are the same in both."""

    def __init__(self, name: str, *rules: Rule) -> None:
        self.name, self._rules = name, rules

    def _forward(self, native: str) -> tuple[list[str], bool]:
        for rule in self._rules:
            if (fields := _match(rule.native, native)) is not None:
                return [other.format(**fields) for other in rule.others], rule.flat
        return [native], False

    def _backward(self, name: str) -> tuple[Rule, dict[str, str], int] | None:
        for rule in self._rules:
            for position, other in enumerate(rule.others):
                if (fields := _match(other, name)) is not None:
                    return rule, fields, position
        return None

    def names(self, native: str) -> list[str]:
        return self._forward(native)[0]

    def native_name(self, name: str) -> str | None:
        """Our name for a name that is peculiar to this layout."""
        found = self._backward(name)
        return found[0].native.format(**found[1]) if found else None

    def from_native(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        result = {}
        for native, weight in weights.items():
            names, flat = self._forward(native)
            rows = weight.rows // len(names)
            for position, name in enumerate(names):
                piece = weight.slice(position * rows, (position + 1) * rows) if len(names) > 1 else weight
                result[name] = piece.part(0, piece.shape[:2]) if flat else piece
        return result

    def to_native(self, source: str, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        found: dict[str, dict[str, Weight]] = {}
        needed: dict[str, list[str]] = {}
        for name, weight in weights.items():
            native = name
            if match := self._backward(name):
                rule, fields, _ = match
                native = rule.native.format(**fields)
                needed[native] = [other.format(**fields) for other in rule.others]
                if rule.flat and len(weight.shape) == 2:
                    weight = weight.part(0, (*weight.shape, 1, 1))
            found.setdefault(native, {})[name] = weight
        return {native: _join(source, pieces, needed.get(native, [native])) for native, pieces in found.items()}


def _join(source: str, pieces: Mapping[str, Weight], names: list[str]) -> Weight:
    if twins := [name for name in pieces if name not in names]:
        raise WeightloomError(
            f"{source} holds one weight twice, as {first_few(twins)} and as "
            f"{first_few(n for n in pieces if n in names)}. "
            "Export it again in one layout."
        )
    if missing := [name for name in names if name not in pieces]:
        raise WeightloomError(f"{source} is missing {first_few(missing)}. {NOT_AS_PUBLISHED}")
    if len(names) == 1:
        return pieces[names[0]]
    if len({pieces[name].shape for name in names}) > 1 or not pieces[names[0]].shape:
        shapes = first_few(f"{name} {list(pieces[name].shape)}" for name in names)
        raise WeightloomError(f"{source} has shapes that should be equal: {shapes}. {NOT_AS_PUBLISHED}")
    return stack([pieces[name] for name in names])


NATIVE = Layout("native")
