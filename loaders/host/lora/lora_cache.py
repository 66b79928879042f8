"""LoRAs made ready for a live model: planned, read and measured. A new strength redoes only its own LoRA."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from ...core.report import Report
from ...core.weights import Described, Weight, fill_for
from ...files.sources import locate
from ...lora.apply import Adapted
from ...lora.maths import read_factors
from ...lora.names import Target
from ...lora.overlap import Imprint, grids_for
from ...lora.plan import LoraPlan, plan_lora
from ...quant.ggml import is_ggml
from ...quant.quantised import Quantised
from ...recipe.lora import Lora, OtherModel, telling_apart
from ...recipe.steps import ALL_STEPS, StepRange
from ..catalog.dropdowns import files_of_lora
from ..catalog.lora_stack import StackedLora
from ..patcher.live import Live
from ..patcher.patches import LoraChange, Scope

_MEASURED_ROWS = 64
_ORDER = itertools.count(1)


@dataclass(frozen=True)
class _Prepared:
    """One LoRA, ready for one model."""

    plan: LoraPlan | None
    changes: Sequence[LoraChange]
    report: Report
    """What planning it had to say, which is said again at each use."""


_last_stack: WeakKeyDictionary[Any, dict[object, _Prepared]] = WeakKeyDictionary()
"""The LoRAs last prepared for each model. It holds the factors that the last result held, and no others."""
_imprints: WeakKeyDictionary[Any, WeakValueDictionary[object, Imprint]] = WeakKeyDictionary()
"""Those that are in use on each model. They do not depend on a strength."""


def prepare_for(
    model: Any,
    live: Live[Described],
    loras: Sequence[StackedLora],
    target: Target,
    report: Report,
    *,
    other: OtherModel,
    taken: frozenset[str],
) -> tuple[list[LoraPlan], list[LoraChange]]:
    """Return the LoRAs' plans and all their changes, reusing those that are the same as last time.

    `taken` is the modules that the target has been told belong to another model.
    """
    previous_stack = _last_stack.pop(model, {})
    stack = {}
    plans: list[LoraPlan] = []
    changes: list[LoraChange] = []
    labels = telling_apart([stacked.lora for stacked in loras])
    for (lora, steps, name), label in zip(loras, labels, strict=True):
        files = tuple(files_of_lora(locate(lora.source)))
        key: object = (lora, label, other, taken, files)
        prepared = previous_stack.get(key) or _with_imprint(
            _prepare(lora, label, live, target, other), model, files, target
        )
        stack[key] = prepared
        report.take_over(prepared.report)
        if prepared.plan:
            plan = replace(prepared.plan, order=next(_ORDER))
            plans.append(plan)
            scope = Scope(_steps_on(target, plan.effect.name, steps, report))
            changes += [replace(change, plan=plan, scope=scope, listed_as=name) for change in prepared.changes]
    _last_stack[model] = stack
    return plans, changes


def _steps_on(target: Target, name: str, steps: StepRange, report: Report) -> StepRange:
    """The steps in which a LoRA acts on this target."""
    if steps != ALL_STEPS and target.text:
        report.note(f"A text encoder has no steps, so the layers of {name} for it are applied whole.")
        return ALL_STEPS
    if steps != ALL_STEPS:
        report.note(f"{name} acts {steps}.")
    return steps


def _prepare(lora: Lora, label: str | None, live: Live[Described], target: Target, other: OtherModel) -> _Prepared:
    report = Report()
    plan = plan_lora(lora, label, target, report, other=other)
    if not plan:
        return _Prepared(plan, [], report)
    changes = []
    for update in plan.updates:
        weight = live.weights[update.slot.weight]
        # ComfyUI-GGUF patches at each step, and never rounds again.
        is_on_quantised = weight.is_low_precision and not is_ggml(weight)
        changes.append(LoraChange(plan, update, read_factors(update), is_on_quantised))
        _measure(weight, changes[-1])
    return _Prepared(plan, changes, report)


def _with_imprint(prepared: _Prepared, model: Any, files: object, target: Target) -> _Prepared:
    if not prepared.plan or target.text:
        return prepared
    lora = prepared.plan.lora
    imprints = _imprints.setdefault(model, WeakValueDictionary())
    key = (files, lora.block_weights, lora.depth)
    imprint = imprints.get(key)
    if imprint is None:
        changes = [(change.update, change.factors) for change in prepared.changes]
        imprint = imprints[key] = Imprint(changes, lora.strength, grids_for(target.shapes))
    return replace(prepared, changes=[replace(change, imprint=imprint) for change in prepared.changes])


def _measure(weight: Described, change: LoraChange) -> None:
    """Add the size of a change to its plan's meter, from a few rows: merging all would make each new strength slow."""
    is_block_scaled = isinstance(weight, Quantised) and weight.codec.scaling(weight) == "block"
    if not isinstance(weight, Weight) or is_block_scaled:
        return  # there is no cheap way to a few rows of those
    slot = change.update.slot
    rows = torch.empty(min(_MEASURED_ROWS, slot.stop - slot.start), slot.columns, dtype=torch.float32)
    adapted = Adapted(weight, change.update, change.plan.effect.change, change.factors)
    fill = fill_for(adapted, rows.device)
    fill(rows, slot.start)
