"""How a new LoRA is made."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..files.stored import SourceFile
from .lora import Lora
from .tree import Provenance, Recipe, files_in, sources_in

MAX_RANK = 16384
DEFAULT_RANK = 32
"""For an extraction with no size limit."""
NAMES = ("comfyui", "kohya", "diffusers", "source")
"""The ways to name a new LoRA's tensors. The first is the default."""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(?P<number>.{1,100}?) *(?P<unit>[kmg]i?)?b?")
_TOO_MANY_BYTES = 1e15


@dataclass(frozen=True)
class LoraFormat:
    """The limits on a new LoRA, and how its tensors are named."""

    rank: int = 0
    """The most that any layer gets. 0 is no limit."""
    max_bytes: int = 0
    diffs: bool = True
    """Whether changes to norms, biases and embedding tables go in."""
    names: str = NAMES[0]
    header_bytes: int = 0
    """The part of `max_bytes` that is left for the header's fields. With 0, it is measured."""

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or not 0 <= self.rank <= MAX_RANK:
            raise WeightloomError(f"The rank is not a whole number from 0 to {MAX_RANK:,}. Use one such as 32.")
        if self.names not in NAMES:
            raise WeightloomError(f"{str(self.names)[:40]!r} is not a choice of names. Choose {', '.join(NAMES)}.")


def read_size(size: int | float | str | None) -> int:
    """Bytes, from a number of them or from text such as 50MB. 0 is no limit."""
    text = unicodedata.normalize("NFKC", str(size or 0)).strip().lower()
    byte_count = _bytes_in(text)
    if byte_count is None or not (byte_count == 0 or 1 <= byte_count < _TOO_MANY_BYTES):
        raise WeightloomError(f"{text[:40]!r} is not a size. Write it like 50MB.")
    return int(byte_count)


def _bytes_in(text: str) -> float | None:
    """The number times its unit. None if the text is not of that form."""
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    try:
        return read_number(match["number"]) * _UNITS[match["unit"] or ""]
    except ValueError:
        return None


@dataclass(frozen=True)
class Stacked:
    """The recipe of a LoRA that combines a stack of others."""

    format: LoraFormat
    loras: tuple[Lora, ...]
    read: tuple[Provenance, ...] = ()
    model: Recipe | None = None
    text_encoder: Recipe | None = None

    def files(self) -> list[SourceFile]:
        """The files of the LoRAs, then those of the base models."""
        files: list[SourceFile] = []
        for provenance in self.read:
            files += provenance.files
        for base in self.models():
            files += files_in(base)
        return files

    def inputs(self) -> list[Provenance]:
        """The sources that the new LoRA stands in for."""
        return list(self.read)

    def models(self) -> list[Recipe]:
        """The base models that were given."""
        return [base for base in (self.model, self.text_encoder) if base]


@dataclass(frozen=True)
class Extracted:
    """The recipe of a LoRA that is the difference between tuned models and their bases."""

    format: LoraFormat
    pairs: tuple[tuple[Recipe, Recipe], ...]
    """Each tuned model, and its base."""

    def files(self) -> list[SourceFile]:
        """The files of all the models."""
        files: list[SourceFile] = []
        for model in self.models():
            files += files_in(model)
        return files

    def inputs(self) -> list[Provenance]:
        """The sources that the new LoRA stands in for: the tuned models'."""
        return [source for tuned, _ in self.pairs for source in sources_in(tuned)]

    def models(self) -> list[Recipe]:
        """Each tuned model, followed by its base."""
        models: list[Recipe] = []
        for pair in self.pairs:
            models += pair
        return models
