"""Run our patches on quantised layers, and those with a range of steps, as runtime LoRAs while a sampler runs.

To every other node a LoRA is an ordinary patch. A wrapper around sampling hands the guider a clone of its model, in
which those patches have become runtime LoRAs. It does so before the host loads the model.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...core.errors import WeightloomError
from ..api import host
from ..patcher.patches import LoraChange, LoraChanges, add_patches, layer_of, only_adds, our_changes
from .runtime_lora import CALLBACK_KEY, add_runtime_loras, can_take_runtime_lora, warn_of_skipped_layers
from .step_ranges import SampledModel, StepSwitch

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
    models = {
        original: _for_sampling(original) for original in dict.fromkeys([guider.model_patcher, *originals.values()])
    }
    switch = StepSwitch(guider, list(models.values()), kwargs.get("latent_shapes"))
    if any(model.ranged for model in models.values()):
        switch.install()
    try:
        for name, original in originals.items():
            setattr(guider, name, models[original].patcher)
        result = sample(noise, latent, sampler, sigmas, *args, **kwargs)
        if len(sigmas) > 1:  # one noise level means no step
            warn_of_skipped_layers(guider.model_patcher)
            switch.warn_of_unused(sigmas)
        return result
    finally:
        for name, original in originals.items():
            setattr(guider, name, original)
        for original, model in models.items():
            if model.patcher is not original:
                model.patcher.pinned = set()  # or it would unpin the weights, which it shares, when it is collected


def _for_sampling(patcher: Any) -> SampledModel:
    """A clone that has runtime LoRAs in place of our patches, or the patcher itself if none can be one."""
    patches = {}
    taken = {}
    for key, entries in patcher.patches.items():
        has_range = any(map(_has_range, entries))
        if key in patcher.weight_wrapper_patches and not has_range:
            patches[key] = list(entries)  # a later node's wrapper must act on the weight with the LoRA in it
            continue
        staying, changes = _take_runtime_loras(entries)
        if staying:
            patches[key] = staying
        if changes:
            taken[key] = changes
    if not taken:
        return SampledModel(patcher)

    clone = patcher.clone()
    clone.patches = patches
    runtime_loras, small_changes = {}, {}
    for key, changes in taken.items():
        if can_take_runtime_lora(clone, key, changes[0].update.slot.shape):
            runtime_loras[key] = changes
        else:
            small_changes[key] = changes
        _forget_offloaded_patches(clone, key)
    add_runtime_loras(clone, runtime_loras)
    # The id leaves out the runtime LoRAs' strengths and ranges, so that a new one patches nothing again.
    # It has their layers, since a newer host chooses the layers to fuse only when the id changes.
    layout = ascii([sorted(taken), _our_patches_in(patches)])
    clone.patches_uuid = uuid.uuid5(_id_without_runtime_loras(patcher), layout)
    ranged = dict.fromkeys(one for changes in taken.values() for one in LoraChanges(changes).ranged)
    return SampledModel(clone, list(ranged), small_changes)


def _has_range(entry: _Entry) -> bool:
    ours = our_changes(entry)
    return bool(ours and ours.ranged)


def _take_runtime_loras(entries: Sequence[_Entry]) -> tuple[list[_Entry], list[LoraChange]]:
    """Split one weight's patches into those that stay patches, and our changes that may act after all of those."""
    first_range = next((index for index, entry in enumerate(entries) if _has_range(entry)), len(entries))
    order_matters = not all(map(only_adds, entries[first_range:]))
    staying: list[_Entry] = []
    taken: list[LoraChange] = []
    for index, entry in reversed(list(enumerate(entries))):
        ours = our_changes(entry)
        may_come_last = not staying or all(map(only_adds, [entry, *staying]))
        must_follow_range = order_matters and index > first_range
        if ours and may_come_last and (ours.keep_beside or must_follow_range):
            taken = [*ours.changes, *taken]
        elif ours and ours.ranged:
            lora = ours.ranged[0]
            raise WeightloomError(
                f"{lora.name} acts only {lora.steps}, and a later merge or LoRA node needs it in the weights. "
                "Put Apply LoRAs after that node."
            )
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
    layer, attribute = layer_of(clone, key), key.rpartition(".")[2] + "_function"
    if not hasattr(layer, attribute):
        return
    functions = []
    for function in getattr(layer, attribute):
        if not isinstance(function, host("comfy.model_patcher:LowVramPatch")):
            functions.append(function)
        elif key in clone.patches:
            function.patches = clone.patches
            functions.append(function)
    setattr(layer, attribute, functions)
