"""What a message adds for the command line. Someone who has only nodes does not see it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_are_shown = ContextVar("weightloom_hints_are_shown", default=True)


def hint(words: str) -> str:
    """Return a flag or a command in brackets, to follow the name of a node or an input. In a node, return nothing."""
    return f" ({words})" if _are_shown.get() else ""


@contextmanager
def without_hints() -> Iterator[None]:
    """Leave the hints out of the messages that are made meanwhile."""
    token = _are_shown.set(False)
    try:
        yield
    finally:
        _are_shown.reset(token)
