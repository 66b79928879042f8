"""Keep in RAM the computed weights of only those models that the running workflow needs.

ComfyUI's cache holds on to a node's earlier results. So before a merge or a loader computes weights, earlier ones give
theirs up. They compute them again if they are ever used again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ...core.wording import size_text
from ...sinks.stored_model import StoredModel
from ..api import host
from ..execution import free_ram, warn_in_browser
from ..graph import needed_signatures, running_signature, running_step
from .deferred import defer, is_waiting
from .edits import LoadRecord, checksum, is_read_only
from .recycling import recycling
from .state_dict import computed_weights, state_dict

RESIDENCY_KEY = "weightloom residency"
"""The key of our callback on a patcher."""
_ORDER = itertools.count()
_EVERYTHING = 1e30  # bytes


@dataclass(eq=False)
class _Tenant:
    """What it takes to compute one model's weights again. It must not refer to that model."""

    stored: StoredModel
    record: LoadRecord
    path: str
    """Where in the host's model the checkpoint's names start."""
    signature: str | None = field(default_factory=running_signature)
    """Of the node that made it."""
    order: int = field(default_factory=lambda: next(_ORDER))
    filled_in: object = field(default_factory=running_step)
    is_fresh: bool = True
    """Whether it has not been sampled since it was filled."""
    is_unedited: bool = True
    """Whether, when it last gave up its weights, none was found edited."""

    @property
    def kind(self) -> str:
        return self.stored.source.family_or_generic.kind


_tenants: WeakKeyDictionary[Any, _Tenant] = WeakKeyDictionary()


def admit(patcher: Any, stored: StoredModel, record: LoadRecord, path: str) -> None:
    """Let a new model give up its weights when a later one needs the room."""
    _tenants[patcher.model] = _Tenant(stored, record, path)
    patcher.add_callback_with_key(
        host("comfy.patcher_extension:CallbacksMP").ON_CLEANUP, RESIDENCY_KEY, _after_sampling
    )


def _after_sampling(patcher: Any) -> None:
    if patcher.model in _tenants:
        _tenants[patcher.model].is_fresh = False


def fill_when_used(model: Any, fill: Callable[[Any], None]) -> None:
    """Put off `fill` until an admitted model is used, and make room for it then."""
    tenant = _tenants[model]

    def make_room_and_fill(waiting: Any) -> None:
        tenant.filled_in = running_step()
        tenant.is_fresh = True
        with room_for(tenant.stored, apart_from=waiting):
            fill(waiting)

    defer(model, [tenant.path.partition(".")[0]], make_room_and_fill)


def is_as_made(patcher: Any) -> bool:
    """True if a model has no weights in memory, and nothing has been done to it that a save would have to keep."""
    if not is_waiting(patcher.model) or not _tenants[patcher.model].is_unedited:
        return False
    changes_layers = any(name.startswith(_tenants[patcher.model].path) for name in patcher.object_patches)
    changes = (patcher.patches, patcher.weight_wrapper_patches, patcher.injections, patcher.forced_hooks)
    return not changes_layers and not any(changes)


def ram_shortage(stored: StoredModel, apart_from: Any = None) -> str:
    """Say that a model will not fit in RAM, even once the earlier ones have gone. Empty if it will."""
    needed = _computed_bytes(stored)
    room = free_ram() + sum(_computed_bytes(_tenants[model].stored) for model in _unneeded(stored, apart_from))
    if needed <= room:
        return ""
    return (
        f"Sampling {stored.source.name} takes {size_text(needed)} of RAM, and only {size_text(room)} is free, so the "
        "computer will be very slow. Close other programs, or save it, which needs no such room, and load the file."
    )


def _computed_bytes(stored: StoredModel) -> int:
    return sum(weight.nbytes for weight in computed_weights(stored))


@contextmanager
def room_for(stored: StoredModel, apart_from: Any = None) -> Iterator[None]:
    """Have earlier models of this kind give up their weights, and warn if there is still too little RAM."""
    sizes = [weight.data.nbytes for weight in computed_weights(stored)]
    with recycling(sizes):
        if sizes:
            shortage = ram_shortage(stored, apart_from)
            if shortage:
                warn_in_browser(shortage)
            for model in _unneeded(stored, apart_from):
                _give_up_weights(model)
        yield


def _unneeded(stored: StoredModel, apart_from: Any) -> list[Any]:
    """The models of this kind that hold weights, and that neither the workflow nor the running node needs."""
    tenants = sorted(_tenants.items(), key=lambda entry: entry[1].order)
    latest = {tenant.signature: model for model, tenant in tenants}  # a node runs again when its file has changed
    needed = [latest[signature] for signature in needed_signatures() if signature in latest]

    unneeded = []
    for model, tenant in tenants:
        is_being_sampled = getattr(model, "current_patcher", None) is not None
        is_about_to_be = tenant.is_fresh and tenant.filled_in == running_step()
        if model is apart_from or model in needed or is_being_sampled or is_about_to_be or is_waiting(model):
            continue
        if tenant.kind == stored.source.family_or_generic.kind:
            unneeded.append(model)
    return unneeded


def _give_up_weights(model: Any) -> None:
    """Drop each weight that we computed and nobody has edited since."""
    tenant = _tenants[model]
    names = [name for name, checksums in tenant.record.checksums.items() if "weight" in checksums]
    if not names:
        return
    _unload(model)
    inner = model.get_submodule(tenant.path)
    parameters = dict(inner.named_parameters(remove_duplicate=False))
    dropped = {}
    for name in names:
        if name in parameters and _is_as_computed(parameters[name], tenant.record.checksums[name]):
            dropped[name] = _drop(inner, name)
    kept = [parameters[name] for name in tenant.stored.weights if name in parameters and name not in dropped]
    tenant.is_unedited = all(type(tensor) is torch.nn.Parameter and is_read_only(tensor) for tensor in kept)
    if dropped:
        fill_when_used(model, partial(_compute_again, dropped=dropped))


def _unload(model: Any) -> None:
    """Have the host take a model off the GPU and take its patches out, whichever clone of it is loaded."""
    loaded = list(host("comfy.model_management:current_loaded_models"))
    others = [entry for entry in loaded if entry.model is None or entry.model.model is not model]
    for device in {entry.device for entry in loaded if entry not in others}:
        host("comfy.model_management:free_memory")(_EVERYTHING, device, keep_loaded=others)


def _is_as_computed(parameter: Any, checksums: dict[str, str]) -> bool:
    parts = {"weight": parameter.detach()}
    if isinstance(parameter, host("comfy.quant_ops:QuantizedTensor")):
        parts = parameter.state_dict("weight")
    return all(checksum(tensor) == checksums.get(suffix) for suffix, tensor in parts.items())


class _Form(NamedTuple):
    """How the host was holding a weight."""

    dtype: torch.dtype
    device: torch.device


def _drop(inner: torch.nn.Module, name: str) -> _Form:
    layer, _, attribute = name.rpartition(".")
    parameter = inner.get_parameter(name)
    gap = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    setattr(inner.get_submodule(layer), attribute, torch.nn.Parameter(gap, requires_grad=False))
    return _Form(parameter.dtype, parameter.device)


def _compute_again(model: Any, dropped: dict[str, _Form]) -> None:
    tenant = _tenants[model]
    inner = model.get_submodule(tenant.path)
    stored = replace(tenant.stored, weights={name: tenant.stored.weights[name] for name in dropped})
    tensors = state_dict(stored, tenant.record, cast=lambda name: dropped[name].dtype)
    for name, weight in stored.weights.items():
        path, _, attribute = name.rpartition(".")
        layer = inner.get_submodule(path)
        if weight.quant:  # the host's layer makes its own kind of tensor from the parts
            parts = {key.removeprefix(f"{path}."): tensors[key] for key in weight.parts(name)}
            layer.load_state_dict(parts, strict=False, assign=True)
            layer.to(dropped[name].device)
        else:
            setattr(layer, attribute, torch.nn.Parameter(tensors[name].to(dropped[name].device), requires_grad=False))
