"""The host's card, its progress bar and its Cancel button."""

from __future__ import annotations

import torch

from ..core.report import Progress
from .api import host


def compute_device() -> torch.device:
    """The host's GPU, if it is of a kind that can convert to FP8."""
    device: torch.device = host("comfy.model_management:get_torch_device")()
    return device if device.type in ("cuda", "xpu") else torch.device("cpu")


def progress_bar() -> Progress:
    bar, shown = host("comfy.utils:ProgressBar")(1000), -1
    stop_if_asked = host("comfy.model_management:throw_exception_if_processing_interrupted")

    def show(done: int, total: int) -> None:
        nonlocal shown
        stop_if_asked()  # the bar itself looks only now and then
        if (step := done * 1000 // max(total, 1)) != shown:
            shown = step
            bar.update_absolute(step)

    return show
