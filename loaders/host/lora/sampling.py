"""Run our patches on quantised layers as runtime LoRAs, for as long as a sampler runs.

To every other node a LoRA is an ordinary patch. A wrapper around sampling hands the guider a clone of its model, in
which those patches have become runtime LoRAs. It does so before the host loads the model.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..api import host
from ..patcher.patches import LoraChange, LoraChanges, add_patches, layer_of, only_adds, our_changes
from .runtime_lora import CALLBACK_KEY, add_runtime_loras, warn_of_skipped_layers

_PATCH_IDS = "weightloom patch ids"
"""The key of a _PatchIds among a patcher's attachments."""

_Entry = tuple[Any, ...]
"""One patch on a weight, as the host lists it."""


class _PatchIds(NamedTuple):
    """A patcher's patches_uuid with and without its last patches. The host patches a model again when that changes."""

    with_them: uuid.UUID
    without_them: uuid.UUID


def add_patches_to_keep_beside(patcher: Any, by_key: Mapping[str, LoraChanges]) -> None:
    """Add patches, and have samplers run them as runtime LoRAs."""
    if not by_key:
        return
    without_them = _id_without_runtime_loras(patcher)
    add_patches(patcher, by_key)
    patcher.set_attachments(_PATCH_IDS, _PatchIds(patcher.patches_uuid, without_them))
    sampling = host("comfy.patcher_extension:WrappersMP").OUTER_SAMPLE
    if not patcher.get_wrappers(sampling, CALLBACK_KEY):
        patcher.add_wrapper_with_key(sampling, CALLBACK_KEY, _sample_with_runtime_loras)


def _id_without_runtime_loras(patcher: Any) -> uuid.UUID:
    """The id from before our last patches, unless another node has added any since."""
    ids: _PatchIds | None = patcher.attachments.get(_PATCH_IDS)
    if ids and ids.with_them == patcher.patches_uuid:
        return ids.without_them
    current: uuid.UUID = patcher.patches_uuid
    return current


def _sample_with_runtime_loras(
    sample: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Sample with a clone in place of each of the guider's models. Some guiders have two."""
    guider = sample.class_obj
    patcher_class = host("comfy.model_patcher:ModelPatcher")
    originals = {name: value for name, value in vars(guider).items() if isinstance(value, patcher_class)}
    clones = {original: _for_sampling(original) for original in originals.values()}
    try:
        for name, original in originals.items():
            setattr(guider, name, clones[original])
        result = sample(noise, latent, sampler, sigmas, *args, **kwargs)
        if len(sigmas) > 1:  # one noise level means no step
            warn_of_skipped_layers(guider.model_patcher)
        return result
    finally:
        for name, original in originals.items():
            setattr(guider, name, original)
        for original, clone in clones.items():
            if clone is not original:
                clone.pinned = set()  # or it would unpin the weights, which it shares, when it is collected


def _for_sampling(patcher: Any) -> Any:
    """A clone that has runtime LoRAs in place of our patches, or the patcher itself if none can be one."""
    patches = {}
    runtime_loras = {}
    for key, entries in patcher.patches.items():
        if key in patcher.weight_wrapper_patches:  # a later node's, which must act on the weight with the LoRA in it
            patches[key] = list(entries)
            continue
        staying, changes = _take_runtime_loras(entries)
        if staying:
            patches[key] = staying
        if changes:
            runtime_loras[key] = changes
    if not runtime_loras:
        return patcher

    clone = patcher.clone()
    clone.patches = patches
    add_runtime_loras(clone, runtime_loras)
    # The id leaves out the runtime LoRAs' strengths, so that a new strength patches nothing again.
    # It has their layers, since a newer host chooses the layers to fuse only when the id changes.
    layout = ascii([sorted(runtime_loras), _our_patches_in(patches)])
    clone.patches_uuid = uuid.uuid5(_id_without_runtime_loras(patcher), layout)
    for key in runtime_loras:
        _forget_offloaded_patches(clone, key)
    return clone


def _take_runtime_loras(entries: Sequence[_Entry]) -> tuple[list[_Entry], list[LoraChange]]:
    """Split one weight's patches into those that stay patches, and our changes that may act after all of those."""
    staying: list[_Entry] = []
    taken: list[LoraChange] = []
    for entry in reversed(entries):
        ours = our_changes(entry)
        may_come_last = not staying or all(map(only_adds, [entry, *staying]))
        if ours and ours.keep_beside and may_come_last:
            taken = [*ours.changes, *taken]
        else:
            staying.insert(0, entry)
    return staying, taken


def _our_patches_in(patches: Mapping[str, Sequence[_Entry]]) -> list[int]:
    """The serial numbers of our LoRAs that stay patches."""
    numbers: set[int] = set()
    for entries in patches.values():
        for ours in filter(None, map(our_changes, entries)):
            numbers.update(change.plan.order for change in ours.changes)
    return sorted(numbers)


def _forget_offloaded_patches(clone: Any, key: str) -> None:
    """Have a layer that was offloaded between two runs apply the clone's patches.

    Between runs the plain patcher goes by the original's patches, so the layer would get our LoRAs twice.
    """
    layer = layer_of(clone, key)
    functions = []
    for function in layer.weight_function:
        if not isinstance(function, host("comfy.model_patcher:LowVramPatch")):
            functions.append(function)
        elif key in clone.patches:
            function.patches = clone.patches
            functions.append(function)
    layer.weight_function = functions
