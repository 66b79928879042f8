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
from .changes import Change, Difference, Place, places_in
from .dialects import Dialect

if TYPE_CHECKING:
    import torch


class _Tuning(Difference):
    """The difference of a tuned weight and its base, but zero in chunks where one is only the other, rounded."""

    def filler(self, reading: Reading) -> Fill:
        after, before = self.sources
        coarser = max(self.sources, key=lambda weight: dtypes.ROUNDING.get(weight.dtype, 0))
        if not isinstance(coarser, Plain) or coarser.is_low_precision or after.dtype == before.dtype:
            return super().filler(reading)
        fill_after = reading.of(after)
        fill_before = reading.of(before)
        dtype = dtypes.to_torch(coarser.dtype)

        def fill(out: torch.Tensor, start: int) -> None:
            fill_after(out, start)
            base_rows = out.new_empty(out.shape)
            fill_before(base_rows, start)
            if out.to(dtype).equal(base_rows.to(dtype)):
                out.zero_()
            else:
                out.sub_(base_rows)

        return fill


def differences(tuned: Checkpoint, base: Checkpoint, dialect: Dialect, report: Report, *, text: bool) -> list[Change]:
    """The changes from a base to a tuned model, under the base's names, since the LoRA will be applied to that."""
    refuse_other_family(tuned, base, "compared")
    family = base.family_or_generic
    tuned_weights: Mapping[str, Weight]
    if family.is_generic:
        _refuse_unrelated(tuned, base)
        tuned_weights = tuned.weights
    else:
        tuned_weights = aligned(tuned, base, report)

    shapes = {}
    for name, weight in base.weights.items():
        if name in tuned_weights and _can_subtract(tuned_weights[name], weight) and not is_marker(name):
            shapes[name] = weight.shape
    not_compared = [name for name in tuned_weights if name not in shapes]
    _warn_of_the_rest(tuned, base, not_compared, report)

    changes = []
    for place in places_in(shapes, family, dialect, text=text):
        after = tuned_weights[place.weight]
        before = base.weights[place.weight]
        if after is not before:
            changes.append(_change_between(after, before, place))
    return changes


def _refuse_unrelated(tuned: Checkpoint, base: Checkpoint) -> None:
    """Refuse two models that share no more than half of the smaller. A fine-tune may still have another head."""
    shared = sum(weight.numel for name, weight in base.weights.items() if tuned.shapes.get(name) == weight.shape)
    if 2 * shared <= min(tuned.parameters, base.parameters):
        raise WeightloomError(
            f"{tuned.name} and {base.name} have few tensors of the same name and shape, so they cannot be compared. "
            "Choose a model and the base that it was trained from, in one layout."
        )


def _can_subtract(after: Weight, before: Weight) -> bool:
    return after.shape == before.shape and before.is_float and after.is_float and before.numel > 0


def _warn_of_the_rest(tuned: Checkpoint, base: Checkpoint, not_compared: list[str], report: Report) -> None:
    """Warn of whatever the tuned model has that a LoRA on the base cannot hold."""
    lost = [name for name in not_compared if _may_be_trained(name, tuned)]
    if lost:
        report.warn(
            f"A LoRA cannot hold {counted(len(lost), 'tensor')} of {tuned.name} that {base.name} lacks or has in "
            f"another shape: {first_few(lost, 3)}."
        )
    added_configs = [name for name in tuned if is_attention_config(name) and name not in base]
    if added_configs:
        report_left_out(tuned.name, len(added_configs), "a plain LoRA", report)
    added_blocks = tuned.sizes.get("depth", 0) - base.sizes.get("depth", 0)
    if added_blocks > 0:
        report.warn(
            f"A LoRA cannot hold the {counted(added_blocks, 'block')} that {tuned.name} has and {base.name} does not."
        )


def _may_be_trained(name: str, tuned: Checkpoint) -> bool:
    """False for a tensor that the tuned model has as integers, or only as a marker."""
    if name not in tuned:
        return True
    return tuned.weights[name].is_float and not is_marker(name)


def _change_between(after: Weight, before: Weight, place: Place) -> Change:
    """The difference at one place, with the rounding error of its inputs. That of a source which both share cancels."""
    in_after = _stored_in(after)
    in_before = _stored_in(before)
    unshared = [tensor for key, tensor in in_after.items() if key not in in_before]
    unshared += [tensor for key, tensor in in_before.items() if key not in in_after]
    return Change(
        place,
        values=_Tuning(place.cut_from(after), place.cut_from(before)),
        before=place.cut_from(before),
        rounding=max(map(_rounding_error, unshared), default=0.0),
        is_quantised=any(tensor.is_low_precision for tensor in unshared),
    )


def _rounding_error(stored: Described) -> float:
    """The relative error that is typical of a tensor's format."""
    if isinstance(stored, Quantised):
        return stored.codec.typical_error
    return dtypes.ROUNDING.get(stored.dtype, 0)


def _stored_in(weight: Weight) -> dict[object, Described]:
    """The stored tensors that a weight is made from, by where they lie in their files, or else by identity."""
    sources = uses(weight)
    quantised = [source for source in sources if isinstance(source, Quantised)]
    inside_quantised: set[Described] = set()
    for tensor in quantised:
        inside_quantised.update(uses(tensor.data))
    plain = [source for source in sources if not source.sources and source not in inside_quantised]
    return {tuple(extents_of(source)) or id(source): source for source in (*quantised, *plain)}
