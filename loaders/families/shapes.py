"""Helpers for listing a model's tensors from its sizes, and for reading its sizes off its tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from ..core.errors import WeightloomError
from ..core.numbers import MAX_BLOCKS
from ..core.weights import Shape, Weight
from ..core.wording import first_few
from .layout import not_as_published

Shapes = dict[str, Shape]


def under(prefix: str, shapes: Mapping[str, Shape]) -> Shapes:
    """Put a module's name in front of its tensors' names."""
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def repeat(prefix: str, count: int, shapes: Mapping[str, Shape]) -> Shapes:
    """Return the tensors of a stack of equal blocks, numbered from 0."""
    stack: Shapes = {}
    for index in range(count):
        stack |= under(f"{prefix}.{index}", shapes)
    return stack


def weight(module: str, *shape: int) -> Shapes:
    """Return the tensor of a layer that has no bias."""
    return {f"{module}.weight": shape}


def biased(module: str, *shape: int) -> Shapes:
    """Return a layer's weight, of this shape, and its bias."""
    return {f"{module}.weight": shape, f"{module}.bias": shape[:1]}


class ShapeProbe:
    """Reads a model's sizes off its tensors."""

    def __init__(self, source: str, weights: Mapping[str, Weight]) -> None:
        self.source = source
        self.weights = weights

    def has(self, start: str) -> bool:
        """True if any name starts so."""
        return any(name.startswith(start) for name in self.weights)

    def size(self, axis: int, *patterns: str) -> int:
        """Return the commonest length of an axis among the tensors that the patterns name, where * is any block.

        With the commonest, one misshapen tensor gets the blame itself.
        """
        regex = re.compile("|".join(re.escape(pattern).replace(r"\*", "[0-9]+") for pattern in patterns))
        shapes = [tensor.shape for name, tensor in self.weights.items() if regex.fullmatch(name)]
        lengths = Counter(shape[axis] for shape in shapes if len(shape) > axis and shape[axis])
        if not lengths:
            name = patterns[0].replace("*", "0")
            cause = f"has the wrong shape in {name}" if shapes else f"is missing {name}"
            raise not_as_published(f"{self.source} {cause}")
        commonest, _ = lengths.most_common(1)[0]
        return commonest

    def count(self, stack: str) -> int:
        """Return the number of blocks in a stack, which must have no gaps."""
        regex = re.compile(re.escape(stack) + r"\.([0-9]{1,18})\.")
        indices = set()
        for name in self.weights:
            match = regex.match(name)
            if match:
                indices.add(int(match[1]))
        count = max(indices, default=0) + 1
        if count > MAX_BLOCKS:
            raise WeightloomError(
                f"{self.source} numbers {stack} up to {count - 1}, over the limit of {MAX_BLOCKS:,} blocks. "
                "Check that it is the right file."
            )
        gaps = [f"{stack}.{index}" for index in range(count) if index not in indices]
        if gaps:
            raise WeightloomError(
                f"{self.source} has a gap in its blocks: it is missing {first_few(gaps)}. "
                "If it came in shards, download the rest; otherwise export it again."
            )
        return count
