"""Save a checkpoint as one file, alone or with its companions, or as a diffusers or transformers folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Stored
from ..core.wording import first_few, size_text
from ..families.all_in_one import prefixes_for
from ..families.attention_config import without_attention_configs
from ..families.checkpoint import Checkpoint, main_precision
from ..families.settings import listed, own_settings
from ..files.container import GGUF_SUFFIX
from ..files.formats import SAFETENSORS, Format
from ..files.stored import SourceFile
from ..quant.policy import Capabilities
from ..quant.precision import KEEP, Precision
from ..quant.quantised import Runner
from ..recipe.as_json import SaveRecipe, to_json
from ..recipe.metadata import inherited
from ..recipe.model_card import without_identity
from ..recipe.tree import files_in, is_unchanged
from .folder import FolderPlan
from .gguf_file import store_as_gguf
from .options import ModelFormat, key_prefix
from .readers import FOLDER, readers_of_model, report_model_readers
from .save_job import Header, SaveJob
from .stored_model import StoredModel, store

# A file has to run on any GPU.
_FILE = Capabilities("ComfyUI on a GPU", Runner.HOST_GPU, unscaled_fp8=True, stays_quantised=True, checks_values=True)


@dataclass(frozen=True)
class _Contents:
    """What one save holds."""

    models: Sequence[StoredModel]
    """The main model first."""
    tensors: Mapping[str, Stored]
    """Every model's tensors, under their final names."""
    kind: Format = SAFETENSORS

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def save_model(
    job: SaveJob, checkpoint: Checkpoint, model_format: ModelFormat, companions: Sequence[Checkpoint] = ()
) -> None:
    """Round a checkpoint and write it. With a text encoder and a VAE as `companions`, it is an all-in-one file."""
    if model_format.prefix is not None:
        model_format = replace(model_format, prefix=key_prefix(model_format.prefix))
    if checkpoint.family_or_generic.config.folders is None:
        label = checkpoint.family_or_generic.label
        raise WeightloomError(f"{checkpoint.name} is {label}, which is not converted. Use `weightloom repack`.")

    if companions:
        _save_all_in_one(job, checkpoint, model_format, companions)
    elif model_format.is_folder:
        _save_folder(job, checkpoint, model_format)
    elif _is_named_gguf(job):
        _save_gguf(job, checkpoint, model_format)
    else:
        _save_safetensors(job, checkpoint, model_format)


def _is_named_gguf(job: SaveJob) -> bool:
    return job.output.path.suffix.lower() == GGUF_SUFFIX


def _save_safetensors(job: SaveJob, checkpoint: Checkpoint, model_format: ModelFormat) -> None:
    precision = model_format.precision
    if precision.is_gguf:
        raise WeightloomError(f"{precision.name} makes a GGUF file. End the name {job.output.path.name} with .gguf.")
    prefix = model_format.prefix
    if prefix is None:
        prefix = checkpoint.family_or_generic.naming.prefix or checkpoint.prefix
    renamed = _in_saved_layout(checkpoint)
    job.check_sources(_source_files([checkpoint]))

    model = store(renamed, precision, _FILE, job.report, job.options.device)
    _write_file(job, [checkpoint], model_format, _Contents([model], _with_prefix(prefix, model.tensors())))


def _save_gguf(job: SaveJob, checkpoint: Checkpoint, model_format: ModelFormat) -> None:
    job.check_sources(_source_files([checkpoint]))
    model, tensors, kind = store_as_gguf(checkpoint, model_format.precision, job.report, job.options.device)
    contents = _Contents([model], _with_prefix(model_format.prefix or "", tensors), kind)
    _write_file(job, [checkpoint], model_format, contents)


def _save_all_in_one(
    job: SaveJob, checkpoint: Checkpoint, model_format: ModelFormat, companions: Sequence[Checkpoint]
) -> None:
    precision = model_format.precision
    if _is_named_gguf(job) or precision.is_gguf or model_format.is_folder or model_format.prefix is not None:
        raise WeightloomError(
            "An all-in-one checkpoint is a .safetensors file with the stock loader's names. "
            "Leave out the layout and the prefix, and choose a precision that is not for GGUF."
        )
    checkpoints = [checkpoint, *companions]
    prefixes = prefixes_for(*checkpoints)
    renamed = _in_saved_layout(checkpoint)
    job.check_sources(_source_files(checkpoints))

    device = job.options.device
    models = [store(renamed, precision, _FILE, job.report, device)]
    for companion in companions:
        models.append(store(companion, _for_companion(precision, companion), _FILE, job.report, device))
    tensors: dict[str, Stored] = {}
    for prefix, model in zip(prefixes, models, strict=True):
        tensors |= _with_prefix(prefix, model.tensors())
    _write_file(job, checkpoints, model_format, _Contents(models, tensors))


def _save_folder(job: SaveJob, checkpoint: Checkpoint, model_format: ModelFormat) -> None:
    _check_folder(checkpoint, model_format.precision)
    weights = without_attention_configs(checkpoint.weights, checkpoint.name, "a diffusers folder", job.report)
    renamed = replace(checkpoint, weights=checkpoint.family_or_generic.diffusers.from_native(weights))
    folder = _folder_plan(checkpoint, renamed)
    job.check_sources(_source_files([checkpoint]), folder.components)

    model = store(renamed, model_format.precision, _FILE, job.report, job.options.device)
    contents = _Contents([model], model.tensors())
    header = _prepare(job, [checkpoint], model_format, contents)
    with job.staging(contents.size, folder.components) as path:
        folder.leave_tokenizers(job.output, contents.tensors, job.report)
        folder.write(path, contents.tensors, partial(job.write_file, header), model_format.shard_bytes)

    job.report.summary = f"Saved {job.path.name} · {model.summary()} · verified"
    job.report.note("Read back from the disk and compared: every shard.")
    report_model_readers(FOLDER, checkpoint.family_or_generic, job.report)
    _report_on(model, job.report, has_config=True)


def _write_file(
    job: SaveJob, checkpoints: Sequence[Checkpoint], model_format: ModelFormat, contents: _Contents
) -> None:
    """Write one or several models as a single file, and report on it."""
    header = _prepare(job, checkpoints, model_format, contents)
    with job.staging(contents.size) as path:
        written = job.write_file(header, path, job.output.path.name, contents.tensors, contents.kind)

    report = job.report
    is_all_in_one = len(checkpoints) > 1
    facts = [f"Saved {job.path.name}", contents.models[0].summary()]
    if is_all_in_one:
        facts.append(f"with its text encoder and VAE, {size_text(contents.size)}")
    report.summary = " · ".join([*facts, "verified"])
    report.note(f"Read back from the disk and compared: every tensor. The SHA-256 of its data is {written.sha256}.")

    precision = main_precision(contents.models[0].weights.values())
    readers = readers_of_model(precision, is_gguf=_is_named_gguf(job), is_all_in_one=is_all_in_one)
    report_model_readers(readers, checkpoints[0].family_or_generic, report)

    trouble = checkpoints[0].family_or_generic.stock_trouble(checkpoints[0].sizes)
    if trouble and is_all_in_one:  # which is made for the stock loader alone
        report.warn(trouble)
    elif trouble:
        report.note(trouble)
    for model in contents.models:
        _report_on(model, report, has_config=False)


def _prepare(job: SaveJob, checkpoints: Sequence[Checkpoint], model_format: ModelFormat, contents: _Contents) -> Header:
    """Size the progress bar, make room on the GPU, and return the header of each file."""
    job.expect(contents.size)
    job.options.free_memory(max(model.policy.rounder.working_bytes for model in contents.models))

    main, *companions = checkpoints
    recipe = SaveRecipe(
        main.recipe,
        main.family_or_generic.name,
        contents.models[0].policy.precision,
        model_format.layout,
        model_format.prefix,
        companions=tuple(companion.recipe for companion in companions),
    )
    return Header(
        inherited=partial(_inherited_from, checkpoints),
        recipe=partial(to_json, recipe),
    )


def _in_saved_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Rename the weights as a single file has them. That may split a weight, so it has to come before rounding."""
    layout = checkpoint.family_or_generic.naming.saved_layout
    return replace(checkpoint, weights=layout.from_native(checkpoint.weights))


def _with_prefix(prefix: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _source_files(checkpoints: Sequence[Checkpoint]) -> list[SourceFile]:
    files: list[SourceFile] = []
    for checkpoint in checkpoints:
        files += files_in(checkpoint.recipe)
    return files


def _inherited_from(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """Return the main model's metadata and the others' licences. A changed model loses its title and author."""
    main, *companions = checkpoints
    licences = [companion.metadata for companion in companions]
    metadata = {**main.metadata, **inherited([main.metadata], licences_from=licences)}
    if all(is_unchanged(checkpoint.recipe) for checkpoint in checkpoints):
        return metadata
    return without_identity(metadata)


def _for_companion(precision: Precision, companion: Checkpoint) -> Precision:
    """Return a companion's precision. The layers to keep are the diffusion model's, and a VAE is never quantised."""
    if companion.family_or_generic.kind == "vae" and precision.quantises:
        return KEEP
    return Precision(precision.name, convrot=precision.convrot)


def _report_on(model: StoredModel, report: Report, *, has_config: bool) -> None:
    """Say what is unusual about a saved model, what it needs to run, and what the rounding cost."""
    checkpoint = model.source
    family = checkpoint.family_or_generic
    settings = own_settings(checkpoint)
    is_known_variant = any(part in family.config.implied for part in checkpoint.extra_parts)
    if settings and not has_config and not is_known_variant:
        report.warn(f"{checkpoint.name} has {listed(settings)}. The stock loaders will ignore that.")
    if checkpoint.extra_parts:
        report.note(f"Carried {first_few(checkpoint.extra_parts)} through, which a plain {family.label} does not have.")
    model.note_needs(report)
    model.report_fidelity(report)


def _folder_plan(checkpoint: Checkpoint, renamed: Checkpoint) -> FolderPlan:
    family = checkpoint.family_or_generic
    assert family.config.folders
    *others, main = family.config.folders(checkpoint)
    main = replace(main, config={**main.config, **own_settings(checkpoint)})
    return FolderPlan(family, [*others, main], renamed.weights)


def _check_folder(checkpoint: Checkpoint, precision: Precision) -> None:
    """Refuse what a diffusers folder cannot hold."""
    if checkpoint.family is None:
        raise WeightloomError(
            f"Weightloom does not know {checkpoint.name}'s model, so it cannot write its config. Use layout native."
        )
    if checkpoint.sizes.get("encoder") == 0:
        raise WeightloomError(f"{checkpoint.name} is only a decoder, which diffusers cannot load. Use layout native.")
    precision = precision.after(checkpoint.loaded_as)
    is_quantised = any(weight.is_low_precision for weight in checkpoint.weights.values())
    if precision.quantises or (precision.name == "keep" and is_quantised):
        raise WeightloomError(
            f"{checkpoint.name} would be saved quantised, and a diffusers folder cannot hold that. "
            "Choose precision bf16, or layout native."
        )
