"""What a node can say before any run, from the headers of its file and of the models that it is wired to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...building.opening import names_of, open_model
from ...core.errors import WeightloomError
from ...core.report import Report
from ...families import FAMILIES
from ...families.all_in_one import mismatch
from ...families.base import Family
from ...families.blocks import as_bars, by_block, weights_by_name
from ...families.checkpoint import Checkpoint
from ...files.stored import SourceFile
from ...jobs.inspection import Inspection, inspect
from ...lora.apply import target_of
from ...lora.names import Target
from ...lora.plan import open_lora, plan_loras
from ...lora.sidecars import sidecar_picture, trigger_choices, triggers_of
from ...recipe.lora import Lora, OtherModel
from ...recipe.tree import FromFile
from ..loading.stock_advice import with_stock_advice
from . import dropdowns
from .lora_stack import LoraName

_BLOCK_RANGES = 7


@dataclass
class Description:
    """What a node's panel shows of its file."""

    summary: str = ""
    problems: list[str] = field(default_factory=list)
    """Why a run would fail."""
    warnings: list[str] = field(default_factory=list)
    lora: dict[str, Any] | None = None
    """What a row of the LoRAs node shows."""
    candidates: list[str] = field(default_factory=list)
    """The LoRAs that a name which was not found may mean."""


class _WiredModel(NamedTuple):
    checkpoint: Checkpoint
    target: Target


class _Trial(NamedTuple):
    """What came of planning a LoRA for the connected models."""

    problems: list[str]
    fits_all: bool
    """False also where there is no model, or where we cannot tell."""


@lru_cache(maxsize=8)
def _open_wired(path: Path, fingerprint: str) -> _WiredModel:
    """Open a model's headers. `fingerprint` is only part of the cache's key, so that a changed file is read again."""
    checkpoint = open_model(FromFile(path), Report(), whole=False)
    return _WiredModel(checkpoint, target_of(checkpoint))


def _wired_models(names: Sequence[str]) -> list[_WiredModel]:
    """Open the connected models, and return the one with most blocks in each family, as a merge of them would have."""
    models = []
    for name in names:
        with suppress(WeightloomError):  # a bad file is its own loader's to explain
            path = dropdowns.resolve("any_model", name)
            models.append(_open_wired(path, dropdowns.fingerprint("any_model", name)))
    models.sort(key=lambda model: model.checkpoint.sizes.get("depth", 0))
    deepest = {model.checkpoint.family_or_generic.name: model for model in models}  # the last of a family wins
    return list(deepest.values())


def describe_file(path: Path) -> Description:
    """Describe a file of any kind."""
    inspection = inspect(path)
    return Description(inspection.summary, inspection.problems, inspection.warnings)


def describe_load(path: Path, families: Sequence[Family], adapter: Path | None, wired: Sequence[str]) -> Description:
    """Describe a loader's file. It is opened as the loader would open it, so that the wrong kind of file shows too."""
    report = Report()
    with with_stock_advice(path):
        checkpoint = open_model(FromFile(path, names_of(families), adapter), report)
    problems = []
    for model in _wired_models(wired):
        problem = mismatch(model.checkpoint, checkpoint, checkpoint.family_or_generic.kind)
        if problem:
            problems.append(problem)
    return Description(checkpoint.summary(), problems, report.warnings)


def describe_lora(name: LoraName, wired: Sequence[str]) -> Description:
    """Describe a LoRA for its row of the LoRAs node, and say whether it fits the connected models."""
    finding = Report()
    name = name.found(finding)
    path = dropdowns.resolve("lora", name)
    lora = Lora(path, block_weights=name.block_weights, depth=name.depth, allow_unmatched=name.allow_unmatched)
    with with_stock_advice(path):
        tensors = open_lora(lora)
    inspection = inspect(path)
    report = Report()
    models = _wired_models(wired)

    problems = []
    if not (name.allow_unmatched and inspection.lora):
        problems += inspection.problems
    fits = None  # which the row shows as unknown
    if not problems:
        trial = _try_on(models, lora, inspection, report)
        problems += trial.problems
        if trial.fits_all:
            fits = True
    if problems:
        fits = False

    facts = inspection.lora or {}
    trigger_words = triggers_of(tensors, report)
    picture = preview_of(name)
    row = {
        "made_for": facts.get("for"),
        "fits": fits,
        "trigger_words": trigger_words,
        "alternatives": trigger_choices(tensors, Report())[1:],
        "file": name,
        "found": " ".join(finding.notes),
        "common_tags": facts.get("trigger_words", ""),
        "picture": picture.modified if picture else None,
        "bars": None,
    }
    blocks = _most_blocks(models)
    try:
        row["bars"] = asdict(as_bars(name.block_weights, f"block weights of {inspection.name}", blocks))
    except WeightloomError as error:
        problems.append(str(error))
    return Description(
        summary=inspection.summary,
        problems=list(dict.fromkeys(problems)),
        warnings=list(dict.fromkeys([*inspection.warnings, *report.warnings])),
        lora=row,
    )


def _try_on(models: Sequence[_WiredModel], lora: Lora, inspection: Inspection, report: Report) -> _Trial:
    """Plan a LoRA for each model, as a run would."""
    problems = []
    fits_all = bool(models)
    for model in models:
        other = OtherModel.ELSEWHERE
        if model.target.text and len(models) > 1:
            # One stack often goes to a model and its encoder, so having nothing for the encoder is no fault.
            other = OtherModel.SAME_REPORT
        try:
            plan_loras([lora], model.target, report, other=other)
        except WeightloomError as error:
            fits_all = False
            # If we know neither of them, the host may know names that we do not.
            if model.checkpoint.family or _is_for_a_known_family(inspection):
                problems.append(str(error))
    return _Trial(problems, fits_all)


def _most_blocks(models: Sequence[_WiredModel]) -> int:
    """The depth of the deepest diffusion model, or 0 if there is none."""
    depths = [model.target.depth for model in models if not model.target.text]
    return max(depths, default=0)


def block_groups(wired: Sequence[str], lora_name: str = "", weights: str = "", usual: float = 1) -> dict[str, bool]:
    """The parts of the connected model that Compare turns off in turn, each with whether it is on now.

    They are a few ranges of blocks, and its other groups, less any that the LoRA has no layer in. `weights` is the
    present block weights or block ratios, and `usual` what a layer gets that those do not name.
    """
    models = [model for model in _wired_models(wired) if not model.target.text]
    if not models:
        return {}
    target, family = models[0].target, models[0].checkpoint.family_or_generic
    changed = set(target.shapes)
    numbers = {}
    with suppress(WeightloomError):  # the node itself says what is wrong
        numbers = weights_by_name(weights, "block weights", target.shapes, family)
        if lora_name:
            plans = plan_loras([Lora(dropdowns.resolve("lora", lora_name), allow_unmatched=True)], target, Report())
            changed = {update.slot.weight for plan in plans for update in plan.updates}

    groups = {}
    for group, names in _in_groups(by_block(target.shapes, family), family).items():
        if changed.intersection(names):
            groups[group] = any(numbers.get(name, usual) for name in changed.intersection(names))
    return groups


def _in_groups(parts: dict[str, list[str]], family: Family) -> dict[str, list[str]]:
    """Join the numbered blocks into a few ranges, and leave out the parts that no selector names."""
    blocks = [part for part in parts if part.isdigit()]
    length = max(1, math.ceil(len(blocks) / _BLOCK_RANGES))
    groups = {}
    for start in range(0, len(blocks), length):
        in_range = blocks[start : start + length]
        selector = in_range[0] if len(in_range) == 1 else f"{in_range[0]}-{in_range[-1]}"
        groups[selector] = [name for block in in_range for name in parts[block]]
    return groups | {part: names for part, names in parts.items() if part in family.blocks.groups}


def _is_for_a_known_family(inspection: Inspection) -> bool:
    facts = inspection.lora or {}
    return any(facts.get("for") == family.label for family in FAMILIES)


def preview_of(name: str) -> SourceFile | None:
    """A LoRA's sidecar picture. It is looked for only in the LoRA folders, and so not in the Hugging Face cache."""
    path = dropdowns.in_model_folders("lora", name)
    if path is None or not path.is_file():
        return None
    picture = sidecar_picture(path)
    return SourceFile.at(picture) if picture else None
