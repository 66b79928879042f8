"""Report what the rounding cost and what each LoRA changed, once the weights have been read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..core.meter import Meter
from ..core.report import Chart, Report
from ..families.base import Family
from ..families.blocks import by_block
from ..families.checkpoint import LoraEffect

_WORST_SHOWN = 3


def report_fidelity(report: Report, family: Family, loras: Sequence[LoraEffect], noise: Meter) -> None:
    def by_blocks(meter: Meter, blocks: Iterable[list[str]]) -> list[float]:
        return [meter.ratio(names) for names in blocks]

    if noise.names:
        worst = sorted(noise.names, key=lambda name: -noise.ratio([name]))[:_WORST_SHOWN]
        listed = ", ".join(f"{name.removesuffix('.weight')} {noise.ratio([name]):.2%}" for name in worst)
        report.note(f"Rounding error: {noise.ratio(noise.names):.2%} over {len(noise.names)} layers. Worst: {listed}.")
        blocks = by_block(noise.names, family)
        report.charts.append(Chart("Rounding error", list(blocks), noise=by_blocks(noise, blocks.values())))
    for lora in loras:
        names = lora.change.names
        if not names:
            continue
        blocks = by_block([*names, *lora.zeroed], lora.family)
        chart = Chart(f"Change from {lora.name}", list(blocks), by_blocks(lora.change, blocks.values()))
        report.charts.append(chart)
        sentence = f"{lora.name} changes its layers by {lora.change.ratio(names):.2%}"
        rounded = set(names) & set(noise.names) if lora.family.name == family.name else set()
        if not rounded:
            report.note(sentence + ".")
            continue
        chart.noise = by_blocks(noise, blocks.values())
        change, error = lora.change.ratio(sorted(rounded)), noise.ratio(sorted(rounded))
        report.note(f"{sentence}, against {error:.2%} of rounding noise.")
        if error > change:
            report.warn(
                f"The rounding noise ({error:.2%}) is larger than the change from {lora.name} ({change:.2%}). "
                "The LoRA may be hard to see. Choose a finer precision, such as int8_convrot or bf16, "
                "or use Apply LoRAs after the loader."
            )
