"""The places in a torch module that a source has to fill, and the filling of them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..core import dtypes
from ..core.devices import has_types
from ..core.errors import WeightloomError
from ..core.meter import Meter
from ..core.report import Progress, Report
from ..core.weights import Blank, Weight
from ..core.wording import counted, first_few
from ..families import FAMILIES
from ..families.attention_config import without_attention_configs
from ..families.base import Part
from ..families.blocks import select_layers
from ..families.checkpoint import Checkpoint
from ..families.identify import Component, find_components, is_stray
from ..families.layout import NATIVE, Layout
from ..files.stored import extents_of
from ..quant.policy import Capabilities, Layer, Policy, refuse_misfit
from ..quant.precision import Precision
from ..quant.quantised import SCALE, Encoded, Runner
from .quantised_linear import QuantisedLinear

# Quantised layers compute in bf16, so everything around them has to.
_MODULE = Capabilities("a torch module", Runner.MODULE, dtype_of_the_rest="BF16")
# The attributes in which a diffusers or transformers model lists the layers that must stay in float32.
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def weights_under(prefix: str, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The weights whose names start with `prefix`, with that taken off."""
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _main_component(weights: Mapping[str, Weight]) -> Component | None:
    """The model among these weights whose family comes first. None if they hold no model that we know."""
    components, _ = find_components(weights)
    return min(components, key=lambda component: FAMILIES.index(component.family), default=None)


def _layout_of(component: Component | None) -> Layout:
    if component:
        for layout in component.family.naming.layouts:
            if layout.name == component.layout:
                return layout
    return NATIVE


def _place_on_disk(weight: Encoded) -> list[tuple[str, int]]:
    """A sort key: the file and offset where reading a weight starts, or nothing if it is in no file."""
    return [(str(extent.file.path), extent.offset) for extent in extents_of(weight)[:1]]


class ModuleSlots:
    """A module's parameters and buffers, and which of them have been filled.

    Weights go through `rename`, `check` and `fill`, all at once or a shard at a time. `finish` comes last.
    """

    def __init__(self, module: torch.nn.Module, precision: Precision, device: torch.device, report: Report) -> None:
        self._module = module
        self._precision = precision
        self._device = device
        self._report = report
        self.label = type(module).__name__
        state = module.state_dict(keep_vars=True)
        self._tensors = {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self._tied = self._find_ties()
        self._filled: set[str] = set()
        self._refuse_unfillable_buffers()

        blanks: dict[str, Weight] = {name: Blank(shape) for name, shape in self.shapes.items()}
        component = _main_component(blanks)
        self.family = component.family if component else None
        self._prefix = component.prefix if component else ""
        self._layout = _layout_of(component)

        if precision.rotates:
            raise WeightloomError(
                f"{self.label} cannot be {precision.name} in a torch module. Choose fp8_scaled or int8."
            )
        refuse_misfit(self.label, precision, _MODULE)
        self.noise = Meter()

        self.empty_model = self._as_checkpoint(blanks)
        """The module's own shapes under our names."""
        self.absent_part = self._find_absent_part()
        """A part of its model that is another module."""
        self._keep_layers: set[str] = set()
        if precision.quantises:
            self._keep_layers = select_layers(precision.keep_layers, self.empty_model)
            self._explain_quantising()

    def _find_ties(self) -> dict[str, list[str]]:
        """Map each name to all the names that share its tensor, itself included.

        init_empty_weights breaks ties, so transformers' record of them counts too.
        """
        declared = getattr(self._module, "all_tied_weights_keys", None) or {}
        groups: dict[int, list[str]] = {}
        for name, tensor in self._tensors.items():
            tied_to = declared.get(name, name)
            shared_tensor = self._tensors.get(tied_to, tensor)
            groups.setdefault(id(shared_tensor), []).append(name)
        ties: dict[str, list[str]] = {}
        for group in groups.values():
            ties |= dict.fromkeys(group, group)
        return ties

    def _refuse_unfillable_buffers(self) -> None:
        names = [name for name, buffer in self._module.named_buffers() if buffer.is_meta and name not in self.shapes]
        if names:
            raise WeightloomError(
                f"{self.label} has buffers on the meta device that no file holds: {first_few(names)}. "
                "Build it under accelerate's init_empty_weights(), which leaves buffers real."
            )

    def _as_checkpoint(self, blanks: Mapping[str, Weight]) -> Checkpoint:
        weights = weights_under(self._prefix, blanks)
        if self.family:
            weights = self.family.to_native(self.label, weights)
        return Checkpoint(self.label, weights, family=self.family)

    def _find_absent_part(self) -> Part | None:
        part = self.family.companions.part if self.family else None
        if part is None or part.is_in(self.empty_model):
            return None
        return part

    def _explain_quantising(self) -> None:
        if any(self._may_quantise(name) for name in self.shapes):
            self.empty_model.family_or_generic.explain_quantising(self.label, self._report)
        else:
            self._report.warn(f"No layer of {self.label} is known to be safe to quantise, so it is loaded as bf16.")

    def rename(self, native: Mapping[str, Weight]) -> dict[str, Weight]:
        """Weights under the module's names, less the parts of their model that are other modules."""
        if self.absent_part:
            native = {name: weight for name, weight in native.items() if not name.startswith(self.absent_part.prefix)}
        native = without_attention_configs(native, "the model", self.label, self._report)
        extras = self.family.naming.extras if self.family else ()
        renamed = {}
        for layout_name, weight in self._layout.from_native(native).items():
            if layout_name in extras:
                continue
            name = self._prefix + layout_name
            if name in self.shapes or not is_stray(name):
                renamed[name] = weight
        return renamed

    def check(self, source: str, weights: Mapping[str, Weight], *, complete: bool) -> None:
        """Refuse weights that do not fit the module. If `complete`, no more will come, so none may be missing."""

        def refuse_any(what: str, names: list[str]) -> None:
            if names:
                raise WeightloomError(
                    f"{source} does not fit {self.label}: {counted(len(names), what)} ({first_few(names, 3)}). "
                    "Check that the module was built with this model's config."
                )

        refuse_any("unexpected tensor", [name for name in weights if name not in self.shapes])
        refuse_any("duplicate tensor", [name for name in weights if name in self._filled])
        refuse_any("wrong shape", self._wrong_shapes(weights))
        if complete:
            refuse_any("missing tensor", self._missing(weights))

    def _wrong_shapes(self, weights: Mapping[str, Weight]) -> list[str]:
        """A phrase for each weight whose shape is not the module's."""
        phrases = []
        for name, weight in weights.items():
            if weight.shape != self.shapes[name]:
                phrases.append(f"{name} is {list(weight.shape)}, not {list(self.shapes[name])}")
        return phrases

    def _missing(self, weights: Mapping[str, Weight]) -> list[str]:
        """The names that these weights would still leave unfilled. A stray buffer may keep the values that it has."""
        given = self._filled | weights.keys()
        missing = []
        for name, group in self._tied.items():
            needs_values = self._tensors[name].is_meta or not is_stray(name)
            if needs_values and given.isdisjoint(group):
                missing.append(name)
        return missing

    def _keeps_fp32(self, name: str) -> bool:
        for attribute in _FP32_LISTS:
            layers = getattr(self._module, attribute, None) or ()
            if any(f".{layer}." in f".{name}." for layer in layers):
                return True
        return False

    def _native_name(self, name: str) -> str:
        name = name.removeprefix(self._prefix)
        return self.family.native_name(name) if self.family else name

    def _is_linear(self, name: str) -> bool:
        """True for the untied weight of a plain linear submodule, which a QuantisedLinear can stand in for."""
        owner, _, attribute = name.rpartition(".")
        is_plain = type(self._module.get_submodule(owner)) in (torch.nn.Linear, QuantisedLinear)
        return bool(owner) and attribute == "weight" and is_plain and len(self._tied[name]) == 1

    def _may_quantise(self, name: str) -> bool:
        native = self._native_name(name)
        return (
            self.empty_model.family_or_generic.may_quantise(native)
            and native not in self._keep_layers
            and self._is_linear(name)
        )

    def _store(self, policy: Policy, name: str, weight: Weight) -> Encoded:
        """Ask the policy what a weight is to be stored as."""
        dtype = "F32" if self._keeps_fp32(name) else None
        layer = Layer(self._may_quantise(name), self._is_linear(name), dtype=dtype)
        return policy.store(self._native_name(name), weight, layer)

    def fill(self, source: str, weights: Mapping[str, Weight], progress: Progress) -> None:
        """Read checked weights into the module, one at a time."""
        policy = Policy(source, self._precision, _MODULE, self._report, device=self._device, masks=self.family is None)
        planned = {name: self._store(policy, name, weight) for name, weight in weights.items()}
        policy.report_choices()
        is_fp8 = any(weight.dtype in dtypes.FP8 for weight in planned.values())
        if is_fp8 and not has_types(self._device, torch.float8_e4m3fn):
            raise WeightloomError(f"{self._device} cannot hold {source} in FP8. Choose precision int8 or bf16.")
        total = sum(weight.nbytes for weight in planned.values())
        done = 0
        # In the order of the files, so that each shard is read from start to end.
        for name in sorted(planned, key=lambda name: _place_on_disk(planned[name])):
            weight = planned[name]
            if weight.quant:
                self._set_quantised(name, weight)
            elif self._filled.isdisjoint(self._tied[name]):
                self._set(name, weight.data.read().to(self._device))
            self._filled.add(name)
            done += weight.nbytes
            progress(done, total)
        self.noise.take_over(policy.rounder.noise)

    def _set_quantised(self, name: str, weight: Encoded) -> None:
        """Replace a weight's linear layer with a QuantisedLinear that holds it."""
        owner = name.removesuffix(".weight")
        layer = QuantisedLinear(self._module.get_submodule(owner))  # type: ignore[arg-type]
        layer.weight = torch.nn.Parameter(weight.data.read().to(self._device), requires_grad=False)
        layer.weight_scale = weight.scales[SCALE].read().to(self._device)
        parent, _, child = owner.rpartition(".")
        setattr(self._module.get_submodule(parent), child, layer)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        """Put a tensor in the place of a parameter or buffer, and of every one that is tied to it."""
        old = self._tensors[name]
        if isinstance(old, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=old.requires_grad and tensor.is_floating_point())
        for tied in self._tied[name]:
            owner, _, attribute = tied.rpartition(".")
            layer = self._module.get_submodule(owner)
            # Not setattr: under init_empty_weights that would move the tensor straight back to meta.
            table = layer._parameters if isinstance(old, torch.nn.Parameter) else layer._buffers
            table[attribute] = tensor  # type: ignore[assignment]

    def finish(self) -> None:
        """Move the remaining buffers to the device, put the module in eval mode, and write the report's summary."""
        for layer in self._module.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                layer._buffers[name] = buffer.to(self._device)
        self._module.eval()
        self._report.summary = f"Filled {self.label}: {counted(len(self._filled), 'tensor')}, {self._precision.name}"
