"""Everything that a source holds, from its headers."""

from __future__ import annotations

import os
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
_MIN_ADAPTER_SHARE = 0.25  # of a LoRA's names have one of those words


@dataclass(frozen=True)
class Found:
    """A model of a known family, and the set of shards that it is in."""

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
    """A source's sets of shards, and the known models in them."""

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
        return [opened.tensors for opened in self.opened]

    @property
    def is_lora(self) -> bool:
        return not self.found and len(self.sets) == 1 and holds_a_lora(self.sets[0].weights)

    def of(self, families: Collection[Family]) -> Found | None:
        """Return the model of the most preferred of these families that the source holds. Two of it are an error."""
        matches = [model for model in self.found if model.component.family in families]
        if not matches:
            return None
        family = min((model.component.family for model in matches), key=FAMILIES.index)
        models = [model for model in matches if model.component.family is family]
        if len(models) > 1:
            places = first_few(model.component.prefix or model.tensors.name for model in models)
            raise WeightloomError(
                f"{self.name} holds {len(models)} {family.label} models ({places}), "
                "and Weightloom will not guess between them. Use a file with just the one that you want."
            )
        return models[0]


def holds_a_lora(names: Iterable[str]) -> bool:
    """True if the names look like an adapter's. It judges loosely, so that one of an unknown type is refused as one."""
    names = list(names)
    if relative_in(names):
        return False
    adapter_names = [name for name in names if _ADAPTER_WORDS.search(name)]
    return len(adapter_names) >= _MIN_ADAPTER_SHARE * len(names)


def survey(source: Source) -> Contents:
    """Open a source's headers and find the models in it. It raises only if no part of it can be opened."""
    contents = Contents(locate(source))
    for folder, path in components_of(contents.path).items():
        try:
            tensors = open_set(one_set(path), any_type=True)
            _refuse_clashes(tensors)
            weights = attach_scales(tensors.name, tensors.weights, tensors.metadata)
            components, outside = _find_as_if_not_compiled(weights, tensors.metadata)
        except WeightloomError as error:
            contents.errors.append(error)
            continue
        contents.opened.append(Opened(folder, tensors, weights, outside))
        contents.found += [Found(tensors, component) for component in components]
    if not contents.opened:
        raise contents.errors[0]
    return contents


def _find_as_if_not_compiled(
    weights: Mapping[str, Weight], metadata: Mapping[str, str]
) -> tuple[list[Component], list[str]]:
    """Find the models, ignoring the _orig_mod that torch.compile puts into the names of each block that it wraps."""
    prefix = os.path.commonprefix(list(weights))  # noqa: RUF071 (these are no paths)
    own_names = {}
    for name in weights:
        plain = prefix + name.removeprefix(prefix).replace("._orig_mod.", ".")
        own_names[name if plain in weights else plain] = name
    components, outside = find_components({plain: weights[name] for plain, name in own_names.items()}, metadata)
    return components, [own_names[plain] for plain in outside]


def _refuse_clashes(tensors: Tensors) -> None:
    clashing: list[str] = []
    for container in tensors.containers:
        clashing += container.clashing
    if clashing:
        raise WeightloomError(
            f"{tensors.name} holds two tensors named {first_few(clashing, 2)}, "
            "and Weightloom will not guess between them. "
            "Export it again as a .safetensors file."
        )
