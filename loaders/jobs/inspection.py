"""Say what a file is, from its headers alone. For safetensors files this never imports torch."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..building.opening import open_model
from ..building.unknown import open_as_is, unknown_model
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import counted, first_few, size_text
from ..families import FAMILIES
from ..families.all_in_one import stock_objection
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC
from ..families.relatives import relative_in
from ..families.sizing import sizes_of
from ..families.survey import Contents, survey
from ..files.sources import Source, models_in
from ..lora.file import describe_modules, read_lora, unknown_type
from ..lora.guess import made_for
from ..lora.names import is_text_module
from ..lora.peft import read_config
from ..lora.scaling import Scaling
from ..recipe.as_text import recipe_lines
from ..recipe.metadata import RECIPE_FIELD, read_recipe, trigger_words
from ..recipe.tree import FromFile

_SHOWN_CHARACTERS = 120
_SHOWN_FIELDS = 30


@dataclass
class Inspection:
    name: str
    summary: str = ""
    family: str | None = None
    kind: str | None = None
    layout: str | None = None
    prefix: str | None = None
    precision: str | None = None
    parameters: int = 0
    bytes: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    shards: list[str] = field(default_factory=list)
    components: list[str] = field(default_factory=list)
    goes_with: dict[str, str] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    recipe: dict[str, Any] | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Why it will not load."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    bytes_at: dict[str, int] = field(default_factory=dict)
    """About how large it would be at each precision."""

    def as_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def as_report(self) -> Report:
        def pairs(values: dict[str, Any]) -> str:
            return ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in values.items() if value)

        facts = {
            "File": self.name,
            "Layout": self.layout and f"{self.layout}, " + (f"under {self.prefix}" if self.prefix else "no prefix"),
            "Parameters": self.parameters and f"{self.parameters:,}",
            "Sizes": pairs(self.sizes),
            "Size at each precision": ", ".join(f"{name} {size_text(size)}" for name, size in self.bytes_at.items()),
            "Shards": len(self.shards) > 1 and f"{len(self.shards)} ({first_few(self.shards, 2)})",
            "Holds": len(self.components) > 1 and ", ".join(self.components),
            "Goes with": pairs(self.goes_with),
            "LoRA": self.lora and pairs(self.lora),
        }
        notes = [f"{title}: {value}" for title, value in facts.items() if value]
        notes += [*(recipe_lines(self.recipe) if self.recipe else ()), *self.notes]
        fields = [(key, " ".join(value.split())) for key, value in self.metadata.items() if key != RECIPE_FIELD]
        notes += [
            f"Metadata {key[:60]}: {value[:_SHOWN_CHARACTERS]}{'...' * (len(value) > _SHOWN_CHARACTERS)}"
            for key, value in fields[:_SHOWN_FIELDS]
        ]
        if len(fields) > _SHOWN_FIELDS:
            notes.append(f"And {counted(len(fields) - _SHOWN_FIELDS, 'more metadata field')}.")
        return Report(self.summary, [*self.problems, *self.warnings], notes)


def inspect(source: Source) -> Inspection:
    """Describe a model, a folder or a LoRA. A bad file is no error here: it is listed under `problems`."""
    result, report = Inspection(Path(source).name), Report()
    try:
        _describe(survey(source), result, report)
    except WeightloomError as error:
        result.problems.append(str(error))
    result.problems = list(dict.fromkeys(result.problems))
    result.summary = result.summary or "Cannot be loaded"
    result.warnings, result.notes = report.warnings, report.notes
    return result


def inspect_all(sources: Iterable[Source]) -> list[Inspection]:
    """Like inspect, with a folder of unrelated models standing for each of them."""
    found = []
    for source in sources:
        try:
            found += [inspect(path) for path in models_in(source)]
        except WeightloomError:
            found.append(inspect(source))
    return found


def _describe(contents: Contents, result: Inspection, report: Report) -> None:
    result.name = contents.name
    result.problems += map(str, contents.errors)
    families = sorted({found.component.family for found in contents.found}, key=FAMILIES.index)
    parts = [family.companions.part.family for family in families if family.companions.part]
    unknown = unknown_model(contents)
    result.components = [GENERIC] * bool(unknown) + [family.name for family in families if family not in parts]
    found = None if unknown else contents.of(families)
    tensors = found.tensors if found else unknown.tensors if unknown else contents.sets[0]
    result.shards = [shard.path.name for shard in tensors.shards]
    result.bytes = sum(shard.size for one in contents.sets for shard in one.shards)
    result.metadata, result.recipe = tensors.metadata, read_recipe(tensors.metadata, report)

    def summarise(checkpoint: Checkpoint, *what: str) -> None:
        result.precision, result.parameters = checkpoint.precision, checkpoint.parameters
        result.summary = " · ".join([*what, checkpoint.precision, size_text(result.bytes)])

    if len(contents.opened) == 1 and (
        objection := stock_objection(contents.name, [f.component for f in contents.found])
    ):
        report.warn(objection)
    if found:
        family = found.component.family
        result.family, result.kind = family.name, family.kind
        result.layout, result.prefix = found.component.layout, found.component.prefix
        summarise(Checkpoint(contents.name, found.component.weights), family.label)
        recipe = FromFile(contents.path, (family.name,))
        checkpoint = open_model(recipe, report, contents, whole=False)
        result.sizes, result.goes_with = dict(checkpoint.sizes), dict(family.companions.goes_with(checkpoint.sizes))
        summarise(checkpoint, *family.describe(checkpoint.sizes))
        result.bytes_at = sizes_of(checkpoint)
        checkpoint.without_extra_parts(report)
        if family.companions.part and not family.companions.part.is_in(checkpoint):
            open_model(recipe, report, contents)
    elif contents.is_lora:
        result.family = result.kind = "lora"
        model = made_for(tensors.weights, tensors.metadata)
        whole = open_as_is(contents)
        summarise(whole, f"{model or ''} LoRA".strip())
        file, config = read_lora(tensors), read_config(tensors, report)
        modules = file.modules
        if file.unknown:
            result.problems.append(str(unknown_type(tensors.name, file.unknown)))
        kinds, rank = describe_modules(modules)
        result.lora = {
            "for": model,
            "type": kinds,
            "rank": rank.removeprefix("rank "),
            "modules": len(modules),
            "text_encoder_modules": sum(is_text_module(module.name) for module in modules),
            "alpha_from": Scaling(tensors, modules, config).alpha_source(),
            "trigger_words": trigger_words(tensors.metadata),
        }
        summarise(whole, f"{model or ''} {kinds}".strip(), rank)
    else:
        summarise(Checkpoint(contents.name, (unknown or contents.opened[0]).weights), "Unknown model")
        checkpoint = open_model(FromFile(contents.path), report, contents)
        result.kind, result.prefix, result.bytes_at = "model", checkpoint.prefix, sizes_of(checkpoint)
        summarise(checkpoint, *checkpoint.family_or_generic.describe({}))
        if relative := relative_in(checkpoint):
            report.note(f"It is {relative.label}; {relative.remedy}.")
        report.note("Weightloom has no loader for it, but can convert it, merge it and bake LoRAs into it.")
