"""How large a model would be at each precision, from its shapes alone."""

from __future__ import annotations

from ..core import dtypes
from ..quant.precision import PLAIN, PRECISIONS, Precision, fitting
from .checkpoint import Checkpoint


def size_at(checkpoint: Checkpoint, precision: Precision) -> int:
    """In bytes, less the header and the scales that go by row."""
    family, size = checkpoint.family_or_generic, 0.0
    for name, weight in checkpoint.weights.items():
        codec = None
        if precision.quantises and len(weight.shape) == 2 and family.may_quantise(name):
            codec = fitting(precision.codec(family.sensitivity(name)), weight.shape, may_pack=family.may_pack(name))
        if codec:
            size += weight.numel * codec.bits / 8
        elif weight.is_float and precision.name in PLAIN:
            size += weight.numel * dtypes.ITEM_SIZES[PLAIN[precision.name]]
        else:
            size += weight.numel * 2 if weight.is_low_precision else weight.nbytes
    return round(size)


def sizes_of(checkpoint: Checkpoint) -> dict[str, int]:
    """At each precision that makes a difference to it."""
    quantises = any(map(checkpoint.family_or_generic.may_quantise, checkpoint.weights))
    names = [name for name in PRECISIONS if name in PLAIN or (quantises and name != "keep")]
    return {name: size_at(checkpoint, Precision(name)) for name in names}
