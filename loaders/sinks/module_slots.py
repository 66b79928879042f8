"""The places in a torch module that a source has to fill, and the filling of them."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..core import dtypes
from ..core.devices import has_types
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..core.weights import Blank, Weight
from ..core.wording import counted, first_few
from ..families import FAMILIES
from ..families.attention_config import without_attention_configs
from ..families.blocks import select_layers
from ..families.checkpoint import Checkpoint
from ..families.identify import find_components, is_stray
from ..families.layout import NATIVE
from ..files.stored import extents_of
from ..quant.policy import Capabilities, Layer, Policy
from ..quant.precision import Precision
from ..quant.quantised import SCALE, Encoded, Runner
from .quantised_linear import QuantisedLinear

# Quantised layers compute in bf16, so everything around them has to.
_MODULE = Capabilities("a torch module", Runner.MODULE, dtype_of_the_rest="BF16")


class ModuleSlots:
    def __init__(self, module: torch.nn.Module, precision: Precision, device: torch.device, report: Report) -> None:
        self._module, self._precision, self._device, self._report = module, precision, device, report
        self.label = type(module).__name__
        self._tensors = {
            name: t for name, t in module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)
        }
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        self._tied = self._find_ties()
        self._filled: set[str] = set()
        if empty := [name for name, buffer in module.named_buffers() if buffer.is_meta and name not in self.shapes]:
            raise WeightloomError(
                f"{self.label} has buffers on the meta device that no file holds: {first_few(empty)}. "
                "Build it under accelerate's init_empty_weights(), which leaves buffers real."
            )
        blanks: dict[str, Weight] = {name: Blank(shape) for name, shape in self.shapes.items()}
        found = min(find_components(blanks)[0], key=lambda one: FAMILIES.index(one.family), default=None)
        self.family = found.family if found else None
        if precision.rotates:
            raise WeightloomError(
                f"{self.label} cannot be {precision.name} in a torch module. Choose fp8_scaled or int8."
            )
        self._policy = Policy(self.label, precision, _MODULE, report, device=device, masks=self.family is None)
        self.noise = self._policy.rounder.noise
        self._prefix = found.prefix if found else ""
        layouts = found.family.naming.layouts if found else ()
        self._layout = next((layout for layout in layouts if found and layout.name == found.layout), NATIVE)
        inside = {name.removeprefix(self._prefix): w for name, w in blanks.items() if name.startswith(self._prefix)}
        self.empty_model = Checkpoint(
            self.label, self.family.to_native(self.label, inside) if self.family else inside, family=self.family
        )
        """The module's own shapes under our names."""
        part = self.family.companions.part if self.family else None
        self.absent_part = part if part and not part.is_in(self.empty_model) else None
        """A part of its model that is another module."""
        self._kept = select_layers(precision.keep_layers, self.empty_model) if precision.quantises else set()
        if precision.quantises and not any(map(self._may_quantise, self.shapes)):
            report.warn(f"No layer of {self.label} is known to be safe to quantise, so it is loaded as bf16.")
        elif precision.quantises:
            self.empty_model.family_or_generic.explain_quantising(self.label, report)

    def _find_ties(self) -> dict[str, list[str]]:
        """Every name's group. init_empty_weights breaks ties, so transformers' record of them counts too."""
        groups: dict[int, list[str]] = {}
        declared = getattr(self._module, "all_tied_weights_keys", None) or {}
        for name, tensor in self._tensors.items():
            groups.setdefault(id(self._tensors.get(declared.get(name, name), tensor)), []).append(name)
        return {name: group for group in groups.values() for name in group}

    def rename(self, native: Mapping[str, Weight]) -> dict[str, Weight]:
        """Weights under the module's names, less the parts of their model that are other modules."""
        if self.absent_part:
            native = {name: weight for name, weight in native.items() if not name.startswith(self.absent_part.prefix)}
        native = without_attention_configs(native, "the model", self.label, self._report)
        extras = self.family.naming.extras if self.family else ()
        renamed = {self._prefix + name: w for name, w in self._layout.from_native(native).items() if name not in extras}
        return {name: weight for name, weight in renamed.items() if name in self.shapes or not is_stray(name)}

    def check(self, source: str, weights: Mapping[str, Weight], *, complete: bool) -> None:
        def refuse(what: str, names: list[str]) -> None:
            if names:
                raise WeightloomError(
                    f"{source} does not fit {self.label}: {counted(len(names), what)} ({first_few(names, 3)}). "
                    "Check that the module was built with this model's config."
                )

        refuse("unexpected tensor", [name for name in weights if name not in self.shapes])
        refuse("duplicate tensor", [name for name in weights if name in self._filled])
        misshapen = [name for name, weight in weights.items() if weight.shape != self.shapes[name]]
        refuse("wrong shape", [f"{n} is {list(weights[n].shape)}, not {list(self.shapes[n])}" for n in misshapen])
        if complete:
            given = self._filled | weights.keys()
            absent = [name for name, group in self._tied.items() if given.isdisjoint(group)]
            refuse("missing tensor", [name for name in absent if self._tensors[name].is_meta or not is_stray(name)])

    def _keeps_fp32(self, name: str) -> bool:
        lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        return any(f".{part}." in f".{name}." for key in lists for part in getattr(self._module, key, None) or ())

    def _native(self, name: str) -> str:
        name = name.removeprefix(self._prefix)
        return self.family.native_name(name) if self.family else name

    def _is_linear(self, name: str) -> bool:
        owner, _, attribute = name.rpartition(".")
        is_plain = type(self._module.get_submodule(owner)) in (torch.nn.Linear, QuantisedLinear)
        return bool(owner) and attribute == "weight" and is_plain and len(self._tied[name]) == 1

    def _may_quantise(self, name: str) -> bool:
        native = self._native(name)
        return (
            self.empty_model.family_or_generic.may_quantise(native)
            and native not in self._kept
            and self._is_linear(name)
        )

    def _store(self, source: str, name: str, weight: Weight) -> Encoded:
        self._policy.rounder.source = source
        dtype = "F32" if self._keeps_fp32(name) else None
        layer = Layer(self._may_quantise(name), self._is_linear(name), dtype=dtype)
        return self._policy.store(self._native(name), weight, layer)

    def fill(self, source: str, weights: Mapping[str, Weight], progress: Progress) -> None:
        planned = {name: self._store(source, name, weight) for name, weight in weights.items()}
        self._policy.report_choices()
        is_fp8 = any(weight.dtype in dtypes.FP8 for weight in planned.values())
        if is_fp8 and not has_types(self._device, torch.float8_e4m3fn):
            raise WeightloomError(f"{self._device} cannot hold {source} in FP8. Choose precision int8 or bf16.")
        total = sum(weight.nbytes for weight in planned.values())
        done = 0
        # In the order of the files, so that each shard is read from start to end.
        for name in sorted(
            planned, key=lambda name: [(str(e.file.path), e.offset) for e in extents_of(planned[name])[:1]]
        ):
            weight = planned[name]
            if weight.quant:
                owner = name.removesuffix(".weight")
                layer = QuantisedLinear(self._module.get_submodule(owner))  # type: ignore[arg-type]
                layer.weight = torch.nn.Parameter(weight.data.read().to(self._device), requires_grad=False)
                layer.weight_scale = weight.scales[SCALE].read().to(self._device)
                parent, _, child = owner.rpartition(".")
                setattr(self._module.get_submodule(parent), child, layer)
            elif self._filled.isdisjoint(self._tied[name]):
                self._set(name, weight.data.read().to(self._device))
            self._filled.add(name)
            done += weight.nbytes
            progress(done, total)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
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
        for layer in self._module.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                layer._buffers[name] = buffer.to(self._device)
        self._module.eval()
        self._report.summary = f"Filled {self.label}: {counted(len(self._filled), 'tensor')}, {self._precision.name}"
