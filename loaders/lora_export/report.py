"""Tell the user how much of the change a new LoRA kept."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core.report import Chart, Report
from ..core.wording import counted, first_few
from ..recipe.lora_export import LoraSize
from .rank_allocation import Fitted

_MUCH_LOST_BELOW = 0.8
_LARGE_WHOLE = 10**7


def kept_share(results: Sequence[Fitted]) -> float:
    return sum(fitted.kept for fitted in results) / sum(fitted.total for fitted in results)


def ranks_of(results: Sequence[Fitted]) -> str:
    ranks = sorted(fitted.rank for fitted in results if fitted.rank) or [0]
    return f"{ranks[0]}" + f"-{ranks[-1]}" * (ranks[-1] != ranks[0])


def give_account(results: Sequence[Fitted], compared: int, size: LoraSize, report: Report) -> None:
    blocks: dict[str, list[Fitted]] = {}
    for fitted in results:
        blocks.setdefault(fitted.change.place.block, []).append(fitted)
    share = kept_share(results)
    report.charts.append(
        Chart("Share of the change that was kept", list(blocks), list(map(kept_share, blocks.values())))
    )
    error = math.sqrt(max(0, 1 - share))
    report.note(f"It keeps {share:.1%} of the change (by sum of squares). The relative error is {error:.1%}.")
    if "-" in ranks_of(results):
        report.note("Ranks by block: " + ", ".join(f"{name}: {ranks_of(inside)}" for name, inside in blocks.items()))
    if unchanged := compared - len(results):
        report.note(f"Left out {counted(unchanged, 'weight')} that did not change.")
    _name_what_is_special(results, size, report)
    noise = sum(min(fitted.noise, fitted.total) for fitted in results if fitted.change.is_quantised)
    if noise > 0.5 * sum(fitted.total for fitted in results):
        report.warn(
            "The difference is mostly the rounding noise of a quantised input, not training. "
            "Use the bf16 files of both models."
        )
    elif share < _MUCH_LOST_BELOW:
        report.warn(f"It keeps only {share:.0%} of the change. Raise the {'size limit' if size.max_bytes else 'rank'}.")


def _name_what_is_special(results: Sequence[Fitted], size: LoraSize, report: Report) -> None:
    def names(found: Sequence[Fitted]) -> str:
        return f"{counted(len(found), 'weight')} ({first_few((fitted.change.place.weight for fitted in found), 2)})"

    others = [fitted for fitted in results if not fitted.change.place.is_layer]
    if held := [fitted for fitted in others if fitted.kept]:
        report.note(
            f"It has changes to norms, biases or tables, {names(held)}, which diffusers does not take. "
            "Turn off diffs (--no-diffs) to leave them out."
        )
    if bare := [fitted for fitted in held if not fitted.change.place.weight.endswith((".weight", ".bias"))]:
        report.note(f"The stock LoRA node may pass over {names(bare)}, as it does Z-Image's pad tokens.")
    if others and not size.diffs:
        report.warn(f"With diffs off, it could not hold the changes to {names(others)}.")
    if dropped := [fitted for fitted in results if not fitted.kept and (size.diffs or fitted.change.place.is_layer)]:
        report.note(f"The size limit left no room for {names(dropped)}.")
    whole = [fitted for fitted in results if fitted.whole and fitted.change.place.is_matrix]
    if sum(fitted.change.values.numel for fitted in whole) > _LARGE_WHOLE:
        report.warn(f"The changes to {names(whole)} have no low rank, so rank 0 stored them whole. Choose a rank.")
