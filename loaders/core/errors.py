"""The one exception that a user should ever see."""

from __future__ import annotations

from .wording import one_line


class WeightloomError(Exception):
    """A refused input. The message names the file, the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(one_line(message))
