"""One run of a Compare node.

The host draws the cells. Compare adds one cell's nodes to the running workflow, and after them a copy of itself, a
step. That takes the picture and adds the next cell's, so that only one cell's model is needed at a time.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.wording import counted
from ..api import host
from ..graph import running_graph
from ..loading.residency import release_models_of
from ..prompts import Prompt, is_link, upstream_of
from .axes import Axis
from .cells import COMPARE, Cells, Link, Position
from .grid import Tile, as_batch, as_image, as_picture, distance, draw_grid, strip_columns
from .measuring import measurement_of, start_timing
from .node_classes import declared_inputs, loads, title_of

_FOLDER = "weightloom"
_THUMBNAIL_SIDE = 768
_SHOW_LOADING_FROM = 0.5  # seconds

_by_step: WeakKeyDictionary[Any, dict[str, Comparison]] = WeakKeyDictionary()
"""For the running workflow, the comparison that each waiting step belongs to."""


@dataclass(frozen=True)
class _Drawn:
    """A finished cell."""

    pictures: list[torch.Tensor]
    seconds: float
    loading_seconds: float
    distance: float | None
    """From the first cell. None if their sizes differ."""
    warnings: list[str]


def comparison_at(step_id: str | None) -> Comparison | None:
    """The comparison that a node is a step of. None for a Compare node of the workflow itself."""
    graph = running_graph()
    return None if graph is None else _by_step.get(graph, {}).get(str(step_id))


class Comparison:
    """The cells of one Compare node, as they are drawn."""

    def __init__(self, prompt: Prompt, compare_id: str, axes: Sequence[Axis], image: Link) -> None:
        self.shown: dict[str, Any] = {}
        """The node's report and its cells so far. The host keeps this very object as the node's output."""
        self._compare_id = compare_id
        self._axes = axes
        self._titles = [_title(axis, prompt) for axis in axes]
        self._seeds = _seeds(prompt, image[0])
        self._cells = Cells(prompt, compare_id, axes, image)
        self._order = self._cells.in_drawing_order()
        self._drawn: dict[Position, _Drawn] = {}
        self._name = uuid.uuid4().hex
        self._bar = host("comfy.utils:ProgressBar")(len(self._order), node_id=compare_id)
        self._show()
        start_timing()

    @property
    def is_finished(self) -> bool:
        return len(self._drawn) == len(self._order)

    @property
    def grid_file(self) -> dict[str, str]:
        return self._temporary_file("grid")

    def next_step(self) -> tuple[str, dict[str, Any]]:
        """Return the id of the next step, and the nodes to add for it."""
        graph = running_graph()
        position = self._order[len(self._drawn)]
        release_models_of(self._cells.nodes_that_differ(position, next(reversed(self._drawn), None)))
        cell = self._cells.graph_at(position)
        nodes = {node_id: node for node_id, node in cell.nodes.items() if not graph.has_node(node_id)}
        step_id = f"{self._compare_id}.step{len(self._drawn)}"
        never_cached = f"{self._name} {len(self._drawn)}"
        nodes[step_id] = {"class_type": COMPARE, "inputs": {"image": cell.image, "x": never_cached}}
        _by_step[graph] = {**_by_step.get(graph, {}), step_id: self}
        return step_id, nodes

    def take(self, step_id: str, batches: Sequence[torch.Tensor]) -> None:
        """Keep the pictures of the cell that has just been drawn."""
        graph = running_graph()
        del _by_step[graph][step_id]
        position = self._order[len(self._drawn)]
        pictures = [picture.cpu() for batch in batches for picture in batch]
        if not pictures:
            raise WeightloomError(f"No picture came for {self._label(position)}. Leave that value out.")
        seconds = {True: 0.0, False: 0.0}  # by whether a node loads
        warnings = []
        for node_id, node in self._cells.graph_at(position).nodes.items():
            measurement = measurement_of(graph, node_id)
            seconds[loads(node)] += measurement.seconds
            warnings += measurement.warnings
        first = self._drawn[self._order[0]].pictures if self._drawn else pictures
        apart = distance(pictures[0], first[0])
        self._drawn[position] = _Drawn(pictures, seconds[False], seconds[True], apart, warnings)

        thumbnail = as_image(pictures[0])
        thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        thumbnail.save(_path_of(self._temporary_file(position)), compress_level=1)
        self._show()
        self._bar.update_absolute(len(self._drawn))

    def outputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the labelled grid, and every cell's pictures as one batch."""
        tiles, pictures = [], []
        for position in self._cells.row_by_row():
            pictures += self._drawn[position].pictures
            image = as_image(self._drawn[position].pictures[0])
            tiles.append(Tile(image, self._labels(position), self._captions(position)))
        grid = draw_grid(tiles, self._columns)
        grid.save(_path_of(self.grid_file), compress_level=1)
        return as_picture(grid)[None], as_batch(pictures)

    @property
    def _columns(self) -> int:
        count = len(self._axes[0].values)
        return count if len(self._axes) == 2 else strip_columns(count)

    def _temporary_file(self, part: Position | str) -> dict[str, str]:
        """A picture in the host's temporary folder, as its /view route takes it."""
        ending = "_".join(map(str, part)) if isinstance(part, tuple) else part
        return {"filename": f"{self._name}_{ending}.png", "subfolder": _FOLDER, "type": "temp"}

    def _labels(self, position: Position) -> list[str]:
        return [axis.label(axis.values[index]) for axis, index in zip(self._axes, position, strict=True)]

    def _label(self, position: Position) -> str:
        return ", ".join(self._labels(position))

    def _describe(self, positions: Sequence[Position]) -> str:
        """Name some of the drawn cells, by the values of one axis if those say which."""
        for number, axis in enumerate(self._axes):
            indices = sorted({position[number] for position in positions})
            if sum(position[number] in indices for position in self._drawn) == len(positions):
                return "; ".join(axis.label(axis.values[index]) for index in indices)
        return "; ".join(map(self._label, positions))

    def _captions(self, position: Position) -> list[str]:
        drawn = self._drawn[position]
        time = f"{drawn.seconds:.1f} s"
        if drawn.loading_seconds >= _SHOW_LOADING_FROM:
            time += f" + {drawn.loading_seconds:.1f} s to load"
        if position == self._order[0]:
            return [time, "the first"]
        return [time, "another size" if drawn.distance is None else f"{drawn.distance:.2%} from the first"]

    def _show(self) -> None:
        earlier = self.shown.get("comparison", {}).get("cells", [{}] * len(self._order))
        cells = []
        for position, cell in zip(self._cells.row_by_row(), earlier, strict=True):
            cells.append(cell if "picture" in cell else self._cell_as_json(position))
        comparison = {
            "axes": [axis.target for axis in self._axes],
            "seeds": self._seeds,
            "columns": self._columns,
            "cells": cells,
            "grid": self.grid_file if self.is_finished else None,
        }
        self.shown.update(self._report().as_dict(), comparison=comparison)

    def _cell_as_json(self, position: Position) -> dict[str, Any]:
        values = [axis.values[index] for axis, index in zip(self._axes, position, strict=True)]
        cell: dict[str, Any] = {"values": values, "labels": self._labels(position)}
        if position in self._drawn:
            cell["seconds"] = self._drawn[position].seconds
            cell["loading_seconds"] = self._drawn[position].loading_seconds
            cell["distance"] = self._drawn[position].distance
            cell["captions"] = self._captions(position)
            cell["picture"] = self._temporary_file(position)
        return cell

    def _report(self) -> Report:
        count = counted(len(self._order), "cell")
        if not self.is_finished:
            count = f"{len(self._drawn)} of {count}"
        report = Report(" · ".join([count, *self._titles]))
        positions_by_warning: dict[str, list[Position]] = {}
        for position, drawn in self._drawn.items():
            for warning in drawn.warnings:
                positions_by_warning.setdefault(warning, []).append(position)
        for warning, positions in positions_by_warning.items():
            if len(positions) == len(self._drawn):
                report.warn(warning)
            else:
                report.warn(f"{warning} (With {self._describe(positions)}.)")
        if any(len(drawn.pictures) > 1 for drawn in self._drawn.values()):
            report.note("The grid shows the first picture of each batch. The cells output has them all.")
        if len({drawn.pictures[0].shape[:2] for drawn in self._drawn.values()}) > 1:
            report.note("The cells differ in size, so in the cells output the smaller ones are filled out with black.")
        return report


def _path_of(file: dict[str, str]) -> Path:
    folder = Path(host("folder_paths:get_temp_directory")(), file["subfolder"])
    folder.mkdir(parents=True, exist_ok=True)
    return folder / file["filename"]


def _title(axis: Axis, prompt: Prompt) -> str:
    node = prompt[axis.node_id]
    if axis.row is None:
        return f"{axis.input_name} of {title_of(node)}"
    return f"{axis.field} of {axis.label(axis.rows_in(node['inputs'])[axis.row]['name'])}"


def _seeds(prompt: Prompt, image_node: str) -> list[dict[str, Any]]:
    """The inputs that the browser may change after each run, so that a click on a cell can put them back."""
    seeds = []
    for node_id in upstream_of(prompt, [image_node]):
        for name, declared in declared_inputs(prompt[node_id]).items():
            value = prompt[node_id]["inputs"].get(name)
            may_change = declared.options.get("control_after_generate", name in ("seed", "noise_seed"))
            if may_change and value is not None and not is_link(value):
                seeds.append({"node": node_id, "input": name, "value": value})
    return seeds
