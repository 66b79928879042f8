"""What a new LoRA has to hold: one change for each layer, under the name that every reader knows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..core.weights import Computed, Fill, Reading, Shape, Weight
from ..families.base import Family
from ..families.blocks import by_block
from ..families.generic import is_table
from .svd import Pair


@dataclass(frozen=True)
class Place:
    """Some rows of one of a model's weights."""

    module: str
    """What the file calls it."""
    block: str
    weight: str
    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        return self.start + (self.shape[0] if self.shape else 1)

    @property
    def is_matrix(self) -> bool:
        """Anything else is stored whole, as a diff."""
        return self.weight.endswith(".weight") and len(self.shape) > 1

    @property
    def is_layer(self) -> bool:
        """Whether even a strict reader takes a change to it."""
        return self.is_matrix and not is_table(self.weight)

    def of(self, weight: Weight) -> Weight:
        return weight if weight.shape == self.shape else weight.slice(self.start, self.stop)


@dataclass(frozen=True)
class Change:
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


class Difference(Computed):
    def __init__(self, after: Weight, before: Weight) -> None:
        super().__init__(after.shape, [after, before])
        self.dtype, self.quant = "F32", None

    def filler(self, reading: Reading) -> Fill:
        fill_after, fill_before = map(reading.of, self.sources)

        def fill(out: torch.Tensor, start: int) -> None:
            fill_after(out, start)
            fill_before(before := torch.empty_like(out), start)
            out.sub_(before)

        return fill


def places_in(shapes: Mapping[str, Shape], family: Family, prefix: str, *, text: bool) -> Iterator[Place]:
    """Split q, k and v apart, since diffusers takes nothing else and ComfyUI takes both."""
    names = family.lora_names(shapes)
    for block, weights in by_block(names, family).items():
        block = "text_encoder" if text else block
        for name in weights:
            whole = Place(
                prefix + names[name].removesuffix(".weight").removesuffix(".bias"), block, name, 0, shapes[name]
            )
            spellings = family.lora.layout.names(names[name]) if whole.is_matrix else []
            if not spellings:
                yield whole
            for position, spelling in enumerate(spellings):
                rows = whole.stop // len(spellings)
                shape = (rows, *whole.shape[1:])
                yield Place(prefix + spelling.removesuffix(".weight"), block, name, position * rows, shape)
