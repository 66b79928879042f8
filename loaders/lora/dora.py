"""DoRA: W = magnitude * V / norm(V), where V is the weight with the adapter's change merged into it.

So the merged weight gives the direction, and the magnitude its length. The norm is taken of each output's row, or of
each input's columns. Liu et al. 2024, arXiv:2402.09353.
"""

from __future__ import annotations

import torch

from ..core.weights import CHUNK_ELEMENTS, Fill
from .formulas import Add
from .update import Update

_SMALLEST_NORM = torch.finfo(torch.float32).tiny


def set_row_lengths(merged: torch.Tensor, start: int, magnitude: torch.Tensor) -> None:
    """Scale the rows of V that begin at `start` to their magnitudes, in place."""
    lengths = magnitude.reshape(-1, 1)[start : start + len(merged)]
    norms = merged.norm(dim=1, keepdim=True).clamp_min_(_SMALLEST_NORM)
    merged.div_(norms).mul_(lengths)


def gains_by_column(
    update: Update, magnitude: torch.Tensor, add: Add, before: Fill, device: torch.device
) -> torch.Tensor:
    """magnitude / norm(V) for each column. The norms need every row, so this merges the whole weight, in chunks."""
    slot = update.slot
    inputs = magnitude.numel()
    squares = torch.zeros(inputs, dtype=torch.float32, device=device)
    chunk_rows = max(1, CHUNK_ELEMENTS // slot.columns)
    for start in range(0, slot.rows, chunk_rows):
        count = min(chunk_rows, slot.rows - start)
        merged = torch.empty((count, slot.columns), dtype=torch.float32, device=device)
        before(merged, slot.start + start)
        add(merged, start, update.scale)
        squares += merged.square_().view(count, inputs, -1).sum(dim=(0, 2))
    norms = squares.sqrt_().clamp_min_(_SMALLEST_NORM)
    kernel_size = slot.columns // inputs  # a convolution has this many columns for each input
    return (magnitude.flatten() / norms).repeat_interleave(kernel_size)
