"""Element types by their safetensors names, so that planning needs no torch."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# The size in bytes, and torch's name.
_TYPES = {
    "BOOL": (1, "bool"),
    "U8": (1, "uint8"),
    "I8": (1, "int8"),
    "U16": (2, "uint16"),
    "I16": (2, "int16"),
    "U32": (4, "uint32"),
    "I32": (4, "int32"),
    "U64": (8, "uint64"),
    "I64": (8, "int64"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
    "F16": (2, "float16"),
    "BF16": (2, "bfloat16"),
    "F32": (4, "float32"),
    "F64": (8, "float64"),
    "C64": (8, "complex64"),
}
ITEM_SIZES = {name: size for name, (size, _) in _TYPES.items()}
FP8 = frozenset({"F8_E4M3", "F8_E5M2"})
FLOATS = FP8 | {"F16", "BF16", "F32", "F64"}
ROUNDING = {"F16": 0.00021, "BF16": 0.0017, "F8_E4M3": 0.033, "F8_E5M2": 0.053}
"""The relative L2 error of a typical weight that is rounded to each type."""
_LABELS = {"F8_E4M3": "fp8_e4m3fn", "F8_E5M2": "fp8_e5m2", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
_BY_TORCH_NAME = {f"torch.{torch_name}": name for name, (_, torch_name) in _TYPES.items()}


def label(dtype: str) -> str:
    """Return the type's name as users know it, such as fp16 for F16."""
    return _LABELS.get(dtype, dtype.lower())


@cache
def to_torch(dtype: str) -> torch.dtype:
    import torch

    _, torch_name = _TYPES[dtype]
    result: torch.dtype = getattr(torch, torch_name)
    return result


def from_torch(dtype: torch.dtype) -> str:
    return _BY_TORCH_NAME[str(dtype)]


def is_known(dtype: torch.dtype) -> bool:
    """True if this torch type has a safetensors name, so that `from_torch` accepts it."""
    return str(dtype) in _BY_TORCH_NAME
