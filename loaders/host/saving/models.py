"""Save models from a node, each in the part of the output folder where its loader will list it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from ...building.build import build
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import InMemory, Weight
from ...families import FAMILIES
from ...families.all_in_one import prefixes_for
from ...families.base import Kind
from ...families.checkpoint import Checkpoint
from ...families.encoder_names import INNER
from ...families.generic import diffusion_prefix
from ...files.container import GGUF_SUFFIX
from ...files.output import SUFFIX
from ...jobs.each import state_of
from ...jobs.edit import open_editable, save_edited, suffix_of
from ...jobs.edited_fields import NothingToRemoveError
from ...jobs.inspection import inspect
from ...quant.precision import KEEP
from ...recipe.tree import Recipe, sources_in
from ...sinks.account import Account
from ...sinks.gguf_file import wants_gguf
from ...sinks.model_file import save_all_in_one, save_model
from ...sinks.options import ModelFormat
from ...sinks.save_job import AskHost
from ..bake.baking import bake
from ..bake.beyond_weights import CONFIG_FIELD, SAMPLING, config_in, marks_a_nodes_sampling, with_settings
from ..bake.settings import settings_of
from ..lora.spellings import spellings_for_file
from ..patcher.live import read_live_shapes
from .checkpoint_names import as_in_checkpoint, model_prefix
from .filename_prefix import with_ending
from .identity import identity_of_models
from .lone_encoders import lone_encoders
from .request import SaveRequest
from .verdicts import EncoderCheck, ModelCheck, check_encoder, check_model, check_vae

_CLIP = "clip"
_VAE = "vae"
_DIFFUSION_MODELS = "diffusion_models"
_CHECKPOINTS = "checkpoints"
_FOLDER_BY_KIND = {"text_encoder": _CLIP, "vae": _VAE, "control": "model_patches"}
_FOLDER_BY_SOURCE_FOLDER = {
    "text_encoders": _CLIP,
    "vae": _VAE,
    "model_patches": "model_patches",
    "controlnet": "controlnet",
}


def save_live(request: SaveRequest, value: Any, kind: Kind, model_format: ModelFormat) -> None:
    """Save a MODEL, a CLIP or a VAE."""
    checkpoint = _baked(value, kind, request.report)
    if kind == "vae" and model_format.precision.quantises:
        request.report.warn(f"{checkpoint.name} is too sensitive to quantise, so it stays in high precision.")
        model_format = replace(model_format, precision=KEEP)
    if kind == "text_encoder" and checkpoint.family is None:
        contents = identity_of_models([checkpoint], model_format)
        request.once(contents, partial(_save_each_encoder, request, checkpoint, model_format))
    else:
        _save(request, _FOLDER_BY_KIND.get(kind, _DIFFUSION_MODELS), checkpoint, model_format, value)


def _save_each_encoder(request: SaveRequest, encoders: Checkpoint, model_format: ModelFormat) -> None:
    """Save a file for each encoder of a CLIP, as the stock loaders take them."""
    by_name = lone_encoders(encoders, request.report)
    if not by_name:
        raise WeightloomError(f"{encoders.name} holds no text encoder that has a file of its own. Use Save Checkpoint.")
    account = Account()
    for name, encoder in by_name.items():
        own_request = request
        if len(by_name) > 1 and encoder.family is None:
            own_request = replace(request, filename_prefix=with_ending(request.filename_prefix, f"_{name}"))
        suffix, precision = _suffix(encoder, model_format), _precision(encoder, model_format)
        with own_request.start(_CLIP, suffix, precision, EncoderCheck(encoder), account) as job:
            save_model(job, encoder, model_format)
    account.report_left_out(sources_in(encoders.recipe), request.report)


def save_checkpoint(request: SaveRequest, model: Any, clip: Any, vae: Any, model_format: ModelFormat) -> None:
    """Save a MODEL with its CLIP and its VAE as one file."""
    checkpoint = _baked(model, "model", request.report)
    encoder = _baked(clip, "text_encoder", request.report)
    autoencoder = _baked(vae, "vae", request.report)
    if checkpoint.family:
        prefixes = prefixes_for(checkpoint, encoder, autoencoder)
    else:
        config = model.model.model_config
        prefixes = (model_prefix(config), "", "")
        encoder = as_in_checkpoint(_under_host_keys(encoder, clip), config, is_vae=False)
        autoencoder = as_in_checkpoint(autoencoder, config, is_vae=True)
        checkpoint = _with_settings_of(autoencoder, checkpoint)

    checkpoints = [checkpoint, encoder, autoencoder]
    check = ModelCheck(checkpoint, model, as_checkpoint=True, has_key_prefix=False)

    def write() -> None:
        with request.start(_CHECKPOINTS, SUFFIX, _precision(checkpoint, model_format), check) as job:
            save_all_in_one(job, checkpoints, prefixes, model_format)

    request.once(identity_of_models(checkpoints, model_format), write)


def _under_host_keys(encoder: Checkpoint, clip: Any) -> Checkpoint:
    """Return a CLIP's weights under the keys that its patcher has, with its tokenizers."""
    prefix = read_live_shapes(clip.patcher, "text_encoder").prefix
    tokenizers = {name: InMemory(tensor) for name, tensor in clip.tokenizer.state_dict().items()}
    weights: dict[str, Weight] = dict(tokenizers)
    for name, weight in encoder.weights.items():
        weights[name if name in tokenizers else prefix + name] = weight
    return replace(encoder, weights=weights)


def _with_settings_of(autoencoder: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """Add the VAE's settings to the model's, since the host reads both from one header field."""
    settings = config_in(checkpoint)
    vae_settings = {key: value for key, value in config_in(autoencoder).items() if key != "transformer"}
    if vae_settings.items() <= settings.items():
        return checkpoint
    return replace(checkpoint, metadata={**checkpoint.metadata, CONFIG_FIELD: json.dumps(settings | vae_settings)})


def convert_file(request: SaveRequest, recipe: Recipe, listed_name: str, model_format: ModelFormat) -> None:
    """Save a file's model without loading it. `listed_name` is its name in the drop-down."""
    checkpoint = build(recipe, request.report, spellings=spellings_for_file)
    if checkpoint.family:
        folder = _FOLDER_BY_KIND.get(checkpoint.family.kind, _DIFFUSION_MODELS)
    elif diffusion_prefix(checkpoint):  # something lies outside it, which only Load Checkpoint reads
        folder = _CHECKPOINTS
    else:  # the folder that it came from is all that says what an unknown model is for
        folder = _FOLDER_BY_SOURCE_FOLDER.get(PureWindowsPath(listed_name).parts[0], _DIFFUSION_MODELS)
    _save(request, folder, checkpoint, model_format, live=None)


def edit_file(request: SaveRequest, path: Path, listed_name: str, removals: Sequence[str]) -> None:
    """Save a file with the request's model card and without some fields, where the same lists will offer it."""
    container = open_editable(path)
    inspection = inspect(path)
    source_folder = PureWindowsPath(listed_name).parts[0]
    if inspection.kind == "lora" or source_folder == "loras":
        folder = "loras"
    elif source_folder == _CHECKPOINTS:
        folder = _CHECKPOINTS
    else:
        folder = _FOLDER_BY_KIND.get(str(inspection.kind)) or _FOLDER_BY_SOURCE_FOLDER.get(
            source_folder, _DIFFUSION_MODELS
        )

    is_known = any(family.name == inspection.family for family in FAMILIES)
    check = {
        _DIFFUSION_MODELS: partial(check_model, as_checkpoint=False, is_known=is_known),
        _CHECKPOINTS: partial(check_model, as_checkpoint=True, is_known=is_known),
        _CLIP: partial(check_encoder, is_known=is_known),
        _VAE: partial(check_vae, is_known=is_known),
    }.get(folder)
    if inspection.problems:  # its header is edited all the same
        check = None

    def write() -> None:
        with request.start(folder, suffix_of(container), inspection.precision or "", check) as job:
            save_edited(job, container, removals)

    try:
        request.once([state_of(path), sorted(removals)], write)
    except NothingToRemoveError as error:  # a switch that is left on must not stop the rest of a workflow
        request.report.summary = "Not saved"
        request.report.warn(str(error))


def _baked(value: Any, kind: Kind, report: Report) -> Checkpoint:
    """Return a live model's weights, with the settings and the tokenizer that a file of it has to hold."""
    patcher = value if kind == "model" else value.patcher
    checkpoint = bake(patcher, kind, report)
    kept: tuple[str, ...] = ()
    if kind == "model" and checkpoint.family is None:
        checkpoint = with_settings(checkpoint, patcher.model.model_config)
        if marks_a_nodes_sampling(patcher):
            kept = (SAMPLING,)
            report.note("The file is marked to be sampled as the graph has set, so it needs no such node.")
    settings = settings_of(patcher, apart_from=kept)
    if settings:
        report.warn(f"These are not weights, so the file does not keep them: {settings}.")
    if kind != "text_encoder":
        return checkpoint

    weights = dict(checkpoint.weights)
    tokenizer = checkpoint.family_or_generic.companions.tokenizer
    if checkpoint.family is None or (tokenizer and tokenizer.tensor not in checkpoint):
        for name, tensor in value.tokenizer.state_dict().items():
            own = [key for key in weights if key.rpartition(INNER)[2] == name]
            weights[name] = weights.pop(own[0]) if own else InMemory(tensor)
    return replace(checkpoint, weights=weights)


def _precision(checkpoint: Checkpoint, model_format: ModelFormat) -> str:
    """Return the precision's name for a file's name, with what `keep` turns out to mean."""
    precision = model_format.precision.after(checkpoint.loaded_as)
    if precision.name == "keep":
        return checkpoint.precision
    return "int8_convrot" if precision.name == "int8" and precision.convrot else precision.name


def _suffix(checkpoint: Checkpoint, model_format: ModelFormat) -> str:
    if model_format.is_folder:
        return ""
    return GGUF_SUFFIX if wants_gguf(checkpoint, model_format.precision) else SUFFIX


def _save(request: SaveRequest, folder: str, checkpoint: Checkpoint, model_format: ModelFormat, live: Any) -> None:
    """Save one model. `live` is the MODEL, CLIP or VAE that it came from, if any."""
    check: AskHost | None = None
    if folder == _CLIP:
        check = EncoderCheck(checkpoint)
    elif folder in (_DIFFUSION_MODELS, _CHECKPOINTS):
        check = ModelCheck(checkpoint, live, folder == _CHECKPOINTS, bool(model_format.prefix))
    elif folder == _VAE:
        check = partial(check_vae, is_known=bool(checkpoint.family))

    suffix, precision = _suffix(checkpoint, model_format), _precision(checkpoint, model_format)

    def write() -> None:
        with request.start(folder, suffix, precision, check) as job:
            save_model(job, checkpoint, model_format)

    request.once(identity_of_models([checkpoint], model_format), write)
