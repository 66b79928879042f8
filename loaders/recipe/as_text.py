"""A recipe as an indented tree, for people. It may come from any file, so no field is taken for granted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_MOST_LINES, _MOST_LEVELS = 80, 12
_HOLDS_STEPS = (
    *("model", "a", "b", "c", "models", "base", "text_encoder", "vae", "llm_adapter"),
    *("loras", "stack", "extract", "tuned", "repack", "made_from"),
)
_SHOWN_OTHERWISE = ("source", "merge", "files", "format_version", "credit", "card", "licence", "tokenizer", "config")
_ROLES = {"loras": "LoRA", "stack": "LoRA", "models": "model", "extract": "difference", "repack": "part"}


def recipe_lines(recipe: Mapping[str, Any]) -> list[str]:
    lines = list(_lines("Recipe", recipe, 0))
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], f"And {len(lines) - _MOST_LINES} more steps."]


def _lines(role: str, step: Any, level: int) -> Iterator[str]:
    indent = "  " * level
    if not isinstance(step, dict) or level > _MOST_LEVELS:
        yield f"{indent}{role}: {step[:80] if isinstance(step, str) else '...'}"
        return
    yield f"{indent}{role}: {', '.join(_facts(step))}"
    for key in filter(step.__contains__, _HOLDS_STEPS):
        for inner in step[key] if isinstance(step[key], list) else [step[key]]:
            yield from _lines(_ROLES.get(key, key.replace("_", " ")), inner, level + 1)


def _facts(step: Mapping[str, Any]) -> Iterator[str]:
    if "merge" in step:
        yield f"merge by {str(step['merge'])[:40]}"
    if "source" in step:
        yield str(step["source"])[:160]
    if isinstance(credit := step.get("credit"), dict):
        yield " by ".join(str(credit[key])[:80] for key in ("title", "author") if key in credit)
    for key, value in step.items():
        if key not in (*_HOLDS_STEPS, *_SHOWN_OTHERWISE) and value not in ("", None):
            yield f"{key[:40].replace('_', ' ')} {str(value)[:80]}"
