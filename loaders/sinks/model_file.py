"""Save a checkpoint as one file, alone or with its companions, or as a diffusers or transformers folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.report import Report
from ..core.weights import Stored
from ..core.wording import first_few, size_text
from ..families.all_in_one import prefixes_for
from ..families.attention_config import without_attention_configs
from ..families.checkpoint import Checkpoint, main_precision
from ..families.generic import diffusion_prefix, has_its_scales_ignored, is_all_in_one, is_marker, refuse_llama_cpp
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
from ..recipe.privacy import is_training
from ..recipe.tree import files_in, is_unchanged, sources_in
from .folder import FolderPlan
from .gguf_file import store_as_gguf
from .options import ModelFormat, key_prefix
from .readers import FOLDER, readers_of_model, report_model_readers
from .save_job import READ_BACK, Header, SaveJob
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
        raise WeightloomError(
            f"{checkpoint.name} is {label}, which is not converted. "
            f"Use it as it is{hint('weightloom repack joins shards')}."
        )

    refuse_llama_cpp(checkpoint.name, checkpoint)
    if checkpoint.family is None and has_its_scales_ignored(checkpoint):
        checkpoint, model_format = _unquantised(checkpoint, model_format, job.report)

    if companions:
        checkpoints = [checkpoint, *companions]
        _check_all_in_one(job, model_format)
        save_all_in_one(job, checkpoints, prefixes_for(*checkpoints), model_format)
    elif model_format.is_folder:
        _save_folder(job, checkpoint, model_format)
    elif _is_named_gguf(job):
        _save_gguf(job, checkpoint, model_format)
    else:
        _save_safetensors(job, checkpoint, model_format)


def _unquantised(checkpoint: Checkpoint, model_format: ModelFormat, report: Report) -> tuple[Checkpoint, ModelFormat]:
    """Return a CLIP or a VAE and its format, with `keep` in place of any precision that needs scales."""
    if not model_format.precision.after(checkpoint.loaded_as).quantises:
        return checkpoint, model_format
    report.warn(f"ComfyUI would load {checkpoint.name} without its scales, so it stays in high precision.")
    return replace(checkpoint, loaded_as=None), replace(model_format, precision=KEEP)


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
    _write_file(job, [checkpoint], model_format, _Contents([model], _under_prefix(prefix, model, model.tensors())))


def _save_gguf(job: SaveJob, checkpoint: Checkpoint, model_format: ModelFormat) -> None:
    job.check_sources(_source_files([checkpoint]))
    model, tensors, kind = store_as_gguf(checkpoint, model_format.precision, job.report, job.options.device)
    contents = _Contents([model], _under_prefix(model_format.prefix or "", model, tensors), kind)
    _write_file(job, [checkpoint], model_format, contents)


def _check_all_in_one(job: SaveJob, model_format: ModelFormat) -> None:
    precision = model_format.precision
    if _is_named_gguf(job) or precision.is_gguf or model_format.is_folder or model_format.prefix is not None:
        raise WeightloomError(
            "An all-in-one checkpoint is a .safetensors file with the stock loader's names. "
            "Leave out the layout and the prefix, and choose a precision that is not for GGUF."
        )


def save_all_in_one(
    job: SaveJob, checkpoints: Sequence[Checkpoint], prefixes: Sequence[str], model_format: ModelFormat
) -> None:
    """Write a model, its text encoder and its VAE as one file, each under its prefix."""
    checkpoint, *companions = checkpoints
    precision = model_format.precision
    renamed = _in_saved_layout(checkpoint)
    job.check_sources(_source_files(checkpoints))

    device = job.options.device
    models = [store(renamed, precision, _FILE, job.report, device)]
    for companion in companions:
        models.append(store(companion, _for_companion(precision, companion, job.report), _FILE, job.report, device))
    tensors: dict[str, Stored] = {}
    for prefix, model in zip(prefixes, models, strict=True):
        for name, tensor in model.tensors().items():
            tensors[name if is_marker(name) else prefix + name] = tensor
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

    job.summarise([model.summary()], READ_BACK)
    job.report.note("Read back from the disk and compared: every shard.")
    job.report_left_out(sources_in(checkpoint.recipe))
    report_model_readers(FOLDER, checkpoint.family_or_generic, job.report)
    _report_on(model, job.report, has_config=True)


def _write_file(
    job: SaveJob, checkpoints: Sequence[Checkpoint], model_format: ModelFormat, contents: _Contents
) -> None:
    """Write one or several models as a single file, and report on it."""
    header = _prepare(job, checkpoints, model_format, contents)
    with job.staging(contents.size) as path:
        written = job.write_file(header, path, job.output.path.name, contents.tensors, contents.kind)
        verdict = job.verdict(path)

    report = job.report
    has_companions = len(checkpoints) > 1
    facts = [contents.models[0].summary()]
    if has_companions:
        facts.append(f"with its text encoder and VAE, {size_text(contents.size)}")
    job.summarise(facts, verdict)
    report.note(f"Read back from the disk and compared: every tensor. The SHA-256 of its data is {written.sha256}.")
    job.report_left_out(source for checkpoint in checkpoints for source in sources_in(checkpoint.recipe))

    precision = main_precision(contents.models[0].weights.values())
    readers = readers_of_model(precision, is_gguf=_is_named_gguf(job), is_all_in_one=has_companions)
    report_model_readers(readers, checkpoints[0].family_or_generic, report)

    trouble = checkpoints[0].family_or_generic.stock_trouble(checkpoints[0].sizes)
    if trouble and has_companions:  # which is made for the stock loader alone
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
        inherited=partial(_inherited_from, checkpoints, job.options.keep_training),
        recipe=partial(to_json, recipe),
        keeps_unknown=main.family is None,
    )


def _in_saved_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Rename the weights as a single file has them. That may split a weight, so it has to come before rounding."""
    layout = checkpoint.family_or_generic.naming.saved_layout
    return replace(checkpoint, weights=layout.from_native(checkpoint.weights))


def _under_prefix(prefix: str, model: StoredModel, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Put a prefix before a model's tensors, in place of any that its diffusion model has alone.

    A marker stays outside it too: Load Checkpoint looks for it there, and Load Diffusion Model inside.
    """
    if not prefix:
        return dict(tensors)
    old_prefix = ""
    if model.source.family is None and not is_all_in_one(model.source.family_or_generic):
        old_prefix = diffusion_prefix(model.source)
    markers = {name.removeprefix(old_prefix): tensor for name, tensor in tensors.items() if is_marker(name)}
    named = {}
    for name, tensor in tensors.items():
        named[name if name.startswith(model.source.unprefixed) else prefix + name.removeprefix(old_prefix)] = tensor
    return named | markers


def _source_files(checkpoints: Sequence[Checkpoint]) -> list[SourceFile]:
    files: list[SourceFile] = []
    for checkpoint in checkpoints:
        files += files_in(checkpoint.recipe)
    return files


def _inherited_from(checkpoints: Sequence[Checkpoint], keep_training: bool) -> dict[str, str]:
    """Return the main model's metadata and the others' licences. A changed model loses its title and author."""
    main, *companions = checkpoints
    licences = [companion.metadata for companion in companions]
    metadata = {**main.metadata, **inherited([main.metadata], licences_from=licences)}
    if keep_training:  # a model that we know is opened without them
        for container in sources_in(main.recipe)[0].contents:
            metadata = {key: value for key, value in container.metadata.items() if is_training(key)} | metadata
    if all(is_unchanged(checkpoint.recipe) for checkpoint in checkpoints):
        return metadata
    return without_identity(metadata)


def _for_companion(precision: Precision, companion: Checkpoint, report: Report) -> Precision:
    """Return a companion's precision. The layers to keep are the diffusion model's, and a VAE is never quantised."""
    if companion.family_or_generic.kind == "vae" and precision.quantises:
        return KEEP
    if companion.family is None and precision.quantises:
        report.note("Only the diffusion model was quantised, since ComfyUI loads some encoders without their scales.")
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
