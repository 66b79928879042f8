"""Check Compare's axes against the workflow, as the host would check each cell if it were queued on its own."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...core.errors import WeightloomError
from ...core.numbers import read_number, read_whole_number
from ...core.wording import counted, first_few
from ..api import host
from ..catalog.dropdowns import in_model_folders
from ..catalog.lora_rows import read_rows
from ..prompts import Node, Prompt, is_link, upstream_of
from .axes import Axis, Value, applied_together, find_node
from .node_classes import declared_inputs, title_of

_WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
_WANTED = {"INT": "a whole number", "FLOAT": "a number", "BOOLEAN": "true or false"}
_READERS: dict[str, Callable[[object], Value]] = {"INT": read_whole_number, "FLOAT": read_number, "BOOLEAN": bool}


async def checked_axes(axes: Sequence[Axis], prompt: Prompt, compare_id: str, image_node: str) -> list[Axis]:
    """Return the axes with their nodes' ids in this prompt and their values in the inputs' types, or raise."""
    upstream = upstream_of(prompt, [image_node])
    checked = []
    for given in axes:
        axis = replace(given, node_id=find_node(given, compare_id, upstream))
        node = prompt[axis.node_id]
        if axis.row is None and not axis.each:
            input_type = _type_of_target(axis, node)
            axis = replace(axis, values=tuple(_converted(axis, value, input_type) for value in axis.values))
        else:
            _check_row(axis, node)
        checked.append(axis)
    if len(checked) == 2:
        _check_apart(*checked)
        x, y = checked
        if x.text and (x.node_id, x.input_name) == (y.node_id, y.input_name):  # each has its own draw of {a|b}
            checked = [x, replace(y, text=x.text)]
    for node_id in dict.fromkeys(axis.node_id for axis in checked):
        of_node = [axis for axis in checked if axis.node_id == node_id]  # together, as a start and an end must be
        for values in itertools.product(*(axis.values for axis in of_node)):
            await _ask_host(list(zip(of_node, values, strict=True)), prompt)
    return checked


def _check_apart(x: Axis, y: Axis) -> None:
    if (x.node_id, x.input_name) != (y.node_id, y.input_name):
        return
    if x.find and y.find:
        are_apart = x.find not in y.find and y.find not in x.find
    elif x.each or y.each:
        are_apart = not (x.each and y.each) and (x.field or y.field) not in (None, "on")
    else:
        are_apart = x.field is not None and y.field is not None and x.target != y.target
    if not are_apart:
        raise WeightloomError("Compare's Across and Down vary the same thing. Choose another for one of them.")


def _type_of_target(axis: Axis, node: Node) -> str:
    """The type of the values that an axis takes, as the host names it."""
    if axis.field is not None:
        return _field_type(axis, node)
    if axis.find is None:
        return _input_type(axis, node)
    text = node["inputs"].get(axis.input_name)
    if not isinstance(text, str):
        raise axis.refusal(
            f"replaces words in {axis.input_name[:40]!r}, which is no text that is typed into {title_of(node)}. "
            "Choose the node that has the text"
        )
    if axis.find not in (axis.text or text):
        raise axis.refusal(
            f"replaces {axis.find[:60]!r}, which is not in the {axis.input_name} of {title_of(node)}. "
            "Type it as it stands there, capitals too"
        )
    return "STRING"


def _field_type(axis: Axis, node: Node) -> str:
    """For another pack's row. It declares no types, so the field's present value gives one."""
    fields = node["inputs"].get(axis.input_name)
    if not isinstance(fields, dict):
        raise axis.refusal(f"names a field, and {title_of(node)} has no row {axis.input_name[:40]!r}. Choose again")
    if axis.field not in fields:
        raise axis.refusal(f"varies {str(axis.field)[:40]!r}, which that row lacks. Choose one of {first_few(fields)}")
    present = fields[axis.field]
    if isinstance(present, bool):
        return "BOOLEAN"
    if not isinstance(present, str):
        return "FLOAT"
    if _is_lora(present):  # such packs pass over a missing file in silence
        for value in axis.values:
            if not _is_lora(str(value)):
                raise axis.refusal(f"has {str(value)[:200]!r}, which is not in models/loras. Leave it out")
    return "STRING"


def _is_lora(name: str) -> bool:
    return in_model_folders("lora", name) is not None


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
    if isinstance(value, bool) == (input_type == "BOOLEAN"):
        with suppress(ValueError):
            return _READERS[input_type](value)
    raise axis.refusal(f"has {str(value)[:40]!r} for {axis.field or axis.input_name}. Use {_WANTED[input_type]}")


def _check_row(axis: Axis, node: Node) -> None:
    text = node["inputs"].get(axis.input_name)
    if (node["class_type"], axis.input_name) != ("WeightloomLoras", "loras") or not isinstance(text, str):
        raise axis.refusal(f"names a row, and {title_of(node)} has no rows of its own. Choose again what to vary")
    rows = read_rows(text)
    for row in axis.each_row if axis.row is None else [axis.row]:
        if not 0 <= row < len(rows):
            raise axis.refusal(
                f"varies row {row + 1} of {title_of(node)}, which has {counted(len(rows), 'row')}. Choose another"
            )
    if axis.row is not None and not rows[axis.row].on and axis.field != "on":
        raise axis.refusal(f"varies {rows[axis.row].name}, which is off, so every cell would be alike. Turn it on")


async def _ask_host(choices: Sequence[tuple[Axis, Value]], prompt: Prompt) -> None:
    """Raise if the host would not queue the node of these axes with these values."""
    axis = choices[0][0]
    node = prompt[axis.node_id]
    trial = {
        **prompt,
        axis.node_id: {**node, "inputs": copy.deepcopy(applied_together(node["inputs"], choices))},
    }
    others_are_valid: dict[str, Any] = {node_id: (True, [], node_id) for node_id in prompt if node_id != axis.node_id}
    _, errors, _ = await host("execution:validate_inputs")("", trial, axis.node_id, others_are_valid)
    for error in errors[:1]:
        cause = f"{error['message']} ({error['details']})"
        if error["type"] == "custom_validation_failed":
            cause = error["details"].partition(" - ")[2] or cause
        values = " and ".join(f"{one.title} has {str(value)[:60]!r}" for one, value in choices)
        raise WeightloomError(f"Compare's {values}, which {title_of(node)} does not take: {cause.rstrip('.')}.")
