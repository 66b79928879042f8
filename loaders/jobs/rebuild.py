"""Make a file again from its recipe. A recipe is data: all it can do is name files by their hashes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..building.build import build, refuse_unrepeatable
from ..building.from_json import from_json, lora_from_json
from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.base import Family
from ..files.container import open_container, parse_json, read_json
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.proof import HASH_FIELD
from ..files.shards import open_set
from ..files.sources import Source, components_of, locate, one_set
from ..files.stored import SourceFile, display_name
from ..quant.precision import Precision
from ..recipe.as_json import Json
from ..recipe.lora import OtherModel
from ..recipe.metadata import FORMAT_VERSION, KEEP_TRAINING, RECIPE_FIELD, RESULT_HASH, WORKFLOW_FIELDS, is_made_anew
from ..recipe.model_card import read_card
from ..recipe.tree import Recipe
from ..sinks.model_file import save_model
from ..sinks.options import ModelFormat, SaveKeywords, SaveOptions
from ..sinks.save_job import Original, SaveJob
from .source_finder import SourceFinder

if TYPE_CHECKING:
    from typing_extensions import Unpack


def rebuild(
    source: Source,
    out: Source,
    *,
    search: Sequence[Source] | Source = (),
    precision: str | None = None,
    device: str = "cpu",
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Make a model or LoRA again from the recipe in a saved file, or in a JSON file.

    Its sources are found by their hashes in `search`, or else in the recipe's own folder, and in folders below.
    It also takes `force`, `progress` and `metadata`.
    """
    path = locate(source)
    options = SaveOptions.from_keywords(device, **save_keywords)
    recipe, header = _recipe_in(path)
    stated_hash = recipe.get(RESULT_HASH)
    _refuse_newer(recipe, path.name)
    if precision is not None:
        recipe = _at_precision(recipe, precision, path.name)
    folders = _search_folders(search) or [path.parent]
    is_folder = recipe.get("layout") == "diffusers"
    output = Output.at(out, force=options.force, named=[path], folder=is_folder, gguf=not _is_lora(recipe))
    options = replace(
        options,
        card={**_card_in(recipe), **options.card},
        workflow={key: text for key, text in (header or {}).items() if key in WORKFLOW_FIELDS},
        keep_training=recipe.get(KEEP_TRAINING) is True,
    )

    with SourceHashes() as hashes:
        finder = SourceFinder(folders, hashes, options.progress)
        job = SaveJob(output, options, Report(), hashes, original=_original(recipe, header, finder))
        if _is_lora(recipe):
            _rebuild_lora(job, recipe, finder, path.name)
        else:
            _rebuild_model(job, recipe, finder, path.name)
    job.report_for_publishing()
    if precision is not None or is_folder:
        job.report.note("It was not compared with the original, since it is a folder or has a precision of your own.")
    elif header and path.is_file():
        _compare(path, output.path, device, job.report)
    else:
        _compare_hash(stated_hash, output.path, job.report)
    return job.report


def _rebuild_model(job: SaveJob, recipe: Json, finder: SourceFinder, name: str) -> None:
    saved = from_json(recipe, finder.locate, name)
    _check_sources(job, [saved.model, *saved.companions], finder)
    model_format = ModelFormat(saved.precision, saved.layout, saved.prefix)
    model = build(saved.model, job.report, other=OtherModel.ELSEWHERE)
    companions = [build(companion, job.report, other=OtherModel.ELSEWHERE) for companion in saved.companions]
    _check_family(recipe, model.family_or_generic, name)
    save_model(job, model, model_format, companions)


def _rebuild_lora(job: SaveJob, recipe: Json, finder: SourceFinder, name: str) -> None:
    from ..sinks.lora_file import save_new_lora  # these import torch
    from .new_loras import plan_recipe

    saved = lora_from_json(recipe, finder.locate, name)
    _check_sources(job, saved.models(), finder)
    plan = plan_recipe(saved, job.report)
    _check_family(recipe, plan.family, name)
    save_new_lora(job, plan)


def _check_family(recipe: Json, family: Family, name: str) -> None:
    if recipe["family"] != family.name:
        stated = recipe["family"][:40]
        raise WeightloomError(
            f"In the recipe of {name}, family is {stated}, but its sources are {family.name}. Correct it."
        )


def _check_sources(job: SaveJob, models: Sequence[Recipe], finder: SourceFinder) -> None:
    """Refuse a recipe that cannot be repeated, and keep every source that it names from being replaced."""
    refuse_unrepeatable(models)
    finder.refuse_missing()
    job.protect(finder.found)


def _recipe_in(path: Path) -> tuple[Json, Mapping[str, str] | None]:
    """Return the recipe, and the header that it stood in. A JSON file has no header."""
    if path.suffix.lower() in (".json", ".txt"):
        fields = read_json(SourceFile.at(path))
        if isinstance(fields.get("recipe"), dict):  # as inspect --json has it
            return fields["recipe"], None
        return fields, None
    header = _header_with_recipe(path)
    try:
        return parse_json(header[RECIPE_FIELD]), header
    except (KeyError, ValueError):
        raise WeightloomError(
            f"{display_name(path)} has no recipe that can be read. Choose a file that Weightloom saved."
        ) from None


def _header_with_recipe(path: Path) -> Mapping[str, str]:
    for component in components_of(path).values():
        metadata = open_set(one_set(component)).metadata
        if RECIPE_FIELD in metadata:
            return metadata
    return {}


def _refuse_newer(recipe: Json, name: str) -> None:
    version = recipe.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WeightloomError(f"{name} was saved by a newer Weightloom. Update Weightloom to rebuild it.")


def _is_lora(recipe: Json) -> bool:
    return "stack" in recipe or "extract" in recipe


def _at_precision(recipe: Json, precision_name: str, name: str) -> Json:
    """Return the recipe with another precision."""
    if _is_lora(recipe):
        raise WeightloomError(f"{name} is a LoRA, which has no precision to choose. Leave that out.")
    precision = Precision(precision_name, str(recipe.get("keep_layers", "")))
    changed = {key: value for key, value in recipe.items() if key not in ("keep_layers", "convrot", "fast_fp8")}
    changed |= precision.as_recipe()
    if precision.quantises:  # which a diffusers folder cannot hold
        changed["layout"] = "native"
    return changed


def _search_folders(search: Sequence[Source] | Source) -> list[Path]:
    named = [search] if isinstance(search, str | os.PathLike) else search
    folders = [locate(folder) for folder in named]
    for folder in folders:
        if not folder.is_dir():
            raise WeightloomError(f"{folder.name} is not a folder. Give --search the folder that it is in.")
    return folders


def _card_in(recipe: Json) -> dict[str, str]:
    """Return the recipe's model card, without a thumbnail, which could name a file."""
    card = recipe.get("card")
    if not isinstance(card, dict):
        return {}
    return read_card({key: value for key, value in card.items() if "thumbnail" not in key.lower()})


def _original(recipe: Json, header: Mapping[str, str] | None, finder: SourceFinder) -> Original:
    unversioned = {key: value for key, value in recipe.items() if key not in ("format_version", RESULT_HASH)}
    if header is None:
        return Original(unversioned, None, finder.refuse_others)
    inherited = {key: value for key, value in header.items() if not is_made_anew(key)}
    return Original(unversioned, inherited, finder.refuse_others)


def _compare(original: Path, rebuilt: Path, device: str, report: Report) -> None:
    """Say whether the new file's tensors are those that the original was saved with, and if not, how they differ."""
    if _contents_of(original) == _contents_of(rebuilt):
        report.note(f"Its tensors are exactly those that {original.name} was saved with.")
        return
    from .comparison import report_difference  # which imports torch

    report_difference(original, rebuilt, device, report)


def _compare_hash(stated: object, rebuilt: Path, report: Report) -> None:
    """Say whether the new file's data has the hash that a shared recipe states."""
    if not stated:
        report.warn(
            f"The recipe has no {RESULT_HASH}, so the result could not be compared with the original. "
            "A recipe from weightloom inspect --json has one."
        )
    elif str(stated).strip().lower() == open_container(rebuilt).metadata[HASH_FIELD]:
        report.note("Its tensors are exactly those of the file that the recipe came from.")
    else:
        report.warn(
            "Its tensors are not exactly those of the file that the recipe came from. Unless the recipe was edited, "
            "that file was made on another kind of device, or by another version of Weightloom. Try another --device."
        )


def _contents_of(path: Path) -> tuple[str | None, dict[str, object]]:
    """Return the hash of a file's data as it was saved, and each tensor's type and shape."""
    container = open_container(path)
    tensors = container.weights.items()
    listing: dict[str, object] = {name: (tensor.block_type or tensor.dtype, tensor.shape) for name, tensor in tensors}
    return container.metadata.get(HASH_FIELD), listing
