"""A model as MLX arrays, under diffusers' names."""

from __future__ import annotations

from typing import Any

import torch

from ..building.opening import open_model
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..files.sources import Source
from ..quant.choices import PLAIN
from ..quant.rounding import Rounder
from .api import Loras, families_for, merged_with


def load_mlx(
    source: Source,
    *,
    component: str | None = None,
    decoder_only: bool = False,
    loras: Loras = (),
    precision: str = "keep",
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Read a transformer, text encoder or VAE into a dict of mx.array. Quantised weights become bf16.

    `decoder_only` gives a VAE's decoder alone, in float32, with its convolutions channels-last.
    """
    try:
        import mlx.core as mx
    except ImportError:
        raise WeightloomError("MLX is not installed. Install Weightloom with its mlx extra.") from None
    if precision not in ("keep", *PLAIN):
        raise WeightloomError(f"MLX cannot hold {precision}. Choose keep, bf16, fp16 or fp32.")
    if decoder_only and component not in (None, "vae"):
        raise WeightloomError(f"decoder_only is for a VAE, not for a {component}. Leave one of them out.")
    report = Report()
    checkpoint = open_model(source, report, families_for("vae" if decoder_only else component))
    family, checkpoint = checkpoint.known_family, merged_with(checkpoint, loras, report)
    skipped = (*family.extras, *(("encoder.", *family.encoder_only) if decoder_only else ()))
    weights = family.diffusers.from_native({n: w for n, w in checkpoint.weights.items() if not n.startswith(skipped)})
    rounder = Rounder(checkpoint.name, "cpu", report)
    arrays, done, total = {}, 0, sum(weight.nbytes for weight in weights.values())
    for name, weight in weights.items():
        kept = "F32" if decoder_only else "BF16" if weight.narrow else weight.dtype
        tensor = rounder.cast(name, weight, PLAIN.get(precision, kept)).read()
        if decoder_only and name.endswith(".weight") and tensor.ndim > 2:
            tensor = tensor.movedim(1, -1).contiguous()
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type, so the bits travel as integers
            arrays[name] = mx.array(tensor.view(torch.int16).numpy()).view(mx.bfloat16)
        else:
            arrays[name] = mx.array(tensor.numpy())
        mx.eval(arrays[name])
        done += weight.nbytes
        if progress:
            progress(done, total)
    return arrays
