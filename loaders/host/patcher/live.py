"""Tell which model a patcher holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import Blank, Described, Weight
from ...families import FAMILIES
from ...families.base import Family, Kind
from ...families.identify import Component, check, find_components, is_stray
from .original_weights import OnlyAShape, original_weights

_LABELS = {"model": "The MODEL", "text_encoder": "The CLIP", "vae": "The VAE"}
_DIFFUSION_MODEL = "diffusion_model."
W = TypeVar("W", bound=Described)


@dataclass(frozen=True)
class Live(Generic[W]):
    """The model that a patcher holds, with its weights as they were before any patch."""

    kind: Kind
    family: Family | None
    """None for a model of no family that we know."""
    prefix: str
    """What the patcher's keys have in front of our names."""
    weights: dict[str, W]
    elsewhere: dict[str, W]
    """Whatever else is in the same patcher, such as a noise schedule."""

    @property
    def label(self) -> str:
        """What messages call it."""
        return _LABELS[self.kind]


def read_live(patcher: Any, kind: Kind) -> Live[Weight]:
    """Identify a patcher's model. Raises WeightloomError if we cannot read its tensors."""
    return _identified(original_weights(patcher, _LABELS[kind]), kind)


def read_live_shapes(patcher: Any, kind: Kind) -> Live[Described]:
    """Like read_live, for a caller that can do with shapes and so can serve any pack's tensors."""
    tensors: dict[str, Described]
    try:
        tensors = dict(original_weights(patcher, _LABELS[kind]))
    except WeightloomError:
        tensors = {key: OnlyAShape(patcher, key, tensor) for key, tensor in patcher.model.named_parameters()}
    return _identified(tensors, kind)


def _identified(tensors: dict[str, W], kind: Kind) -> Live[W]:
    """Find the model's family, and split the tensors into its own and the others."""
    family, prefix = _family_and_prefix(tensors, kind)
    has_more = any(not key.startswith(prefix) and not is_stray(key) for key in tensors)
    if kind == "text_encoder" and has_more:  # several encoders: only the host knows which is which
        family, prefix = None, ""
    weights = {}
    elsewhere = {}
    for key, weight in tensors.items():
        if key.startswith(prefix):
            if family is None or not is_stray(key):
                weights[key.removeprefix(prefix)] = weight
        elif not is_stray(key):
            elsewhere[key] = weight
    return Live(kind, family, prefix, weights, elsewhere)


def _family_and_prefix(tensors: Mapping[str, Described], kind: Kind) -> tuple[Family | None, str]:
    blanks: dict[str, Weight] = {key: Blank(weight.shape) for key, weight in tensors.items()}
    component = _preferred_component(blanks, kind)
    if kind == "model":
        if component and component.prefix == _DIFFUSION_MODEL and _is_whole(component, blanks):
            return component.family, _DIFFUSION_MODEL
        return None, _DIFFUSION_MODEL
    if component:
        return component.family, component.prefix
    return None, ""


def _preferred_component(blanks: Mapping[str, Weight], kind: Kind) -> Component | None:
    """Of the models of this kind among the tensors, the one whose family comes first in FAMILIES."""
    components, _ = find_components(blanks)
    of_this_kind = [component for component in components if component.family.kind == kind]
    return min(of_this_kind, key=lambda component: FAMILIES.index(component.family), default=None)


def _is_whole(component: Component, blanks: Mapping[str, Weight]) -> bool:
    """True if the component is exactly a model of its family, and that family is one that we save.

    A model that the host has built is never damaged. If it is not quite one of ours, it is a relative.
    """
    family = component.family
    weights = {}
    for key, weight in blanks.items():
        if key.startswith(component.prefix) and not is_stray(key):
            weights[key.removeprefix(component.prefix)] = weight
    try:
        check("", family, weights, Report())
    except WeightloomError:
        return False
    if any(family.extra_part(name) for name in weights):
        return False
    if family.config.folders is None:
        return False
    part = family.companions.part
    return part is None or part.is_in(weights)
