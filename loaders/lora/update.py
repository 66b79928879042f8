"""What one module of a LoRA does to one weight."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.stacking import PlainStack
from ..core.weights import Plain
from .file import Module
from .kinds import KINDS, ROTATIONS, Roles, is_by_column
from .names import Slot


@dataclass(frozen=True)
class Update:
    """One module's change to some rows of one weight. A slot that is larger than the weight makes that grow."""

    source: str
    module: str
    kind: str
    tensors: Roles
    slot: Slot
    scale: float
    """As trained."""
    strength: float
    """As asked for."""

    @property
    def needs_weight(self) -> bool:
        return KINDS[self.kind].needs_weight or "magnitude" in self.tensors


def _by_row(module: Module, slot: Slot) -> list[str]:
    roles = [*KINDS[module.kind].by_row, "diff_b", "up_bias"]
    if "magnitude" in module.tensors and not is_by_column(module.tensors["magnitude"].shape, slot.shape[0]):
        roles.append("magnitude")
    return [role for role in roles if role in module.tensors]


def can_take(slot: Slot, module: Module) -> bool:
    if not module.fits(slot.shape):
        return False
    return not slot.swapped or (
        module.kind not in ROTATIONS and all(module.tensors[role].rows % 2 == 0 for role in _by_row(module, slot))
    )


def _swapped(factor: Plain) -> Plain:
    half = factor.rows // 2
    return PlainStack([factor.slice(half, factor.rows), factor.slice(0, half)])


def updates_of(source: str, module: Module, slot: Slot, scale: float, strength: float) -> list[Update]:
    """One for the weight and one for its bias, of those that the module changes."""
    swaps = {role: _swapped(module.tensors[role]) for role in _by_row(module, slot)} if slot.swapped else {}
    tensors, updates = {**module.tensors, **swaps}, []
    if factors := {role: tensors[role] for role in module.factors}:
        place = Slot(slot.weight, slot.start, module.shape_on(slot.shape))
        updates.append(Update(source, module.name, module.kind, factors, place, scale, strength))
    for role, factor in (("diff_b", 1.0), ("up_bias", scale)):
        if role in tensors:
            rows = Slot(slot.weight.removesuffix("weight") + "bias", slot.start, module.shape_on(slot.shape)[:1])
            updates.append(Update(source, module.name, "diff", {"diff": tensors[role]}, rows, factor, strength))
    return updates
