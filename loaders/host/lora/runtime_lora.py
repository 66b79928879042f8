"""A runtime LoRA: it stays out of a layer's weight, and acts each time that the layer runs.

So a quantised layer is not rounded again, and a LoRA can act in only some calls of the model.

It takes the place of the layer's `forward`. The host's fused kernels may go around that, but they apply the layer's
weight functions, so it is one of those too. Its own `forward` takes that function out for the call, because a layer
with any weight function loses its quantised kernel.

The host's weight wrappers will not do for this: small layers get none under dynamic VRAM, and a partial unload runs
them before the patches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch

from ...core.errors import WeightloomError
from ...lora.maths import with_strength_as_data
from ..patcher.patches import LoraChange, LoraChanges, Scope

WeightFunction = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Switch:
    """Whether the LoRAs of one scope act in the present call. All the layers of a model look at the same one."""

    is_on: bool = False


@dataclass(frozen=True)
class _Product:
    """Plain LoRAs on some of a layer's outputs, side by side, with their strengths in `up`."""

    start: int
    stop: int
    down: torch.Tensor
    up: torch.Tensor


@dataclass(frozen=True)
class _Group:
    """Changes that follow each other in a layer and act together. Plain LoRAs on a linear layer are `products`."""

    switch: Switch
    products: Sequence[_Product] = ()
    others: LoraChanges | None = None


@dataclass
class LayerLoras:
    """One layer's changes, made ready for a sampling run."""

    groups: Sequence[_Group] = field(default_factory=list)
    refusal: str = ""
    """What to say if the layer will not let its weight be changed."""
    has_run: bool = False


def groups_for(
    layer: Any, changes: Sequence[LoraChange], switches: Mapping[Scope, Switch], device: Any, dtype: torch.dtype
) -> list[_Group]:
    """Put the factors on a device, with their strengths as data, so that a compiled model serves every strength."""

    def kind_of(change: LoraChange) -> tuple[Scope, bool]:
        return change.scope, hasattr(layer, "in_features") and change.factors.keys() == {"down", "up"}

    groups = []
    for (scope, is_plain), alike in groupby(changes, kind_of):
        if is_plain:
            groups.append(_Group(switches[scope], _joined([_product(change, device, dtype) for change in alike])))
        else:
            groups.append(_Group(switches[scope], others=LoraChanges([_moved(change, device) for change in alike])))
    return groups


def _moved(change: LoraChange, device: torch.device) -> LoraChange:
    update, factors = with_strength_as_data(change.update, change.factors, device)
    return replace(change, update=update, factors=factors)


def _product(change: LoraChange, device: torch.device, dtype: torch.dtype) -> _Product:
    slot, factors = change.update.slot, _moved(change, device).factors
    return _Product(slot.start, slot.stop, factors["down"].flatten(1).to(dtype), factors["up"].flatten(1).to(dtype))


def _joined(products: Sequence[_Product]) -> list[_Product]:
    """One product for each set of rows, since each costs a pass over the layer's input and output."""
    by_rows: dict[tuple[int, int], list[_Product]] = {}
    for product in products:
        by_rows.setdefault((product.start, product.stop), []).append(product)
    joined = []
    for (start, stop), parts in by_rows.items():
        if len(parts) == 1:
            joined.append(parts[0])
        else:
            down, up = torch.cat([part.down for part in parts]), torch.cat([part.up for part in parts], dim=1)
            joined.append(_Product(start, stop, down, up))
    return joined


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value meanwhile. If someone else has changed it by then, theirs stays."""
    usual, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            if name in vars(owner) and not was_own:
                delattr(owner, name)  # its own method as an attribute would be a cycle, and keep it alive
            else:
                setattr(owner, name, usual)


class RuntimeLora:
    """Some LoRAs, bound to a layer until `until` closes.

    The host is given its methods and not the object, which torch.compile would know by identity and compile again.
    """

    def __init__(self, layer: Any, loras: LayerLoras, until: ExitStack) -> None:
        self._layer = layer
        self._loras = loras
        self._own_forward = layer.forward
        self._has_changed_weight = False
        until.callback(self._leave)
        until.enter_context(replaced(layer, "forward", self.forward))
        layer.weight_function = [*layer.weight_function, self.change_weight]
        if hasattr(layer, "comfy_force_forward"):  # which keeps a newer host's fused kernels from going around us
            until.enter_context(replaced(layer, "comfy_force_forward", True))
        if hasattr(layer, "cast_bias_weight"):  # ComfyUI-GGUF's layers make their weight here, and run no function
            self._own_cast = layer.cast_bias_weight
            until.enter_context(replaced(layer, "cast_bias_weight", self._cast_bias_weight))

    def _leave(self) -> None:
        self._loras = LayerLoras()  # another pack may have wrapped our forward, and go on calling it
        self._layer.weight_function = self._other_functions()

    def _acting(self) -> list[_Group]:
        self._loras.has_run = True
        return [group for group in self._loras.groups if group.switch.is_on]

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        acting = self._acting()
        if not acting:
            return self._run_layer(self._other_functions(), input, *args, **kwargs)
        if any(group.others is not None for group in acting):
            self._has_changed_weight = False
            output = self._run_layer([*self._other_functions(), self.change_weight], input, *args, **kwargs)
            if not self._has_changed_weight:
                raise WeightloomError(self._loras.refusal)
            return output

        products = _joined([product for group in acting for product in group.products])
        rows = input.reshape(-1, input.shape[-1])
        narrowed = [rows @ product.down.to(rows).T for product in products]  # first: FP8 layers clamp their input
        output = self._run_layer(self._other_functions(), input, *args, **kwargs)
        output = output.clone() if output.requires_grad else output.contiguous()
        flat = output.view(-1, output.shape[-1])
        for product, hidden in zip(products, narrowed, strict=True):
            flat[:, product.start : product.stop].addmm_(hidden.to(flat), product.up.to(flat).T)
        return output

    def change_weight(self, weight: torch.Tensor) -> torch.Tensor:
        self._has_changed_weight = True
        acting = self._acting()
        if not acting:
            return weight
        result = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for group in acting:
            for product in group.products:
                result[product.start : product.stop].addmm_(product.up.to(result), product.down.to(result))
            if group.others is not None:
                result = group.others.in_place(result)
        return result.to(weight.dtype)

    def _cast_bias_weight(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
        weight, bias = self._own_cast(*args, **kwargs)
        if any(map(self._is_ours, self._layer.weight_function)):
            weight = self.change_weight(weight)
        return weight, bias

    def _is_ours(self, function: WeightFunction) -> bool:
        return getattr(function, "__self__", None) is self

    def _other_functions(self) -> list[WeightFunction]:
        return [function for function in self._layer.weight_function if not self._is_ours(function)]

    def _run_layer(self, functions: list[WeightFunction], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Call the forward that the layer had, with these as its weight functions."""
        usual_functions = self._layer.weight_function
        self._layer.weight_function = functions
        try:
            output: torch.Tensor = self._own_forward(*args, **kwargs)
            return output
        finally:
            self._layer.weight_function = usual_functions


def can_take_runtime_lora(layer: Any, key: str, shape: tuple[int, ...]) -> bool:
    """Whether a weight can take a runtime LoRA. A norm's cannot: the host's attention reads it directly."""
    return key.endswith(".weight") and len(shape) > 1 and hasattr(layer, "weight_function")
