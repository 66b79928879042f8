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
    """What the new LoRA calls it."""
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
        """Whether a change to it can be stored as two factors. Any other is stored whole, as a diff."""
        return self.weight.endswith(".weight") and len(self.shape) > 1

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


def places_in(shapes: Mapping[str, Shape], family: Family, prefix: str, *, text: bool) -> Iterator[Place]:
    """The places that a LoRA can change in these weights, block by block.

    A fused q, k and v is three places, since diffusers takes nothing else and ComfyUI takes both.
    """
    lora_names = family.lora_names(shapes)
    for block, weights in by_block(lora_names, family).items():
        label = "text_encoder" if text else block
        for weight in weights:
            lora_name = lora_names[weight]
            module = prefix + lora_name.removesuffix(".weight").removesuffix(".bias")
            whole = Place(module, label, weight, start=0, shape=shapes[weight])
            spellings = family.lora.layout.names(lora_name) if whole.is_matrix else []
            if spellings:
                yield from _split(whole, spellings, prefix)
            else:
                yield whole


def _split(whole: Place, spellings: Sequence[str], prefix: str) -> Iterator[Place]:
    """Share a matrix's rows equally among the names that a LoRA has for it."""
    rows = whole.rows // len(spellings)
    shape = (rows, *whole.shape[1:])
    for position, spelling in enumerate(spellings):
        module = prefix + spelling.removesuffix(".weight")
        yield Place(module, whole.block, whole.weight, start=position * rows, shape=shape)
