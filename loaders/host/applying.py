"""Apply LoRAs in the graph, as patches on a clone, so that changing a strength reloads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import counted
from ..fidelity import report_fidelity
from ..lora.maths import read_factors
from ..lora.merging import Adapted
from ..lora.names import Slot, Target
from ..lora.plan import LoraPlan, plan_lora
from ..lora.stack import Lora
from ..precision.meter import Meter
from ..precision.quantised import PACKED_FORMATS
from ..report import Report
from ..weights import Weight
from .api import host
from .live import Live, Unreadable, outline
from .patches import LoraChange, add_changes

ON_QUANTISED = ("keep_beside", "merge")
_MEASURED_ROWS = 256


def apply_loras(model: Any, clip: Any, loras: Sequence[Lora], on_quantised: str, report: Report) -> tuple[Any, Any]:
    model, clip = model.clone(), clip.clone() if clip is not None else None
    patchers = {"model": model} if clip is None else {"model": model, "text_encoder": clip.patcher}
    applied: set[str] = set()
    for kind, patcher in patchers.items():
        live = outline(patcher, kind)
        if live.elsewhere and kind == "text_encoder":  # several encoders: only the host knows which is which
            live = live.unidentified()
        target = _target(patcher, live, text=kind == "text_encoder")
        plans = [plan for lora in loras if (plan := plan_lora(lora, target, report, with_other=clip is not None))]
        narrow = sum(_add(patcher, live, plan, beside=on_quantised == "keep_beside") for plan in plans)
        if narrow and on_quantised == "keep_beside":
            report.note(f"{counted(narrow, 'change')} to quantised layers kept beside the weights, not rounded again.")
        elif narrow:
            report.warn(
                f"{counted(narrow, 'change')} merged into quantised layers, which rounds those a second time. "
                "Choose keep_beside, or give the stack to the loader, for an accurate result."
            )
        report_fidelity(report, live.family, plans, Meter())
        applied |= {plan.name for plan in plans}
    report.summary = f"{counted(len(applied), 'LoRA')} applied"
    return model, clip


def _target(patcher: Any, live: Live, *, text: bool) -> Target:
    shapes = {name: weight.shape for name, weight in live.weights.items()}
    other_names = {}
    if live.family is None:
        keys = host("comfy.lora:model_lora_keys_clip") if text else host("comfy.lora:model_lora_keys_unet")
        for alias, place in keys(patcher.model, {}).items():
            key, offset, *function = (place, None) if isinstance(place, str) else place
            name = key.removeprefix(live.prefix)
            if name in shapes and not function and (offset is None or offset[0] == 0):
                start, shape = (offset[1], (offset[2], *shapes[name][1:])) if offset else (0, shapes[name])
                other_names[alias] = Slot(name, start, shape)
    return Target(live.label.replace("The", "the"), shapes, live.family, text, other_names)


def _add(patcher: Any, live: Live, plan: LoraPlan, *, beside: bool) -> int:
    """Returns how many of the changes are to quantised weights."""
    narrow = 0
    batches: dict[int, dict[str, LoraChange]] = {}  # one call takes a key once, and q, k and v share theirs
    for update in plan.updates:
        weight, key = live.weights[update.slot.weight], live.prefix + update.slot.weight
        change = LoraChange(plan, update, read_factors(update))
        _measure(weight, change)
        is_narrow = weight.narrow and len(weight.shape) == 2
        narrow += is_narrow
        if is_narrow and beside:
            patcher.add_weight_wrapper(key, change)
        else:
            batches.setdefault(update.slot.start, {})[key] = change
    for batch in batches.values():
        add_changes(patcher, batch)
    return narrow


def _measure(weight: Weight, change: LoraChange) -> None:
    """The size of the change, from a few rows: merging every one would make each new strength slow."""
    if isinstance(weight, Unreadable) or (weight.quant and weight.quant.format in PACKED_FORMATS):
        return
    slot = change.update.slot
    rows = torch.empty(min(_MEASURED_ROWS, slot.stop - slot.start), weight.columns, dtype=torch.float32)
    Adapted(weight, change.update, change.plan.change, change.factors).filler(rows.device)(rows, slot.start)
