"""What the running workflow does with a node's output."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..core.errors import WeightloomError
from .api import host, running_server
from .prompts import Prompt, links_of

BROWSER = "comfyui-frontend"
"""What the host's own frontend calls itself in a job."""
_being_queued: ContextVar[dict[str, Any] | None] = ContextVar("weightloom_being_queued", default=None)


class _Job(NamedTuple):
    """The start of an entry in the host's queue."""

    number: float = 0
    prompt_id: str = ""
    prompt: Mapping[str, Any] = {}
    extra: Mapping[str, Any] = {}


def _job_from(entry: Sequence[Any]) -> _Job:
    return _Job(*entry[: len(_Job._fields)])


def _running_job() -> _Job:
    """The job that is running, or an empty one.

    It is read from the queue, because the host does not show a node the prompt while it decides what to run again.
    """
    server = running_server()
    if server is None:
        return _Job()
    running, _ = server.prompt_queue.get_current_queue_volatile()
    return _job_from(running[0]) if running else _Job()


def _past_job(prompt_id: str) -> _Job:
    """A job from the host's history, or an empty one."""
    history = running_server().prompt_queue.get_history(prompt_id=prompt_id)
    if not history:
        return _Job()
    return _job_from(history[prompt_id]["prompt"])


def was_queued_in_browser() -> bool:
    return _running_job().extra.get("comfy_usage_source") == BROWSER


def queued_prompt() -> Prompt:
    """The running job's prompt, as it was queued. Empty if it did not come through the server."""
    return _running_job().prompt


def note_queueing(request: dict[str, Any]) -> dict[str, Any]:
    """For the server to call with each request to queue a job. It does not show a node the prompt when checking it."""
    _being_queued.set(request)
    return request


def prompt_being_queued() -> Prompt:
    """The prompt that the host is checking. Empty if it did not come through the server."""
    prompt: Prompt = (_being_queued.get() or {}).get("prompt", {})
    return prompt


def is_for_a_job() -> bool:
    """True while the server checks or runs a job, and false while it answers anything else."""
    try:
        loop = asyncio.get_running_loop()
        server = running_server()
    except (RuntimeError, WeightloomError):  # no loop in this thread, or a host in which only the lists must work
        return False
    if server is None:
        return False
    is_worker = loop is not server.loop
    # An old aiohttp may leave a request's context to the next, so the page's request for every node is told apart.
    return is_worker or (_being_queued.get() is not None and not host("folder_paths:cache_helper").active)


def workflow_of(prompt_id: str) -> object:
    """The workflow that the browser sent with a job that is running or has run, or None."""
    job = _running_job()
    if job.prompt_id != prompt_id:
        job = _past_job(prompt_id)
    png_info = job.extra.get("extra_pnginfo") or {}
    return png_info.get("workflow")


def _original_id(node_id: str | None) -> str:
    """A node's id in the prompt. A copy that Compare has made does as its original would."""
    if node_id is None or node_id in _running_job().prompt:
        return str(node_id)
    return str(host("comfy_execution.progress:get_progress_state")().dynprompt.get_display_node_id(node_id))


def is_used(node_id: str | None, slot: int) -> bool:
    """Whether any node takes this output. True where that cannot be told."""
    prompt = _running_job().prompt
    original = _original_id(node_id)
    return original not in prompt or any((original, slot) in links_of(node) for node in prompt.values())


def running_step() -> Any:
    """The prompt, node and list item that the host is executing. None outside a run."""
    return host("comfy_execution.utils:get_executing_context")()


def running_graph() -> Any:
    """The host's DynamicPrompt, which also has the nodes that others have added while running. None outside a node."""
    if running_step() is None:
        return None
    return host("comfy_execution.progress:get_progress_state")().dynprompt


def running_prompt() -> Prompt:
    """Every node of the running workflow, the added ones too."""
    graph = running_graph()
    if graph is None:
        return {}
    return {node_id: graph.get_node(node_id) for node_id in graph.all_node_ids()}


def running_node_id() -> str | None:
    """The id of the node that is executing, or for a copy in a loop or a cell, of its original. None outside a run."""
    step = running_step()
    if step is None:
        return None
    return str(running_graph().get_display_node_id(step.node_id))
