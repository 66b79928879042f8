"""Why a stack may burn a picture: a LoRA that the model has already, LoRAs that overlap, and their total change."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any
from weakref import WeakKeyDictionary

from ...core.errors import WeightloomError
from ...core.report import Report
from ...files.hashes import SourceHashes
from ...lora.maths import read_factors
from ...lora.names import Target
from ...lora.overlap import Imprint, Mark, grids_for, marks_of
from ...lora.plan import LoraPlan, plan_lora
from ...recipe.lora import OtherModel
from ...recipe.mentions import objects_in
from ...recipe.tree import FromFile, Merged, Recipe, WithLoras
from ..loading.origin import ORIGIN
from ..patcher.patches import EVERY_CALL, LoraChange, Scope, our_changes

_NEARLY_THE_SAME = 0.9
_PAIRS_NAMED = 10
_ADDS_UP = "so its strengths add up"
_UNLESS = "unless you mean that"


@dataclass(frozen=True)
class _OnModel:
    """One LoRA on a model."""

    plan: LoraPlan
    imprint: Imprint
    scope: Scope

    @property
    def name(self) -> str:
        return self.plan.effect.name

    @property
    def strength(self) -> float:
        return self.plan.lora.strength


_baked_in: WeakKeyDictionary[Any, list[_OnModel]] = WeakKeyDictionary()
"""The LoRAs in each loaded model's own weights."""


def report_on_stack(patcher: Any, target: Target, changes: Sequence[LoraChange], report: Report) -> None:
    """Report on the changes that are about to be added to a patcher."""
    loras = _loras_of(changes)
    if not loras:
        return
    earlier = {
        "its loader or a merge": _baked_loras(patcher, target),
        "an earlier node": _loras_of([change for ours in _our_patches(patcher) for change in ours.changes]),
    }
    of_other_nodes = _marks_of_other_patches(patcher)
    for position, lora in enumerate(loras):
        sources = [f"{where}, {_as(lora, one)}" for where, held in earlier.items() for one in _same(lora, held)]
        if _has_most_of(lora.imprint, of_other_nodes):
            sources.append("another LoRA node")
        if _is_in_the_file(lora, patcher):
            sources.append("the file that it was loaded from")
        for source in sources:
            report.warn(f"The model has {lora.name} already, from {source}, {_ADDS_UP}. Take it off one, {_UNLESS}.")
        for other in _same(lora, loras[:position]):
            if other.plan.read.files != lora.plan.read.files:  # the node that lists a file twice says so
                report.warn(f"{lora.name} is nearly the same LoRA as {other.name}, {_ADDS_UP}. Remove one, {_UNLESS}.")
    _report_overlaps(loras, report)


def _as(lora: _OnModel, held: _OnModel) -> str:
    return f"at {held.strength:g}" if held.name == lora.name else f"as {held.name} at {held.strength:g}"


def _loras_of(changes: Sequence[LoraChange]) -> list[_OnModel]:
    by_plan = {change.plan: change for change in changes}
    return [_OnModel(plan, one.imprint, one.scope) for plan, one in by_plan.items() if one.imprint]


def _our_patches(patcher: Any) -> Iterator[Any]:
    for entries in patcher.patches.values():
        yield from filter(None, map(our_changes, entries))


def _same(lora: _OnModel, others: Sequence[_OnModel]) -> Iterator[_OnModel]:
    """Those of the others that are the same LoRA, or nearly, in some of the same calls."""
    for other in others:
        if not lora.scope.overlaps(other.scope):
            continue
        has_its_factors = _has_most_of(lora.imprint, other.imprint.all_marks) or _has_most_of(
            other.imprint, lora.imprint.all_marks
        )
        if has_its_factors or lora.imprint.overlap_with(other.imprint) >= _NEARLY_THE_SAME:
            yield other


def _has_most_of(imprint: Imprint, marks: set[Mark]) -> bool:
    return 2 * sum(of_layer <= marks for of_layer in imprint.marks) > len(imprint.marks)


def _marks_of_other_patches(patcher: Any) -> set[Mark]:
    """The host's adapters hold a LoRA's factors as its file has them."""
    marks: set[Mark] = set()
    for entries in patcher.patches.values():
        for entry in entries:
            strength, patch = entry[:2]
            if strength and not our_changes(entry):
                marks |= marks_of(getattr(patch, "weights", ()))
    return marks


def _steps_in_the_weights(recipe: Recipe | None) -> Iterator[Recipe]:
    """Each step whose result is part of a model. A merge's base, or what add_difference takes away, is not."""
    waiting = [recipe]
    seen: set[Recipe] = set()
    while waiting:
        step = waiting.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        yield step
        if isinstance(step, Merged):
            waiting += step.inputs[:2] if step.method == "add_difference" else step.inputs
        elif not isinstance(step, FromFile):
            waiting.append(step.model)


def _origin_steps(patcher: Any) -> list[Recipe]:
    origin = patcher.attachments.get(ORIGIN)
    return list(_steps_in_the_weights(origin.recipe if origin else None))


def _baked_loras(patcher: Any, target: Target) -> list[_OnModel]:
    if patcher.model not in _baked_in:
        baked = []
        for lora in (lora for step in _origin_steps(patcher) if isinstance(step, WithLoras) for lora in step.loras):
            with suppress(WeightloomError):  # its file may have gone since
                plan = plan_lora(lora, None, target, Report(), other=OtherModel.ELSEWHERE)
                if plan:
                    changes = [(update, read_factors(update)) for update in plan.updates]
                    baked.append(_OnModel(plan, Imprint(changes, lora.strength, grids_for(target.shapes)), EVERY_CALL))
        _baked_in[patcher.model] = baked
    return _baked_in[patcher.model]


def _is_in_the_file(lora: _OnModel, patcher: Any) -> bool:
    """Whether the recipe of the model's file has this LoRA. It is hashed only if one there has its size."""
    file = lora.plan.read.files[0]
    recipes = [step.read.made_from for step in _origin_steps(patcher) if isinstance(step, FromFile) and step.read]
    stated = [part.get("sha256") for part in objects_in(recipes) if part.get("bytes") == file.size]
    if not stated:
        return False
    with SourceHashes() as hashes:
        return hashes.result(file) in stated


def _report_overlaps(loras: Sequence[_OnModel], report: Report) -> None:
    if len(loras) < 2:
        return
    for lora in loras:
        if not lora.imprint.is_sampled:
            report.note(f"What {lora.name} does depends on the weights, so its overlap with the others is not known.")
    sampled = [lora for lora in loras if lora.imprint.is_sampled]
    overlaps = {}
    for one, other in combinations(sampled, 2):
        sign = math.copysign(1, one.strength * other.strength)
        overlaps[f"{one.name} and {other.name}"] = sign * one.imprint.overlap_with(other.imprint)
    pairs = sorted(overlaps, key=lambda pair: -abs(overlaps[pair]))
    if not pairs:
        return
    listed = "; ".join(f"{pair} {round(overlaps[pair], 2) + 0:.2f}" for pair in pairs[:_PAIRS_NAMED])
    if len(pairs) > _PAIRS_NAMED:
        listed += f"; no other pair over {abs(overlaps[pairs[_PAIRS_NAMED]]):.2f}"
    report.note(f"Overlap, where 0 is unrelated, 1 the same change and -1 the opposite: {listed}.")
    _report_total(sampled, report)


def _report_total(loras: Sequence[_OnModel], report: Report) -> None:
    sizes: dict[str, float] = {}
    for lora in loras:
        meter = lora.plan.effect.change
        for name in meter.names:
            sizes[name] = max(sizes.get(name, 0), meter.squared_size(name))
    squared = sum(a.strength * b.strength * a.imprint.product_with(b.imprint) for a in loras for b in loras)
    if sum(sizes.values()):
        when = (
            "" if all(lora.scope.steps == loras[0].scope.steps for lora in loras) else ", in a step that has them all"
        )
        report.note(
            f"Together they change their layers by {math.sqrt(max(0, squared) / sum(sizes.values())):.2%}{when}."
        )
