"""What a new LoRA has to hold: one change for each layer, and the name that it gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..core.weights import Computed, Fill, Reading, Shape, Weight
from ..families.base import Family
from ..families.blocks import by_block
from ..families.generic import is_table
from .dialects import PEFT, Dialect, Suffixes, is_matrix
from .svd import Pair


@dataclass(frozen=True)
class Place:
    """Some rows of one of a model's weights."""

    module: str
    """What the new LoRA calls it."""
    suffixes: Suffixes
    block: str
    """The block or group that the report counts it under."""
    weight: str
    start: int
    shape: Shape

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def stop(self) -> int:
        return self.start + self.rows

    @property
    def is_matrix(self) -> bool:
        return is_matrix(self.weight, self.shape)

    @property
    def is_layer(self) -> bool:
        """Whether even a strict reader takes a change to it."""
        return self.is_matrix and not is_table(self.weight)

    def cut_from(self, weight: Weight) -> Weight:
        """These rows of a whole weight."""
        if weight.shape == self.shape:
            return weight
        return weight.slice(self.start, self.stop)


@dataclass(frozen=True)
class Change:
    """What the new LoRA should add to one place."""

    place: Place
    values: Weight
    pairs: Sequence[Pair] = ()
    """The same change as a sum of products, if it is known in that form."""
    before: Weight | None = None
    """What was changed, where the change is a difference of stored weights."""
    rounding: float = 0.0
    """Their rounding error, as a share of that weight."""
    is_quantised: bool = False
    """Whether that rounding is a quantised input's."""
    is_out_of_reach: bool = False
    """Whether no LoRA can hold it. It is only measured, so that the share which was kept counts it too."""


def out_of_reach(name: str, values: Weight) -> Change:
    """A change that no LoRA can hold, to the weight or module of this name."""
    return Change(Place("", PEFT, "", name, 0, values.shape), values, is_out_of_reach=True)


class Difference(Computed):
    """after - before, in float32."""

    def __init__(self, after: Weight, before: Weight) -> None:
        super().__init__(after.shape, [after, before])
        self.dtype = "F32"
        self.quant = None

    def filler(self, reading: Reading) -> Fill:
        fill_after, fill_before = map(reading.of, self.sources)

        def fill(out: torch.Tensor, start: int) -> None:
            fill_after(out, start)
            before = torch.empty_like(out)
            fill_before(before, start)
            out.sub_(before)

        return fill


def places_in(shapes: Mapping[str, Shape], family: Family, dialect: Dialect, *, text: bool) -> Iterator[Place]:
    """The places that a LoRA can change in these weights, block by block."""
    for block, weights in by_block(family.lora_names(shapes), family).items():
        label = "text_encoder" if text else block
        for weight in weights:
            for module, start, shape in dialect.pieces(weight, shapes[weight]):
                yield Place(module, dialect.suffixes, label, weight, start, shape)
