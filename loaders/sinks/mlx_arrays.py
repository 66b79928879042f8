"""A checkpoint as MLX arrays, under diffusers' names."""

from __future__ import annotations

from typing import Any

import torch

from ..core.report import Progress, Report
from ..families.attention_config import without_attention_configs
from ..families.checkpoint import Checkpoint
from ..quant.policy import Capabilities, Layer, Policy
from ..quant.precision import Precision

_MLX = Capabilities("MLX")


def to_mlx(checkpoint: Checkpoint, precision: Precision, progress: Progress, *, decoder_only: bool) -> dict[str, Any]:
    import mlx.core as mx

    family = checkpoint.family_or_generic
    skipped = (*family.naming.extras, *(("encoder.", *family.naming.encoder_only) if decoder_only else ()))
    wanted = {name: weight for name, weight in checkpoint.weights.items() if not name.startswith(skipped)}
    weights = family.diffusers.from_native(without_attention_configs(wanted, checkpoint.name, "MLX", Report()))
    policy = Policy(checkpoint.name, precision, _MLX, Report(), masks=family.is_generic)
    layer = Layer(dtype="F32" if decoder_only and precision.name == "keep" else None)
    arrays, done, total = {}, 0, sum(weight.nbytes for weight in weights.values())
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
