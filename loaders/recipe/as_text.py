"""A recipe as an indented tree, for people. It may come from any file, so no field is taken for granted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .metadata import RESULT_HASH

_MAX_LINES = 80
_MAX_LEVELS = 12
# Text from a file is cut to these lengths.
_KEY_LENGTH = 40
_VALUE_LENGTH = 80
_SOURCE_LENGTH = 160
# The keys that hold further steps, in the order that they are shown.
_HOLDS_STEPS = (
    *("model", "a", "b", "c", "models", "base", "text_encoder", "vae", "llm_adapter"),
    *("loras", "stack", "extract", "tuned", "repack", "made_from"),
)
# The keys that are shown in words of their own, or not at all.
_SPECIAL_KEYS = (
    *("source", "merge", "files", "format_version", "credit", "card", "licence", "tokenizer", "config"),
    RESULT_HASH,
)
# What to call a step, where the key that holds it will not do.
_ROLES = {"loras": "LoRA", "stack": "LoRA", "models": "model", "extract": "difference", "repack": "part"}


def recipe_lines(recipe: Mapping[str, Any]) -> list[str]:
    """One indented line for each step of a recipe's JSON. A long recipe is cut short."""
    lines = list(_lines("Recipe", recipe, level=0))
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[:_MAX_LINES], f"And {len(lines) - _MAX_LINES} more steps."]


def _lines(role: str, step: Any, level: int) -> Iterator[str]:
    """A step's own line, then those of the steps inside it."""
    indent = "  " * level
    if isinstance(step, str):
        yield f"{indent}{role}: {step[:_VALUE_LENGTH]}"
        return
    if not isinstance(step, dict) or level > _MAX_LEVELS:
        yield f"{indent}{role}: ..."
        return
    yield f"{indent}{role}: {', '.join(_facts(step))}"
    for key in _HOLDS_STEPS:
        if key not in step:
            continue
        inner_role = _ROLES.get(key, key.replace("_", " "))
        inner_steps = step[key] if isinstance(step[key], list) else [step[key]]
        for inner_step in inner_steps:
            yield from _lines(inner_role, inner_step, level + 1)


def _facts(step: Mapping[str, Any]) -> Iterator[str]:
    """The phrases on a step's own line."""
    if "merge" in step:
        yield f"merge by {str(step['merge'])[:_KEY_LENGTH]}"
    if "source" in step:
        yield str(step["source"])[:_SOURCE_LENGTH]
    credit = step.get("credit")
    if isinstance(credit, dict):
        yield " by ".join(str(credit[key])[:_VALUE_LENGTH] for key in ("title", "author") if key in credit)
    for key, value in step.items():
        if key in _HOLDS_STEPS or key in _SPECIAL_KEYS or value in ("", None):
            continue
        yield f"{key[:_KEY_LENGTH].replace('_', ' ')} {str(value)[:_VALUE_LENGTH]}"
