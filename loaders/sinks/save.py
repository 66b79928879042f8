"""Save a checkpoint as one file, or as a diffusers or transformers folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.weights import Weight
from ..core.wording import size_text
from ..families.checkpoint import Checkpoint
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.staging import staged
from ..files.writer import UNKNOWN_HASH, Written, write_file
from ..quant.choices import KEEP, Precision
from ..recipe.metadata import RECIPE_FIELD, files_in, recipe_text
from .fidelity import report_fidelity
from .folder import FolderPlan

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

    def write(self, path: Path, label: str, tensors: Mapping[str, Weight]) -> Written:
        def metadata(final: bool) -> dict[str, str]:
            recipe = recipe_text(
                self._recipe, lambda file: self._hashes.result(file, self.advance) if final else UNKNOWN_HASH
            )
            return {**self._metadata, "format": "pt", RECIPE_FIELD: recipe}

        return write_file(path, label, tensors, metadata, self.advance)


def save(
    checkpoint: Checkpoint,
    output: Output,
    options: SaveOptions,
    report: Report,
    hashes: SourceHashes,
    progress: Progress = no_progress,
) -> Path:
    family, as_folder = checkpoint.known_family, options.layout == "diffusers"
    if family.folders is None:
        raise WeightloomError(f"{checkpoint.name} is {family.label}, which is not converted. Use `weightloom repack`.")
    if as_folder:
        _check_folder(checkpoint, options.precision)
    # Renaming comes first where it may split weights, since rounding has to be the last step.
    layout = family.diffusers if as_folder else family.saved_layout
    renamed = replace(checkpoint, weights=layout.from_native(checkpoint.weights))
    folder = FolderPlan(family, family.folders(checkpoint), renamed.weights) if as_folder else None
    components = folder.components if folder else []
    output.check(files_in(checkpoint.recipe), components)
    hashes.start(files_in(checkpoint.recipe))  # before the import below, which takes seconds
    from ..quant.plan import with_precision
    from ..quant.rounding import Finite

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

    with staged(output.path, size) as result:
        if folder:
            folder.leave_tokenizers(output, tensors, report)
            folder.write(result.path, tensors, job.write, options.shard_bytes)
            checked = "every shard"
        else:
            prefix = family.prefix if options.prefix is None else key_prefix(options.prefix)
            written = job.write(result.path, output.path.name, {prefix + name: t for name, t in tensors.items()})
            checked = f"every tensor. The SHA-256 of its data is {written.sha256}"
        job.advance()  # the last chance to cancel
        path = output.publish(result, report, components)
    what = " · ".join([*family.describe(checkpoint.sizes), rounded.checkpoint.precision, size_text(size)])
    report.summary = f"Saved {path.name} · {what} · verified"
    report.note(f"Read back from the disk and compared: {checked}.")
    report_fidelity(report, family, checkpoint.loras, rounded.noise)
    return path


def _check_folder(checkpoint: Checkpoint, precision: Precision) -> None:
    if checkpoint.sizes.get("encoder") == 0:
        raise WeightloomError(f"{checkpoint.name} is only a decoder, which diffusers cannot load. Use layout native.")
    precision = precision.after(checkpoint.loaded_as)
    narrow = any(weight.narrow for weight in checkpoint.weights.values())
    if precision.quantises or (precision.name == "keep" and narrow):
        raise WeightloomError(
            f"{checkpoint.name} would be saved quantised, and a diffusers folder cannot hold that. "
            "Choose precision bf16, or layout native."
        )
