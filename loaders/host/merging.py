"""A merge as a MODEL. Nothing is computed until it is sampled or saved."""

from __future__ import annotations

from typing import Any

from ..merge import merge_checkpoints, takes_shape_of_b
from ..precision.choices import KEEP
from ..precision.plan import with_precision
from ..report import Report
from .baking import bake, settings_of
from .handover import compute_device
from .patches import MergedWeight, add_changes


def merge_models(a: Any, b: Any, c: Any, method: str, ratio: float, block_ratios: str, report: Report) -> Any:
    inputs = Report()  # what the inputs' own nodes have said already; only their warnings bear repeating
    (first, first_live), (second, second_live) = bake(a, "model", inputs), bake(b, "model", inputs)
    third = None if c is None else bake(c, "model", inputs)[0]
    merged = merge_checkpoints(first, second, third, method, ratio, block_ratios, report)
    carrier, live = (b, second_live) if takes_shape_of_b(first, second) else (a, first_live)
    rounded = with_precision(merged, KEEP, report, device=compute_device()).checkpoint
    for warning in inputs.warnings:
        report.warn(warning)
    for other in (a, b, c):
        if other is not None and other is not carrier and (settings := settings_of(other)):
            report.warn(
                f"Only model_{'a' if carrier is a else 'b'}'s settings carry over, not another input's {settings}."
            )

    # The carrier's own weight changes are inside the merge now, so they must not run again.
    result = carrier.clone()
    result.patches, result.weight_wrapper_patches, result.injections, result.is_injected = {}, {}, {}, False
    add_changes(result, {live.prefix + name: MergedWeight(merged, weight) for name, weight in rounded.weights.items()})
    report.summary = f"{method} at {ratio:g} · {rounded.summary()}"
    return result
