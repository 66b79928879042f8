"""How a new LoRA is made."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..files.stored import SourceFile
from .lora import Lora
from .tree import Provenance, Recipe, files_in

MAX_RANK = 16384
DEFAULT_RANK = 32
"""For an extraction with no size limit."""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class LoraSize:
    rank: int = 0
    """The most that any layer gets. 0 is no limit."""
    max_bytes: int = 0
    diffs: bool = True
    """Whether changes to norms, biases and embedding tables go in."""

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or not 0 <= self.rank <= MAX_RANK:
            raise WeightloomError(f"The rank is not a whole number from 0 to {MAX_RANK:,}. Use one such as 32.")


def read_size(size: int | float | str | None) -> int:
    """Bytes, from a number of them or from text such as 50MB. 0 is no limit."""
    text = unicodedata.normalize("NFKC", str(size or 0)).strip().lower()
    match = re.fullmatch(r"(.{1,100}?) *([kmg]i?)?b?", text)
    try:
        number = read_number(match[1]) * _UNITS[match[2] or ""] if match else -1
    except ValueError:
        number = -1
    if not (number == 0 or 1 <= number < 1e15):
        raise WeightloomError(f"{text[:40]!r} is not a size. Write it like 50MB.")
    return int(number)


@dataclass(frozen=True)
class Stacked:
    size: LoraSize
    loras: tuple[Lora, ...]
    read: tuple[Provenance, ...] = ()
    model: Recipe | None = None
    text_encoder: Recipe | None = None

    def files(self) -> list[SourceFile]:
        bases = (file for base in self.models() for file in files_in(base))
        return [*(file for read in self.read for file in read.files), *bases]

    def models(self) -> list[Recipe]:
        return [base for base in (self.model, self.text_encoder) if base]


@dataclass(frozen=True)
class Extracted:
    size: LoraSize
    pairs: tuple[tuple[Recipe, Recipe], ...]
    """Each tuned model, and its base."""

    def files(self) -> list[SourceFile]:
        return [file for recipe in self.models() for file in files_in(recipe)]

    def models(self) -> list[Recipe]:
        return [recipe for pair in self.pairs for recipe in pair]
