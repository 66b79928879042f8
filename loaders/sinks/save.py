"""Save a checkpoint as one file, or as a diffusers or transformers folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.weights import Stored
from ..core.wording import some
from ..families.checkpoint import Checkpoint
from ..families.settings import listed, own_settings
from ..files.container import GGUF_SUFFIX
from ..files.formats import SAFETENSORS, Format
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.staging import staged
from ..files.stored import SourceFile
from ..files.writer import UNKNOWN_HASH, Written, write_file
from ..quant.policy import Capabilities
from ..quant.precision import KEEP, Precision
from ..quant.quantised import Runner
from ..recipe.as_json import HashOf, Json, SaveRecipe, header_text, to_json
from ..recipe.metadata import RECIPE_FIELD
from ..recipe.tree import files_in
from .folder import FolderPlan
from .gguf_file import store_as_gguf
from .stored_model import store

if TYPE_CHECKING:
    import torch

LAYOUTS = ("native", "diffusers")
SHARD_BYTES = 5 * 10**9
NO_PREFIX = "none"
# A file has to run on any card.
_FILE = Capabilities("ComfyUI on a GPU", Runner.HOST_GPU, unscaled_fp8=True, stays_quantised=True, checks_values=True)

RecipeJson = Callable[[HashOf, bool], Json]
"""Gives a recipe's JSON, or with True its draft."""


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
        self, metadata: Mapping[str, str], recipe: RecipeJson, hashes: SourceHashes, progress: Progress, total: int
    ) -> None:
        self._metadata, self._recipe, self._hashes = metadata, recipe, hashes
        self._progress, self._done, self.total = progress, 0, total

    def advance(self, size: int = 0) -> None:
        self._done += size
        self._progress(self._done, self.total)

    def metadata(self, final: bool) -> dict[str, str]:
        def hash_of(file: SourceFile) -> str:
            return self._hashes.result(file, self.advance) if final else UNKNOWN_HASH

        return {**self._metadata, "format": "pt", RECIPE_FIELD: header_text(self._recipe(hash_of, not final))}

    def write(self, path: Path, label: str, tensors: Mapping[str, Stored], kind: Format = SAFETENSORS) -> Written:
        return write_file(path, label, tensors, self.metadata, self.advance, kind)


def save(
    checkpoint: Checkpoint,
    output: Output,
    options: SaveOptions,
    report: Report,
    hashes: SourceHashes,
    progress: Progress = no_progress,
) -> Path:
    family, as_folder = checkpoint.rules, options.layout == "diffusers"
    as_gguf = not as_folder and output.path.suffix.lower() == GGUF_SUFFIX
    if options.precision.is_gguf and not (as_gguf or as_folder):
        raise WeightloomError(
            f"{options.precision.name} makes a GGUF file. End the name {output.path.name} with .gguf."
        )
    if family.folders is None:
        raise WeightloomError(f"{checkpoint.name} is {family.label}, which is not converted. Use `weightloom repack`.")
    prefix = None if options.prefix is None else key_prefix(options.prefix)
    if as_folder:
        _check_folder(checkpoint, options.precision)
    # Renaming comes first where it may split weights, since rounding has to be the last step.
    layout = family.diffusers if as_folder else family.saved_layout
    renamed = replace(checkpoint, weights=layout.from_native(checkpoint.weights))
    folder, settings = None, own_settings(checkpoint)
    if as_folder:
        *others, main = family.folders(checkpoint)
        folder = FolderPlan(family, [*others, replace(main, config={**main.config, **settings})], renamed.weights)
    elif settings and not family.implied.keys() & checkpoint.extra_parts:
        report.warn(f"The header keeps {listed(settings)} for Weightloom's loaders. The stock ones will ignore that.")
    if checkpoint.extra_parts:
        report.note(f"Carried {some(checkpoint.extra_parts)} through, which a plain {family.label} does not have.")
    components = folder.components if folder else []
    output.check(files_in(checkpoint.recipe), components)
    hashes.start(files_in(checkpoint.recipe))  # before torch is imported, which takes seconds

    kind: Format = SAFETENSORS
    if as_gguf:
        model, tensors, kind = store_as_gguf(checkpoint, options.precision, report, options.device)
    else:
        model = store(renamed, options.precision, _FILE, report, options.device)
        tensors = model.tensors()
    size = sum(tensor.nbytes for tensor in tensors.values())
    recipe = SaveRecipe(checkpoint.recipe, family.name, model.policy.precision, options.layout, prefix)
    metadata = {**checkpoint.metadata, **options.metadata}
    job = FileJob(metadata, lambda hash_of, draft: to_json(recipe, hash_of, draft=draft), hashes, progress, size)
    with staged(output.path, size) as result:
        if folder:
            folder.leave_tokenizers(output, tensors, report)
            folder.write(result.path, tensors, job.write, options.shard_bytes)
            checked = "every shard"
        else:
            usual = "" if as_gguf else family.prefix or checkpoint.prefix
            named = {(usual if prefix is None else prefix) + name: tensor for name, tensor in tensors.items()}
            written = job.write(result.path, output.path.name, named, kind)
            checked = f"every tensor. The SHA-256 of its data is {written.sha256}"
        job.advance()  # the last chance to cancel
        path = output.publish(result, report, components)
    report.summary = f"Saved {path.name} · {model.summary()} · verified"
    report.note(f"Read back from the disk and compared: {checked}.")
    model.note_needs(report)
    model.report_fidelity(report)
    return path


def _check_folder(checkpoint: Checkpoint, precision: Precision) -> None:
    if checkpoint.family is None:
        raise WeightloomError(
            f"Weightloom does not know {checkpoint.name}'s model, so it cannot write its config. Use layout native."
        )
    if checkpoint.sizes.get("encoder") == 0:
        raise WeightloomError(f"{checkpoint.name} is only a decoder, which diffusers cannot load. Use layout native.")
    precision = precision.after(checkpoint.loaded_as)
    narrow = any(weight.narrow for weight in checkpoint.weights.values())
    if precision.quantises or (precision.name == "keep" and narrow):
        raise WeightloomError(
            f"{checkpoint.name} would be saved quantised, and a diffusers folder cannot hold that. "
            "Choose precision bf16, or layout native."
        )
