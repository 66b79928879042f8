"""The table of adapter types: which tensors make one, and which weights it fits. formulas.py has the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..core.weights import Plain, Shape

Roles = Mapping[str, Plain]
"""A module's tensors by role, not yet read."""
Size = tuple[int, int]
"""The rows and columns of a matrix."""

BIAS_ROLES = ("diff_b", "up_bias")
"""The tensors that change a layer's bias, and not its weight."""
_MAX_BUTTERFLY_STAGES = 31


@dataclass(frozen=True)
class Kind:
    """One adapter type."""

    complete: tuple[set[str], ...]
    """Each set of tensors that makes a whole one."""
    fits: Callable[[Roles, Shape], bool]
    """Whether these tensors make a change of the right size for a weight of this shape."""
    rank_from: tuple[str, ...] = ()
    """Its rank is the number of rows in the first of these that it has."""
    by_row: tuple[str, ...] = ()
    """The factors whose rows follow the weight's. Scaling the first that it has scales the change."""
    optional: frozenset[str] = frozenset()
    needs_weight: bool = False
    """Whether its change depends on the weight that it is applied to."""


def _size(shape: Shape) -> Size:
    """The size of a tensor once it is flattened to a matrix."""
    rows = shape[0] if shape else 1
    return rows, math.prod(shape[1:])


def _product_size(left: Plain, right: Plain) -> Size | None:
    """The size of left @ right, or None if the two do not multiply."""
    if left.columns == right.rows and right.rows > 0:
        return left.rows, right.columns
    return None


def _lora_size(tensors: Roles) -> Size | None:
    return _product_size(tensors["up"], tensors["down"])


def _loha_size(tensors: Roles) -> Size | None:
    first = _product_size(tensors["hada_w1_a"], tensors["hada_w1_b"])
    second = _product_size(tensors["hada_w2_a"], tensors["hada_w2_b"])
    return first if first == second else None


def _lokr_size(tensors: Roles) -> Size | None:
    w1 = _whole_or_product_size(tensors, "lokr_w1")
    w2 = _whole_or_product_size(tensors, "lokr_w2")
    if w1 is None or w2 is None:
        return None
    return w1[0] * w2[0], w1[1] * w2[1]


def _whole_or_product_size(tensors: Roles, role: str) -> Size | None:
    if role in tensors:
        return _size(tensors[role].shape)
    return _product_size(tensors[f"{role}_a"], tensors[f"{role}_b"])


CHANGE_SIZES = {"LoRA": _lora_size, "LoHa": _loha_size, "LoKr": _lokr_size}
"""For each type whose factors alone give the size of its change: that size, or None if they do not multiply."""


def _fits_by_size(label: str) -> Callable[[Roles, Shape], bool]:
    return lambda tensors, shape: CHANGE_SIZES[label](tensors) == _size(shape)


def _glora_fits(tensors: Roles, shape: Shape) -> bool:
    if len(shape) < 2:
        return False
    inputs = shape[1]
    mixes_inputs = _product_size(tensors["a1"], tensors["a2"]) == (inputs, inputs)
    return mixes_inputs and _product_size(tensors["b1"], tensors["b2"]) == _size(shape)


def _rotation_fits(tensors: Roles, shape: Shape) -> bool:
    """Whether the blocks are square and cover the weight's rows. BOFT has a set of them for each stage."""
    blocks_shape = tensors["oft_blocks"].shape
    if len(blocks_shape) not in (3, 4) or 0 in blocks_shape:
        return False
    rows, _ = _size(shape)
    count, height, width = blocks_shape[-3:]
    if height != width or count * width != rows:
        return False
    if "rescale" in tensors and tensors["rescale"].numel not in (1, rows):
        return False
    if len(blocks_shape) == 3:
        return True
    # Each stage of a butterfly reaches twice as far as the one before.
    stages = blocks_shape[0]
    return width % 2 == 0 and stages <= _MAX_BUTTERFLY_STAGES and count % 2 ** (stages - 1) == 0


def _whole_fits(tensors: Roles, shape: Shape) -> bool:
    return all(_size(tensors[role].shape) == _size(shape) for role in ("diff", "set_weight") if role in tensors)


_ROTATION = Kind(complete=({"oft_blocks"},), fits=_rotation_fits, optional=frozenset({"rescale"}), needs_weight=True)
KINDS = {
    "LoRA": Kind(complete=({"down", "up"},), fits=_fits_by_size("LoRA"), rank_from=("down",), by_row=("up",)),
    "LoHa": Kind(
        complete=({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"},),
        fits=_fits_by_size("LoHa"),
        rank_from=("hada_w1_b",),
        by_row=("hada_w1_a", "hada_w2_a"),
    ),
    "LoKr": Kind(
        complete=(
            {"lokr_w1", "lokr_w2"},
            {"lokr_w1", "lokr_w2_a", "lokr_w2_b"},
            {"lokr_w1_a", "lokr_w1_b", "lokr_w2"},
            {"lokr_w1_a", "lokr_w1_b", "lokr_w2_a", "lokr_w2_b"},
        ),
        fits=_fits_by_size("LoKr"),
        rank_from=("lokr_w2_b", "lokr_w1_b"),
        by_row=("lokr_w1", "lokr_w1_a"),
    ),
    "GLoRA": Kind(
        complete=({"a1", "a2", "b1", "b2"},), fits=_glora_fits, rank_from=("a2",), by_row=("b1",), needs_weight=True
    ),
    "OFT": _ROTATION,
    "BOFT": _ROTATION,
    "set_weight": Kind(complete=({"set_weight"},), fits=_whole_fits, by_row=("set_weight",), needs_weight=True),
    # The empty set is a module that changes only the bias.
    "diff": Kind(complete=({"diff"}, set()), fits=_whole_fits, by_row=("diff",)),
}
ROTATIONS = ("OFT", "BOFT")


def is_by_column(magnitude: Shape, rows: int) -> bool:
    """Whether a DoRA magnitude has one value for each input. A flat one of either length is per output."""
    if len(magnitude) > 1:
        return magnitude[0] == 1 and math.prod(magnitude) > 1
    return math.prod(magnitude) != rows
