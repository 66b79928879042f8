"""A layer that we cannot read stands in its place with the reason, so that it stops only the jobs that need it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.weights import Described, Fill, Reading, Shape, Weight


class Unreadable(Weight):
    def __init__(self, shape: Shape, message: str) -> None:
        self.shape, self.dtype, self.message = shape, "U8", message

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

    def refusal(self, source: str) -> str:
        return (
            f"{source} is quantised with {self.label}, which Weightloom cannot read. "
            f"Load it with {self.reader}, or use the bf16 or FP8 model here."
        )


# The first to find one of its tensors in a layer has that layer.
_QUANTISERS = (
    Quantiser("Nunchaku (SVDQuant)", "wscales|wcscales|wtscale|wzeros|smooth_factor(_orig)?", "ComfyUI-nunchaku"),
    Quantiser("bitsandbytes", r"weight\.(absmax|quant_map|quant_state\.\w+)|SCB", "a bitsandbytes (NF4) loader"),
    Quantiser("quanto", r"weight\._(data|scale|shift)(\._data)?", "diffusers and optimum-quanto"),
    Quantiser("SDNQ", "zero_point|svd_up|svd_down", "SD.Next, or diffusers and the sdnq package"),
    Quantiser("GPTQ or AWQ", "qweight|qzeros|g_idx", "transformers"),
    Quantiser("compressed-tensors", "weight_packed|weight_zero_point", "transformers"),
)
SDNQ = _QUANTISERS[3]
_ANY = re.compile(r"(.+?)\.(?:" + "|".join(f"(?P<q{n}>{one.tensors})" for n, one in enumerate(_QUANTISERS)) + ")")


def foreign_layers(names: Mapping[str, Described]) -> dict[str, Quantiser]:
    found: dict[str, int] = {}
    for name in names:
        if not name.endswith((".weight", ".bias")) and (match := _ANY.fullmatch(name)) and match.lastgroup:
            found[match[1]] = min(int(match.lastgroup[1:]), found.get(match[1], len(_QUANTISERS)))
    layers = {layer: _QUANTISERS[number] for layer, number in found.items()}
    # SDNQ's symmetric formats have only a .scale, which is also a norm's name, but then the weight is no float.
    for layer in (name.removesuffix(".scale") for name in names if name.endswith(".scale")):
        weight = names.get(f"{layer}.weight")
        if weight and (weight.is_low_precision or not weight.is_float):
            layers.setdefault(layer, SDNQ)
    return layers
