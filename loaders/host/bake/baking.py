"""Turn whatever the graph built into a checkpoint, with each patch applied once and the model left alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.errors import WeightloomError
from ...core.meter import Meter
from ...core.report import Report
from ...core.weights import Computed, Fill, InMemory, Reading, Weight
from ...core.wording import counted
from ...families.base import Kind
from ...families.checkpoint import Checkpoint
from ...lora.apply import Adapted, record
from ...lora.plan import LoraPlan
from ...recipe.tree import PATCHED, Opaque
from ..api import host
from ..loading.origin import ORIGIN
from ..loading.residency import is_untouched
from ..patcher.live import Live, read_live
from ..patcher.patches import LoraChanges, has_parameters, host_applies_patches, our_changes
from .beyond_weights import with_markers
from .checksums import checksum_of_patches
from .settings import foreign_object_patches
from .source_weights import unpatched_checkpoint

Step = Callable[[torch.Tensor], torch.Tensor]
"""One change to a whole weight."""
_PROBE_COLUMNS = 1024


class _Patched(Computed):
    """A weight with another node's change made to it.

    Such a change needs the whole weight. It runs on the CPU, since the host hides a GPU's errors.
    """

    needs_whole = True

    def __init__(self, base: Weight, key: str, step: Step) -> None:
        super().__init__(base.shape, [base])
        self._key = key
        self._step = step

    def filler(self, reading: Reading) -> Fill:
        # The base weight is computed where it was for sampling, since TIES can differ between devices.
        result = self._step(self.sources[0].values(reading.device).cpu())
        if tuple(result.shape) != self.shape:
            raise WeightloomError(f"A patch changes the shape of {self._key}, which cannot be saved. Remove its node.")
        return InMemory(result).filler(reading)


def bake(patcher: Any, kind: Kind, report: Report) -> Checkpoint:
    """Return a live MODEL, CLIP or VAE as a lazy checkpoint that has all its patches in its weights."""
    origin = patcher.attachments.get(ORIGIN)
    checkpoint: Checkpoint
    if origin and origin.merged is not None and is_untouched(patcher):  # so it need not be computed in memory
        checkpoint = origin.merged
    else:
        checkpoint = _with_patches(patcher, kind, report)
    if kind == "model" and checkpoint.family is None:
        return with_markers(checkpoint, patcher)
    return checkpoint


def _with_patches(patcher: Any, kind: Kind, report: Report) -> Checkpoint:
    live = read_live(patcher, kind)
    base = unpatched_checkpoint(patcher, live, report)
    _refuse_other_weights(patcher, live)
    bypass_adapters = _bypass_adapters(patcher, live.label)
    calculate_weight = host("comfy.lora:calculate_weight")

    plans: dict[LoraPlan, LoraPlan] = {}
    foreign_keys: set[str] = set()
    weights = {}
    for name, weight in base.weights.items():
        key = live.prefix + name
        for step in _steps_for(patcher, key, bypass_adapters, calculate_weight):
            if isinstance(step, LoraChanges):
                weight = _with_our_changes(weight, step, plans)
            elif host_applies_patches(patcher, key):
                foreign_keys.add(key)
                weight = _Patched(weight, key, step)
            else:
                report.note(
                    f"ComfyUI does not apply other nodes' patches to {key}, so the file does not have them either."
                )
        weights[name] = weight

    in_order = sorted(plans.values(), key=lambda plan: plan.order)
    baked = record(replace(base, weights=weights), in_order)
    if foreign_keys:
        report.note(f"Baked in other nodes' changes to {counted(len(foreign_keys), 'weight')}.")
        changes = [_changes_to(patcher, key, bypass_adapters) for key in sorted(foreign_keys)]
        step_of_others = Opaque(PATCHED, baked.recipe, foreign_keys, partial(checksum_of_patches, changes))
        baked = replace(baked, recipe=step_of_others)
    return baked


def _steps_for(
    patcher: Any,
    key: str,
    bypass_adapters: Mapping[str, Sequence[Any]],
    calculate_weight: Callable[..., torch.Tensor],
) -> list[Step]:
    """Every change to one weight, in the order that sampling applies them."""
    steps: list[Step] = []
    for entry in patcher.patches.get(key, ()):
        steps.append(our_changes(entry) or partial(calculate_weight, [entry], key=key))
    steps.extend(patcher.weight_wrapper_patches.get(key, ()))
    for adapter in bypass_adapters.get(key, ()):
        steps.append(partial(_with_bypass, adapter))
    return steps


def _changes_to(patcher: Any, key: str, bypass_adapters: Mapping[str, Sequence[Any]]) -> list[object]:
    """The same changes as data. Ours are among them, since their place in the order counts."""
    bypassed = [
        (type(adapter).__name__, adapter.weights, adapter.multiplier) for adapter in bypass_adapters.get(key, ())
    ]
    return [key, list(patcher.patches.get(key, ())), list(patcher.weight_wrapper_patches.get(key, ())), bypassed]


def _with_our_changes(weight: Weight, changes: LoraChanges, plans: dict[LoraPlan, LoraPlan]) -> Weight:
    """The weight with our LoRAs on it. `plans` gathers a copy of each LoRA's plan, with a meter for this bake alone."""
    changes.refuse_scopes()
    for change in changes.changes:
        if change.plan not in plans:
            effect = replace(change.plan.effect, change=Meter())
            plans[change.plan] = replace(change.plan, effect=effect)
        meter = plans[change.plan].effect.change
        weight = Adapted(weight, change.update, meter, change.factors)
    return weight


def _bypass_adapters(patcher: Any, label: str) -> dict[str, list[Any]]:
    """The adapters of the stock bypass LoRAs, by key. They are injections, not patches; any other is refused."""
    adapters: dict[str, list[Any]] = {}
    for name, injections in patcher.injections.items():
        for injection in injections:
            manager = _bypass_manager(injection)
            if manager is None:
                raise _cannot_bake(label, name)
            for module, entries in manager.adapters.items():
                # A newer host may keep several for a module, some of them for only part of its output.
                if not isinstance(entries, list):
                    entries = [entries]
                for adapter, _strength, *offset in entries:
                    if any(offset) or not _only_adds_to_linear_layer(adapter):
                        raise _cannot_bake(label, name)
                    adapters.setdefault(f"{module}.weight", []).append(adapter)
    return adapters


def _bypass_manager(injection: Any) -> Any:
    """The manager of a stock bypass LoRA, or None. It is reachable only through its injection's closure."""
    manager_class = host("comfy.weight_adapter:BypassInjectionManager")
    if not inspect.isfunction(injection.inject):
        return None
    for value in inspect.getclosurevars(injection.inject).nonlocals.values():
        if isinstance(value, manager_class):
            return value
    return None


def _only_adds_to_linear_layer(adapter: Any) -> bool:
    """A bypassed layer gives g(layer(x) + h(x)). True if this adapter has no g of its own, and is no convolution."""
    return type(adapter).g is host("comfy.weight_adapter:WeightAdapterBase").g and not adapter.is_conv


def _cannot_bake(label: str, injection_name: str) -> WeightloomError:
    return WeightloomError(
        f"{label} has a change ({injection_name}) that acts while the model runs and cannot be baked into its weights. "
        "Remove the node that adds it, or use an ordinary LoRA loader."
    )


def _with_bypass(adapter: Any, weight: torch.Tensor) -> torch.Tensor:
    """Add a bypass adapter to a weight, in place.

    The adapter is fed unit vectors, so that the file gets exactly what it adds while sampling.
    """
    device = next(tensor.device for tensor in adapter.weights if isinstance(tensor, torch.Tensor))
    for start in range(0, weight.shape[1], _PROBE_COLUMNS):
        columns = weight[:, start : start + _PROBE_COLUMNS]
        units = torch.zeros(columns.shape[1], weight.shape[1], device=device)
        units.diagonal(start).fill_(1)
        columns += adapter.h(units, torch.zeros(columns.T.shape, device=device)).T.cpu()
    return weight


def _refuse_other_weights(patcher: Any, live: Live[Weight]) -> None:
    """Refuse a model that runs with weights which are neither its own nor patches on them."""
    if patcher.forced_hooks:
        raise WeightloomError(
            f"{live.label} has scheduled LoRA hooks, which a file cannot hold. Use a plain LoRA node."
        )
    for name, replacement in foreign_object_patches(patcher).items():
        if _brings_weights(replacement) and f"{name}.".startswith(live.prefix):
            raise WeightloomError(
                f"{live.label} has {name} replaced by another node, which cannot be baked into its weights. "
                "Use the model from before that node."
            )


def _brings_weights(object_patch: object) -> bool:
    if isinstance(object_patch, torch.nn.Module):
        is_only_compiled = hasattr(object_patch, "_orig_mod")
        return not is_only_compiled and has_parameters(object_patch)
    return isinstance(object_patch, torch.Tensor)
