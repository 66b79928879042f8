"""Where a header says a thing again: in its recipe, and in the Model Card nodes of its workflow."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..files.container import parse_json
from .metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS
from .model_card import SPEC

MODEL_CARD_NODE = "WeightloomModelCard"
_CARD_WIDGETS = ("title", "author", "description", "license", "trigger_phrase")


def other_mentions_removed(metadata: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    """The new text of the recipe and the workflow, where they have these fields too."""
    changed = {}
    for field in (RECIPE_FIELD, *WORKFLOW_FIELDS):
        with suppress(KeyError, ValueError):
            data = parse_json(metadata[field])
            for part in objects_in(data):
                (_remove_from_step if field == RECIPE_FIELD else _remove_from_node)(part, keys)
            if data != parse_json(metadata[field]):
                changed[field] = json.dumps(data, separators=(",", ":"))
    return changed


def objects_in(value: object) -> Iterator[dict[str, Any]]:
    """Every object in some JSON data, outermost first. Each may be changed before the next is asked for."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)


def _remove_from_step(step: dict[str, Any], keys: Collection[str]) -> None:
    for name in ("card", "credit", "licence"):
        if isinstance(step.get(name), dict):
            step[name] = {key: text for key, text in step[name].items() if key not in keys and SPEC + key not in keys}
            if not step[name]:
                del step[name]
    if TRIGGER_FIELD in keys and "trigger_words" in step:
        step["trigger_words"] = ""  # without it, a rebuild would take them from a sidecar again


def _remove_from_node(node: dict[str, Any], keys: Collection[str]) -> None:
    if MODEL_CARD_NODE not in (node.get("class_type"), node.get("type")):
        return
    for position, name in enumerate(_CARD_WIDGETS):
        if SPEC + name not in keys:
            continue
        for values, place in (("inputs", name), ("widgets_values_named", name), ("widgets_values", position)):
            with suppress(LookupError, TypeError):
                if isinstance(node[values][place], str):  # and not a link
                    node[values][place] = ""
