"""Tell which model a patcher holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import Blank, Described, Weight
from ...families import FAMILIES
from ...families.base import Family
from ...families.identify import check, find_components, is_stray
from .original_weights import OnlyAShape, original_weights

_LABELS = {"model": "The MODEL", "text_encoder": "The CLIP", "vae": "The VAE"}
_DIFFUSION_MODEL = "diffusion_model."
W = TypeVar("W", bound=Described)


@dataclass(frozen=True)
class Live(Generic[W]):
    kind: str
    family: Family | None
    prefix: str
    """What the patcher's keys have in front of our names."""
    weights: dict[str, W]
    elsewhere: dict[str, W]
    """Other models in the same patcher, such as a CLIP's second encoder."""

    @property
    def label(self) -> str:
        return _LABELS[self.kind]

    def unidentified(self) -> Live[W]:
        weights = {self.prefix + name: weight for name, weight in self.weights.items()}
        return Live(self.kind, None, "", weights | self.elsewhere, {})


def read_live(patcher: Any, kind: str) -> Live[Weight]:
    return _identified(original_weights(patcher, _LABELS[kind]), kind)


def read_live_shapes(patcher: Any, kind: str) -> Live[Described]:
    """Like read_live, for a caller that can do with shapes and so can serve any pack's tensors."""
    tensors: dict[str, Described]
    try:
        tensors = dict(original_weights(patcher, _LABELS[kind]))
    except WeightloomError:
        tensors = {key: OnlyAShape(patcher, key, tensor) for key, tensor in patcher.model.named_parameters()}
    return _identified(tensors, kind)


def _identified(tensors: dict[str, W], kind: str) -> Live[W]:
    blanks: dict[str, Weight] = {key: Blank(weight.shape) for key, weight in tensors.items()}
    components = [component for component in find_components(blanks)[0] if component.family.kind == kind]
    found = min(components, key=lambda component: FAMILIES.index(component.family), default=None)
    prefix = found.prefix if found else _DIFFUSION_MODEL if kind == "model" else ""
    if kind == "model" and not (found and prefix == _DIFFUSION_MODEL and _is_whole(found.family, prefix, blanks)):
        found, prefix = None, _DIFFUSION_MODEL
    weights = {
        key.removeprefix(prefix): weight
        for key, weight in tensors.items()
        if key.startswith(prefix) and not (found and is_stray(key))
    }
    elsewhere = {key: weight for key, weight in tensors.items() if not (key.startswith(prefix) or is_stray(key))}
    return Live(kind, found.family if found else None, prefix, weights, elsewhere)


def _is_whole(family: Family, prefix: str, blanks: Mapping[str, Weight]) -> bool:
    """A model that the host has built is never damaged. If it is not quite one of ours, it is a relative."""
    inside = {key.removeprefix(prefix): w for key, w in blanks.items() if key.startswith(prefix) and not is_stray(key)}
    try:
        check("", family, inside, Report())
    except WeightloomError:
        return False
    if any(map(family.extra_part, inside)):
        return False
    return family.config.folders is not None and (
        family.companions.part is None or family.companions.part.is_in(inside)
    )
