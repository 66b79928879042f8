"""An axis of Compare: one input of an earlier node, and the values to try in it."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...core.errors import WeightloomError
from ...core.wording import first_few, size_text
from ...files.container import SUFFIXES, parse_any_json

MAX_CELLS = 100
Value = str | int | float | bool
_MAX_LENGTH = 1_000_000
_FIELDS = ("node", "input", "values", "row", "field")
_EXAMPLE = '{"node": "3", "input": "ratio", "values": [0, 0.5, 1]}'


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
    """Which of that row's settings."""

    @property
    def target(self) -> dict[str, Any]:
        """What it varies, as in its JSON."""
        target: dict[str, Any] = {"node": self.node_id, "input": self.input_name}
        if self.row is not None:
            target |= {"row": self.row, "field": self.field}
        return target

    def refusal(self, cause: str) -> WeightloomError:
        return WeightloomError(f"Compare's {self.name} {cause}.")

    def rows_in(self, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The rows of a LoRAs node with these inputs."""
        rows: list[dict[str, Any]] = json.loads(inputs[self.input_name].lstrip("\ufeff").strip() or "[]")
        return rows

    def applied(self, inputs: Mapping[str, Any], value: Value) -> dict[str, Any]:
        """Return a node's inputs with this value in them."""
        if self.row is None:
            return {**inputs, self.input_name: value}
        rows = self.rows_in(inputs)
        if self.field == "name" and value != rows[self.row]["name"]:
            rows[self.row].pop("trigger_words", None)  # they were the other LoRA's
        rows[self.row][str(self.field)] = value
        return {**inputs, self.input_name: json.dumps(rows, ensure_ascii=False, separators=(",", ":"))}

    def label(self, value: Value) -> str:
        """What stands over a cell with this value."""
        if isinstance(value, str) and value.lower().endswith(SUFFIXES):
            return value.replace("\\", "/").rpartition(".")[0]
        if isinstance(value, bool):
            shown = "on" if value else "off"
        elif isinstance(value, float):
            shown = f"{value:.10g}"
        else:
            shown = " ".join(str(value).split()) or "(empty)"
        return f"{self.field or self.input_name}: {shown}"


def read_axes(x: str, y: str) -> list[Axis]:
    """Parse the axes that are not empty. It needs no workflow."""
    axes = []
    for name, given in (("x", x), ("y", y)):
        text = given.lstrip("\ufeff").strip()
        if len(text) > _MAX_LENGTH:
            raise WeightloomError(f"Compare's {name} is over the limit of {size_text(_MAX_LENGTH)}. Use fewer values.")
        try:
            if text:
                axes.append(_read_axis(name, parse_any_json(text)))
        except ValueError as error:
            raise WeightloomError(
                f"Compare's {name} cannot be read ({error}). It should look like {_EXAMPLE}."
            ) from None
    cells = math.prod(len(axis.values) for axis in axes)
    if cells > MAX_CELLS:
        raise WeightloomError(f"Compare would draw {cells:,} cells, over the limit of {MAX_CELLS}. Use fewer values.")
    return axes


def _read_axis(name: str, fields: object) -> Axis:
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    unknown = [repr(key) for key in fields if key not in _FIELDS]
    if unknown:
        raise ValueError(f"{first_few(unknown)} means nothing here")
    if type(fields.get("node")) not in (str, int) or not isinstance(fields.get("input"), str):
        raise ValueError("it needs a node and an input")
    values = fields.get("values")
    if not isinstance(values, list) or not all(_is_value(value) for value in values):
        raise ValueError("its values are not a list of numbers or texts")
    if not values:
        raise WeightloomError(f"Compare's {name} has no values to try. Give it some, or set it to nothing.")
    row, field = fields.get("row"), fields.get("field")
    if (type(row), type(field)) not in ((int, str), (type(None), type(None))):
        raise ValueError("a row's number and a field's name go together")
    return Axis(name, str(fields["node"]), fields["input"], tuple(values), row, field)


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
