"""One LoRA and how to apply it."""

from __future__ import annotations

import os
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.numbers import MAX_BLOCKS, check_factor
from ..files.sources import Source

MAX_LORAS = 400


class OtherModel(Enum):
    """A LoRA file may change both a diffusion model and its text encoder. This says where the other one is."""

    ABSENT = auto()
    """Nowhere in this job. So a LoRA that changes nothing here is an error."""
    ELSEWHERE = auto()
    """Perhaps in another node or step. The report says which layers were left for it."""
    OUTSIDE_THE_REGION = auto()
    """The same, for LoRAs in a region, whose text encoder makes only that region's prompt."""
    SAME_REPORT = auto()
    """In this job, whose report covers both."""


@dataclass(frozen=True)
class Lora:
    """A LoRA file, with its strengths and options."""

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
    trigger_words: str | None = None
    """For the header of whatever it goes into. None takes those of its sidecar, or else of its own header."""

    def __post_init__(self) -> None:
        for strength in (self.strength, self.text_strength or 0):
            check_factor(strength, f"The strength of {self.source}")
        if self.depth is not None and not 0 <= self.depth <= MAX_BLOCKS:
            raise WeightloomError(
                f"The depth of {self.source} is past the limit of {MAX_BLOCKS:,} blocks. Leave it out."
            )

    def strength_for(self, *, text: bool) -> float:
        """The strength for text-encoder modules if `text`, or else for the diffusion model's."""
        if text and self.text_strength is not None:
            return self.text_strength
        return self.strength


def telling_apart(loras: Sequence[Lora]) -> list[str | None]:
    """What to call each LoRA that shares its file name with another. None where the file name will do."""
    paths = [Path(os.path.abspath(lora.source)).parts for lora in loras]
    labels: list[str | None] = []
    for position, path in enumerate(paths):
        namesakes = [other for other in paths if other[-1] == path[-1] and other != path]
        label = _shortest_unique_ending(path, namesakes)
        use_number = paths[: position + 1].count(path)
        if use_number > 1:
            labels.append(f"{label} (use {use_number})")
        elif namesakes:
            labels.append(label)
        else:
            labels.append(None)
    return labels


def _shortest_unique_ending(path: tuple[str, ...], others: Sequence[tuple[str, ...]]) -> str:
    """The file name, with as many of its folders as it takes to tell it from the other paths."""
    length = 1
    while any(other[-length:] == path[-length:] for other in others):
        length += 1
    return "/".join(path[-length:])


def check_count(loras: Sized) -> None:
    """Refuse more LoRAs than one job may have."""
    if len(loras) > MAX_LORAS:
        raise WeightloomError(
            f"The job has {len(loras):,} LoRAs, over the limit of {MAX_LORAS}. Bake some in first, then add the rest."
        )
