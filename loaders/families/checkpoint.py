"""The value that every step takes and returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..core import dtypes
from ..core.weights import Weight
from ..core.wording import size_text

if TYPE_CHECKING:
    import torch

    from ..lora.plan import LoraPlan
    from ..quant.choices import Precision
    from .base import Family, Sizes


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
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """How it was made, as a JSON tree with a SourceFile wherever a file was read."""
    family: Family | None = None
    sizes: Sizes = field(default_factory=dict)
    loras: tuple[LoraPlan, ...] = ()
    loaded_as: Precision | None = None
    """What `keep` means, when a loader was asked for another precision than the file's."""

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

    @property
    def known_family(self) -> Family:
        assert self.family is not None, "this step needs an identified checkpoint"
        return self.family

    @property
    def parameters(self) -> int:
        return sum(w.numel for w in self.weights.values() if w.quant or w.dtype in dtypes.FLOATS)

    @property
    def precision(self) -> str:
        """The quantised format that holds most of it, or else the plain type that does."""
        quantised: Counter[str] = Counter()
        plain: Counter[str] = Counter()
        for weight in self.weights.values():
            if weight.quant:
                quantised[weight.quant.label] += weight.numel
            elif weight.dtype in dtypes.FLOATS:
                (quantised if weight.dtype in dtypes.FP8 else plain)[dtypes.label(weight.dtype)] += weight.numel
        return next((label for label, _ in (quantised or plain).most_common(1)), "unknown")

    def stored(self) -> dict[str, Weight]:
        """Every tensor that a file of this checkpoint holds, scales and markers included."""
        return {key: part for name, weight in self.weights.items() for key, part in weight.parts(name).items()}

    def summary(self) -> str:
        size = size_text(sum(part.nbytes for part in self.stored().values()))
        what = self.family.describe(self.sizes) if self.family else [f"{len(self)} tensors"]
        return " · ".join([*what, self.precision, size])
