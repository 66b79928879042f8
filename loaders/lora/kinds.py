"""The table of adapter types: which tensors make one, and which weights it fits. maths.py has their arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..core.weights import Plain, Shape

Roles = Mapping[str, Plain]
Size = tuple[int, int]


@dataclass(frozen=True)
class Kind:
    complete: tuple[set[str], ...]
    """Each set of tensors that makes a whole one."""
    fits: Callable[[Roles, Shape], bool]
    inner: tuple[str, ...] = ()
    """The first of these that it has is as high as its rank."""
    by_row: tuple[str, ...] = ()
    """The factors whose rows follow the weight's. Scaling the first that it has scales the change."""
    optional: frozenset[str] = frozenset()
    needs_weight: bool = False
    """Whether its change depends on the weight that it is applied to."""


def _size(shape: Shape) -> Size:
    return (shape[0] if shape else 1, math.prod(shape[1:]))


def _product(tensors: Roles, left: str, right: str, whole: str = "") -> Size | None:
    """None if the two do not multiply."""
    if whole in tensors:
        return _size(tensors[whole].shape)
    first, second = tensors[left], tensors[right]
    return (first.rows, second.columns) if first.columns == second.rows > 0 else None


def _lora_size(tensors: Roles) -> Size | None:
    return _product(tensors, "up", "down")


def _loha_size(tensors: Roles) -> Size | None:
    first, second = (_product(tensors, f"{side}_a", f"{side}_b") for side in ("hada_w1", "hada_w2"))
    return first if first == second else None


def _lokr_size(tensors: Roles) -> Size | None:
    outer, inner = (_product(tensors, f"{side}_a", f"{side}_b", side) for side in ("lokr_w1", "lokr_w2"))
    return (outer[0] * inner[0], outer[1] * inner[1]) if outer and inner else None


SIZES = {"LoRA": _lora_size, "LoHa": _loha_size, "LoKr": _lokr_size}
"""For the types whose factors alone give the size of their change, or None if those do not multiply."""


def _fits(label: str) -> Callable[[Roles, Shape], bool]:
    return lambda tensors, shape: SIZES[label](tensors) == _size(shape)


def _glora_fits(tensors: Roles, shape: Shape) -> bool:
    mixes_inputs = len(shape) > 1 and _product(tensors, "a1", "a2") == (shape[1], shape[1])
    return mixes_inputs and _product(tensors, "b1", "b2") == _size(shape)


def _rotation_fits(tensors: Roles, shape: Shape) -> bool:
    blocks, rows = tensors["oft_blocks"].shape, _size(shape)[0]
    if len(blocks) not in (3, 4) or blocks[-1] != blocks[-2] or blocks[-3] * blocks[-1] != rows or not all(blocks):
        return False
    if "rescale" in tensors and tensors["rescale"].numel not in (1, rows):
        return False
    # Each stage of a butterfly reaches twice as far as the one before.
    return len(blocks) == 3 or (blocks[-1] % 2 == 0 and blocks[0] < 32 and blocks[-3] % 2 ** (blocks[0] - 1) == 0)


def _whole_fits(tensors: Roles, shape: Shape) -> bool:
    return all(_size(tensors[role].shape) == _size(shape) for role in ("diff", "set_weight") if role in tensors)


_ROTATION = Kind(({"oft_blocks"},), _rotation_fits, optional=frozenset({"rescale"}), needs_weight=True)
KINDS = {
    "LoRA": Kind(({"down", "up"},), _fits("LoRA"), ("down",), ("up",)),
    "LoHa": Kind(
        ({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"},),
        _fits("LoHa"),
        ("hada_w1_b",),
        ("hada_w1_a", "hada_w2_a"),
    ),
    "LoKr": Kind(
        tuple(
            first | second
            for first in ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
            for second in ({"lokr_w2"}, {"lokr_w2_a", "lokr_w2_b"})
        ),
        _fits("LoKr"),
        ("lokr_w2_b", "lokr_w1_b"),
        ("lokr_w1", "lokr_w1_a"),
    ),
    "GLoRA": Kind(({"a1", "a2", "b1", "b2"},), _glora_fits, ("a2",), ("b1",), needs_weight=True),
    "OFT": _ROTATION,
    "BOFT": _ROTATION,
    "set_weight": Kind(({"set_weight"},), _whole_fits, by_row=("set_weight",), needs_weight=True),
    "diff": Kind(({"diff"}, set()), _whole_fits, by_row=("diff",)),
}
ROTATIONS = ("OFT", "BOFT")


def is_by_column(magnitude: Shape, rows: int) -> bool:
    """Whether a DoRA magnitude has one value for each input. A flat one of either length is per output."""
    if len(magnitude) > 1:
        return magnitude[0] == 1 and math.prod(magnitude) > 1
    return math.prod(magnitude) != rows
