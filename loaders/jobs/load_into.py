"""Fill a torch module that was built with empty weights, in whichever layout its names call for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..building.opening import open_model
from ..building.unknown import open_as_is
from ..core.report import Progress, Report, no_progress
from ..core.weights import Weight
from ..families import FAMILIES
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..families.survey import survey
from ..files.sources import Source
from ..lora.apply import apply_loras
from ..quant.precision import Precision
from ..recipe.lora import OtherModel
from ..recipe.tree import FromFile
from ..sinks.fidelity import report_fidelity
from ..sinks.module_slots import ModuleSlots, weights_under
from .api import Loras, as_loras
from .shard_stream import stream_into


def load_into(
    module: torch.nn.Module,
    source: Source | Iterable[Source],
    *,
    loras: Loras = (),
    precision: str = "keep",
    device: torch.device | str = "cpu",
    keep_layers: str = "",
    progress: Progress | None = None,
) -> Report:
    """Fill `module` from `source`, one tensor at a time, merging `loras` and rounding once.

    `source` may be an iterable of shards instead. The next is asked for only when the last is
    finished with, so a generator can download each one and delete it afterwards.
    """
    progress = progress or no_progress
    report = Report()
    slots = ModuleSlots(module, Precision(precision, keep_layers), torch.device(device), report)
    if isinstance(source, str | os.PathLike):
        checkpoint = _open(source, slots, loras, report)
        weights = _without_idle(checkpoint, slots, slots.rename(checkpoint.weights))
        slots.check(checkpoint.name, weights, complete=True)
        slots.fill(checkpoint.name, weights, progress)
        effects = list(checkpoint.loras)
    else:
        effects = stream_into(slots, source, as_loras(loras), report, progress)
    slots.finish()
    report_fidelity(report, slots.empty_model.family_or_generic, effects, slots.noise)
    return report


def _open(source: Source, slots: ModuleSlots, loras: Loras, report: Report) -> Checkpoint:
    """Open the model that the module is for, with the LoRAs applied."""
    contents = survey(source)

    def open_as(family: Family | None) -> Checkpoint:
        if family:
            model = open_model(FromFile(source, take=(family.name,)), report, contents, whole=False)
        else:
            model = open_as_is(contents)
        model = apply_loras(model, as_loras(loras), report, other=OtherModel.ABSENT)
        if slots.empty_model.extra_parts:
            return model
        return model.without_extra_parts(report)

    for owner in FAMILIES:
        part = owner.companions.part
        if part and part.family is slots.family and contents.of([owner]):
            # The module is a part of a larger model. It is taken from the whole, so that a LoRA for the whole can be
            # given here too.
            whole = open_as(owner)
            return replace(whole, weights=weights_under(part.prefix, whole.weights))
    return open_as(slots.family)


def _without_idle(checkpoint: Checkpoint, slots: ModuleSlots, weights: dict[str, Weight]) -> dict[str, Weight]:
    """The weights less the layers that the model never runs, if the library built the module without them."""
    idle_prefix = checkpoint.family_or_generic.naming.idle(checkpoint)
    if idle_prefix and not any(name.startswith(idle_prefix) for name in slots.shapes):
        return {name: weight for name, weight in weights.items() if not name.startswith(idle_prefix)}
    return weights
