"""Helpers for listing a model's tensors from its sizes, and for reading its sizes off its tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from ..core.errors import WeightloomError
from ..core.numbers import MAX_BLOCKS
from ..core.weights import Shape, Weight
from ..core.wording import first_few
from .layout import NOT_AS_PUBLISHED

Shapes = dict[str, Shape]


def under(prefix: str, shapes: Mapping[str, Shape]) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def repeat(prefix: str, count: int, shapes: Mapping[str, Shape]) -> Shapes:
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in shapes.items()}


def weight(module: str, *shape: int) -> Shapes:
    return {f"{module}.weight": shape}


def biased(module: str, *shape: int) -> Shapes:
    return {f"{module}.weight": shape, f"{module}.bias": shape[:1]}


class ShapeProbe:
    """Reads a model's sizes off its tensors."""

    def __init__(self, source: str, weights: Mapping[str, Weight]) -> None:
        self.source, self.weights = source, weights

    def has(self, start: str) -> bool:
        return any(name.startswith(start) for name in self.weights)

    def size(self, axis: int, *patterns: str) -> int:
        """The commonest length of an axis (* is any block), so one misshapen tensor gets the blame itself."""
        regex = re.compile("|".join(re.escape(pattern).replace(r"\*", "[0-9]+") for pattern in patterns))
        shapes = [found.shape for name, found in self.weights.items() if regex.fullmatch(name)]
        lengths = Counter(shape[axis] for shape in shapes if len(shape) > axis and shape[axis])
        if not lengths:
            name = patterns[0].replace("*", "0")
            cause = f"has the wrong shape in {name}" if shapes else f"is missing {name}"
            raise WeightloomError(f"{self.source} {cause}. {NOT_AS_PUBLISHED}")
        return lengths.most_common(1)[0][0]

    def count(self, stack: str) -> int:
        regex = re.compile(re.escape(stack) + r"\.([0-9]{1,18})\.")
        indices = {int(match[1]) for name in self.weights if (match := regex.match(name))}
        count = max(indices, default=0) + 1
        if count > MAX_BLOCKS:
            raise WeightloomError(
                f"{self.source} numbers {stack} up to {count - 1}, over the limit of {MAX_BLOCKS:,} blocks. "
                "Check that it is the right file."
            )
        if gaps := [f"{stack}.{index}" for index in range(count) if index not in indices]:
            raise WeightloomError(
                f"{self.source} has a gap in its blocks: it is missing {first_few(gaps)}. "
                "If it came in shards, download the rest; otherwise export it again."
            )
        return count
