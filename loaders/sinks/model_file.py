"""Save a checkpoint as one file, alone or with its companions, or as a diffusers or transformers folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.wording import first_few, size_text
from ..families.all_in_one import prefixes_for
from ..families.attention_config import without_attention_configs
from ..families.checkpoint import Checkpoint
from ..families.settings import listed, own_settings
from ..files.container import GGUF_SUFFIX
from ..files.formats import SAFETENSORS, Format
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.staging import staged
from ..quant.policy import Capabilities
from ..quant.precision import KEEP, Precision
from ..quant.quantised import Runner
from ..recipe.as_json import SaveRecipe, to_json
from ..recipe.metadata import inherited
from ..recipe.model_card import without_identity
from ..recipe.tree import files_in, is_unchanged
from .folder import FolderPlan
from .gguf_file import store_as_gguf
from .save_job import FileJob, Original
from .stored_model import store

if TYPE_CHECKING:
    import torch

LAYOUTS = ("native", "diffusers")
SHARD_BYTES = 5 * 10**9
NO_PREFIX = "none"
# A file has to run on any GPU.
_FILE = Capabilities("ComfyUI on a GPU", Runner.HOST_GPU, unscaled_fp8=True, stays_quantised=True, checks_values=True)


@dataclass(frozen=True)
class SaveOptions:
    precision: Precision = KEEP
    layout: str = "native"
    prefix: str | None = None
    """What goes before every name in a native file. None is the published one."""
    device: torch.device | str = "cpu"
    metadata: Mapping[str, str] = field(default_factory=dict)
    shard_bytes: int = SHARD_BYTES
    card: Mapping[str, str] = field(default_factory=dict)
    original: Original | None = None
    free_memory: Callable[[int], None] = lambda size: None
    """Called before the work with the bytes that it needs on the device."""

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


def save(
    checkpoint: Checkpoint,
    output: Output,
    options: SaveOptions,
    report: Report,
    hashes: SourceHashes,
    progress: Progress = no_progress,
    companions: Sequence[Checkpoint] = (),
) -> Path:
    """With a text encoder and a VAE as `companions`, it is an all-in-one file."""
    family, everything = checkpoint.family_or_generic, (checkpoint, *companions)
    as_gguf = options.layout == "native" and output.path.suffix.lower() == GGUF_SUFFIX
    prefix = None if options.prefix is None else key_prefix(options.prefix)
    _check_kind(checkpoint, output, options, as_gguf=as_gguf, all_in_one=bool(companions))
    usual_prefix = "" if as_gguf else family.naming.prefix or checkpoint.prefix
    prefixes = prefixes_for(*everything) if companions else (usual_prefix if prefix is None else prefix,)
    # Renaming comes first where it may split weights, since rounding has to be the last step.
    layout = family.diffusers if options.layout == "diffusers" else family.naming.saved_layout
    weights = checkpoint.weights
    if options.layout == "diffusers":
        weights = without_attention_configs(weights, checkpoint.name, "a diffusers folder", report)
    renamed = replace(checkpoint, weights=layout.from_native(weights))
    folder = _folder_plan(checkpoint, renamed) if options.layout == "diffusers" else None
    components = folder.components if folder else []
    read = [file for one in everything for file in files_in(one.recipe)]
    output.check(read, components)
    hashes.start(read)  # before torch is imported, which takes seconds
    if options.original:
        options.original.check(read)

    kind: Format = SAFETENSORS
    if as_gguf:
        model, tensors, kind = store_as_gguf(checkpoint, options.precision, report, options.device)
    else:
        model = store(renamed, options.precision, _FILE, report, options.device)
        tensors = model.tensors()
    others = [store(one, _for_companion(options.precision, one), _FILE, report, options.device) for one in companions]
    by_prefix = zip(prefixes, (tensors, *(other.tensors() for other in others)), strict=True)
    named = {before + name: tensor for before, own in by_prefix for name, tensor in own.items()}
    size = sum(tensor.nbytes for tensor in named.values())
    recipe = SaveRecipe(checkpoint.recipe, family.name, model.policy.precision, options.layout, prefix)
    recipe = replace(recipe, companions=tuple(one.recipe for one in companions))
    job = FileJob(
        lambda: {**_inherited_from(checkpoint, companions), **options.metadata},
        lambda hash_of, draft: to_json(recipe, hash_of, draft=draft),
        hashes,
        progress,
        size,
        options.card,
        options.original,
    )
    options.free_memory(max(stored.policy.rounder.working_bytes for stored in (model, *others)))
    with staged(output.path, size) as result:
        if folder:
            folder.leave_tokenizers(output, tensors, report)
            folder.write(result.path, tensors, job.write, options.shard_bytes)
            checked = "every shard"
        else:
            written = job.write(result.path, output.path.name, named, kind)
            checked = f"every tensor. The SHA-256 of its data is {written.sha256}"
        job.advance()  # the last chance to cancel
        path = output.publish(result, report, components)
    with_others = f" · with its text encoder and VAE, {size_text(size)}" * bool(companions)
    report.summary = f"Saved {path.name} · {model.summary()}{with_others} · verified"
    report.note(f"Read back from the disk and compared: {checked}.")
    if not folder and (trouble := family.stock_trouble(checkpoint.sizes)):
        # An all-in-one file is made for the stock loader alone.
        (report.warn if companions else report.note)(trouble)
    for stored in (model, *others):
        _say_what_is_unusual(stored.source, report, in_config=bool(folder))
        stored.note_needs(report)
        stored.report_fidelity(report)
    return path


def _inherited_from(checkpoint: Checkpoint, companions: Sequence[Checkpoint]) -> dict[str, str]:
    """A model that was changed is no longer the one that its source's title and author are of."""
    sources = [one.metadata for one in (checkpoint, *companions)]
    metadata = {**checkpoint.metadata, **inherited(sources[:1], licences_from=sources[1:])}
    return (
        metadata if all(is_unchanged(one.recipe) for one in (checkpoint, *companions)) else without_identity(metadata)
    )


def _for_companion(precision: Precision, companion: Checkpoint) -> Precision:
    """The layers to keep are the diffusion model's, and a VAE is never quantised."""
    if companion.family_or_generic.kind == "vae" and precision.quantises:
        return KEEP
    return Precision(precision.name, convrot=precision.convrot)


def _say_what_is_unusual(checkpoint: Checkpoint, report: Report, *, in_config: bool) -> None:
    family, settings = checkpoint.family_or_generic, own_settings(checkpoint)
    if settings and not in_config and not family.config.implied.keys() & checkpoint.extra_parts:
        report.warn(f"{checkpoint.name} has {listed(settings)}. The stock loaders will ignore that.")
    if checkpoint.extra_parts:
        report.note(f"Carried {first_few(checkpoint.extra_parts)} through, which a plain {family.label} does not have.")


def _folder_plan(checkpoint: Checkpoint, renamed: Checkpoint) -> FolderPlan:
    assert checkpoint.family_or_generic.config.folders
    *others, main = checkpoint.family_or_generic.config.folders(checkpoint)
    main = replace(main, config={**main.config, **own_settings(checkpoint)})
    return FolderPlan(checkpoint.family_or_generic, [*others, main], renamed.weights)


def _check_kind(
    checkpoint: Checkpoint, output: Output, options: SaveOptions, *, as_gguf: bool, all_in_one: bool
) -> None:
    if checkpoint.family_or_generic.config.folders is None:
        label = checkpoint.family_or_generic.label
        raise WeightloomError(f"{checkpoint.name} is {label}, which is not converted. Use `weightloom repack`.")
    if all_in_one and (
        as_gguf or options.precision.is_gguf or options.layout != "native" or options.prefix is not None
    ):
        raise WeightloomError(
            "An all-in-one checkpoint is a .safetensors file with the stock loader's names. "
            "Leave out the layout and the prefix, and choose a precision that is not for GGUF."
        )
    if options.layout == "diffusers":
        _check_folder(checkpoint, options.precision)
    elif options.precision.is_gguf and not as_gguf:
        raise WeightloomError(
            f"{options.precision.name} makes a GGUF file. End the name {output.path.name} with .gguf."
        )


def _check_folder(checkpoint: Checkpoint, precision: Precision) -> None:
    if checkpoint.family is None:
        raise WeightloomError(
            f"Weightloom does not know {checkpoint.name}'s model, so it cannot write its config. Use layout native."
        )
    if checkpoint.sizes.get("encoder") == 0:
        raise WeightloomError(f"{checkpoint.name} is only a decoder, which diffusers cannot load. Use layout native.")
    precision = precision.after(checkpoint.loaded_as)
    narrow = any(weight.is_low_precision for weight in checkpoint.weights.values())
    if precision.quantises or (precision.name == "keep" and narrow):
        raise WeightloomError(
            f"{checkpoint.name} would be saved quantised, and a diffusers folder cannot hold that. "
            "Choose precision bf16, or layout native."
        )
