"""The difference of two models as changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Described, Fill, Plain, Reading, Weight, uses
from ..core.wording import counted, first_few
from ..families.attention_config import is_attention_config, report_left_out
from ..families.checkpoint import Checkpoint
from ..families.generic import is_marker
from ..files.stored import extents_of
from ..merge.align import aligned, refuse_other_family
from ..quant.quantised import Quantised
from .changes import Change, Difference, places_in

if TYPE_CHECKING:
    import torch


class _Tuning(Difference):
    """Rows where one input is only the other, rounded to its own type, have not changed."""

    def filler(self, reading: Reading) -> Fill:
        after, before = self.sources
        coarser = max(self.sources, key=lambda weight: dtypes.ROUNDING.get(weight.dtype, 0))
        if not isinstance(coarser, Plain) or coarser.is_low_precision or after.dtype == before.dtype:
            return super().filler(reading)
        fill_after, fill_before, dtype = reading.of(after), reading.of(before), dtypes.to_torch(coarser.dtype)

        def fill(out: torch.Tensor, start: int) -> None:
            fill_after(out, start)
            fill_before(other := out.new_empty(out.shape), start)
            if out.to(dtype).equal(other.to(dtype)):
                out.zero_()
            else:
                out.sub_(other)

        return fill


def differences(tuned: Checkpoint, base: Checkpoint, report: Report, *, text: bool) -> list[Change]:
    """Under the base's names, since that is what the LoRA will be applied to."""
    refuse_other_family(tuned, base, "compared")
    family = base.family_or_generic
    weights = _shared(tuned, base) if family.is_generic else aligned(tuned, base, report)
    shapes = {
        name: weight.shape
        for name, weight in base.weights.items()
        if name in weights and weights[name].shape == weight.shape and weight.is_float and weights[name].is_float
        if weight.numel and not is_marker(name)
    }
    _warn_of_the_rest(tuned, base, [name for name in weights if name not in shapes], report)
    changes = []
    for place in places_in(shapes, family, family.lora.prefix(shapes), text=text):
        after, before = weights[place.weight], base.weights[place.weight]
        if after is not before:
            error, is_quantised = _rounding(after, before)
            values = _Tuning(place.of(after), place.of(before))
            changes.append(Change(place, values, (), place.of(before), error, is_quantised))
    return changes


def _shared(tuned: Checkpoint, base: Checkpoint) -> Mapping[str, Weight]:
    """A fine-tune may have another head, but models that share little are not of one kind."""
    size = sum(weight.numel for name, weight in base.weights.items() if tuned.shapes.get(name) == weight.shape)
    if 2 * size <= min(tuned.parameters, base.parameters):
        raise WeightloomError(
            f"{tuned.name} and {base.name} have few tensors of the same name and shape, so they cannot be compared. "
            "Choose a model and the base that it was trained from, in one layout."
        )
    return tuned.weights


def _warn_of_the_rest(tuned: Checkpoint, base: Checkpoint, others: list[str], report: Report) -> None:
    if others := [
        name for name in others if name not in tuned or (tuned.weights[name].is_float and not is_marker(name))
    ]:
        report.warn(
            f"A LoRA cannot hold {counted(len(others), 'tensor')} of {tuned.name} that {base.name} lacks or has in "
            f"another shape: {first_few(others, 3)}."
        )
    added_configs = [name for name in tuned if is_attention_config(name) and name not in base]
    if added_configs:
        report_left_out(tuned.name, len(added_configs), "a plain LoRA", report)
    if (more := tuned.sizes.get("depth", 0) - base.sizes.get("depth", 0)) > 0:
        report.warn(f"A LoRA cannot hold the {counted(more, 'block')} that {tuned.name} has and {base.name} does not.")


def _rounding(after: Weight, before: Weight) -> tuple[float, bool]:
    """The inputs' relative rounding error, and whether it is from quantising. A source that both share cancels."""
    stored = [_stored_in(weight) for weight in (after, before)]
    apart = [stored[0][key] if key in stored[0] else stored[1][key] for key in stored[0].keys() ^ stored[1].keys()]
    errors = [w.codec.typical_error if isinstance(w, Quantised) else dtypes.ROUNDING.get(w.dtype, 0) for w in apart]
    return max(errors, default=0.0), any(weight.is_low_precision for weight in apart)


def _stored_in(weight: Weight) -> dict[object, Described]:
    """The stored tensors that a weight is made from, by where they lie."""
    used = uses(weight)
    quantised = [one for one in used if isinstance(one, Quantised)]
    inside = {part for one in quantised for part in uses(one.data)}
    plain = [one for one in used if not one.sources and one not in inside]
    return {tuple(extents_of(one)) or id(one): one for one in (*quantised, *plain)}
