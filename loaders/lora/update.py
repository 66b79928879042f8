"""What one module of a LoRA does to one weight."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.stacking import PlainStack
from ..core.weights import Plain
from .file import Module
from .kinds import BIAS_ROLES, KINDS, ROTATIONS, Roles, is_by_column
from .names import Slot


@dataclass(frozen=True)
class Update:
    """One module's change to some rows of one weight. A slot that is larger than the weight makes that grow."""

    source: str
    """What messages call the LoRA."""
    module: str
    kind: str
    tensors: Roles
    slot: Slot
    scale: float
    """What the change was multiplied by in training."""
    strength: float
    """What the user asked for, block weights included."""

    @property
    def needs_weight(self) -> bool:
        """Whether its change depends on the weight that it is applied to."""
        return KINDS[self.kind].needs_weight or "magnitude" in self.tensors


def _roles_by_row(module: Module, slot: Slot) -> list[str]:
    """Those of a module's tensors whose rows follow the weight's."""
    roles = [*KINDS[module.kind].by_row, *BIAS_ROLES]
    if "magnitude" in module.tensors and not is_by_column(module.tensors["magnitude"].shape, slot.shape[0]):
        roles.append("magnitude")
    return [role for role in roles if role in module.tensors]


def can_take(slot: Slot, module: Module) -> bool:
    """Whether a module fits a slot, and can have its halves swapped if the slot needs that."""
    if not module.fits(slot.shape):
        return False
    if not slot.swapped:
        return True
    if module.kind in ROTATIONS:
        return False
    return all(module.tensors[role].rows % 2 == 0 for role in _roles_by_row(module, slot))


def _with_halves_swapped(factor: Plain) -> Plain:
    half = factor.rows // 2
    return PlainStack([factor.slice(half, factor.rows), factor.slice(0, half)])


def updates_of(source: str, module: Module, slot: Slot, scale: float, strength: float) -> list[Update]:
    """A module's updates: one for the weight and one for its bias, of those that it changes."""
    tensors = dict(module.tensors)
    if slot.swapped:
        for role in _roles_by_row(module, slot):
            tensors[role] = _with_halves_swapped(module.tensors[role])
    shape = module.shape_on(slot.shape)

    updates = []
    factors = {role: tensors[role] for role in module.factors}
    if factors:
        weight_slot = Slot(slot.weight, slot.start, shape)
        updates.append(Update(source, module.name, module.kind, factors, weight_slot, scale, strength))
    # The bias of the up layer is scaled with that layer's product, but a bias diff is not.
    for role, bias_scale in (("diff_b", 1.0), ("up_bias", scale)):
        if role in tensors:
            bias_slot = Slot(slot.bias, slot.start, shape[:1])
            diff = {"diff": tensors[role]}
            updates.append(Update(source, module.name, "diff", diff, bias_slot, bias_scale, strength))
    return updates
