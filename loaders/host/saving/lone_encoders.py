"""Take a CLIP of no known family apart into its encoders, each under the names that a file of it alone has."""

from __future__ import annotations

from dataclasses import replace

from ...core.report import Report
from ...core.weights import Weight
from ...core.wording import grouped
from ...families.checkpoint import Checkpoint
from ...families.encoder_names import cut_key, encoders_of
from ...families.identify import check, find_components
from ...recipe.tree import RENAMED, Opaque


def lone_encoders(encoders: Checkpoint, report: Report) -> dict[str, Checkpoint]:
    """Return each encoder by the host's name for it. The last, which is never CLIP, gets any tokenizer."""
    by_name: dict[str, dict[str, Weight]] = {name: {} for name in encoders_of(encoders)}
    if not by_name:
        return {}
    *_, last = by_name.values()
    left_out = []
    for key, weight in encoders.weights.items():
        name, layer = cut_key(key)
        if layer:
            by_name[name][layer] = weight
        elif not weight.is_float:
            last[key] = weight
        elif not key.endswith(".logit_scale"):  # which only training uses
            left_out.append(key)
    if left_out:
        report.warn(
            f"A text encoder's file has no place for {grouped(left_out, encoders)}. Save Checkpoint keeps that too."
        )
    return {name: _alone(encoders, name, weights, report) for name, weights in by_name.items()}


def _alone(encoders: Checkpoint, name: str, weights: dict[str, Weight], report: Report) -> Checkpoint:
    """Return one encoder, as of its family if we know that."""
    recipe = Opaque(RENAMED, encoders.recipe, list(weights))
    alone = replace(encoders, name=name, weights=weights, recipe=recipe)
    components, outside = find_components(weights)
    if len(components) != 1 or outside:
        return alone
    family = components[0].family
    checked, sizes = check(name, family, components[0].weights, report)
    return replace(alone, weights=checked, family=family, sizes=sizes)
