"""Change the fields in a file's header, and nothing else."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few, size_text
from ..families.settings import SETTINGS_FIELD
from ..files.container import GGUF_SUFFIX, Container, open_container
from ..files.editing import Changes
from ..files.gguf_reading import raw_header
from ..files.output import CONFIG, SUFFIX, Output
from ..files.proof import PROOF_FIELD, proven_keys
from ..files.shards import open_set
from ..files.sidecars import copy_sidecar
from ..files.sources import Source, has_library_name, locate, one_set
from ..files.stored import display_name
from ..lora.peft import CONFIG_FILE, read_config
from ..lora.peft import HEADER_FIELD as PEFT_FIELD
from ..lora.sidecars import header_triggers, sidecar_picture, sidecar_triggers, triggers_of
from ..recipe.as_json import header_text
from ..recipe.metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS, provenance_of, read_recipe
from ..recipe.model_card import SPEC, other_spellings, settable_key, spec_version
from ..recipe.privacy import other_mentions_removed, training_keys
from ..sinks.options import SaveKeywords, SaveOptions
from ..sinks.save_job import SaveJob, start_save
from .api import open_checkpoint
from .verify import check_if_ours, proof_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_NAMED = 20
_MOST_QUOTED = 300
_SHORTEST_MENTION = 4
_TRAINING = "training"


class NothingToRemoveError(WeightloomError):
    """The file lacks what was to be taken out."""


def edit(
    source: Source, out: Source, *, remove: Sequence[str] | str = (), **save_keywords: Unpack[SaveKeywords]
) -> Report:
    """Write a copy of a model or LoRA with the fields in `metadata` replaced, and those in `remove` taken out.

    An empty value takes its field out too. Removing `workflow` also removes `prompt`, and `training` removes what the
    trainer recorded of its folders, captions and settings.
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
    asked = _changes(container, job.options.card, removals, report)
    _refuse_other_types(container, asked)
    check_if_ours(container, lambda size: job.advance())
    changes = {**_from_sidecars(container, asked, removals, report), **asked}
    changes |= _own_fields(job, container, changes, asked)

    with job.staging(file.size) as path:
        job.copy_file(container, changes, path)
        size = path.stat().st_size
        verdict = job.verdict(path)

    job.summarise([f"{file.name}, edited", size_text(size)], verdict)
    _report_changes(asked, report, is_exact_copy=not changes)
    report.note("Read back from the disk and compared: every byte. Its tensors are unchanged.")
    job.report_left_out([provenance_of(file.name, open_set(one_set(file.path), any_type=True))])
    _warn_of_mentions(container.metadata, changes, report)
    _see_to_sidecars(file.path, job.path, changes, report)


def _changes(container: Container, card: Mapping[str, str], removals: Sequence[str], report: Report) -> Changes:
    """The fields that really change. Where a header says one thing twice, or the recipe repeats it, all do."""
    metadata = container.metadata
    wanted: dict[str, str | None] = {}
    absent = []
    for name in removals:
        keys = _keys_to_remove(name.strip(), metadata)
        if any(key in card for key in keys):
            raise WeightloomError(f"{name[:60]!r} is both given a value and removed. Choose one.")
        is_a_field = any(key in metadata or key in container.arrays for key in keys)
        if not is_a_field and not other_mentions_removed(metadata, keys):
            absent.append(name)
        wanted |= dict.fromkeys(keys)
    wanted = {**other_mentions_removed(metadata, list(wanted)), **wanted}
    for key, value in card.items():
        wanted |= dict.fromkeys(other_spellings(key, metadata), value)
    wanted |= card
    changes = {key: value for key, value in wanted.items() if metadata.get(key) != value}
    changes |= {key: None for key, value in wanted.items() if value is None and key in container.arrays}

    for name in absent:
        lack = f"{container.file.name} has no {name[:60]} to take out"
        # After a mistyped name, the copy would pass for cleaned.
        if not changes or not _is_known_name(name.strip()):
            raise NothingToRemoveError(f"{lack}, so nothing was written. Inspect lists the fields that it has.")
        report.note(f"{lack}.")
    return changes


def _is_known_name(name: str) -> bool:
    """True for a name that cannot be a slip: a field of a model card, or a group of fields."""
    return name.lower() in (_TRAINING, *WORKFLOW_FIELDS, RECIPE_FIELD) or settable_key(name) != name


def _from_sidecars(container: Container, asked: Changes, removals: Sequence[str], report: Report) -> Changes:
    """The fields that the copy needs in order to act as its source does, which had them from the files beside it."""
    tensors = open_set(one_set(container.file.path), any_type=True)
    fields = {}
    config = None if PEFT_FIELD in container.metadata else read_config(tensors)
    if config:
        settings = {key: value for key, value in config.by_component[""].items() if key != "base_model_name_or_path"}
        fields[PEFT_FIELD] = json.dumps(settings)
        report.note(f"Its strength was in {CONFIG_FILE}, and is now in its header.")
    if has_library_name(container.file.path):
        with suppress(WeightloomError):  # a model that does not open has no settings to keep
            checkpoint = open_checkpoint(container.file.path)
            fields |= {key: value for key, value in checkpoint.metadata.items() if key == SETTINGS_FIELD}

    removed = [key for name in removals for key in _keys_to_remove(name.strip(), container.metadata)]
    remaining = {key: value for key, value in container.metadata.items() if key not in removed}
    words = triggers_of(tensors, report)
    if words and words != header_triggers(remaining) and TRIGGER_FIELD not in (*asked, *removed):
        fields |= dict.fromkeys([TRIGGER_FIELD, *other_spellings(TRIGGER_FIELD, remaining)], words)
        report.note(f"Its trigger words are now in its header: {words[:_MOST_QUOTED]}")
    return {key: value for key, value in fields.items() if container.metadata.get(key) != value}


def _keys_to_remove(name: str, metadata: Mapping[str, str]) -> list[str]:
    if name.lower() == "workflow":
        return list(WORKFLOW_FIELDS)
    if name.lower() == _TRAINING:
        return training_keys(metadata)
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


def _own_fields(job: SaveJob, container: Container, changes: Changes, asked: Changes) -> Changes:
    """What must change as well for the header to stay true."""
    metadata = container.metadata
    given = {key: value for key, value in changes.items() if value is not None}
    fields: dict[str, str | None] = {key: value for key, value in spec_version(given).items() if key not in metadata}
    edited = {key: value for key, value in {**metadata, **changes}.items() if value is not None}

    recipe = read_recipe(edited) or {}
    card = recipe.get("card")
    if isinstance(card, dict) and card.keys() & given.keys():  # or a rebuild would bring the old value back
        card = {key: given.get(key, value) for key, value in card.items()}
        fields[RECIPE_FIELD] = header_text({**recipe, "card": card})

    meaningful = [key for key in proven_keys({**metadata, **changes}) if key in changes]
    chosen = [key for key in meaningful if key in asked]
    if chosen:
        job.report.warn(f"Programs go by {first_few(chosen)} when they use this file, so it may now draw differently.")
    if meaningful and PROOF_FIELD in metadata:
        arrays = {key: read for key, read in container.arrays.items() if key not in changes}
        fields[PROOF_FIELD] = proof_for(replace(container, metadata=edited, arrays=arrays), lambda size: job.advance())
    return fields


def _report_changes(changes: Changes, report: Report, *, is_exact_copy: bool) -> None:
    if is_exact_copy:
        report.warn("Nothing was to be changed, so this is an exact copy.")
        return
    report.warn(
        "The file's hash has changed, so Civitai will not link pictures that were made with the old file to it."
    )
    for verb, is_set in (("Changed", True), ("Took out", False)):
        keys = [key for key, value in changes.items() if (value is not None) == is_set]
        if keys:
            report.note(f"{verb} {first_few(keys, _MOST_NAMED)}.")


def _warn_of_mentions(metadata: Mapping[str, str], changes: Changes, report: Report) -> None:
    """Warn where a removed field of the model card is part of another text, such as a description."""
    edited = {**metadata, **changes}
    for key, old in metadata.items():
        if edited[key] is None and key.startswith(SPEC) and len(old) >= _SHORTEST_MENTION:
            others = [other for other, value in edited.items() if value and old in value]
            if others:
                report.warn(f"{old[:60]!r} is still part of {first_few(others)}. Change or remove that too.")


def _see_to_sidecars(source: Path, saved: Path, changes: Changes, report: Report) -> None:
    """Put the source's preview beside the copy. In the header, it would go to whoever gets the file."""
    picture = sidecar_picture(source)
    if picture and not sidecar_picture(saved):
        target = saved.with_name(saved.stem + picture.name.removeprefix(source.stem))
        copy_sidecar(picture, target, report, force=False)
    if has_library_name(source) and source.parent != saved.parent and (source.parent / CONFIG).is_file():
        report.warn(
            f"diffusers and transformers need the {CONFIG} of {display_name(source)}. Copy it beside {saved.name}."
        )
    if TRIGGER_FIELD in changes:
        words = sidecar_triggers(saved, report)
        if words and words != changes[TRIGGER_FIELD]:
            report.warn(f"A sidecar of {saved.name} gives other trigger words, which win. Correct them there too.")
