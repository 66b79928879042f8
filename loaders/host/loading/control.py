"""A ControlNet as the host's MODEL_PATCH."""

from __future__ import annotations

from typing import Any

from ...building.build import build
from ...core.report import Report
from ...quant.precision import KEEP
from ...recipe.tree import Recipe
from ..api import host
from .builders import ControlBuilder, builder_for
from .origin import Origin
from .state_dict import check_fits, new_patcher, state_dict, store_for_host


def load_control(recipe: Recipe, report: Report | None = None, disable_dynamic: bool = False) -> Any:
    """Build a recipe, and return it as a MODEL_PATCH in the precision of its file."""
    report = report or Report()
    source = build(recipe, report)
    builder = builder_for(source, ControlBuilder)
    origin = Origin(source.recipe, KEEP, source.metadata)
    stored = store_for_host(source, KEEP, report, host("comfy.model_management:get_torch_device")())
    tensors = state_dict(stored, origin.record)
    model = host(builder.model_class)(
        **builder.options(source),
        device=host("comfy.model_management:unet_offload_device")(),
        dtype=host("comfy.utils:weight_dtype")(tensors),
        operations=host("comfy.ops:manual_cast"),
    )
    check_fits(model, source)
    patcher = new_patcher(model, source, disable_dynamic=disable_dynamic)
    model.load_state_dict(tensors, assign=patcher.is_dynamic())
    origin.attach(patcher, load_control, recipe)
    return patcher
