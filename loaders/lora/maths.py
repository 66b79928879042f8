"""The arithmetic of every adapter type. The loaders, the host patches and the CLI all run this code."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ..core.errors import WeightloomError
from ..core.kernels import largest
from ..core.weights import CHUNK_ELEMENTS, Fill, Shape
from ..core.wording import first_few
from .kinds import KINDS, ROTATIONS, is_by_column
from .rotation import rotated, rotations_from
from .update import Update

Factors = Mapping[str, torch.Tensor]
Apply = Callable[[torch.Tensor, int], None]
"""apply(rows, start) changes some float32 rows in place. `start` counts from the top of the update's slot."""


def read_factors(update: Update) -> dict[str, torch.Tensor]:
    """An update's tensors as stored, checked. A rotation's blocks are made into its matrices."""
    factors = {role: weight.read() for role, weight in update.tensors.items()}
    if not all(math.isfinite(largest(factor)) for factor in factors.values()):
        raise WeightloomError(
            f"{update.source} has NaN or infinity in {first_few([update.module])}. "
            "Those are broken numbers, from training that went wrong. Use an earlier save of it."
        )
    if update.kind in ROTATIONS:
        factors["oft_blocks"] = rotations_from(factors["oft_blocks"], update.scale)
    return factors


def with_strength_as_data(update: Update, stored: Factors, device: torch.device) -> tuple[Update, Factors]:
    """The same change on a device, with no number left outside its tensors for torch.compile to specialise on."""
    factors = {role: factor.to(device) for role, factor in stored.items()}
    gain = update.scale
    if update.needs_weight:  # these are not linear in their strength
        factors["strength"] = torch.tensor(update.strength, device=device)
    else:
        gain *= update.strength
    if update.kind not in ROTATIONS:
        roles = [role for role in KINDS[update.kind].by_row if role in factors][:1] + ["a1"] * ("a1" in factors)
        factors |= {role: factors[role].float() * gain for role in roles}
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
        elif kind == "GLoRA":
            by_input = rows.view(len(rows), len(factors["a1"]), -1).transpose(1, 2)
            mixed = (by_input @ factors["a1"] @ factors["a2"]).transpose(1, 2).reshape(rows.shape)
            rows.add_(mixed, alpha=alpha).addmm_(factors["b1"][span], factors["b2"], alpha=alpha)
        elif kind == "set_weight":
            rows.copy_(factors["set_weight"][span])
        else:
            rows.add_(factors["diff"][span], alpha=alpha)

    return add


def reads_whole_weight(update: Update) -> bool:
    magnitude, height = update.tensors.get("magnitude"), update.slot.stop - update.slot.start
    return update.kind in ROTATIONS or (magnitude is not None and is_by_column(magnitude.shape, height))


def rows_of(matrix: torch.Tensor) -> Fill:
    """Less any columns that another update has added."""

    def fill(out: torch.Tensor, start: int) -> None:
        out.copy_(matrix[start : start + len(out), : out.shape[1]])

    return fill


def prepare(update: Update, stored: Factors, before: Fill, device: torch.device) -> Apply:
    """`before` gives the whole weight as it is ahead of this update; a rotation or a DoRA by columns needs it."""
    slot = update.slot
    height = slot.stop - slot.start
    factors = {role: factor.to(device, torch.float32) for role, factor in stored.items()}
    magnitude, strength = factors.pop("magnitude", None), factors.pop("strength", update.strength)
    if update.kind in ROTATIONS:
        whole = torch.empty((height, slot.columns), dtype=torch.float32, device=device)
        before(whole, slot.start)
        turned = rotated(whole, factors, strength if magnitude is None else 1.0)
        add = _adder("set_weight", {"set_weight": turned})
    else:
        whole_rows = ("diff", "set_weight")
        add = _adder(update.kind, {r: f.reshape(height if r in whole_rows else len(f), -1) for r, f in factors.items()})
    if magnitude is None and (update.kind in ROTATIONS or not update.needs_weight):
        return lambda rows, start: add(rows, start, update.scale * update.strength)

    # DoRA: the merged weight gives the direction, and the magnitude its length.
    tiny = torch.finfo(torch.float32).tiny
    by_column = None
    if magnitude is not None and is_by_column(tuple(magnitude.shape), height):
        columns = slot.columns
        squares = torch.zeros(magnitude.numel(), dtype=torch.float32, device=device)
        step = max(1, CHUNK_ELEMENTS // columns)
        for start in range(0, height, step):
            rows = torch.empty((min(step, height - start), columns), dtype=torch.float32, device=device)
            before(rows, slot.start + start)
            add(rows, start, update.scale)
            squares += rows.square_().view(len(rows), len(squares), -1).sum(dim=(0, 2))
        by_column = (magnitude.flatten() / squares.sqrt_().clamp_min_(tiny)).repeat_interleave(columns // len(squares))

    def apply(rows: torch.Tensor, start: int) -> None:
        merged = rows.clone()
        add(merged, start, update.scale)
        if by_column is not None:
            merged.mul_(by_column)
        elif magnitude is not None:
            lengths = magnitude.reshape(-1, 1)[start : start + len(rows)]
            merged.div_(merged.norm(dim=1, keepdim=True).clamp_min_(tiny)).mul_(lengths)
        rows.lerp_(merged, strength)  # so that strength 0 is the model without it

    return apply


def grown_shape(shape: Shape, update: Update) -> Shape:
    slot = update.slot
    return tuple(map(max, shape, (slot.stop, *slot.shape[1:]))) if shape else shape


def grown(weight: torch.Tensor, shape: Shape) -> torch.Tensor:
    if tuple(weight.shape) == shape:
        return weight
    larger = weight.new_zeros(shape)
    larger[tuple(map(slice, weight.shape))] = weight
    return larger


def apply_to_whole(update: Update, factors: Factors, weight: torch.Tensor) -> torch.Tensor:
    """Change a whole, contiguous float32 weight: in place, unless it has to grow."""
    weight = grown(weight, grown_shape(tuple(weight.shape), update))
    matrix = weight.view(len(weight) if weight.ndim else 1, -1)[:, : update.slot.columns]  # another may have grown it
    prepare(update, factors, rows_of(matrix), weight.device)(matrix[update.slot.start : update.slot.stop], 0)
    return weight
