"""The nodes that draw each cell: copies of those that an axis changes, wired to the workflow's own for the rest."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core.errors import WeightloomError
from ..prompts import Node, Prompt, is_link, links_of, upstream_of
from .axes import Axis
from .node_classes import draws, is_output_node, loads, output_types, takes_any_input, title_of

COMPARE = "WeightloomCompare"
Link = list[Any]
Position = tuple[int, ...]
"""Which of each axis's values a cell has."""
_MARK = "weightloom_cell"


@dataclass(frozen=True)
class CellGraph:
    """What it takes to draw one cell."""

    nodes: dict[str, dict[str, Any]]
    """Its copies, by id. Cells that agree on all that a copy depends on give it the same id."""
    image: Link


class Cells:
    """Plans the cells of one Compare node."""

    def __init__(self, prompt: Prompt, compare_id: str, axes: Sequence[Axis], image: Link) -> None:
        self.axes = axes
        self._prompt = prompt
        self._compare_id = compare_id
        self._image = image
        self._varied = self._axes_by_node()
        self.graph_at((0,) * len(axes))  # which raises if a node cannot be copied

    def _axes_by_node(self) -> dict[str, set[int]]:
        """For each node that an axis changes, the indices of those that do. A node comes after its sources."""
        varied: dict[str, set[int]] = {}
        for node_id in upstream_of(self._prompt, [self._image[0]]):
            indices = {index for index, axis in enumerate(self.axes) if axis.node_id == node_id}
            for source, _ in links_of(self._prompt[node_id]):
                indices |= varied.get(source, set())
            if indices:
                varied[node_id] = indices
        return varied

    def row_by_row(self) -> list[Position]:
        """Every cell, with x changing fastest."""
        ranges = [range(len(axis.values)) for axis in reversed(self.axes)]
        return [position[::-1] for position in itertools.product(*ranges)]

    def in_drawing_order(self) -> list[Position]:
        """Every cell, with the axis that loads most changing least. The other goes back and forth."""
        if len(self.axes) == 1:
            return self.row_by_row()
        inner, outer = sorted((0, 1), key=self._cost_of_changing)

        def rank(position: Position) -> tuple[int, int]:
            direction = -1 if position[outer] % 2 else 1
            return position[outer], direction * position[inner]

        return sorted(self.row_by_row(), key=rank)

    def _cost_of_changing(self, axis_index: int) -> tuple[int, int]:
        changed = [self._prompt[node_id] for node_id, indices in self._varied.items() if axis_index in indices]
        return sum(map(loads, changed)), len(changed)

    def nodes_that_differ(self, position: Position, earlier: Position | None) -> list[str]:
        """The workflow's nodes whose copies differ between two cells. With no earlier cell, all that are varied."""
        differing = []
        for node_id, indices in self._varied.items():
            if earlier is None or any(position[index] != earlier[index] for index in indices):
                differing.append(node_id)
        return differing

    def graph_at(self, position: Position) -> CellGraph:
        copies = {self._copy_id(node_id, position): self._copy(node_id, position) for node_id in self._varied}
        image = self._link(self._image, position)
        return CellGraph({node_id: copies[node_id] for node_id in upstream_of(copies, [image[0]])}, image)

    def _copy_id(self, node_id: str, position: Position) -> str:
        values = "".join(f"{self.axes[index].name}{position[index]}" for index in sorted(self._varied[node_id]))
        return f"{self._compare_id}.{values}.{node_id}"

    def _copy(self, node_id: str, position: Position) -> dict[str, Any]:
        node = self._prompt[node_id]
        if node["class_type"] == COMPARE:
            raise WeightloomError("Compare cannot vary what leads to another Compare. Use one, with both x and y.")
        inputs = dict(node["inputs"])
        for axis, index in zip(self.axes, position, strict=True):
            if axis.node_id == node_id:
                inputs = axis.applied(inputs, axis.values[index])
        for name, value in inputs.items():
            if is_link(value):
                inputs[name] = self._link(value, position)
        if draws(node) and not takes_any_input(node):
            # The node never sees it. It keeps a picture that an ordinary run drew, untimed, from standing in.
            inputs[_MARK] = True
        return {"class_type": node["class_type"], "inputs": inputs, "override_display_id": node_id}

    def _link(self, link: Link, position: Position) -> Link:
        """Where a cell takes this output from. It goes around nodes that save or show what passes through them."""
        node_id, slot = link
        if node_id not in self._varied:
            return link
        node = self._prompt[node_id]
        if is_output_node(node) and re.search("save|preview", node["class_type"], re.IGNORECASE):
            around = self._passed_through(node, slot)
            if around:
                return self._link(around, position)
            if re.search("save", node["class_type"], re.IGNORECASE):
                raise WeightloomError(f"{title_of(node)} would save every cell. Connect Compare before it.")
        return [self._copy_id(node_id, position), slot]

    def _passed_through(self, node: Node, slot: int) -> Link | None:
        """The input of a node that is of the same type as this output."""
        for source, source_slot in links_of(node):
            if output_types(self._prompt[source])[source_slot] == output_types(node)[slot]:
                return [source, source_slot]
        return None
