"""Check Compare's axes against the workflow, as the host would check each cell if it were queued on its own."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...core.errors import WeightloomError
from ...core.numbers import read_number
from ...core.wording import counted, first_few
from ..api import host
from ..catalog.lora_rows import read_rows
from ..prompts import Node, Prompt, is_link, upstream_of
from .axes import Axis, Value, find_node
from .node_classes import declared_inputs, title_of

_WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
_WANTED = {"INT": "a whole number", "FLOAT": "a number", "BOOLEAN": "true or false"}


async def checked_axes(axes: Sequence[Axis], prompt: Prompt, compare_id: str, image_node: str) -> list[Axis]:
    """Return the axes with their nodes' ids in this prompt and their values in the inputs' types, or raise."""
    upstream = upstream_of(prompt, [image_node])
    checked = []
    for given in axes:
        axis = replace(given, node_id=find_node(given, compare_id, upstream))
        node = prompt[axis.node_id]
        if axis.row is None:
            input_type = _input_type(axis, node)
            axis = replace(axis, values=tuple(_converted(axis, value, input_type) for value in axis.values))
        else:
            _check_row(axis, node)
        for value in axis.values:
            await _ask_host(axis, value, prompt)
        checked.append(axis)
    if len(checked) == 2:
        _check_apart(*checked)
    return checked


def _check_apart(x: Axis, y: Axis) -> None:
    is_same_input = (x.node_id, x.input_name) == (y.node_id, y.input_name)
    if is_same_input and (x.target == y.target or x.row is None or y.row is None):
        raise WeightloomError("Compare's x and y vary the same thing. Choose another for one of them.")


def _input_type(axis: Axis, node: Node) -> str:
    types = {}
    for name, declared in declared_inputs(node).items():
        is_typed_in = name in node["inputs"] and not is_link(node["inputs"][name])
        if declared.type in _WIDGET_TYPES or is_typed_in:
            types[name] = declared.type
    if axis.input_name not in types:
        remedy = f"Choose one of {first_few(types, 12)}" if types else "Choose another node"
        raise axis.refusal(f"varies {axis.input_name[:40]!r}, which is no setting of {title_of(node)}. {remedy}")
    return types[axis.input_name]


def _converted(axis: Axis, value: Value, input_type: str) -> Value:
    """The host would convert anything, such as 0.5 to 0 or "false" to true, and a cell would then belie its label."""
    if input_type == "STRING":
        return str(value)
    if input_type not in _WANTED:
        return value
    if (input_type, type(value)) in (("BOOLEAN", bool), ("INT", int)):  # a seed may be too large for a float
        return value
    if input_type != "BOOLEAN" and not isinstance(value, bool):
        with suppress(ValueError):
            number = read_number(value)
            if input_type == "FLOAT":
                return number
            if number.is_integer():
                return int(number)
    raise axis.refusal(f"has {str(value)[:40]!r} for {axis.input_name}. Use {_WANTED[input_type]}")


def _check_row(axis: Axis, node: Node) -> None:
    text = node["inputs"].get(axis.input_name)
    if (node["class_type"], axis.input_name) != ("WeightloomLoras", "loras") or not isinstance(text, str):
        raise axis.refusal(f"names a row, and {title_of(node)} has no rows of its own. Choose again what to vary")
    rows = read_rows(text)
    assert axis.row is not None
    if not 0 <= axis.row < len(rows):
        raise axis.refusal(
            f"varies row {axis.row + 1} of {title_of(node)}, which has {counted(len(rows), 'row')}. Choose another"
        )
    if not rows[axis.row].on and axis.field != "on":
        raise axis.refusal(f"varies {rows[axis.row].name}, which is off, so every cell would be alike. Turn it on")


async def _ask_host(axis: Axis, value: Value, prompt: Prompt) -> None:
    """Raise if the host would not queue the axis's node with this value."""
    node = prompt[axis.node_id]
    trial = {**prompt, axis.node_id: {**node, "inputs": copy.deepcopy(axis.applied(node["inputs"], value))}}
    others_are_valid: dict[str, Any] = {node_id: (True, [], node_id) for node_id in prompt if node_id != axis.node_id}
    _, errors, _ = await host("execution:validate_inputs")("", trial, axis.node_id, others_are_valid)
    for error in errors[:1]:
        cause = f"{error['message']} ({error['details']})"
        if error["type"] == "custom_validation_failed":
            cause = error["details"].partition(" - ")[2] or cause
        raise axis.refusal(f"has {str(value)[:60]!r}, which {title_of(node)} does not take: {cause.rstrip('.')}")
