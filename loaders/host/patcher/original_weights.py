"""The tensors that a live model had before any patch, wherever the host is keeping them now."""

from __future__ import annotations

from typing import Any

import torch

from ...core import dtypes
from ...core.errors import WeightloomError
from ...core.weights import Described, InMemory, Plain, Quant, Weight
from ...files.gguf_reading import bytes_shape
from ...quant.markers import attach_scales
from ...quant.unreadable import refuse_unreadable
from ..api import host
from ..loading.edits import checksum, is_read_only
from .patches import layer_of


def _original(patcher: Any, key: str) -> Any:
    """The module's own tensor may already be patched, by this clone or by another."""
    if key in patcher.backup:
        return patcher.backup[key].weight
    if key in patcher.hook_backup:
        return patcher.hook_backup[key][0]
    if key in patcher.object_patches_backup:
        return patcher.object_patches_backup[key]
    return host("comfy.utils:get_attr")(patcher.model, key)


def _dtype_in_use(patcher: Any, key: str, tensor: torch.Tensor) -> torch.dtype:
    """Under dynamic VRAM a weight loaded as FP8 stays as the file has it, and is cast on its way to the GPU."""
    cast = getattr(layer_of(patcher, key), f"{key.rpartition('.')[2]}_comfy_model_dtype", None)
    return cast if isinstance(cast, torch.dtype) and cast.is_floating_point and cast.itemsize == 1 else tensor.dtype


class _Held(Plain):
    """Looked up at each read: holding the tensor itself would pin it on the GPU."""

    def __init__(self, patcher: Any, key: str, part: str | None = None) -> None:
        self._patcher, self._key, self._part = patcher, key, part
        tensor = self.tensor()
        self.shape = tuple(tensor.shape)
        self.dtype = dtypes.from_torch(tensor.dtype if part else _dtype_in_use(patcher, key, tensor))

    def tensor(self) -> torch.Tensor:
        original = _original(self._patcher, self._key)
        tensor: torch.Tensor = original if self._part is None else original.state_dict(self._key)[self._part]
        return tensor

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return InMemory(self.tensor()).raw(start, stop).cpu().to(dtypes.to_torch(self.dtype))


class _HeldByGguf(Plain):
    """ComfyUI-GGUF's tensors are a file's bytes, with their type and shape as attributes."""

    def __init__(self, patcher: Any, key: str) -> None:
        self._patcher, self._key = patcher, key
        tensor = _original(patcher, key)
        kind, self.shape = getattr(tensor.tensor_type, "name", None), tuple(map(int, tensor.tensor_shape))
        if tensor.dtype.is_floating_point or kind in (None, "BF16"):
            self.dtype = dtypes.from_torch(tensor.dtype) if tensor.dtype.is_floating_point else "BF16"
        else:
            self.block_type, self.values_shape = str(kind), self.shape
            self.shape, self.dtype = bytes_shape(self.block_type, self.shape), "U8"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        data: torch.Tensor = _original(self._patcher, self._key).as_subclass(torch.Tensor).detach()
        return data.view(dtypes.to_torch(self.dtype)).reshape(self.rows, self.columns)[start:stop].cpu()


def is_still_mapped(weight: Described) -> bool:
    """Then nobody can have edited it. A quantised weight's scales are not in the map, so that says too little."""
    return isinstance(weight, _Held) and is_read_only(weight.tensor())


def has_checksum(weight: Described, expected: str | None) -> bool:
    """Whether the live tensor still has the checksum that was taken when the host was given it."""
    return expected is not None and isinstance(weight, _Held) and checksum(weight.tensor().detach()) == expected


def original_weights(patcher: Any, label: str) -> dict[str, Weight]:
    quantised = host("comfy.quant_ops:QuantizedTensor")
    parameters = dict(patcher.model.named_parameters(remove_duplicate=False))
    weights: dict[str, Plain] = {}
    for key, tensor in patcher.model.state_dict().items():
        if key not in parameters:  # markers and buffers, and ComfyUI-GGUF's placeholders
            if not tensor.is_meta:
                weights.setdefault(key, InMemory(tensor))
        elif hasattr(_original(patcher, key), "tensor_type"):
            weights[key] = _HeldByGguf(patcher, key)
        elif isinstance(original := _original(patcher, key), quantised):
            weights |= {part: _Held(patcher, key, part) for part in original.state_dict(key)}
        elif type(original) in (torch.Tensor, torch.nn.Parameter):
            weights[key] = _Held(patcher, key)
        else:
            raise WeightloomError(
                f"{label} holds {key} as another pack's {type(original).__name__}, which Weightloom cannot read. "
                "Load it from a safetensors file instead."
            )
    joined = attach_scales(label, weights, {})
    refuse_unreadable(joined)
    return joined


class OnlyAShape(Described):
    """A weight in a format that we cannot read, of which a LoRA needs only the shape."""

    def __init__(self, patcher: Any, key: str, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tuple(getattr(tensor, "tensor_shape", tensor.shape)), "F32"
        in_use = _dtype_in_use(patcher, key, tensor)
        is_fp8 = in_use.is_floating_point and in_use.itemsize == 1
        if is_fp8 or isinstance(tensor, host("comfy.quant_ops:QuantizedTensor")):
            self.quant = Quant("unknown", "unknown")
