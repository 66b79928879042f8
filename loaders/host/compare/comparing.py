"""One run of a Compare node: its cells as they are drawn, and what it shows of them."""

from __future__ import annotations

import json
import uuid
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ...core.checksum import checksum
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.wording import counted
from ..api import host
from ..loading.residency import release_models_of
from ..prompts import Prompt, is_link, signatures_of, upstream_of
from .axes import Axis
from .cells import CellGraph, Cells, Link, Position
from .findings import Drawn, labels_at, report_identical, report_warnings
from .freshness import watch_files
from .grid import Tile, as_batch, as_image, as_picture, distance, draw_grid, strip_columns
from .labels import labels_of, title_of_axis
from .measuring import Measurement, measure
from .node_classes import declared_inputs, loads, title_of

_FOLDER = "weightloom"
_THUMBNAIL_SIDE = 768
_SHOW_LOADING_FROM = 0.5  # seconds


@dataclass(frozen=True)
class Result:
    """A finished comparison."""

    grid: torch.Tensor
    cells: torch.Tensor
    shown: dict[str, Any]
    """Its report."""


class Comparison:
    """The cells of one Compare node. `start_cell` and `finish_cell` take turns, until all are drawn."""

    def __init__(
        self, prompt: Prompt, compare_id: str, axes: Sequence[Axis], image: Link, *, wants_cells: bool
    ) -> None:
        self.compare_id = compare_id
        self.name = uuid.uuid4().hex
        self.cells = Cells(prompt, compare_id, axes, image)
        self.order = self.cells.in_drawing_order()
        self._prompt = prompt
        self._axes = axes
        self._wants_cells = wants_cells
        self._labels = [labels_of(axis, prompt[axis.node_id]) for axis in axes]
        self._titles = [title_of_axis(axis, prompt[axis.node_id]) for axis in axes]
        self._seeds = _seeds(prompt, image[0])
        self._watch_token = watch_files(self.cells, prompt, image)
        self._bar = host("comfy.utils:ProgressBar")(len(self.order), node_id=compare_id)
        self._notices = Report()

        self._drawn: dict[Position, Drawn] = {}
        self._images: dict[Position, Image.Image] = {}
        self._pictures: dict[Position, list[torch.Tensor]] = {}
        """The first cell's, and the others' too if the cells output is wanted."""
        self._loading: list[Measurement] = []
        """Of the nodes that load, in the cell that is being drawn."""
        self._drawing: list[Measurement] = []
        """Of its other nodes."""

    @property
    def position(self) -> Position:
        """Of the cell that is drawn next."""
        return self.order[len(self._drawn)]

    @property
    def label(self) -> str:
        """The same cell's."""
        return ", ".join(labels_at(self._labels, self.position))

    @property
    def report_file(self) -> dict[str, str]:
        """Where the report will be once every cell is drawn."""
        return self._temporary_file("report.json")

    def start_cell(self) -> CellGraph:
        """Return the nodes that draw the next cell."""
        if not self._drawn:
            for node in self.cells.output_nodes():
                self._notices.warn(f"{title_of(node)} runs for every cell. If it saves files, it saves each cell's.")
        previous = next(reversed(self._drawn), None)
        release_models_of(self.cells.nodes_that_differ(self.position, previous))
        cell = self.cells.graph_at(self.position)
        signatures = signatures_of(ChainMap(cell.nodes, self._prompt), cell.nodes)  # type: ignore[arg-type]
        measurements = measure({node_id: signatures[node_id] for node_id in cell.nodes})
        self._loading, self._drawing = [], []
        for node_id, node in cell.nodes.items():
            if loads(node):
                self._loading.append(measurements[node_id])
            else:
                self._drawing.append(measurements[node_id])
        return cell

    def finish_cell(self, batches: Sequence[torch.Tensor]) -> None:
        """Keep the pictures of the cell that has just been drawn."""
        position = self.position
        pictures: list[torch.Tensor] = []
        for batch in batches:
            pictures += batch.cpu().unbind()
        if not pictures:
            raise WeightloomError(f"No picture came for {self.label}. Leave that value out.")
        if self._wants_cells or not self._drawn:
            self._pictures[position] = pictures
        if len(pictures) > 1:
            self._notices.note("The grid shows the first picture of each batch. The cells output has them all.")
        first = self._pictures[self.order[0]][0]
        if pictures[0].shape[:2] != first.shape[:2]:
            self._notices.note("The cells differ in size, so the cells output fills out the smaller ones with black.")

        warnings = []
        for measurement in (*self._loading, *self._drawing):
            warnings += measurement.warnings
        self._drawn[position] = Drawn(
            seconds=sum(one.seconds for one in self._drawing),
            loading_seconds=sum(one.seconds for one in self._loading),
            distance=distance(pictures[0], first),
            warnings=warnings,
            checksums=tuple(map(checksum, pictures)),
        )
        self._images[position] = as_image(pictures[0])
        thumbnail = self._images[position].copy()
        thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        thumbnail.save(_path_of(self._file_of(position)), compress_level=1)
        self._bar.update_absolute(len(self._drawn))

    def finish(self) -> Result:
        """Draw the labelled grid, and write it and the report into the host's temporary folder."""
        tiles, pictures = [], []
        for position in self.cells.row_by_row():
            tiles.append(Tile(self._images[position], labels_at(self._labels, position), self._captions(position)))
            pictures += self._pictures.get(position, [])
        image = draw_grid(tiles, self._columns)
        image.save(_path_of(self._temporary_file("grid.png")), compress_level=1)
        grid = as_picture(image)[None]

        report_identical(self._drawn, self._axes, self._labels, self._prompt, self._notices)
        shown = self.shown()
        _path_of(self.report_file).write_text(json.dumps(shown), "utf-8")
        return Result(grid, as_batch(pictures) if self._wants_cells else grid[:0], shown)

    def shown(self) -> dict[str, Any]:
        """Return the report and the cells so far, as JSON data."""
        positions = self.cells.row_by_row()
        is_finished = len(self._drawn) == len(positions)
        count = counted(len(positions), "cell")
        if not is_finished:
            count = f"{len(self._drawn)} of {count}"
        report = Report(" · ".join([count, *self._titles]))
        report.take_over(self._notices)
        report_warnings(self._drawn, self._labels, report)
        comparison = {
            "axes": [axis.target for axis in self._axes],
            "seeds": self._seeds,
            "columns": self._columns,
            "cells": [self._cell_as_json(position) for position in positions],
            "drawing": None if is_finished else positions.index(self.position),
            "grid": self._temporary_file("grid.png") if is_finished else None,
        }
        return {**report.as_dict(), "watch": self._watch_token, "comparison": comparison}

    @property
    def _columns(self) -> int:
        count = len(self._axes[0].values)
        return count if len(self._axes) == 2 else strip_columns(count)

    def _temporary_file(self, ending: str) -> dict[str, str]:
        """A file in the host's temporary folder, as its /view route takes it."""
        return {"filename": f"{self.name}_{ending}", "subfolder": _FOLDER, "type": "temp"}

    def _file_of(self, position: Position) -> dict[str, str]:
        return self._temporary_file("_".join(map(str, position)) + ".png")

    def _captions(self, position: Position) -> list[str]:
        drawn = self._drawn[position]
        time = f"{drawn.seconds:.1f} s"
        if drawn.loading_seconds >= _SHOW_LOADING_FROM:
            time += f" + {drawn.loading_seconds:.1f} s to load"
        if position == self.order[0]:
            return [time, "the first"]
        if drawn.checksums == self._drawn[self.order[0]].checksums:
            return [time, "the same as the first"]
        if drawn.distance is None:
            return [time, "another size"]
        return [time, f"{drawn.distance:.2%} from the first"]

    def _cell_as_json(self, position: Position) -> dict[str, Any]:
        values = [axis.values[index] for axis, index in zip(self._axes, position, strict=True)]
        cell: dict[str, Any] = {"values": values, "labels": labels_at(self._labels, position)}
        if position in self._drawn:
            cell["seconds"] = self._drawn[position].seconds
            cell["loading_seconds"] = self._drawn[position].loading_seconds
            cell["distance"] = self._drawn[position].distance
            cell["captions"] = self._captions(position)
            cell["picture"] = self._file_of(position)
        return cell


def _path_of(file: dict[str, str]) -> Path:
    folder = Path(host("folder_paths:get_temp_directory")(), file["subfolder"])
    folder.mkdir(parents=True, exist_ok=True)
    return folder / file["filename"]


def _seeds(prompt: Prompt, image_node: str) -> list[dict[str, Any]]:
    """The inputs that the browser may change after each run, so that a click on a cell can put them back."""
    seeds = []
    for node_id in upstream_of(prompt, [image_node]):
        declared = declared_inputs(prompt[node_id])
        for name, value in prompt[node_id]["inputs"].items():
            has_control = name in declared and declared[name].options.get("control_after_generate")
            if (has_control or name.endswith("seed")) and not is_link(value):
                seeds.append({"node": node_id, "input": name, "value": value})
    return seeds
