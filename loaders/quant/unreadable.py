"""A layer that we cannot read stands in its place with the reason, so that it stops only the jobs that need it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.weights import Described, Fill, Reading, Shape, Weight


class Unreadable(Weight):
    """A weight whose values cannot be had. `message` says why."""

    def __init__(self, shape: Shape, message: str) -> None:
        self.shape = shape
        self.dtype = "U8"
        self.message = message

    def filler(self, reading: Reading) -> Fill:
        raise WeightloomError(self.message)


def refuse_unreadable(weights: Mapping[str, Described]) -> None:
    for weight in weights.values():
        if isinstance(weight, Unreadable):
            raise WeightloomError(weight.message)


@dataclass(frozen=True)
class Quantiser:
    """Another tool's format, which neither Weightloom nor stock ComfyUI reads."""

    label: str
    tensors: str
    """A regular expression for what it calls a tensor of its own, after the layer's name."""
    reader: str
    """What can load it."""

    def refusal(self, source: str) -> str:
        return (
            f"{source} is quantised with {self.label}, which Weightloom cannot read. "
            f"Load it with {self.reader}, or use the bf16 or FP8 model here."
        )


_SDNQ = Quantiser("SDNQ", "zero_point|svd_up|svd_down", "SD.Next, or diffusers and the sdnq package")
# The first to find one of its tensors in a layer has that layer.
_QUANTISERS = (
    Quantiser("Nunchaku (SVDQuant)", "wscales|wcscales|wtscale|wzeros|smooth_factor(_orig)?", "ComfyUI-nunchaku"),
    Quantiser("bitsandbytes", r"weight\.(absmax|quant_map|quant_state\.\w+)|SCB", "a bitsandbytes (NF4) loader"),
    Quantiser("quanto", r"weight\._(data|scale|shift)(\._data)?", "diffusers and optimum-quanto"),
    _SDNQ,
    Quantiser("GPTQ or AWQ", "qweight|qzeros|g_idx", "transformers"),
    Quantiser("compressed-tensors", "weight_packed|weight_zero_point", "transformers"),
)
# A layer's name, and then one quantiser's tensor, in a group named q0, q1 and so on after its place in the table.
_GROUPS = [f"(?P<q{index}>{quantiser.tensors})" for index, quantiser in enumerate(_QUANTISERS)]
_FOREIGN_TENSOR = re.compile(r"(.+?)\.(?:" + "|".join(_GROUPS) + ")")


def foreign_layers(tensors: Mapping[str, Described]) -> dict[str, Quantiser]:
    """Return each layer that another tool has quantised, and which tool."""
    layers = _layers_with_foreign_tensors(tensors)
    # SDNQ's symmetric formats have only a .scale, which is also a norm's name, but then the weight is no float.
    for name in tensors:
        if not name.endswith(".scale"):
            continue
        layer = name.removesuffix(".scale")
        weight = tensors.get(f"{layer}.weight")
        if weight and (weight.is_low_precision or not weight.is_float):
            layers.setdefault(layer, _SDNQ)
    return layers


def _layers_with_foreign_tensors(names: Iterable[str]) -> dict[str, Quantiser]:
    indices: dict[str, int] = {}
    for name in names:
        if name.endswith((".weight", ".bias")):
            continue
        match = _FOREIGN_TENSOR.fullmatch(name)
        if match and match.lastgroup:
            layer = match[1]
            index = int(match.lastgroup.removeprefix("q"))
            indices[layer] = min(index, indices.get(layer, index))
    return {layer: _QUANTISERS[index] for layer, index in indices.items()}
