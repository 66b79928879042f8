"""Choose where the arithmetic runs, and move it to the CPU when a GPU is full or lacks a type."""

from __future__ import annotations

import re

import torch

from .report import Report
from .weights import GPU_CHUNK_ELEMENTS

CPU = torch.device("cpu")
# A full GPU can also fail inside cuBLAS or cuSOLVER, which torch reports as a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"out.of.(device.)?memory|allocation on device|STATUS_ALLOC_FAILED|cublasCreate|cusolver\w*Create", re.IGNORECASE
)
_CHUNK_BUFFERS = 12  # TIES holds the most, about ten
_WHOLE_COPIES = 3  # a rotation holds the weight, its result and a temporary
_FLOAT32_BYTES = 4


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.cuda.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def cpu_after_failure(error: RuntimeError, device: torch.device, report: Report) -> torch.device:
    """Return the CPU, to go on with, if a GPU has run out of memory. Any other error is raised again."""
    if device.type == "cpu" or not is_out_of_memory(error):
        raise error
    report.note(f"{device} ran out of memory, so the rest was computed on the CPU.")
    return CPU


def has_types(device: torch.device, *types: torch.dtype) -> bool:
    """True if the device can convert to each of these types. Apple's mps has no float64 and no FP8."""
    try:
        for dtype in types:
            torch.zeros(1, device=device).to(dtype)
    except (RuntimeError, TypeError) as error:
        return is_out_of_memory(error)  # a full GPU is dealt with when the work starts
    return True


def usable_device(device: torch.device | str, report: Report) -> torch.device:
    """Return this device, or the CPU if it lacks a type that the arithmetic needs."""
    device = torch.device(device)
    if device.type in ("cpu", "cuda") or has_types(device, torch.float64, torch.float8_e4m3fn):
        return device
    report.note(f"{device} cannot compute in float64 and FP8, so the work was done on the CPU.")
    return CPU


def working_bytes(values: int, *, whole: bool) -> int:
    """Return the most GPU memory that it takes to compute a weight with this many values.

    `whole` says that all of the weight must be on the GPU at once, and not just a chunk.
    """
    elements = _CHUNK_BUFFERS * min(values, GPU_CHUNK_ELEMENTS)
    if whole:
        elements += _WHOLE_COPIES * values
    return _FLOAT32_BYTES * elements
