"""Decide what each weight is stored as, for every sink. Whatever is already in the right form passes untouched."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Computed, Described, Plain, Weight
from ..core.wording import counted, size_text
from .codecs import FP8, WRITABLE, codec_of
from .precision import PLAIN, Precision, fitting
from .quantised import SMOOTHING, Encoded, Quantised, Runner, WritableCodec
from .unreadable import refuse_unreadable

if TYPE_CHECKING:
    import torch

CONVROT_GROUP = 256
_EXPANDED = (
    "{name} has {layers} in a format, or with scales or a rotation, that {sink} cannot run; they were expanded to bf16."
)
_SMALL_AGAIN = " A quantised precision, such as {example}, makes them small again."
_FINER = "{{layers}} of {{name}} cannot be {wanted} because {why}, so they are finer: {instead}."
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
    dtype_of_the_rest: str | None = None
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
    sensitivity: int = 0
    """How many steps finer a mix makes it."""
    may_pack: bool = True
    """Whether it may be stored with another shape than its own."""
    dtype: str | None = None
    """A type that it must have, whatever the precision."""


def format_of(weight: Described) -> str:
    if weight.quant is None:
        return dtypes.label(weight.dtype)
    return weight.quant.label + " (e5m2)" * (weight.dtype == "F8_E5M2")


def _refuse_misfit(source: str, precision: Precision, sink: Capabilities) -> None:
    if not precision.quantises or precision.codec().runner & sink.runner:
        return
    if precision.is_gguf:
        raise WeightloomError(
            f"{precision.name} is for GGUF files, and {sink.name} cannot run it. Save {source} under a name that ends "
            "in .gguf and load that with ComfyUI-GGUF, or choose another precision."
        )
    remedy = "End the name with .safetensors" if sink.runner is Runner.GGUF else "Choose fp8_scaled or int8"
    raise WeightloomError(f"{source} cannot be {precision.name} in {sink.name}. {remedy}.")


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

        _refuse_misfit(source, precision, sink)
        precision.warn_of_idle_options(report)
        self.precision, self._sink, self._report = precision, sink, report
        self.rounder = Rounder(source, device, report, masks=masks)
        self._warnings: Counter[str] = Counter()
        self._changes: dict[tuple[str, str, str], list[int]] = {}

    def store(self, name: str, weight: Weight, layer: Layer) -> Encoded:
        refuse_unreadable({name: weight})
        stored = self._choose(name, weight, layer)
        if self.precision.name == "keep" and not layer.dtype and format_of(stored) != format_of(weight):
            self._note_change(weight, stored)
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
        for (before, after, why), (count, old_size, new_size) in self._changes.items():
            self._report.warn(
                f"Precision keep could not keep {counted(count, 'layer')} of {self.rounder.source} as {before}, "
                f"because {why}. They are now {after}: {size_text(new_size)}, from {size_text(old_size)}. "
                "Choose a precision to decide for yourself."
            )
        self._changes.clear()

    def _note_change(self, weight: Weight, stored: Encoded) -> None:
        if isinstance(weight, Quantised):
            return  # it was expanded, which has its own warning
        why = f"{self._sink.name} cannot hold that" if isinstance(weight, Plain) else "their values were changed"
        original: Described = weight
        while isinstance(original, Computed) and original.sources[0].shape == weight.shape:
            original = original.sources[0]
        totals = self._changes.setdefault((format_of(weight), format_of(stored), why), [0, 0, 0])
        for index, amount in enumerate((1, original.nbytes, stored.nbytes)):
            totals[index] += amount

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
        if precision.quantises and may_quantise and (codec := self._fitting(weight, layer)):
            return self._quantise(name, weight, layer, codec, self._rotation(weight, codec))
        if not weight.is_low_precision:
            return self._cast(name, weight, (precision.quantises and self._sink.dtype_of_the_rest) or weight.dtype)
        if held := self._as_it_is(weight, layer):
            if layer.kept:
                self._warnings[_KEPT_TOO_LATE] += 1
            return held
        if isinstance(weight, Quantised):
            example = "q8_0" if self._sink.runner is Runner.GGUF else "fp8_scaled or int8"
            self._warnings[_EXPANDED + _SMALL_AGAIN.format(example=example) * (not precision.quantises)] += 1
        elif may_quantise and self._sink.stays_quantised and not isinstance(weight, Plain):
            rotation = weight.quant.rotation if weight.quant else 0
            if codec := self._codec_again(weight):
                return self._quantise(name, weight, layer, codec, rotation if codec.can_rotate else 0)
        return self._cast(name, weight, "BF16")

    def _codec_again(self, weight: Weight) -> WritableCodec | None:
        """For `keep`, once a narrow weight has been changed."""
        codec = codec_of(weight.quant) if weight.quant else FP8
        if self._sink.runner is Runner.GGUF and not (isinstance(codec, WritableCodec) and codec.runner is Runner.GGUF):
            codec = WRITABLE["q8_0"]
        if isinstance(codec, WritableCodec) and codec.runner & self._sink.runner:
            return fitting(codec, weight.shape, may_pack=True)
        return None

    def _fitting(self, weight: Weight, layer: Layer) -> WritableCodec | None:
        wanted = self.precision.codec(layer.sensitivity)
        codec = fitting(wanted, weight.shape, may_pack=layer.may_pack)
        if codec is not wanted:
            fits = fitting(wanted, weight.shape, may_pack=True) is wanted
            why = "ComfyUI reads their shapes to tell what the model is" if fits else "their size does not fit it"
            instead = codec.label if codec else "high precision"
            self._warnings[_FINER.format(wanted=wanted.label, why=why, instead=instead)] += 1
        return codec

    def _rotation(self, weight: Weight, codec: WritableCodec) -> int:
        if not (codec.always_rotated or (self.precision.rotates and codec.can_rotate)):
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
        codec, is_smoothed = weight.codec, SMOOTHING in weight.scales
        if (weight.quant.rotation and not codec.can_rotate) or (is_smoothed and not codec.can_be_smoothed):
            return None  # the host would ignore that, and compute nonsense
        runners = codec.runners(weight)
        if weight.quant.rotation or is_smoothed:
            runners &= Runner.HOST
        return weight.encoded() if runners & self._sink.runner else None

    def _quantise(self, name: str, weight: Weight, layer: Layer, codec: WritableCodec, rotation: int) -> Encoded:
        stored = self._in_form(name, weight, layer, codec, rotation)
        if stored.quant and self.precision.uses_fp8_units:
            stored.quant = replace(stored.quant, full_precision=False)
        return stored

    def _in_form(self, name: str, weight: Weight, layer: Layer, codec: WritableCodec, rotation: int) -> Encoded:
        quant = codec.quant(rotation)
        if isinstance(weight, Plain) and (adopted := codec.adopt(weight, self.rounder.source)):
            return adopted.encoded()
        is_in_form = isinstance(weight, Quantised) and weight.codec is codec and (weight.quant.rotation or not rotation)
        if is_in_form and (held := self._as_it_is(weight, layer)):
            return held
        if weight.is_low_precision:
            self._warnings[_ROUNDED_AGAIN] += 1
        return self.rounder.quantise(name, weight, codec, quant)
