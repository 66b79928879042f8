"""The tensors that a live model had before any patch, wherever the host is keeping them now."""

from __future__ import annotations

from typing import Any

import torch

from ...core import dtypes
from ...core.checksum import checksum
from ...core.errors import WeightloomError
from ...core.weights import Described, InMemory, Plain, Quant, Weight
from ...files.gguf_reading import bytes_shape
from ...quant.markers import attach_scales
from ...quant.unreadable import refuse_unreadable
from ..api import host
from ..loading.edits import is_read_only
from .patches import layer_of


def _original(patcher: Any, key: str) -> Any:
    """The tensor from before any patch. The module's own may already be patched, by this clone or by another."""
    if key in patcher.backup:
        return patcher.backup[key].weight
    if key in patcher.hook_backup:
        return patcher.hook_backup[key][0]
    if key in patcher.object_patches_backup:
        return patcher.object_patches_backup[key]
    return host("comfy.utils:get_attr")(patcher.model, key)


def _is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _dtype_in_use(patcher: Any, key: str, tensor: torch.Tensor) -> torch.dtype:
    """The type that the model runs a tensor in.

    Under dynamic VRAM a weight loaded as FP8 stays as the file has it, and is cast on its way to the GPU.
    """
    parameter = key.rpartition(".")[2]
    cast = getattr(layer_of(patcher, key), f"{parameter}_comfy_model_dtype", None)
    if isinstance(cast, torch.dtype) and _is_fp8(cast):
        return cast
    return tensor.dtype


class _LiveTensor(Plain):
    """An unpatched tensor of a live model, or one `part` of a quantised one, such as its scale.

    It is looked up at each read: holding the tensor itself would pin it on the GPU.
    """

    def __init__(self, patcher: Any, key: str, part: str | None = None) -> None:
        self._patcher = patcher
        self._key = key
        self._part = part
        tensor = self.tensor()
        self.shape = tuple(tensor.shape)
        dtype = tensor.dtype if part else _dtype_in_use(patcher, key, tensor)
        self.dtype = dtypes.from_torch(dtype)

    def tensor(self) -> torch.Tensor:
        original = _original(self._patcher, self._key)
        if self._part is not None:
            original = original.state_dict(self._key)[self._part]
        tensor: torch.Tensor = original
        return tensor

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return InMemory(self.tensor()).raw(start, stop).cpu().to(dtypes.to_torch(self.dtype))


class _LiveGgufTensor(Plain):
    """One of ComfyUI-GGUF's tensors, which are a file's bytes with their type and shape as attributes."""

    def __init__(self, patcher: Any, key: str) -> None:
        self._patcher = patcher
        self._key = key
        tensor = _original(patcher, key)
        ggml_type = getattr(tensor.tensor_type, "name", None)
        shape = tuple(map(int, tensor.tensor_shape))
        if tensor.dtype.is_floating_point:
            self.shape = shape
            self.dtype = dtypes.from_torch(tensor.dtype)
        elif ggml_type in (None, "BF16"):
            self.shape = shape
            self.dtype = "BF16"
        else:
            self.block_type = str(ggml_type)
            self.values_shape = shape
            self.shape = bytes_shape(self.block_type, shape)
            self.dtype = "U8"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        data: torch.Tensor = _original(self._patcher, self._key).as_subclass(torch.Tensor).detach()
        return data.view(dtypes.to_torch(self.dtype)).reshape(self.rows, self.columns)[start:stop].cpu()


def is_still_mapped(weight: Described) -> bool:
    """True if the tensor is still ComfyUI's read-only map, so it cannot have been edited.

    It is never true of a whole quantised weight, whose scales are not in the map.
    """
    return isinstance(weight, _LiveTensor) and is_read_only(weight.tensor())


def has_checksum(weight: Described, expected: str | None) -> bool:
    """Whether the live tensor still has the checksum that was taken when the host was given it."""
    if expected is None or not isinstance(weight, _LiveTensor):
        return False
    return checksum(weight.tensor().detach()) == expected


def original_weights(patcher: Any, label: str) -> dict[str, Weight]:
    """Every weight of a patcher's model as it was before any patch, by key. `label` is what messages call it."""
    quantised_class = host("comfy.quant_ops:QuantizedTensor")
    parameters = dict(patcher.model.named_parameters(remove_duplicate=False))
    weights: dict[str, Plain] = {}
    for key, tensor in patcher.model.state_dict().items():
        if key not in parameters:  # markers and buffers, and ComfyUI-GGUF's placeholders
            if not tensor.is_meta:
                weights.setdefault(key, InMemory(tensor))
            continue
        original = _original(patcher, key)
        if hasattr(original, "tensor_type"):
            weights[key] = _LiveGgufTensor(patcher, key)
        elif isinstance(original, quantised_class):
            for part in original.state_dict(key):
                weights[part] = _LiveTensor(patcher, key, part)
        elif type(original) in (torch.Tensor, torch.nn.Parameter):
            weights[key] = _LiveTensor(patcher, key)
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
        self.shape = tuple(getattr(tensor, "tensor_shape", tensor.shape))
        self.dtype = "F32"
        is_fp8 = _is_fp8(_dtype_in_use(patcher, key, tensor))
        if is_fp8 or isinstance(tensor, host("comfy.quant_ops:QuantizedTensor")):
            self.quant = Quant("unknown", "unknown")
