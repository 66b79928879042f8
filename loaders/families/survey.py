"""Everything that a source holds, from its headers."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.weights import Weight
from ..core.wording import first_few
from ..files.shards import Tensors, open_set
from ..files.sources import Source, components_of, locate, one_set
from ..files.stored import display_name
from ..quant.markers import attach_scales
from . import FAMILIES
from .base import Family
from .identify import Component, find_components
from .relatives import relative_in

_ADAPTER_WORDS = re.compile(
    r"lora|lycoris|lokr|hada_|oft_|\.(diff|diff_b|[wb]_norm|set_weight)$|\.[ab][12]\.weight$|ia3|vera_|on_input|^bundle_emb"
)


@dataclass(frozen=True)
class Found:
    tensors: Tensors
    component: Component


@dataclass(frozen=True)
class Opened:
    """One set of shards."""

    folder: str
    """Its subfolder in a pipeline, or nothing."""
    tensors: Tensors
    weights: Mapping[str, Weight]
    """With their scales."""
    outside: list[str]
    """The names that belong to no model that we know."""


@dataclass
class Contents:
    path: Path
    opened: list[Opened] = field(default_factory=list)
    found: list[Found] = field(default_factory=list)
    errors: list[WeightloomError] = field(default_factory=list)
    """In a pipeline folder one broken component must not stop the others from loading."""

    @property
    def name(self) -> str:
        return display_name(self.path)

    @property
    def sets(self) -> list[Tensors]:
        return [one.tensors for one in self.opened]

    @property
    def is_lora(self) -> bool:
        return not self.found and len(self.sets) == 1 and _is_lora(self.sets[0].weights)

    def of(self, families: Collection[Family]) -> Found | None:
        matches = [found for found in self.found if found.component.family in families]
        matches.sort(key=lambda found: FAMILIES.index(found.component.family))
        twins = [found for found in matches if found.component.family is matches[0].component.family]
        if len(twins) > 1:
            places = first_few(found.component.prefix or found.tensors.name for found in twins)
            raise WeightloomError(
                f"{self.name} holds {len(twins)} {twins[0].component.family.label} models ({places}), "
                "and Weightloom will not guess between them. Use a file with just the one that you want."
            )
        return matches[0] if matches else None


def _is_lora(names: Iterable[str]) -> bool:
    """Judged loosely, so that an adapter of an unknown type is refused as one."""
    names = list(names)
    return not relative_in(names) and sum(bool(_ADAPTER_WORDS.search(name)) for name in names) * 4 >= len(names)


def survey(source: Source) -> Contents:
    contents = Contents(locate(source))
    for folder, path in components_of(contents.path).items():
        try:
            tensors = open_set(one_set(path), any_type=True)
            _refuse_clashes(tensors)
            weights = attach_scales(tensors.name, tensors.weights, tensors.metadata)
            components, outside = find_components(weights, tensors.metadata)
        except WeightloomError as error:
            contents.errors.append(error)
            continue
        contents.opened.append(Opened(folder, tensors, weights, outside))
        contents.found += [Found(tensors, component) for component in components]
    if not contents.opened:
        raise contents.errors[0]
    return contents


def _refuse_clashes(tensors: Tensors) -> None:
    if clashing := [name for container in tensors.containers for name in container.clashing]:
        raise WeightloomError(
            f"{tensors.name} holds two tensors named {first_few(clashing, 2)}, "
            "and Weightloom will not guess between them. "
            "Export it again as a .safetensors file."
        )
