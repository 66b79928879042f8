"""Fill a torch module that was built with empty weights, in whichever layout its names call for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..building.opening import open_as_is, open_model, survey
from ..core.report import Progress, Report, no_progress
from ..core.weights import Weight
from ..families.anima import ADAPTER_PREFIX, ANIMA, ANIMA_ADAPTER
from ..families.checkpoint import Checkpoint
from ..families.z_image_control import REFINER, Z_IMAGE_CONTROL, refiner_is_idle
from ..files.sources import Source
from ..quant.choices import Precision
from ..sinks.fidelity import report_fidelity
from ..sinks.module_slots import ModuleSlots
from .api import Loras, as_loras, merged_with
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
    report = Report()
    slots = ModuleSlots(module, Precision(precision, keep_layers), torch.device(device), report)
    if isinstance(source, str | os.PathLike):
        checkpoint = _open(source, slots, loras, report)
        weights = _without_idle(checkpoint, slots, slots.rename(checkpoint.weights))
        slots.check(checkpoint.name, weights, complete=True)
        slots.fill(checkpoint.name, weights, progress or no_progress)
        plans = checkpoint.loras
    else:
        plans = stream_into(slots, source, as_loras(loras), report, progress or no_progress)
    slots.finish()
    report_fidelity(report, slots.family, plans, slots.noise)
    return report


def _open(source: Source, slots: ModuleSlots, loras: Loras, report: Report) -> Checkpoint:
    contents = survey(source)
    if slots.family is None:
        return merged_with(open_as_is(contents), loras, report)
    if slots.family is ANIMA_ADAPTER and contents.of([ANIMA]):
        # Taken from the whole model, so that a LoRA for the whole model can be given here too.
        whole = merged_with(open_model(contents, report, [ANIMA]), loras, report)
        adapter = {
            name.removeprefix(ADAPTER_PREFIX): w for name, w in whole.weights.items() if name.startswith(ADAPTER_PREFIX)
        }
        return replace(whole, weights=adapter)
    return merged_with(open_model(contents, report, [slots.family], whole=False), loras, report)


def _without_idle(checkpoint: Checkpoint, slots: ModuleSlots, weights: dict[str, Weight]) -> dict[str, Weight]:
    """diffusers builds ControlNet 2.0 without the refiner that its file holds but never uses."""
    has_refiner = any(name.startswith(REFINER) for name in slots.shapes)
    if checkpoint.family is Z_IMAGE_CONTROL and not has_refiner and refiner_is_idle(checkpoint):
        return {name: weight for name, weight in weights.items() if not name.startswith(REFINER)}
    return weights
