"""The precisions that a user can ask for."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import WeightloomError

PLAIN = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}
QUANTISED = ("fp8_scaled", "int8")
PRECISIONS = ("keep", *PLAIN, *QUANTISED)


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
        return self.name in QUANTISED

    def as_recipe(self) -> dict[str, object]:
        recipe: dict[str, object] = {"precision": self.name}
        if self.quantises and self.keep_layers.strip():
            recipe["keep_layers"] = self.keep_layers.strip()
        if self.name == "int8" and self.convrot:
            recipe["convrot"] = True
        return recipe


KEEP = Precision()
