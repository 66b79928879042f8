"""A quantised weight is one entry that carries its own scales, so that no rename can part them."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.stacking import ComputedStack, PlainStack
from ..core.weights import Bytes, Described, Fill, Plain, Quant, Reading, Shape, Stored, Weight

if TYPE_CHECKING:
    import torch

    from .workspace import Rounding

SCALE = "weight_scale"
SMOOTHING = "pre_quant_scale"
MARKER = "comfy_quant"
Marker = Mapping[str, Any]
"""The JSON fields that describe how one layer is quantised."""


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


class ScaleLayout(NamedTuple):
    """The shape and type of a scale that an encoder fills in."""

    shape: Shape
    dtype: str


class Codec(ABC):
    """All that Weightloom knows about one quantised format. Each is a row of the table in codecs.py."""

    label: str
    """Its name as users know it."""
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
    """Whether the host applies a pre_quant_scale to its input."""
    runner = Runner.HOST
    """Who runs it as we write it."""
    needs = ""
    """What a file of it takes to run."""
    since = ""
    """The first ComfyUI that runs it, if that is a recent one."""

    @abstractmethod
    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        """Return the format's name, if these tensors are this codec's. Their types outrank the marker."""

    def usable_scales(self, data: Plain, scales: Mapping[str, Plain]) -> Mapping[str, Plain]:
        """Return the scales in the form that we hold and write. Raises ValueError if they do not fit."""
        return scales

    def shape(self, data: Plain) -> Shape:
        """Return the shape of the values that this data stands for."""
        return data.shape

    def label_of(self, rotation: int) -> str:
        """Return the label of a weight that has this convrot group size, or 0 for none."""
        return self.label

    def scaling(self, weight: Quantised) -> str:
        """Return what one scale covers, which decides whether the weight can be cut between rows.

        There is a scale for the whole `tensor`, for each `row`, `inside` each row, or by `block`, which cannot be cut.
        """
        return "block"

    def simplified(self, weight: Quantised) -> Quantised:
        """Return the same bytes, described so that more runners take them. It may read the scales."""
        return weight

    @abstractmethod
    def runners(self, weight: Quantised) -> Runner:
        """Return who can compute with this weight's data and scales as they are."""

    @abstractmethod
    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        """Return a function that fills in the values, before any rotation or smoothing is undone."""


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
        """Return the description of a weight that we write in this format."""

    def data_shape(self, weight: Weight) -> Shape:
        """Return the shape that the weight's encoded data is stored in."""
        return weight.shape

    def scales_of(self, weight: Weight) -> Mapping[str, ScaleLayout]:
        """Return the layout of each scale that `encode` fills in, by its suffix."""
        return {}

    @abstractmethod
    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield the data's rows in order, and fill in `scales`."""

    def adopt(self, weight: Plain, origin: str) -> Quantised | None:
        """Return an unscaled weight as a quantised one, if its bytes are in this format already."""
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
        self.data = data
        self.scales = dict(sorted(scales.items())) if scales else {}
        self.quant = quant
        self.shape = data.shape if shape is None else shape
        self.dtype = data.dtype
        self.sources = [data]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts("").values())

    def parts(self, name: str) -> dict[str, Stored]:
        """The tensors that stand for it in a file."""
        if self.quant is None:
            return {name: self.data}
        module = name.removesuffix("weight")
        scales = {module + suffix: scale for suffix, scale in self.scales.items()}
        return {name: self.data, **scales, module + MARKER: Bytes(_marker_bytes(self.quant))}


def _marker_bytes(quant: Quant) -> bytes:
    fields: dict[str, object] = {"format": quant.format}
    fields |= dict(quant.options)
    if quant.rotation and "convrot_groupsize" not in fields:
        fields |= {"convrot": True, "convrot_groupsize": quant.rotation}
    if quant.full_precision:
        fields["full_precision_matrix_mult"] = True
    return json.dumps(fields).encode()


class Quantised(Weight):
    """A quantised weight as a source holds it: its data and its scales. `origin` names the source."""

    quant: Quant

    def __init__(self, codec: Codec, data: Plain, scales: Mapping[str, Plain], quant: Quant, origin: str) -> None:
        self.codec = codec
        self.data = data
        self.scales = scales
        self.quant = quant
        self.origin = origin
        self.shape = codec.shape(data)
        self.dtype = data.dtype
        self.sources = [data]

    @property
    def nbytes(self) -> int:
        return self.encoded().nbytes

    def encoded(self) -> Encoded:
        """Return its own bytes, for a sink to store unchanged."""
        return Encoded(self.data, self.shape, self.scales, self.quant)

    def with_parts(self, data: Plain, scale: Plain | None = None) -> Quantised:
        """Return a weight of the same format with other data, and with another scale if one is given."""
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
        smoothing = None
        if SMOOTHING in self.scales:
            smoothing = self.scales[SMOOTHING].values(reading.device)

        def fill(out: torch.Tensor, start: int) -> None:
            decode(out, start)
            if self.quant.rotation:
                rotate(out, self.quant.rotation)
            if smoothing is not None:  # the host multiplies the input by it, which is the same thing
                out.mul_(smoothing.reshape(1, -1))

        return fill


class ScaledRows(NamedTuple):
    """A run of rows, and either one scale for them all or one for each."""

    scale: Plain
    rows: int


class Scale(Plain):
    """Scales of any float type and shape, as the float32 scalar or column that the host needs."""

    def __init__(self, runs: Sequence[ScaledRows], shape: Shape) -> None:
        self._runs = runs
        self.shape = shape
        self.dtype = "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        columns = [scale.read().float().reshape(-1, 1).expand(rows, 1) for scale, rows in self._runs]
        return torch.cat(columns)[start:stop]


def stack(weights: Sequence[Weight]) -> Weight:
    """Fuse q, k and v, keeping their bytes where that can be done. Quantised ones get a scale for each row."""
    plain = [weight for weight in weights if isinstance(weight, Plain) and weight.dtype == weights[0].dtype]
    if len(plain) == len(weights):
        return PlainStack(plain)
    quantised = [weight for weight in weights if isinstance(weight, Quantised) and weight.quant == weights[0].quant]
    if len(quantised) == len(weights) and all(map(_can_be_stacked, quantised)):
        return _stack_quantised(quantised)
    return ComputedStack(weights)


def _can_be_stacked(weight: Quantised) -> bool:
    return weight.codec.scaling(weight) != "block" and SMOOTHING not in weight.scales


def _stack_quantised(weights: Sequence[Quantised]) -> Quantised:
    first = weights[0]
    data = PlainStack([weight.data for weight in weights])
    if not first.scales:  # they are inside the data
        return first.with_parts(data)
    runs = [ScaledRows(weight.scales[SCALE], weight.rows) for weight in weights]
    # The three share one input, so the first one's input scale serves them all.
    return first.with_parts(data, Scale(runs, shape=(data.rows, 1)))
