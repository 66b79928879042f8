"""A quantised weight is one entry that carries its own scales, so that no rename can part them."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Any

from ..core.stacking import ComputedStack, PlainStack
from ..core.weights import Bytes, Described, Fill, Plain, Quant, Reading, Shape, Stored, Weight

if TYPE_CHECKING:
    import torch

    from .workspace import Rounding

SCALE = "weight_scale"
SMOOTHING = "pre_quant_scale"
MARKER = "comfy_quant"
Marker = Mapping[str, Any]


class Runner(Flag):
    """Whose code can compute with a quantised layer."""

    NOBODY = 0
    HOST_GPU = auto()
    HOST_CPU = auto()
    MODULE = auto()
    """Our QuantisedLinear."""
    GGUF = auto()
    """ComfyUI-GGUF, from a GGUF file."""
    HOST = HOST_GPU | HOST_CPU


class Codec(ABC):
    """All that Weightloom knows about one quantised format. Each is a row of the table in codecs.py."""

    label: str
    formats: tuple[str, ...]
    """Its names in a marker."""
    typical_error: float
    """Relative L2, on normally distributed weights."""
    side_tensors: tuple[str, ...] = (SCALE,)
    """What its scales are called, after the layer's name."""
    optional_tensors: tuple[str, ...] = ()
    options: Mapping[str, tuple[object, ...]] = {}
    """The fields of a marker that are its own, and the values that we can read, the usual one first."""
    can_rotate = False
    """Whether the host undoes a rotation of it."""
    always_rotated = False
    can_be_smoothed = False
    runner = Runner.HOST
    """Who runs it as we write it."""
    needs = ""
    """What a file of it takes to run."""
    since = ""
    """The first ComfyUI that runs it, if that is a recent one."""

    @abstractmethod
    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        """The format, if these tensors are this codec's. Their types outrank the marker."""

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        """In the form that we hold and write. Raises ValueError if they do not fit."""
        return scales

    def shape(self, data: Plain) -> Shape:
        return data.shape

    def label_of(self, rotation: int) -> str:
        return self.label

    def scaling(self, weight: Quantised) -> str:
        """A scale for the `tensor`, for each `row`, `inside` each row, or by `block`, which cannot be cut."""
        return "block"

    def simplified(self, weight: Quantised) -> Quantised:
        """The same bytes, described so that more runners take them. It may read the scales."""
        return weight

    @abstractmethod
    def runners(self, weight: Quantised) -> Runner: ...

    @abstractmethod
    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        """Gives the values before any rotation or smoothing is undone."""


class WritableCodec(Codec):
    """A format that a user can choose. Its label is then the name of a precision."""

    dtype: str
    bits: float
    """For each value, with its share of the scales."""
    multiples = (1, 1)
    """What a matrix's rows and columns must divide by."""
    finer: str | None = None
    """The codec of a layer that does not fit."""

    @abstractmethod
    def quant(self, rotation: int) -> Quant:
        """What we write."""

    def data_shape(self, weight: Weight) -> Shape:
        return weight.shape

    def scales_of(self, weight: Weight) -> Mapping[str, tuple[Shape, str]]:
        """The shape and type of each scale that `encode` fills in."""
        return {}

    @abstractmethod
    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield the data's rows in order."""

    def adopt(self, weight: Plain, origin: str) -> Quantised | None:
        """An unscaled weight whose bytes are in this format already."""
        return None


class Encoded(Described):
    """A weight as a sink stores it. It has bytes but no values, so nothing can round it again."""

    def __init__(
        self,
        data: Stored,
        shape: Shape | None = None,
        scales: Mapping[str, Stored] | None = None,
        quant: Quant | None = None,
    ) -> None:
        self.data, self.scales, self.quant = data, dict(sorted((scales or {}).items())), quant
        self.shape, self.dtype, self.sources = data.shape if shape is None else shape, data.dtype, [data]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts("").values())

    def parts(self, name: str) -> dict[str, Stored]:
        """The tensors that stand for it in a file."""
        if self.quant is None:
            return {name: self.data}
        module = name.removesuffix("weight")
        scales = {module + suffix: scale for suffix, scale in self.scales.items()}
        return {name: self.data, **scales, module + MARKER: Bytes(_marker(self.quant))}


def _marker(quant: Quant) -> bytes:
    fields: dict[str, object] = {"format": quant.format}
    fields |= dict(quant.options)
    if quant.rotation and "convrot_groupsize" not in fields:
        fields |= {"convrot": True, "convrot_groupsize": quant.rotation}
    if quant.full_precision:
        fields["full_precision_matrix_mult"] = True
    return json.dumps(fields).encode()


class Quantised(Weight):
    """As a source holds it."""

    quant: Quant

    def __init__(self, codec: Codec, data: Plain, scales: Mapping[str, Plain], quant: Quant, origin: str) -> None:
        self.codec, self.data, self.scales, self.quant, self.origin = codec, data, scales, quant, origin
        self.shape, self.dtype, self.sources = codec.shape(data), data.dtype, [data]

    @property
    def nbytes(self) -> int:
        return self.encoded().nbytes

    def encoded(self) -> Encoded:
        return Encoded(self.data, self.shape, self.scales, self.quant)

    def with_parts(self, data: Plain, scale: Plain | None = None) -> Quantised:
        scales = self.scales if scale is None else {**self.scales, SCALE: scale}
        return Quantised(self.codec, data, scales, self.quant, self.origin)

    def slice(self, start: int, stop: int) -> Weight:
        scaling = self.codec.scaling(self)
        if scaling == "block":
            return super().slice(start, stop)
        scale = self.scales[SCALE].slice(start, stop) if scaling == "row" else None
        return self.with_parts(self.data.slice(start, stop), scale)

    def filler(self, reading: Reading) -> Fill:
        from ..core.kernels import rotate

        decode = self.codec.decoder(self, reading.device)
        smoothing = self.scales[SMOOTHING].values(reading.device) if SMOOTHING in self.scales else None

        def fill(out: torch.Tensor, start: int) -> None:
            decode(out, start)
            if self.quant.rotation:
                rotate(out, self.quant.rotation)
            if smoothing is not None:  # the host multiplies the input by it, which is the same thing
                out.mul_(smoothing.reshape(1, -1))

        return fill


class Scale(Plain):
    """Scales of any float type and shape, as the float32 scalar or column that the host needs."""

    def __init__(self, pieces: Sequence[tuple[Plain, int]], shape: Shape) -> None:
        self._pieces, self.shape, self.dtype = pieces, shape, "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        columns = [scale.read().float().reshape(-1, 1).expand(rows, 1) for scale, rows in self._pieces]
        return torch.cat(columns)[start:stop]


def stack(weights: Sequence[Weight]) -> Weight:
    """Fuse q, k and v, keeping their bytes where that can be done. Quantised ones get a scale for each row."""
    plain = [weight for weight in weights if isinstance(weight, Plain) and weight.dtype == weights[0].dtype]
    if len(plain) == len(weights):
        return PlainStack(plain)
    parts = [weight for weight in weights if isinstance(weight, Quantised) and weight.quant == weights[0].quant]
    if len(parts) < len(weights) or any(p.codec.scaling(p) == "block" or SMOOTHING in p.scales for p in parts):
        return ComputedStack(weights)
    data = PlainStack([part.data for part in parts])
    if not parts[0].scales:
        return parts[0].with_parts(data)
    # The three share one input, so the first one's input scale serves them all.
    return parts[0].with_parts(data, Scale([(part.scales[SCALE], part.rows) for part in parts], (data.rows, 1)))
