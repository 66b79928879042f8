"""The jobs that write a LoRA."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..building.build import build
from ..core.report import Report
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC_ENCODERS
from ..families.survey import survey
from ..files.output import Output
from ..files.sources import Source
from ..lora_export.plan import NewLoraPlan, from_models, from_stack
from ..recipe.lora import OtherModel
from ..recipe.lora_export import DEFAULT_RANK, Extracted, LoraFormat, Stacked, read_size
from ..recipe.tree import FromFile, Recipe
from ..sinks.lora_file import save_new_lora
from ..sinks.options import SaveKeywords, SaveOptions
from ..sinks.save_job import start_save
from .api import Loras, as_loras, families_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
    names: str = "comfyui",
    keep_training: bool = False,
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Write `loras` as one plain LoRA, to be used at strength 1. With no `rank` and no `max_size` it is exact.

    `model` and `text_encoder` are needed only by types that depend on the weights, such as DoRA.
    `names` is comfyui, kohya, diffusers or source. `keep_training` keeps what the trainer recorded.
    It also takes `force`, `progress` and `metadata`.
    """
    stack = as_loras(loras)
    lora_format = LoraFormat(rank, read_size(max_size), diffs, names)
    options = replace(SaveOptions.from_keywords(device, **save_keywords), keep_training=keep_training)
    output = Output.at(out, force=options.force, named=[model, text_encoder, *(lora.source for lora in stack)])
    base_model = None if model is None else FromFile(model)
    base_encoder = None if text_encoder is None else FromFile(text_encoder, _families_for("text_encoder"))
    with start_save(output, options) as job:
        save_new_lora(job, plan_recipe(Stacked(lora_format, stack, (), base_model, base_encoder), job.report))
    return job.report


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
    names: str = "comfyui",
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Write the LoRA that turns `base` into `tuned`. With no `rank` and no `max_size`, its rank is 32.

    `names` is as for save_lora. It also takes `force`, `progress` and `metadata`.
    """
    max_bytes = read_size(max_size)
    if rank is None:
        rank = 0 if max_bytes else DEFAULT_RANK
    lora_format = LoraFormat(rank, max_bytes, diffs, names)
    options = SaveOptions.from_keywords(device, **save_keywords)
    output = Output.at(out, force=options.force, named=[tuned, base])
    takes = [_families_for(component)]
    if component is None:
        takes += _shared_companions(tuned, base)
    pairs = tuple((FromFile(tuned, take), FromFile(base, take)) for take in takes)
    with start_save(output, options) as job:
        save_new_lora(job, plan_recipe(Extracted(lora_format, pairs), job.report))
    return job.report


def _families_for(component: str | None) -> tuple[str, ...]:
    """Return the families that will do for a component, with any text encoders that a LoRA's names can reach."""
    if component == "text_encoder":
        return (*families_for(component), GENERIC_ENCODERS)
    return families_for(component)


def _shared_companions(tuned: Source, base: Source) -> list[tuple[str, ...]]:
    """Return a `take` for each text encoder and VAE that two files both hold next to a model that we know."""
    held = []
    for source in (tuned, base):
        families = [model.component.family for model in survey(source).found]
        if not any(family.kind == "model" for family in families):
            return []
        held.append(families)
    shared = [family for family in held[0] if held[0].count(family) == held[1].count(family) == 1]
    return [(family.name,) for family in shared if family.kind in ("text_encoder", "vae")]


def plan_recipe(recipe: Stacked | Extracted, report: Report) -> NewLoraPlan:
    """Build the models that a LoRA's recipe names, and plan the LoRA."""

    def built(model: Recipe) -> Checkpoint:
        return build(model, report, other=OtherModel.ELSEWHERE)

    if isinstance(recipe, Extracted):
        pairs = [(built(tuned), built(base)) for tuned, base in recipe.pairs]
        return from_models(pairs, recipe.format, report)
    model = built(recipe.model) if recipe.model else None
    encoder = built(recipe.text_encoder) if recipe.text_encoder else None
    return from_stack(recipe.loras, model, encoder, recipe.format, report)
