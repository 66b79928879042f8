"""Apply an update of any adapter type to a weight. The loaders, the host patches and the CLI all run this code.

Each type's own arithmetic is in formulas.py, rotation.py or dora.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ..core.errors import WeightloomError
from ..core.kernels import largest
from ..core.weights import Fill, Shape
from ..core.wording import first_few
from .dora import gains_by_column, set_row_lengths
from .formulas import ADDERS, Add, Matrices
from .kinds import KINDS, ROTATIONS, is_by_column
from .names import Slot
from .rotation import rotated, rotations_from
from .update import Update

Factors = Mapping[str, torch.Tensor]
"""An update's tensors in memory, by role."""
Apply = Callable[[torch.Tensor, int], None]
"""apply(rows, start) changes some float32 rows in place. `start` counts from the top of the update's slot."""


def read_factors(update: Update) -> dict[str, torch.Tensor]:
    """Read an update's tensors as stored, and refuse NaN and infinity. A rotation's blocks become its matrices."""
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
        for role in _roles_to_scale(update.kind, factors):
            factors[role] = factors[role].float() * gain
    return replace(update, scale=1.0, strength=1.0), factors


def _roles_to_scale(kind: str, factors: Factors) -> list[str]:
    """The factors to multiply by a number, so that the change is multiplied by it: one for each of its terms."""
    by_row = [role for role in KINDS[kind].by_row if role in factors]
    roles = by_row[:1]
    if "a1" in factors:  # GLoRA's other term
        roles.append("a1")
    return roles


def reads_whole_weight(update: Update) -> bool:
    """True for a rotation or a DoRA by columns, in which each row depends on other rows of the weight."""
    if update.kind in ROTATIONS:
        return True
    magnitude = update.tensors.get("magnitude")
    return magnitude is not None and is_by_column(magnitude.shape, update.slot.rows)


def rows_of(matrix: torch.Tensor) -> Fill:
    """A `Fill` that copies rows from a matrix, less any columns that another update has added."""

    def fill(out: torch.Tensor, start: int) -> None:
        out.copy_(matrix[start : start + len(out), : out.shape[1]])

    return fill


def prepare(update: Update, stored: Factors, before: Fill, device: torch.device) -> Apply:
    """Do the work that all rows share, and return the function that applies the update to some of them.

    `before` gives the whole weight as it is ahead of this update; a rotation or a DoRA by columns needs it.
    """
    slot = update.slot
    factors = {role: factor.to(device, torch.float32) for role, factor in stored.items()}
    magnitude = factors.pop("magnitude", None)
    strength = factors.pop("strength", update.strength)

    if update.kind in ROTATIONS:
        # Under DoRA the strength comes in last, so the rotation is made in full.
        rotation_strength = strength if magnitude is None else 1.0
        add = _rotation_adder(slot, factors, rotation_strength, before, device)
    else:
        add = ADDERS[update.kind](_as_matrices(factors, slot))

    if magnitude is None and (update.kind in ROTATIONS or not update.needs_weight):
        return lambda rows, start: add(rows, start, update.scale * update.strength)

    # DoRA, GLoRA and set_weight are merged at full strength, and the weight then moves part of the way there.
    column_gains = None
    if magnitude is not None and is_by_column(tuple(magnitude.shape), slot.rows):
        column_gains = gains_by_column(update, magnitude, add, before, device)

    def apply(rows: torch.Tensor, start: int) -> None:
        merged = rows.clone()
        add(merged, start, update.scale)
        if column_gains is not None:
            merged.mul_(column_gains)
        elif magnitude is not None:
            set_row_lengths(merged, start, magnitude)
        rows.lerp_(merged, strength)  # so that strength 0 is the model without it

    return apply


def _rotation_adder(
    slot: Slot, factors: Factors, strength: torch.Tensor | float, before: Fill, device: torch.device
) -> Add:
    """Rotate the whole slot now, and return an `Add` that replaces rows with their rotated ones."""
    whole = torch.empty((slot.rows, slot.columns), dtype=torch.float32, device=device)
    before(whole, slot.start)
    return ADDERS["set_weight"]({"set_weight": rotated(whole, factors, strength)})


def _as_matrices(factors: Factors, slot: Slot) -> Matrices:
    matrices = {}
    for role, factor in factors.items():
        rows = slot.rows if role in ("diff", "set_weight") else len(factor)
        matrices[role] = factor.reshape(rows, -1)
    return matrices


def grown_shape(shape: Shape, update: Update) -> Shape:
    """The shape that a weight has after an update: its own, or a larger one if the update's slot reaches beyond it."""
    if not shape:
        return shape
    needed = (update.slot.stop, *update.slot.shape[1:])
    return tuple(map(max, shape, needed))


def grown(weight: torch.Tensor, shape: Shape) -> torch.Tensor:
    """The weight padded with zeros to a shape, or the weight itself if it has that shape."""
    if tuple(weight.shape) == shape:
        return weight
    larger = weight.new_zeros(shape)
    corner = tuple(map(slice, weight.shape))
    larger[corner] = weight
    return larger


def apply_to_whole(update: Update, factors: Factors, weight: torch.Tensor) -> torch.Tensor:
    """Change a whole, contiguous float32 weight: in place, unless it has to grow."""
    slot = update.slot
    weight = grown(weight, grown_shape(tuple(weight.shape), update))
    rows = len(weight) if weight.ndim else 1
    matrix = weight.view(rows, -1)[:, : slot.columns]  # another update may have added columns
    apply = prepare(update, factors, rows_of(matrix), weight.device)
    apply(matrix[slot.start : slot.stop], 0)
    return weight
