"""Have the host build Z-Image and its Fun ControlNet at the sizes that their tensors have."""

from __future__ import annotations

from typing import Any

from ....families.base import Sizes
from ....families.checkpoint import Checkpoint
from ....families.z_image import rope_axes
from ....families.z_image_control import refiner_is_idle

# diffusers' names for what a config can set, and the host's.
SETTINGS = {
    "rope_theta": "rope_theta",
    "t_scale": "time_scale",
    "norm_eps": "norm_eps",
    "axes_dims": "axes_dims",
}
_USUAL_CONTROL_CHANNELS = 16


def unet_config(sizes: Sizes) -> dict[str, Any]:
    """The sizes and the usual settings, under the names of the host's model config."""
    return {
        **_block_config(sizes),
        "n_layers": sizes["depth"],
        "n_refiner_layers": sizes["refiners"],
        "axes_dims": rope_axes(sizes["head"]),
        "axes_lens": [1536, 512, 512],
        "rope_theta": 256.0,
        "z_image_modulation": True,
        "time_scale": 1000.0,
        "pad_tokens_multiple": 32,
    }


def control_options(source: Checkpoint) -> dict[str, Any]:
    """The arguments that make the host's ControlNet match this one."""
    return {
        **_block_config(source.sizes),
        "n_control_layers": source.sizes["depth"],
        "additional_in_dim": source.sizes["channels"] - _USUAL_CONTROL_CHANNELS,
        "refiner_control": bool(source.sizes["refiner_control"]),
        "broken": refiner_is_idle(source),
    }


def _block_config(sizes: Sizes) -> dict[str, Any]:
    """The sizes of Z-Image's blocks, which its ControlNet shares."""
    heads = sizes["width"] // sizes["head"]
    multiplier = (sizes["mlp_width"] + 0.5) / sizes["width"]  # the host truncates the product
    return {
        "dim": sizes["width"],
        "n_heads": heads,
        "n_kv_heads": heads,
        "multiple_of": 1,
        "ffn_dim_multiplier": multiplier,
    }
