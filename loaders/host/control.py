"""A Z-Image Fun ControlNet as the host's MODEL_PATCH."""

from __future__ import annotations

from typing import Any

from ..core.report import Report
from ..families.z_image_control import refiner_is_idle
from .api import host
from .diffusion import block_config
from .edits import Handed
from .handover import LoadJob, attach, check_fits, new_patcher, state_dict


def load_control(job: LoadJob, report: Report | None = None, disable_dynamic: bool = False) -> Any:
    report = report or Report()
    source = job.open(report)
    checkpoint = job.round(source, report, host("comfy.model_management:get_torch_device")()).checkpoint
    handed = Handed()
    tensors = state_dict(checkpoint, handed)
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
    check_fits(model, checkpoint)
    patcher = new_patcher(model, source, disable_dynamic)
    model.load_state_dict(tensors, assign=patcher.is_dynamic())
    attach(job, patcher, source, load_control, handed=handed)
    return patcher
