"""What the encoders of block formats share. They work on blocks as columns, where torch is several times as fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

TINY = 1e-30


def as_columns(values: torch.Tensor, size: int) -> torch.Tensor:
    """Return a matrix in which each run of `size` values is a column."""
    return values.reshape(-1, size).T.contiguous()


def as_rows(columns: torch.Tensor, rows: int) -> torch.Tensor:
    """Undo `as_columns`."""
    return columns.T.reshape(rows, -1)


def inverse(scales: torch.Tensor) -> torch.Tensor:
    """Return 1 / scale, but 0 for a scale of 0, so that a block of zeros stays one."""
    return torch.where(scales.abs() > TINY, 1 / scales, 0)


def sum_of_squares_(differences: torch.Tensor) -> torch.Tensor:
    """Return each block's sum of squares. The differences are overwritten."""
    return differences.mul_(differences).sum(dim=0)


def best_of(candidates: Iterable[torch.Tensor], error_of: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """For each block, the candidate with the least error. The last axis of a candidate runs over the blocks."""
    first, *others = candidates
    best = first
    least_error = error_of(first)
    for candidate in others:
        error = error_of(candidate)
        best = torch.where(error < least_error, candidate, best)
        least_error = torch.minimum(error, least_error)
    return best
