"""What a graph has added to a model besides changes to its weights."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch

from ...core.report import Report
from ...core.wording import first_few
from ..api import host
from ..loading.origin import ORIGIN
from ..lora.runtime_lora import CALLBACK_KEY, FORCE_FORWARD, without_runtime_lora
from ..patcher.patches import OURS, layer_of

_COMPILE_WRAPPER, _COMPILE_OPTION = "torch.compile", "torch_compile_kwargs"
_MULTI_GPU = "multigpu"


def others_objects(patcher: Any) -> dict[str, Any]:
    """The object patches that other nodes made."""
    found = {}
    for name, value in patcher.object_patches.items():
        theirs = without_runtime_lora(value)
        is_ours = hasattr(value, OURS) or name.endswith(FORCE_FORWARD) or (theirs is None and value is not None)
        if not is_ours:
            found[name] = theirs
    return found


def _without(table: dict[str, dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
    """A copy of a patcher's callbacks or wrappers, less those under one key."""
    return {event: {k: list(added) for k, added in by_key.items() if k != key} for event, by_key in table.items()}


def settings_of(patcher: Any) -> str:
    options = patcher.model_options
    names = [*others_objects(patcher), *(name for name in options if name != "transformer_options")]
    for name, value in options.get("transformer_options", {}).items():
        names += list(value) if name.startswith("patches") and isinstance(value, dict) else [name]
    for table in (_without(patcher.wrappers, CALLBACK_KEY), _without(patcher.callbacks, CALLBACK_KEY)):
        names += [event for event, by_key in table.items() if any(by_key.values())]
    names += ["conditioning hooks"] * bool(patcher.hook_patches)
    return first_few((str(name) for name in names if name != "manual_cast_dtype"), 8)  # every CLIP has that one


def carry_settings(source: Any, result: Any, report: Report) -> None:
    """Give a new model another's settings, except those that would go on running the other's layers."""
    copied = host("comfy.patcher_extension:copy_nested_dicts")
    result.model_options = copied(source.model_options)
    result.callbacks = _without(source.callbacks, CALLBACK_KEY)
    result.wrappers = _without(_without(source.wrappers, CALLBACK_KEY), _COMPILE_WRAPPER)
    result.hook_patches = copied(source.hook_patches)
    result.force_cast_weights = source.force_cast_weights
    result.attachments |= {key: value for key, value in source.attachments.items() if key != ORIGIN}
    result.additional_models = {key: list(m) for key, m in source.additional_models.items() if key != _MULTI_GPU}

    left = ["torch.compile"] * bool(result.model_options.pop(_COMPILE_OPTION, None))
    left += ["the other GPUs"] * bool(source.additional_models.get(_MULTI_GPU))
    for name, value in others_objects(source).items():
        is_inside = name.partition(".")[0] == "diffusion_model"
        is_weightless = isinstance(value, torch.nn.Module) and not any(True for _ in value.parameters())
        if isinstance(value, MethodType) and value.__self__ is layer_of(source, name):
            result.add_object_patch(name, MethodType(value.__func__, layer_of(result, name)))
        elif is_inside and callable(value) and not is_weightless:
            left.append(name)
        else:
            result.add_object_patch(name, value)
    if left:
        report.warn(
            f"The merge is a new model, so it lacks {first_few(left)}. Put the node that adds that after the merge."
        )
