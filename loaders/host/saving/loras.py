"""New LoRAs from whatever a graph has built, saved where the LoRA lists find them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.devices import working_bytes
from ...core.report import Report
from ...families.checkpoint import Checkpoint
from ...lora_export.plan import NewLoraPlan, from_models, from_stack
from ...recipe.lora import Lora
from ...recipe.lora_export import LoraSize
from ...sinks.lora_file import save_new_lora
from ..bake.baking import bake
from ..bake.settings import settings_of
from ..execution import compute_device, free_gpu_memory, progress_bar
from ..lora.spellings import host_spellings
from .filename_prefix import numbered_output
from .models import note_place


def _baked(value: Any, kind: str, name: str, report: Report) -> Checkpoint:
    said = Report()  # its own nodes have given their notes already
    checkpoint = bake(value if kind == "model" else value.patcher, kind, said)
    for warning in said.warnings:
        report.warn(warning)
    return replace(checkpoint, name=name)


def stack_in_graph(loras: Sequence[Lora], model: Any, clip: Any, size: LoraSize, report: Report) -> NewLoraPlan:
    base = _baked(model, "model", "base_model", report) if model is not None else None
    encoder = _baked(clip, "text_encoder", "base_clip", report) if clip is not None else None
    names = (
        host_spellings(model.model, base.shapes, "", "diffusion_model.", text=False) if base and not base.family else {}
    )
    return from_stack(loras, base, encoder, size, report, names)


def difference_in_graph(
    models: tuple[Any, Any], clips: tuple[Any, Any] | None, size: LoraSize, report: Report
) -> NewLoraPlan:
    pairs = [(_baked(models[0], "model", "model", report), _baked(models[1], "model", "base_model", report))]
    if clips:
        pairs.append(
            (_baked(clips[0], "text_encoder", "clip", report), _baked(clips[1], "text_encoder", "base_clip", report))
        )
    if (settings := settings_of(models[0])) and settings != settings_of(models[1]):
        report.warn(f"These are not weights, so the LoRA does not keep them: {settings}.")
    return from_models(pairs, size, report)


def save_from_graph(
    plan: NewLoraPlan, filename_prefix: str, metadata: Mapping[str, str], card: Mapping[str, str], report: Report
) -> Path:
    output = numbered_output(filename_prefix, "loras")
    largest = max((change.values.numel for change in plan.changes), default=0)
    free_gpu_memory(working_bytes(largest, whole=True))
    path = save_new_lora(plan, output, metadata, compute_device(), report, progress_bar(), card)
    note_place(path, report)
    return path
