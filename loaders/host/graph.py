"""What the running workflow does with a node's output."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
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


class _Output(NamedTuple):
    node_id: str
    slot: int


def _job_from(entry: Sequence[Any]) -> _Job:
    return _Job(*entry[: len(_Job._fields)])


def _running_job() -> _Job:
    """The job that is running, or an empty one.

    It is read from the queue, because the host does not show a node the prompt while it decides what to run again.
    """
    try:
        running, _ = host("server:PromptServer").instance.prompt_queue.get_current_queue_volatile()
    except (WeightloomError, AttributeError):  # no server
        return _Job()
    return _job_from(running[0]) if running else _Job()


def _past_job(prompt_id: str) -> _Job:
    """A job from the host's history, or an empty one."""
    history = host("server:PromptServer").instance.prompt_queue.get_history(prompt_id=prompt_id)
    if not history:
        return _Job()
    return _job_from(history[prompt_id]["prompt"])


def was_queued_in_browser() -> bool:
    return _running_job().extra.get("comfy_usage_source") == "comfyui-frontend"


def workflow_of(prompt_id: str) -> object:
    """The workflow that the browser sent with a job that is running or has run, or None."""
    job = _running_job()
    if job.prompt_id != prompt_id:
        job = _past_job(prompt_id)
    png_info = job.extra.get("extra_pnginfo") or {}
    return png_info.get("workflow")


def _is_link(value: object) -> bool:
    return isinstance(value, list) and [type(part) for part in value] == [str, int]


def _linked_outputs(node: Mapping[str, Any]) -> list[_Output]:
    """The outputs that a node of the prompt takes its inputs from."""
    return [_Output(*value) for value in node.get("inputs", {}).values() if _is_link(value)]


def _slots_carrying(class_type: str, kind: str) -> list[int]:
    """The output slots of a node class that a value of this kind could come out of."""
    node_class = host("nodes:NODE_CLASS_MAPPINGS").get(class_type)
    slots = []
    for slot, output_type in enumerate(getattr(node_class, "RETURN_TYPES", ())):
        if str(output_type) in (kind, "*") or "MATCHTYPE" in str(output_type):
            slots.append(slot)
    return slots


def patch_readers(node_id: str | None, slot: int, kind: str) -> list[str]:
    """The savers and merges that this output, a MODEL or a CLIP, reaches through any number of other nodes."""
    prompt = _running_job().prompt
    consumers: dict[_Output, list[str]] = {}
    for consumer, node in prompt.items():
        for output in _linked_outputs(node):
            consumers.setdefault(output, []).append(consumer)
    readers = set()
    to_follow = [_Output(str(node_id), slot)]
    while to_follow:
        output = to_follow.pop()
        for consumer in consumers.pop(output, ()):  # popped, so that no output is followed twice
            class_type = prompt[consumer].get("class_type", "")
            if _READS_PATCHES.search(class_type):
                readers.add(class_type)
            elif not class_type.startswith(_BAKES_ITS_INPUTS):
                for onward_slot in _slots_carrying(class_type, kind):
                    to_follow.append(_Output(consumer, onward_slot))
    return sorted(readers)


def upstream_signature(node_id: str | None) -> str:
    """A hash that is equal for two runs in which a node and everything that feeds it are set the same."""
    prompt = _running_job().prompt
    upstream = {}
    to_visit = [str(node_id)]
    while to_visit:
        current = to_visit.pop()
        if current not in prompt or current in upstream:
            continue
        node = prompt[current]
        upstream[current] = [node.get("class_type"), node.get("inputs", {})]
        to_visit += [output.node_id for output in _linked_outputs(node)]
    text = json.dumps([node_id, upstream], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()
