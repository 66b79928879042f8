"""Walk a prompt, which is a workflow as the server gets it: each node's class and inputs, by its id."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

Node = Mapping[str, Any]
Prompt = Mapping[str, Node]


def is_link(value: object) -> bool:
    """True for an input that is another node's output: its id and its slot."""
    return isinstance(value, list) and [type(part) for part in value] == [str, int]


def links_of(node: Node) -> list[tuple[str, int]]:
    """The outputs that a node takes its inputs from."""
    return [(value[0], value[1]) for value in node.get("inputs", {}).values() if is_link(value)]


def upstream_of(prompt: Prompt, node_ids: Iterable[str]) -> list[str]:
    """These nodes and all that feed them, each after the nodes that it takes inputs from."""
    ordered: list[str] = []
    seen: set[str] = set()

    def visit(node_id: str) -> None:
        if node_id in seen or node_id not in prompt:
            return
        seen.add(node_id)
        for source, _ in links_of(prompt[node_id]):
            visit(source)
        ordered.append(node_id)

    for node_id in node_ids:
        visit(node_id)
    return ordered


def signatures_of(prompt: Prompt, node_ids: Iterable[str]) -> dict[str, str]:
    """A hash for these nodes and all that feed them. It is equal for nodes set and fed alike, under any ids."""
    signatures: dict[str, str] = {}
    for node_id in upstream_of(prompt, node_ids):
        node = prompt[node_id]
        inputs = dict(node.get("inputs", {}))
        for name, value in inputs.items():
            if is_link(value):
                inputs[name] = [signatures.get(value[0]), value[1]]
        text = json.dumps([node.get("class_type"), inputs], sort_keys=True, default=str)
        signatures[node_id] = hashlib.sha256(text.encode()).hexdigest()
    return signatures
