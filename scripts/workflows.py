"""Read the example workflows, which are saved as the browser saves them, and make API prompts of them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from environment import ROOT

EXAMPLES = ROOT / "example_workflows"
Json = dict[str, Any]


def _widget_names(schema: Json) -> Iterator[str]:
    """In the order of a node's widgets_values."""
    for section in ("required", "optional"):
        for name in schema["input_order"].get(section, []):
            kind, *options = schema["input"][section][name]
            if isinstance(kind, list) or kind in ("COMBO", "INT", "FLOAT", "STRING", "BOOLEAN"):
                yield name
                if options and options[0].get("control_after_generate"):
                    yield "control_after_generate"


def example(name: str, schemas: Json, changes: Mapping[str, Any]) -> Json:
    return changed(json.loads((EXAMPLES / f"{name}.json").read_text("utf-8")), schemas, changes)


def changed(workflow: Json, schemas: Json, changes: Mapping[str, Any]) -> Json:
    """With some widgets set, each named `input`, `Node title.input` or `NodeType.input`."""
    for entry in workflow["nodes"]:
        if entry["type"] not in schemas:
            continue
        for index, widget in enumerate(_widget_names(schemas[entry["type"]])):
            for key in (widget, f"{entry.get('title')}.{widget}", f"{entry['type']}.{widget}"):
                if key in changes:
                    entry["widgets_values"][index] = changes[key]
    return workflow


def node(kind: str, **inputs: Any) -> Json:
    """One node of an API prompt."""
    return {"class_type": kind, "inputs": inputs}


def lora_rows(*names: str, **settings: Any) -> str:
    """The text of a LoRAs node."""
    return json.dumps([{"name": name, **settings} for name in names])


def axis(node_id: object, input_name: str, values: object, **row_and_field: object) -> str:
    """The text of one of Compare's axes."""
    return json.dumps({"node": node_id, "input": input_name, "values": values, **row_and_field})


def as_prompt(workflow: Json, schemas: Json) -> Json:
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for entry in workflow["nodes"]:
        if entry["type"] not in schemas:
            continue
        inputs = dict(zip(_widget_names(schemas[entry["type"]]), entry.get("widgets_values") or (), strict=False))
        inputs.pop("control_after_generate", None)
        inputs |= {slot["name"]: sources[slot["link"]] for slot in entry["inputs"] if slot.get("link") is not None}
        prompt[str(entry["id"])] = node(entry["type"], **inputs)
    return prompt
