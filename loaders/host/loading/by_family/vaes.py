"""What the host reads from a Wan or Flux VAE's tensors as it builds one."""

from __future__ import annotations

import torch

from ....families.base import Sizes


def wan_21_detected_sizes(sizes: Sizes) -> Sizes:
    """The host reads one width, and uses it for the encoder too."""
    return {"width": sizes["width"], "encoder": sizes["width"], "out_channels": sizes["out_channels"]}


def wan_21_encoder_stand_ins(sizes: Sizes) -> dict[str, torch.Tensor]:
    """The encoder's first convolution, on which the host counts the image's channels."""
    return {"encoder.conv1.weight": torch.zeros(sizes["width"], 3, 3, 3, 3)}


def flux_detected_sizes(sizes: Sizes) -> Sizes:
    return {"width": sizes["width"]}
