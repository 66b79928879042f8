"""Report what the rounding cost and what each LoRA changed, once the weights have been read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.meter import Meter
from ..core.report import Chart, Report
from ..families.base import Family
from ..families.blocks import by_block
from ..families.checkpoint import LoraEffect

_WORST_SHOWN = 3


def report_fidelity(report: Report, family: Family, loras: Sequence[LoraEffect], noise: Meter) -> None:
    """Add notes and charts for the rounding `noise` of a model of this family, and for each of its LoRAs."""
    if noise.names:
        _report_rounding(report, family, noise)
    for lora in loras:
        if lora.change.names:
            _report_lora(report, family, lora, noise)


def _block_ratios(meter: Meter, blocks: Mapping[str, list[str]]) -> list[float]:
    return [meter.ratio(names) for names in blocks.values()]


def _report_rounding(report: Report, family: Family, noise: Meter) -> None:
    worst = sorted(noise.names, key=lambda name: -noise.ratio([name]))[:_WORST_SHOWN]
    listed = ", ".join(f"{name.removesuffix('.weight')} {noise.ratio([name]):.2%}" for name in worst)
    report.note(f"Rounding error: {noise.ratio(noise.names):.2%} over {len(noise.names)} layers. Worst: {listed}.")
    blocks = by_block(noise.names, family)
    report.charts.append(Chart("Rounding error", list(blocks), noise=_block_ratios(noise, blocks)))


def _report_lora(report: Report, family: Family, lora: LoraEffect, noise: Meter) -> None:
    """Report a LoRA's change, and compare it with the rounding noise in the layers that have both."""
    names = lora.change.names
    blocks = by_block([*names, *lora.zeroed], lora.family)
    chart = Chart(f"Change from {lora.name}", list(blocks), change=_block_ratios(lora.change, blocks))
    report.charts.append(chart)
    sentence = f"{lora.name} changes its layers by {lora.change.ratio(names):.2%}"

    rounded = sorted(set(names) & set(noise.names))
    if lora.family.name != family.name or not rounded:
        report.note(sentence + ".")
        return
    chart.noise = _block_ratios(noise, blocks)
    change = lora.change.ratio(rounded)
    error = noise.ratio(rounded)
    report.note(f"{sentence}, against {error:.2%} of rounding noise.")
    if error > change:
        report.warn(
            f"In the weights, the rounding noise ({error:.2%}) is larger than the change from {lora.name} "
            f"({change:.2%}). The noise is random, so the LoRA may still act in full. No picture was measured: "
            "compare it with a finer precision, such as int8_convrot."
        )
