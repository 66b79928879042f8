"""The table of quantised formats."""

from __future__ import annotations

from .kitchen import Mxfp8, Nvfp4
from .nibbles import W4A4, W4A8, W6A8
from .quantised import Codec, WritableCodec
from .scaled import Fp8, Int8, Scaled

FP8 = Fp8()
# The first to recognise a layer has it. The writable ones are offered as precisions in this order.
CODECS: tuple[Codec, ...] = (Nvfp4(), Mxfp8(), W4A4(), W4A8(), W6A8(), FP8, Int8(), Scaled())
WRITABLE = {codec.label: codec for codec in CODECS if isinstance(codec, WritableCodec)}
