"""The runtime LoRAs of one model on one device, for one sampling run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ...core.errors import WeightloomError
from ..api import host
from ..patcher.patches import LoraChange, LoraChanges, Region, Scope, layer_of
from .region_prompts import REGION, claim
from .runtime_lora import LayerLoras, RuntimeLora, Switch, can_take_runtime_lora, groups_for, replaced
from .runtime_patches import forget_offloaded_patches, remedy_for

Conds = dict[str, Any]
"""What a model has made of a prompt, by the name that it is given it under."""


class ModelLoras:
    """Binds changes to a model's layers while the host has it loaded, and has some of them act."""

    def __init__(self, by_key: Mapping[str, Sequence[LoraChange]]) -> None:
        self.layers: dict[str, LayerLoras] = {}
        self.patcher: Any = None
        """The one that it is bound through, if it is bound."""
        self._by_key = by_key
        self._switches = {change.scope: Switch() for changes in by_key.values() for change in changes}
        self._in_step: frozenset[Scope] = frozenset()
        self._bindings = ExitStack()
        self._small_keys: list[str] = []
        """Norms, biases and the like, which take no runtime LoRA. The layer is given a changed copy instead."""
        self._small_copies = ExitStack()
        self._prompts: list[tuple[Region | None, Callable[[], Conds], Conds]] = []
        """For which region each prompt was read, how, and what came of it."""

    def bind(self, patcher: Any) -> None:
        """Bind to the layers as they are now, with this patcher's object patches on and nobody else's."""
        self.patcher = patcher
        device, dtype = self._place_for_factors(), patcher.model.get_dtype_inference()
        for key, changes in self._by_key.items():
            layer = _layer_for(patcher, key, changes[0])
            forget_offloaded_patches(patcher, key)
            if not can_take_runtime_lora(layer, key, changes[0].update.slot.shape):
                self._small_keys.append(key)
                continue
            if key not in self.layers:
                self.layers[key] = LayerLoras(groups_for(layer, changes, self._switches, device, dtype))
                self.layers[key].refusal = (
                    f"{changes[0].update.source} has to change the weight of {key.removesuffix('.weight')} as it runs, "
                    f"and another pack's code runs that layer without letting it. To use it, {remedy_for(changes)}."
                )
            RuntimeLora(layer, self.layers[key], until=self._bindings)
        read_prompt = partial(self._read_prompt, patcher.model.extra_conds)
        self._bindings.enter_context(replaced(patcher.model, "extra_conds", read_prompt))
        self._change_small_parameters()

    def unbind(self) -> None:
        self._small_copies.close()
        self._small_keys.clear()
        self._bindings.close()
        self.patcher = None

    def _place_for_factors(self) -> torch.device:
        """The GPU, if there is room. Otherwise each call uploads its own."""
        device: torch.device = self.patcher.load_device
        size = sum(tensor.nbytes for changes in self._by_key.values() for tensor in LoraChanges(changes).tensors())
        spare = self.patcher.get_free_memory(device) - host("comfy.model_management:minimum_inference_memory")()
        return device if size < spare and not self.patcher.model.model_lowvram else torch.device("cpu")

    def enter_step(self, in_step: frozenset[Scope]) -> None:
        """Have only the LoRAs of these scopes act from now on, each in its region."""
        if in_step == self._in_step:
            return
        self._in_step = in_step
        for region, read, conds in self._prompts:  # Anima's adapter reads each only once, before the first step
            self.enter_region(region)
            for name, cond in read().items():
                conds[name].cond = cond.cond

    def enter_region(self, region: Region | None) -> None:
        """Set the switches for a region's pass, or for the rest of the picture's."""
        acting = {scope for scope in self._in_step if scope.region in (None, region)}
        if any(switch.is_on != (scope in acting) for scope, switch in self._switches.items()):
            for scope, switch in self._switches.items():
                switch.is_on = scope in acting
            self._change_small_parameters()

    def _read_prompt(self, extra_conds: Callable[..., Conds], **prompt: Any) -> Conds:
        read, region = partial(extra_conds, **prompt), prompt.get(REGION)
        self.enter_region(region)
        conds = read()
        if self._small_keys or any(layer.has_run for layer in self.layers.values()):
            self._prompts.append((region, read, conds))
        if region and any(scope.region is region for scope in self._switches):
            return conds | {REGION: claim(region)}
        return conds

    def _change_small_parameters(self) -> None:
        self._small_copies.close()
        for key in self._small_keys:
            acting = [change for change in self._by_key[key] if self._switches[change.scope].is_on]
            if acting:
                self._small_copies.enter_context(_changed(self.patcher, key, LoraChanges(acting)))


def _layer_for(patcher: Any, key: str, change: LoraChange) -> Any:
    try:
        host("comfy.utils:get_attr")(patcher.model, key)
    except AttributeError:
        raise WeightloomError(
            f"{change.update.source} changes {key}, and another node has put something else in that layer's place. "
            "Remove that node, or give the LoRA to the model's loader."
        ) from None
    return layer_of(patcher, key)


def _changed(patcher: Any, key: str, change: LoraChanges) -> Any:
    """A context in which a layer uses a changed copy of a small parameter."""
    layer, name = layer_of(patcher, key), key.rpartition(".")[2]
    if hasattr(layer, "_v") and name in ("weight", "bias"):  # under dynamic VRAM it computes with a copy of its own
        return replaced(layer, f"{name}_function", [*getattr(layer, f"{name}_function"), change])
    parameter = getattr(layer, name)
    dtype = parameter.dtype if parameter.element_size() > 1 else patcher.model.get_dtype_inference()
    return replaced(layer, name, torch.nn.Parameter(change.in_float32(parameter).to(dtype), requires_grad=False))
