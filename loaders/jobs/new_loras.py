"""The jobs that write a LoRA."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..building.build import build
from ..core.report import Progress, Report, no_progress
from ..files.output import Output
from ..files.sources import Source
from ..lora_export.plan import from_models, from_stack
from ..recipe.lora import OtherModel
from ..recipe.lora_export import DEFAULT_RANK, Extracted, LoraSize, Stacked, read_size
from ..recipe.model_card import read_card
from ..recipe.tree import FromFile
from ..sinks.lora_file import save_new_lora
from ..sinks.save_job import Original
from .api import Loras, as_loras, checked_device, families_for


def save_lora(
    loras: Loras,
    out: Source,
    *,
    model: Source | None = None,
    text_encoder: Source | None = None,
    rank: int = 0,
    max_size: int | str | None = None,
    diffs: bool = True,
    device: str = "cpu",
    force: bool = False,
    progress: Progress | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Report:
    """Write `loras` as one plain LoRA, to be used at strength 1. With no `rank` and no `max_size` it is exact.

    `model` and `text_encoder` are needed only by types that depend on the weights, such as DoRA.
    """
    stack, size = as_loras(loras), LoraSize(rank, read_size(max_size), diffs)
    output = Output.at(out, force=force, named=[model, text_encoder, *(lora.source for lora in stack)])
    encoder = FromFile(text_encoder, families_for("text_encoder")) if text_encoder is not None else None
    recipe = Stacked(size, stack, (), FromFile(model) if model is not None else None, encoder)
    return write_lora(recipe, output, checked_device(device), progress, read_card(metadata))


def extract_lora(
    tuned: Source,
    base: Source,
    out: Source,
    *,
    rank: int | None = None,
    max_size: int | str | None = None,
    diffs: bool = True,
    component: str | None = None,
    device: str = "cpu",
    force: bool = False,
    progress: Progress | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Report:
    """Write the LoRA that turns `base` into `tuned`. With no `rank` and no `max_size`, its rank is 32."""
    limit = read_size(max_size)
    size = LoraSize(rank if rank is not None else 0 if limit else DEFAULT_RANK, limit, diffs)
    output, take = Output.at(out, force=force, named=[tuned, base]), families_for(component)
    recipe = Extracted(size, ((FromFile(tuned, take), FromFile(base, take)),))
    return write_lora(recipe, output, checked_device(device), progress, read_card(metadata))


def write_lora(
    recipe: Stacked | Extracted,
    output: Output,
    device: str,
    progress: Progress | None,
    card: Mapping[str, str],
    original: Original | None = None,
) -> Report:
    report = Report()
    if isinstance(recipe, Stacked):
        model, encoder = (
            build(base, report, other=OtherModel.ELSEWHERE) if base else None
            for base in (recipe.model, recipe.text_encoder)
        )
        plan = from_stack(recipe.loras, model, encoder, recipe.size, report)
    else:
        pairs = [
            (build(tuned, report, other=OtherModel.ELSEWHERE), build(base, report, other=OtherModel.ELSEWHERE))
            for tuned, base in recipe.pairs
        ]
        plan = from_models(pairs, recipe.size, report)
    save_new_lora(plan, output, {}, device, report, progress or no_progress, card, original)
    return report
