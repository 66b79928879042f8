"""What the host knows of a live model besides its weights, as the markers and metadata that it reads from a file."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.weights import InMemory, Weight
from ...families.checkpoint import Checkpoint
from ...families.generic import is_marker
from ...files.container import parse_json
from ...recipe.tree import PATCHED, Opaque
from ..api import host
from ..detection import detect, differing_settings, header_tensors
from .checksums import checksum_of_weights

SAMPLING = "model_sampling"
CONFIG_FIELD = "config"
_JSON_TYPES = (bool, int, float, str, list, tuple, type(None))


def reads_markers(config: Any) -> bool:
    """True if the host samples a model of this kind as its file's markers say."""
    return bool(config.model_type({"v_pred": None}) != config.model_type({}))


def _own_sampling(patcher: Any) -> Any:
    """The model's sampling before any node's patch."""
    return patcher.object_patches_backup.get(SAMPLING) or patcher.model.model_sampling


def saved_sampling(patcher: Any) -> Any:
    """The sampling that a file of this model is to have: a node's, if markers can say that, and else its own."""
    if marks_a_nodes_sampling(patcher):
        return patcher.object_patches[SAMPLING]
    return _own_sampling(patcher)


def marks_a_nodes_sampling(patcher: Any) -> bool:
    """True if a node has set how the model is sampled, in a way that its file can hold."""
    if SAMPLING not in patcher.object_patches or not reads_markers(patcher.model.model_config):
        return False
    return _markers_for(patcher.object_patches[SAMPLING], patcher) is not None


def _markers_for(sampling: Any, patcher: Any) -> dict[str, torch.Tensor] | None:
    """The markers that stand for this way of sampling. None if there are none for it."""
    discrete = host("comfy.model_sampling:ModelSamplingDiscrete")
    continuous = host("comfy.model_sampling:ModelSamplingContinuousEDM")
    v_prediction = host("comfy.model_sampling:V_PREDICTION")
    kind = type(sampling).__bases__  # the host makes each from a schedule and a prediction
    if kind == (discrete, host("comfy.model_sampling:EPS")) and not sampling.zsnr:
        return {}
    if kind == (discrete, v_prediction):
        names = ("v_pred", "ztsnr") if sampling.zsnr else ("v_pred",)
        return {name: torch.tensor([]) for name in names}
    if kind == (continuous, v_prediction):
        return {"edm_vpred.sigma_max": sampling.sigma_max.cpu(), "edm_vpred.sigma_min": sampling.sigma_min.cpu()}
    latent_format = patcher.get_model_object("latent_format")
    if kind == (continuous, host("comfy.model_sampling:EDM")) and hasattr(latent_format, "latents_mean"):
        return {"edm_mean": latent_format.latents_mean, "edm_std": latent_format.latents_std}
    return None


def with_markers(checkpoint: Checkpoint, patcher: Any) -> Checkpoint:
    """The checkpoint, marked so that its file is sampled as the live model is."""
    sampling = saved_sampling(patcher)
    is_read = reads_markers(patcher.model.model_config)
    wanted = _markers_for(sampling, patcher) or {}
    if not is_read:  # ComfyUI would pass over any, but other programs know v_pred
        wanted = {name: marker for name, marker in wanted.items() if name == "v_pred"}

    own = {name: weight for name, weight in checkpoint.weights.items() if is_marker(name)}
    markers: dict[str, Weight] = {name: InMemory(marker.float()) for name, marker in wanted.items()}
    if not marks_a_nodes_sampling(patcher):
        markers |= own
    if markers == own:
        return checkpoint

    weights = {name: weight for name, weight in checkpoint.weights.items() if name not in own}
    recipe = checkpoint.recipe
    if is_read:
        recipe = Opaque(PATCHED, recipe, {*own, *markers}, partial(checksum_of_weights, markers))
    return replace(checkpoint, weights=weights | markers, recipe=recipe)


def with_settings(checkpoint: Checkpoint, config: Any) -> Checkpoint:
    """The checkpoint, with a header that gives the host those settings which it cannot tell from the tensors.

    Only some kinds of model read that field, such as LTX and Wan, so it is written only where it makes a difference.
    """
    tensors = header_tensors(checkpoint.weights)
    plain = detect(tensors, checkpoint.metadata, as_checkpoint=False)
    if plain is None:
        return checkpoint
    settings = differing_settings(config, plain.config)
    for key, value in config.unet_config.items():
        if key not in plain.config.unet_config and isinstance(value, _JSON_TYPES):
            settings[key] = value
    if not settings:
        return checkpoint

    stated = config_in(checkpoint)
    stated["transformer"] = {**stated.get("transformer", {}), **settings}
    metadata = {**checkpoint.metadata, CONFIG_FIELD: json.dumps(stated, default=str)}
    told = detect(tensors, metadata, as_checkpoint=False)
    if told is None or told.config.unet_config == plain.config.unet_config:
        return checkpoint
    return replace(checkpoint, metadata=metadata)


def config_in(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings in a checkpoint's header, by component. A field that is not such JSON gives none."""
    try:
        return parse_json(checkpoint.metadata.get(CONFIG_FIELD, "{}"))
    except ValueError:
        return {}
