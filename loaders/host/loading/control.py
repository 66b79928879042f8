"""A Z-Image Fun ControlNet as the host's MODEL_PATCH."""

from __future__ import annotations

from typing import Any

from ...building.build import build
from ...core.report import Report
from ...families.z_image_control import refiner_is_idle
from ...quant.precision import KEEP
from ...recipe.tree import Recipe
from ..api import host
from .diffusion import block_config
from .origin import Origin
from .state_dict import check_fits, new_patcher, state_dict, store_for_host


def load_control(recipe: Recipe, report: Report | None = None, disable_dynamic: bool = False) -> Any:
    report = report or Report()
    source = build(recipe, report)
    origin = Origin(source.recipe, KEEP, source.metadata)
    stored = store_for_host(source, KEEP, report, host("comfy.model_management:get_torch_device")())
    tensors = state_dict(stored, origin.record)
    model = host("comfy.ldm.lumina.controlnet:ZImage_Control")(
        **block_config(source.sizes),
        n_control_layers=source.sizes["depth"],
        additional_in_dim=source.sizes["channels"] - 16,
        refiner_control=bool(source.sizes["refiner_control"]),
        broken=refiner_is_idle(source),
        device=host("comfy.model_management:unet_offload_device")(),
        dtype=host("comfy.utils:weight_dtype")(tensors),
        operations=host("comfy.ops:manual_cast"),
    )
    check_fits(model, source)
    patcher = new_patcher(model, source, disable_dynamic)
    model.load_state_dict(tensors, assign=patcher.is_dynamic())
    origin.attach(patcher, load_control, recipe)
    return patcher
