"""Apply LoRAs in the graph, as patches on a clone, so that changing a strength reloads nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

from ...core.meter import Meter
from ...core.report import Report
from ...core.weights import Described
from ...core.wording import counted, first_few
from ...families.generic import generic_family
from ...lora.maths import grown_shape
from ...lora.names import Target
from ...lora.plan import LoraPlan
from ...quant.ggml import is_ggml
from ...recipe.lora import Lora, OtherModel
from ...sinks.fidelity import report_fidelity
from ..patcher.live import Live, read_live_shapes
from ..patcher.patches import OURS, LoraChange, LoraChanges, add_patches, layer_of
from .lora_cache import prepare_for
from .runtime_lora import add_runtime_loras, can_take_runtime_lora
from .spellings import host_spellings

ON_QUANTISED = ("keep_beside", "merge")


def apply_in_graph(
    model: Any,
    clip: Any,
    loras: Sequence[Lora],
    on_quantised: str,
    report: Report,
    readers: Mapping[str, Sequence[str]] | None = None,
) -> tuple[Any, Any]:
    """`readers` names the nodes after this one, for the model and for the text encoder, that see only patches."""
    model, clip = model.clone(), clip.clone() if clip is not None else None
    patchers = {"model": model} if clip is None else {"model": model, "text_encoder": clip.patcher}
    applied: set[str] = set()
    taken: set[str] = set()  # a model's modules may be named just like its text encoder's
    for kind, patcher in patchers.items():
        other = OtherModel.ELSEWHERE if clip is None else OtherModel.SAME_REPORT
        live = read_live_shapes(patcher, kind)
        if live.elsewhere and kind == "text_encoder":  # several encoders: only the host knows which is which
            live = live.unidentified()
        target = target_in_graph(patcher, live, frozenset(taken))
        plans, changes = prepare_for(patcher.model, live, loras, target, report, other=other, taken=frozenset(taken))
        _add(patcher, live, changes, on_quantised, (readers or {}).get(kind, ()), report)
        for plan in plans:
            _set_attention(patcher, live.prefix, plan, report)
        report_fidelity(report, target.family, [plan.effect for plan in plans], Meter())
        applied |= {plan.effect.name for plan in plans}
        taken |= {module for plan in plans for module in plan.modules}
    report.summary = f"{counted(len(applied), 'LoRA')} applied"
    return model, clip


def target_in_graph(patcher: Any, live: Live[Described], taken: Collection[str]) -> Target:
    shapes, text = {name: weight.shape for name, weight in live.weights.items()}, live.kind == "text_encoder"
    other_names = {} if live.family else host_spellings(patcher.model, shapes, "", live.prefix, text=text)
    family = live.family or generic_family(shapes)
    return Target(live.label.replace("The", "the"), shapes, family, text, other_names, taken=taken.__contains__)


def _add(
    patcher: Any,
    live: Live[Described],
    every_change: Sequence[LoraChange],
    on_quantised: str,
    readers: Sequence[str],
    report: Report,
) -> None:
    by_name: dict[str, list[LoraChange]] = {}
    for change in every_change:
        by_name.setdefault(change.update.slot.weight, []).append(change)
    may_keep = on_quantised == "keep_beside" and not readers
    beside, merged, rounded = {}, {}, 0
    for name, changes in by_name.items():
        weight, key = live.weights[name], live.prefix + name
        is_narrow = weight.is_low_precision and not is_ggml(
            weight
        )  # ComfyUI-GGUF patches at each step, and never rounds again
        shape = reduce(grown_shape, (change.update for change in changes), weight.shape)
        if shape != weight.shape:
            merged[key] = LoraChanges(changes, shape)
        elif is_narrow and may_keep and can_take_runtime_lora(patcher, key, weight.shape):
            beside[key] = LoraChanges(changes)
        else:
            merged[key] = LoraChanges(changes)
            rounded += is_narrow
    add_runtime_loras(patcher, beside)
    add_patches(patcher, merged)
    if beside:
        report.note(
            f"The LoRAs are kept beside {counted(len(beside), 'quantised layer')}, so none of their detail is lost."
        )
    if rounded:
        if may_keep:
            remedy = "They are norms or biases that were cast to FP8; a Weightloom loader's fp8_scaled spares those."
        elif on_quantised == "keep_beside":
            remedy = (
                f"That is because {first_few(readers)} would miss a LoRA that is kept beside the weights. "
                "Weightloom's own save and merge nodes do not, and round only once."
            )
        else:
            remedy = "Choose keep_beside, or give the stack to the loader, for an accurate result."
        layers = counted(rounded, "quantised layer")
        report.warn(f"The LoRAs were merged into {layers}, and so rounded a second time. {remedy}")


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
