"""Checksums of what other nodes have done to a model, which are equal in every run that does the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType

import torch
from blake3 import blake3

from ...core.checksum import checksum
from ...core.weights import Plain, Weight
from ...quant.quantised import Quantised
from ..api import host
from ..patcher.patches import LoraChanges


class _UnknownError(Exception):
    """A value may do anything, so nothing can stand for it."""


def checksum_of_weights(weights: Mapping[str, Weight]) -> str:
    """A checksum of tensors that are in memory. It is empty if there are none."""
    if not weights:
        return ""
    digest = blake3()
    for name, weight in sorted(weights.items()):
        assert isinstance(weight, Plain | Quantised), "a live model holds nothing else"
        parts = [weight.data, *weight.scales.values()] if isinstance(weight, Quantised) else [weight]
        digest.update(ascii([name, weight.dtype, weight.shape, weight.quant]).encode())
        for part in parts:
            digest.update(checksum(part.read()).encode())
    return digest.hexdigest()


def checksum_of_patches(patches: object) -> str | None:
    """A checksum of patches in any of the host's forms. None if one is a pack's own code, with state of its own."""
    digest = blake3()
    try:
        for part in _parts_of(patches):
            digest.update(f"{part};".encode("ascii", "backslashreplace"))
    except _UnknownError:
        return None
    return digest.hexdigest()


def _parts_of(value: object) -> Iterator[object]:
    """Yield plain values that together stand for this one."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        yield repr(value)
    elif isinstance(value, host("comfy.quant_ops:QuantizedTensor")):
        yield from _parts_of(value.state_dict("weight"))
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        assert isinstance(value, torch.Tensor)
        if value.is_meta:
            raise _UnknownError
        yield [value.dtype, tuple(value.shape), checksum(value)]
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _parts_of(item)
    elif isinstance(value, dict):
        yield from _parts_of(list(value.items()))
    elif isinstance(value, partial):
        yield from _parts_of([value.func, value.args, value.keywords])
    elif isinstance(value, LoraChanges):
        for change in value.changes:
            update = change.update
            yield [update.kind, update.slot, update.scale, update.strength]
            yield from _parts_of(dict(change.factors))
    elif isinstance(value, host("comfy.weight_adapter:WeightAdapterBase")):
        yield type(value).__qualname__
        # The names that its file has are no part of it.
        yield from _parts_of({name: field for name, field in vars(value).items() if name != "loaded_keys"})
    elif _is_the_hosts_own(value):
        assert isinstance(value, FunctionType | MethodType)
        yield value.__qualname__
    else:
        raise _UnknownError


def _is_the_hosts_own(value: object) -> bool:
    """True for one of ComfyUI's functions that depends on nothing but its arguments, such as one that dequantises."""
    if isinstance(value, MethodType):
        return value.__name__ == "convert_weight" and value.__module__.startswith("comfy.")
    return isinstance(value, FunctionType) and value.__module__.startswith("comfy.") and not value.__closure__
