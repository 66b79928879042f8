"""Merge whole models: lazily, in float32, whatever their precisions and layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.stacking import ComputedStack
from ..core.weights import Computed, Fill, Reading, Weight
from ..core.wording import counted, first_few
from ..families.blocks import weights_by_name
from ..families.checkpoint import Checkpoint
from ..families.generic import is_marker
from ..families.settings import own_settings
from ..recipe.metadata import inherited, joined_triggers
from ..recipe.tree import MAX_MERGE_DEPTH, Merged
from .align import aligned
from .methods import METHODS, Method, method_for
from .mixing import Mixing


class Mixed(Computed):
    def __init__(
        self,
        name: str,
        method: Method,
        step: Merged,
        models: Sequence[tuple[Weight, float]],
        base: Weight | None,
        ratio: float,
    ) -> None:
        super().__init__(models[0][0].shape, [*(weight for weight, _ in models), *filter(None, [base])])
        self._name, self._method, self._step = name, method, step
        self._models, self._base, self._ratio = models, base, ratio
        self.needs_whole = method.needs_whole

    def on_rows(self, start: int, stop: int) -> Mixed:
        """These rows merged as if they were a whole weight."""
        models = [(weight.slice(start, stop), share) for weight, share in self._models]
        base = self._base.slice(start, stop) if self._base else None
        return Mixed(self._name, self._method, self._step, models, base, self._ratio)

    def filler(self, reading: Reading) -> Fill:
        fills, shares = [reading.of(weight) for weight, _ in self._models], [share for _, share in self._models]
        base, step = reading.of(self._base) if self._base else None, self._step
        return self._method.filler(
            Mixing(self._name, self, fills, shares, base, self._ratio, step.density, step.seed, reading.device)
        )


class StoredLike(Computed):
    """The same values, which `keep` stores the way that another weight is."""

    def __init__(self, values: Weight, pattern: Weight) -> None:
        super().__init__(values.shape, [values])
        self.dtype, self.quant = pattern.dtype, pattern.quant

    def filler(self, reading: Reading) -> Fill:
        return reading.of(self.sources[0])


def frame_of(models: Sequence[Checkpoint], method_name: str) -> int:
    """Which model the result has the depth and the precision of: the first of the deepest."""
    depths = [model.sizes.get("depth", 0) for model in (models[:2] if method_name == "add_difference" else models)]
    return depths.index(max(depths))


def merge_checkpoints(
    step: Merged, models: Sequence[Checkpoint], base: Checkpoint | None, report: Report
) -> Checkpoint:
    """`step` has the settings. Its inputs are replaced by those that these were built from."""
    method = method_for(step.method, [model.name for model in models], base.name if base else None)
    step = replace(step, inputs=tuple(model.recipe for model in models), base=base.recipe if base else None)
    step = _checked(step, method)
    everything = [*models, *([base] if base else [])]
    frame = models[frame_of(models, step.method)]
    by_input = [aligned(checkpoint, frame, report) for checkpoint in everything]
    ratios = weights_by_name(step.block_ratios, "block ratios", frame.weights, frame.family_or_generic)
    # An extra part that only some of them have is carried through.
    extra = {
        name: w for one in reversed(models) for name, w in one.weights.items() if one.family_or_generic.extra_part(name)
    }
    weights: dict[str, Weight] = {}
    for name, own in {**frame.weights, **extra}.items():
        found = [one[name] if name in one and one[name].shape == own.shape else None for one in by_input]
        if not own.is_float or name in frame.family_or_generic.naming.extras or is_marker(name):
            weights[name] = by_input[0].get(name, own)
            continue
        merged = _merged(name, method, step, found, ratios.get(name, step.ratio)) or own
        pieces = len(frame.family_or_generic.diffusers.names(name))
        if isinstance(merged, Mixed) and merged.needs_whole and pieces > 1:  # q, k and v apart, as in any layout
            rows = own.rows // pieces
            merged = ComputedStack([merged.on_rows(start, start + rows) for start in range(0, own.rows, rows)])
        is_alike = (merged.dtype, merged.quant) == (own.dtype, own.quant)
        weights[name] = merged if is_alike else StoredLike(merged, own)
    _explain(step, method, models, base, report)
    sources = [checkpoint.metadata for checkpoint in everything]
    metadata = {**models[0].metadata, **inherited(sources), **joined_triggers(sources)}
    # The inputs' LoRAs are in the result only in part, so their own figures no longer describe it.
    return replace(frame, name="the merge", weights=weights, metadata=metadata, recipe=step, loras=())


def _checked(step: Merged, method: Method) -> Merged:
    if step.depth > MAX_MERGE_DEPTH:
        raise WeightloomError(
            f"Merges can be chained {MAX_MERGE_DEPTH} deep at most. Save this one, and load the file."
        )
    step, count = replace(step, block_ratios=step.block_ratios.strip()), len(step.inputs)
    if not method.weighted:
        return step
    shares = step.shares or (1.0,) * count
    if len(shares) != count:
        raise WeightloomError(
            f"The merge has {counted(count, 'model')} but {counted(len(shares), 'weight')}. Give one for each."
        )
    if abs(sum(shares)) < 1e-6:
        raise WeightloomError("The merge's weights add up to 0, so they have no mean. Change one of them.")
    return replace(step, shares=shares, ratio=shares[1] / sum(shares) if step.method == "slerp" else 1.0)


def _merged(name: str, method: Method, step: Merged, found: Sequence[Weight | None], ratio: float) -> Weight | None:
    """`found` has each model's weight and then the base's, or None where one lacks it."""
    shares = step.shares or (1.0,) * len(step.inputs)
    models = [(weight, share) for weight, share in zip(found, shares, strict=False) if weight]
    base = found[-1] if method.against_base else None
    if not all(found):
        if not method.weighted or not models:
            return found[0]
        if abs(sum(share for _, share in models)) < 1e-6 or (len(models) == 1 and not base):
            return models[0][0]
        method = method if base else METHODS["average"]
    return Mixed(name, method, step, models, base, ratio) if ratio else base or models[0][0]


def _explain(
    step: Merged, method: Method, models: Sequence[Checkpoint], base: Checkpoint | None, report: Report
) -> None:
    everything = [*models, *([base] if base else [])]
    listed = first_few((f"{one.name} × {share:g}" for one, share in zip(models, step.shares, strict=False)), 12)  # noqa: RUF001
    settings: Mapping[str, object] = {"ratio": step.ratio, "density": step.density, "seed": step.seed, "all": listed}
    formula = method.formula.format(*(model.name for model in models), base=base.name if base else "", **settings)
    ratios = " ".join(step.block_ratios.split())
    report.note(f"Merged as {formula}" + (f", with block ratios {ratios}." if ratios else "."))
    fate = "is merged from those that have it" if method.weighted else "is copied, not merged"
    if len({checkpoint.sizes.get("depth") for checkpoint in everything}) > 1:
        report.note(f"A block that not every model has {fate}.")
    parts = dict.fromkeys(part for model in models for part in model.extra_parts)
    if lone := [part for part in parts if any(part not in one.extra_parts for one in everything)]:
        report.note(f"Not every model has {first_few(lone)}, so that {fate}.")
    if any(own_settings(one) != own_settings(models[0]) for one in everything):
        report.warn(f"The models' configs differ, as in rope_theta. The result has the settings of {models[0].name}.")
