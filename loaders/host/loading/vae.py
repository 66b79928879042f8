"""A VAE, or its decoder alone, as the host's VAE."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ...building.build import build
from ...core.errors import WeightloomError
from ...core.report import Report
from ...families.checkpoint import Checkpoint
from ...quant.precision import KEEP
from ...recipe.tree import Recipe
from ..api import host
from .builders import VaeBuilder, builder_for
from .origin import Origin
from .state_dict import check_fits, loading, state_dict, store_for_host, unbuildable


class _NoEncoder(torch.nn.Module):
    """Takes the place of an encoder that would otherwise run on uninitialised weights."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.source = source

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise WeightloomError(f"{self.source} holds only a decoder, so it cannot encode. Load the whole VAE for that.")


def load_vae(recipe: Recipe, report: Report) -> Any:
    """Build a recipe, and return it as a VAE."""
    source = build(recipe, report)
    builder = builder_for(source, VaeBuilder)
    _check_sizes(source, builder)
    origin = Origin(source.recipe, KEEP, source.metadata)
    tensors = state_dict(store_for_host(source, KEEP, report, torch.device("cpu")), origin.record)
    is_decoder_only = not source.sizes["encoder"]
    if is_decoder_only:
        tensors |= builder.encoder_stand_ins(source.sizes)
    with loading(source):
        vae = host("comfy.sd:VAE")(sd=tensors, metadata=dict(source.metadata))
    if vae.first_stage_model is None:
        raise unbuildable(source, "it does not recognise them")
    if is_decoder_only:
        encoder_names = ("encoder.", *source.family_or_generic.naming.encoder_only)
        check_fits(vae.first_stage_model, source, absent=encoder_names)
        vae.first_stage_model.encoder = _NoEncoder(source.name)
        report.note("This file can decode, but not encode.")
    else:
        check_fits(vae.first_stage_model, source)
    origin.attach(vae.patcher, _load_patcher, recipe)
    return vae


def _check_sizes(checkpoint: Checkpoint, builder: VaeBuilder) -> None:
    """Refuse a size that the host cannot build. It reads some widths from the file and has the others built in."""
    sizes = checkpoint.sizes
    needed = {**checkpoint.family_or_generic.published[0], **builder.detected_sizes(sizes)}
    for name, size in needed.items():
        if sizes[name] not in (0, size):  # 0 is the size of a part that the file lacks
            raise unbuildable(checkpoint, f"its {name} size is {sizes[name]}, not {size}")


def _load_patcher(recipe: Recipe, disable_dynamic: bool = False) -> Any:
    """Load the VAE again, for a deep clone."""
    return load_vae(recipe, Report()).patcher  # the host's VAE has no such choice, and its own factory ignores it too
