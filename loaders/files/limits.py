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
MAX_CAUSE_LENGTH = 200
"""How much of another error's text a message quotes."""
_SIZE_LIMIT = 1 << 48


def is_valid_size(value: object) -> bool:
    """True if a value from a header can be the length of an axis or a position in a file. A bool cannot."""
    return type(value) is int and 0 <= value < _SIZE_LIMIT


def damaged_header(file: SourceFile, error: ValueError) -> WeightloomError:
    """Return the error to show for a header that could not be parsed."""
    cause = str(error)[:MAX_CAUSE_LENGTH]
    return WeightloomError(f"{file.name} has a damaged header ({cause}). Download it again.")


def refuse_if_short(file: SourceFile, end: int) -> None:
    """Refuse a file that stops before `end`, which is where its header says that the last tensor ends."""
    if end <= file.size:
        return
    actual = size_text(file.size)
    expected = size_text(end)
    if actual == expected:  # rounding hides the difference
        actual = f"{file.size:,}"
        expected = f"{end:,} bytes"
    raise WeightloomError(
        f"{file.name} is incomplete: it has {actual} of the {expected} that its header lists. Download it again."
    )


def check_names(file_name: str, tensor_names: Collection[str]) -> None:
    """Refuse too many tensors, a name that is too long, and a name that could not be saved."""
    count = len(tensor_names)
    if count > MAX_TENSORS:
        raise WeightloomError(
            f"{file_name} lists {count:,} tensors, over the limit of {MAX_TENSORS:,}. Check that it is a model file."
        )
    longest = max(map(len, tensor_names), default=0)
    if longest > MAX_NAME_LENGTH:
        raise WeightloomError(
            f"{file_name} has a tensor name of {longest:,} characters, over the limit of {MAX_NAME_LENGTH:,}. "
            "Check that it is a model file."
        )
    unsavable = [name for name in tensor_names if name == "__metadata__" or as_text(name) != name]
    if unsavable:
        raise WeightloomError(
            f"{file_name} has a tensor name that no safetensors file can hold: {first_few(unsavable, 1)}. Rename it."
        )


def as_text(value: str) -> str:
    """Replace each lone surrogate with "?". JSON can spell one, but it is no text and safetensors refuses it."""
    return value.encode(errors="replace").decode()
