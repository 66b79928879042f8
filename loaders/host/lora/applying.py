"""Apply LoRAs in the graph, as patches on a clone, so that changing a strength reloads nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ...core.errors import WeightloomError
from ...core.meter import Meter
from ...core.report import Report
from ...core.weights import Described, Shape
from ...core.wording import counted
from ...families.base import Kind
from ...families.generic import generic_family
from ...lora.maths import grown_shape
from ...lora.names import Target
from ...lora.plan import LoraPlan
from ...recipe.lora import OtherModel
from ...sinks.fidelity import report_fidelity
from ..catalog.lora_stack import StackedLora
from ..patcher.live import Live, read_live_shapes
from ..patcher.patches import OURS, LoraChange, LoraChanges, Region, Scope, add_patches, layer_of
from .lora_cache import prepare_for
from .runtime_lora import can_take_runtime_lora
from .runtime_patches import add_runtime_patches
from .sampling_run import sample_with_runtime_loras
from .spellings import host_spellings
from .stack_report import report_on_stack

ON_QUANTISED = ("keep_beside", "merge")


def apply_in_graph(
    model: Any, clip: Any, loras: Sequence[StackedLora], on_quantised: str, report: Report
) -> tuple[Any, Any]:
    """Return clones of a MODEL and a CLIP with the LoRAs among their patches. `clip` may be None."""
    model = model.clone()
    sample_with_runtime_loras(model)  # even with none, for those of a guider's second model
    patchers: dict[Kind, Any] = {"model": model}
    other = OtherModel.ELSEWHERE
    if clip is not None:
        clip = clip.clone()
        patchers["text_encoder"] = clip.patcher
        other = OtherModel.SAME_REPORT

    applied: set[str] = set()
    taken: set[str] = set()  # a model's modules may be named just like its text encoder's
    for kind, patcher in patchers.items():
        live = read_live_shapes(patcher, kind)
        target = target_in_graph(patcher, live, frozenset(taken))
        plans, changes = prepare_for(patcher.model, live, loras, target, report, other=other, taken=frozenset(taken))
        report_on_stack(patcher, target, changes, report)
        _add_changes(patcher, live, changes, on_quantised, report)
        for plan in plans:
            _set_attention(patcher, live.prefix, plan, report)
            applied.add(plan.effect.name)
            taken.update(plan.modules)
        report_fidelity(report, target.family, [plan.effect for plan in plans], Meter())
    report.summary = f"{counted(len(applied), 'LoRA')} applied"
    return model, clip


def apply_in_region(model: Any, loras: Sequence[StackedLora], region: Region, report: Report) -> tuple[Any, int]:
    """Return a clone of a MODEL with LoRAs that act only in a region's pass, and how many of them change it."""
    model = model.clone()
    sample_with_runtime_loras(model)
    live = read_live_shapes(model, "model")
    target = target_in_graph(model, live, ())
    other = OtherModel.OUTSIDE_THE_REGION
    plans, changes = prepare_for(model.model, live, loras, target, report, other=other, taken=frozenset())
    changes = [replace(change, scope=Scope(change.scope.steps, region)) for change in changes]
    report_on_stack(model, target, changes, report)
    _add_changes(model, live, changes, "keep_beside", report)
    region.has_loras = bool(changes)
    for plan in plans:
        if plan.attention_configs:
            report.note(f"The attention settings of {plan.effect.name} cannot be kept to a region, and are left out.")
    report_fidelity(report, target.family, [plan.effect for plan in plans], Meter())
    return model, len(plans)


def target_in_graph(patcher: Any, live: Live[Described], taken: Collection[str]) -> Target:
    """A live model as something that LoRAs can land on. `taken` is the modules that have gone to another model."""
    shapes = {name: weight.shape for name, weight in live.weights.items()}
    is_text = live.kind == "text_encoder"
    other_names = {}
    if live.family is None:
        other_names = host_spellings(patcher.model, shapes, our_prefix="", host_prefix=live.prefix, text=is_text)
    return Target(
        name=live.label.replace("The", "the"),
        shapes=shapes,
        family=live.family or generic_family(shapes, live.kind),
        text=is_text,
        other_names=other_names,
        taken=taken.__contains__,
    )


def _add_changes(
    patcher: Any, live: Live[Described], all_changes: Sequence[LoraChange], on_quantised: str, report: Report
) -> None:
    """Add each weight's changes as a patch. Samplers keep it beside the weight where that spares a second rounding."""
    may_keep_beside = on_quantised == "keep_beside" and live.kind == "model"
    kept_beside = {}
    merged = {}
    scoped = {}
    rounded_twice = 0
    for name, of_weight in _by_weight(all_changes).items():
        weight = live.weights[name]
        key = live.prefix + name
        changes, at_run_time = _split_at_scope(of_weight, weight.shape)
        if at_run_time:
            scoped[key] = LoraChanges(at_run_time, keep_beside=True)
        if not changes:
            continue
        is_wrapped = key in patcher.weight_wrapper_patches  # which must come after the LoRA, and would come before
        shape = weight.shape
        for change in changes:
            shape = grown_shape(shape, change.update)
        if shape != weight.shape:
            merged[key] = LoraChanges(changes, grown_to=shape)
        elif not changes[0].is_on_quantised:
            merged[key] = LoraChanges(changes)
        elif may_keep_beside and not is_wrapped and can_take_runtime_lora(layer_of(patcher, key), key, weight.shape):
            kept_beside[key] = LoraChanges(changes, keep_beside=True)
        else:
            merged[key] = LoraChanges(changes)
            rounded_twice += 1
    add_patches(patcher, merged)
    add_runtime_patches(patcher, kept_beside)
    add_runtime_patches(patcher, scoped)

    if kept_beside:
        report.note(
            f"In ComfyUI's samplers they are runtime LoRAs on {counted(len(kept_beside), 'quantised layer')}, so "
            "none of their detail is lost. A stock merge or saver, or a sampler with code of its own, merges them in."
        )
    if rounded_twice:
        layers = counted(rounded_twice, "quantised layer")
        remedy = _remedy_for_rounding(on_quantised, live.kind)
        report.warn(f"The LoRAs were merged into {layers}, and so rounded a second time. {remedy}")


def _split_at_scope(changes: Sequence[LoraChange], shape: Shape) -> tuple[list[LoraChange], list[LoraChange]]:
    """Split one weight's changes into those that may go into it, and those that must be made as each step runs.

    Where their order matters, the second part is every change from the first that has a range or a region.
    """
    scoped = LoraChanges(changes).scoped
    if not scoped:
        return list(changes), []
    for change in changes:
        if grown_shape(shape, change.update) != shape:
            raise WeightloomError(
                f"{change.update.source} widens a layer, so no LoRA can act on that layer only {scoped[0].scope}. "
                "Apply the LoRAs of that layer with Apply LoRAs, and with no range."
            )
    first = changes.index(scoped[0])
    if any(change.update.needs_weight for change in changes[first:]):
        return list(changes[:first]), list(changes[first:])
    return [change for change in changes if change not in scoped], scoped


def _by_weight(changes: Sequence[LoraChange]) -> dict[str, list[LoraChange]]:
    by_weight: dict[str, list[LoraChange]] = {}
    for change in changes:
        by_weight.setdefault(change.update.slot.weight, []).append(change)
    return by_weight


def _remedy_for_rounding(on_quantised: str, kind: Kind) -> str:
    if kind == "text_encoder":
        return "They are the text encoder's. To round them once, give the stack to its loader, and unplug clip here."
    if on_quantised != "keep_beside":
        return "Choose keep_beside, or give the stack to the loader, for an accurate result."
    return "They are norms or biases that were cast to FP8; a Weightloom loader's fp8_scaled spares those."


def _set_attention(patcher: Any, prefix: str, plan: LoraPlan, report: Report) -> None:
    """Pass a LoRA's attention settings to a host that has them, in the form that its own LoRA loader does."""
    patches = {}
    for name, config in plan.attention_configs.items():
        attention = layer_of(patcher, prefix + name.removesuffix(".config"))
        if hasattr(attention, "comfy_attention"):
            patches[prefix + name] = ("config", (config.read(),))
    if patches:
        for key in patcher.add_patches(patches):  # it swaps in a module, which a save must know for ours
            setattr(patcher.object_patches[key.removesuffix(".config")], OURS, True)
    if len(patches) < len(plan.attention_configs):
        report.note(
            f"{plan.effect.name} has attention settings that this ComfyUI cannot use, so the usual attention runs. "
            "Save Model keeps them."
        )
