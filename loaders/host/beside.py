"""LoRAs that stay beside a quantised layer and act at every step, so that nothing is rounded again.

They are object patches on the layer's `forward`. The host's weight wrappers will not do: a layer with one loses
its quantised kernel, small layers get none under dynamic VRAM, and a partial unload runs them before the patches.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, NoReturn

import torch

from ..core.errors import WeightloomError
from ..lora.maths import with_strength_as_data
from .api import host
from .patches import OURS, LoraChange, LoraChanges, layer_of

CALLBACK_KEY = "weightloom"
FORCE_FORWARD = "comfy_force_forward"
"""A newer host's switch that keeps its fused kernels from going around a layer's forward."""


@dataclass(frozen=True)
class _Product:
    """All the plain LoRAs on some of a layer's outputs, side by side, with their strengths in `up`."""

    start: int
    stop: int
    down: torch.Tensor
    up: torch.Tensor


def _products(changes: Sequence[LoraChange], device: torch.device, dtype: torch.dtype) -> list[_Product]:
    by_rows: dict[tuple[int, int], list[LoraChange]] = {}
    for change in changes:
        by_rows.setdefault((change.update.slot.start, change.update.slot.stop), []).append(change)
    products = []
    for (start, stop), group in by_rows.items():
        downs, ups = [], []
        for change in group:
            downs.append(change.factors["down"].flatten(1).to(device, dtype))
            up = change.factors["up"].flatten(1).to(device).float()
            ups.append((up * (change.update.scale * change.update.strength)).to(dtype))
        products.append(_Product(start, stop, torch.cat(downs), torch.cat(ups, dim=1)))
    return products


class _Beside:
    """Its `forward` stands in for a layer's, and calls it.

    A method and not a callable object, which torch.compile would know by its identity and so compile again.
    """

    def __init__(self, layer: Any, changes: Sequence[LoraChange], inner: Callable[..., Any] | None) -> None:
        self.layer, self.changes = layer, changes
        self.inner = inner
        """Another node's replacement for the same forward."""
        self.release()

    def hold(self, device: torch.device, dtype: torch.dtype) -> None:
        """Keep the factors on the device. Strengths become data there, so a compiled model serves them all."""
        raise NotImplementedError

    def release(self) -> None:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise NotImplementedError

    def _forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # By way of the class, since the layer's own attribute is ours.
        output: torch.Tensor = (
            self.inner(*args, **kwargs) if self.inner else type(self.layer).forward(self.layer, *args, **kwargs)
        )
        return output


class _AddsToOutput(_Beside):
    """Plain LoRAs on a linear layer, which runs as it would without them."""

    _held: list[_Product] | None

    def hold(self, device: torch.device, dtype: torch.dtype) -> None:
        self._held = _products(self.changes, device, dtype)

    def release(self) -> None:
        self._held = None

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        products = self._held or _products(self.changes, input.device, input.dtype)
        rows = input.reshape(-1, input.shape[-1])
        narrowed = [rows @ product.down.to(rows).T for product in products]  # first: FP8 layers clamp their input
        output = self._forward(input, *args, **kwargs)
        output = output.clone() if output.requires_grad else output.contiguous()
        flat = output.view(-1, output.shape[-1])
        for product, hidden in zip(products, narrowed, strict=True):
            flat[:, product.start : product.stop].addmm_(hidden.to(flat), product.up.to(flat).T)
        return output


class _ChangesWeight(_Beside):
    """Any adapters on any layer, as the last of the functions that the host applies to its weight."""

    _function: LoraChanges

    def hold(self, device: torch.device, dtype: torch.dtype) -> None:
        held = []
        for change in self.changes:
            update, factors = with_strength_as_data(change.update, change.factors, device)
            held.append(replace(change, update=update, factors=factors))
        self._function = LoraChanges(held)

    def release(self) -> None:
        self._function = LoraChanges(self.changes)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        functions = self.layer.weight_function
        self.layer.weight_function = [*functions, self._function.__call__]
        try:
            return self._forward(*args, **kwargs)
        finally:
            self.layer.weight_function = functions


def can_keep_beside(patcher: Any, key: str, shape: tuple[int, ...]) -> bool:
    """Not norms, whose weights the host's attention reads without calling them."""
    return key.endswith(".weight") and len(shape) > 1 and hasattr(layer_of(patcher, key), "weight_function")


def _forward_key(key: str) -> str:
    return key.removesuffix("weight") + "forward"


def _is_bypassed(patcher: Any, key: str) -> bool:
    """Whether a fused kernel takes this layer's weight and never calls its forward."""
    parent_forward = type(layer_of(patcher, key.removesuffix(".weight"))).forward
    fused = "linear_input_act" in getattr(getattr(parent_forward, "__code__", None), "co_names", ())
    return fused and not hasattr(layer_of(patcher, key), FORCE_FORWARD)


def keep_beside(patcher: Any, by_key: Mapping[str, LoraChanges]) -> None:
    for key, added in by_key.items():
        if _is_bypassed(patcher, key):
            patcher.add_weight_wrapper(key, added)
            continue
        layer, inner = layer_of(patcher, key), patcher.object_patches.get(_forward_key(key))
        changes = list(added.changes)
        if earlier := _beside_in(inner):
            changes, inner = [*earlier.changes, *changes], earlier.inner
        is_plain = all(change.factors.keys() == {"down", "up"} for change in changes)
        kind = _AddsToOutput if is_plain and hasattr(layer, "in_features") else _ChangesWeight
        patcher.add_object_patch(_forward_key(key), kind(layer, changes, inner).forward)
        if hasattr(layer, FORCE_FORWARD):
            patcher.add_object_patch(key.removesuffix("weight") + FORCE_FORWARD, True)
    if by_key:
        _watch(patcher)


def kept_beside(patcher: Any, key: str) -> LoraChanges | None:
    beside = _beside_in(patcher.object_patches.get(_forward_key(key))) if key.endswith(".weight") else None
    return LoraChanges(beside.changes) if beside else None


def without_beside(object_patch: object) -> object:
    """What another node had put where this object patch is, if it is one of ours; otherwise the patch itself."""
    beside = _beside_in(object_patch)
    return beside.inner if beside else object_patch


def _beside_in(object_patch: object) -> _Beside | None:
    owner = object_patch.__self__ if isinstance(object_patch, MethodType) else None
    return owner if isinstance(owner, _Beside) else None


def _besides(patcher: Any) -> dict[str, _Beside]:
    return {name: beside for name, value in patcher.object_patches.items() if (beside := _beside_in(value))}


def _watch(patcher: Any) -> None:
    events = host("comfy.patcher_extension:CallbacksMP")
    for event, callback in ((events.ON_PRE_RUN, _hold), (events.ON_CLEANUP, _release), (events.ON_CLONE, _follow)):
        if not patcher.get_callbacks(event, CALLBACK_KEY):
            patcher.add_callback_with_key(event, CALLBACK_KEY, callback)
    if hasattr(patcher.model, "state_dict_for_saving"):
        patcher.add_object_patch("state_dict_for_saving", _refuse_stock_save)


def _hold(patcher: Any) -> None:
    """For one sampling run, if there is room. Otherwise each layer uploads its factors when it is called."""
    besides, device = _besides(patcher).values(), patcher.load_device
    size = sum(tensor.nbytes for beside in besides for tensor in LoraChanges(beside.changes).tensors())
    spare = patcher.get_free_memory(device) - host("comfy.model_management:minimum_inference_memory")()
    if size < spare and not patcher.model.model_lowvram:
        for beside in besides:
            beside.hold(device, patcher.model.get_dtype_inference())


def _release(patcher: Any) -> None:
    for beside in _besides(patcher).values():
        beside.release()


def _follow(original: Any, clone: Any) -> None:
    """A deep clone, as for compiling or for hooks, has layers of its own."""
    if clone.model is not original.model:
        for name, beside in _besides(clone).items():
            clone.add_object_patch(name, type(beside)(layer_of(clone, name), beside.changes, beside.inner).forward)


def _refuse_stock_save(*args: object, **kwargs: object) -> NoReturn:
    raise WeightloomError(
        "This node would save the model without its LoRAs, because Apply LoRAs keeps them beside the quantised "
        "layers. Use Save Model (Weightloom), which bakes them in, or set on_quantised to merge."
    )


setattr(_refuse_stock_save, OURS, True)
