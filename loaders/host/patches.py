"""Our changes in the two forms that the host's patcher runs: weight patches and weight wrappers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..lora.maths import apply_to_whole
from ..lora.plan import LoraPlan, Update
from ..precision.quantised import in_memory
from ..weights import Weight
from .api import host

_SWAPPED = "weightloom_swapped"


@dataclass(frozen=True, eq=False)
class LoraChange:
    """One module of a LoRA. As a weight wrapper it runs at every step, and nothing is rounded again."""

    plan: LoraPlan
    update: Update
    factors: dict[str, torch.Tensor]

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        return self.changed(weight).to(weight.dtype)

    def changed(self, weight: torch.Tensor) -> torch.Tensor:
        result = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        apply_to_whole(self.update, self.factors, result)
        return result


class MergedWeight:
    """Replaces a weight by the merge's, rounded as a save would round it."""

    def __init__(self, checkpoint: Checkpoint, rounded: Weight) -> None:
        self.checkpoint = checkpoint
        """The whole merge, unrounded."""
        self._rounded, self._uses = rounded, 0

    def changed(self, weight: torch.Tensor) -> torch.Tensor:
        self._uses += 1
        stored = in_memory(self._rounded) if self._uses <= 2 else self._rounded
        if self._uses == 2:  # the host is offloading and will ask at every step, so stop going to the disk
            self._rounded = stored
        return stored.values(weight.device)


Change = LoraChange | MergedWeight


@cache
def _patch_class() -> type:
    class WeightloomPatch(host("comfy.weight_adapter:WeightAdapterBase")):  # type: ignore[misc]
        name = "weightloom"

        # The host rebuilds patches from these two arguments when it prefetches.
        def __init__(self, loaded_keys: set[str], weights: tuple[Change]) -> None:
            self.loaded_keys, self.weights = loaded_keys, weights

        def calculate_weight(
            self,
            weight: torch.Tensor,
            key: str,
            strength: float,
            strength_model: float,
            offset: object,
            function: object,
            intermediate_dtype: torch.dtype = torch.float32,
            *others: object,
            **options: object,
        ) -> torch.Tensor:
            result = self.weights[0].changed(weight)
            if strength != 1:
                result = torch.lerp(weight.float(), result, strength)
            # Not written back into `weight`: on a GPU that is fp16, and would be a second rounding.
            return result.to(intermediate_dtype)

    return WeightloomPatch


def host_patches(patcher: Any, key: str) -> bool:
    """The host ignores patches on the parameters of a module that has layers too, such as Z-Image's pad tokens."""
    owner = host("comfy.utils:get_attr")(patcher.model, key.rpartition(".")[0]) if "." in key else patcher.model
    return not any(True for child in owner.children() for _ in child.parameters())


def add_changes(patcher: Any, changes: Mapping[str, Change]) -> None:
    patcher.add_patches({key: _patch_class()(set(), (change,)) for key, change in changes.items()})
    for key, change in changes.items():
        if not host_patches(patcher, key):  # they are small, so they are swapped whole instead
            current = patcher.get_model_object(key)
            swapped = torch.nn.Parameter(change.changed(current).to(current.dtype), requires_grad=False)
            setattr(swapped, _SWAPPED, True)
            patcher.add_object_patch(key, swapped)


def others_objects(patcher: Any) -> dict[str, Any]:
    """The object patches that add_changes did not make."""
    return {name: value for name, value in patcher.object_patches.items() if not hasattr(value, _SWAPPED)}


def our_change(entry: tuple[Any, ...]) -> Change | None:
    """The change in one of a patcher's entries, if it is ours and still as we added it."""
    strength, patch, strength_model, offset, function = entry[:5]
    if isinstance(patch, _patch_class()) and (strength, strength_model, offset, function) == (1, 1, None, None):
        change: Change = patch.weights[0]  # type: ignore[attr-defined]
        return change
    return None
