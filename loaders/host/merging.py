"""A merge as a MODEL of its own. Saving it or merging it again computes nothing in memory; any other use does."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..core.report import Report
from ..families.checkpoint import Checkpoint
from ..merge.merging import merge_checkpoints, takes_shape_of_b
from ..quant.choices import KEEP, Precision
from ..quant.plan import with_precision
from .baking import bake
from .deferred import defer
from .diffusion import empty_model, fill_model
from .edits import Handed
from .handover import attach, compute_device, new_patcher
from .settings import carry_settings, settings_of


@dataclass(frozen=True)
class _MergeJob:
    merged: Checkpoint
    """Unrounded."""
    config: Any
    """The host's description of the input whose shape the result has."""
    device: torch.device

    @property
    def precision(self) -> Precision:
        return self.merged.loaded_as or KEEP

    def open(self, report: Report) -> Checkpoint:
        return self.merged


def merge_models(a: Any, b: Any, c: Any, method: str, ratio: float, block_ratios: str, report: Report) -> Any:
    inputs = Report()  # what the inputs' own nodes have said already; only their warnings bear repeating
    first, second = bake(a, "model", inputs), bake(b, "model", inputs)
    third = None if c is None else bake(c, "model", inputs)
    merged = merge_checkpoints(first, second, third, method, ratio, block_ratios, report)
    carrier = b if takes_shape_of_b(first, second) else a
    result = _waiting_model(_MergeJob(merged, carrier.model.model_config, carrier.load_device), report)
    carry_settings(carrier, result, report)
    for warning in inputs.warnings:
        report.warn(warning)
    for other in (a, b, c):
        if other is not None and other is not carrier and (settings := settings_of(other)):
            report.warn(
                f"Only model_{'a' if carrier is a else 'b'}'s settings carry over, not another input's {settings}."
            )
    report.summary = f"{method} at {ratio:g} · {report.summary}"
    return result


def _waiting_model(job: _MergeJob, report: Report, disable_dynamic: bool = False) -> Any:
    on_cpu = job.device.type == "cpu"
    rounded = with_precision(job.merged, KEEP, report, device=compute_device(), row_scales=on_cpu).checkpoint
    config = object.__new__(type(job.config))  # copy.copy fails on it: it answers for every missing attribute
    vars(config).update(vars(job.config), unet_config=dict(job.config.unet_config))
    model = empty_model(config, rounded, job.precision.name, job.device, report)
    patcher = new_patcher(model, job.merged, disable_dynamic, job.device)
    handed = Handed()
    defer(model, partial(fill_model, checkpoint=rounded, handed=handed, dynamic=patcher.is_dynamic()))
    attach(job, patcher, job.merged, _computed_model, handed=handed)
    report.summary = rounded.summary()
    return patcher


def _computed_model(job: _MergeJob, disable_dynamic: bool = False) -> Any:
    """For a deep clone, which takes its size from the original and so would never ask for the weights."""
    patcher = _waiting_model(job, Report(), disable_dynamic)
    patcher.model.state_dict()
    return patcher
