"""Decide what each weight is stored as, for every sink. Whatever is already in the right form passes untouched."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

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

# Warnings are counted by their text. `report_choices` fills in {layers}, {name} and {sink}.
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
    """Who will compute with its quantised layers."""
    unscaled_fp8: bool = False
    """Whether it takes a weight that was cast to FP8 with no scale."""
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
    """Whether keep_layers names it."""
    sensitivity: int = 0
    """How many steps finer a mix makes it."""
    may_pack: bool = True
    """Whether it may be stored with another shape than its own."""
    dtype: str | None = None
    """A type that it must have, whatever the precision."""


class _FormatChange(NamedTuple):
    """A change of format that precision `keep` could not avoid."""

    before: str
    after: str
    why: str


@dataclass
class _ChangeTotals:
    layers: int = 0
    bytes_before: int = 0
    bytes_after: int = 0


def format_of(weight: Described) -> str:
    """Return a weight's format as users know it."""
    if weight.quant is None:
        return dtypes.label(weight.dtype)
    if weight.dtype == "F8_E5M2":
        return f"{weight.quant.label} (e5m2)"
    return weight.quant.label


def _may_quantise(weight: Weight, layer: Layer) -> bool:
    return layer.quantisable and not layer.kept and len(weight.shape) == 2 and weight.numel > 0


def _runners_of(weight: Quantised) -> Runner:
    """Return who can compute with a weight as it is, given its rotation and smoothing as well as its format."""
    codec = weight.codec
    is_rotated = bool(weight.quant.rotation)
    is_smoothed = SMOOTHING in weight.scales
    if (is_rotated and not codec.can_rotate) or (is_smoothed and not codec.can_be_smoothed):
        return Runner.NOBODY  # the host would ignore that, and compute nonsense
    if is_rotated or is_smoothed:
        return codec.runners(weight) & Runner.HOST
    return codec.runners(weight)


def _is_in_format(weight: Weight, codec: WritableCodec, rotation: int) -> bool:
    """True if the weight is in that format already, and is rotated if it has to be."""
    if not isinstance(weight, Quantised) or weight.codec is not codec:
        return False
    return bool(weight.quant.rotation) or not rotation


def refuse_misfit(source: str, precision: Precision, sink: Capabilities) -> None:
    """Refuse a precision that the sink cannot run."""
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
    """Chooses how each weight of one model is stored, for one precision and one sink."""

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

        refuse_misfit(source, precision, sink)
        precision.warn_of_idle_options(report)
        self.precision = precision
        self._sink = sink
        self._report = report
        self.rounder = Rounder(source, device, report, masks=masks)
        self._warnings: Counter[str] = Counter()
        self._changes: dict[_FormatChange, _ChangeTotals] = {}

    def store(self, name: str, weight: Weight, layer: Layer) -> Encoded:
        """Return the weight as the sink will store it. Nothing is rounded until that is read."""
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
        for change, totals in self._changes.items():
            self._report.warn(
                f"Precision keep could not keep {counted(totals.layers, 'layer')} of {self.rounder.source} "
                f"as {change.before}, because {change.why}. "
                f"They are now {change.after}: {size_text(totals.bytes_after)}, from {size_text(totals.bytes_before)}. "
                "Choose a precision to decide for yourself."
            )
        self._changes.clear()

    def _note_change(self, weight: Weight, stored: Encoded) -> None:
        """Count a weight whose format `keep` could not keep."""
        if isinstance(weight, Quantised):
            return  # it was expanded, which has its own warning
        why = f"{self._sink.name} cannot hold that" if isinstance(weight, Plain) else "their values were changed"
        original: Described = weight
        while isinstance(original, Computed) and original.sources[0].shape == weight.shape:
            original = original.sources[0]
        change = _FormatChange(before=format_of(weight), after=format_of(stored), why=why)
        totals = self._changes.setdefault(change, _ChangeTotals())
        totals.layers += 1
        totals.bytes_before += original.nbytes
        totals.bytes_after += stored.nbytes

    def _cast(self, name: str, weight: Weight, dtype: str) -> Encoded:
        return Encoded(self.rounder.cast(name, weight, dtype))

    def _choose(self, name: str, weight: Weight, layer: Layer) -> Encoded:
        """Store a weight by the first rule that applies to it."""
        if not weight.is_float:
            return self._cast(name, weight, weight.dtype)

        required_dtype = layer.dtype or PLAIN.get(self.precision.name)
        if required_dtype:
            return self._cast(name, weight, required_dtype)

        if isinstance(weight, Quantised):
            weight = weight.codec.simplified(weight)
        if self.precision.quantises and _may_quantise(weight, layer):
            codec = self._choose_codec(weight, layer)
            if codec:
                return self._quantise(name, weight, layer, codec, self._choose_rotation(weight, codec))

        if weight.is_low_precision:
            return self._keep_low_precision(name, weight, layer)
        if self.precision.quantises and self._sink.dtype_of_the_rest:
            return self._cast(name, weight, self._sink.dtype_of_the_rest)
        return self._cast(name, weight, weight.dtype)

    def _keep_low_precision(self, name: str, weight: Weight, layer: Layer) -> Encoded:
        """Store a weight that came in low precision: as it is, or quantised again if it was changed, or as bf16."""
        unchanged = self._as_it_is(weight, layer)
        if unchanged:
            if layer.kept:
                self._warnings[_KEPT_TOO_LATE] += 1
            return unchanged

        if isinstance(weight, Quantised):
            self._warn_of_expansion()
            return self._cast(name, weight, "BF16")

        was_changed = not isinstance(weight, Plain)
        if was_changed and self._sink.stays_quantised and _may_quantise(weight, layer):
            codec = self._codec_again(weight)
            if codec:
                rotation = weight.quant.rotation if weight.quant and codec.can_rotate else 0
                return self._quantise(name, weight, layer, codec, rotation)
        return self._cast(name, weight, "BF16")

    def _warn_of_expansion(self) -> None:
        message = _EXPANDED
        if not self.precision.quantises:
            example = "q8_0" if self._sink.runner is Runner.GGUF else "fp8_scaled or int8"
            message += _SMALL_AGAIN.format(example=example)
        self._warnings[message] += 1

    def _codec_again(self, weight: Weight) -> WritableCodec | None:
        """Return the codec that `keep` uses for a low-precision weight that has been changed, if there is one."""
        codec = codec_of(weight.quant) if weight.quant else FP8
        writes_gguf = isinstance(codec, WritableCodec) and codec.runner is Runner.GGUF
        if self._sink.runner is Runner.GGUF and not writes_gguf:
            codec = WRITABLE["q8_0"]
        if isinstance(codec, WritableCodec) and codec.runner & self._sink.runner:
            return fitting(codec, weight.shape, may_pack=True)
        return None

    def _choose_codec(self, weight: Weight, layer: Layer) -> WritableCodec | None:
        """Return the precision's codec. If the layer cannot have that, warn, and return a finer one or None."""
        wanted = self.precision.codec(layer.sensitivity)
        codec = fitting(wanted, weight.shape, may_pack=layer.may_pack)
        if codec is wanted:
            return codec
        if fitting(wanted, weight.shape, may_pack=True) is wanted:
            why = "ComfyUI reads their shapes to tell what the model is"
        else:
            why = "their size does not fit it"
        instead = codec.label if codec else "high precision"
        self._warnings[_FINER.format(wanted=wanted.label, why=why, instead=instead)] += 1
        return codec

    def _choose_rotation(self, weight: Weight, codec: WritableCodec) -> int:
        """Return the convrot group size, or 0 for no rotation."""
        wants_rotation = codec.always_rotated or (self.precision.rotates and codec.can_rotate)
        if not wants_rotation:
            return 0
        if weight.columns % CONVROT_GROUP:
            self._warnings[_NOT_ROTATED] += 1
            return 0
        return CONVROT_GROUP

    def _as_it_is(self, weight: Weight, layer: Layer) -> Encoded | None:
        """Return a low-precision weight's own bytes, if the sink can hold them."""
        if isinstance(weight, Plain):
            return Encoded(weight) if self._sink.unscaled_fp8 else None
        if not (isinstance(weight, Quantised) and layer.can_be_narrow and len(weight.shape) == 2):
            return None
        if _runners_of(weight) & self._sink.runner:
            return weight.encoded()
        return None

    def _quantise(self, name: str, weight: Weight, layer: Layer, codec: WritableCodec, rotation: int) -> Encoded:
        stored = self._reuse_or_round(name, weight, layer, codec, rotation)
        if stored.quant and self.precision.uses_fp8_units:
            stored.quant = replace(stored.quant, full_precision=False)
        return stored

    def _reuse_or_round(self, name: str, weight: Weight, layer: Layer, codec: WritableCodec, rotation: int) -> Encoded:
        """Return the weight in the codec's format, with its own bytes if they are in that format already."""
        if isinstance(weight, Plain):
            adopted = codec.adopt(weight, self.rounder.source)
            if adopted:
                return adopted.encoded()
        if _is_in_format(weight, codec, rotation):
            unchanged = self._as_it_is(weight, layer)
            if unchanged:
                return unchanged
        if weight.is_low_precision:
            self._warnings[_ROUNDED_AGAIN] += 1
        return self.rounder.quantise(name, weight, codec, codec.quant(rotation))
