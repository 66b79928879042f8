"""Runtime LoRAs: they stay out of a layer's weight and act as each step runs.

So a quantised layer is not rounded again, and a LoRA can act for only some of the steps.

Only the clone that sampling.py makes for one sampling run has them.

Each takes the place of its layer's `forward`. The host's fused kernels may go around that, but they apply the layer's
weight functions, so while the model is loaded each LoRA is one of those too. Its own `forward` takes that function
out for the call, because a layer with any weight function loses its quantised kernel.

The host's weight wrappers will not do for this: small layers get none under dynamic VRAM, and a partial unload runs
them before the patches.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch

from ...core.wording import counted, first_few
from ...lora.maths import with_strength_as_data
from ..api import host
from ..execution import warn_in_browser
from ..patcher.patches import LoraChange, LoraChanges, Ranged, acting, layer_of

CALLBACK_KEY = "weightloom"
"""What our LoRAs' callbacks, wrappers and injections are filed under in a patcher."""
_FORCE_FORWARD = "comfy_force_forward"
"""A newer host's switch that keeps its fused kernels from going around a layer's forward."""

WeightFunction = Callable[[torch.Tensor], torch.Tensor]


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


class _RuntimeLora:
    """Any adapters on any layer, applied as the last of its weight functions.

    The host is given its methods and not the object, which torch.compile would know by identity and compile again.
    """

    def __init__(self, layer: Any, changes: Sequence[LoraChange], inner: Callable[..., torch.Tensor] | None) -> None:
        self.layer = layer
        self.all_changes = changes
        self.changes = acting(changes, ())
        """Those that act in the present step."""
        self.inner = inner
        """Another node's replacement for the same forward."""
        self.was_called = False
        self.is_skipped = bool(self.changes)
        """Whether it has had changes to make, and has never made them."""
        self._has_run = False
        self._attached_by: int | None = None
        self._held_as: tuple[torch.device, torch.dtype] | None = None
        self._prepare()

    def select(self, active: Collection[Ranged]) -> None:
        """Make only the changes that have no range, or one of these."""
        changes = acting(self.all_changes, active)
        if changes != self.changes:
            self.changes = changes
            self.is_skipped = not self._has_run
            self._prepare()

    def hold(self, device: torch.device, dtype: torch.dtype) -> None:
        """Keep the factors on the device. Strengths become data there, so a compiled model serves them all."""
        self._held_as = (device, dtype)
        self._prepare()

    def release(self) -> None:
        self._held_as = None
        self._prepare()

    def _prepare(self) -> None:
        changes = []
        for change in self.changes:
            update, factors = change.update, change.factors
            if self._held_as:
                update, factors = with_strength_as_data(update, factors, self._held_as[0])
            changes.append(replace(change, update=update, factors=factors))
        self._function = LoraChanges(changes)

    def _note_run(self) -> None:
        self._has_run = True
        self.is_skipped = False

    def attach(self, patcher: Any) -> None:
        """Join the layer's weight functions, if this is its forward now."""
        if self._attached_by is None and _runtime_lora_in(self.layer.forward) is self:
            self._attached_by = id(patcher)
            self.layer.weight_function = [*self._other_functions(), self.change_weight]

    def detach(self, patcher: Any) -> None:
        """Undo `attach`. A clone that was never loaded is ejected too when it is collected, and must not do so."""
        if self._attached_by == id(patcher):
            self._attached_by = None
            self.layer.weight_function = self._other_functions()

    def change_weight(self, weight: torch.Tensor) -> torch.Tensor:
        if not self.changes:
            return weight
        self._note_run()
        return self._function(weight)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.was_called = True
        if not self.changes:
            return self._run_layer(self._other_functions(), *args, **kwargs)
        return self._run_with_changes(*args, **kwargs)

    def _run_with_changes(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._run_layer([*self._other_functions(), self.change_weight], *args, **kwargs)

    def _other_functions(self) -> list[WeightFunction]:
        return [function for function in self.layer.weight_function if not _runtime_lora_in(function)]

    def _run_layer(self, functions: list[WeightFunction], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Call the layer's own forward, with these as its weight functions."""
        usual_functions = self.layer.weight_function
        self.layer.weight_function = functions
        try:
            if self.inner:
                return self.inner(*args, **kwargs)
            # By way of the class, since the layer's own attribute is ours.
            forward: Callable[..., torch.Tensor] = type(self.layer).forward
            return forward(self.layer, *args, **kwargs)
        finally:
            self.layer.weight_function = usual_functions


class _LinearRuntimeLora(_RuntimeLora):
    """On a linear layer. In a step with only plain LoRAs, they are one small product that is added to its output."""

    def _prepare(self) -> None:
        self._is_plain = all(change.factors.keys() == {"down", "up"} for change in self.changes)
        if not self._is_plain:
            self._held = None
            super()._prepare()
            return
        self._function = LoraChanges(self.changes)
        self._held = _products(self.changes, *self._held_as) if self._held_as else None

    def _run_with_changes(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self._is_plain:
            return super()._run_with_changes(input, *args, **kwargs)
        self._note_run()
        products = self._held or _products(self.changes, input.device, input.dtype)
        rows = input.reshape(-1, input.shape[-1])
        narrowed = [rows @ product.down.to(rows).T for product in products]  # first: FP8 layers clamp their input
        output = self._run_layer(self._other_functions(), input, *args, **kwargs)
        output = output.clone() if output.requires_grad else output.contiguous()
        flat = output.view(-1, output.shape[-1])
        for product, hidden in zip(products, narrowed, strict=True):
            flat[:, product.start : product.stop].addmm_(hidden.to(flat), product.up.to(flat).T)
        return output


def can_take_runtime_lora(patcher: Any, key: str, shape: tuple[int, ...]) -> bool:
    """Whether a weight can take a runtime LoRA. A norm's cannot: the host's attention reads it directly."""
    return key.endswith(".weight") and len(shape) > 1 and hasattr(layer_of(patcher, key), "weight_function")


def add_runtime_loras(patcher: Any, by_key: Mapping[str, Sequence[LoraChange]]) -> None:
    """Add these changes to a patcher as runtime LoRAs, and have the host tell us when it loads and samples it."""
    for key, changes in by_key.items():
        layer = layer_of(patcher, key)
        path = key.removesuffix("weight")
        kind = _LinearRuntimeLora if hasattr(layer, "in_features") else _RuntimeLora
        inner = patcher.object_patches.get(path + "forward")
        patcher.add_object_patch(path + "forward", kind(layer, changes, inner).forward)
        if hasattr(layer, _FORCE_FORWARD):
            patcher.add_object_patch(path + _FORCE_FORWARD, True)

    patcher.set_injections(CALLBACK_KEY, [host("comfy.patcher_extension:PatcherInjection")(_attach, _detach)])
    events = host("comfy.patcher_extension:CallbacksMP")
    patcher.add_callback_with_key(events.ON_PRE_RUN, CALLBACK_KEY, _hold)
    patcher.add_callback_with_key(events.ON_CLEANUP, CALLBACK_KEY, _release)
    patcher.add_callback_with_key(events.ON_CLONE, CALLBACK_KEY, _follow_deep_clone)


def _runtime_lora_in(function: object) -> _RuntimeLora | None:
    """The runtime LoRA that this is a method of, if any."""
    owner = function.__self__ if isinstance(function, MethodType) else None
    return owner if isinstance(owner, _RuntimeLora) else None


def _runtime_loras(patcher: Any) -> dict[str, _RuntimeLora]:
    """A patcher's runtime LoRAs, by the name of their object patch."""
    found = {}
    for name, object_patch in patcher.object_patches.items():
        lora = _runtime_lora_in(object_patch)
        if lora:
            found[name] = lora
    return found


def select_ranges(patcher: Any, active: Collection[Ranged]) -> None:
    """Of the LoRAs that have a range, have only these act."""
    for lora in _runtime_loras(patcher).values():
        lora.select(active)


def ranges_in_called_layers(patcher: Any) -> set[Ranged]:
    """The LoRAs with a range that are on a layer which has run."""
    called = [lora for lora in _runtime_loras(patcher).values() if lora.was_called]
    return {ranged for lora in called for ranged in LoraChanges(lora.all_changes).ranged}


def _attach(patcher: Any) -> None:
    for lora in _runtime_loras(patcher).values():
        lora.attach(patcher)


def _detach(patcher: Any) -> None:
    for lora in _runtime_loras(patcher).values():
        lora.detach(patcher)


def _hold(patcher: Any) -> None:
    """Put the factors on the GPU for one sampling run, if there is room. Otherwise each call uploads its own."""
    loras, device = _runtime_loras(patcher).values(), patcher.load_device
    size = sum(tensor.nbytes for lora in loras for tensor in LoraChanges(lora.all_changes).tensors())
    spare = patcher.get_free_memory(device) - host("comfy.model_management:minimum_inference_memory")()
    if size < spare and not patcher.model.model_lowvram:
        for lora in loras:
            lora.hold(device, patcher.model.get_dtype_inference())


def _release(patcher: Any) -> None:
    for lora in _runtime_loras(patcher).values():
        lora.release()


def _follow_deep_clone(original: Any, clone: Any) -> None:
    """Move a clone's runtime LoRAs onto its layers, if it has its own, as on a second GPU."""
    if clone.model is not original.model:
        for name, lora in _runtime_loras(clone).items():
            clone.add_object_patch(name, type(lora)(layer_of(clone, name), lora.all_changes, lora.inner).forward)


def warn_of_skipped_layers(patcher: Any) -> None:
    """After sampling, warn of any runtime LoRA that the host never ran."""
    skipped = {}
    for name, lora in _runtime_loras(patcher).items():
        if lora.is_skipped:
            skipped[name.removesuffix(".forward")] = lora
    if not skipped:
        return
    changes = [change for lora in skipped.values() for change in lora.all_changes]
    files = dict.fromkeys(change.update.source for change in changes)
    remedy = "set on_quantised to merge in Apply LoRAs"
    if LoraChanges(changes).ranged:
        remedy = f"set start to 0 and end to 1, and {remedy}"
    warn_in_browser(
        f"{first_few(files)} did nothing in {counted(len(skipped), 'layer')} that ComfyUI did not run in the usual "
        f"way: {first_few(skipped, 2)}. If this workflow uses those layers, {remedy}."
    )
