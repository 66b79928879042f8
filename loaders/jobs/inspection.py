"""Say what a file is, from its headers alone. For safetensors files this never imports torch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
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
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC
from ..families.relatives import relative_in
from ..families.sizing import sizes_of
from ..families.survey import Contents, Found, Opened, survey
from ..files.hashes import SourceHashes, civitai_note
from ..files.proof import HASH_FIELD
from ..files.shards import Tensors
from ..files.sources import Source, models_in
from ..lora.file import LoraFile, describe_modules, read_lora, unknown_type
from ..lora.guess import made_for
from ..lora.names import is_text_module
from ..lora.peft import read_config
from ..lora.scaling import Scaling
from ..lora.sidecars import triggers_of
from ..recipe.as_text import recipe_lines
from ..recipe.metadata import RECIPE_FIELD, RESULT_HASH, credit_of, read_recipe, trigger_words, with_triggers
from ..recipe.tree import FromFile

_SHOWN_KEY_CHARACTERS = 60
_SHOWN_VALUE_CHARACTERS = 120
_SHOWN_FIELDS = 30
_SHOWN_APART = (RECIPE_FIELD, "modelspec.title", "modelspec.author")


@dataclass
class Inspection:
    """What a file or folder turned out to be. A field that does not apply, or was not reached, is empty."""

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
    sha256: dict[str, str] = field(default_factory=dict)
    """Of each whole file, if that was asked for."""

    def as_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def as_report(self) -> Report:
        """The same facts as lines of text, with the problems first among the warnings."""
        notes = [f"{title}: {text}" for title, text in self._facts().items() if text]
        if self.recipe:
            notes += recipe_lines(self.recipe)
        notes += self.notes
        notes += _metadata_lines(self.metadata)
        return Report(self.summary, [*self.problems, *self.warnings], notes)

    def _facts(self) -> dict[str, str]:
        """The text of each fact by its title. Some texts may be empty."""
        facts = {name.capitalize(): text for name, text in credit_of(self.metadata).items()}
        facts["Trigger words"] = self.lora["trigger_words"] if self.lora else trigger_words(self.metadata)
        facts["File"] = self.name
        if self.layout:
            prefix = f"under {self.prefix}" if self.prefix else "no prefix"
            facts["Layout"] = f"{self.layout}, {prefix}"
        if self.parameters:
            facts["Parameters"] = f"{self.parameters:,}"
        facts["Sizes"] = _pairs_text(self.sizes)
        facts["Size at each precision"] = ", ".join(f"{name} {size_text(size)}" for name, size in self.bytes_at.items())
        if len(self.shards) > 1:
            facts["Shards"] = f"{len(self.shards)} ({first_few(self.shards, 2)})"
        if len(self.components) > 1:
            facts["Holds"] = ", ".join(self.components)
        facts["Goes with"] = _pairs_text(self.goes_with)
        if self.lora:
            facts["LoRA"] = _pairs_text(self.lora | {"trigger_words": ""})
        return facts


def _pairs_text(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in values.items() if value)


def _metadata_lines(metadata: Mapping[str, str]) -> list[str]:
    """A short line for each of the first fields. Those that have lines of their own are left out."""
    keys = [key for key in metadata if key not in _SHOWN_APART]
    lines = []
    for key in keys[:_SHOWN_FIELDS]:
        value = " ".join(metadata[key].split())
        if value.startswith("data:image/"):
            value = "a picture"
        elif len(value) > _SHOWN_VALUE_CHARACTERS:
            value = value[:_SHOWN_VALUE_CHARACTERS] + "..."
        lines.append(f"Metadata {key[:_SHOWN_KEY_CHARACTERS]}: {value}")
    if len(keys) > _SHOWN_FIELDS:
        lines.append(f"And {counted(len(keys) - _SHOWN_FIELDS, 'more metadata field')}.")
    return lines


def inspect(source: Source, *, hash: bool = False) -> Inspection:
    """Describe a model, a folder or a LoRA. A bad file is no error here: it is listed under `problems`.

    With `hash`, each file is read whole, for the hash that Civitai shows.
    """
    result = Inspection(Path(source).name)
    report = Report()
    try:
        contents = survey(source)
        if hash:
            _add_hashes(contents, result, report)
        _describe(contents, result, report)
    except WeightloomError as error:
        result.problems.append(str(error))
    result.problems = list(dict.fromkeys(result.problems))
    result.summary = result.summary or "Cannot be loaded"
    result.warnings = report.warnings
    result.notes = report.notes
    return result


def is_sound_lora(source: Source) -> bool:
    """True for a LoRA in which `inspect` would find no problem. It makes the same checks, and describes nothing."""
    with suppress(WeightloomError):
        contents = survey(source)
        if contents.is_lora and not contents.errors:
            open_as_is(contents)
            lora_file, _ = _read_with_alpha(contents.sets[0], Report())
            return not lora_file.unknown
    return False


def _read_with_alpha(tensors: Tensors, report: Report) -> tuple[LoraFile, str]:
    """A LoRA's modules, and where their alpha comes from."""
    lora_file = read_lora(tensors)
    return lora_file, Scaling(tensors, lora_file.modules, read_config(tensors, report)).alpha_source()


def models_among(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield each source, or each model under it if it is a folder of unrelated ones."""
    for source in sources:
        try:
            yield from models_in(source)
        except WeightloomError:  # which inspecting it will say
            yield source


def _add_hashes(contents: Contents, result: Inspection, report: Report) -> None:
    with SourceHashes() as hashes:
        for file in dict.fromkeys(shard for tensors in contents.sets for shard in tensors.shards):
            result.sha256[file.name] = hashes.result(file)
            report.note(civitai_note(file.name, result.sha256[file.name]))


def _describe(contents: Contents, result: Inspection, report: Report) -> None:
    """Fill in `result` step by step, so that it keeps what was learnt before an error."""
    result.name = contents.name
    result.problems += [str(error) for error in contents.errors]
    components = [found.component for found in contents.found]
    families = sorted({component.family for component in components}, key=FAMILIES.index)
    unknown = unknown_model(contents)
    result.components = _component_names(families, has_unknown_model=unknown is not None)

    known = None if unknown else contents.of(families)
    main_model = known or unknown or contents.opened[0]
    _describe_files(contents, main_model.tensors, result, report)
    if len(contents.opened) == 1:
        objection = stock_objection(contents.name, components)
        if objection:
            report.warn(objection)

    if known:
        _describe_known_model(contents, known, result, report)
    elif contents.is_lora:
        _describe_lora(contents, main_model.tensors, result, report)
    else:
        _describe_unknown_model(contents, unknown or contents.opened[0], result, report)


def _component_names(families: list[Family], *, has_unknown_model: bool) -> list[str]:
    """The names of the models in a source. One that is a part of another there, as Anima's adapter is, is left out."""
    parts = [family.companions.part.family for family in families if family.companions.part]
    names = [family.name for family in families if family not in parts]
    if has_unknown_model:
        names.insert(0, GENERIC)
    return names


def _describe_files(contents: Contents, main_tensors: Tensors, result: Inspection, report: Report) -> None:
    """Fill in the size of the whole source, and the shards, recipe and metadata of its main model."""
    result.shards = [shard.path.name for shard in main_tensors.shards]
    for tensors in contents.sets:
        result.bytes += sum(shard.size for shard in tensors.shards)
    result.recipe = read_recipe(main_tensors.metadata, report)
    if result.recipe and HASH_FIELD in main_tensors.metadata and result.recipe.get("layout") != "diffusers":
        result.recipe[RESULT_HASH] = main_tensors.metadata[HASH_FIELD]
    result.metadata = main_tensors.metadata


def _summarise(result: Inspection, checkpoint: Checkpoint, *description: str) -> None:
    """Fill in the precision, the parameters and the summary.

    Each kind of source is summarised roughly before it is checked, in case that fails, and again afterwards.
    """
    result.precision = checkpoint.precision
    result.parameters = checkpoint.parameters
    result.summary = " · ".join([*description, checkpoint.precision, size_text(result.bytes)])


def _describe_known_model(contents: Contents, known: Found, result: Inspection, report: Report) -> None:
    component = known.component
    family = component.family
    result.family = family.name
    result.kind = family.kind
    result.layout = component.layout
    result.prefix = component.prefix
    _summarise(result, Checkpoint(contents.name, component.weights), family.label)

    recipe = FromFile(contents.path, take=(family.name,))
    checkpoint = open_model(recipe, report, contents, whole=False)
    result.sizes = dict(checkpoint.sizes)
    result.goes_with = dict(family.companions.goes_with(checkpoint.sizes))
    _summarise(result, checkpoint, *family.describe(checkpoint.sizes))
    result.bytes_at = sizes_of(checkpoint)

    # These two are called for the warnings and the error that loading would give.
    checkpoint.without_extra_parts(report)
    part = family.companions.part
    if part and not part.is_in(checkpoint):
        open_model(recipe, report, contents)


def _describe_lora(contents: Contents, tensors: Tensors, result: Inspection, report: Report) -> None:
    result.family = "lora"
    result.kind = "lora"
    model_label = made_for(tensors.weights, tensors.metadata)
    checkpoint = open_as_is(contents)
    _summarise(result, checkpoint, f"{model_label or ''} LoRA".strip())

    lora_file, alpha_from = _read_with_alpha(tensors, report)
    modules = lora_file.modules
    if lora_file.unknown:
        result.problems.append(str(unknown_type(tensors.name, lora_file.unknown)))
    kinds, rank = describe_modules(modules)
    text_modules = [module for module in modules if is_text_module(module.name)]
    result.lora = {
        "for": model_label,
        "type": kinds,
        "rank": rank.removeprefix("rank "),
        "modules": len(modules),
        "text_encoder_modules": len(text_modules),
        "alpha_from": alpha_from,
        "trigger_words": trigger_words(with_triggers(tensors.metadata, triggers_of(tensors, report))),
    }
    _summarise(result, checkpoint, f"{model_label or ''} {kinds}".strip(), rank)


def _describe_unknown_model(contents: Contents, unknown: Opened, result: Inspection, report: Report) -> None:
    _summarise(result, Checkpoint(contents.name, unknown.weights), "Unknown model")

    checkpoint = open_model(FromFile(contents.path), report, contents)
    result.bytes_at = sizes_of(checkpoint)
    result.kind = "model"
    result.prefix = checkpoint.prefix
    _summarise(result, checkpoint, *checkpoint.family_or_generic.describe({}))

    relative = relative_in(checkpoint)
    if relative:
        report.note(f"It is {relative.label}. {relative.remedy}")
    report.note("Weightloom has no loader for it, but can convert it, merge it and bake LoRAs into it.")
