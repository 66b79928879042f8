"""What a graph has added to a model besides changes to its weights."""

from __future__ import annotations

from collections.abc import Collection
from types import MethodType
from typing import Any

import torch

from ...core.report import Report
from ...core.wording import first_few
from ..api import host
from ..loading.origin import ORIGIN
from ..loading.residency import RESIDENCY_KEY
from ..lora.runtime_lora import CALLBACK_KEY, FORCE_FORWARD, without_runtime_lora
from ..patcher.patches import OURS, has_parameters, layer_of

_COMPILE_WRAPPER = "torch.compile"
_COMPILE_OPTION = "torch_compile_kwargs"
_MULTI_GPU = "multigpu"
_SETTINGS_NAMED = 8

_EventTable = dict[str, dict[str, Any]]
"""A patcher's callbacks or wrappers: a list of them by event, and then by the key of whoever added them."""


def foreign_object_patches(patcher: Any) -> dict[str, Any]:
    """The object patches that other nodes made, including any that one of our runtime LoRAs wraps."""
    foreign = {}
    for name, object_patch in patcher.object_patches.items():
        if hasattr(object_patch, OURS) or name.endswith(FORCE_FORWARD):
            continue
        unwrapped = without_runtime_lora(object_patch)
        is_only_a_runtime_lora = unwrapped is None and object_patch is not None
        if not is_only_a_runtime_lora:
            foreign[name] = unwrapped
    return foreign


def _without(table: _EventTable, *unwanted_keys: str) -> _EventTable:
    """A copy of a patcher's callbacks or wrappers, less those under some keys."""
    copied = {}
    for event, by_key in table.items():
        copied[event] = {key: list(functions) for key, functions in by_key.items() if key not in unwanted_keys}
    return copied


def settings_of(patcher: Any, apart_from: Collection[str] = ()) -> str:
    """Name what other nodes have set on a model, for a message. Empty if they have set nothing."""
    names = [*foreign_object_patches(patcher), *_option_names(patcher.model_options)]
    for table in (patcher.wrappers, patcher.callbacks):
        for event, by_key in _without(table, CALLBACK_KEY, RESIDENCY_KEY).items():
            if any(by_key.values()):
                names.append(event)
    if patcher.hook_patches:
        names.append("conditioning hooks")
    passed_over = ("manual_cast_dtype", *apart_from)  # every CLIP has the first
    worth_naming = [str(name) for name in names if name not in passed_over]
    return first_few(worth_naming, _SETTINGS_NAMED)


def _option_names(model_options: dict[str, Any]) -> list[str]:
    """The names in a patcher's model_options, with transformer_options and its tables of patches opened up."""
    names = [name for name in model_options if name != "transformer_options"]
    for name, value in model_options.get("transformer_options", {}).items():
        if name.startswith("patches") and isinstance(value, dict):
            names.extend(value)
        else:
            names.append(name)
    return names


def carry_settings(source: Any, result: Any, report: Report) -> None:
    """Give a new model another's settings, except those that would go on running the other's layers."""
    copy_nested = host("comfy.patcher_extension:copy_nested_dicts")
    result.model_options = copy_nested(source.model_options)
    result.callbacks = _without(source.callbacks, CALLBACK_KEY, RESIDENCY_KEY)
    result.wrappers = _without(source.wrappers, CALLBACK_KEY, _COMPILE_WRAPPER)
    result.hook_patches = copy_nested(source.hook_patches)
    result.force_cast_weights = source.force_cast_weights
    result.attachments |= {key: value for key, value in source.attachments.items() if key != ORIGIN}
    result.additional_models = {
        key: list(models) for key, models in source.additional_models.items() if key != _MULTI_GPU
    }

    left_out = []
    if result.model_options.pop(_COMPILE_OPTION, None):
        left_out.append("torch.compile")
    if source.additional_models.get(_MULTI_GPU):
        left_out.append("the other GPUs")
    left_out += _carry_object_patches(source, result)
    if left_out:
        report.warn(
            f"The merge is a new model, so it lacks {first_few(left_out)}. Put the node that adds that after the merge."
        )


def _carry_object_patches(source: Any, result: Any) -> list[str]:
    """Give a new model other nodes' object patches, and return the names of those that it cannot have."""
    left_out = []
    for name, value in foreign_object_patches(source).items():
        is_in_diffusion_model = name.partition(".")[0] == "diffusion_model"
        is_weightless_module = isinstance(value, torch.nn.Module) and not has_parameters(value)
        if isinstance(value, MethodType) and value.__self__ is layer_of(source, name):
            result.add_object_patch(name, MethodType(value.__func__, layer_of(result, name)))
        elif is_in_diffusion_model and callable(value) and not is_weightless_module:
            left_out.append(name)  # it may go on running the source's layers
        else:
            result.add_object_patch(name, value)
    return left_out
