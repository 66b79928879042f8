"""A model as MLX arrays, under diffusers' names."""

from __future__ import annotations

from typing import Any

from ..building.build import build
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..files.sources import Source
from ..quant.precision import PLAIN, Precision
from ..recipe.tree import FromFile, with_loras
from ..sinks.mlx_arrays import to_mlx
from .api import Loras, as_loras, families_for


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
        import mlx.core  # noqa: F401
    except ImportError:
        raise WeightloomError("MLX is not installed. Install Weightloom with its mlx extra.") from None
    if precision not in ("keep", *PLAIN):
        raise WeightloomError(f"MLX cannot hold {precision}. Choose keep, bf16, fp16 or fp32.")
    if decoder_only and component not in (None, "vae"):
        raise WeightloomError(f"decoder_only is for a VAE, not for a {component}. Leave one of them out.")
    if decoder_only:
        component = "vae"
    recipe = with_loras(FromFile(source, take=families_for(component)), as_loras(loras))
    checkpoint = build(recipe, Report())
    return to_mlx(checkpoint, Precision(precision), progress or no_progress, decoder_only=decoder_only)
