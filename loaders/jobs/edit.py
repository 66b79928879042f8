"""Change the fields in a file's header, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few, size_text
from ..files.container import GGUF_SUFFIX, Container, open_container
from ..files.editing import Changes, applied
from ..files.output import CONFIG, SUFFIX, Output
from ..files.shards import open_set
from ..files.sidecars import copy_sidecar
from ..files.sources import Source, has_library_name, locate, one_set
from ..files.stored import display_name
from ..lora.sidecars import sidecar_picture, sidecar_triggers
from ..recipe.metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS, provenance_of
from ..recipe.model_card import SPEC
from ..sinks.options import SaveKeywords, SaveOptions
from ..sinks.save_job import SaveJob, start_save
from .edited_fields import asked_changes, from_sidecars, own_fields, plain_thumbnail
from .verify import check_if_ours

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_NAMED = 20
_SHORTEST_MENTION = 4


def edit(
    source: Source, out: Source, *, remove: Sequence[str] | str = (), **save_keywords: Unpack[SaveKeywords]
) -> Report:
    """Write a copy of a model or LoRA with the fields in `metadata` replaced, and those in `remove` taken out.

    An empty value takes its field out too. Removing `workflow` also removes `prompt`, `training` removes what the
    trainer recorded of its folders, captions and settings, and `recipe` leaves only its licences and credits.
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
    asked = asked_changes(container, job.options.card, removals, report)
    check_if_ours(container, lambda size: job.advance())
    if asked:
        asked = {**plain_thumbnail(container.metadata), **asked}
    changes = {**from_sidecars(container, asked, removals, report), **asked}
    changes |= own_fields(container, changes, job.options.card, report, lambda size: job.advance())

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


def _report_changes(changes: Changes, report: Report, *, is_exact_copy: bool) -> None:
    if is_exact_copy:
        report.warn("Nothing was to be changed, so this is an exact copy.")
        return
    report.warn(
        "The file's hash has changed, so Civitai will not link pictures that were made with the old file to it."
    )
    changed = [key for key, value in changes.items() if value is not None]
    removed = [key for key, value in changes.items() if value is None]
    if changed:
        report.note(f"Changed {first_few(changed, _MOST_NAMED)}.")
    if removed:
        report.note(f"Took out {first_few(removed, _MOST_NAMED)}.")


def _warn_of_mentions(metadata: Mapping[str, str], changes: Changes, report: Report) -> None:
    """Warn where a removed field of the model card, or its old trigger words, are still part of another text."""
    edited = applied(metadata, changes)
    for key, old in metadata.items():
        is_gone = key not in edited or (key == TRIGGER_FIELD and old not in edited[key])
        if is_gone and key.startswith(SPEC) and len(old) >= _SHORTEST_MENTION:
            others = [other for other, value in edited.items() if old in value]
            if others:
                report.warn(f"{old[:60]!r} is still part of {first_few(others)}. Change or remove that too.")
    if RECIPE_FIELD in metadata and RECIPE_FIELD not in edited:
        if any(key in edited for key in WORKFLOW_FIELDS):
            report.warn("Its workflow still names its source files. Remove that too.")
        else:
            report.note("It names no source file now. It keeps their licences and credits, and its trigger words.")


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
