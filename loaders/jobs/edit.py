"""Change the fields in a file's header, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few, size_text
from ..files.container import GGUF_SUFFIX, Container, open_container
from ..files.editing import Changes, edited_header
from ..files.formats import SAFETENSORS, Gguf
from ..files.gguf_reading import raw_header
from ..files.output import CONFIG, SUFFIX, Output
from ..files.proof import PROOF_FIELD, proven_keys
from ..files.sources import Source, has_library_name, locate, one_set
from ..files.stored import Extent, display_name
from ..files.writer import copy_file
from ..lora.peft import CONFIG_FILE
from ..lora.sidecars import sidecar_triggers
from ..recipe.as_json import header_text
from ..recipe.metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS, read_recipe
from ..recipe.model_card import other_spellings, settable_key, spec_version
from ..sinks.options import SaveKeywords, SaveOptions
from ..sinks.save_job import VERIFIED, SaveJob, start_save
from .verify import proof_with

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_NAMED = 20


def edit(
    source: Source, out: Source, *, remove: Sequence[str] | str = (), **save_keywords: Unpack[SaveKeywords]
) -> Report:
    """Write a copy of a model or LoRA with the fields in `metadata` replaced, and those in `remove` taken out.

    An empty value takes its field out too, and removing `workflow` also removes `prompt`.
    It also takes `force` and `progress`.
    """
    options = SaveOptions.from_keywords(**save_keywords)
    removals = [remove] if isinstance(remove, str) else list(remove)
    for name, value in (save_keywords.get("metadata") or {}).items():
        if isinstance(value, str) and not value.strip():
            removals.append(name)
    container = open_editable(locate(source))
    output = Output.at(out, force=options.force, named=[source], gguf=True)
    if (output.path.suffix.lower() == GGUF_SUFFIX) != container.is_gguf:
        raise WeightloomError(
            f"Editing keeps the format of {container.file.name}. End the name {output.path.name} with "
            f"{suffix_of(container)}."
        )
    with start_save(output, options) as job:
        save_edited(job, container, removals)
    return job.report


def open_editable(path: Path) -> Container:
    """Open a model that is one file with a header."""
    shard_set = one_set(path)
    if len(shard_set.shards) > 1:
        raise WeightloomError(
            f"{display_name(path)} is one model in several files. Convert it into one file, and edit that."
        )
    container = open_container(shard_set.shards[0], any_type=True)
    if not container.data_start:
        raise WeightloomError(
            f"{container.file.name} is a PyTorch file, which has no fields to edit. "
            "Save it as .safetensors with Convert Model File or Save LoRA, and edit that."
        )
    return container


def suffix_of(container: Container) -> str:
    return GGUF_SUFFIX if container.is_gguf else SUFFIX


def save_edited(job: SaveJob, container: Container, removals: Sequence[str]) -> None:
    """Write a file again with the job's model card in its header, and without some fields."""
    file, report = container.file, job.report
    job.output.check([file])
    changes = _changes(container, job.options.card, removals, report)
    _refuse_other_types(container, changes)
    header = edited_header(container, {**changes, **_own_fields(container, changes, report)})
    data = Extent(file, container.data_start, file.size - container.data_start)
    edited = {**container.metadata, **changes}

    job.expect(data.length)
    job.holds_workflow = any(edited.get(key) for key in WORKFLOW_FIELDS)
    size = len(header) + data.length
    with job.staging(size) as path:
        copy_file(path, job.output.path.name, header, data, job.advance, Gguf() if container.is_gguf else SAFETENSORS)

    job.summarise([f"{file.name}, edited", size_text(size)], VERIFIED)
    _report_changes(changes, report)
    report.note("Read back from the disk and compared: every byte. Its tensors are unchanged.")
    _warn_of_sidecars(file.path, job.path, changes, report)


def _changes(container: Container, card: Mapping[str, str], removals: Sequence[str], report: Report) -> Changes:
    """The fields that really change. Where a header says one thing twice, both do."""
    metadata = container.metadata
    wanted: dict[str, str | None] = {}
    for name in removals:
        keys = _keys_to_remove(name.strip(), metadata)
        if any(key in card for key in keys):
            raise WeightloomError(f"{name[:60]!r} is both given a value and removed. Choose one.")
        if not any(key in metadata or key in container.arrays for key in keys):
            report.note(f"{container.file.name} has no {name[:60]} to take out.")
        wanted |= dict.fromkeys(keys)
    for key, value in card.items():
        wanted |= dict.fromkeys(other_spellings(key, metadata), value)
    wanted |= card
    changes = {key: value for key, value in wanted.items() if metadata.get(key) != value}
    return changes | {key: None for key, value in wanted.items() if value is None and key in container.arrays}


def _keys_to_remove(name: str, metadata: Mapping[str, str]) -> list[str]:
    if name.lower() == "workflow":
        return list(WORKFLOW_FIELDS)
    if name in (*WORKFLOW_FIELDS, RECIPE_FIELD):
        return [name]
    try:
        key = settable_key(name)
    except WeightloomError:
        raise WeightloomError(f"{name[:60]!r} is needed to read or check the file, so it stays. Leave it in.") from None
    return [key, *other_spellings(key, metadata)]


def _refuse_other_types(container: Container, changes: Changes) -> None:
    """A GGUF file's numbers and lists would no longer be read if they became text."""
    if not container.is_gguf:
        return
    raw = raw_header(container.file)
    for key, value in changes.items():
        if value is not None and key in raw.fields and key not in raw.text_fields:
            raise WeightloomError(
                f"{key[:60]} in {container.file.name} is not text, so it cannot be set. Leave it out."
            )


def _own_fields(container: Container, changes: Changes, report: Report) -> Changes:
    """What must change as well for the header to stay true."""
    metadata = container.metadata
    given = {key: value for key, value in changes.items() if value is not None}
    fields: dict[str, str | None] = {key: value for key, value in spec_version(given).items() if key not in metadata}

    recipe = read_recipe(metadata) or {}
    card = recipe.get("card")
    if isinstance(card, dict) and card.keys() & changes.keys() and RECIPE_FIELD not in changes:
        # Or a rebuild would bring the old value back.
        card = {key: changes.get(key, value) for key, value in card.items() if changes.get(key, value) is not None}
        fields[RECIPE_FIELD] = header_text({**recipe, "card": card})

    meaningful = [key for key in proven_keys({**metadata, **changes}) if key in changes]
    if meaningful:
        report.warn(f"Programs go by {first_few(meaningful)} when they use this file, so it may now draw differently.")
        if PROOF_FIELD in metadata:
            edited = {key: value for key, value in {**metadata, **changes}.items() if value is not None}
            arrays = {key: read for key, read in container.arrays.items() if key not in changes}
            fields[PROOF_FIELD] = proof_with(container, replace(container, metadata=edited, arrays=arrays))
    return fields


def _report_changes(changes: Changes, report: Report) -> None:
    if not changes:
        report.warn("Nothing was to be changed, so this is an exact copy.")
        return
    report.warn(
        "The file's hash has changed, so Civitai will not link pictures that were made with the old file to it."
    )
    for verb, is_set in (("Set", True), ("Took out", False)):
        keys = [key for key, value in changes.items() if (value is not None) == is_set]
        if keys:
            report.note(f"{verb} {first_few(keys, _MOST_NAMED)}.")


def _warn_of_sidecars(source: Path, saved: Path, changes: Changes, report: Report) -> None:
    if has_library_name(source) and source.parent != saved.parent:
        for name in (CONFIG_FILE, CONFIG):
            if (source.parent / name).is_file():
                report.warn(f"{display_name(source)} is read with the {name} beside it. Copy that beside {saved.name}.")
    if TRIGGER_FIELD in changes:
        words = sidecar_triggers(saved, report)
        if words and words != changes[TRIGGER_FIELD]:
            report.warn(f"A sidecar of {saved.name} gives other trigger words, which win. Correct them there too.")
