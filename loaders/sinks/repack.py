"""Join shards and components of any model, known or not, into one file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import dtypes
from ..errors import WeightloomError, counted, size_text, some
from ..files import hub
from ..files.container import open_container, parse_json
from ..files.hashes import SourceHashes
from ..files.shards import open_set
from ..files.sources import Source, components_of, files_behind, locate, one_set
from ..files.staging import staged
from ..files.stored import SourceFile, bytes_of
from ..precision.choices import PLAIN
from ..precision.formats import HEADER_FIELD, SIDE_TENSORS
from ..recipe import HASH_FIELD, MODELSPEC_HASH_FIELD, RECIPE_FIELD, files_in, inherited, read_recipe, source_recipe
from ..report import Progress, Report, no_progress
from ..verify import verify
from ..weights import Weight
from .output import Output
from .save import FileJob, key_prefix

CASTS = ("keep", *PLAIN)


@dataclass(frozen=True)
class Part:
    """One source of a repack."""

    source: Source
    prefix: str = ""
    precision: str | None = None
    """A cast for this source alone."""


def repack(
    sources: Sequence[Part | Source],
    out: Source,
    *,
    precision: str = "keep",
    remove_sources: bool = False,
    force: bool = False,
    progress: Progress = no_progress,
) -> Report:
    """Write every tensor of every source into `out`, and compare each with its source.

    `precision` casts the floating-point tensors. `remove_sources` then deletes the shards and
    indexes, but nothing in a Hugging Face cache. Repeating an interrupted call finishes it.
    """
    parts = [part if isinstance(part, Part) else Part(part) for part in sources]
    parts = [Part(part.source, key_prefix(part.prefix), part.precision or precision) for part in parts]
    if not parts or any(part.precision not in CASTS for part in parts):
        raise WeightloomError(f"A repack needs at least one source, and a precision from {', '.join(CASTS)}.")
    output, report = Output.at(out, force=force), Report()
    with SourceHashes() as hashes:
        files = _already_repacked(parts, output.path, hashes, progress)
        if files is None:
            files = _write(parts, output, hashes, report, progress)
        else:
            report.summary = f"{output.path.name} is already the verified repack of these sources."
    if remove_sources:
        _remove(files, report)
    return report


def _write(
    parts: list[Part], output: Output, hashes: SourceHashes, report: Report, progress: Progress
) -> list[SourceFile]:
    from ..precision.rounding import Rounder

    originals: dict[str, Weight] = {}
    tensors: dict[str, Weight] = {}
    homes: dict[str, str] = {}
    recipes, headers = [], []
    for part in parts:
        path, files = locate(part.source), []
        for folder, component in components_of(path).items():
            found = open_set(one_set(component))
            prefix = part.prefix + (f"{folder}." if folder else "")
            rounder = Rounder(found.name, "cpu", report)
            for key, weight in found.weights.items():
                if (name := prefix + key) in homes:
                    raise WeightloomError(
                        f"{some([name])} is a duplicate: it is in both {homes[name]} and {found.name}. "
                        "Give one of them a prefix, as in PREFIX=SOURCE."
                    )
                homes[name], originals[name] = found.name, weight
                cast = _cast(key, weight, PLAIN.get(part.precision or ""))
                tensors[name] = rounder.cast(name, weight, cast) if cast else weight
            files += found.files
            headers.append((prefix, found.metadata))
        recipes.append({**source_recipe(path.name, files, {}), "prefix": part.prefix, "precision": part.precision})
    output.check(files_in(recipes))
    size = sum(tensor.nbytes for tensor in tensors.values())
    job = FileJob(_joined(headers), {"repack": recipes}, hashes, progress, 2 * size)
    with staged(output.path, size) as temporary:
        job.write(temporary, output.path.name, tensors)
        _compare(temporary, output.path.name, originals, tensors, job)
        output.publish(temporary)
    report.summary = f"Saved {output.path.name} · {counted(len(tensors), 'tensor')} · {size_text(size)} · verified"
    report.note("Every tensor was read back and compared with its source.")
    return list(files_in(recipes))


def _cast(key: str, weight: Weight, dtype: str | None) -> str | None:
    """Quantised data and its scales mean something only as they are."""
    is_plain = weight.dtype in dtypes.FLOATS - dtypes.FP8 and key.rpartition(".")[2] not in (
        *SIDE_TENSORS,
        "scaled_fp8",
    )
    return dtype if is_plain and dtype != weight.dtype else None


def _joined(headers: list[tuple[str, dict[str, str]]]) -> dict[str, str]:
    fields = {key: value for _, metadata in reversed(headers) for key, value in metadata.items()}
    fields |= inherited(metadata for _, metadata in headers)
    layers: dict[str, object] = {}
    for prefix, metadata in headers:
        if HEADER_FIELD in metadata:
            try:
                layers |= {prefix + name: value for name, value in parse_json(metadata[HEADER_FIELD])["layers"].items()}
            except (ValueError, KeyError, AttributeError):
                raise WeightloomError(f"A source has a damaged {HEADER_FIELD} field. Download it again.") from None
    if layers:
        fields[HEADER_FIELD] = json.dumps({"format_version": "1.0", "layers": layers})
    return {key: value for key, value in fields.items() if key not in (RECIPE_FIELD, HASH_FIELD, MODELSPEC_HASH_FIELD)}


def _compare(
    path: Path, label: str, originals: Mapping[str, Weight], meant: Mapping[str, Weight], job: FileJob
) -> None:
    written = open_container(path).weights
    for name, original in originals.items():
        copy = written[name]
        same = (copy.shape, copy.dtype) == (original.shape, meant[name].dtype)
        for start, stop in original.spans() if same else ():
            found = copy.raw(start, stop)
            expected = original.raw(start, stop)
            if expected.dtype != found.dtype:
                expected = expected.float().to(found.dtype)
            same = same and bytes_of(found).tobytes() == bytes_of(expected).tobytes()
            job.advance(found.nbytes)
        if not same:
            raise WeightloomError(
                f"{label} was not saved: {some([name])} differs from its source when read back. "
                "The drive may be failing; check it, or save to another."
            )


def _already_repacked(
    parts: list[Part], out: Path, hashes: SourceHashes, progress: Progress
) -> list[SourceFile] | None:
    """The sources that are left, if `out` is this very job's intact result. Some may be deleted by now."""
    try:
        recorded: Any = (read_recipe(open_container(out).metadata) or {})["repack"]
        left = []
        for part, entry in zip(parts, recorded, strict=True):
            path = Path(os.path.abspath(os.path.expanduser(part.source)))
            path = path if path.exists() else hub.find(os.fspath(part.source)) or path
            if (path.name, part.prefix, part.precision) != (entry["source"], entry["prefix"], entry["precision"]):
                return None
            known = {(file["name"], file["sha256"]) for file in entry["files"]}
            folders = set(components_of(path).values()) if path.is_dir() else {path.parent}
            paths = (folder / Path(name).name for folder in sorted(folders) for name in sorted({n for n, _ in known}))
            files = [SourceFile.at(file) for file in paths if file.exists()]
            if any((file.path.name, hashes.result(file)) not in known or file.path.samefile(out) for file in files):
                return None
            with suppress(WeightloomError):  # a set that is partly deleted no longer opens
                if not set(files_behind(path)) <= set(files):
                    return None
            left += files
        verify(out, progress=progress)
    except (WeightloomError, KeyError, TypeError, ValueError):
        return None
    return left


def _remove(files: list[SourceFile], report: Report) -> None:
    removed = 0
    for file in dict.fromkeys(files):
        if hub.holds(file.path):
            report.note("Files in the Hugging Face cache were left in place.")
        elif file.changed():
            report.warn(f"{file.name} changed during the job, so it was not removed.")
        else:
            try:
                file.path.unlink()
                removed += 1
            except OSError as error:
                report.warn(f"{file.name} could not be removed ({error.strerror}). Delete it by hand.")
    report.note(f"Removed {counted(removed, 'source file')}.")
