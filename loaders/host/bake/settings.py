"""What a graph has added to a model besides changes to its weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...core.report import Report
from ...core.wording import first_few
from ..api import host
from ..loading.origin import ORIGIN
from ..loading.residency import RESIDENCY_KEY
from ..lora.sampling_run import SAMPLING_KEY
from ..patcher.patches import OURS
from .rebinding import CannotRebindError, Rebinder

_COMPILE_WRAPPER = "torch.compile"
_COMPILE_OPTION = "torch_compile_kwargs"
_MULTI_GPU = "multigpu"
_SETTINGS_NAMED = 8

_EventTable = dict[str, dict[str, Any]]
"""A patcher's callbacks or wrappers: a list of them by event, and then by the key of whoever added them."""


def foreign_object_patches(patcher: Any) -> dict[str, Any]:
    """The object patches that other nodes made."""
    return {name: value for name, value in patcher.object_patches.items() if not hasattr(value, OURS)}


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
        for event, by_key in _without(table, SAMPLING_KEY, RESIDENCY_KEY).items():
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
    """Give a new model another's settings, acting on its own layers. A warning names those that cannot."""
    rebinder = Rebinder(source, result)
    left_out: list[str] = []

    def rebound(settings: Mapping[Any, Any]) -> dict[Any, Any]:
        carried = {}
        for name, value in settings.items():
            try:
                carried[name] = rebinder.rebound(value)
            except CannotRebindError:
                left_out.append(str(name or "a wrapper"))
        return carried

    copy_nested = host("comfy.patcher_extension:copy_nested_dicts")
    options = copy_nested(source.model_options)
    if options.pop(_COMPILE_OPTION, None):
        left_out.append("torch.compile")
    transformer_options = rebound(options.pop("transformer_options", {}))
    result.model_options = {**rebound(options), "transformer_options": transformer_options}
    result.object_patches = rebound(foreign_object_patches(source))
    for event, by_key in _without(source.callbacks, RESIDENCY_KEY).items():
        result.callbacks[event] = rebound(by_key)
    for event, by_key in _without(source.wrappers, SAMPLING_KEY, _COMPILE_WRAPPER).items():
        result.wrappers[event] = rebound(by_key)

    result.hook_patches = copy_nested(source.hook_patches)
    result.force_cast_weights = source.force_cast_weights
    result.attachments |= rebound({key: value for key, value in source.attachments.items() if key != ORIGIN})
    for key, models in source.additional_models.items():
        if key != _MULTI_GPU:
            result.additional_models[key] = list(models)
        elif models:
            left_out.append("the other GPUs")
    if left_out:
        report.warn(
            f"The merge is a new model, so it lacks {first_few(left_out)}. Put the node that adds that after the merge."
        )
