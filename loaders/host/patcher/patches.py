"""Our LoRAs as the host's weight patches, which it merges into a weight when it loads that weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from ...core.errors import WeightloomError
from ...core.weights import Shape
from ...lora.maths import Factors, apply_to_whole, grown
from ...lora.overlap import Imprint
from ...lora.plan import LoraPlan
from ...lora.update import Update
from ...recipe.steps import ALL_STEPS, StepRange, cannot_bake
from ..api import host

OURS = "weightloom_made"
"""An attribute that marks the object patches which we add."""
_DORA_SCALE_AT = {"lora": 4, "loha": 7, "lokr": 8}
"""The host's adapters that add to a weight, and where each holds a DoRA's scale. After that comes any new shape."""
# The host takes wrappers only from a guider's first model.
_FOR_A_SECOND_MODEL = (
    " If this is a guider's second model, pass the first through Apply LoRAs too, with any stack or an empty one."
)


@dataclass(eq=False)
class Region:
    """A part of the picture. The model and the prompts that one node gave have the same one."""

    name: str
    mask_shape: Shape
    has_loras: bool = False

    def __str__(self) -> str:
        return self.name


class Scope(NamedTuple):
    """The calls of a model in which a LoRA acts."""

    steps: StepRange = ALL_STEPS
    region: Region | None = None

    def __str__(self) -> str:
        return f"in region {self.region}" if self.region else str(self.steps)

    @property
    def has_range(self) -> bool:
        return self.steps != ALL_STEPS

    def overlaps(self, other: Scope) -> bool:
        """Whether the two are known to share a call."""
        is_same_place = self.region is other.region or None in (self.region, other.region)
        return is_same_place and self.steps.overlaps(other.steps)

    @property
    def node(self) -> str:
        """The title of the node that has put it on the model."""
        return "LoRAs in a Region" if self.region else "Apply LoRAs"


EVERY_CALL = Scope()


@dataclass(frozen=True, eq=False)
class LoraChange:
    """One module of a LoRA, with its tensors in memory."""

    plan: LoraPlan
    update: Update
    factors: Factors
    is_on_quantised: bool = False
    """Whether the host would round the weight again, to put this into it."""
    scope: Scope = EVERY_CALL
    listed_as: str = ""
    """The LoRA's name in its stack."""
    imprint: Imprint | None = None
    """Of the whole LoRA. One on a text encoder has none."""


@dataclass(frozen=True, eq=False)
class LoraChanges:
    """Several changes to one weight, made in turn in float32. It serves as a weight function too."""

    changes: Sequence[LoraChange]
    grown_to: Shape | None = None
    """The weight's new shape, if they make it larger."""
    keep_beside: bool = False
    """Whether a sampler should run them as a runtime LoRA."""

    @property
    def scoped(self) -> list[LoraChange]:
        """Those that act in only some calls."""
        return [change for change in self.changes if change.scope != EVERY_CALL]

    def refuse_scopes(self, advice_for_a_range: str = "") -> None:
        """Raise if they could not be put into a weight for good."""
        for change in self.scoped:
            name, scope = change.update.source, change.scope
            if scope.region is None:
                raise WeightloomError(f"{cannot_bake(name, scope.steps)}{advice_for_a_range}")
            raise WeightloomError(
                f"{name} acts only {scope}, which weights cannot hold. Merge or save the model from before LoRAs in a "
                "Region. To sample with it, use one of ComfyUI's samplers, and make it the guider's first model."
            )

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        return self.in_float32(weight).to(weight.dtype)

    def in_float32(self, weight: torch.Tensor) -> torch.Tensor:
        """A float32 copy of the weight, with the changes made."""
        return self.in_place(weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True))

    def in_place(self, weight: torch.Tensor) -> torch.Tensor:
        """Make the changes to a contiguous float32 weight, and return it. One that has to grow is copied."""
        for change in self.changes:
            weight = apply_to_whole(change.update, change.factors, weight)
        return weight

    def tensors(self) -> list[torch.Tensor]:
        """The factors of every change, in order."""
        tensors: list[torch.Tensor] = []
        for change in self.changes:
            tensors.extend(change.factors.values())
        return tensors

    def using(self, tensors: Sequence[torch.Tensor]) -> LoraChanges:
        """The same changes on copies of `tensors()`."""
        copies = iter(tensors)
        changes = []
        for change in self.changes:
            factors = {role: next(copies) for role in change.factors}
            changes.append(replace(change, factors=factors))
        return replace(self, changes=changes)


@cache
def _patch_class() -> type:
    """Our kind of weight patch. It is defined at first use, since its base class is the host's."""

    class WeightloomPatch(host("comfy.weight_adapter:WeightAdapterBase")):  # type: ignore[misc]
        name = "weightloom"

        # Under dynamic VRAM the host pins and uploads the tensors in `weights`, and calls this again with its copies.
        def __init__(self, loaded_keys: set[str], weights: tuple[LoraChanges, list[torch.Tensor]]) -> None:
            self.loaded_keys = loaded_keys
            self.weights = weights

        def calculate_shape(self, key: str) -> Shape | None:
            changes, _ = self.weights
            return changes.grown_to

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
            changes.refuse_scopes(_FOR_A_SECOND_MODEL)  # a sampling run takes such a patch out before this
            result = changes.using(tensors).in_float32(weight)
            if strength != 1:
                result = torch.lerp(grown(weight.float(), tuple(result.shape)), result, strength)
            # Not written back into `weight`: on a GPU that is fp16, and would be a second rounding.
            return result.to(intermediate_dtype)

    return WeightloomPatch


def layer_of(patcher: Any, key: str) -> Any:
    """The module that holds a parameter."""
    path = key.rpartition(".")[0]
    if not path:
        return patcher.model
    return host("comfy.utils:get_attr")(patcher.model, path)


def has_parameters(module: torch.nn.Module) -> bool:
    return any(True for _ in module.parameters())


def host_applies_patches(patcher: Any, key: str) -> bool:
    """Whether the host applies a patch on this parameter.

    It ignores patches on the parameters of a module that has layers too, such as Z-Image's pad tokens.
    """
    return not any(has_parameters(child) for child in layer_of(patcher, key).children())


def add_patches(patcher: Any, by_key: Mapping[str, LoraChanges]) -> None:
    """Add these changes to a patcher, as one patch a weight."""
    if not by_key:  # the host would load the whole model again for nothing
        return
    patch_class = _patch_class()
    patches = {}
    for key, changes in by_key.items():
        patches[key] = patch_class(loaded_keys=set(), weights=(changes, changes.tensors()))
    patcher.add_patches(patches)
    for key, changes in by_key.items():
        if not (host_applies_patches(patcher, key) or changes.scoped):  # they are small, so they are swapped whole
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


def only_adds(entry: tuple[Any, ...]) -> bool:
    """True if one of a patcher's entries adds the same to any weight. Such entries may be applied in any order."""
    ours = our_changes(entry)
    if ours:
        return ours.grown_to is None and not any(change.update.needs_weight for change in ours.changes)
    _strength, patch, strength_model = entry[:3]
    if strength_model != 1:
        return False
    if isinstance(patch, tuple):  # a difference, which has options only if it makes the weight larger
        return len(patch) == 1 or (patch[0] == "diff" and len(patch[1]) == 1)
    position = _DORA_SCALE_AT.get(getattr(patch, "name", ""))
    return position is not None and all(value is None for value in patch.weights[position:])
