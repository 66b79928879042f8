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
    """The updates without those that repeat another. The widest entry for each layer stays, if the others agree."""
    distinct_by_weight: dict[str, list[Update]] = {}
    repeats: list[Update] = []
    widest_first = sorted(updates, key=lambda update: -update.slot.rows)
    for update in widest_first:
        distinct = distinct_by_weight.setdefault(update.slot.weight, [])
        wider = _first_overlapping(update, distinct)
        if wider is None:
            distinct.append(update)
        elif _is_repeat_of(wider, update):
            repeats.append(update)
        else:
            raise _entries_differ(wider, update)
    if repeats:
        _note_repeats(repeats, report)
    repeat_ids = {id(update) for update in repeats}
    return [update for update in updates if id(update) not in repeat_ids]


def _first_overlapping(update: Update, others: Sequence[Update]) -> Update | None:
    """The first update of another module that changes any of the same rows."""
    slot = update.slot
    for other in others:
        if other.module != update.module and slot.start < other.slot.stop and other.slot.start < slot.stop:
            return other
    return None


def _entries_differ(wider: Update, update: Update) -> WeightloomError:
    entries = "both fused and split entries"
    if update.slot.shape == wider.slot.shape:
        entries = "two entries"
    return WeightloomError(
        f"{update.source} has {entries} for one layer, {first_few([wider.module, update.module])}, and they differ. "
        "Export it again with only one of them."
    )


def _note_repeats(repeats: Sequence[Update], report: Report) -> None:
    names = list(dict.fromkeys(update.module for update in repeats))
    report.note(
        f"{repeats[0].source} holds some layers twice, fused and split or under two names. They agree, so each was "
        f"applied once, leaving out {counted(len(names), 'layer')}: {first_few(names, 2)}."
    )


def _is_repeat_of(wider: Update, update: Update) -> bool:
    """Whether an update lies within a wider one and makes the same change to its first, middle and last rows."""
    slot = update.slot
    if slot.start < wider.slot.start or slot.stop > wider.slot.stop:
        return False
    count = min(_COMPARED_ROWS, slot.rows)
    last = slot.stop - count
    middle = (slot.start + last) // 2
    starts = (slot.start, middle, last)
    expected = _sampled_change(wider, starts, count)
    actual = _sampled_change(update, starts, count)
    if expected.shape != actual.shape:
        return False
    return bool((expected - actual).norm() <= _TOLERANCE * expected.norm())


def _fill_stand_in(out: torch.Tensor, start: int) -> None:
    """Fill in rows of an arbitrary weight. Any will do for a DoRA or a rotation, if it is the same for both updates."""
    rows = torch.arange(start, start + len(out))[:, None]
    columns = torch.arange(out.shape[1])
    out.copy_(torch.sin(rows * 1.7 + columns * (rows % 7 + 0.3)) / 50)


def _sampled_change(update: Update, starts: Sequence[int], count: int) -> torch.Tensor:
    """The change that an update makes, at strength 1, to `count` rows from each of `starts`."""
    apply = prepare(replace(update, strength=1.0), read_factors(update), _fill_stand_in, torch.device("cpu"))
    changes = []
    for start in starts:
        before = torch.empty(count, update.slot.columns)
        _fill_stand_in(before, start)
        after = before.clone()
        apply(after, start - update.slot.start)
        changes.append(after - before)
    return torch.cat(changes)
