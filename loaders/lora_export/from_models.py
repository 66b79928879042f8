"""The difference of two models as changes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Described, Fill, Plain, Reading, Weight, uses
from ..core.wording import counted, grouped
from ..families.attention_config import is_attention_config, report_left_out
from ..families.bundled_encoders import encoder_arrangement, encoders_in
from ..families.checkpoint import Checkpoint
from ..families.generic import diffusion_prefix, is_trainable, shared_names
from ..files.stored import extents_of
from ..merge.align import aligned, main_parameters, refuse_other_family, under_names_of
from ..quant.quantised import Quantised
from .changes import Change, Difference, Place, out_of_reach, places_in
from .dialects import Dialect

if TYPE_CHECKING:
    import torch


class _Tuning(Difference):
    """The difference of a tuned weight and its base.

    It is zero in chunks where one is only the other, rounded, and wherever both have the same NaN or infinity.
    """

    def filler(self, reading: Reading) -> Fill:
        fill_after, fill_before = map(reading.of, self.sources)
        rounded_to = self._types_rounded_to()

        def fill(out: torch.Tensor, start: int) -> None:
            fill_after(out, start)
            base_rows = out.new_empty(out.shape)
            fill_before(base_rows, start)
            if not base_rows.sum().isfinite():
                same = (out == base_rows) | (out.isnan() & base_rows.isnan())
                out.masked_fill_(same, 0)
                base_rows.masked_fill_(same, 0)
            if any(out.to(dtype).equal(base_rows.to(dtype)) for dtype in rounded_to):
                out.zero_()
            else:
                out.sub_(base_rows)

        return fill

    def _types_rounded_to(self) -> list[torch.dtype]:
        """The types that one of the two may have been rounded to from the other.

        Of fp16 and bf16 it may be either: fp16 is finer, but not for the smallest values.
        """
        after, before = self.sources
        if after.dtype == before.dtype or any(weight.is_low_precision for weight in self.sources):
            return []
        plain = [weight for weight in self.sources if isinstance(weight, Plain) and weight.dtype in dtypes.ROUNDING]
        return [dtypes.to_torch(weight.dtype) for weight in plain]


class TunedAndBase(NamedTuple):
    """A tuned model, and the base that its LoRA will be applied to."""

    tuned: Checkpoint
    base: Checkpoint


def by_model(pair: TunedAndBase) -> list[TunedAndBase]:
    """Take two files of no known family apart: their text encoders, if both have them, and before those the rest."""
    tuned_encoders = encoders_in(pair.tuned)
    base_encoders = encoders_in(pair.base)
    if tuned_encoders is None or base_encoders is None:
        return [pair]
    encoders = TunedAndBase(tuned_encoders, base_encoders)
    rest = TunedAndBase(*map(_without_encoders, pair))
    if not rest.base:
        return [encoders]
    return [rest, encoders]


def _without_encoders(checkpoint: Checkpoint) -> Checkpoint:
    arrangement = encoder_arrangement(checkpoint)
    return replace(
        checkpoint, weights={name: checkpoint.weights[name] for name in checkpoint if name not in arrangement}
    )


def as_comfyui_holds_it(base: Checkpoint) -> Checkpoint:
    """An unknown model with its diffusion model's weights under the names that ComfyUI applies a LoRA by."""
    if base.family:
        return base
    prefix = diffusion_prefix(base)
    weights = {}
    for name, shared in shared_names(base).items():
        weights[prefix + shared if name.startswith(prefix) else name] = base.weights[name]
    return replace(base, weights=weights)


def differences(pair: TunedAndBase, dialect: Dialect | None, report: Report, *, text: bool) -> list[Change]:
    """The changes from a base to a tuned model, under the base's names. With no `dialect`, a LoRA can hold none."""
    tuned, base = pair
    refuse_other_family(tuned, base, "compared")
    family = base.family_or_generic
    tuned_weights: Mapping[str, Weight]
    if family.is_generic:
        tuned_weights = under_names_of(base, tuned)
    else:
        tuned_weights = aligned(tuned, base, report)

    compared = {}
    for name, weight in base.weights.items():
        if name in tuned_weights and _can_subtract(tuned_weights[name], weight) and is_trainable(name, weight):
            compared[name] = weight.shape
    within_reach = {name: compared[name] for name in family.lora_names(base) if dialect and name in compared}

    changes = []
    if dialect:
        for place in places_in(within_reach, family, dialect, text=text):
            changes.append(_change_between(tuned_weights[place.weight], base.weights[place.weight], place))
    for name in compared:
        if name not in within_reach:
            changes.append(out_of_reach(name, _Tuning(tuned_weights[name], base.weights[name])))
    subtracted = {tuned_weights[name] for name in compared}
    return changes + _without_a_counterpart(pair, subtracted, report)


def refuse_unrelated(pair: TunedAndBase) -> None:
    """Refuse unknown models that share no more than half of the smaller. A fine-tune may still have another head."""
    tuned, base = pair
    if tuned.family or base.family:
        return
    shared = main_parameters(base, shared_with=under_names_of(base, tuned))
    if 2 * shared <= min(main_parameters(tuned), main_parameters(base)):
        raise WeightloomError(
            f"{tuned.name} and {base.name} have few tensors of the same name and shape, so they cannot be compared. "
            "Choose a model and the base that it was trained from, in one layout."
        )


def _can_subtract(after: Weight, before: Weight) -> bool:
    return after.shape == before.shape and before.is_float and after.is_float and before.numel > 0


def _without_a_counterpart(pair: TunedAndBase, subtracted: Collection[Weight], report: Report) -> list[Change]:
    """Warn of the tuned model's weights that the base lacks, and return each as a change from nothing."""
    tuned, base = pair
    lost = [name for name, weight in tuned.weights.items() if weight not in subtracted and is_trainable(name, weight)]
    lost = [name for name in lost if tuned.weights[name].numel]
    added_blocks = tuned.sizes.get("depth", 0) - base.sizes.get("depth", 0)
    if added_blocks > 0:
        report.warn(
            f"A LoRA cannot hold the {counted(added_blocks, 'block')} that {tuned.name} has and {base.name} does not."
        )
    elif lost:
        report.warn(
            f"A LoRA cannot hold {counted(len(lost), 'tensor')} of {tuned.name} that {base.name} lacks or has in "
            f"another shape: {grouped(lost, tuned)}."
        )
    added_configs = [name for name in tuned if is_attention_config(name) and name not in base]
    if added_configs:
        report_left_out(tuned.name, len(added_configs), "a plain LoRA", report)
    return [out_of_reach(name, tuned.weights[name]) for name in lost]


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
