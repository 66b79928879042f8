"""What a node can say before any run, from the headers of its file and of the models that it is wired to."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...building.opening import names_of, open_model
from ...core.errors import WeightloomError
from ...core.report import Report
from ...families import FAMILIES
from ...families.all_in_one import mismatch
from ...families.base import Family
from ...families.blocks import as_bars
from ...families.checkpoint import Checkpoint
from ...files.stored import SourceFile
from ...jobs.inspection import Inspection, inspect
from ...lora.apply import target_of
from ...lora.names import Target
from ...lora.plan import open_lora, plan_loras
from ...lora.sidecars import sidecar_picture, triggers_for_prompt
from ...recipe.lora import Lora, OtherModel
from ...recipe.tree import FromFile
from . import dropdowns
from .lora_stack import LoraName


@dataclass
class Description:
    summary: str = ""
    problems: list[str] = field(default_factory=list)
    """Why a run would fail."""
    warnings: list[str] = field(default_factory=list)
    lora: dict[str, Any] | None = None
    """What a row of the LoRAs node shows."""


@lru_cache(maxsize=8)
def _opened(path: Path, fingerprint: str) -> tuple[Checkpoint, Target]:
    checkpoint = open_model(FromFile(path), Report(), whole=False)
    return checkpoint, target_of(checkpoint)


def _wired(names: Sequence[str]) -> list[tuple[Checkpoint, Target]]:
    """The deepest of each family, which is what a merge of them has. A bad file is its own loader's to explain."""
    found = []
    for name in names:
        with suppress(WeightloomError):
            found.append(_opened(dropdowns.resolve("any_model", name), dropdowns.fingerprint("any_model", name)))
    found.sort(key=lambda one: one[0].sizes.get("depth", 0))
    return list({checkpoint.family_or_generic.name: (checkpoint, target) for checkpoint, target in found}.values())


def describe_file(path: Path) -> Description:
    found = inspect(path)
    return Description(found.summary, found.problems, found.warnings)


def describe_load(path: Path, families: Sequence[Family], adapter: Path | None, wired: Sequence[str]) -> Description:
    """Judged as the loader would, so that the wrong kind of file shows too."""
    report = Report()
    checkpoint = open_model(FromFile(path, names_of(families), adapter), report)
    problems = [
        problem
        for model, _ in _wired(wired)
        if (problem := mismatch(model, checkpoint, checkpoint.family_or_generic.kind))
    ]
    return Description(checkpoint.summary(), problems, report.warnings)


def describe_lora(name: LoraName, wired: Sequence[str]) -> Description:
    path = dropdowns.resolve("lora", name)
    lora = Lora(path, 1.0, None, name.block_weights, name.depth, name.allow_unmatched)
    open_lora(lora)
    found, report = inspect(path), Report()
    facts, models = found.lora or {}, _wired(wired)
    problems = [] if name.allow_unmatched and found.lora else found.problems
    fits = []
    for model, target in [] if problems else models:
        try:
            # One stack often goes to a model and its encoder, so having nothing for the encoder is no fault.
            other = OtherModel.SAME_REPORT if target.text and len(models) > 1 else OtherModel.ELSEWHERE
            plan_loras([lora], target, report, other=other)
            fits.append(True)
        except WeightloomError as error:
            if model.family or _is_for_a_known_family(found):  # otherwise the host may know names that we do not
                problems.append(str(error))
    blocks = max((target.depth for _, target in models if not target.text), default=0)
    row = {
        "made_for": facts.get("for"),
        "fits": False if problems else True if models and len(fits) == len(models) else None,
        "trigger_words": triggers_for_prompt(path, found.metadata, report),
        "common_tags": facts.get("trigger_words", ""),
        "picture": picture.modified if (picture := preview_of(name)) else None,
        "bars": None,
    }
    try:
        row["bars"] = asdict(as_bars(name.block_weights, f"block weights of {found.name}", blocks))
    except WeightloomError as error:
        problems.append(str(error))
    return Description(found.summary, list(dict.fromkeys(problems)), [*found.warnings, *report.warnings], row)


def _is_for_a_known_family(lora: Inspection) -> bool:
    return any((lora.lora or {}).get("for") == family.label for family in FAMILIES)


def preview_of(name: str) -> SourceFile | None:
    """Only from the LoRA folders, and so not from the Hugging Face cache."""
    path = dropdowns.in_model_folders("lora", name)
    picture = sidecar_picture(path) if path and path.is_file() else None
    return SourceFile.at(picture) if picture else None
