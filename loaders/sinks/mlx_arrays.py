"""A checkpoint as MLX arrays, under diffusers' names."""

from __future__ import annotations

from typing import Any

import torch

from ..core.report import Progress, Report
from ..core.weights import Weight
from ..families.attention_config import without_attention_configs
from ..families.checkpoint import Checkpoint
from ..quant.policy import Capabilities, Layer, Policy
from ..quant.precision import Precision

_MLX = Capabilities("MLX")


def to_mlx(checkpoint: Checkpoint, precision: Precision, progress: Progress, *, decoder_only: bool) -> dict[str, Any]:
    """Read each weight into an mx.array.

    `decoder_only` takes a VAE's decoder alone, with its convolutions channels-last, and makes `keep` mean float32.
    """
    import mlx.core as mx

    weights = _diffusers_weights(checkpoint, decoder_only=decoder_only)
    policy = Policy(checkpoint.name, precision, _MLX, Report(), masks=checkpoint.family_or_generic.is_generic)
    layer = Layer()
    if decoder_only and precision.name == "keep":
        layer = Layer(dtype="F32")

    arrays = {}
    total = sum(weight.nbytes for weight in weights.values())
    done = 0
    for name, weight in weights.items():
        tensor = policy.store(name, weight, layer).data.read()
        if decoder_only and name.endswith(".weight") and tensor.ndim > 2:
            tensor = tensor.movedim(1, -1).contiguous()
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type, so the bits travel as integers
            arrays[name] = mx.array(tensor.view(torch.int16).numpy()).view(mx.bfloat16)
        else:
            arrays[name] = mx.array(tensor.numpy())
        mx.eval(arrays[name])
        done += weight.nbytes
        progress(done, total)
    return arrays


def _diffusers_weights(checkpoint: Checkpoint, *, decoder_only: bool) -> dict[str, Weight]:
    """The weights that MLX is to get, under diffusers' names."""
    family = checkpoint.family_or_generic
    skipped = family.naming.extras
    if decoder_only:
        skipped = (*skipped, "encoder.", *family.naming.encoder_only)
    wanted = {name: weight for name, weight in checkpoint.weights.items() if not name.startswith(skipped)}
    return family.diffusers.from_native(without_attention_configs(wanted, checkpoint.name, "MLX", Report()))
