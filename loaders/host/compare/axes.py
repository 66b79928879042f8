"""An axis of Compare: one input of an earlier node, and the values to try in it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.errors import WeightloomError
from ...core.wording import first_few, size_text
from ...files.container import parse_any_json

MAX_CELLS = 100
ALL, NONE = "all", "none"
"""The values of an axis with `each` that are no row."""
Value = str | int | float | bool
_MAX_LENGTH = 1_000_000
_FIELDS = ("node", "input", "values", "row", "field", "find", "text", "each")
_BROWSER_FIELDS = ("marks", "typed", "problem", "origin", "places", "length")
"""What the panel notes in an axis for itself. `problem` is what it has found wrong."""
_EXAMPLE = '{"node": "3", "input": "ratio", "values": [0, 0.5, 1]}'
_TITLES = {"x": "Across", "y": "Down"}


@dataclass(frozen=True)
class Axis:
    """What one of Compare's `x` and `y` varies."""

    name: str
    node_id: str
    input_name: str
    values: tuple[Value, ...]
    row: int | None = None
    """Which row of a LoRAs node, from 0."""
    field: str | None = None
    """Which of that row's settings. With no row, which field of an input that is an object."""
    find: str | None = None
    """The part of a text that each value replaces."""
    text: str | None = None
    """What to look for that in, in place of the input's own text. The browser marks the places in it."""
    each: str | None = None
    """For a LoRAs node: "off" turns off one row in each cell, and "only" all but one. The values are rows."""

    @property
    def title(self) -> str:
        """What the panel calls it."""
        return _TITLES[self.name]

    @property
    def target(self) -> dict[str, Any]:
        """What it varies, as in its JSON."""
        parts = {"node": self.node_id, "input": self.input_name, "row": self.row, "field": self.field}
        parts |= {"find": self.find, "each": self.each}
        return {key: part for key, part in parts.items() if part is not None}

    def refusal(self, cause: str) -> WeightloomError:
        return _refusal(self.name, cause)

    def rows_in(self, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The rows of a LoRAs node with these inputs."""
        rows: list[dict[str, Any]] = json.loads(inputs[self.input_name].lstrip("\ufeff").strip() or "[]")
        return rows

    def applied(self, inputs: Mapping[str, Any], value: Value) -> dict[str, Any]:
        """Return a node's inputs with this value in them. An axis with `find` goes through `applied_together`."""
        if self.row is not None or self.each:
            rows = self.rows_in(inputs)
            self._set_in(rows, value)
            return {**inputs, self.input_name: json.dumps(rows, ensure_ascii=False, separators=(",", ":"))}
        if self.field is not None:
            return {**inputs, self.input_name: {**inputs[self.input_name], self.field: value}}
        return {**inputs, self.input_name: value}

    @property
    def each_row(self) -> list[int]:
        """The rows that an axis with `each` turns on and off."""
        return [value for value in self.values if isinstance(value, int)] if self.each else []

    def _is_on(self, row: int, value: Value) -> bool:
        """Whether an axis with `each` has this row on in the cell of this value."""
        if value in (ALL, NONE):
            return value == ALL
        return row == value if self.each == "only" else row != value

    def _set_in(self, rows: list[dict[str, Any]], value: Value) -> None:
        for row in self.each_row:
            rows[row]["on"] = self._is_on(row, value)
        if self.row is not None:
            if self.field == "name" and value != rows[self.row]["name"]:
                rows[self.row].pop("trigger_words", None)  # they were the other LoRA's
            rows[self.row][str(self.field)] = value


def applied_together(inputs: Mapping[str, Any], choices: Sequence[tuple[Axis, Value]]) -> dict[str, Any]:
    """Return a node's inputs with each axis's value in them.

    A text is searched in one pass, so that one axis does not replace what the other has put there.
    """
    result = dict(inputs)
    replacements: dict[str, dict[str, str]] = {}
    for axis, value in choices:
        if axis.find is None:
            result = axis.applied(result, value)
        else:
            result[axis.input_name] = axis.text or result[axis.input_name]
            replacements.setdefault(axis.input_name, {})[axis.find] = str(value)
    for name, by_part in replacements.items():
        result[name] = _replaced(result[name], by_part)
    return result


def _replaced(text: str, by_part: Mapping[str, str]) -> str:
    return re.sub("|".join(map(re.escape, by_part)), lambda found: by_part[found[0]], text)


def _refusal(name: str, cause: str) -> WeightloomError:
    return WeightloomError(f"Compare's {_TITLES[name]} {cause}.")


def read_axes(x: str, y: str) -> list[Axis]:
    """Parse the axes that are not empty. It needs no workflow."""
    axes = []
    for name, given in (("x", x), ("y", y)):
        text = given.lstrip("\ufeff").strip()
        if len(text) > _MAX_LENGTH:
            raise _refusal(name, f"is over the limit of {size_text(_MAX_LENGTH)}. Use fewer values")
        try:
            if text:
                axes.append(_read_axis(name, parse_any_json(text)))
        except ValueError as error:
            raise _refusal(name, f"cannot be read ({error}). It should look like {_EXAMPLE}") from None
    cells = math.prod(len(axis.values) for axis in axes)
    if cells > MAX_CELLS:
        raise WeightloomError(f"Compare would draw {cells:,} cells, over the limit of {MAX_CELLS}. Use fewer values.")
    return axes


def _read_axis(name: str, fields: object) -> Axis:
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    unknown = [repr(key) for key in fields if key not in (*_FIELDS, *_BROWSER_FIELDS)]
    if unknown:
        raise ValueError(f"{first_few(unknown)} means nothing here")
    if fields.get("problem"):
        raise _refusal(name, f"cannot be drawn. {str(fields['problem'])[:300].rstrip('.')}")
    if type(fields.get("node")) not in (str, int) or not isinstance(fields.get("input"), str):
        raise ValueError("it needs a node and an input")
    values = fields.get("values")
    if not isinstance(values, list) or not all(_is_value(value) for value in values):
        raise ValueError("its values are not a list of numbers or texts")
    if not values:
        raise _refusal(name, "has no values to try. Give it some, or set it to nothing")
    row, field, find = fields.get("row"), fields.get("field"), fields.get("find")
    if field is not None and not isinstance(field, str):
        raise ValueError("its field is not a name")
    if row is not None and (type(row) is not int or field is None):
        raise ValueError("a row's number and a field's name go together")
    if find is not None and (not isinstance(find, str) or field is not None):
        raise ValueError("find takes a text, and no row or field")
    if find == "":
        raise _refusal(name, "has no words to replace. Type some that are in the text")
    text, each = fields.get("text"), fields.get("each")
    if text is not None and not (isinstance(text, str) and find):
        raise ValueError("text takes a text, and goes with find")
    if each is not None and (each not in ("off", "only") or field or find):
        raise ValueError('each takes "off" or "only", and no row, field or find')
    if each and not all(type(value) is int or value in (ALL, NONE) for value in values):
        raise ValueError(f'with each, its values are the numbers of rows, "{ALL}" or "{NONE}"')
    return Axis(name, str(fields["node"]), fields["input"], tuple(values), row, field, find, text, each)


def _is_value(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def find_node(axis: Axis, compare_id: str, upstream: Collection[str]) -> str:
    """Return the id that an axis's node has in the prompt. In a subgraph that has a prefix, as in 7:3.

    It is looked for in Compare's own subgraph, then in those around that, and then in any other.
    """
    subgraphs = compare_id.split(":")[:-1]
    for depth in range(len(subgraphs), -1, -1):
        node_id = ":".join([*subgraphs[:depth], axis.node_id])
        if node_id in upstream:
            return node_id
    own_id = axis.node_id.rpartition(":")[2]
    moved = [node_id for node_id in upstream if node_id.rpartition(":")[2] == own_id]
    if len(moved) != 1:
        raise axis.refusal(
            f"varies node #{axis.node_id[:40]}, which does not lead to its image. "
            "Turn that node on and connect it, or choose something else to vary"
        )
    return moved[0]
