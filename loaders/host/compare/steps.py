"""Have the host draw a comparison's cells, one after another.

Compare adds a chain of steps to the running workflow. Each step is a copy of Compare. It adds one cell's nodes, and
another step to take that cell's picture. The next waits until then, so only one cell's model is needed at a time.

The host has a node's report before it runs the nodes that this one adds, so the steps carry the report. The browser
takes it from them. A program looks for it under Compare's own id, and for that see `add_drawing_nodes`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..graph import BROWSER, running_graph, was_queued_in_browser
from .cells import COMPARE, Link
from .comparing import Comparison

DRAWN = "drawn"
"""The input through which Compare gets a Result from the node that drew for it."""
_DRAWING_NODE = ".cells"


@dataclass(frozen=True)
class Returned:
    """What Compare or one of its steps gives the host."""

    outputs: tuple[Any, Any] = (None, None)
    nodes: dict[str, Any] = field(default_factory=dict)
    """To add to the workflow."""
    ui: dict[str, Any] | None = None


Step = Callable[[Mapping[str, Any]], Returned]
"""It is called with its node's inputs."""
_steps: WeakKeyDictionary[Any, dict[str, Step]] = WeakKeyDictionary()
"""For the running workflow, the steps that have yet to run, by id."""


def add_drawing_nodes(request: dict[str, Any]) -> dict[str, Any]:
    """For the server to call with each request to queue a job.

    In a job from a program, each Compare gets a twin that draws the cells. So it runs after them, and has its report.
    """
    prompt = request.get("prompt")
    if not isinstance(prompt, dict) or request.get("extra_data", {}).get("comfy_usage_source") == BROWSER:
        return request
    for node_id, node in list(prompt.items()):
        if isinstance(node, dict) and node.get("class_type") == COMPARE and not is_drawing_node(node_id):
            inputs = {name: value for name, value in node.get("inputs", {}).items() if name != DRAWN}
            prompt[node_id + _DRAWING_NODE] = {"class_type": COMPARE, "inputs": inputs}
            prompt[node_id] = {**node, "inputs": {**inputs, DRAWN: [node_id + _DRAWING_NODE, 0]}}
    return request


def is_drawing_node(node_id: str) -> bool:
    return node_id.endswith(_DRAWING_NODE)


def compare_id_of(node_id: str) -> str:
    """The id of a Compare node, given its own or its twin's."""
    return node_id.removesuffix(_DRAWING_NODE)


def is_step(node_id: str) -> bool:
    graph = running_graph()
    return graph is not None and node_id in _steps.get(graph, {})


def run_step(node_id: str, inputs: Mapping[str, Any]) -> Returned:
    return _steps[running_graph()].pop(node_id)(inputs)


def start(comparison: Comparison, *, for_twin: bool) -> Returned:
    """Return the chain of steps. The outputs of the last are the node's own."""
    nodes: dict[str, Any] = {}
    links: dict[str, Link] = {}
    for number, (output, source) in enumerate(comparison.cells.possible_bypasses()):
        links[f"output{number}"], links[f"source{number}"] = list(output), list(source)
    step_id = _add_step(nodes, comparison, "look", partial(_look_at_bypasses, comparison), links)
    for number in range(len(comparison.order)):
        draw = partial(_draw, comparison, number)
        step_id = _add_step(nodes, comparison, f"draw{number}", draw, {"after": [step_id, 0]})
    step_id = _add_step(nodes, comparison, "finish", partial(_finish, comparison, for_twin), {"after": [step_id, 0]})

    # If the host has this node cached, no step runs, and the browser reads the report from its file.
    ui = _for_browser({"report_file": comparison.report_file})
    return Returned(([step_id, 0], [step_id, 1]), nodes, ui)


def _add_step(nodes: dict[str, Any], comparison: Comparison, name: str, step: Step, links: Mapping[str, Link]) -> str:
    step_id = f"{comparison.compare_id}.{name}"
    inputs = {"x": "", "never_cached": f"{comparison.name} {name}", **links}
    nodes[step_id] = {"class_type": COMPARE, "inputs": inputs, "override_display_id": comparison.compare_id}
    _steps.setdefault(running_graph(), {})[step_id] = step
    return step_id


def _look_at_bypasses(comparison: Comparison, inputs: Mapping[str, Any]) -> Returned:
    """Have the cells go around each output node that has handed on the very objects that it was given."""
    for number, (output, source) in enumerate(comparison.cells.possible_bypasses()):
        if list(map(id, inputs[f"output{number}"])) == list(map(id, inputs[f"source{number}"])):
            comparison.cells.bypass(output, source)
    return Returned()


def _draw(comparison: Comparison, number: int, inputs: Mapping[str, Any]) -> Returned:
    cell = comparison.start_cell()
    nodes = {node_id: node for node_id, node in cell.nodes.items() if not running_graph().has_node(node_id)}
    step_id = _add_step(nodes, comparison, f"take{number}", partial(_take, comparison), {"image": cell.image})
    # In the history of a job that failed, the last of these names the cell.
    ui = _for_browser(comparison.shown()) if was_queued_in_browser() else {"drawing": [comparison.label]}
    return Returned(([step_id, 0], [step_id, 1]), nodes, ui)


def _take(comparison: Comparison, inputs: Mapping[str, Any]) -> Returned:
    comparison.finish_cell(inputs["image"])
    return Returned()


def _finish(comparison: Comparison, for_twin: bool, inputs: Mapping[str, Any]) -> Returned:
    result = comparison.finish()
    if for_twin:
        return Returned((result, None))
    return Returned((result.grid, result.cells), ui=_for_browser(result.shown) or {"weightloom": [result.shown]})


def _for_browser(data: Mapping[str, Any]) -> dict[str, Any] | None:
    """As text, since the Assets panel counts every object in a node's output as a file. None for a program's job."""
    return {"weightloom": [json.dumps(data)]} if was_queued_in_browser() else None
