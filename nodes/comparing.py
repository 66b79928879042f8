"""The Compare node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..loaders.core.errors import WeightloomError
from ..loaders.core.report import Report
from ..loaders.host.compare import steps
from ..loaders.host.compare.axes import read_axes
from ..loaders.host.compare.cells import COMPARE, Cells
from ..loaders.host.compare.checking import checked_axes
from ..loaders.host.compare.comparing import Comparison, Result
from ..loaders.host.compare.freshness import fingerprints
from ..loaders.host.compare.grid import as_batch
from ..loaders.host.graph import is_used, prompt_being_queued, queued_prompt, running_prompt
from ..loaders.host.prompts import Prompt, is_link
from .common import Node, for_artists, shown

_CELLS_SLOT = 1
_NOTHING = "Nothing to compare. Choose what to vary."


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
        try:
            await _planned(prompt_being_queued(), str(cls.node_id()), x[0] or "", y[0] or "")
        except WeightloomError as error:
            return str(error)
        return True

    @classmethod
    async def fingerprint_inputs(cls, x: Any, y: Any = ("",), **inputs: Any) -> Any:  # type: ignore[override]
        """Return what changes when a plain run with some cell's values would run again."""
        if steps.DRAWN in inputs or (x[0], y[0]) == ("", ""):
            return ""
        prompt, node_id = queued_prompt(), str(cls.node_id())
        cells = None if None in (x[0], y[0]) else await _planned(prompt, node_id, x[0], y[0])
        if cells is None:  # the cells are not known yet
            return float("nan")
        return [await fingerprints(cells, prompt), is_used(steps.compare_id_of(node_id), _CELLS_SLOT)]

    @classmethod
    def check_lazy_status(cls, x: list[str], y: Any = ("",), **inputs: Any) -> list[str]:
        """With an axis, the picture as the workflow is set now is none of the cells, and need not be drawn."""
        return ["image"] if "image" in inputs and not read_axes(x[0], y[0]) else []

    @classmethod
    async def execute(cls, x: list[str], y: Any = ("",), **inputs: Any) -> Any:  # type: ignore[override]
        node_id = str(cls.node_id())
        with for_artists():
            if steps.is_step(node_id):
                return _as_output(steps.run_step(node_id, inputs))
            axes = read_axes(x[0], y[0])
            if not axes and steps.is_drawing_node(node_id):
                return io.NodeOutput(None, None)
            if not axes:
                pictures = as_batch([picture.cpu() for batch in inputs["image"] for picture in batch])
                return io.NodeOutput(pictures, pictures, ui=shown(Report(_NOTHING)))
            if steps.DRAWN in inputs:
                return _with_report(inputs[steps.DRAWN][0])

            prompt, compare_id = running_prompt(), steps.compare_id_of(node_id)
            image = prompt[node_id]["inputs"]["image"]
            axes = await checked_axes(axes, prompt, compare_id, image[0])
            comparison = Comparison(prompt, compare_id, axes, image, wants_cells=is_used(compare_id, _CELLS_SLOT))
            return _as_output(steps.start(comparison, for_twin=steps.is_drawing_node(node_id)))


async def _planned(prompt: Prompt, node_id: str, x: str, y: str) -> Cells | None:
    """Check a Compare node's axes, and return its cells. None if it has no axis, or is not in the prompt."""
    axes = read_axes(x, y)
    image = prompt.get(node_id, {}).get("inputs", {}).get("image")
    if not axes or not is_link(image):
        return None
    return Cells(prompt, node_id, await checked_axes(axes, prompt, node_id, image[0]), image)


def _as_output(returned: steps.Returned) -> Any:
    return io.NodeOutput(*returned.outputs, expand=returned.nodes or None, ui=returned.ui)


def _with_report(result: Result) -> Any:
    ui = {"weightloom": [result.shown], "images": [result.shown["comparison"]["grid"]]}
    return io.NodeOutput(result.grid, result.cells, ui=ui)
