"""Small tensor routines that the hot loop spends its time in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch

_PIECE_ELEMENTS = 1 << 18
_INNER_HADAMARD_SIZE = 16


def pieces(rows: torch.Tensor) -> Sequence[torch.Tensor]:
    """Split a matrix on the CPU into views of a few rows each. On a GPU it stays in one piece.

    This is for work that makes many passes and temporaries, which a CPU does up to twice as fast on less at a time.
    """
    if rows.device.type != "cpu":
        return [rows]
    rows_per_piece = max(1, _PIECE_ELEMENTS // rows.shape[1])
    return torch.split(rows, rows_per_piece)


def widen(rows: torch.Tensor, out: torch.Tensor) -> None:
    """Copy stored values into a float32 matrix, exactly."""
    rows = rows.to(out.device)
    if rows.dtype == torch.float8_e4m3fn and out.device.type == "cpu" and math.isfinite(largest(rows)):
        # Six times faster than torch's cast: the same bits, moved into a float16, are the value / 256.
        # The shift leaves a second copy of the sign in the exponent's top bit, which the mask clears.
        bits = rows.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        out.copy_(bits.view(torch.float16)).mul_(256.0)
    else:
        out.copy_(rows)


def largest(values: torch.Tensor) -> float:
    """Return the largest magnitude, which is not finite if any value is not."""
    if not values.numel():
        return 0.0
    if values.element_size() < 4:
        # Magnitudes sort like their bit patterns less the sign, with infinity and NaN on top.
        if values.element_size() == 1:
            magnitude_bits = values.view(torch.uint8).bitwise_and(0x7F)
        else:
            magnitude_bits = values.view(torch.int16).bitwise_and(0x7FFF)
        return float(magnitude_bits.amax().view(values.dtype).float())
    low, high = torch.aminmax(values)
    return float(torch.maximum(-low, high))


@cache
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    """Return the regular Hadamard matrix that the convrot format is defined by, scaled to be its own inverse."""
    matrix = torch.ones(1, 1, device="cpu")
    seed = (1 - 2 * torch.eye(4, device="cpu").flip(0)) / 2
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix.to(device)


def rotate(values: torch.Tensor, group: int) -> None:
    """Multiply each `group` columns by the Hadamard matrix, in place. Doing it twice gives the values back."""
    # The matrix is a Kronecker product, so two small products do the work of one large one.
    inner = min(group, _INNER_HADAMARD_SIZE)
    outer = group // inner
    shape = (-1, outer, inner)
    for piece in pieces(values.view(-1, group)):
        mixed = piece.view(-1, inner) @ _hadamard(inner, values.device)
        torch.matmul(_hadamard(outer, values.device), mixed.view(shape), out=piece.view(shape))
