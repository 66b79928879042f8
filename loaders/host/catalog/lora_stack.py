"""LORA_STACK, the list of (name, model strength, clip strength) that other packs use too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.errors import WeightloomError
from ...core.numbers import read_number
from ...core.report import Report
from ...recipe.lora import Lora, check_count
from .dropdowns import resolve

Stack = Sequence[Sequence[Any]]


class LoraName(str):
    """A name that carries our extra options, so that they survive a pack that rebuilds the triples."""

    block_weights = ""
    depth: int | None = None
    allow_unmatched = False


def loras_in(stack: Stack | None, report: Report, *, allow_unmatched: bool = False) -> tuple[Lora, ...]:
    loras = []
    for entry in stack or ():
        try:
            name, model, clip = entry[0], read_number(entry[1]), read_number(entry[2 if len(entry) > 2 else 1])
            if not isinstance(entry, list | tuple) or not isinstance(name, str | None):
                raise TypeError
        except (TypeError, ValueError, LookupError):
            raise WeightloomError(
                f"The LoRA stack holds {str(entry)[:80]}, which is not a name and two strengths. Use the LoRAs node."
            ) from None
        if name in (None, "", "None"):  # how other packs mark an empty slot
            continue
        if model == clip == 0:  # which need not even exist
            report.note(f"{str(name)[:200]} has strength 0, so it was left out.")
            continue
        options = name if isinstance(name, LoraName) else LoraName()
        lenient = allow_unmatched or options.allow_unmatched
        loras.append(Lora(resolve("lora", str(name)), model, clip, options.block_weights, options.depth, lenient))
    check_count(loras)
    return tuple(loras)
