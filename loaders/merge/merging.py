"""Merge whole models: lazily, in float32, whatever their precisions and layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import WeightloomError
from ..core.numbers import check_factor
from ..core.report import Report
from ..core.weights import Computed, Fill, Reading, Weight
from ..core.wording import some
from ..families.blocks import weights_by_name
from ..families.checkpoint import Checkpoint
from ..families.generic import is_marker
from ..families.settings import own_settings
from ..recipe.metadata import inherited
from ..recipe.tree import MAX_MERGE_DEPTH, Merged
from .align import aligned
from .methods import Method, method_for


class _Mixed(Computed):
    def __init__(self, method: Method, inputs: Sequence[Weight], ratio: float) -> None:
        super().__init__(inputs[0].shape, inputs)
        self._method, self._ratio = method, ratio

    def filler(self, reading: Reading) -> Fill:
        import torch

        fill_first, *fill_others = (reading.of(source) for source in self.sources)

        def fill(out: torch.Tensor, start: int) -> None:
            fill_first(out, start)
            others = [torch.empty_like(out) for _ in fill_others]
            for fill_other, rows in zip(fill_others, others, strict=True):
                fill_other(rows, start)
            self._method.mix(out, others, self._ratio)

        return fill


def takes_shape_of_b(a: Checkpoint, b: Checkpoint) -> bool:
    """The result is as deep as the deeper of a and b."""
    return b.sizes.get("depth", 0) > a.sizes.get("depth", 0)


def merge_checkpoints(
    inputs: Sequence[Checkpoint], method_name: str, ratio: float, block_ratios: str, report: Report
) -> Checkpoint:
    method = method_for(method_name, [checkpoint.name for checkpoint in inputs])
    check_factor(ratio, "The merge ratio")
    recipe = Merged(method_name, tuple(checkpoint.recipe for checkpoint in inputs), ratio, block_ratios.strip())
    if recipe.depth > MAX_MERGE_DEPTH:
        raise WeightloomError(
            f"Merges can be chained {MAX_MERGE_DEPTH} deep at most. Save this one, and load the file."
        )
    a, b, *_ = inputs
    frame = b if takes_shape_of_b(a, b) else a
    by_input = [aligned(checkpoint, frame, report) for checkpoint in inputs]
    ratios = weights_by_name(block_ratios, "block ratios", frame.weights, frame.rules)
    weights: dict[str, Weight] = {}
    # An extra part that only one of them has is carried through.
    parts = {name: w for one in (b, a) for name, w in one.weights.items() if one.rules.extra_part(name)}
    for name, own in {**frame.weights, **parts}.items():
        found = [one[name] for one in by_input if name in one and one[name].shape == own.shape]
        share = ratios.get(name, ratio)
        is_weight = own.is_float and name not in frame.rules.extras and not is_marker(name)
        if is_weight and len(found) == len(inputs) and share != 0:
            weights[name] = _Mixed(method, found, share)
        else:
            weights[name] = by_input[0].get(name, own)
    formula = method.formula.format(*(checkpoint.name for checkpoint in inputs), ratio=ratio)
    report.note(f"Merged as {formula}" + (f", with block ratios {' '.join(block_ratios.split())}." if ratios else "."))
    if len({checkpoint.sizes.get("depth") for checkpoint in inputs}) > 1:
        report.note("A block that not every model has is copied, not merged.")
    if lone := [
        part for part in (*a.extra_parts, *b.extra_parts) if any(part not in one.extra_parts for one in inputs)
    ]:
        report.note(f"Not every model has {some(dict.fromkeys(lone))}, so that was copied, not merged.")
    if any(own_settings(one) != own_settings(a) for one in inputs):
        report.warn(f"The models' configs differ, as in rope_theta. The result has the settings of {a.name}.")
    metadata = {**a.metadata, **inherited(checkpoint.metadata for checkpoint in inputs)}
    # The inputs' LoRAs are in the result only in part, so their own figures no longer describe it.
    return replace(frame, name="the merge", weights=weights, metadata=metadata, recipe=recipe, loras=())
