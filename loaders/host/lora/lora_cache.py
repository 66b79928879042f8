"""LoRAs made ready for a live model: planned, read and measured. A new strength redoes only its own LoRA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...core.report import Report
from ...core.weights import Described, Weight, fill_for
from ...files.sources import locate
from ...lora.apply import Adapted
from ...lora.maths import read_factors
from ...lora.names import Target
from ...lora.plan import LoraPlan, plan_lora
from ...quant.quantised import Quantised
from ...recipe.lora import Lora, OtherModel, telling_apart
from ..catalog.dropdowns import files_of_lora
from ..patcher.live import Live
from ..patcher.patches import LoraChange

_MEASURED_ROWS = 64


@dataclass(frozen=True)
class _Prepared:
    plan: LoraPlan | None
    changes: Sequence[LoraChange]
    said: Report


_last_stack: WeakKeyDictionary[Any, dict[object, _Prepared]] = WeakKeyDictionary()
"""By model. It holds the factors that the last result held, and no others."""


def prepare_for(
    model: Any,
    live: Live[Described],
    loras: Sequence[Lora],
    target: Target,
    report: Report,
    *,
    other: OtherModel,
    taken: frozenset[str],
) -> tuple[list[LoraPlan], list[LoraChange]]:
    """`taken` is the modules that the target has been told belong to another model."""
    before, now = _last_stack.pop(model, {}), {}
    plans: list[LoraPlan] = []
    changes: list[LoraChange] = []
    for lora, label in zip(loras, telling_apart(loras), strict=True):
        key: object = (lora, label, other, taken, *files_of_lora(locate(lora.source)))
        now[key] = prepared = before.get(key) or _prepare(lora, label, live, target, other)
        report.take_over(prepared.said)
        if prepared.plan:
            plans.append(plan := replace(prepared.plan))  # a save counts each plan once, however often it was applied
            changes += [replace(change, plan=plan) for change in prepared.changes]
    _last_stack[model] = now
    return plans, changes


def _prepare(lora: Lora, label: str | None, live: Live[Described], target: Target, other: OtherModel) -> _Prepared:
    plan = plan_lora(lora, label, target, said := Report(), other=other)
    changes = [LoraChange(plan, update, read_factors(update)) for update in plan.updates] if plan else []
    for change in changes:
        _measure(live.weights[change.update.slot.weight], change)
    return _Prepared(plan, changes, said)


def _measure(weight: Described, change: LoraChange) -> None:
    """The size of the change, from a few rows: merging every one would make each new strength slow."""
    if not isinstance(weight, Weight) or (isinstance(weight, Quantised) and weight.codec.scaling(weight) == "block"):
        return  # there is no cheap way to a few rows of those
    slot = change.update.slot
    rows = torch.empty(min(_MEASURED_ROWS, slot.stop - slot.start), slot.columns, dtype=torch.float32)
    fill_for(Adapted(weight, change.update, change.plan.effect.change, change.factors), rows.device)(rows, slot.start)
