"""The arithmetic of every adapter type. The loaders, the host patches and the CLI all run this code."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ..core.errors import WeightloomError
from ..core.kernels import largest
from ..core.weights import CHUNK_ELEMENTS, Fill
from ..core.wording import some
from .file import is_by_column
from .plan import Update

Factors = Mapping[str, torch.Tensor]
Apply = Callable[[torch.Tensor, int], None]
"""apply(rows, start) changes some float32 rows in place. `start` counts from the top of the update's slot."""


def read_factors(update: Update) -> dict[str, torch.Tensor]:
    """An update's tensors as stored, checked."""
    factors = {role: weight.read() for role, weight in update.tensors.items()}
    if not all(math.isfinite(largest(factor)) for factor in factors.values()):
        raise WeightloomError(
            f"{update.source} has NaN or infinity in {some([update.module])}. "
            "Its training diverged or the file is damaged; use an earlier save, or download it again."
        )
    return factors


def with_strength_as_data(update: Update, stored: Factors, device: torch.device) -> tuple[Update, Factors]:
    """The same change on a device, with no number left outside its tensors for torch.compile to specialise on."""
    factors = {role: factor.to(device) for role, factor in stored.items()}
    gain = update.scale
    if "magnitude" in factors:  # a DoRA is not linear in its strength
        factors["strength"] = torch.tensor(update.strength, device=device)
    else:
        gain *= update.strength
    role = next(role for role in ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a", "diff") if role in factors)
    factors[role] = factors[role].float() * gain
    return replace(update, scale=1.0, strength=1.0), factors


def _adder(kind: str, factors: Factors) -> Callable[[torch.Tensor, int, float], None]:
    """add(rows, start, alpha) adds alpha times the matching rows of the change."""

    def product(name: str, rows: slice = slice(None)) -> torch.Tensor:
        return factors[name][rows] if name in factors else factors[f"{name}_a"][rows] @ factors[f"{name}_b"]

    if kind == "LoKr":
        outer, inner = product("lokr_w1"), product("lokr_w2")

    def add(rows: torch.Tensor, start: int, alpha: float) -> None:
        span = slice(start, start + len(rows))
        if kind == "LoRA":
            rows.addmm_(factors["up"][span], factors["down"], alpha=alpha)
        elif kind == "LoHa":
            rows.addcmul_(product("hada_w1", span), product("hada_w2", span), value=alpha)
        elif kind == "LoKr":
            index = torch.arange(span.start, span.stop, device=rows.device)
            left, right = outer[index // len(inner)], inner[index % len(inner)]
            rows.view(len(rows), left.shape[1], -1).addcmul_(left[:, :, None], right[:, None, :], value=alpha)
        else:
            rows.add_(factors["diff"][span], alpha=alpha)

    return add


def prepare(update: Update, stored: Factors, before: Fill, device: torch.device) -> Apply:
    """`before` gives the whole weight as it is ahead of this update; only a DoRA by columns needs it."""
    slot = update.slot
    height = slot.stop - slot.start
    factors = {role: factor.to(device, torch.float32) for role, factor in stored.items()}
    magnitude, strength = factors.pop("magnitude", None), factors.pop("strength", update.strength)
    shaped = {role: f.reshape(height if role == "diff" else len(f), -1) for role, f in factors.items()}
    add = _adder(update.kind, shaped)
    if magnitude is None:
        return lambda rows, start: add(rows, start, update.scale * update.strength)

    # DoRA: the merged weight gives the direction, and the magnitude its length.
    tiny = torch.finfo(torch.float32).tiny
    by_column = None
    if is_by_column(tuple(magnitude.shape), height):
        columns = math.prod(slot.shape[1:])
        squares = torch.zeros(magnitude.numel(), dtype=torch.float32, device=device)
        step = max(1, CHUNK_ELEMENTS // columns)
        for start in range(0, height, step):
            rows = torch.empty((min(step, height - start), columns), dtype=torch.float32, device=device)
            before(rows, slot.start + start)
            add(rows, start, update.scale)
            squares += rows.square_().view(len(rows), len(squares), -1).sum(dim=(0, 2))
        by_column = (magnitude.flatten() / squares.sqrt_().clamp_min_(tiny)).repeat_interleave(columns // len(squares))
    by_row = magnitude.reshape(-1, 1)

    def apply(rows: torch.Tensor, start: int) -> None:
        merged = rows.clone()
        add(merged, start, update.scale)
        if by_column is None:
            merged.div_(merged.norm(dim=1, keepdim=True).clamp_min_(tiny)).mul_(by_row[start : start + len(rows)])
        else:
            merged.mul_(by_column)
        rows.lerp_(merged, strength)  # so that strength 0 is the model without it

    return apply


def apply_to_whole(update: Update, factors: Factors, weight: torch.Tensor) -> None:
    """Change a whole, contiguous float32 weight in place."""
    matrix = weight.view(len(weight) if weight.ndim else 1, -1)

    def before(out: torch.Tensor, start: int) -> None:
        out.copy_(matrix[start : start + len(out)])

    prepare(update, factors, before, weight.device)(matrix[update.slot.start : update.slot.stop], 0)
