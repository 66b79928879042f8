"""Check saved files and folders against the proofs that were written with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.wording import counted, first_few, size_text
from ..files.container import PICKLE_SUFFIXES, Container, read_json
from ..files.formats import SAFETENSORS, Gguf
from ..files.hashes import block_buffer, sha256_of
from ..files.output import CONFIG, Component
from ..files.proof import (
    FOLDER_KEY,
    HASH_FIELD,
    PROOF_FIELD,
    config_proof,
    proof_of,
    tensor_digest,
    unproven_in_version_2,
    version_2_proof_of,
)
from ..files.shards import Tensors, entries, open_set
from ..files.sources import Source, components_of, models_in, one_set
from ..files.stored import FileWeight, SourceFile, display_name
from ..recipe.metadata import FORMAT_VERSION, read_recipe

Advance = Callable[[int], None]
"""Called with the number of bytes that have just been read."""
_AGAIN = "Save, copy or download it again."


class _NotOursError(WeightloomError):
    """There is nothing to check a file against."""


def verify(source: Source, *more: Source, progress: Progress = no_progress) -> Report:
    """Read files or folders that Weightloom saved, and raise WeightloomError unless all are intact.

    In a folder of unrelated models, those that Weightloom did not save are listed and passed over.
    """
    report = Report()
    intact: list[str] = []
    failures: list[WeightloomError] = []
    passed_over: list[WeightloomError] = []
    for given in (source, *more):
        models = models_in(given)
        for path in models:
            try:
                intact.append(_verify_model(path, report, progress))
            except WeightloomError as error:
                if isinstance(error, _NotOursError) and len(models) > 1:
                    passed_over.append(error)
                    report.warn(f"{display_name(path)} was not checked, because Weightloom did not save it.")
                else:
                    failures.append(error)

    if failures:
        raise _as_one_error(failures, checked=len(failures) + len(intact))
    if not intact:
        raise passed_over[0]
    if len(intact) == 1:
        report.summary = intact[0]
    else:
        report.summary = f"All {len(intact)} models that were checked are intact."
        report.notes = intact + report.notes
    return report


def _as_one_error(failures: list[WeightloomError], *, checked: int) -> WeightloomError:
    if checked == 1:
        return failures[0]
    listed = " ".join(map(str, failures))
    return WeightloomError(f"{len(failures)} of {checked} models failed. {listed}")


def _is_ours(tensors: Tensors) -> bool:
    """True if any shard has the hash or the proof that Weightloom writes."""
    return any(HASH_FIELD in shard.metadata or PROOF_FIELD in shard.metadata for shard in tensors.containers)


def _open_components(path: Path) -> list[Tensors]:
    """Open each component of a model, except pickles, which have no metadata to hold a proof."""
    components = []
    for component_path in components_of(path).values():
        shard_set = one_set(component_path)
        if shard_set.shards[0].suffix.lower() not in PICKLE_SUFFIXES:
            components.append(open_set(shard_set))
    return components


def _verify_model(path: Path, report: Report, progress: Progress) -> str:
    """Check one file or folder, and return the sentence that says it is intact."""
    name = display_name(path)
    components = _open_components(path)
    ours = [tensors for tensors in components if _is_ours(tensors)]
    if not ours:
        raise _NotOursError(
            f"{name} has no Weightloom hash, so there is nothing to check it against. "
            "Use `weightloom inspect` to check its structure."
        )
    containers: list[Container] = []
    for tensors in ours:
        _check_folder(tensors, path, report)
        containers += tensors.containers
    foreign = [tensors.shards[0].path.parent.name for tensors in components if not _is_ours(tensors)]
    if foreign:
        report.warn(f"In {name}, {first_few(foreign)} was not checked, because Weightloom did not save it.")
    size = _check_files(containers, report, progress)
    return f"{name} is intact: {size_text(size)} in {counted(len(containers), 'file')} verified."


def _check_files(containers: list[Container], report: Report, progress: Progress) -> int:
    """Check each file, and return how many bytes of data they hold in all."""
    total = sum(container.file.size - container.data_start for container in containers)
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    for container in containers:
        _check_file(container, report, advance)
    return total


def _check_file(container: Container, report: Report, advance: Advance) -> None:
    """Check a file against the proof or hash in its header, and that its format's own library opens it."""
    file = container.file
    metadata = container.metadata
    recipe = read_recipe(metadata) or {}
    version = recipe.get("format_version", 1)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WeightloomError(f"{file.name} was saved by a newer Weightloom. Update Weightloom to verify it.")

    if PROOF_FIELD in metadata:
        _check_proof(container, report, _digests(container, advance))
    elif version == 1 and HASH_FIELD in metadata:
        _check_data_hash(container, advance)
        report.note(f"{file.name} is in format version 1, whose hash covers the data but not names, types or shapes.")
    else:
        raise WeightloomError(f"{file.name} has lost the proof in its header, or is from another save. {_AGAIN}")

    file_format = Gguf() if container.is_gguf else SAFETENSORS
    objection = file_format.objection(file.path)
    if objection:
        raise WeightloomError(
            f"{file.name} is damaged: the {file_format.library} library refuses it ({objection}). {_AGAIN}"
        )


def check_if_ours(container: Container, advance: Advance) -> None:
    """Refuse a file that Weightloom saved and that is no longer intact."""
    if HASH_FIELD in container.metadata or PROOF_FIELD in container.metadata:
        _check_file(container, Report(), advance)


def proof_for(container: Container, advance: Advance) -> str:
    """Return the proof of a file's tensors with these fields."""
    return proof_of(container.weights, _digests(container, advance), _all_fields(container))


def _all_fields(container: Container) -> dict[str, object]:
    return {**container.metadata, **{key: read() for key, read in container.arrays.items()}}


def _check_proof(container: Container, report: Report, digests: Mapping[str, str]) -> None:
    """Check a proof of either version. Each version's hash is of another text, so a proof cannot pass for the other."""
    name = container.file.name
    stated = container.metadata[PROOF_FIELD]
    fields = _all_fields(container)
    if stated == proof_of(container.weights, digests, fields):
        return
    if stated != version_2_proof_of(container.weights, digests, container.metadata):
        raise WeightloomError(
            f"{name} is damaged or was changed: its tensors, or the fields that say how to read them, no longer match "
            f"the proof in its header. {_AGAIN}"
        )
    unproven = unproven_in_version_2(fields)
    if unproven:
        report.note(f"{name} is in format version 2, whose proof does not cover {first_few(unproven, 3)}.")


def _check_data_hash(container: Container, advance: Advance) -> None:
    if sha256_of(container.file, container.data_start, advance) != container.metadata[HASH_FIELD]:
        raise WeightloomError(
            f"{container.file.name} is damaged, or another tool has rewritten it: its data no longer matches the "
            f"SHA-256 in its header. {_AGAIN}"
        )


def _digests(container: Container, advance: Advance) -> dict[str, str]:
    """The digest of each tensor's bytes, read a block at a time."""
    digests = {}
    buffer = block_buffer()
    for name, weight in container.weights.items():
        assert isinstance(weight, FileWeight), "pickles have no metadata"
        digest = tensor_digest()
        for start in range(0, weight.nbytes, len(buffer)):
            block = buffer[: weight.nbytes - start]
            container.file.read_into(block, weight.offset + start)
            digest.update(block)
            advance(len(block))
        digests[name] = digest.hexdigest()
    return digests


class _Listing(NamedTuple):
    """What a component's index records about the save that wrote it."""

    component: str
    """This component's name when it was saved."""
    proofs: Mapping[str, Mapping[str, str]]
    """The proof of each file of each component of that save."""


def _read_listing(tensors: Tensors) -> _Listing | None:
    """The listing in a component's index. None if there is no index, or no sound listing in it."""
    if not tensors.index:
        return None
    try:
        fields: Any = read_json(tensors.index)["metadata"][FOLDER_KEY]
        proofs = {folder: dict(files) for folder, files in fields["files"].items()}
        if fields["component"] not in proofs:
            return None
        return _Listing(fields["component"], proofs)
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def _check_folder(tensors: Tensors, given: Path, report: Report) -> None:
    """Check that a component has the very files that were saved together.

    Its siblings are checked too if the path that the user gave is the folder that holds them all.
    """
    recipe = read_recipe(tensors.metadata) or {}
    folder = tensors.shards[0].path.parent
    listing = _read_listing(tensors)
    if listing is None:
        was_saved_with_index = recipe.get("layout") == "diffusers" and PROOF_FIELD in tensors.metadata
        if not was_saved_with_index:
            return
        if given.is_dir():
            raise WeightloomError(f"{folder.name} has lost the index that Weightloom saved with it. {_AGAIN}")
        report.warn(f"{tensors.name} is apart from its folder's index, so only its own tensors were checked.")
        return
    _check_component(folder, listing.proofs[listing.component])
    if given == folder.parent:
        _check_siblings(given, listing)


def _check_siblings(root: Path, listing: _Listing) -> None:
    """Check the other components that were saved in `root` with this one."""
    for name in listing.proofs.keys() - {listing.component}:
        present = {entry.name: entry for entry in entries(root)}
        if name not in present:
            raise WeightloomError(f"{root.name} is missing {first_few([name])}, which was saved with it. {_AGAIN}")
        _check_component(present[name], listing.proofs[name])


def _check_component(folder: Path, saved_proofs: Mapping[str, str]) -> None:
    """Check that a component's folder has each file that was saved, with the same proof, and no further weights."""
    label = f"{folder.parent.name}/{folder.name}"
    present = {entry.name: entry for entry in entries(folder)}
    missing = sorted(saved_proofs.keys() - present.keys())
    if missing:
        raise WeightloomError(f"{label} is missing {first_few(missing)}. {_AGAIN}")
    if CONFIG in saved_proofs:
        proofs = _model_proofs(folder, present)
    else:  # a tokenizer
        proofs = {name: sha256_of(SourceFile.at(present[name])) for name in saved_proofs}
    different = sorted(name for name in {*proofs, *saved_proofs} if proofs.get(name) != saved_proofs.get(name))
    if different:
        raise WeightloomError(f"In {label}, {first_few(different)} has been changed or is from another save. {_AGAIN}")


def _model_proofs(folder: Path, present: Mapping[str, Path]) -> dict[str, str]:
    """The proof of a model's config, and the one in each shard's header. Other files of weights get an empty one."""
    proofs = {CONFIG: config_proof(read_json(SourceFile.at(present[CONFIG])))}
    tensors = open_set(one_set(folder))
    for container in tensors.containers:
        proofs[container.file.path.name] = container.metadata.get(PROOF_FIELD, "")
    stem = tensors.shards[0].path.name.partition("-")[0]
    component = Component(folder.name, stem, ())
    for name, path in present.items():
        if component.is_weights(path):
            proofs.setdefault(name, "")
    return proofs
