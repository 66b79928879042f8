"""Decide what each weight is stored as, for every sink. Whatever is already in the right form passes untouched."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.report import Report
from ..core.weights import Plain, Weight
from ..core.wording import counted
from .codecs import FP8, WRITABLE
from .precision import PLAIN, Precision
from .quantised import SMOOTHING, Encoded, Quantised, Runner, WritableCodec

if TYPE_CHECKING:
    import torch

CONVROT_GROUP = 256
_EXPANDED = (
    "{name} has {layers} with scales that {sink} cannot run; they were expanded to bf16. "
    "Precision fp8_scaled or int8 makes them small again."
)
_ROUNDED_AGAIN = (
    "{name} had {layers} already quantised, now rounded a second time. Start from the bf16 file for the best result."
)
_NOT_ROTATED = f"convrot does nothing for {{layers}} of {{name}}, whose width is no multiple of {CONVROT_GROUP}."
_KEPT_TOO_LATE = (
    "keep_layers names {layers} that {name} has only in quantised form, so they stay as they are. "
    "Start from the bf16 file."
)


@dataclass(frozen=True)
class Capabilities:
    """What a sink can hold."""

    name: str
    runner: Runner = Runner.NOBODY
    unscaled_fp8: bool = False
    stays_quantised: bool = False
    """Whether `keep` quantises a changed layer again, rather than leaving it in bf16."""
    beside_quantised: str | None = None
    """The type that all other layers must have when it quantises."""
    checks_values: bool = False
    """Whether even unchanged tensors are searched for NaN and infinity."""


@dataclass(frozen=True)
class Layer:
    """What the model, the sink and the user say about one weight."""

    quantisable: bool = False
    can_be_narrow: bool = False
    """Whether it may stay quantised if it comes that way."""
    kept: bool = False
    dtype: str | None = None
    """A type that it must have, whatever the precision."""


class Policy:
    def __init__(
        self,
        source: str,
        precision: Precision,
        sink: Capabilities,
        report: Report,
        *,
        device: torch.device | str = "cpu",
        masks: bool = False,
    ) -> None:
        from .rounding import Rounder

        precision.warn_of_idle_options(report)
        self.precision, self._sink, self._report = precision, sink, report
        self.rounder = Rounder(source, device, report, masks=masks)
        self._warnings: Counter[str] = Counter()

    def store(self, name: str, weight: Weight, layer: Layer) -> Encoded:
        stored = self._choose(name, weight, layer)
        if not self._sink.checks_values:
            return stored
        scales = {suffix: self.rounder.checked(name, scale) for suffix, scale in stored.scales.items()}
        return Encoded(self.rounder.checked(name, stored.data), stored.shape, scales, stored.quant)

    def report_choices(self) -> None:
        """Say what `store` has had to do since this was last called."""
        for message, count in self._warnings.items():
            layers = counted(count, "layer")
            self._report.warn(message.format(layers=layers, name=self.rounder.source, sink=self._sink.name))
        self._warnings.clear()

    def _cast(self, name: str, weight: Weight, dtype: str) -> Encoded:
        return Encoded(self.rounder.cast(name, weight, dtype))

    def _choose(self, name: str, weight: Weight, layer: Layer) -> Encoded:
        precision = self.precision
        if not weight.is_float:
            return self._cast(name, weight, weight.dtype)
        if dtype := layer.dtype or PLAIN.get(precision.name):
            return self._cast(name, weight, dtype)
        if isinstance(weight, Quantised):
            weight = weight.codec.simplified(weight)
        may_quantise = layer.quantisable and not layer.kept and len(weight.shape) == 2 and weight.numel > 0
        if precision.quantises and may_quantise:
            codec = WRITABLE[precision.name]
            return self._quantise(name, weight, layer, codec, self._rotation(weight, codec))
        if not weight.narrow:
            return self._cast(name, weight, (precision.quantises and self._sink.beside_quantised) or weight.dtype)
        if held := self._as_it_is(weight, layer):
            if layer.kept:
                self._warnings[_KEPT_TOO_LATE] += 1
            return held
        if isinstance(weight, Quantised):
            self._warnings[_EXPANDED] += 1
        elif may_quantise and self._sink.stays_quantised and weight.dtype != "U8" and not isinstance(weight, Plain):
            codec = WRITABLE.get(weight.quant.label, FP8) if weight.quant else FP8
            return self._quantise(
                name, weight, layer, codec, weight.quant.rotation if weight.quant and codec.can_rotate else 0
            )
        return self._cast(name, weight, "BF16")

    def _rotation(self, weight: Weight, codec: WritableCodec) -> int:
        if not (self.precision.convrot and codec.can_rotate):
            return 0
        if weight.columns % CONVROT_GROUP:
            self._warnings[_NOT_ROTATED] += 1
            return 0
        return CONVROT_GROUP

    def _as_it_is(self, weight: Weight, layer: Layer) -> Encoded | None:
        """A narrow weight's own bytes, if the sink can hold them."""
        if isinstance(weight, Plain):
            return Encoded(weight) if self._sink.unscaled_fp8 else None
        if not (isinstance(weight, Quantised) and layer.can_be_narrow and len(weight.shape) == 2):
            return None
        runners = weight.codec.runners(weight)
        if weight.quant.rotation or SMOOTHING in weight.scales:
            runners &= Runner.HOST
        return weight.encoded() if runners & self._sink.runner else None

    def _quantise(self, name: str, weight: Weight, layer: Layer, codec: WritableCodec, rotation: int) -> Encoded:
        quant = codec.quant(rotation)
        if isinstance(weight, Plain) and (adopted := codec.adopt(weight, self.rounder.source)):
            return adopted.encoded()
        is_in_form = isinstance(weight, Quantised) and weight.codec is codec and (weight.quant.rotation or not rotation)
        if is_in_form and (held := self._as_it_is(weight, layer)):
            return held
        if weight.narrow:
            self._warnings[_ROUNDED_AGAIN] += 1
        return self.rounder.quantise(name, weight, codec, quant)
