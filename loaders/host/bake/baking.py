"""Turn whatever the graph built into a checkpoint, with each patch applied once and the model left alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.errors import WeightloomError
from ...core.meter import Meter
from ...core.report import Report
from ...core.weights import Computed, Fill, InMemory, Reading, Weight
from ...core.wording import counted
from ...families.checkpoint import Checkpoint
from ...lora.apply import Adapted, record
from ...lora.plan import LoraPlan
from ...recipe.tree import EDITED, PATCHED, Opaque
from ..api import host
from ..loading.deferred import is_waiting
from ..loading.origin import ORIGIN
from ..lora.runtime_lora import CALLBACK_KEY, runtime_changes
from ..patcher.live import Live, read_live
from ..patcher.patches import LoraChanges, host_patches, our_changes
from .settings import others_objects
from .source_weights import unpatched

Step = Callable[[torch.Tensor], torch.Tensor]
_PROBE_COLUMNS = 1024


class _Patched(Computed):
    """Other code's changes need the whole weight. They run on the CPU, since the host hides a GPU's errors."""

    needs_whole = True

    def __init__(self, base: Weight, key: str, step: Step) -> None:
        super().__init__(base.shape, [base])
        self._key, self._step = key, step

    def filler(self, reading: Reading) -> Fill:
        # What lies under them is computed where it was for sampling, since TIES can differ between devices.
        result = self._step(self.sources[0].values(reading.device).cpu())
        if tuple(result.shape) != self.shape:
            raise WeightloomError(f"A patch changes the shape of {self._key}, which cannot be saved. Remove its node.")
        return InMemory(result).filler(reading)


def bake(patcher: Any, kind: str, report: Report) -> Checkpoint:
    if is_waiting(patcher):  # a merge that nothing has touched, or it would have been computed
        waiting: Checkpoint = patcher.attachments[ORIGIN].checkpoint(report)
        # The same recipe as after sampling, so that both saves reserve the same header and give the same bytes.
        return replace(waiting, recipe=Opaque(EDITED, waiting.recipe, ()))
    live = read_live(patcher, kind)
    base = unpatched(patcher, live, report)
    _refuse_other_weights(patcher, live)
    bypassed = _bypass_adapters(patcher, live.label)
    calculate_weight = host("comfy.lora:calculate_weight")
    plans: dict[LoraPlan, LoraPlan] = {}
    foreign: set[str] = set()

    def with_step(weight: Weight, key: str, step: Step) -> Weight:
        if isinstance(step, LoraChanges):
            for change in step.changes:
                plan = plans.setdefault(
                    change.plan, replace(change.plan, effect=replace(change.plan.effect, change=Meter()))
                )
                weight = Adapted(weight, change.update, plan.effect.change, change.factors)
            return weight
        if not host_patches(patcher, key):
            report.note(f"ComfyUI does not apply other nodes' patches to {key}, so the file does not have them either.")
            return weight
        foreign.add(key)
        return _Patched(weight, key, step)

    weights = {}
    for name, weight in base.weights.items():
        key = live.prefix + name
        # In the order that sampling applies them.
        steps = [
            *(
                our_changes(entry) or partial(calculate_weight, [entry], key=key)
                for entry in patcher.patches.get(key, ())
            ),
            *patcher.weight_wrapper_patches.get(key, ()),
            *filter(None, [runtime_changes(patcher, key)]),
            *(partial(_with_bypass, adapter) for adapter in bypassed.get(key, ())),
        ]
        for step in steps:
            weight = with_step(weight, key, step)
        weights[name] = weight
    baked = record(replace(base, weights=weights), list(plans.values()))
    if foreign:
        report.note(f"Baked in other nodes' changes to {counted(len(foreign), 'weight')}.")
        baked = replace(baked, recipe=Opaque(PATCHED, baked.recipe, foreign))
    return baked


def _bypass_adapters(patcher: Any, label: str) -> dict[str, list[Any]]:
    """The stock bypass LoRA is not among the patches. It is reachable only through its injection's closure."""
    found: dict[str, list[Any]] = {}
    for name, injections in patcher.injections.items():
        if name == CALLBACK_KEY:
            continue
        refusal = WeightloomError(
            f"{label} has a change ({name}) that acts while the model runs and cannot be baked into its weights. "
            "Remove the node that adds it, or use an ordinary LoRA loader."
        )
        kind, base = host("comfy.weight_adapter:BypassInjectionManager"), host("comfy.weight_adapter:WeightAdapterBase")
        for inject in (injection.inject for injection in injections):
            closure = inspect.getclosurevars(inject).nonlocals if inspect.isfunction(inject) else {}
            if (manager := next((value for value in closure.values() if isinstance(value, kind)), None)) is None:
                raise refusal
            for module, entries in manager.adapters.items():
                # A newer host may keep several for a module, some of them for only part of its output.
                for adapter, _, *offset in entries if isinstance(entries, list) else [entries]:
                    if any(offset) or type(adapter).g is not base.g or adapter.is_conv:
                        raise refusal
                    found.setdefault(f"{module}.weight", []).append(adapter)
    return found


def _with_bypass(adapter: Any, weight: torch.Tensor) -> torch.Tensor:
    """Feed the adapter unit vectors, so that the file gets exactly what it adds while sampling."""
    device = next(tensor.device for tensor in adapter.weights if isinstance(tensor, torch.Tensor))
    for start in range(0, weight.shape[1], _PROBE_COLUMNS):
        columns = weight[:, start : start + _PROBE_COLUMNS]
        units = torch.zeros(columns.shape[1], weight.shape[1], device=device)
        units.diagonal(start).fill_(1)
        columns += adapter.h(units, torch.zeros(columns.T.shape, device=device)).T.cpu()
    return weight


def _refuse_other_weights(patcher: Any, live: Live[Weight]) -> None:
    if patcher.forced_hooks:
        raise WeightloomError(
            f"{live.label} has scheduled LoRA hooks, which a file cannot hold. Use a plain LoRA node."
        )
    for name, replacement in others_objects(patcher).items():
        is_module = isinstance(replacement, torch.nn.Module)
        is_only_compiled = hasattr(replacement, "_orig_mod")
        has_weights = isinstance(replacement, torch.Tensor) or (
            is_module and not is_only_compiled and any(True for _ in replacement.parameters())
        )
        if has_weights and f"{name}.".startswith(live.prefix):
            raise WeightloomError(
                f"{live.label} has {name} replaced by another node, which cannot be baked into its weights. "
                "Use the model from before that node."
            )
