"""Save a checkpoint as one file, or as a diffusers or transformers folder."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import dtypes
from ..checkpoint import Checkpoint
from ..errors import WeightloomError, size_text
from ..fidelity import report_fidelity
from ..files.hashes import SourceHashes
from ..files.staging import TEMPORARY_SUFFIX, staged
from ..files.stored import small_bytes
from ..files.writer import UNKNOWN_HASH, write_file
from ..precision.choices import KEEP, Precision
from ..recipe import HASH_FIELD, MODELSPEC_HASH_FIELD, RECIPE_FIELD, files_in, recipe_text
from ..report import Progress, Report, no_progress
from ..weights import Weight
from .output import SUFFIX, Output

if TYPE_CHECKING:
    import torch

LAYOUTS = ("native", "diffusers")
SHARD_BYTES = 5 * 10**9
NO_PREFIX = "none"


@dataclass(frozen=True)
class SaveOptions:
    precision: Precision = KEEP
    layout: str = "native"
    prefix: str | None = None
    """What goes before every name in a native file. None is the published one."""
    device: torch.device | str = "cpu"
    metadata: Mapping[str, str] = field(default_factory=dict)
    shard_bytes: int = SHARD_BYTES

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise WeightloomError(f"{self.layout!r} is not a layout. Choose {' or '.join(LAYOUTS)}.")
        if self.layout == "diffusers" and self.prefix is not None:
            raise WeightloomError("A diffusers folder cannot have a key prefix. Clear it, or use layout native.")


def key_prefix(text: str) -> str:
    """A prefix as a user typed it, with its closing dot."""
    text = text.strip().strip("\"'")
    if not re.fullmatch(r"[\w.-]{0,200}", text):
        raise WeightloomError(f"{text[:60]!r} is not a key prefix. Use letters, digits and dots, as in transformer.")
    return "" if text.lower() == NO_PREFIX or not text.strip(".") else text.strip(".") + "."


class FileJob:
    """What every file of one save shares: its metadata, its source hashes and its progress."""

    def __init__(
        self,
        metadata: Mapping[str, str],
        recipe: Mapping[str, Any],
        hashes: SourceHashes,
        progress: Progress,
        total: int,
    ) -> None:
        self._metadata, self._recipe, self._hashes = metadata, recipe, hashes
        self._progress, self._done, self.total = progress, 0, total
        hashes.start(files_in(recipe))

    def advance(self, size: int = 0) -> None:
        self._done += size
        self._progress(self._done, self.total)

    def write(self, path: Path, label: str, tensors: Mapping[str, Weight]) -> str:
        def metadata(digest: str) -> dict[str, str]:
            known = digest != UNKNOWN_HASH
            recipe = recipe_text(
                self._recipe, lambda file: self._hashes.result(file, self.advance) if known else digest
            )
            fields = {**self._metadata, "format": "pt", RECIPE_FIELD: recipe, HASH_FIELD: digest}
            if any(key.startswith("modelspec.") for key in fields):
                fields[MODELSPEC_HASH_FIELD] = f"0x{digest}"
            return fields

        return write_file(path, label, tensors, metadata, self.advance)


def save(
    checkpoint: Checkpoint,
    output: Output,
    options: SaveOptions,
    report: Report,
    hashes: SourceHashes,
    progress: Progress = no_progress,
) -> Path:
    output.check(files_in(checkpoint.recipe))
    hashes.start(files_in(checkpoint.recipe))  # before the import below, which takes seconds
    from ..precision.plan import with_precision
    from ..precision.rounding import Finite

    family, as_folder = checkpoint.known_family, options.layout == "diffusers"
    if family.folders is None:
        raise WeightloomError(f"{checkpoint.name} is {family.label}, which is not converted. Use `weightloom repack`.")
    if as_folder:
        _check_folder(checkpoint, options.precision)
    # Renaming comes first where it may split weights, since rounding has to be the last step.
    layout = family.diffusers if as_folder else family.saved_layout
    renamed = replace(checkpoint, weights=layout.from_native(checkpoint.weights))
    rounded = with_precision(renamed, options.precision, report, device=options.device)
    tensors = {
        name: Finite(checkpoint.name, name, part) if part.dtype in dtypes.FLOATS and not part.checked else part
        for name, part in rounded.checkpoint.stored().items()
    }
    size = sum(tensor.nbytes for tensor in tensors.values())
    recipe = {
        "family": family.name,
        **rounded.precision.as_recipe(),
        "layout": options.layout,
        "model": checkpoint.recipe,
    }
    job = FileJob({**checkpoint.metadata, **options.metadata}, recipe, hashes, progress, size)

    with staged(output.path, size) as temporary:
        if as_folder:
            _write_folder(temporary, checkpoint, tensors, job, options.shard_bytes)
            proof = "every shard matches its SHA-256"
        else:
            prefix = family.prefix if options.prefix is None else key_prefix(options.prefix)
            digest = job.write(temporary, output.path.name, {prefix + name: t for name, t in tensors.items()})
            proof = f"it matches SHA-256 {digest}"
        job.advance()  # the last chance to cancel
        path = output.publish(temporary)
    what = " · ".join([*family.describe(checkpoint.sizes), rounded.checkpoint.precision, size_text(size)])
    report.summary = f"Saved {path.name} · {what} · verified"
    report.note(f"Read back from the disk: {proof}.")
    report_fidelity(report, family, checkpoint.loras, rounded.noise)
    return path


def _check_folder(checkpoint: Checkpoint, precision: Precision) -> None:
    if checkpoint.sizes.get("encoder") == 0:
        raise WeightloomError(f"{checkpoint.name} is only a decoder, which diffusers cannot load. Use layout native.")
    if precision.name == "keep":
        precision = checkpoint.loaded_as or precision
    narrow = any(weight.narrow for weight in checkpoint.weights.values())
    if precision.quantises or (precision.name == "keep" and narrow):
        raise WeightloomError(
            f"{checkpoint.name} would be saved quantised, and a diffusers folder cannot hold that. "
            "Choose precision bf16, or layout native."
        )


def _write_folder(root: Path, checkpoint: Checkpoint, tensors: dict[str, Weight], job: FileJob, limit: int) -> None:
    family = checkpoint.known_family
    assert family.folders
    stem = "model" if family.kind == "text_encoder" else "diffusion_pytorch_model"
    finished: list[tuple[Path, Path]] = []
    for name in filter(tensors.__contains__, family.extras):
        _write_small(root / "tokenizer" / name.replace("_", "."), small_bytes(tensors.pop(name)))
    for folder in family.folders(checkpoint):
        names = [name for name in tensors if name.startswith(folder.prefix)]
        shards = _shards({name.removeprefix(folder.prefix): tensors.pop(name) for name in names}, limit)
        _write_small(root / folder.name / "config.json", _json(folder.config))
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            path = root / folder.name / f"{stem}-{number:05}-of-{len(shards):05}{SUFFIX}"
            # Model lists look inside hidden folders too, so each shard has a temporary name of its own.
            finished.append((path.with_suffix(TEMPORARY_SUFFIX), path))
            job.write(finished[-1][0], f"{folder.name}/{path.name}", shard)
            weight_map |= dict.fromkeys(shard, path.name)
        total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        _write_small(root / folder.name / f"{stem}{SUFFIX}.index.json", _json(index))
    for temporary, path in finished:
        temporary.rename(path)


def _shards(tensors: Mapping[str, Weight], limit: int) -> list[dict[str, Weight]]:
    shards: list[dict[str, Weight]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _json(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _write_small(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
