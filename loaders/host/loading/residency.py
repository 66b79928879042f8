"""Let the models whose weights we computed give them up, and compute them again if they are ever used again.

Such a model is called resident. ComfyUI's cache drops the models of earlier runs by itself. Those that it keeps, such
as a loop's or a list's, give way here when RAM is short. Compare says when it has finished with a cell's.
"""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ...core.checksum import checksum
from ...core.wording import size_text
from ...sinks.stored_model import StoredModel
from ..api import host
from ..execution import warn_in_browser
from ..graph import running_node_id, running_step
from . import ram
from .deferred import defer, is_waiting
from .edits import LoadRecord, is_read_only
from .recycling import is_any_in_use, keep_blocks_for, recycling, spare_bytes
from .state_dict import computed_weights, state_dict

RESIDENCY_KEY = "weightloom residency"
"""The key of our callbacks on a patcher."""
_CLOCK = itertools.count()
_EVERYTHING = 1e30  # bytes
_WORTH_COLLECTING = 10**8  # bytes


@dataclass(eq=False)
class _Resident:
    """What it takes to compute one model's weights again. It must not refer to that model."""

    stored: StoredModel
    record: LoadRecord
    path: str
    """Where in the host's model the checkpoint's names start."""
    node_id: str | None = field(default_factory=running_node_id)
    """Of the node that made it."""
    last_used: int = field(default_factory=lambda: next(_CLOCK))
    used_in: object = field(default_factory=running_step)
    """The node that last computed or loaded it."""
    is_awaiting_sampler: bool = True
    """Whether it has not been sampled since then."""
    is_released: bool = False
    """Whether it gives way to the next model of its kind, however much RAM is free."""
    is_unedited: bool = True
    """Whether, when it last gave up its weights, none was found edited."""

    def mark_used(self) -> None:
        self.last_used = next(_CLOCK)
        self.used_in = running_step()
        self.is_awaiting_sampler = True
        self.is_released = False


_residents: WeakKeyDictionary[Any, _Resident] = WeakKeyDictionary()


def register(patcher: Any, stored: StoredModel, record: LoadRecord, path: str) -> None:
    """Let a new model give up its weights when a later one needs the room."""
    _residents[patcher.model] = _Resident(stored, record, path)
    events = host("comfy.patcher_extension:CallbacksMP")
    for event in (events.ON_LOAD, events.ON_PRE_RUN):
        patcher.add_callback_with_key(event, RESIDENCY_KEY, _on_use)
    patcher.add_callback_with_key(events.ON_CLEANUP, RESIDENCY_KEY, _after_sampling)


def _on_use(patcher: Any, *details: object) -> None:
    if patcher.model in _residents:
        _residents[patcher.model].mark_used()


def _after_sampling(patcher: Any) -> None:
    if patcher.model in _residents:
        _residents[patcher.model].is_awaiting_sampler = False


def release_models_of(node_ids: Collection[str]) -> None:
    """Have the models that these nodes or their copies have made give way to the next one."""
    for resident in _residents.values():
        if resident.node_id in node_ids:
            resident.is_released = True


def fill_when_used(model: Any, fill: Callable[[Any], None]) -> None:
    """Put off `fill` until a registered model is used, and make room for it then."""
    resident = _residents[model]

    def make_room_and_fill(waiting: Any) -> None:
        resident.mark_used()
        with room_for(resident.stored):
            fill(waiting)

    defer(model, [resident.path.partition(".")[0]], make_room_and_fill)


def reserve_freed_memory(model: Any) -> None:
    """Keep the memory of models that go from now on, to compute this one into."""
    keep_blocks_for(model, _block_sizes(_residents[model].stored))


def is_untouched(patcher: Any) -> bool:
    """True if a model has no weights in memory, and nothing has been done to it that a save would have to keep."""
    if not is_waiting(patcher.model) or not _residents[patcher.model].is_unedited:
        return False
    changes_layers = any(name.startswith(_residents[patcher.model].path) for name in patcher.object_patches)
    changes = (patcher.patches, patcher.weight_wrapper_patches, patcher.injections, patcher.forced_hooks)
    return not changes_layers and not any(changes)


def ram_shortage(stored: StoredModel) -> str:
    """Say that a model will not fit in RAM, even once the others have given way. Empty if it will."""
    needed = _computed_bytes(stored)
    room = ram.free_ram() + spare_bytes()
    for model in _idle_models():
        room += _computed_bytes(_residents[model].stored)
    if needed <= room:
        return ""
    return (
        f"Sampling {stored.source.name} takes {size_text(needed)} of RAM, and only {size_text(room)} is free, so the "
        "computer will be very slow. Close other programs, or save it, which needs no such room, and load the file."
    )


def _computed_bytes(stored: StoredModel) -> int:
    return sum(weight.nbytes for weight in computed_weights(stored))


def _block_sizes(stored: StoredModel) -> list[int]:
    return [weight.data.nbytes for weight in computed_weights(stored)]


@contextmanager
def room_for(stored: StoredModel) -> Iterator[None]:
    """Make room in RAM for a model's weights, which are computed meanwhile. It warns if there is too little."""
    sizes = _block_sizes(stored)
    with recycling(sizes):
        if sizes:
            _make_room(stored, sizes)
        yield


def _make_room(stored: StoredModel, sizes: list[int]) -> None:
    def still_needed() -> int:
        return sum(sizes) - spare_bytes()

    kind = stored.source.family_or_generic.kind
    for model in _idle_models():
        if _residents[model].is_released and _residents[model].stored.source.family_or_generic.kind == kind:
            _give_up_weights(model)
    if still_needed() > _WORTH_COLLECTING and is_any_in_use(max(sizes)):
        gc.collect()  # a layer whose forward was ever patched refers to itself, and outlives its model

    shortage = ram_shortage(stored)
    if shortage:
        warn_in_browser(shortage)
    ram.ask_host_for(still_needed())
    for model in _idle_models():
        if still_needed() and ram.shortfall(still_needed()):
            _give_up_weights(model)


def _idle_models() -> list[Any]:
    """The models that hold weights and that the running node is not using, the longest unused first."""
    idle = []
    for model, resident in sorted(_residents.items(), key=lambda entry: entry[1].last_used):
        is_being_sampled = getattr(model, "current_patcher", None) is not None
        is_about_to_be = resident.is_awaiting_sampler and resident.used_in == running_step()
        if not (is_being_sampled or is_about_to_be or is_waiting(model)):
            idle.append(model)
    return idle


def _give_up_weights(model: Any) -> None:
    """Drop each weight that we computed and nobody has edited since.

    All that can fail comes before the first is dropped, so that no model is left with a gap.
    """
    resident = _residents[model]
    names = [name for name, checksums in resident.record.checksums.items() if "weight" in checksums]
    if not names:
        return
    _unload(model)
    inner = model.get_submodule(resident.path)
    parameters = dict(inner.named_parameters(remove_duplicate=False))
    dropped = {}
    for name in names:
        if name in parameters and _matches_checksums(parameters[name], resident.record.checksums[name]):
            dropped[name] = _Form(parameters[name].dtype, parameters[name].device)
    resident.is_unedited = True
    for name in resident.stored.weights:
        if name in parameters and name not in dropped and not _is_a_map(parameters[name]):
            resident.is_unedited = False
    if not dropped:
        return

    fill_when_used(model, partial(_compute_again, dropped=dropped))
    for name in dropped:
        _drop(inner, name)


def _unload(model: Any) -> None:
    """Have the host take a model off the GPU and take its patches out, whichever clone of it is loaded."""
    loaded = list(host("comfy.model_management:current_loaded_models"))
    others = [entry for entry in loaded if entry.model is None or entry.model.model is not model]
    for device in {entry.device for entry in loaded if entry not in others}:
        host("comfy.model_management:free_memory")(_EVERYTHING, device, keep_loaded=others)


def _is_a_map(parameter: Any) -> bool:
    """True for a plain weight that is still a read-only map of its file, so that nobody can have edited it."""
    return type(parameter) is torch.nn.Parameter and is_read_only(parameter)


def _matches_checksums(parameter: Any, checksums: dict[str, str]) -> bool:
    parts = {"weight": parameter}
    if isinstance(parameter, host("comfy.quant_ops:QuantizedTensor")):
        parts = parameter.state_dict("weight")
    return all(checksum(tensor) == checksums.get(suffix) for suffix, tensor in parts.items())


class _Form(NamedTuple):
    """How the host was holding a weight."""

    dtype: torch.dtype
    device: torch.device


def _drop(inner: torch.nn.Module, name: str) -> None:
    layer, _, attribute = name.rpartition(".")
    parameter = inner.get_parameter(name)
    gap = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    setattr(inner.get_submodule(layer), attribute, torch.nn.Parameter(gap, requires_grad=False))


def _compute_again(model: Any, dropped: dict[str, _Form]) -> None:
    resident = _residents[model]
    inner = model.get_submodule(resident.path)
    stored = replace(resident.stored, weights={name: resident.stored.weights[name] for name in dropped})
    tensors = state_dict(stored, resident.record, cast=lambda name: dropped[name].dtype)
    for name, weight in stored.weights.items():
        path, _, attribute = name.rpartition(".")
        layer = inner.get_submodule(path)
        if weight.quant:  # the host's layer makes its own kind of tensor from the parts
            parts = {key.removeprefix(f"{path}."): tensors[key] for key in weight.parts(name)}
            layer.load_state_dict(parts, strict=False, assign=True)
            layer.to(dropped[name].device)
        else:
            setattr(layer, attribute, torch.nn.Parameter(tensors[name].to(dropped[name].device), requires_grad=False))
