"""The precisions that a user can ask for."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Shape
from .codecs import WRITABLE
from .quantised import Runner, WritableCodec

PLAIN = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}
CONVROT = "int8_convrot"
# For each mix, the codec of most layers, of the more sensitive ones, and of the most sensitive.
_MIXES = {"q5_k_m": ("q5_k", "q6_k", "q6_k"), "q4_k_m": ("q4_k", "q5_k", "q6_k")}
_LISTED_FIRST = ("keep", *PLAIN, "fp8_scaled", "int8", CONVROT)
_OTHER_CODECS = [label for label in WRITABLE if label not in _LISTED_FIRST]
PRECISIONS = (*_LISTED_FIRST, *_OTHER_CODECS, *_MIXES)


@dataclass(frozen=True)
class Precision:
    """A precision by name, with the options that go with it."""

    name: str = "keep"
    keep_layers: str = ""
    """More layers to leave unquantised: blocks, ranges, groups or parts of names."""
    convrot: bool = False
    """Rotate groups of columns before rounding to int8."""
    fast_fp8: bool = False
    """Let ComfyUI round an FP8 layer's inputs too, and so use the GPU's FP8 units."""

    def __post_init__(self) -> None:
        if self.name not in PRECISIONS:
            raise WeightloomError(f"{self.name!r} is not a precision. Choose one of {', '.join(PRECISIONS)}.")

    @property
    def quantises(self) -> bool:
        return self.name != "keep" and self.name not in PLAIN

    @property
    def is_gguf(self) -> bool:
        return self.quantises and self.codec().runner is Runner.GGUF

    @property
    def rotates(self) -> bool:
        return self.name == CONVROT or (self.convrot and self.name == "int8")

    @property
    def uses_fp8_units(self) -> bool:
        return self.fast_fp8 and self.name == "fp8_scaled"

    def codec(self, sensitivity: int = 0) -> WritableCodec:
        """Return the codec of a precision that quantises. A mix gives a finer one to a more sensitive layer."""
        if self.name in _MIXES:
            return WRITABLE[_MIXES[self.name][sensitivity]]
        if self.name == CONVROT:
            return WRITABLE["int8"]
        return WRITABLE[self.name]

    def after(self, loaded_as: Precision | None) -> Precision:
        """Return what `keep` means for a model that a loader rounded: its precision, with the options of both."""
        if self.name != "keep" or loaded_as is None:
            return self
        keep_layers = []
        if loaded_as.quantises and loaded_as.keep_layers.strip():
            keep_layers.append(loaded_as.keep_layers.strip())
        if self.keep_layers.strip():
            keep_layers.append(self.keep_layers.strip())
        return Precision(
            name=loaded_as.name,
            keep_layers=", ".join(keep_layers),
            convrot=self.convrot or (loaded_as.convrot and loaded_as.rotates),
            fast_fp8=self.fast_fp8 or loaded_as.uses_fp8_units,
        )

    def idle_options(self) -> dict[str, str]:
        """Return each option that is set but does nothing with this precision, and what to do about it."""
        idle = {}
        if self.keep_layers.strip() and not self.quantises:
            idle["keep_layers"] = "Choose fp8_scaled or int8, or clear it."
        if self.convrot and not self.rotates:
            idle["convrot"] = "Choose int8, or turn it off."
        if self.fast_fp8 and not self.uses_fp8_units:
            idle["fast_fp8"] = "Choose fp8_scaled, or turn it off."
        return idle

    def warn_of_idle_options(self, report: Report) -> None:
        for option, remedy in self.idle_options().items():
            report.warn(f"{option} does nothing with precision {self.name}. {remedy}")

    def as_recipe(self) -> dict[str, object]:
        """Return its fields for a recipe, without the options that do nothing."""
        recipe: dict[str, object] = {"precision": self.name}
        if self.quantises and self.keep_layers.strip():
            recipe["keep_layers"] = self.keep_layers.strip()
        if self.rotates and self.name != CONVROT:
            recipe["convrot"] = True
        if self.uses_fp8_units:
            recipe["fast_fp8"] = True
        return recipe


def fitting(codec: WritableCodec, shape: Shape, *, may_pack: bool) -> WritableCodec | None:
    """Return that codec, or the next finer one that takes a matrix of this shape, or None if none does."""
    hides_shape = codec.bits < 8 and codec.runner is not Runner.GGUF  # a GGUF file records the true shape
    if (may_pack or not hides_shape) and _is_multiple(shape, codec.multiples):
        return codec
    if codec.finer:
        return fitting(WRITABLE[codec.finer], shape, may_pack=may_pack)
    return None


def _is_multiple(shape: Shape, multiples: Shape) -> bool:
    return all(size % multiple == 0 for size, multiple in zip(shape, multiples, strict=True))


KEEP = Precision()
RUNNABLE = tuple(name for name in PRECISIONS if not Precision(name).is_gguf)
"""Those that a loader offers."""
