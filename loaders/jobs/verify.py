"""Check saved files and folders against the proofs that were written with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.wording import counted, first_few, size_text
from ..files.container import PICKLE_SUFFIXES, Container, read_json
from ..files.formats import SAFETENSORS, Gguf
from ..files.hashes import block_buffer, sha256_of
from ..files.output import CONFIG, Component
from ..files.proof import FOLDER_KEY, HASH_FIELD, PROOF_FIELD, config_proof, proof_of, tensor_digest
from ..files.shards import Tensors, entries, open_set
from ..files.sources import Source, components_of, models_in, one_set
from ..files.stored import FileWeight, SourceFile, display_name
from ..recipe.metadata import FORMAT_VERSION, read_recipe

Advance = Callable[[int], None]
_AGAIN = "Save, copy or download it again."


class _NotOursError(WeightloomError):
    """There is nothing to check a file against."""


def verify(source: Source, *more: Source, progress: Progress = no_progress) -> Report:
    """Read files or folders that Weightloom saved, and raise WeightloomError unless all are intact.

    In a folder of unrelated models, those that Weightloom did not save are listed and passed over.
    """
    report, intact = Report(), list[str]()
    failures: list[WeightloomError] = []
    passed_over: list[WeightloomError] = []
    for named in (source, *more):
        models = models_in(named)
        for path in models:
            try:
                intact.append(_verify_model(path, report, progress))
            except WeightloomError as error:
                is_foreign = isinstance(error, _NotOursError) and len(models) > 1
                (passed_over if is_foreign else failures).append(error)
                if is_foreign:
                    report.warn(f"{display_name(path)} was not checked, because Weightloom did not save it.")
    if len(failures) + len(intact) > 1 and failures:
        listed = " ".join(map(str, failures))
        raise WeightloomError(f"{len(failures)} of {len(failures) + len(intact)} models failed. {listed}")
    if failures or not intact:
        raise (failures or passed_over)[0]
    report.summary = intact[0] if len(intact) == 1 else f"All {len(intact)} models that were checked are intact."
    report.notes[:0] = intact if len(intact) > 1 else []
    return report


def _is_ours(tensors: Tensors) -> bool:
    return any(HASH_FIELD in one.metadata or PROOF_FIELD in one.metadata for one in tensors.containers)


def _verify_model(path: Path, report: Report, progress: Progress) -> str:
    name = display_name(path)
    found = (one_set(component) for component in components_of(path).values())
    sets = [open_set(shards) for shards in found if shards.shards[0].suffix.lower() not in PICKLE_SUFFIXES]
    ours = [tensors for tensors in sets if _is_ours(tensors)]
    if not ours:
        raise _NotOursError(
            f"{name} has no Weightloom hash, so there is nothing to check it against. "
            "Use `weightloom inspect` to check its structure."
        )
    for tensors in ours:
        _check_folder(tensors, path, report)
    if others := [tensors.shards[0].path.parent.name for tensors in sets if not _is_ours(tensors)]:
        report.warn(f"In {name}, {first_few(others)} was not checked, because Weightloom did not save it.")
    containers = [container for tensors in ours for container in tensors.containers]
    total, done = sum(container.file.size - container.data_start for container in containers), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    for container in containers:
        _check_file(container, report, advance)
    return f"{name} is intact: {size_text(total)} in {counted(len(containers), 'file')} verified."


def _check_file(container: Container, report: Report, advance: Advance) -> None:
    file, metadata = container.file, container.metadata
    version = (read_recipe(metadata) or {}).get("format_version", 1)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WeightloomError(f"{file.name} was saved by a newer Weightloom. Update Weightloom to verify it.")
    if PROOF_FIELD in metadata:
        if proof_of(container.weights, _digests(container, advance), metadata) != metadata[PROOF_FIELD]:
            raise WeightloomError(
                f"{file.name} is damaged or was changed: its tensors no longer match the proof in its header. {_AGAIN}"
            )
    elif version != 1 or HASH_FIELD not in metadata:
        raise WeightloomError(f"{file.name} has lost the proof in its header, or is from another save. {_AGAIN}")
    elif sha256_of(file, container.data_start, advance) == metadata[HASH_FIELD]:
        report.note(f"{file.name} is in format version 1, whose hash covers the data but not names, types or shapes.")
    else:
        raise WeightloomError(
            f"{file.name} is damaged, or another tool has rewritten it: its data no longer matches the SHA-256 in "
            f"its header. {_AGAIN}"
        )
    kind = Gguf() if container.is_gguf else SAFETENSORS
    if objection := kind.objection(file.path):
        raise WeightloomError(f"{file.name} is damaged: the {kind.library} library refuses it ({objection}). {_AGAIN}")


def _digests(container: Container, advance: Advance) -> dict[str, str]:
    digests, buffer = {}, block_buffer()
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


def _listing(tensors: Tensors) -> tuple[str, Mapping[str, Mapping[str, str]]] | None:
    """This component's name when it was saved, and the proof of each file of each component of that save."""
    try:
        listing: Any = read_json(tensors.index)["metadata"][FOLDER_KEY] if tensors.index else {}
        saved = {folder: dict(files) for folder, files in listing["files"].items()}
        return (listing["component"], saved) if listing["component"] in saved else None
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def _check_folder(tensors: Tensors, named: Path, report: Report) -> None:
    """Whether a component has the very files that were saved together, and so have its siblings if they were named."""
    recipe, folder = read_recipe(tensors.metadata) or {}, tensors.shards[0].path.parent
    listing = _listing(tensors)
    if listing is None:
        if recipe.get("layout") == "diffusers" and PROOF_FIELD in tensors.metadata:
            if named.is_dir():
                raise WeightloomError(f"{folder.name} has lost the index that Weightloom saved with it. {_AGAIN}")
            report.warn(f"{tensors.name} is apart from its folder's index, so only its own tensors were checked.")
        return
    own, saved = listing
    _check_component(folder, saved[own])
    for other in saved.keys() - {own} if named == folder.parent else ():
        sibling = next((entry for entry in entries(named) if entry.name == other), None)
        if sibling is None:
            raise WeightloomError(f"{named.name} is missing {first_few([other])}, which was saved with it. {_AGAIN}")
        _check_component(sibling, saved[other])


def _check_component(folder: Path, saved: Mapping[str, str]) -> None:
    shown, present = f"{folder.parent.name}/{folder.name}", {entry.name: entry for entry in entries(folder)}
    if missing := sorted(saved.keys() - present.keys()):
        raise WeightloomError(f"{shown} is missing {first_few(missing)}. {_AGAIN}")
    if CONFIG in saved:
        found = {CONFIG: config_proof(read_json(SourceFile.at(present[CONFIG])))}
        tensors = open_set(one_set(folder))
        found |= {one.file.path.name: one.metadata.get(PROOF_FIELD, "") for one in tensors.containers}
        component = Component(folder.name, tensors.shards[0].path.name.partition("-")[0], ())
        found |= {name: "" for name, path in present.items() if component.is_weights(path) and name not in found}
    else:  # a tokenizer
        found = {name: sha256_of(SourceFile.at(present[name])) for name in saved}
    if different := sorted(name for name in {*found, *saved} if found.get(name) != saved.get(name)):
        raise WeightloomError(f"In {shown}, {first_few(different)} has been changed or is from another save. {_AGAIN}")
