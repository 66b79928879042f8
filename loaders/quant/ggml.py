"""GGUF's types, whose blocks hold their own scales. The gguf package decodes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.weights import Fill, InMemory, Plain, Quant, Shape, Weight, fill_for
from ..files.gguf_reading import block_sizes
from .quantised import Codec, Marker, Quantised, Runner, WritableCodec

if TYPE_CHECKING:
    import torch

    from .workspace import Rounding

_LARGEST_VALUE = 1e6  # their scales are fp16


class Ggml(Codec):
    """A GGUF type that we can read."""

    formats: tuple[str, ...] = ()
    side_tensors: tuple[str, ...] = ()
    runner = Runner.GGUF
    needs = "ComfyUI-GGUF, on any GPU"

    def __init__(self, block_type: str, typical_error: float = 0.1) -> None:
        self.block_type = block_type
        self.label = block_type.lower()
        self.typical_error = typical_error

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return None  # its file says what it is

    def shape(self, data: Plain) -> Shape:
        block_values, block_bytes = block_sizes(self.block_type)
        if data.block_type:
            return data.values_shape
        return (data.rows, data.columns // block_bytes * block_values)

    def scaling(self, weight: Quantised) -> str:
        if len(weight.shape) == 2 and weight.data.rows == weight.rows:
            return "inside"
        return "block"

    def runners(self, weight: Quantised) -> Runner:
        if self.scaling(weight) == "inside":
            return self.runner
        return Runner.NOBODY

    def decoder(self, weight: Quantised, device: torch.device) -> Fill:
        import gguf
        import numpy
        import torch

        def decoded(start: int, stop: int) -> torch.Tensor:
            with numpy.errstate(all="ignore"):  # NaN is reported where it is rounded
                packed = weight.data.raw(start, stop).numpy()
                return torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType[self.block_type]))

        if weight.data.rows != weight.rows:  # its blocks run across its rows
            return fill_for(InMemory(decoded(0, 1).view(weight.shape)), device)

        def fill(out: torch.Tensor, start: int) -> None:
            out.copy_(decoded(start, start + len(out)))

        return fill


class WritableGgml(Ggml, WritableCodec):
    """A GGUF type that has an encoder in ggml_encoders.py."""

    dtype = "U8"

    def __init__(self, block_type: str, *, block: int, bits: float, typical_error: float, finer: str | None) -> None:
        super().__init__(block_type, typical_error)
        self.multiples = (1, block)
        self.bits = bits
        self.finer = finer

    def quant(self, rotation: int) -> Quant:
        return Quant(self.block_type, self.label)

    def data_shape(self, weight: Weight) -> Shape:
        return (weight.rows, round(weight.columns * self.bits / 8))

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from ..core.kernels import pieces
        from .ggml_encoders import ENCODERS

        for values, peak in job.chunks():
            if peak > _LARGEST_VALUE:
                raise WeightloomError(
                    f"{job.workspace.source} overflows {self.label} in {job.name}, which reaches {peak:.3g}. "
                    "Lower the strength, or name that layer in keep_layers."
                )
            for piece in pieces(values):
                data, original, restored = ENCODERS[self.block_type](piece)
                job.measure_blocks(original, restored)
                yield data.view(len(piece), -1)


WRITABLE_GGML = (
    WritableGgml("Q8_0", block=32, bits=8.5, typical_error=0.0054, finer=None),
    WritableGgml("Q6_K", block=256, bits=6.5625, typical_error=0.018, finer="q8_0"),
    WritableGgml("Q5_K", block=256, bits=5.5, typical_error=0.036, finer="q8_0"),
    WritableGgml("Q4_K", block=256, bits=4.5, typical_error=0.071, finer="q8_0"),
)


@cache
def _codec(block_type: str) -> Ggml:
    for codec in WRITABLE_GGML:
        if codec.block_type == block_type:
            return codec
    return Ggml(block_type)


def from_blocks(data: Plain, origin: str) -> Quantised:
    """Return a GGUF file's tensor of blocks as a quantised weight."""
    codec = _codec(data.block_type)
    return Quantised(codec, data, scales={}, quant=Quant(codec.block_type, codec.label), origin=origin)


def is_ggml(weight: object) -> bool:
    """True for a weight in one of GGUF's quantised types."""
    return isinstance(weight, Quantised) and isinstance(weight.codec, Ggml)
