"""Have the host build, with no weights, the model that its own loader would for a file, and compare the two."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..core.weights import Shape
from ..core.wording import counted, first_few
from ..families.attention_config import is_attention_config
from ..families.generic import is_marker
from ..families.identify import is_stray
from ..files.container import Container
from ..quant.markers import attach_scales
from .api import host
from .detection import Detected, header_tensors

Tensors = Mapping[str, torch.Tensor]
_INNER = ".transformer."
# The host has these for some encoders and not for others, whatever the file has.
_OPTIONAL = ("text_projection.weight", "position_ids", "spiece_model", "embed_tokens.weight", "lm_head.weight")
_log = logging.getLogger("weightloom")


@dataclass(frozen=True)
class Fit:
    """How a file's tensors compare with the weights of the model that the host builds for it."""

    missing: list[str]
    misshapen: list[str]
    unused: list[str]

    def problem(self) -> str:
        """What the loader will do wrong, as the end of a sentence. Empty if it will load every tensor."""
        if self.misshapen:
            count = counted(len(self.misshapen), "weight")
            return f"will refuse this file, since it expects other sizes for {count}, such as {self.misshapen[0]}"
        if self.missing:
            count = counted(len(self.missing), "weight")
            return f"will run this file with {count} that it does not have, such as {self.missing[0]}"
        if self.unused:
            return f"will leave out {counted(len(self.unused), 'tensor')} of this file: {first_few(self.unused, 2)}"
        return ""


def unpacked_tensors(container: Container) -> dict[str, torch.Tensor]:
    """A file's tensors with no data, each in the shape of its values and without its scales."""
    return header_tensors(attach_scales(container.file.name, container.weights, container.metadata))


def fit_of_model(detected: Detected) -> Fit | None:
    """For a diffusion model. Like the others, it returns None if the host could not build one."""
    model = detected.empty_model()
    if model is None:
        return None
    tensors = _under(detected.prefix, detected.tensors)
    return _fit(model.diffusion_model, detected.config.process_unet_state_dict(tensors))


def fit_of_encoder(tensors: Tensors) -> Fit | None:
    """For a text encoder in a file of its own."""
    clip_types = host("comfy.sd:CLIPType")
    clip_type = clip_types.WAN if "spiece_model" in tensors else clip_types.STABLE_DIFFUSION
    options = {"initial_device": torch.device("meta"), "dtype": torch.float32}
    load = host("comfy.sd:load_text_encoder_state_dicts")
    state_dicts = [dict(tensors)]  # the host renames some encoders' tensors in this list
    try:
        with torch.device("meta"):
            clip = load(state_dicts, clip_type=clip_type, model_options=options)
    except Exception as error:  # it fails in any way on a file that it does not expect
        return _fit_from(error)
    inner = next(layer for name, layer in clip.cond_stage_model.named_modules() if f".{name}.".endswith(_INNER))
    return _fit(inner, state_dicts[0])


def fit_of_vae(tensors: Tensors, metadata: Mapping[str, str]) -> Fit | None:
    """For a VAE. The host renames one that has diffusers' names for Stable Diffusion's."""
    if "decoder.up_blocks.0.resnets.0.norm1.weight" in tensors:
        tensors = host("comfy.diffusers_convert:convert_vae_state_dict")(dict(tensors))
    try:
        with torch.device("meta"):
            vae = host("comfy.sd:VAE")(sd=dict(tensors), metadata=dict(metadata), device=torch.device("cpu"))
    except Exception as error:
        return _fit_from(error)
    return None if vae.first_stage_model is None else _fit(vae.first_stage_model, tensors)


def fit_of_lllite(tensors: Tensors, metadata: Mapping[str, str]) -> Fit | None:
    """For Anima's ControlNet-LLLite."""
    build, layers = host("comfy.ldm.anima.lllite:AnimaLLLite"), host("comfy.ops:manual_cast")
    try:
        return _fit(build(dict(tensors), dict(metadata), device=torch.device("meta"), operations=layers), tensors)
    except Exception as error:
        return _fit_from(error)


def encoder_kind(tensors: Tensors) -> Any:
    """Which text encoder the host takes these tensors for, or None."""
    detect_encoder = host("comfy.sd:detect_te_model")
    try:
        return detect_encoder(tensors)
    except KeyError:  # it takes for granted the tensors that it expects
        return None


def fits_of_companions(config: Any, tensors: Tensors, metadata: Mapping[str, str]) -> list[Fit | None]:
    """For the text encoder and the VAE in an all-in-one file, if it has them."""
    fits = []
    autoencoder = {name: one for prefix in config.vae_key_prefix for name, one in _under(prefix, tensors).items()}
    if autoencoder:
        fits.append(fit_of_vae(config.process_vae_state_dict(autoencoder), metadata))
    try:
        with torch.device("meta"):
            target = config.clip_target(state_dict=dict(tensors))
            encoder = config.process_clip_state_dict(dict(tensors))
            if target and encoder:
                fits.append(_fit(target.clip(device=torch.device("meta"), **target.params), encoder))
    except Exception as error:
        fits.append(_fit_from(error))
    return fits


def _fit_from(error: Exception) -> Fit | None:
    """The weights that torch names when it refuses to load them."""
    _log.debug("ComfyUI cannot build a model for the file: %r", error)
    misshapen = re.findall(r"size mismatch for (\S+):", str(error))
    return Fit([], misshapen, []) if misshapen else None


def _under(prefix: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _fit(model: torch.nn.Module, tensors: Tensors) -> Fit:
    expected = _shapes_of(model)
    buffers = dict(model.named_buffers())
    missing = [name for name in expected if name not in tensors and _counts(name)]
    misshapen = [name for name in expected if name in tensors and tuple(tensors[name].shape) != expected[name]]
    unused = [name for name in tensors if name not in expected and name not in buffers and _counts(name)]
    return Fit(missing, [name for name in misshapen if not is_stray(name)], unused)


def _counts(name: str) -> bool:
    return not (is_stray(name) or is_marker(name) or is_attention_config(name) or name.endswith(_OPTIONAL))


def _shapes_of(model: torch.nn.Module) -> dict[str, Shape]:
    """Each weight's shape. Under dynamic VRAM a linear layer has no weight until it is loaded, and then takes any."""
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    layer: Any
    for name, layer in model.named_modules():
        if hasattr(layer, "out_features") and not any(layer.children()):
            shapes[f"{name}.weight"] = (layer.out_features, layer.in_features)
            if getattr(layer, "comfy_need_lazy_init_bias", False):
                shapes[f"{name}.bias"] = (layer.out_features,)
    return shapes
