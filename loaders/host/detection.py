"""What ComfyUI's stock loaders would take a file for, found by their own functions and from its header alone."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Described, Plain, Stored
from .api import host

_log = logging.getLogger("weightloom")


@dataclass(frozen=True)
class Detected:
    """A diffusion model as the host sees it."""

    config: Any
    tensors: Mapping[str, torch.Tensor]
    prefix: str

    def empty_model(self) -> Any:
        """The model that the host would build, with no weights. None if it could not build one."""
        try:
            self.config.set_inference_dtype(torch.float32, None)
            with torch.device("meta"):
                return _with_every_weight(self.config.get_model(dict(self.tensors), self.prefix))
        except Exception as error:  # it fails in any way on sizes that it does not expect
            _log.debug("ComfyUI cannot build its %s: %r", type(self.config).__name__, error)
            return None


def _with_every_weight(model: Any) -> Any:
    """A linear layer that is quantised or under dynamic VRAM has no weight until it is loaded, and so no name."""
    for layer in model.modules():
        if hasattr(layer, "out_features") and not any(layer.children()) and getattr(layer, "weight", None) is None:
            layer.weight = torch.nn.Parameter(torch.empty(layer.out_features, layer.in_features))
            if getattr(layer, "comfy_need_lazy_init_bias", False):
                layer.bias = torch.nn.Parameter(torch.empty(layer.out_features))
    return model


def header_tensors(weights: Mapping[str, Described]) -> dict[str, torch.Tensor]:
    """Tensors with no data, except for the markers and other vectors, which the host looks into."""
    tensors = {}
    for name, weight in weights.items():
        if isinstance(weight, Stored) and weight.block_type:  # ComfyUI-GGUF shows the host the values' shape
            tensors[name] = torch.zeros(weight.values_shape, device="meta")
        elif len(weight.shape) > 1:
            tensors[name] = torch.zeros(weight.shape, dtype=dtypes.to_torch(weight.dtype), device="meta")
        elif isinstance(weight, Plain):
            tensors[name] = weight.read()
        else:
            tensors[name] = torch.zeros(weight.shape, device="cpu")
    return tensors


def detect(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], *, as_checkpoint: bool) -> Detected | None:
    """The model that Load Checkpoint, or else Load Diffusion Model, would find. None if it would find none."""
    try:
        prefix = host("comfy.model_detection:unet_prefix_from_state_dict")(tensors)
        if as_checkpoint:
            config = _config_from(tensors, prefix, metadata)
            if config is not None:
                return Detected(config, tensors, prefix)
        inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        return _as_diffusion_model(inside or dict(tensors), metadata)
    except WeightloomError:
        raise
    except Exception as error:  # its detection takes for granted the tensors that it expects
        _log.debug("ComfyUI detects no model: %r", error)
        return None


def _config_from(tensors: Mapping[str, torch.Tensor], prefix: str, metadata: Mapping[str, str]) -> Any:
    return host("comfy.model_detection:model_config_from_unet")(dict(tensors), prefix, metadata=dict(metadata))


def _as_diffusion_model(tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> Detected | None:
    """Try the host's own names, and then diffusers' for a transformer and for a UNet."""
    config = _config_from(tensors, "", metadata)
    if config is None:
        converted = host("comfy.model_detection:convert_diffusers_mmdit")(dict(tensors), "")
        if converted is None:
            config = host("comfy.model_detection:model_config_from_diffusers_unet")(tensors)
        else:
            tensors = converted
            config = _config_from(tensors, "", metadata)
    return None if config is None else Detected(config, tensors, "")


def differing_settings(config: Any, other: Any) -> dict[str, Any]:
    """The settings of one model config that another has with other values."""
    settings = {}
    for key, value in config.unet_config.items():
        is_chosen_at_loading = key in ("dtype", "allow_fp16")
        if key in other.unet_config and not is_chosen_at_loading and _plain(value) != _plain(other.unet_config[key]):
            settings[key] = value
    return settings


def _plain(value: object) -> object:
    """A setting as it would come back from JSON."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value


def copy_of_config(config: Any) -> Any:
    """A model config that can be changed, and asked for a model, with no effect on the first."""
    copied = object.__new__(type(config))  # copy.copy fails on it: it answers for every missing attribute
    vars(copied).update(vars(config))
    copied.unet_config = dict(config.unet_config)
    copied.sampling_settings = dict(config.sampling_settings)
    return copied
