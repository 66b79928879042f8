"""Numbers as people type them. Every strength, ratio, weight and count that arrives as text is read here."""

from __future__ import annotations

import re
import unicodedata

from .errors import WeightloomError

MAX_FACTOR = 1_000_000
MAX_BLOCKS = 1000
DASHES = dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
"""Typographic hyphens, dashes and the minus sign, for `str.maketrans`."""
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_MAX_LENGTH = 100


def read_number(value: object) -> float:
    """Return a number, or the text of one, as a float. Raises ValueError for anything else.

    Text may have full-width digits and typographic minus signs. 1_0, nan and inf are refused.
    """
    if not isinstance(value, str):
        try:
            return float(value)  # type: ignore[arg-type]
        except (TypeError, OverflowError):
            raise ValueError("not a number") from None
    return float(_plain(value))


def read_whole_number(value: object) -> int:
    """The same for a whole number. It keeps every digit of one that is too large for a float, such as a seed."""
    if isinstance(value, int):
        return value
    if isinstance(value, str) and _plain(value).lstrip("+-").isdigit():
        return int(_plain(value))
    number = read_number(value)
    if not number.is_integer():
        raise ValueError("not a whole number")
    return int(number)


def _plain(typed: str) -> str:
    """The text of a number, in ASCII."""
    text = unicodedata.normalize("NFKC", typed).translate(str.maketrans(DASHES)).strip()
    if len(text) > _MAX_LENGTH or not _NUMBER.fullmatch(text):
        raise ValueError("not a number")
    return text


def is_factor(value: float) -> bool:
    """True if the value is small enough to be a strength, ratio or weight. NaN is not."""
    return abs(value) <= MAX_FACTOR


def check_factor(value: float, what: str) -> None:
    """Refuse a value that fails `is_factor`. `what` names it in the message."""
    if not is_factor(value):
        raise WeightloomError(
            f"{what} is not a finite number within the limit of ±{MAX_FACTOR:,}. Use one such as 0.8."
        )
