"""Which of a patcher's patches a sampler runs as runtime LoRAs: ours on quantised layers, and those with a scope."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...core.errors import WeightloomError
from ..api import host
from ..patcher.patches import LoraChange, LoraChanges, add_patches, layer_of, only_adds, our_changes

_PATCH_IDS = "weightloom patch ids"
"""The key of a _PatchIds among a patcher's attachments."""

_Entry = tuple[Any, ...]
"""One patch on a weight, as the host lists it."""


class _PatchIds(NamedTuple):
    """A patcher's patches_uuid with and without its last patches. The host patches a model again when that changes."""

    with_them: uuid.UUID
    without_them: uuid.UUID


def add_runtime_patches(patcher: Any, by_key: Mapping[str, LoraChanges]) -> None:
    """Add patches that a sampler is to run as runtime LoRAs."""
    if not by_key:
        return
    without_them = _id_without_runtime_loras(patcher)
    add_patches(patcher, by_key)
    patcher.set_attachments(_PATCH_IDS, _PatchIds(patcher.patches_uuid, without_them))


def _id_without_runtime_loras(patcher: Any) -> uuid.UUID:
    """The id from before our last patches, unless another node has added any since."""
    ids: _PatchIds | None = patcher.attachments.get(_PATCH_IDS)
    if ids and ids.with_them == patcher.patches_uuid:
        return ids.without_them
    current: uuid.UUID = patcher.patches_uuid
    return current


@contextmanager
def runtime_patches_out(patcher: Any) -> Iterator[dict[str, list[LoraChange]]]:
    """Take out of a patcher, meanwhile, the patches that are to be runtime LoRAs. It gives their changes, by key."""
    patches = {}
    taken = {}
    for key, entries in patcher.patches.items():
        has_scope = any(map(_has_scope, entries))
        if key in patcher.weight_wrapper_patches and not has_scope:
            patches[key] = list(entries)  # a later node's wrapper must act on the weight with the LoRA in it
            continue
        staying, changes = _take_runtime_loras(entries)
        if staying:
            patches[key] = staying
        if changes:
            taken[key] = changes
    if not taken:
        yield taken
        return
    # The id leaves out the runtime LoRAs' strengths and scopes, so that a new one patches nothing again.
    # It has their layers, since a newer host chooses the layers to fuse only when the id changes.
    usual = patcher.patches, patcher.patches_uuid
    patcher.patches_uuid = uuid.uuid5(_id_without_runtime_loras(patcher), ascii(sorted(taken)))
    patcher.patches = patches
    try:
        yield taken
    finally:
        patcher.patches, patcher.patches_uuid = usual


def _has_scope(entry: _Entry) -> bool:
    ours = our_changes(entry)
    return bool(ours and ours.scoped)


def _take_runtime_loras(entries: Sequence[_Entry]) -> tuple[list[_Entry], list[LoraChange]]:
    """Split one weight's patches into those that stay patches, and our changes that may act after all of those."""
    first_scoped = next((index for index, entry in enumerate(entries) if _has_scope(entry)), len(entries))
    order_matters = not all(map(only_adds, entries[first_scoped:]))
    staying: list[_Entry] = []
    taken: list[LoraChange] = []
    for index, entry in reversed(list(enumerate(entries))):
        ours = our_changes(entry)
        may_come_last = not staying or all(map(only_adds, [entry, *staying]))
        must_follow_scoped = order_matters and index > first_scoped
        if ours and may_come_last and (ours.keep_beside or must_follow_scoped):
            taken = [*ours.changes, *taken]
        elif ours and ours.scoped:
            lora = ours.scoped[0]
            raise WeightloomError(
                f"{lora.update.source} acts only {lora.scope}, and a later merge or LoRA node needs it in the "
                f"weights. Put {lora.scope.node} after that node."
            )
        else:
            staying.insert(0, entry)
    return staying, taken


def forget_offloaded_patches(patcher: Any, key: str) -> None:
    """Have a layer that was offloaded between two runs apply only the patches that stay.

    Between runs the plain patcher goes by all of them, so the layer would get our LoRAs twice.
    """
    layer, attribute = layer_of(patcher, key), key.rpartition(".")[2] + "_function"
    if not hasattr(layer, attribute):
        return
    functions = []
    for function in getattr(layer, attribute):
        if not isinstance(function, host("comfy.model_patcher:LowVramPatch")):
            functions.append(function)
        elif key in patcher.patches:
            function.patches = patcher.patches
            functions.append(function)
    setattr(layer, attribute, functions)


def remedy_for(changes: Sequence[LoraChange]) -> str:
    """What makes these changes stay in the weights, worded to end a sentence."""
    if any(change.scope.region for change in changes):
        return "give the LoRA to the model's loader, for the whole picture"
    remedies = []
    if any(change.scope.has_range for change in changes):
        remedies.append("take the LoRA's range off")
    if any(change.is_on_quantised for change in changes):
        remedies.append("set on_quantised to merge in Apply LoRAs")
    return ", and ".join(remedies) or "put it before the LoRAs that have a range or a region"
