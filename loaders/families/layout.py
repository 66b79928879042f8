"""Key maps as data, anchored to whole names and usable in both directions.

In a rule, {i} and {j} stand for numbers, {param} for the last part of a name, and any other
{word} for one or more parts.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ..core.errors import OtherKindError, WeightloomError
from ..core.weights import Weight
from ..core.wording import first_few
from ..quant.quantised import stack

_PLACEHOLDERS = {"i": "[0-9]+", "j": "[0-9]+", "param": "[^.]+"}


def not_as_published(problem: str) -> OtherKindError:
    """The error for a file whose tensors are not those of the family that it looks like."""
    cause = f"{problem}. The file is intact, so it is a variant that Weightloom does not know, or was exported wrongly."
    return OtherKindError(cause, "Use the node that the page it came from names, or export it again.")


class _Compiled(NamedTuple):
    literal: str
    """The pattern's longest literal, which rules most names out cheaply."""
    regex: re.Pattern[str]


@cache
def _compile(pattern: str) -> _Compiled:
    pieces = re.split(r"\{(\w+)\}", pattern)  # literals and placeholders by turns, with a literal at each end
    literals = pieces[::2]
    placeholders = pieces[1::2]
    regex = re.escape(literals[0])
    for placeholder, literal in zip(placeholders, literals[1:], strict=True):
        stands_for = _PLACEHOLDERS.get(placeholder, ".+")
        regex += f"(?P<{placeholder}>{stands_for}){re.escape(literal)}"
    return _Compiled(max(literals, key=len), re.compile(regex))


def _match(pattern: str, name: str) -> dict[str, str] | None:
    """Return what each placeholder stands for in a name, or None if the name does not fit the pattern."""
    literal, regex = _compile(pattern)
    if literal not in name:
        return None
    match = regex.fullmatch(name)
    return match.groupdict() if match else None


@dataclass(frozen=True)
class Rule:
    """What another layout calls the weights that fit one pattern."""

    native: str
    others: tuple[str, ...]
    """One name, or the names of equal stretches of the native weight's rows."""
    flat: bool = False
    """The other layout stores this 1x1 convolution as a matrix."""


def rename(native: str, other: str, *, flat: bool = False) -> Rule:
    return Rule(native, (other,), flat)


def rename_each(native: str, other: str, layers: Mapping[str, str]) -> list[Rule]:
    """Return a rule for each native and other name in `layers`, which take the place of the * in the patterns."""
    return [
        rename(native.replace("*", native_layer), other.replace("*", other_layer))
        for native_layer, other_layer in layers.items()
    ]


def split(native: str, *, into: Iterable[str]) -> Rule:
    """Return the rule for a fused weight that the other layout keeps in equal pieces."""
    return Rule(native, tuple(into))


class _Match(NamedTuple):
    """A rule that fits a name, and what its placeholders stand for there."""

    rule: Rule
    fields: dict[str, str]

    def native_name(self) -> str:
        return self.rule.native.format(**self.fields)

    def other_names(self) -> list[str]:
        return [other.format(**self.fields) for other in self.rule.others]


class Layout:
    """How one way of naming a model differs from ours. Names that no rule matches are the same in both."""

    def __init__(self, name: str, *rules: Rule) -> None:
        self.name = name
        self._rules = rules

    def _match_native(self, native: str) -> _Match | None:
        for rule in self._rules:
            fields = _match(rule.native, native)
            if fields is not None:
                return _Match(rule, fields)
        return None

    def _match_other(self, name: str) -> _Match | None:
        for rule in self._rules:
            for other in rule.others:
                fields = _match(other, name)
                if fields is not None:
                    return _Match(rule, fields)
        return None

    def names(self, native: str) -> list[str]:
        """Return this layout's name for one of our weights, or its names for the pieces."""
        match = self._match_native(native)
        return match.other_names() if match else [native]

    def native_name(self, name: str) -> str | None:
        """Return our name for a name that is peculiar to this layout, and None for any other."""
        match = self._match_other(name)
        return match.native_name() if match else None

    def from_native(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Rename our weights to this layout, splitting and flattening those that it stores so."""
        result = {}
        for native, weight in weights.items():
            match = self._match_native(native)
            if match is None:
                result[native] = weight
                continue
            names = match.other_names()
            for name, piece in zip(names, _split_rows(weight, len(names)), strict=True):
                result[name] = piece.part(0, piece.shape[:2]) if match.rule.flat else piece
        return result

    def to_native(self, source: str, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Rename this layout's weights to ours, joining those that it keeps in pieces."""
        pieces_of: dict[str, dict[str, Weight]] = {}
        needed_names: dict[str, list[str]] = {}
        for name, weight in weights.items():
            native = name
            match = self._match_other(name)
            if match:
                native = match.native_name()
                needed_names[native] = match.other_names()
                if match.rule.flat and len(weight.shape) == 2:
                    weight = weight.part(0, (*weight.shape, 1, 1))
            pieces_of.setdefault(native, {})[name] = weight

        result = {}
        for native, pieces in pieces_of.items():
            names = needed_names.get(native, [native])
            _refuse_wrong_pieces(source, pieces, names)
            result[native] = _join(source, pieces, names)
        return result


def _split_rows(weight: Weight, count: int) -> list[Weight]:
    if count == 1:
        return [weight]
    rows = weight.rows // count
    return [weight.slice(index * rows, (index + 1) * rows) for index in range(count)]


def _refuse_wrong_pieces(source: str, pieces: Mapping[str, Weight], names: list[str]) -> None:
    """Refuse a weight unless its pieces have just these names."""
    duplicates = [name for name in pieces if name not in names]
    if duplicates:
        originals = [name for name in pieces if name in names]
        raise WeightloomError(
            f"{source} holds one weight twice, as {first_few(duplicates)} and as {first_few(originals)}. "
            "Export it again in one layout."
        )
    missing = [name for name in names if name not in pieces]
    if missing:
        raise not_as_published(f"{source} is missing {first_few(missing)}")


def _join(source: str, pieces: Mapping[str, Weight], names: list[str]) -> Weight:
    """Stack a weight's pieces in the order of `names`."""
    first = pieces[names[0]]
    if len(names) == 1:
        return first
    if not first.shape or any(pieces[name].shape != first.shape for name in names):
        shapes = first_few(f"{name} {list(pieces[name].shape)}" for name in names)
        raise not_as_published(f"{source} has shapes that should be equal: {shapes}")
    return stack([pieces[name] for name in names])


NATIVE = Layout("native")
