"""The table from a family to what the host needs to build a model of it.

To load another family, add a row to BUILDERS, and put the functions that the row names in by_family/.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from ...core.errors import OtherKindError
from ...families import qwen3, t5
from ...families.anima import ANIMA
from ...families.base import Family, Sizes
from ...families.checkpoint import Checkpoint
from ...families.flux_vae import FLUX_VAE
from ...families.wan_vae import WAN_21_VAE, WAN_22_VAE
from ...families.z_image import Z_IMAGE
from ...families.z_image_control import Z_IMAGE_CONTROL
from .by_family import anima, text_encoders, vaes, z_image


@dataclass(frozen=True)
class DiffusionBuilder:
    """What diffusion.py needs to make a MODEL."""

    config_class: str
    """The host's model config."""
    unet_config: Callable[[Sizes], dict[str, Any]]
    """Gives the fields to put over those that the host detects, since it hard-codes some sizes."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The settings of a config.json that the host can be given, each with the host's name for it."""
    resize: Callable[[Any, Any, Sizes, torch.dtype], None] | None = None
    """resize(model, config, sizes, storage_dtype) replaces the modules whose sizes no config can set."""


@dataclass(frozen=True)
class ControlBuilder:
    """What control.py needs to make a MODEL_PATCH."""

    model_class: str
    """The host's module."""
    options: Callable[[Checkpoint], dict[str, Any]]
    """Gives its arguments, apart from the device, the dtype and the operations."""


@dataclass(frozen=True)
class EncoderBuilder:
    """What encoders.py needs to make a CLIP."""

    choose: Callable[[Checkpoint, str], text_encoders.HostEncoder]
    """Gives the host's encoder for a checkpoint and the node's `type`, or refuses the pair."""
    size_config: Callable[[Sizes], Mapping[str, int]]
    """Gives the sizes under the names of the host's config."""
    architecture: str
    """The host's word for it in the options dtype_* and *_quantization_metadata."""
    last_norm: str
    """The key of the last norm's weight in the state dict that the host is given."""
    submodule: str = ""
    """Where our names start inside the host's transformer. Empty is at its top."""


@dataclass(frozen=True)
class VaeBuilder:
    """What vae.py needs to make a VAE."""

    detected_sizes: Callable[[Sizes], Sizes] = lambda sizes: {}
    """Gives the sizes that the host reads from such a file. For the others it has the published ones built in."""
    encoder_stand_ins: Callable[[Sizes], dict[str, torch.Tensor]] = lambda sizes: {}
    """Gives the encoder's tensors that the host looks at, for a file that holds only a decoder."""


Builder = DiffusionBuilder | ControlBuilder | EncoderBuilder | VaeBuilder
B = TypeVar("B", bound=Builder)

_T5_BUILDER = EncoderBuilder(
    choose=text_encoders.choose_t5,
    size_config=t5.size_config,
    architecture="t5",
    last_norm="encoder.final_layer_norm.weight",
)

BUILDERS: dict[Family, Builder] = {
    ANIMA: DiffusionBuilder(
        config_class="comfy.supported_models:Anima",
        unet_config=anima.unet_config,
        resize=anima.resize_adapter,
    ),
    Z_IMAGE: DiffusionBuilder(
        config_class="comfy.supported_models:ZImage",
        unet_config=z_image.unet_config,
        settings=z_image.SETTINGS,
    ),
    Z_IMAGE_CONTROL: ControlBuilder(
        model_class="comfy.ldm.lumina.controlnet:ZImage_Control",
        options=z_image.control_options,
    ),
    qwen3.QWEN3: EncoderBuilder(
        choose=text_encoders.choose_qwen3,
        size_config=qwen3.size_config,
        architecture="llama",
        last_norm="model.norm.weight",
        submodule="model",
    ),
    t5.T5: _T5_BUILDER,
    t5.UMT5: replace(_T5_BUILDER, choose=text_encoders.choose_umt5),
    WAN_21_VAE: VaeBuilder(
        detected_sizes=vaes.wan_21_detected_sizes,
        encoder_stand_ins=vaes.wan_21_encoder_stand_ins,
    ),
    WAN_22_VAE: VaeBuilder(),
    FLUX_VAE: VaeBuilder(detected_sizes=vaes.flux_detected_sizes),
}


def find_builder(source: Checkpoint, kind: type[B]) -> B | None:
    """The row for a checkpoint's family, or None if it has no row of this kind or no known family."""
    if source.family is None:
        return None
    builder = BUILDERS.get(source.family)
    return builder if isinstance(builder, kind) else None


def builder_for(source: Checkpoint, kind: type[B]) -> B:
    """The row for a checkpoint's family, for a loader, which cannot go on without one."""
    builder = find_builder(source, kind)
    if builder is None:
        what = source.family.label if source.family else "an unknown model"
        raise OtherKindError(f"{source.name} is {what}, which this node cannot build.")
    return builder
