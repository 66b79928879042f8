"""The nodes that draw each cell: copies of those that an axis changes, wired to the workflow's own for the rest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...core.errors import WeightloomError
from ..prompts import Node, Prompt, is_link, links_of, upstream_of
from .axes import Axis, applied_together
from .node_classes import (
    bounds_a_loop,
    draws,
    is_ours,
    is_output_node,
    loads,
    only_saves_or_shows,
    takes_any_input,
    title_of,
)

COMPARE = "WeightloomCompare"
Link = list[Any]
Output = tuple[str, int]
"""A node's id and one of its slots."""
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
        self._bypasses: dict[Output, Output] = {}
        for node_id in self._varied:
            _check_copyable(prompt[node_id])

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

    def possible_bypasses(self) -> list[tuple[Output, Output]]:
        """Each output of a node that only saves or shows, with what that node is given.

        The workflow runs such a node in any case, and that run shows which output is its input.
        """
        taken = [(self._image[0], self._image[1])]
        for node_id in self._varied:
            taken += links_of(self._prompt[node_id])
        pairs = []
        for output in dict.fromkeys(taken):
            node_id = output[0]
            if node_id not in self._varied or any(axis.node_id == node_id for axis in self.axes):
                continue
            varied_inputs = {link for link in links_of(self._prompt[node_id]) if link[0] in self._varied}
            if len(varied_inputs) == 1 and only_saves_or_shows(self._prompt[node_id]):
                pairs.append((output, varied_inputs.pop()))
        return pairs

    def bypass(self, output: Output, source: Output) -> None:
        """Have the cells take `source` in place of `output`, which has been seen to be the same object."""
        self._bypasses[output] = source

    def output_nodes(self) -> list[Node]:
        """The output nodes that run for each cell."""
        first_cell = self.graph_at((0,) * len(self.axes))
        nodes = []
        for copy in first_cell.nodes.values():
            original = self._prompt[copy["override_display_id"]]
            if is_output_node(original):
                nodes.append(original)
        return nodes

    def graph_at(self, position: Position) -> CellGraph:
        copies = {self._copy_id(node_id, position): self._copy(node_id, position) for node_id in self._varied}
        image = self._link(self._image, position)
        needed = upstream_of(copies, [image[0]])  # a bypassed node's copy is not
        return CellGraph({node_id: copies[node_id] for node_id in needed}, image)

    def inputs_at(self, node_id: str, position: Position) -> dict[str, Any]:
        """A node's inputs with a cell's values in them."""
        choices = []
        for axis, index in zip(self.axes, position, strict=True):
            if axis.node_id == node_id:
                choices.append((axis, axis.values[index]))
        return applied_together(self._prompt[node_id]["inputs"], choices)

    def _copy_id(self, node_id: str, position: Position) -> str:
        values = "".join(f"{self.axes[index].name}{position[index]}" for index in sorted(self._varied[node_id]))
        return f"{self._compare_id}.{values}.{node_id}"

    def _copy(self, node_id: str, position: Position) -> dict[str, Any]:
        inputs = self.inputs_at(node_id, position)
        for name, value in inputs.items():
            if is_link(value):
                inputs[name] = self._link(value, position)
        if node_id in self._marked:
            inputs[_MARK] = True
        return {"class_type": self._prompt[node_id]["class_type"], "inputs": inputs, "override_display_id": node_id}

    @cached_property
    def _marked(self) -> set[str]:
        """The nodes whose copies get an input that they never see.

        It keeps the result of an ordinary run, whose time and warnings were not noted, from standing in for theirs.
        """
        marked = set()
        for node_id in self._varied:
            node = self._prompt[node_id]
            if (draws(node) or is_ours(node)) and not takes_any_input(node):
                marked.add(node_id)
        return marked

    def _link(self, link: Link, position: Position) -> Link:
        """Where a cell takes this output from."""
        node_id, slot = link
        while (node_id, slot) in self._bypasses:
            node_id, slot = self._bypasses[node_id, slot]
        if node_id not in self._varied:
            return [node_id, slot]
        return [self._copy_id(node_id, position), slot]


def _check_copyable(node: Node) -> None:
    if node["class_type"] == COMPARE:
        raise WeightloomError("Compare cannot vary what leads to another Compare. Use one, with both Across and Down.")
    if bounds_a_loop(node):
        raise WeightloomError(
            f"Compare cannot vary what leads to {title_of(node)}, since ComfyUI lets no node repeat one of its loops. "
            "Vary something after the loop, or take the picture from before it."
        )
