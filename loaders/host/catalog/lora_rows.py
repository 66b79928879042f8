"""The rows of the LoRAs node, which it holds as one JSON text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...core.errors import WeightloomError
from ...core.numbers import MAX_BLOCKS, MAX_FACTOR, is_factor, read_number
from ...core.wording import first_few, size_text
from ...families.blocks import parse_weights
from ...files.container import parse_any_json
from ...recipe.lora import MAX_LORAS
from ...recipe.steps import LAST_STEP, StepRange
from .lora_stack import LoraName
from .lora_tags import find_lora

_MAX_LENGTH = 1_000_000
_EXAMPLE = '[{"name": "style.safetensors", "strength": 0.8}]'
_FIELDS = (
    *("name", "on", "strength", "strength_clip", "block_weights", "depth", "allow_unmatched", "trigger_words"),
    *StepRange._fields,
)
MARK = "weightloom_mark"
"""What the browser knows a node or a row by, so that its report and an axis of Compare can follow it."""


@dataclass(frozen=True)
class Row:
    """One LoRA of the node, with its settings."""

    name: LoraName
    on: bool
    strength: float
    strength_clip: float


def read_rows(text: str) -> list[Row]:
    """Parse and check the node's JSON text. It does not look for the files."""
    if len(text) > _MAX_LENGTH:
        raise WeightloomError(f"The list of LoRAs is over the limit of {size_text(_MAX_LENGTH)}. Use fewer rows.")
    try:
        entries = parse_any_json(text.lstrip("\ufeff").strip() or "[]")
        if not isinstance(entries, list):
            raise ValueError("it is not a JSON list")
    except ValueError as error:
        raise WeightloomError(f"The list of LoRAs cannot be read ({error}). It should look like {_EXAMPLE}.") from None
    if len(entries) > MAX_LORAS:
        raise WeightloomError(f"The list has {len(entries):,} LoRAs, over the limit of {MAX_LORAS}. Remove some.")
    rows = []
    for number, entry in enumerate(entries, 1):
        try:
            rows.append(_read_row(entry))
        except ValueError as error:
            raise WeightloomError(f"Row {number} of the LoRAs {error}.") from None
    return rows


def check_rows(text: str) -> None:
    """Raise if the rows cannot be read, or to name every row that is on and whose file is missing.

    A row that is off may name a file that is not here, as in a workflow from someone else.
    """
    problems = []
    for row in read_rows(text):
        try:
            if row.on:
                find_lora(row.name)
        except WeightloomError as error:
            problems.append(str(error))
    if problems:
        raise WeightloomError(" ".join(dict.fromkeys(problems)))


def _read_row(entry: object) -> Row:
    """One entry of the JSON list as a Row. Raises ValueError, worded to follow the row's number."""
    if not isinstance(entry, dict):
        raise ValueError(f"is not an object. The list should look like {_EXAMPLE}")
    unknown = [repr(key) for key in entry if key not in (*_FIELDS, MARK)]
    if unknown:
        raise ValueError(f"has {first_few(unknown)}, which means nothing here. Use {', '.join(_FIELDS)}")
    given = {key: value for key, value in entry.items() if value is not None}
    if not given.get("name"):
        raise ValueError("has no name. Give it the LoRA's file name")
    name = LoraName(
        _typed(given, "name", ""),
        block_weights=_typed(given, "block_weights", ""),
        allow_unmatched=_typed(given, "allow_unmatched", False),
        depth=_depth(given.get("depth", "auto")),
        trigger_words=_typed(given, "trigger_words", "") if "trigger_words" in given else None,
        steps=StepRange(
            _number(given, "start", 0.0),
            _number(given, "end", 1.0),
            _step(given, "start_at_step", 0),
            _step(given, "end_at_step", LAST_STEP),
        ),
    )
    is_on = _typed(given, "on", True)
    strength = _number(given, "strength", 1.0)
    strength_clip = _number(given, "strength_clip", strength)
    if is_on:
        name.steps.check(name)
        parse_weights(name.block_weights, f"block weights of {name[:200]}")  # only to check them
    return Row(name, on=is_on, strength=strength, strength_clip=strength_clip)


def _typed(given: dict[str, Any], key: str, default: Any) -> Any:
    """A field's value, which must have the same type as its default."""
    value = given.get(key, default)
    if type(value) is not type(default):
        wanted = "true or false" if isinstance(default, bool) else "text in quotes"
        raise ValueError(f"has {str(value)[:40]!r} for {key}. Use {wanted}")
    return value


def _number(given: dict[str, Any], key: str, default: float) -> float:
    value = given.get(key, default)
    number = _as_number(value)
    if number is None or not is_factor(number):
        raise ValueError(f"has {str(value)[:40]!r} for {key}. Use a number such as 0.8, within ±{MAX_FACTOR:,}")
    return number


def _step(given: dict[str, Any], key: str, default: int) -> int:
    value = given.get(key, default)
    number = _as_number(value)
    if number is None or not number.is_integer():
        raise ValueError(f"has {str(value)[:40]!r} for {key}. Use a whole number, such as 2")
    return int(number)


def _depth(value: object) -> int | None:
    """A number of blocks, or None for auto."""
    if value == "auto":
        return None
    depth = _as_number(value)
    if depth is None or not depth.is_integer() or not 0 < depth <= MAX_BLOCKS:
        raise ValueError(f"has {str(value)[:40]!r} for depth. Use auto, or a number of blocks such as 28")
    return int(depth)


def _as_number(value: object) -> float | None:
    """A JSON number, or text that spells one. None for anything else, true and false included."""
    if isinstance(value, bool):
        return None
    try:
        return read_number(value)
    except ValueError:
        return None
