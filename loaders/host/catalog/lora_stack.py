"""LORA_STACK, the list of (name, model strength, clip strength) that other packs use too."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...core.errors import WeightloomError
from ...core.numbers import read_number
from ...core.report import Report
from ...recipe.lora import Lora, check_count
from .dropdowns import resolve

Stack = Sequence[Sequence[Any]]
_EMPTY_SLOTS = (None, "", "None")
"""The names that other packs give a slot with no LoRA in it."""


class LoraName(str):
    """A name that carries our extra options, so that they survive a pack that rebuilds the triples."""

    block_weights = ""
    depth: int | None = None
    allow_unmatched = False
    trigger_words: str | None = None


class _Entry(NamedTuple):
    name: str | None
    model_strength: float
    clip_strength: float


def loras_in(stack: Stack | None, report: Report, *, allow_unmatched: bool = False) -> tuple[Lora, ...]:
    """The LoRAs in a stack, with their files found. Empty slots and LoRAs of strength 0 are left out."""
    loras = []
    for entry in stack or ():
        name, model_strength, clip_strength = _read_entry(entry)
        if name in _EMPTY_SLOTS:
            continue
        if model_strength == clip_strength == 0:  # its file need not even exist
            report.note(f"{str(name)[:200]} has strength 0, so it was left out.")
            continue
        options = name if isinstance(name, LoraName) else LoraName()
        lora = Lora(
            resolve("lora", str(name)),
            strength=model_strength,
            text_strength=clip_strength,
            block_weights=options.block_weights,
            depth=options.depth,
            allow_unmatched=allow_unmatched or options.allow_unmatched,
            trigger_words=options.trigger_words,
        )
        loras.append(lora)
    check_count(loras)
    return tuple(loras)


def entries_on(stack: Stack) -> list[tuple[str, float, float]]:
    """The name and the two strengths of each LoRA in a stack that does anything."""
    entries = []
    for name, model_strength, clip_strength in map(_read_entry, stack):
        if name not in _EMPTY_SLOTS and (model_strength or clip_strength):
            entries.append((str(name), model_strength, clip_strength))
    return entries


def warn_of_repeats(earlier: Stack, added: Stack, report: Report) -> None:
    """Warn of each added LoRA that is in the stack already."""
    seen = {name.replace("\\", "/") for name, _, _ in entries_on(earlier)}
    for name, _, _ in entries_on(added):
        if name.replace("\\", "/") in seen:
            report.warn(f"{name} is on twice, so its strengths add up. Remove one, unless you mean that.")
        seen.add(name.replace("\\", "/"))


def _read_entry(entry: Sequence[Any]) -> _Entry:
    """Check one entry of a stack, which any pack may have made. One strength serves for both."""
    if isinstance(entry, list | tuple) and len(entry) >= 2 and isinstance(entry[0], str | None):
        with suppress(TypeError, ValueError, LookupError):
            model_strength = read_number(entry[1])
            clip_strength = read_number(entry[2]) if len(entry) > 2 else model_strength
            return _Entry(entry[0], model_strength, clip_strength)
    raise WeightloomError(
        f"The LoRA stack holds {str(entry)[:80]}, which is not a name and two strengths. Use the LoRAs node."
    )
