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
from .detection import copy_of_config
from .loading.deferred import children_of
from .loading.diffusion import empty_model, fill_model
from .loading.origin import Origin
from .loading.residency import fill_when_used, ram_shortage, register, reserve_freed_memory
from .loading.state_dict import new_patcher, store_for_host


@dataclass(frozen=True)
class _Template:
    """What the new model takes from the input whose shape it has."""

    config: Any
    model_type: Any
    """How it is sampled. The host reads that from tensors outside the diffusion model."""
    other_modules: Mapping[str, Any]
    """The model's children other than the diffusion model, as they were before any object patch."""
    device: torch.device

    @classmethod
    def of(cls, patcher: Any) -> _Template:
        model = patcher.model
        other_modules = {}
        for name, child in children_of(model).items():
            if name != "diffusion_model":
                other_modules[name] = patcher.object_patches_backup.get(name, child)
        return cls(model.model_config, model.model_type, other_modules, patcher.load_device)

    def empty_model(self, stored: StoredModel, report: Report) -> Any:
        """A model like the input, with no weights in it yet."""
        config = copy_of_config(self.config)
        config.custom_operations = None  # another pack's layers, such as ComfyUI-GGUF's, take only its own tensors
        model = empty_model(config, stored, self.device, report)
        model.model_type = self.model_type
        for name, module in self.other_modules.items():
            setattr(model, name, copy.deepcopy(module).cpu())
        return model


def merge_models(step: Merged, models: Sequence[Any], base: Any, report: Report) -> Any:
    """Merge live models, by the method and settings in `step`, into a new MODEL. `base` may be None."""
    inputs = list(models)
    if base is not None:
        inputs.append(base)
    inputs_report = Report()  # what the inputs' own nodes have said already; only their warnings bear repeating
    baked = {model: bake(model, "model", inputs_report) for model in dict.fromkeys(inputs)}  # once each, to be shared
    checkpoints = [baked[model] for model in models]
    merged = merge_checkpoints(step, checkpoints, baked.get(base), report)
    report_distances(merged, [baked[model] for model in inputs], report)

    frame_index = frame_of(checkpoints, step.method)
    frame = models[frame_index]  # the input whose shape and settings the result has
    result = _waiting_model(merged, _Template.of(frame), report, settings_from=frame)
    for warning in inputs_report.warnings:
        report.warn(warning)

    if step.method in BY_RATIO:
        frame_label = ("model_a", "model_b")[frame_index]
        description = f"{step.method} at {step.ratio:g}"
    else:
        frame_label = f"input {frame_index + 1}"
        description = f"{step.method} of {counted(len(models), 'model')}"
    _warn_of_lost_settings(inputs, frame, frame_label, report)
    report.summary = f"{description} · {report.summary}"
    return result


def _warn_of_lost_settings(inputs: Sequence[Any], frame: Any, frame_label: str, report: Report) -> None:
    for model in inputs:
        if model is frame:
            continue
        settings = settings_of(model)
        if settings:
            report.warn(f"Only {frame_label}'s settings carry over, not another input's {settings}.")


def _waiting_model(
    merged: Checkpoint, template: _Template, report: Report, *, settings_from: Any = None, disable_dynamic: bool = False
) -> Any:
    """The merge as a MODEL whose weights are computed when they are first wanted."""
    stored = store_for_host(merged, KEEP, report, template.device)
    model = template.empty_model(stored, report)
    patcher = new_patcher(model, merged, disable_dynamic=disable_dynamic, device=template.device)
    origin = Origin(merged.recipe, stored.policy.precision, merged.metadata, merged=merged)
    origin.attach(patcher, _new_model, merged, template)
    if settings_from is not None:
        carry_settings(settings_from, patcher, report)
    shortage = ram_shortage(stored)
    if shortage:
        report.warn(shortage)
    register(patcher, stored, origin.record, "diffusion_model")
    fill_when_used(model, partial(fill_model, stored=stored, record=origin.record, dynamic=patcher.is_dynamic()))
    reserve_freed_memory(model)
    return patcher


def _new_model(merged: Checkpoint, template: _Template, disable_dynamic: bool = False) -> Any:
    """The merge as another MODEL, for a deep clone."""
    return _waiting_model(merged, template, Report(), disable_dynamic=disable_dynamic)
