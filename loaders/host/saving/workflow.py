"""The part of a workflow that may go into a saved file: the nodes that lead to what is saved, and nothing else."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...recipe.mentions import MODEL_CARD_NODE
from ..api import host
from ..catalog.lora_rows import MARK
from ..prompts import Prompt, is_link, upstream_of

_LORAS_NODE = "WeightloomLoras"
_AFTER_GENERATE = ("fixed", "increment", "decrement", "randomize")
_LOOKS = ("pos", "size", "order", "flags", "color", "bgcolor", "showAdvanced")


@dataclass(frozen=True)
class Embedded:
    """A workflow for a file's header."""

    fields: Mapping[str, str] = field(default_factory=dict)
    """The header fields in which ComfyUI looks for it."""
    titles: tuple[str, ...] = ()
    """Of its nodes."""
    contents: str = ""
    """A text that changes with anything in it, except where its nodes are and how they look."""


def embedded_workflow(prompt: Prompt, workflow: Any, node_id: str) -> Embedded:
    """Return what leads to a save node. It is empty if ComfyUI was started with --disable-metadata."""
    if host("comfy.cli_args:args").disable_metadata:
        return Embedded()
    nodes = {one: _cleaned(node) for one, node in prompt.items()}
    leading = set(upstream_of(nodes, [node_id]))
    nodes = {one: node for one, node in nodes.items() if one in leading}
    fields = {"prompt": json.dumps(nodes)}
    contents: list[object] = [nodes]
    # It fails if a node is in a subgraph, or no browser sent a workflow. ComfyUI opens the prompt alone too.
    with suppress(LookupError, TypeError, ValueError):
        drawn = _as_drawn(nodes, workflow)
        fields["workflow"] = json.dumps(drawn)
        contents += [{key: value for key, value in node.items() if key not in _LOOKS} for node in drawn["nodes"]]
    titles = [node.get("_meta", {}).get("title", node["class_type"]) for node in nodes.values()]
    return Embedded(fields, tuple(dict.fromkeys(titles)), json.dumps(contents, sort_keys=True))


def _cleaned(node: Mapping[str, Any]) -> dict[str, Any]:
    """A node without the host's fingerprint, which would make equal jobs differ, and without rows that are off."""
    cleaned = {key: value for key, value in node.items() if key != "is_changed"}
    cleaned["inputs"] = _without_rows_that_are_off(node["inputs"], node["class_type"])
    if node["class_type"] == MODEL_CARD_NODE:  # the prompt that drew the thumbnail did not make the model
        cleaned["inputs"].pop("thumbnail", None)
    return cleaned


def _without_rows_that_are_off(value: Any, class_type: str) -> Any:
    """Inputs or widget values, less each row with `"on": false`. Power Lora Loader's are objects, and ours JSON."""

    def is_off(row: object) -> bool:
        return isinstance(row, dict) and row.get("on") is False

    if isinstance(value, dict):
        return {key: _without_rows_that_are_off(item, class_type) for key, item in value.items() if not is_off(item)}
    if isinstance(value, list):
        return [_without_rows_that_are_off(item, class_type) for item in value if not is_off(item)]
    if isinstance(value, str) and class_type == _LORAS_NODE:
        with suppress(ValueError):
            rows = json.loads(value.lstrip("\ufeff"))
            if isinstance(rows, list) and any(map(is_off, rows)):
                return json.dumps([row for row in rows if not is_off(row)])
    return value


def _widgets_in_use(values: Any, drawn: Mapping[str, Any], node: Mapping[str, Any]) -> Any:
    """A node's widget values. A widget keeps its text when it is linked, unseen, so only text that ran is kept then."""
    values = _without_rows_that_are_off(values, node["class_type"])
    inputs = node["inputs"]
    if not any("widget" in one and is_link(inputs.get(one["name"])) for one in drawn["inputs"]):
        return values
    in_use = [*inputs.values(), *_AFTER_GENERATE]
    for place, value in list(values.items() if isinstance(values, dict) else enumerate(values)):
        if isinstance(value, str) and value not in in_use:
            values[place] = ""
    return values


def _as_drawn(nodes: Prompt, workflow: Any) -> dict[str, Any]:
    """Return these nodes as the browser drew them, linked as they ran.

    The links come from the prompt, so that no reroute or bypassed node is needed, nor whatever else leads to one.
    """
    by_id = {str(node["id"]): node for node in workflow["nodes"]}
    drawn = {node_id: _unlinked(by_id[node_id]) for node_id in nodes}
    links: list[list[object]] = []
    for node_id, node in nodes.items():
        target = drawn[node_id]
        for key in ("widgets_values", "widgets_values_named"):
            if target.get(key):
                target[key] = _widgets_in_use(target[key], target, node)
        input_names = [one["name"] for one in target["inputs"]]
        for name, value in node["inputs"].items():
            if not is_link(value):
                continue
            link_id = len(links) + 1
            source, source_slot = drawn[value[0]], value[1]
            slot = input_names.index(name)
            output = source["outputs"][source_slot]
            output["links"].append(link_id)
            target["inputs"][slot]["link"] = link_id
            links.append([link_id, source["id"], source_slot, target["id"], slot, output["type"]])
    return {
        "last_node_id": workflow["last_node_id"],
        "last_link_id": len(links),
        "nodes": list(drawn.values()),
        "links": links,
        "version": 0.4,
    }


def _unlinked(node: Mapping[str, Any]) -> dict[str, Any]:
    unlinked = copy.deepcopy(dict(node))
    unlinked.get("properties", {}).pop(MARK, None)  # which differs from tab to tab
    for one in unlinked.setdefault("inputs", []):
        one["link"] = None
    for one in unlinked.setdefault("outputs", []):
        one["links"] = []
    return unlinked
