"""A file may hold a layer's change twice, fused and split or under two names. It must be applied once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import counted, first_few
from .maths import prepare, read_factors
from .update import Update

_COMPARED_ROWS = 32
_TOLERANCE = 0.02  # several roundings to bf16


def without_repeats(updates: Sequence[Update], report: Report) -> list[Update]:
    """The widest entry for each layer stays, provided that the others say the same."""
    kept: dict[str, list[Update]] = {}
    repeats: list[Update] = []
    for update in sorted(updates, key=lambda update: update.slot.start - update.slot.stop):
        slot, others = update.slot, kept.setdefault(update.slot.weight, [])
        overlapping = (
            other
            for other in others
            if other.module != update.module and slot.start < other.slot.stop and other.slot.start < slot.stop
        )
        if (other := next(overlapping, None)) is None:
            others.append(update)
        elif slot.start >= other.slot.start and slot.stop <= other.slot.stop and _agree(other, update):
            repeats.append(update)
        else:
            how = "two entries" if slot.shape == other.slot.shape else "both fused and split entries"
            raise WeightloomError(
                f"{update.source} has {how} for one layer, {first_few([other.module, update.module])}, "
                "and they differ. "
                "Export it again with only one of them."
            )
    if repeats:
        names = list(dict.fromkeys(update.module for update in repeats))
        report.note(
            f"{repeats[0].source} holds some layers twice, fused and split or under two names. They agree, so each was "
            f"applied once, leaving out {counted(len(names), 'layer')}: {first_few(names, 2)}."
        )
    dropped = set(map(id, repeats))
    return [update for update in updates if id(update) not in dropped]


def _agree(wide: Update, narrow: Update) -> bool:
    """Judged on the first, middle and last rows that they share."""
    count = min(_COMPARED_ROWS, narrow.slot.stop - narrow.slot.start)
    starts = (narrow.slot.start, (narrow.slot.start + narrow.slot.stop - count) // 2, narrow.slot.stop - count)
    first, second = (_change(update, starts, count) for update in (wide, narrow))
    return first.shape == second.shape and bool((first - second).norm() <= _TOLERANCE * first.norm())


def _change(update: Update, starts: Sequence[int], count: int) -> torch.Tensor:
    def stand_in(out: torch.Tensor, start: int) -> None:
        """Any weight will do for a DoRA or a rotation, if it is the same for both."""
        rows, columns = torch.arange(start, start + len(out))[:, None], torch.arange(out.shape[1])
        out.copy_(torch.sin(rows * 1.7 + columns * (rows % 7 + 0.3)) / 50)

    apply = prepare(replace(update, strength=1.0), read_factors(update), stand_in, torch.device("cpu"))
    changes = []
    for start in starts:
        before = torch.empty(count, update.slot.columns)
        stand_in(before, start)
        after = before.clone()
        apply(after, start - update.slot.start)
        changes.append(after - before)
    return torch.cat(changes)
