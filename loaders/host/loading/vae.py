"""The Wan and Flux VAEs as the host's VAE."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from ...building.build import build
from ...core.errors import WeightloomError
from ...core.report import Report
from ...families.checkpoint import Checkpoint
from ...families.flux_vae import FLUX_VAE
from ...families.wan_vae import WAN_21_VAE
from ...quant.precision import KEEP
from ...recipe.tree import Recipe
from ..api import host
from .origin import Origin
from .state_dict import check_fits, loading, state_dict, store_for_host, unbuildable


class _NoEncoder(torch.nn.Module):
    """Takes the place of an encoder that would otherwise run on uninitialised weights."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.source = source

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise WeightloomError(f"{self.source} holds only a decoder, so it cannot encode. Load the whole VAE for that.")


def _check_sizes(checkpoint: Checkpoint) -> None:
    """The host reads some widths from the file and has the others built in."""
    family, sizes = checkpoint.family_or_generic, checkpoint.sizes
    needed = dict(family.published[0])
    if family is WAN_21_VAE:
        needed |= {"width": sizes["width"], "encoder": sizes["width"], "out_channels": sizes["out_channels"]}
    elif family is FLUX_VAE:
        needed["width"] = sizes["width"]
    for name, size in needed.items():
        if sizes[name] not in (0, size):
            raise unbuildable(checkpoint, f"its {name} size is {sizes[name]}, not {size}")


def load_vae(recipe: Recipe, report: Report) -> Any:
    source = build(recipe, report)
    _check_sizes(source)
    origin = Origin(source.recipe, KEEP, source.metadata)
    tensors = state_dict(store_for_host(source, KEEP, report, torch.device("cpu")), origin.record)
    decoder_only = not source.sizes["encoder"]
    if decoder_only and source.family is WAN_21_VAE:  # the host counts the image's channels on this one
        tensors["encoder.conv1.weight"] = torch.zeros(source.sizes["width"], 3, 3, 3, 3)
    with loading(source):
        vae = host("comfy.sd:VAE")(sd=tensors)
    if vae.first_stage_model is None:
        raise unbuildable(source, "it does not recognise them")
    check_fits(
        vae.first_stage_model,
        source,
        ("encoder.", *source.family_or_generic.naming.encoder_only) if decoder_only else (),
    )
    if decoder_only:
        vae.first_stage_model.encoder = _NoEncoder(source.name)
        report.note("This file can decode, but not encode.")
    origin.attach(vae.patcher, _load_patcher, recipe)
    return vae


def _load_patcher(recipe: Recipe, disable_dynamic: bool = False) -> Any:
    return load_vae(recipe, Report()).patcher  # the host's VAE has no such choice, and its own factory ignores it too
