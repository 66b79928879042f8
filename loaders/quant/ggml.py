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

_LARGEST = 1e6  # their scales are fp16


class Ggml(Codec):
    formats: tuple[str, ...] = ()
    side_tensors: tuple[str, ...] = ()
    runner = Runner.GGUF
    needs = "ComfyUI-GGUF, on any GPU"

    def __init__(self, block_type: str, typical_error: float = 0.1) -> None:
        self.block_type, self.label, self.typical_error = block_type, block_type.lower(), typical_error

    def recognise(self, data: Plain, scales: Mapping[str, Plain], marker: Marker) -> str | None:
        return None  # its file says what it is

    def shape(self, data: Plain) -> Shape:
        values, size = block_sizes(self.block_type)
        return data.values_shape if data.block_type else (data.rows, data.columns // size * values)

    def scaling(self, weight: Quantised) -> str:
        return "inside" if len(weight.shape) == 2 and weight.data.rows == weight.rows else "block"

    def runners(self, weight: Quantised) -> Runner:
        return self.runner if self.scaling(weight) == "inside" else Runner.NOBODY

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
    dtype = "U8"

    def __init__(self, block_type: str, bits: float, typical_error: float) -> None:
        super().__init__(block_type, typical_error)
        self.bits = bits
        self.multiples, self.finer = ((1, 32), None) if block_type == "Q8_0" else ((1, 256), "q8_0")

    def quant(self, rotation: int) -> Quant:
        return Quant(self.block_type, self.label)

    def data_shape(self, weight: Weight) -> Shape:
        return (weight.rows, round(weight.columns * self.bits / 8))

    def encode(self, job: Rounding, scales: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        from ..core.kernels import pieces
        from .ggml_encoders import ENCODERS

        for values, peak in job.chunks():
            if peak > _LARGEST:
                raise WeightloomError(
                    f"{job.workspace.source} overflows {self.label} in {job.name}, which reaches {peak:.3g}. "
                    "Lower the strength, or name that layer in keep_layers."
                )
            for piece in pieces(values):
                data, original, restored = ENCODERS[self.block_type](piece)
                job.measure_blocks(original, restored)
                yield data.view(len(piece), -1)


WRITABLE_GGML = (
    WritableGgml("Q8_0", 8.5, 0.0054),
    WritableGgml("Q6_K", 6.5625, 0.018),
    WritableGgml("Q5_K", 5.5, 0.036),
    WritableGgml("Q4_K", 4.5, 0.071),
)


@cache
def _codec(block_type: str) -> Ggml:
    return next((codec for codec in WRITABLE_GGML if codec.block_type == block_type), None) or Ggml(block_type)


def from_blocks(data: Plain, origin: str) -> Quantised:
    codec = _codec(data.block_type)
    return Quantised(codec, data, {}, Quant(codec.block_type, codec.label), origin)


def is_ggml(weight: object) -> bool:
    return isinstance(weight, Quantised) and isinstance(weight.codec, Ggml)
