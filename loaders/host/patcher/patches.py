"""Our LoRAs as the host's weight patches, which it merges into a weight when it loads that weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ...core.weights import Shape
from ...lora.maths import Factors, apply_to_whole, grown
from ...lora.plan import LoraPlan
from ...lora.update import Update
from ..api import host

OURS = "weightloom_made"
"""An attribute that marks the object patches which we add."""


@dataclass(frozen=True, eq=False)
class LoraChange:
    """One module of a LoRA, with its tensors in memory."""

    plan: LoraPlan
    update: Update
    factors: Factors


@dataclass(frozen=True, eq=False)
class LoraChanges:
    """Several changes to one weight, made in turn in float32. It serves as a weight wrapper too."""

    changes: Sequence[LoraChange]
    grown_to: Shape | None = None
    """The weight's new shape, if they make it larger."""

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        return self.in_float32(weight).to(weight.dtype)

    def in_float32(self, weight: torch.Tensor) -> torch.Tensor:
        result = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for change in self.changes:
            result = apply_to_whole(change.update, change.factors, result)
        return result

    def tensors(self) -> list[torch.Tensor]:
        return [factor for change in self.changes for factor in change.factors.values()]

    def using(self, tensors: Sequence[torch.Tensor]) -> LoraChanges:
        """The same changes on copies of `tensors()`."""
        copies = iter(tensors)
        changes = [replace(change, factors={role: next(copies) for role in change.factors}) for change in self.changes]
        return replace(self, changes=changes)


@cache
def _patch_class() -> type:
    class WeightloomPatch(host("comfy.weight_adapter:WeightAdapterBase")):  # type: ignore[misc]
        name = "weightloom"

        # Under dynamic VRAM the host pins and uploads the tensors in `weights`, and calls this again with its copies.
        def __init__(self, loaded_keys: set[str], weights: tuple[LoraChanges, list[torch.Tensor]]) -> None:
            self.loaded_keys, self.weights = loaded_keys, weights

        def calculate_shape(self, key: str) -> Shape | None:
            return self.weights[0].grown_to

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
            changes, tensors = self.weights
            result = changes.using(tensors).in_float32(weight)
            if strength != 1:
                result = torch.lerp(grown(weight.float(), tuple(result.shape)), result, strength)
            # Not written back into `weight`: on a GPU that is fp16, and would be a second rounding.
            return result.to(intermediate_dtype)

    return WeightloomPatch


def layer_of(patcher: Any, key: str) -> Any:
    """The module that holds a parameter."""
    path = key.rpartition(".")[0]
    return host("comfy.utils:get_attr")(patcher.model, path) if path else patcher.model


def host_patches(patcher: Any, key: str) -> bool:
    """The host ignores patches on the parameters of a module that has layers too, such as Z-Image's pad tokens."""
    return not any(True for child in layer_of(patcher, key).children() for _ in child.parameters())


def add_patches(patcher: Any, by_key: Mapping[str, LoraChanges]) -> None:
    if not by_key:  # the host would load the whole model again for nothing
        return
    patcher.add_patches({key: _patch_class()(set(), (changes, changes.tensors())) for key, changes in by_key.items()})
    for key, changes in by_key.items():
        if not host_patches(patcher, key):  # they are small, so they are swapped whole instead
            swapped = torch.nn.Parameter(changes(patcher.get_model_object(key)), requires_grad=False)
            setattr(swapped, OURS, True)
            patcher.add_object_patch(key, swapped)


def our_changes(entry: tuple[Any, ...]) -> LoraChanges | None:
    """The changes in one of a patcher's entries, if it is ours and still as we added it."""
    strength, patch, strength_model, offset, function = entry[:5]
    if isinstance(patch, _patch_class()) and (strength, strength_model, offset, function) == (1, 1, None, None):
        changes: LoraChanges = patch.weights[0]  # type: ignore[attr-defined]
        return changes
    return None
