"""How large a model would be at each precision, from its shapes alone."""

from __future__ import annotations

from ..core import dtypes
from ..quant.precision import PLAIN, PRECISIONS, Precision, fitting
from .checkpoint import Checkpoint

_EXPANDED_BYTES = 2  # for each value of a low-precision weight that is expanded


def size_at(checkpoint: Checkpoint, precision: Precision) -> int:
    """Return a model's size in bytes at a precision, less the header and the scales that go by row."""
    family = checkpoint.family_or_generic
    size = 0.0
    for name, weight in checkpoint.weights.items():
        codec = None
        if precision.quantises and len(weight.shape) == 2 and family.may_quantise(name):
            codec = fitting(precision.codec(family.sensitivity(name)), weight.shape, may_pack=family.may_pack(name))
        if codec:
            size += weight.numel * codec.bits / 8
        elif weight.is_float and precision.name in PLAIN:
            size += weight.numel * dtypes.ITEM_SIZES[PLAIN[precision.name]]
        elif weight.is_low_precision:
            size += weight.numel * _EXPANDED_BYTES
        else:
            size += weight.nbytes
    return round(size)


def sizes_of(checkpoint: Checkpoint) -> dict[str, int]:
    """Return a model's size at each precision that makes a difference to it."""
    can_quantise = any(checkpoint.family_or_generic.may_quantise(name) for name in checkpoint.weights)
    sizes = {}
    for name in PRECISIONS:
        if name in PLAIN or (can_quantise and name != "keep"):
            sizes[name] = size_at(checkpoint, Precision(name))
    return sizes
