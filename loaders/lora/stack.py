"""One LoRA and how to apply it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..errors import WeightloomError
from ..files.sources import Source


@dataclass(frozen=True)
class Lora:
    source: Source
    strength: float = 1.0
    text_strength: float | None = None
    """For text-encoder modules. None means the same as `strength`."""
    block_weights: str = ""
    """Multipliers by block of the diffusion model, such as "0-9=0.5, llm_adapter=0"."""
    depth: int | None = None
    """How many blocks the Anima that it was trained on had. None guesses."""
    allow_unmatched: bool = False
    """Go on, with a warning, when some of its modules have no place in the model."""

    def __post_init__(self) -> None:
        if not (math.isfinite(self.strength) and math.isfinite(self.text_strength or 0)):
            raise WeightloomError(f"The strength of {self.source} is not a finite number. Use one such as 0.8.")

    def strength_for(self, *, text: bool) -> float:
        return self.text_strength if text and self.text_strength is not None else self.strength
