"""The limits on a file of tensors, whatever its format."""

from __future__ import annotations

from collections.abc import Collection

from ..core.errors import WeightloomError
from ..core.wording import first_few, size_text
from .stored import SourceFile

MAX_HEADER_BYTES = 32 * 10**6
MAX_TENSORS = 100_000
MAX_DIMENSIONS = 8
MAX_NAME_LENGTH = 1000


def refuse_if_short(file: SourceFile, end: int) -> None:
    if end > file.size:
        has, lists = size_text(file.size), size_text(end)
        if has == lists:
            has, lists = f"{file.size:,}", f"{end:,} bytes"
        raise WeightloomError(
            f"{file.name} is incomplete: it has {has} of the {lists} that its header lists. Download it again."
        )


def check_names(name: str, names: Collection[str]) -> None:
    if (count := len(names)) > MAX_TENSORS:
        raise WeightloomError(
            f"{name} lists {count:,} tensors, over the limit of {MAX_TENSORS:,}. Check that it is a model file."
        )
    if (longest := max(map(len, names), default=0)) > MAX_NAME_LENGTH:
        raise WeightloomError(
            f"{name} has a tensor name of {longest:,} characters, over the limit of {MAX_NAME_LENGTH:,}. "
            "Check that it is a model file."
        )
    if odd := [key for key in names if key == "__metadata__" or as_text(key) != key]:
        raise WeightloomError(
            f"{name} has a tensor name that no safetensors file can hold: {first_few(odd, 1)}. Rename it."
        )


def as_text(value: str) -> str:
    """JSON can spell half of a character pair, which is no text and which the safetensors library refuses."""
    return value.encode(errors="replace").decode()
