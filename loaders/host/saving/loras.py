"""New LoRAs from whatever a graph has built, saved where the LoRA lists find them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.report import Report
from ...core.wording import size_text
from ...families.base import Kind
from ...families.checkpoint import Checkpoint
from ...files.output import SUFFIX
from ...lora_export.plan import NewLoraPlan, from_models, from_stack
from ...recipe.lora import Lora
from ...recipe.lora_export import LoraFormat
from ...sinks.lora_file import save_new_lora
from ..bake.baking import bake
from ..bake.settings import settings_of
from ..lora.spellings import host_spellings
from .identity import identity_of_lora
from .request import SaveRequest
from .verdicts import LoraCheck


class TunedAndBase(NamedTuple):
    """Two MODELs, or two CLIPs."""

    tuned: Any
    base: Any


def save_stack(request: SaveRequest, loras: Sequence[Lora], model: Any, clip: Any, lora_format: LoraFormat) -> None:
    """Save LoRAs as one. `model` and `clip` are their bases, and may be None."""
    report = request.report
    base = None if model is None else _baked(model, "model", "base_model", report)
    encoder = None if clip is None else _baked(clip.patcher, "text_encoder", "base_clip", report)
    if base and not base.family:
        spellings = host_spellings(model.model, base.shapes, "", "diffusion_model.", text=False)
    else:
        spellings = {}
    _save(request, from_stack(loras, base, encoder, lora_format, report, spellings), model, clip)


def save_difference(
    request: SaveRequest, models: TunedAndBase, clips: TunedAndBase | None, lora_format: LoraFormat
) -> None:
    """Save the LoRA that turns each base into its fine-tune."""
    report = request.report
    tuned = _baked(models.tuned, "model", "model", report)
    base = _baked(models.base, "model", "base_model", report)
    pairs = [(tuned, base)]
    if clips:
        tuned_encoder = _baked(clips.tuned.patcher, "text_encoder", "clip", report)
        base_encoder = _baked(clips.base.patcher, "text_encoder", "base_clip", report)
        pairs.append((tuned_encoder, base_encoder))

    settings = settings_of(models.tuned)
    if settings and settings != settings_of(models.base):
        report.warn(f"These are not weights, so the LoRA does not keep them: {settings}.")
    _save(request, from_models(pairs, lora_format, report), models.base, clips.base if clips else None)


def _baked(patcher: Any, kind: Kind, input_name: str, report: Report) -> Checkpoint:
    """Return a live model's weights, named after its input. Only warnings are passed on: its nodes gave the notes."""
    own_report = Report()
    checkpoint = bake(patcher, kind, own_report)
    for warning in own_report.warnings:
        report.warn(warning)
    return replace(checkpoint, name=input_name)


def _save(request: SaveRequest, plan: NewLoraPlan, model: Any, clip: Any) -> None:
    check = LoraCheck(plan, model.model if model else None, clip.patcher.model if clip else None)

    def write() -> None:
        with request.start("loras", SUFFIX, _precision(plan), check) as job:
            save_new_lora(job, plan)

    request.once(identity_of_lora(plan), write)


def _precision(plan: NewLoraPlan) -> str:
    """Return what stands for a precision in a LoRA's name."""
    lora_format = plan.recipe.format
    if lora_format.max_bytes:
        return size_text(lora_format.max_bytes).replace(".0 ", "").replace(" ", "")
    return f"rank{lora_format.rank}" if lora_format.rank else "exact"
