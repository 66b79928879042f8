"""Merge whole models: lazily, in float32, whatever their precisions and layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.stacking import ComputedStack
from ..core.weights import Computed, Fill, Plain, Reading, Weight
from ..core.wording import counted, first_few
from ..families.blocks import weights_by_name
from ..families.checkpoint import Checkpoint
from ..families.generic import is_trainable
from ..families.settings import own_settings
from ..recipe.metadata import inherited, joined_triggers
from ..recipe.tree import MAX_MERGE_DEPTH, Merged
from .align import aligned, weight_of_shape
from .formulas import blend, blend_in_bf16
from .methods import METHODS, Method, method_for
from .mixing import Mixing

_NO_SHARE = 1e-6  # shares that add up to less than this have no mean
_MOST_MODELS_LISTED = 12


class Ingredient(NamedTuple):
    """One model's weight, and how much it counts in the merge."""

    weight: Weight
    share: float


class Mixed(Computed):
    """One weight of a merge, which is computed when it is read."""

    def __init__(
        self,
        name: str,
        method: Method,
        step: Merged,
        ingredients: Sequence[Ingredient],
        base: Weight | None,
        ratio: float,
    ) -> None:
        sources = [ingredient.weight for ingredient in ingredients]
        if base:
            sources.append(base)
        super().__init__(sources[0].shape, sources)
        self._name = name
        self._method = method
        self._step = step
        self._ingredients = ingredients
        self._base = base
        self._ratio = ratio
        self.needs_whole = method.needs_whole

    def on_rows(self, start: int, stop: int) -> Mixed:
        """Return these rows, merged as if they were a whole weight."""
        ingredients = [Ingredient(weight.slice(start, stop), share) for weight, share in self._ingredients]
        base = self._base.slice(start, stop) if self._base else None
        return Mixed(self._name, self._method, self._step, ingredients, base=base, ratio=self._ratio)

    def filler(self, reading: Reading) -> Fill:
        mixing = Mixing(
            name=self._name,
            weight=self,
            models=[reading.of(ingredient.weight) for ingredient in self._ingredients],
            shares=[ingredient.share for ingredient in self._ingredients],
            base=reading.of(self._base) if self._base else None,
            ratio=self._ratio,
            density=self._step.density,
            seed=self._step.seed,
            device=reading.device,
        )
        return self._method.filler(mixing)

    def filler_in(self, dtype: str, *, use_maps: bool) -> Fill | None:
        plain = [source for source in self.sources if isinstance(source, Plain) and source.dtype == dtype]
        if self._method.filler is not blend or dtype != "BF16" or len(plain) != 2:
            return None
        a, b = (source.mapped() if use_maps else source for source in plain)
        return blend_in_bf16(a, b, self._ratio)


class StoredLike(Computed):
    """The same values, which `keep` stores the way that another weight is."""

    def __init__(self, values: Weight, pattern: Weight) -> None:
        super().__init__(values.shape, [values])
        self.dtype = pattern.dtype
        self.quant = pattern.quant

    def filler(self, reading: Reading) -> Fill:
        return reading.of(self.sources[0])


def frame_of(models: Sequence[Checkpoint], method_name: str) -> int:
    """Return the index of the model whose depth and precision the result has: the first of the deepest."""
    if method_name == "add_difference":
        models = models[:2]  # the third is only subtracted
    depths = [model.sizes.get("depth", 0) for model in models]
    return depths.index(max(depths))


def merge_checkpoints(
    step: Merged, models: Sequence[Checkpoint], base: Checkpoint | None, report: Report
) -> Checkpoint:
    """Return the merge of these models, which has read nothing yet.

    `step` has the settings. Its inputs are replaced by the recipes that these models were built from.
    """
    method = method_for(step.method, [model.name for model in models], base.name if base else None)
    step = replace(step, inputs=tuple(model.recipe for model in models), base=base.recipe if base else None)
    step = _checked(step, method)
    inputs = list(models)
    if base:
        inputs.append(base)

    frame = models[frame_of(models, step.method)]
    aligned_inputs = [aligned(checkpoint, frame, report) for checkpoint in inputs]
    weights = _merge_weights(step, method, frame, aligned_inputs, _extra_weights(models))
    _note_formula(step, method, models, base, report)
    _note_differences(method, models, inputs, report)

    headers = [checkpoint.metadata for checkpoint in inputs]
    metadata = {**models[0].metadata, **inherited(headers), **joined_triggers(headers)}
    # The inputs' LoRAs are in the result only in part, so their own figures no longer describe it.
    return replace(frame, name="the merge", weights=weights, metadata=metadata, recipe=step, loras=())


def _checked(step: Merged, method: Method) -> Merged:
    """Return the step with its shares and ratio filled in, or refuse its settings."""
    if step.depth > MAX_MERGE_DEPTH:
        raise WeightloomError(
            f"Merges can be chained {MAX_MERGE_DEPTH} deep at most. Save this one, and load the file."
        )
    step = replace(step, block_ratios=step.block_ratios.strip())
    if not method.weighted:
        return step
    count = len(step.inputs)
    shares = _shares_of(step)
    if len(shares) != count:
        raise WeightloomError(
            f"The merge has {counted(count, 'model')} but {counted(len(shares), 'weight')}. Give one for each."
        )
    if abs(sum(shares)) < _NO_SHARE:
        raise WeightloomError("The merge's weights add up to 0, so they have no mean. Change one of them.")
    if step.method == "slerp":
        return replace(step, shares=shares, ratio=shares[1] / sum(shares))
    return replace(step, shares=shares, ratio=1.0)


def _shares_of(step: Merged) -> tuple[float, ...]:
    """Each model's share. They are equal if none were given."""
    return step.shares or (1.0,) * len(step.inputs)


def _extra_weights(models: Sequence[Checkpoint]) -> dict[str, Weight]:
    """The weights of the models' extra parts, each from the first model that has it.

    An extra part is carried through even if only some of the models have it.
    """
    weights = {}
    for model in reversed(models):
        for name, weight in model.weights.items():
            if model.family_or_generic.extra_part(name):
                weights[name] = weight
    return weights


def _merge_weights(
    step: Merged,
    method: Method,
    frame: Checkpoint,
    aligned_inputs: Sequence[Mapping[str, Weight]],
    extra_weights: Mapping[str, Weight],
) -> dict[str, Weight]:
    """Return the result's weights. Each has the shape and precision of its pattern: the frame's, or an extra part's."""
    family = frame.family_or_generic
    ratios = weights_by_name(step.block_ratios, "block ratios", frame.weights, family)
    weights = {}
    for name, pattern in {**frame.weights, **extra_weights}.items():
        is_copied = not is_trainable(name, pattern) or name in family.naming.extras
        if is_copied:
            weights[name] = aligned_inputs[0].get(name, pattern)
            continue
        counterparts = [weight_of_shape(model, name, pattern.shape) for model in aligned_inputs]
        merged = _merge_weight(name, method, step, counterparts, ratios.get(name, step.ratio)) or pattern
        merged = _merged_in_pieces(merged, len(family.diffusers.names(name)))
        if (merged.dtype, merged.quant) != (pattern.dtype, pattern.quant):
            merged = StoredLike(merged, pattern)
        weights[name] = merged
    return weights


def _merge_weight(
    name: str, method: Method, step: Merged, counterparts: Sequence[Weight | None], ratio: float
) -> Weight | None:
    """Return one merged weight, or None if there is nothing to make it from.

    `counterparts` has each model's weight and then the base's, or None where one lacks it.
    """
    ingredients = []
    for weight, share in zip(counterparts, _shares_of(step), strict=False):
        if weight:
            ingredients.append(Ingredient(weight, share))
    base = counterparts[-1] if method.against_base else None

    if not all(counterparts):
        if not method.weighted or not ingredients:
            return counterparts[0]
        shares_cancel = abs(sum(ingredient.share for ingredient in ingredients)) < _NO_SHARE
        is_alone = len(ingredients) == 1 and not base
        if shares_cancel or is_alone:
            return ingredients[0].weight
        if not base:
            method = METHODS["average"]

    if ratio == 0:  # nothing is added to where the method starts from
        return base or ingredients[0].weight
    return Mixed(name, method, step, ingredients, base=base, ratio=ratio)


def _merged_in_pieces(merged: Weight, pieces: int) -> Weight:
    """Merge a fused q, k and v apart if the method looks at a whole weight, so that any layout gives one result."""
    if not (isinstance(merged, Mixed) and merged.needs_whole and pieces > 1):
        return merged
    rows = merged.rows // pieces
    return ComputedStack([merged.on_rows(start, start + rows) for start in range(0, merged.rows, rows)])


def _note_formula(
    step: Merged, method: Method, models: Sequence[Checkpoint], base: Checkpoint | None, report: Report
) -> None:
    names = [model.name for model in models]
    with_shares = [f"{name} × {share:g}" for name, share in zip(names, step.shares, strict=False)]  # noqa: RUF001
    formula = method.formula.format(
        *names,
        all=first_few(with_shares, _MOST_MODELS_LISTED),
        base=base.name if base else "",
        ratio=step.ratio,
        density=step.density,
        seed=step.seed,
    )
    block_ratios = " ".join(step.block_ratios.split())
    if block_ratios:
        report.note(f"Merged as {formula}, with block ratios {block_ratios}.")
    else:
        report.note(f"Merged as {formula}.")


def _note_differences(
    method: Method, models: Sequence[Checkpoint], inputs: Sequence[Checkpoint], report: Report
) -> None:
    """Say what became of blocks, parts and settings that the inputs do not share. `inputs` includes the base."""
    fate = "is merged from those that have it" if method.weighted else "is copied, not merged"
    depths = {checkpoint.sizes.get("depth") for checkpoint in inputs}
    if len(depths) > 1:
        report.note(f"A block that not every model has {fate}.")
    unshared_parts = _unshared_parts(models, inputs)
    if unshared_parts:
        report.note(f"Not every model has {first_few(unshared_parts)}, so that {fate}.")
    if any(own_settings(checkpoint) != own_settings(models[0]) for checkpoint in inputs):
        report.warn(f"The models' configs differ, as in rope_theta. The result has the settings of {models[0].name}.")


def _unshared_parts(models: Sequence[Checkpoint], inputs: Sequence[Checkpoint]) -> list[str]:
    """The models' extra parts that some input lacks."""
    parts = []
    for model in models:
        for part in model.extra_parts:
            is_shared = all(part in checkpoint.extra_parts for checkpoint in inputs)
            if not is_shared and part not in parts:
                parts.append(part)
    return parts
