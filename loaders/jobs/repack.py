"""Join shards and components of any model, known or not, into one file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Plain, Stored
from ..core.wording import counted, first_few, size_text
from ..families.all_in_one import stock_objection
from ..families.identify import find_components
from ..families.survey import holds_a_lora
from ..files.container import open_container
from ..files.output import Output, remove_source
from ..files.proof import PROOF_FIELD
from ..files.receipts import Receipt, find_receipt
from ..files.shards import open_set
from ..files.sources import Source, components_of, files_behind, locate, one_set
from ..files.stored import SourceFile, bytes_of
from ..lora.peft import read_config
from ..quant.precision import PLAIN
from ..recipe.as_json import HashOf, Json, provenance_json
from ..recipe.metadata import RECIPE_FIELD, provenance
from ..recipe.model_card import with_card
from ..recipe.tree import Provenance
from ..sinks.options import SaveKeywords, SaveOptions, key_prefix
from ..sinks.save_job import READ_BACK, Header, SaveJob, start_save
from .repack_contents import ShardSet, joined_metadata, named_tensors, not_wholly_copied
from .verify import verify

if TYPE_CHECKING:
    from typing_extensions import Unpack

CASTS = ("keep", *PLAIN)


@dataclass(frozen=True)
class Part:
    """One source of a repack."""

    source: Source
    prefix: str = ""
    precision: str | None = None
    """A cast for this source alone."""


@dataclass
class _Record:
    """What a repack read and which of it may go. It is kept as a receipt, so that a stopped removal can be finished."""

    proof: str
    """The proof in the output's header."""
    recipe: str
    sources: dict[str, str]
    """Each file's path and SHA-256. A removal rests on that, and not on a size and a time."""
    removable: list[str]
    reasons_to_keep: list[str]
    """Why the sources that are not removable must stay."""
    removing: bool = False
    """Whether removal has begun, which alone explains a source that is missing."""

    def store(self, identity: object) -> None:
        Receipt.of([], asdict(self)).store(identity)


def repack(
    sources: Sequence[Part | Source],
    out: Source,
    *,
    precision: str = "keep",
    remove_sources: bool = False,
    keep_training: bool = False,
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Write every tensor of every source into `out`, and compare each with its source.

    `precision` casts the floating-point tensors. `remove_sources` then deletes the shards and indexes that are wholly
    in `out`, but nothing in a Hugging Face cache. Repeating an interrupted call finishes it.
    `keep_training` keeps what a trainer recorded. It also takes `force`, `progress` and `metadata`.
    """
    parts = [_as_part(source, precision) for source in sources]
    if not parts or any(part.precision not in CASTS for part in parts):
        raise WeightloomError(f"A repack needs at least one source, and a precision from {', '.join(CASTS)}.")
    options = replace(SaveOptions.from_keywords(**save_keywords), keep_training=keep_training)
    output = Output.at(out, force=options.force, named=[part.source for part in parts])
    identity = _identity(parts, output, options)

    with start_save(output, options) as job:
        receipt = find_receipt(identity)
        record = _Record(**receipt.details) if receipt else None
        if record and _is_done(job, record, parts, resumes_removal=remove_sources and record.removing):
            job.report.summary = f"{output.path.name} is already the verified repack of these sources."
        else:
            record = _write(job, parts, identity)
        if remove_sources:
            record.removing = True
            record.store(identity)
            _remove_sources(job, record)
    return job.report


def _as_part(source: Part | Source, precision: str) -> Part:
    part = source if isinstance(source, Part) else Part(source)
    return Part(part.source, key_prefix(part.prefix), part.precision or precision)


def _identity(parts: Sequence[Part], output: Output, options: SaveOptions) -> list[str]:
    """Return what tells this job from one with any other source, prefix, cast or header."""
    description = ["repack", str(output.path), str(options.keep_training)]
    for part in parts:
        description.append(f"{part.prefix}={os.path.abspath(os.path.expanduser(part.source))}:{part.precision}")
    description += [ascii(field) for field in options.card.items()]
    return description


def _open_part(part: Part) -> tuple[list[ShardSet], Provenance]:
    """Return a source's sets of shards, one for each component, and the record of its files for the recipe."""
    path = locate(part.source)
    components = {folder: open_set(one_set(component)) for folder, component in components_of(path).items()}
    sets: list[ShardSet] = []
    files: list[SourceFile] = []
    for folder, tensors in components.items():
        if any(container.is_gguf for container in tensors.containers):
            raise WeightloomError(f"{tensors.name} is a GGUF file, which is not repacked. Use `weightloom convert`.")
        prefix = f"{part.prefix}{folder}." if folder else part.prefix
        sets.append(ShardSet(tensors, prefix, PLAIN.get(part.precision or "keep")))
        files += tensors.files

    own_recipe = {}
    for tensors in components.values():
        config = read_config(tensors)
        if config and config.file:
            files.append(config.file)
        if RECIPE_FIELD in tensors.metadata:
            own_recipe[RECIPE_FIELD] = tensors.metadata[RECIPE_FIELD]
    return sets, provenance(path.name, files, own_recipe)


def _write(job: SaveJob, parts: Sequence[Part], identity: object) -> _Record:
    """Write and compare the output. Its receipt is stored before it is published."""
    sets: list[ShardSet] = []
    sources: list[Provenance] = []
    files: list[SourceFile] = []
    for part in parts:
        part_sets, source = _open_part(part)
        sets += part_sets
        sources.append(source)
        files += source.files

    report = job.report
    originals, tensors = named_tensors(sets, report)
    metadata = joined_metadata(sets)
    header = Header(lambda: metadata, partial(_recipe, parts, sources), keeps_unknown=not holds_a_lora(tensors))
    reasons_to_keep = not_wholly_copied(
        sets, with_card(metadata, job.options.card), job.metadata(header, final=False), report
    )
    job.check_sources(files)

    name = job.output.path.name
    size = sum(tensor.nbytes for tensor in tensors.values())
    job.expect(2 * size)  # it is written, and then compared
    with job.staging(size) as path:
        written = job.write_file(header, path, name, tensors)
        copy = open_container(path)
        _compare(job, copy.weights, originals, tensors)
        hashes = {str(file.path): job.hashes.result(file) for file in files}
        removable = _paths_in([shard_set for shard_set in sets if shard_set not in reasons_to_keep])
        record = _Record(written.proof, copy.metadata[RECIPE_FIELD], hashes, removable, list(reasons_to_keep.values()))
        record.store(identity)

    job.summarise([counted(len(tensors), "tensor"), size_text(size)], READ_BACK)
    report.note("Every tensor was read back and compared with its source.")
    components, _ = find_components(copy.weights)
    objection = stock_objection(name, components)
    if objection:
        report.warn(objection)
    return record


def _recipe(parts: Sequence[Part], sources: Sequence[Provenance], hash_of: HashOf) -> Json:
    entries = []
    for part, source in zip(parts, sources, strict=True):
        entries.append({**provenance_json(source, hash_of), "prefix": part.prefix, "precision": part.precision})
    return {"repack": entries}


def _paths_in(sets: Sequence[ShardSet]) -> list[str]:
    paths = []
    for shard_set in sets:
        paths += [str(file.path) for file in shard_set.tensors.files]
    return paths


def _compare(
    job: SaveJob, copies: Mapping[str, Plain], originals: Mapping[str, Plain], planned: Mapping[str, Stored]
) -> None:
    """Raise unless every tensor that was read back equals its source, in the type that it was to have."""
    for name, original in originals.items():
        if not _is_copy(job, copies[name], original, planned[name].dtype):
            raise WeightloomError(
                f"{job.output.path.name} was not saved: {first_few([name])} differs from its source when read back. "
                "The drive may be failing; check it, or save to another."
            )


def _is_copy(job: SaveJob, copy: Plain, original: Plain, dtype: str) -> bool:
    if copy.shape != original.shape or copy.dtype != dtype:
        return False
    for start, stop in original.spans():
        found = copy.raw(start, stop)
        expected = original.raw(start, stop)
        if expected.dtype != found.dtype:
            expected = expected.float().to(found.dtype)
        if bytes_of(found).tobytes() != bytes_of(expected).tobytes():
            return False
        job.advance(found.nbytes)
    return True


def _is_done(job: SaveJob, record: _Record, parts: Sequence[Part], *, resumes_removal: bool) -> bool:
    """Whether the output is this very job's intact result. If it `resumes_removal`, some sources may be gone by now."""
    if job.options.force and not resumes_removal:
        return False
    try:
        header = open_container(job.output.path).metadata
        if header.get(PROOF_FIELD) != record.proof or header.get(RECIPE_FIELD) != record.recipe:
            return False
        if not all(_is_in_record(part, record, may_be_gone=resumes_removal) for part in parts):
            return False
        for path, sha256 in record.sources.items():
            if resumes_removal and not os.path.exists(path):
                continue
            if job.hashes.result(SourceFile.at(Path(path))) != sha256:
                return False
        verify(job.output.path, progress=job.options.progress)
    except WeightloomError:
        return False
    return True


def _is_in_record(part: Part, record: _Record, *, may_be_gone: bool) -> bool:
    """Whether the record lists every file that this source has now."""
    try:
        files = files_behind(locate(part.source))
    except WeightloomError:  # a partly deleted set no longer opens
        return may_be_gone
    return all(str(file.path) in record.sources for file in files)


def _remove_sources(job: SaveJob, record: _Record) -> None:
    for reason in record.reasons_to_keep:
        job.report.warn(reason)
    removed = 0
    for path in record.removable:
        if not os.path.exists(path):
            continue
        file = SourceFile.at(Path(path))
        is_as_copied = job.hashes.result(file) == record.sources[path]
        if remove_source(file, is_as_copied, job.report):
            removed += 1
    job.report.note(f"Removed {counted(removed, 'source file')}.")
