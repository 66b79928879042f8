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
from ..lora.maths import grown_shape, read_factors
from ..lora.names import Target
from ..lora.plan import LoraPlan
from ..lora.update import Update
from .changes import Change, Difference, Place, places_in
from .svd import Pair


def changes_of(
    plans: Sequence[LoraPlan], target: Target, base: Mapping[str, Weight] | None, prefix: str
) -> list[Change]:
    by_weight: dict[str, list[Update]] = {}
    for update in (update for plan in plans for update in plan.updates):
        if grown_shape(target.shapes[update.slot.weight], update) != target.shapes[update.slot.weight]:
            raise WeightloomError(
                f"{update.source} widens {first_few([update.module])}, which a plain LoRA cannot. "
                "Bake it into the model."
            )
        by_weight.setdefault(update.slot.weight, []).append(update)
    changes = []
    for place in places_in({name: target.shapes[name] for name in by_weight}, target.family, prefix, text=target.text):
        updates = by_weight[place.weight]
        if inside := [
            update for update in updates if update.slot.start < place.stop and place.start < update.slot.stop
        ]:
            start: Weight = Blank(target.shapes[place.weight])
            if any(update.needs_weight for update in updates):
                assert base is not None, "whoever planned these has asked for it"
                start = base[place.weight]
            end = start
            for update in updates:
                end = Adapted(end, update, Meter())
            pairs = [pair for update in inside if (pair := _pair(update, place))]
            changes.append(Change(place, place.of(Difference(end, start)), pairs if len(pairs) == len(inside) else ()))
    return changes


def _pair(update: Update, place: Place) -> Pair | None:
    """None for a type that has no factors, or only ones as large as the matrix."""
    tensors = update.tensors
    if update.needs_weight or not place.is_matrix:
        return None
    if update.kind == "LoRA":
        rank = tensors["down"].rows
    elif update.kind == "LoHa":
        rank = tensors["hada_w1_b"].rows * tensors["hada_w2_b"].rows
    elif update.kind == "LoKr" and "lokr_w2_b" in tensors:
        rank = tensors["lokr_w1" if "lokr_w1" in tensors else "lokr_w1_b"].rows * tensors["lokr_w2_b"].rows
    else:
        return None
    return Pair(rank, partial(_read_pair, update, place))


def _read_pair(update: Update, place: Place) -> tuple[torch.Tensor, torch.Tensor]:
    factors = {role: factor.float().flatten(1).contiguous() for role, factor in read_factors(update).items()}
    if update.kind == "LoHa":  # each column of one product's factor times each of the other's
        up = (factors["hada_w1_a"][:, :, None] * factors["hada_w2_a"][:, None]).flatten(1)
        down = (factors["hada_w1_b"][:, None] * factors["hada_w2_b"][None]).flatten(0, 1)
    elif update.kind == "LoKr":  # kron(AB, CD) is kron(A, C) kron(B, D)
        right = factors["lokr_w1" if "lokr_w1" in factors else "lokr_w1_b"]
        left = factors.get("lokr_w1_a", torch.eye(len(right)))
        up, down = torch.kron(left, factors["lokr_w2_a"]), torch.kron(right, factors["lokr_w2_b"])
    else:
        up, down = factors["up"], factors["down"]
    slot = update.slot
    low, high = max(slot.start, place.start), min(slot.stop, place.stop)
    rows = torch.zeros(place.stop - place.start, up.shape[1])
    rows[low - place.start : high - place.start] = up[low - slot.start : high - slot.start]
    return rows * (update.scale * update.strength), down
