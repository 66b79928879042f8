"""Save models from a node, each in the part of the output folder where its loader will list it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ...building.build import build
from ...core.report import Report
from ...core.weights import InMemory
from ...families.checkpoint import Checkpoint
from ...families.generic import is_all_in_one
from ...files.container import GGUF_SUFFIX
from ...files.output import SUFFIX
from ...quant.precision import KEEP
from ...recipe.tree import Recipe
from ...sinks.gguf_file import wants_gguf
from ...sinks.model_file import save_model
from ...sinks.options import ModelFormat
from ..bake.baking import bake
from ..bake.settings import settings_of
from ..lora.spellings import spellings_for_file
from .request import SaveRequest

_DIFFUSION_MODELS = "diffusion_models"
_CHECKPOINTS = "checkpoints"
_FOLDER_BY_KIND = {"text_encoder": "clip", "vae": "vae", "control": "model_patches"}
_FOLDER_BY_SOURCE_FOLDER = {
    "text_encoders": "clip",
    "vae": "vae",
    "model_patches": "model_patches",
    "controlnet": "controlnet",
}


def save_live(request: SaveRequest, value: Any, kind: str, model_format: ModelFormat) -> Path:
    """Save a MODEL, a CLIP or a VAE, and return where it went."""
    checkpoint = _baked(value, kind, request.report)
    if kind == "vae" and model_format.precision.quantises:
        request.report.warn(f"{checkpoint.name} is too sensitive to quantise, so it stays in high precision.")
        model_format = replace(model_format, precision=KEEP)
    return _save(request, _FOLDER_BY_KIND.get(kind, _DIFFUSION_MODELS), checkpoint, model_format)


def save_all_in_one(request: SaveRequest, model: Any, clip: Any, vae: Any, model_format: ModelFormat) -> Path:
    """Save a MODEL with its CLIP and its VAE as one file, and return where it went."""
    checkpoint = _baked(model, "model", request.report)
    companions = [_baked(clip, "text_encoder", request.report), _baked(vae, "vae", request.report)]
    return _save(request, _CHECKPOINTS, checkpoint, model_format, companions)


def convert_file(request: SaveRequest, recipe: Recipe, listed_name: str, model_format: ModelFormat) -> Path:
    """Save a file's model without loading it, and return where it went. `listed_name` is its name in the drop-down."""
    checkpoint = build(recipe, request.report, spellings=spellings_for_file)
    if is_all_in_one(checkpoint.family_or_generic):
        folder = _CHECKPOINTS
    elif checkpoint.family:
        folder = _FOLDER_BY_KIND.get(checkpoint.family.kind, _DIFFUSION_MODELS)
    else:  # the folder that it came from is all that says what an unknown model is for
        folder = _FOLDER_BY_SOURCE_FOLDER.get(PureWindowsPath(listed_name).parts[0], _DIFFUSION_MODELS)
    return _save(request, folder, checkpoint, model_format)


def _baked(value: Any, kind: str, report: Report) -> Checkpoint:
    """Return a live model's weights, with the tokenizer that a file of it has to hold."""
    patcher = value if kind == "model" else value.patcher
    checkpoint = bake(patcher, kind, report)
    settings = settings_of(patcher)
    if settings:
        report.warn(f"These are not weights, so the file does not keep them: {settings}.")

    tokenizer = checkpoint.family_or_generic.companions.tokenizer
    if tokenizer is None or tokenizer.tensor in checkpoint:
        return checkpoint
    vocabulary = InMemory(value.tokenizer.state_dict()[tokenizer.tensor])
    return replace(checkpoint, weights={**checkpoint.weights, tokenizer.tensor: vocabulary})


def _save(
    request: SaveRequest,
    folder: str,
    checkpoint: Checkpoint,
    model_format: ModelFormat,
    companions: Sequence[Checkpoint] = (),
) -> Path:
    if model_format.is_folder:
        suffix = ""
    elif not companions and wants_gguf(checkpoint, model_format.precision):
        suffix = GGUF_SUFFIX
    else:
        suffix = SUFFIX
    with request.start(folder, suffix) as job:
        save_model(job, checkpoint, model_format, companions)
    return job.path
