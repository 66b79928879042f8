"""A stack of LoRAs as changes, planned just as they would be for merging."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from ..core.errors import WeightloomError
from ..core.meter import Meter
from ..core.weights import Blank, Weight
from ..core.wording import first_few
from ..lora.apply import Adapted
from ..lora.file import is_finite
from ..lora.formulas import as_pair, rank_as_pair
from ..lora.maths import grown_shape, read_factors
from ..lora.names import Slot, Target
from ..lora.plan import LoraPlan
from ..lora.update import Update, updates_of
from .changes import Change, Difference, Place, out_of_reach, places_in
from .dialects import Dialect
from .svd import Pair


def changes_of(
    plans: Sequence[LoraPlan], target: Target, base: Mapping[str, Weight] | None, dialect: Dialect
) -> list[Change]:
    """The change that the plans make together to each place. `base` is needed if any update needs the weight."""
    by_weight = _updates_by_weight(plans, target)
    shapes = {name: target.shapes[name] for name in by_weight}
    changes = []
    for place in places_in(shapes, target.family, dialect, text=target.text):
        updates = by_weight[place.weight]
        updates_here = [update for update in updates if _touches(update, place)]
        if not updates_here:
            continue
        before: Weight = Blank(shapes[place.weight])
        if any(update.needs_weight for update in updates):
            assert base is not None, "whoever planned these has asked for it"
            before = base[place.weight]
        after = before
        for update in updates:
            after = Adapted(after, update, Meter())
        values = place.cut_from(Difference(after, before))
        changes.append(Change(place, values, _as_pairs(updates_here, place)))
    return changes


def unplaced_changes(plans: Sequence[LoraPlan]) -> list[Change]:
    """The changes that were left out for want of a place, as far as they can be measured without a weight."""
    changes = []
    for plan in plans:
        for module in plan.unplaced:
            if module.needs_weight or not module.fits(module.own_shape) or not is_finite(module.tensors):
                continue
            slot = Slot(f"{module.name}.weight", 0, module.own_shape)
            scale = plan.scaling.of(module).factor
            for update in updates_of(plan.effect.name, module, slot, scale, plan.lora.strength):
                changes.append(out_of_reach(module.name, Adapted(Blank(update.slot.shape), update, Meter())))
    return changes


def _updates_by_weight(plans: Sequence[LoraPlan], target: Target) -> dict[str, list[Update]]:
    """Each weight's updates, in the stack's order. One that makes its weight larger is refused."""
    by_weight: dict[str, list[Update]] = {}
    for plan in plans:
        for update in plan.updates:
            shape = target.shapes[update.slot.weight]
            if grown_shape(shape, update) != shape:
                raise WeightloomError(
                    f"{update.source} widens {first_few([update.module])}, which a plain LoRA cannot. "
                    "Bake it into the model."
                )
            by_weight.setdefault(update.slot.weight, []).append(update)
    return by_weight


def _touches(update: Update, place: Place) -> bool:
    return update.slot.start < place.stop and place.start < update.slot.stop


def _as_pairs(updates: Sequence[Update], place: Place) -> Sequence[Pair]:
    """Each update as the product of two factors. Empty unless every one of them has that form."""
    if not place.is_matrix:
        return ()
    pairs = []
    for update in updates:
        rank = rank_as_pair(update.kind, update.tensors)
        if update.needs_weight or rank is None:
            return ()
        pairs.append(Pair(rank, partial(_read_pair, update, place)))
    return pairs


def _read_pair(update: Update, place: Place) -> tuple[torch.Tensor, torch.Tensor]:
    """An update's up and down for one place. Up has the scale and strength in it, and zeros in rows out of its slot."""
    matrices = {role: factor.float().flatten(1).contiguous() for role, factor in read_factors(update).items()}
    up, down = as_pair(update.kind, matrices)
    slot = update.slot
    low = max(slot.start, place.start)
    high = min(slot.stop, place.stop)
    placed_up = torch.zeros(place.rows, up.shape[1])
    placed_up[low - place.start : high - place.start] = up[low - slot.start : high - slot.start]
    return placed_up * (update.scale * update.strength), down
