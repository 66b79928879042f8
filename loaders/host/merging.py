"""A merge as a MODEL of its own. Saving it or merging it again computes nothing in memory; any other use does."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..core.report import Report
from ..core.wording import counted
from ..families.checkpoint import Checkpoint
from ..merge.distances import report_distances
from ..merge.merging import frame_of, merge_checkpoints
from ..merge.methods import BY_RATIO
from ..quant.precision import KEEP
from ..recipe.tree import Merged
from ..sinks.stored_model import StoredModel
from .bake.baking import bake
from .bake.settings import carry_settings, settings_of
from .loading.deferred import defer
from .loading.diffusion import empty_model, fill_model
from .loading.origin import Origin
from .loading.state_dict import new_patcher, store_for_host


@dataclass(frozen=True)
class _Pattern:
    """What the new model takes from the input whose shape it has."""

    config: Any
    model_type: Any
    """How it is sampled. The host reads that from tensors outside the diffusion model."""
    others: Mapping[str, Any]
    """The modules beside the diffusion model."""
    device: torch.device

    @classmethod
    def of(cls, patcher: Any) -> _Pattern:
        model, originals = patcher.model, patcher.object_patches_backup
        others = {
            name: originals.get(name, child) for name, child in model.named_children() if name != "diffusion_model"
        }
        return cls(model.model_config, model.model_type, others, patcher.load_device)

    def empty_model(self, stored: StoredModel, report: Report) -> Any:
        config = object.__new__(type(self.config))  # copy.copy fails on it: it answers for every missing attribute
        vars(config).update(vars(self.config), unet_config=dict(self.config.unet_config))
        config.custom_operations = None  # another pack's layers, such as ComfyUI-GGUF's, take only its own tensors
        model = empty_model(config, stored, self.device, report)
        model.model_type = self.model_type
        for name, module in self.others.items():
            setattr(model, name, copy.deepcopy(module).cpu())
        return model


def merge_models(step: Merged, models: Sequence[Any], base: Any, report: Report) -> Any:
    """`step` has the settings."""
    inputs = Report()  # what the inputs' own nodes have said already; only their warnings bear repeating
    everything = [*models, *([] if base is None else [base])]
    baked = {model: bake(model, "model", inputs) for model in dict.fromkeys(everything)}  # once each, to be shared
    checkpoints = [baked[model] for model in models]
    merged = merge_checkpoints(step, checkpoints, baked.get(base), report)
    report_distances(merged, [baked[model] for model in everything], report)
    number = frame_of(checkpoints, step.method)
    result = _waiting_model(merged, _Pattern.of(models[number]), report)
    carry_settings(models[number], result, report)
    for warning in inputs.warnings:
        report.warn(warning)
    is_by_ratio = step.method in BY_RATIO
    carrier = f"model_{'ab'[number]}" if is_by_ratio else f"input {number + 1}"
    for other in everything:
        if other is not models[number] and (settings := settings_of(other)):
            report.warn(f"Only {carrier}'s settings carry over, not another input's {settings}.")
    how = f"at {step.ratio:g}" if is_by_ratio else f"of {counted(len(models), 'model')}"
    report.summary = f"{step.method} {how} · {report.summary}"
    return result


def _waiting_model(merged: Checkpoint, pattern: _Pattern, report: Report, disable_dynamic: bool = False) -> Any:
    stored = store_for_host(merged, KEEP, report, pattern.device)
    model = pattern.empty_model(stored, report)
    patcher = new_patcher(model, merged, disable_dynamic, pattern.device)
    origin = Origin(merged.recipe, stored.policy.precision, merged.metadata, merged)
    defer(model, partial(fill_model, stored=stored, record=origin.record, dynamic=patcher.is_dynamic()))
    origin.attach(patcher, _computed_model, merged, pattern)
    return patcher


def _computed_model(merged: Checkpoint, pattern: _Pattern, disable_dynamic: bool = False) -> Any:
    """For a deep clone, which takes its size from the original and so would never ask for the weights."""
    patcher = _waiting_model(merged, pattern, Report(), disable_dynamic)
    patcher.model.state_dict()
    return patcher
