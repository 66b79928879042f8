"""The table of quantised formats."""

from __future__ import annotations

from ..core.weights import Quant
from .ggml import WRITABLE_GGML
from .mxfp8_nvfp4 import Mxfp8, Nvfp4
from .quantised import Codec, WritableCodec
from .scaled import Fp8, Int8, Scaled
from .w4a8 import W3A8, W4A4, W4A8, W5A8, W6A8

FP8 = Fp8()
# The first to recognise a layer has it. The writable ones are offered as precisions in this order.
CODECS: tuple[Codec, ...] = (
    Mxfp8(),
    Nvfp4(),
    W6A8(),
    W5A8(),
    W4A8(),
    W3A8(),
    W4A4(),
    FP8,
    Int8(),
    Scaled(),
    *WRITABLE_GGML,
)
WRITABLE = {codec.label: codec for codec in CODECS if isinstance(codec, WritableCodec)}


def codec_of(quant: Quant) -> Codec | None:
    """Return the codec of a quantised weight, or None for a GGUF type that we only read."""
    for codec in CODECS:
        if quant.label == codec.label_of(quant.rotation):
            return codec
    return None
