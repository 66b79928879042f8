"""The only exceptions that a user should ever see."""

from __future__ import annotations

from .wording import one_line


class WeightloomError(Exception):
    """A refused input. The message names the file, the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(one_line(message))


SEE_ITS_PAGE = "The page that it came from should say which node loads it."


class OtherKindError(WeightloomError):
    """A sound file that our loaders do not take. Inside ComfyUI, the host is asked whether one of its own does."""

    def __init__(self, cause: str, remedy: str = SEE_ITS_PAGE) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause = cause
        self.remedy = remedy
