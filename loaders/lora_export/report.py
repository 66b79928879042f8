"""Tell the user how much of the change a new LoRA kept."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core.hints import hint
from ..core.report import Chart, Report
from ..core.wording import counted, first_few, grouped
from ..recipe.lora_export import LoraFormat
from .rank_allocation import Fitted

_MUCH_LOST_BELOW = 0.8
_MOSTLY_NOISE_ABOVE = 0.5
_ROUNDING_WORTH_SAYING = 0.01
_NOISE_MAY_BE_OFF_BY = 1.5  # it comes from a format's typical error
_LARGE_WHOLE = 10**7  # values, in all the matrices that are stored whole


def kept_share(results: Sequence[Fitted]) -> float:
    """The share of these changes that the new LoRA holds, by sum of squares."""
    return sum(fitted.kept for fitted in results) / sum(fitted.total for fitted in results)


def ranks_of(results: Sequence[Fitted]) -> str:
    """The range of their ranks as text, such as "8" or "4-32"."""
    ranks = [fitted.rank for fitted in results if fitted.rank]
    lowest = min(ranks, default=0)
    highest = max(ranks, default=0)
    if lowest == highest:
        return str(lowest)
    return f"{lowest}-{highest}"


def report_kept(results: Sequence[Fitted], compared: int, lora_format: LoraFormat, report: Report) -> None:
    """Report what a new LoRA kept and what it left out. `compared` counts the changes that were zero too."""
    share = kept_share(results)
    error = math.sqrt(max(0, 1 - share))
    report.note(f"It keeps {share:.1%} of the change (by sum of squares). The relative error is {error:.1%}.")
    unchanged = compared - len(results)
    if unchanged:
        report.note(f"Left out {counted(unchanged, 'weight')} that did not change.")
    within_reach = [fitted for fitted in results if not fitted.change.is_out_of_reach]
    if len(within_reach) < len(results):
        _warn_of_out_of_reach(results, within_reach, report)
    _report_on_fit(within_reach, lora_format, report)


def _warn_of_out_of_reach(results: Sequence[Fitted], within_reach: Sequence[Fitted], report: Report) -> None:
    lost = [fitted for fitted in results if fitted.change.is_out_of_reach]
    lost_share = sum(fitted.total for fitted in lost) / sum(fitted.total for fitted in results)
    names = [fitted.change.place.weight for fitted in lost]
    listed = grouped(names, [fitted.change.place.weight for fitted in results])
    report.warn(
        f"No LoRA for this model can hold {lost_share:.1%} of the change, which is in {listed}. "
        f"Of the rest it keeps {kept_share(within_reach):.1%}."
    )


def _report_on_fit(results: Sequence[Fitted], lora_format: LoraFormat, report: Report) -> None:
    """Report how well the changes that a LoRA can hold were kept."""
    by_block: dict[str, list[Fitted]] = {}
    for fitted in results:
        by_block.setdefault(fitted.change.place.block, []).append(fitted)
    block_shares = [kept_share(in_block) for in_block in by_block.values()]
    report.charts.append(Chart("Share of the change that was kept", list(by_block), block_shares))

    ranks = {fitted.rank for fitted in results if fitted.rank}
    if len(ranks) > 1:
        block_ranks = [f"{block}: {ranks_of(in_block)}" for block, in_block in by_block.items()]
        report.note("Ranks by block: " + ", ".join(block_ranks))
    _report_non_layers(results, lora_format, report)
    _report_no_room(results, lora_format, report)
    _report_stored_whole(results, report)
    _warn_of_a_poor_fit(results, lora_format, report)


def _listed(results: Sequence[Fitted]) -> str:
    """How many weights these are, and the first few names."""
    names = [fitted.change.place.weight for fitted in results]
    return f"{counted(len(names), 'weight')} ({first_few(names, 2)})"


def _report_non_layers(results: Sequence[Fitted], lora_format: LoraFormat, report: Report) -> None:
    """Report the changes to norms, biases and tables, which not every reader takes."""
    non_layers = [fitted for fitted in results if not fitted.change.place.is_layer]
    saved = [fitted for fitted in non_layers if fitted.kept]
    if saved:
        report.note(
            f"It has changes to norms, biases or tables, {_listed(saved)}, which diffusers does not take. "
            f"Turn off diffs{hint('--no-diffs')} to leave them out."
        )
    bare_parameters = [fitted for fitted in saved if not fitted.change.place.weight.endswith((".weight", ".bias"))]
    if bare_parameters:
        report.note(f"The stock LoRA node may pass over {_listed(bare_parameters)}, as it does Z-Image's pad tokens.")
    if non_layers and not lora_format.diffs:
        report.warn(f"With diffs off, it could not hold the changes to {_listed(non_layers)}.")


def _report_no_room(results: Sequence[Fitted], lora_format: LoraFormat, report: Report) -> None:
    wanted = [fitted for fitted in results if lora_format.diffs or fitted.change.place.is_layer]
    dropped = [fitted for fitted in wanted if not fitted.kept]
    if dropped:
        report.note(f"The size limit left no room for {_listed(dropped)}.")


def _report_stored_whole(results: Sequence[Fitted], report: Report) -> None:
    whole = [fitted for fitted in results if fitted.whole and fitted.change.place.is_matrix]
    if sum(fitted.change.values.numel for fitted in whole) > _LARGE_WHOLE:
        report.warn(f"The changes to {_listed(whole)} have no low rank, so rank 0 stored them whole. Choose a rank.")


def _rounding_in(fitted: Fitted) -> float:
    """How much of a change is its inputs' rounding. If what was left of it is about that size, it is all of that."""
    left = fitted.total - fitted.kept
    return min(fitted.total, max(fitted.noise, left) if left <= _NOISE_MAY_BE_OFF_BY * fitted.noise else fitted.noise)


def _warn_of_a_poor_fit(results: Sequence[Fitted], lora_format: LoraFormat, report: Report) -> None:
    """Say how much is rounding and how much is change, and warn if much of the change was lost."""
    total = sum(fitted.total for fitted in results)
    rounding = sum(map(_rounding_in, results))
    lost = sum(max(0, fitted.total - fitted.kept - _rounding_in(fitted)) for fitted in results)
    share = 1 - lost / (total - rounding) if rounding < total else 1.0
    if rounding > _ROUNDING_WORTH_SAYING * total:
        report.note(
            f"About {rounding / total:.0%} of the difference is the inputs' rounding, which no rank should keep, and "
            f"{1 - rounding / total:.0%} is change. It keeps about {share:.0%} of that change."
        )
    if sum(_rounding_in(fitted) for fitted in results if fitted.change.is_quantised) > _MOSTLY_NOISE_ABOVE * total:
        report.warn("The difference is mostly the rounding noise of a quantised input. Use both models' bf16 files.")
    if share < _MUCH_LOST_BELOW:
        setting = "size limit" if lora_format.max_bytes else "rank"
        report.warn(f"It keeps only {share:.0%} of the change. Raise the {setting}.")
