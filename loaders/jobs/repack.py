"""Join shards and components of any model, known or not, into one file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.weights import Plain, Stored
from ..core.wording import counted, first_few, size_text
from ..families.all_in_one import stock_objection
from ..families.identify import find_components
from ..files.container import Container, open_container, parse_json
from ..files.hashes import SourceHashes
from ..files.output import Output, remove_source
from ..files.proof import PROOF_FIELD
from ..files.shards import Tensors, open_set
from ..files.sources import Source, components_of, files_behind, locate, one_set
from ..files.staging import staged
from ..files.stored import SourceFile, bytes_of
from ..lora.peft import HEADER_FIELD as PEFT_FIELD
from ..lora.peft import read_config
from ..quant.markers import HEADER_FIELD, SIDE_TENSORS
from ..quant.policy import Capabilities, Layer, Policy
from ..quant.precision import KEEP, PLAIN
from ..recipe.as_json import HashOf, Json, provenance_json
from ..recipe.metadata import RECIPE_FIELD, inherited, is_licence, is_made_anew, provenance
from ..recipe.model_card import read_card, with_card
from ..sinks.model_file import key_prefix
from ..sinks.save_job import FileJob
from .receipt import Receipt, read_receipt, receipt_place
from .verify import verify

CASTS = ("keep", *PLAIN)
_REPACK = Capabilities("a repack")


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
    metadata: Mapping[str, Any] | None = None,
) -> Report:
    """Write every tensor of every source into `out`, and compare each with its source.

    `precision` casts the floating-point tensors. `remove_sources` then deletes the shards and indexes that are wholly
    in `out`, but nothing in a Hugging Face cache. Repeating an interrupted call finishes it.
    """
    parts = [part if isinstance(part, Part) else Part(part) for part in sources]
    parts = [Part(part.source, key_prefix(part.prefix), part.precision or precision) for part in parts]
    if not parts or any(part.precision not in CASTS for part in parts):
        raise WeightloomError(f"A repack needs at least one source, and a precision from {', '.join(CASTS)}.")
    output, report = Output.at(out, force=force, named=[part.source for part in parts]), Report()
    named = (f"{part.prefix}={os.path.abspath(os.path.expanduser(part.source))}:{part.precision}" for part in parts)
    card = read_card(metadata)
    place = receipt_place([str(output.path), *named, *map(ascii, card.items())])
    with SourceHashes() as hashes:
        receipt = read_receipt(place)
        resumes = bool(receipt and receipt.removing and remove_sources)
        if receipt and (resumes or not force) and _is_done(receipt, parts, output.path, hashes, progress, resumes):
            report.summary = f"{output.path.name} is already the verified repack of these sources."
        else:
            receipt = _write(parts, output, place, hashes, report, progress, card)
        if remove_sources:
            receipt.removing = True
            receipt.store(place)
            _remove(receipt, hashes, report)
    return report


@dataclass(frozen=True, eq=False)
class _Opened:
    """One set of shards, and what becomes of it."""

    tensors: Tensors
    prefix: str
    dtype: str | None


def _write(
    parts: list[Part],
    output: Output,
    place: Path,
    hashes: SourceHashes,
    report: Report,
    progress: Progress,
    card: Mapping[str, str],
) -> Receipt:
    opened, read = [], []
    for part in parts:
        path = locate(part.source)
        sets = {folder: open_set(one_set(component)) for folder, component in components_of(path).items()}
        for folder, found in sets.items():
            if any(container.is_gguf for container in found.containers):
                raise WeightloomError(f"{found.name} is a GGUF file, which is not repacked. Use `weightloom convert`.")
            opened.append(
                _Opened(found, part.prefix + (f"{folder}." if folder else ""), PLAIN.get(part.precision or ""))
            )
        files = [file for found in sets.values() for file in found.files]
        files += [config.file for found in sets.values() if (config := read_config(found)) and config.file]
        own_recipe = {k: v for found in sets.values() for k, v in found.metadata.items() if k == RECIPE_FIELD}
        read.append(provenance(path.name, files, own_recipe))
    originals, tensors = _named_tensors(opened, report)
    metadata = _joined(opened)
    kept = _not_wholly_copied(opened, with_card(metadata, card), report)
    files = [file for source in read for file in source.files]
    output.check(files)
    hashes.start(files)

    def recipe(hash_of: HashOf, draft: bool) -> Json:
        settings = ({"prefix": part.prefix, "precision": part.precision} for part in parts)
        return {"repack": [provenance_json(one, hash_of) | more for one, more in zip(read, settings, strict=True)]}

    size = sum(tensor.nbytes for tensor in tensors.values())
    job = FileJob(lambda: metadata, recipe, hashes, progress, 2 * size, card)
    with staged(output.path, size) as result:
        written = job.write(result.path, output.path.name, tensors)
        copy = open_container(result.path)
        _compare(copy.weights, output.path.name, originals, tensors, job)
        hashed = {str(file.path): hashes.result(file) for file in files}
        removable = [str(file.path) for one in opened if one not in kept for file in one.tensors.files]
        receipt = Receipt(written.proof, copy.metadata[RECIPE_FIELD], hashed, removable, list(kept.values()))
        receipt.store(place)
        output.publish(result, report)
    report.summary = f"Saved {output.path.name} · {counted(len(tensors), 'tensor')} · {size_text(size)} · verified"
    report.note("Every tensor was read back and compared with its source.")
    if objection := stock_objection(output.path.name, find_components(copy.weights)[0]):
        report.warn(objection)
    return receipt


def _named_tensors(opened: list[_Opened], report: Report) -> tuple[dict[str, Plain], dict[str, Stored]]:
    """Every tensor under its new name: as it is, and as it will be."""
    originals: dict[str, Plain] = {}
    tensors: dict[str, Stored] = {}
    homes: dict[str, str] = {}
    for one in opened:
        policy = Policy(one.tensors.name, KEEP, _REPACK, report, masks=True)
        for key, weight in one.tensors.weights.items():
            if (name := one.prefix + key) in homes:
                raise WeightloomError(
                    f"{first_few([name])} is a duplicate: it is in both {homes[name]} and {one.tensors.name}. "
                    "Give one of them a prefix, as in PREFIX=SOURCE."
                )
            homes[name], originals[name] = one.tensors.name, weight
            tensors[name] = policy.store(name, weight, Layer(dtype=_cast(key, weight, one.dtype) or weight.dtype)).data
    return originals, tensors


def _cast(key: str, weight: Plain, dtype: str | None) -> str | None:
    """Quantised data and its scales mean something only as they are."""
    is_plain = weight.dtype in dtypes.FLOATS - dtypes.FP8 and key.rpartition(".")[2] not in (
        *SIDE_TENSORS,
        "scaled_fp8",
    )
    return dtype if is_plain and dtype != weight.dtype else None


def _joined(opened: list[_Opened]) -> dict[str, str]:
    """The first source to have a field gives it. Those that name layers are joined, under the layers' new names."""
    fields = {key: value for one in reversed(opened) for key, value in one.tensors.metadata.items()}
    fields |= inherited(container.metadata for one in opened for container in one.tensors.containers)
    layers: dict[str, object] = {}
    settings: dict[str, object] = {}
    for one in opened:
        for container in (c for c in one.tensors.containers if HEADER_FIELD in c.metadata):
            try:
                described = parse_json(container.metadata[HEADER_FIELD])["layers"]
                layers |= {one.prefix + name: value for name, value in described.items()}
            except (ValueError, KeyError, AttributeError):
                raise WeightloomError(
                    f"{container.file.name} has a damaged {HEADER_FIELD} field. Quantise it again."
                ) from None
        config = read_config(one.tensors)
        for component, values in config.by_component.items() if config else ():
            for key, value in values.items():
                if settings.setdefault(one.prefix + component + key, value) != value:
                    raise WeightloomError(
                        f"{one.tensors.name} and another source are LoRAs with different settings "
                        f"({first_few([key])}). "
                        "Give one of them a prefix, as in PREFIX=SOURCE."
                    )
    if layers:
        fields[HEADER_FIELD] = json.dumps({"format_version": "1.0", "layers": layers})
    if settings:
        fields[PEFT_FIELD] = json.dumps(settings)
    return {key: value for key, value in fields.items() if not is_made_anew(key)}


def _lost_from(container: Container, metadata: Mapping[str, str]) -> list[str]:
    """What the output will lack of one file."""
    joined = (HEADER_FIELD, PEFT_FIELD)
    fields = [
        key
        for key, value in container.metadata.items()
        if metadata.get(key) != value and not (is_made_anew(key) or is_licence(key) or key in joined)
    ]
    lost = {
        "entries that are not named tensors": container.left_out,
        "a second tensor of the same name": container.clashing,
        "metadata that another source has too": fields,
    }
    return [f"{what} ({first_few(names, 3)})" for what, names in lost.items() if names]


def _not_wholly_copied(opened: list[_Opened], metadata: Mapping[str, str], report: Report) -> dict[_Opened, str]:
    """Each with the reason. A set of shards is of no use in part, so it stays or goes whole."""
    kept = {}
    for one in opened:
        lost = []
        for container in one.tensors.containers:
            if lacking := " or ".join(_lost_from(container, metadata)):
                report.warn(f"Not copied from {container.file.name}: {lacking}.")
                lost.append(f"its {lacking}")
        casts = {weight.dtype for key, weight in one.tensors.weights.items() if _cast(key, weight, one.dtype)}
        if casts and (one.dtype != "F32" or "F64" in casts):
            lost.append(f"its exact values, which were rounded to {dtypes.label(one.dtype or '')}")
        if lost:
            kept[one] = f"{one.tensors.name} was kept, because the output does not have {lost[0]}."
    return kept


def _compare(
    written: Mapping[str, Plain],
    label: str,
    originals: Mapping[str, Plain],
    meant: Mapping[str, Stored],
    job: FileJob,
) -> None:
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
                f"{label} was not saved: {first_few([name])} differs from its source when read back. "
                "The drive may be failing; check it, or save to another."
            )


def _is_done(
    receipt: Receipt, parts: list[Part], out: Path, hashes: SourceHashes, progress: Progress, resumes: bool
) -> bool:
    """Whether `out` is this very job's intact result. If it `resumes`, some sources may be gone by now."""
    try:
        header = open_container(out).metadata
        if (header.get(PROOF_FIELD), header.get(RECIPE_FIELD)) != (receipt.proof, receipt.recipe):
            return False
        for part in parts:
            with suppress(WeightloomError) if resumes else nullcontext():  # a partly deleted set no longer opens
                if any(str(file.path) not in receipt.sources for file in files_behind(locate(part.source))):
                    return False
        for path, sha256 in receipt.sources.items():
            if (os.path.exists(path) or not resumes) and hashes.result(SourceFile.at(Path(path))) != sha256:
                return False
        verify(out, progress=progress)
    except WeightloomError:
        return False
    return True


def _remove(receipt: Receipt, hashes: SourceHashes, report: Report) -> None:
    removed = 0
    for reason in receipt.reasons_to_keep:
        report.warn(reason)
    for path in filter(os.path.exists, receipt.removable):
        file = SourceFile.at(Path(path))
        removed += remove_source(file, hashes.result(file) == receipt.sources[path], report)
    report.note(f"Removed {counted(removed, 'source file')}.")
