"""What the running workflow does with a node's output."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.errors import WeightloomError
from .api import host

# The host's savers and merges, and other packs' that are named after them. They see patches and nothing else.
_READS_PATCHES = re.compile(r"^(Model|CLIP)(Merge|Add$|Subtract|Save)|CheckpointSave|^LoraSave")
_BAKES_ITS_INPUTS = "WeightloomMerge"


class _Job(NamedTuple):
    """The start of an entry in the host's queue."""

    number: float = 0
    prompt_id: str = ""
    prompt: Mapping[str, Any] = {}
    extra: Mapping[str, Any] = {}


def _running() -> _Job:
    """From the queue, because the host does not show a node the prompt while it decides what to run again."""
    try:
        running, _ = host("server:PromptServer").instance.prompt_queue.get_current_queue_volatile()
    except (WeightloomError, AttributeError):  # no server
        return _Job()
    return _Job(*running[0][:4]) if running else _Job()


def was_queued_in_browser() -> bool:
    return _running().extra.get("comfy_usage_source") == "comfyui-frontend"


def workflow_of(prompt_id: str) -> object:
    """What the browser sent with a job that is running or has run."""
    if (job := _running()).prompt_id != prompt_id:
        past = host("server:PromptServer").instance.prompt_queue.get_history(prompt_id=prompt_id)
        job = _Job(*past[prompt_id]["prompt"][:4]) if past else _Job()
    return (job.extra.get("extra_pnginfo") or {}).get("workflow")


def _is_link(value: object) -> bool:
    return isinstance(value, list) and [type(part) for part in value] == [str, int]


def _outputs_carrying(class_type: str, kind: str) -> list[int]:
    node = host("nodes:NODE_CLASS_MAPPINGS").get(class_type)
    types = enumerate(getattr(node, "RETURN_TYPES", ()))
    return [slot for slot, name in types if str(name) in (kind, "*") or "MATCHTYPE" in str(name)]


def patch_readers(node_id: str | None, slot: int, kind: str) -> list[str]:
    """The savers and merges that this output, a MODEL or a CLIP, reaches through any number of other nodes."""
    prompt = _running().prompt
    consumers: dict[tuple[str, int], list[str]] = {}
    for consumer, node in prompt.items():
        for value in node.get("inputs", {}).values():
            if _is_link(value):
                consumers.setdefault((value[0], value[1]), []).append(consumer)
    readers = set()
    outputs = [(str(node_id), slot)]
    while outputs:
        for consumer in consumers.pop(outputs.pop(), ()):
            class_type = prompt[consumer].get("class_type", "")
            if _READS_PATCHES.search(class_type):
                readers.add(class_type)
            elif not class_type.startswith(_BAKES_ITS_INPUTS):
                outputs += [(consumer, onward) for onward in _outputs_carrying(class_type, kind)]
    return sorted(readers)


def upstream_signature(node_id: str | None) -> str:
    """Equal for two runs in which a node and everything that feeds it are set the same."""
    prompt, found, waiting = _running().prompt, {}, [str(node_id)]
    while waiting:
        if (current := waiting.pop()) in prompt and current not in found:
            inputs = prompt[current].get("inputs", {})
            found[current] = [prompt[current].get("class_type"), inputs]
            waiting += [value[0] for value in inputs.values() if _is_link(value)]
    return hashlib.sha256(json.dumps([node_id, found], sort_keys=True, default=str).encode()).hexdigest()
