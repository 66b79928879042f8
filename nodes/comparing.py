"""The Compare node."""

from __future__ import annotations

import json
from typing import Any

from comfy_api.latest import io

from ..loaders.core.errors import WeightloomError
from ..loaders.core.report import Report
from ..loaders.host.compare.axes import read_axes
from ..loaders.host.compare.cells import COMPARE, Cells
from ..loaders.host.compare.checking import checked_axes
from ..loaders.host.compare.comparing import Comparison, comparison_at
from ..loaders.host.compare.grid import as_batch
from ..loaders.host.graph import prompt_being_queued, running_prompt, was_queued_in_browser
from ..loaders.host.prompts import is_link
from .common import Node, for_artists, shown


class WeightloomCompare(Node):
    ID = COMPARE
    TITLE = "Compare"
    ABOUT = "Draw your picture with several ratios, strengths or any other setting, side by side. Click the best."
    ALIASES = ("compare", "xy plot", "x/y plot", "grid", "sweep", "side by side", "block weights")
    ALWAYS_RUNS = True
    HIDDEN = (io.Hidden.unique_id,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            io.Image.Input("image", lazy=True, tooltip="Your finished picture, such as VAE Decode's."),
            io.String.Input("x", default="", tooltip="What to vary from left to right. Through the API it is JSON."),
            io.String.Input("y", default="", optional=True, tooltip="What to vary from top to bottom, if anything."),
        ]

    @classmethod
    def outputs(cls) -> list[Any]:
        return [io.Image.Output(display_name="grid"), io.Image.Output(display_name="cells")]

    @classmethod
    def define_schema(cls) -> Any:
        schema = super().define_schema()
        schema.enable_expand = True
        schema.is_input_list = True  # a cell may be a list of pictures, so every input comes as a list
        return schema

    @classmethod
    async def validate_inputs(cls, x: Any = (None,), y: Any = (None,)) -> bool | str:
        """Check the axes. One that comes through a link is None here, and is checked when it is known."""
        prompt, compare_id = prompt_being_queued(), str(cls.node_id())
        image = prompt.get(compare_id, {}).get("inputs", {}).get("image")
        try:
            axes = read_axes(x[0] or "", y[0] or "")
            if axes and is_link(image):
                Cells(prompt, compare_id, await checked_axes(axes, prompt, compare_id, image[0]), image)
        except WeightloomError as error:
            return str(error)
        return True

    @classmethod
    def check_lazy_status(cls, x: list[str], y: Any = ("",), image: object = None) -> list[str]:
        """With an axis, the picture as the workflow is set now is none of the cells, and need not be drawn."""
        return ["image"] if comparison_at(cls.node_id()) or not read_axes(x[0], y[0]) else []

    @classmethod
    async def execute(cls, image: list[Any], x: list[str], y: Any = ("",)) -> Any:  # type: ignore[override]
        node_id = str(cls.node_id())
        with for_artists():
            comparison = comparison_at(node_id)
            if comparison:
                return _step(comparison, node_id, image)
            axes = read_axes(x[0], y[0])
            if not axes:
                pictures = as_batch([picture.cpu() for batch in image for picture in batch])
                return io.NodeOutput(pictures, pictures, ui=shown(Report("Nothing to compare. Choose what to vary.")))
            prompt = running_prompt()
            link = prompt[node_id]["inputs"]["image"]
            return _start(Comparison(prompt, node_id, await checked_axes(axes, prompt, node_id, link[0]), link))


def _start(comparison: Comparison) -> Any:
    """The host takes a node's report before its cells are drawn, so it gets the object that they will fill in."""
    if was_queued_in_browser():  # whose Assets panel counts every object in a node's output as a file, but no list
        return _expanded(comparison, {"weightloom": [[comparison.shown]]})
    return _expanded(comparison, {"weightloom": [comparison.shown], "images": [comparison.grid_file]})


def _step(comparison: Comparison, step_id: str, batches: list[Any]) -> Any:
    comparison.take(step_id, batches)
    ui = {"weightloom": [json.dumps(comparison.shown)]} if was_queued_in_browser() else None
    if comparison.is_finished:
        return io.NodeOutput(*comparison.outputs(), ui=ui)
    return _expanded(comparison, ui)


def _expanded(comparison: Comparison, ui: dict[str, Any] | None) -> Any:
    step_id, nodes = comparison.next_step()
    return io.NodeOutput([step_id, 0], [step_id, 1], expand=nodes, ui=ui)
