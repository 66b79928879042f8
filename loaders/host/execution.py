"""The host's GPU, its progress bar and its Cancel button."""

from __future__ import annotations

import logging

import torch

from ..core.report import Progress
from ..core.wording import one_line
from .api import host, running_server

_GPU_KINDS = ("cuda", "xpu")
_BAR_STEPS = 1000


def compute_device() -> torch.device:
    """The host's GPU, if it is of a kind that can convert to FP8, and otherwise the CPU."""
    device: torch.device = host("comfy.model_management:get_torch_device")()
    return device if device.type in _GPU_KINDS else torch.device("cpu")


def free_gpu_memory(size: int) -> None:
    """Ask the host to unload models until so many bytes are free for a job's arithmetic."""
    device = compute_device()
    if size and device.type != "cpu":
        host("comfy.model_management:free_memory")(size, device)


def progress_bar() -> Progress:
    """A callback that moves the running node's progress bar, and raises if the user has pressed Cancel."""
    bar = host("comfy.utils:ProgressBar")(_BAR_STEPS)
    shown_step = -1
    stop_if_asked = host("comfy.model_management:throw_exception_if_processing_interrupted")

    def show(done: int, total: int) -> None:
        nonlocal shown_step
        stop_if_asked()  # the bar itself looks only now and then
        step = done * _BAR_STEPS // max(total, 1)
        if step != shown_step:
            shown_step = step
            bar.update_absolute(step)

    return show


def warn_in_browser(text: str) -> None:
    """Warn from inside another pack's node, where we have no report. js/weightloom.js shows it."""
    logging.getLogger("weightloom").warning(one_line(text))
    server = running_server()
    if server is not None:
        server.send_sync("weightloom.warning", {"text": one_line(text)}, server.client_id)
