"""The value that every step takes and returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.meter import Meter
from ..core.report import Report
from ..core.weights import Described, Shape, Weight
from ..core.wording import counted, first_few, size_text
from ..quant.precision import Precision
from ..recipe.tree import IN_MEMORY, Opaque, Recipe
from .base import Family, Kind, Sizes
from .generic import generic_family

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class LoraEffect:
    """What one LoRA does to a checkpoint, for the report."""

    name: str
    family: Family
    change: Meter = field(default_factory=Meter)
    """Filled in as the weights are read."""
    zeroed: Sequence[str] = ()
    """The weights that it would change but for a block weight of 0."""


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, "torch.Tensor"]):
    """A lazy mapping from name to tensor.

    `checkpoint[name]` reads one tensor; a quantised or merged one comes as float32.
    `checkpoint.weights[name]` has its `shape` and `dtype` and reads nothing.
    """

    name: str
    """What messages call it."""
    weights: Mapping[str, Weight]
    metadata: Mapping[str, str] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=lambda: Opaque(IN_MEMORY))
    family: Family | None = None
    """None for a model of no family that we know."""
    sizes: Sizes = field(default_factory=dict)
    loras: tuple[LoraEffect, ...] = ()
    loaded_as: Precision | None = None
    """What `keep` means, when a loader was asked for another precision than the file's."""
    prefix: str = ""
    """What a model of no known family had before every name, and is saved with again."""
    generic_kind: Kind = "model"
    """What a model of no known family is for. Such a text encoder's weights have ComfyUI's keys."""
    unprefixed: tuple[str, ...] = ()
    """What the names start with of any extra parts that lay outside its prefix, and are saved there again."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.weights[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    def __contains__(self, name: object) -> bool:
        return name in self.weights

    # Mapping's own comparison would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name}: {self.summary()}>"

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: weight.shape for name, weight in self.weights.items()}

    @cached_property
    def family_or_generic(self) -> Family:
        """Its family, or else what can be told from its names."""
        return self.family or generic_family(self.shapes, self.generic_kind)

    @cached_property
    def extra_parts(self) -> list[str]:
        """The top modules that a variant has added and ComfyUI does not run, in order."""
        parts = (self.family_or_generic.extra_part(name) for name in self.weights)
        return [part for part in dict.fromkeys(parts) if part]

    def without_extra_parts(self, report: Report) -> Checkpoint:
        """Return the model as ComfyUI can run it, and warn of the parts that this leaves out."""
        if not self.extra_parts:
            return self
        family = self.family_or_generic
        weights = {name: weight for name, weight in self.weights.items() if not family.extra_part(name)}
        left_out = counted(len(self) - len(weights), "tensor")
        report.warn(
            f"{self.name} has {first_few(self.extra_parts)} ({left_out}), which a plain {family.label} does not. "
            "The rest runs without it; to use it, take the nodes made for this variant."
        )
        return replace(self, weights=weights)

    @property
    def parameters(self) -> int:
        return sum(weight.numel for weight in self.weights.values() if weight.is_float)

    @property
    def precision(self) -> str:
        """The label of the format or type that holds most of its values."""
        return main_precision(self.weights.values())

    def summary(self) -> str:
        """Return one line with what it is, its precision and its size."""
        size = size_text(sum(weight.nbytes for weight in self.weights.values()))
        return " · ".join([*self.family_or_generic.describe(self.sizes), self.precision, size])


def main_precision(weights: Iterable[Described]) -> str:
    """Return the label of the low-precision format that holds most values, or with none, of the type that does."""
    low_precision: Counter[str] = Counter()
    high_precision: Counter[str] = Counter()
    for weight in weights:
        if not weight.is_float:
            continue
        label = weight.quant.label if weight.quant else dtypes.label(weight.dtype)
        if weight.is_low_precision:
            low_precision[label] += weight.numel
        else:
            high_precision[label] += weight.numel
    elements = low_precision or high_precision
    if not elements:
        return "unknown"
    return max(elements, key=lambda label: elements[label])
