"""Tell when a comparison no longer holds, because a file behind one of its cells has changed."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..api import host
from ..catalog.dropdowns import ListedFile, in_model_folders
from ..catalog.watching import watch
from ..prompts import Prompt, upstream_of
from .cells import Cells, Link

_FILE_NAME = re.compile(r"[^\n\0]{1,400}\.[a-zA-Z]\w{1,11}( \[\w+\])?")


async def fingerprints(cells: Cells, prompt: Prompt) -> list[Any]:
    """Return what the host would ask of each varied node, with each cell's values, to know if it must run again.

    The host asks that itself of the workflow's own nodes. Only those that an axis names are set otherwise in a cell.
    """
    nodes: dict[tuple[str, str], dict[str, Any]] = {}
    for position in cells.row_by_row():
        for axis in cells.axes:
            inputs = cells.inputs_at(axis.node_id, position)
            nodes[axis.node_id, repr(inputs)] = {"class_type": prompt[axis.node_id]["class_type"], "inputs": inputs}
    found = []
    for (node_id, _), node in nodes.items():
        graph = host("comfy_execution.graph:DynamicPrompt")({node_id: node})
        found.append(await host("execution:IsChangedCache")("", graph, None).get(node_id))
    return found


def watch_files(cells: Cells, prompt: Prompt, image: Link) -> str:
    """Watch each model and input picture that a setting or an axis names. A wrong guess only says "out of date"."""
    settings = [prompt[node_id]["inputs"] for node_id in upstream_of(prompt, [image[0]])]
    values = [list(axis.values) for axis in cells.axes]
    models, pictures = [], []
    for name in dict.fromkeys(_file_names_in([settings, values])):
        shelves = [shelf for shelf in ("lora", "any_model") if in_model_folders(shelf, name)]
        models += [ListedFile(shelf, name) for shelf in shelves]
        with suppress(ValueError):  # the host's answer to a name that leads out of its folders
            path = host("folder_paths:get_annotated_filepath")(name)
            if os.path.isfile(path):
                pictures.append(Path(path))
    return watch(models, pictures)


def _file_names_in(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("[{"):  # the rows of a LoRAs node
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from _file_names_in(part)
    elif isinstance(value, str) and _FILE_NAME.fullmatch(value):
        yield value
