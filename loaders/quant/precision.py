"""The precisions that a user can ask for."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.report import Report
from .codecs import WRITABLE

PLAIN = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}
PRECISIONS = ("keep", *PLAIN, *WRITABLE)


@dataclass(frozen=True)
class Precision:
    name: str = "keep"
    keep_layers: str = ""
    """More layers to leave unquantised: blocks, ranges, groups or parts of names."""
    convrot: bool = False
    """Rotate groups of columns before rounding to int8."""

    def __post_init__(self) -> None:
        if self.name not in PRECISIONS:
            raise WeightloomError(f"{self.name!r} is not a precision. Choose one of {', '.join(PRECISIONS)}.")

    @property
    def quantises(self) -> bool:
        return self.name in WRITABLE

    @property
    def rotates(self) -> bool:
        return self.convrot and self.quantises and WRITABLE[self.name].can_rotate

    def after(self, loaded_as: Precision | None) -> Precision:
        """What `keep` means for a model that a loader rounded. This one's options are added to the loader's."""
        if self.name != "keep" or loaded_as is None:
            return self
        layers = ", ".join(
            filter(None, (loaded_as.keep_layers.strip() * loaded_as.quantises, self.keep_layers.strip()))
        )
        return Precision(loaded_as.name, layers, self.convrot or loaded_as.rotates)

    def warn_of_idle_options(self, report: Report) -> None:
        if self.keep_layers.strip() and not self.quantises:
            report.warn(f"keep_layers does nothing with precision {self.name}. Choose fp8_scaled or int8, or clear it.")
        if self.convrot and not self.rotates:
            report.warn(f"convrot does nothing with precision {self.name}. Choose int8, or turn it off.")

    def as_recipe(self) -> dict[str, object]:
        recipe: dict[str, object] = {"precision": self.name}
        if self.quantises and self.keep_layers.strip():
            recipe["keep_layers"] = self.keep_layers.strip()
        if self.rotates:
            recipe["convrot"] = True
        return recipe


KEEP = Precision()
