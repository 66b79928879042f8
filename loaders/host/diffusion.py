"""Anima and Z-Image as the host's ModelPatcher, built at the sizes that the tensors have."""

from __future__ import annotations

from typing import Any

import torch

from ..core import dtypes
from ..core.report import Report
from ..families.anima import ANIMA, ANIMA_ADAPTER
from ..families.base import Sizes
from ..families.checkpoint import Checkpoint
from ..families.z_image import rope_axes
from ..quant.choices import PLAIN
from ..sinks.fidelity import report_fidelity
from .api import host
from .edits import Handed
from .handover import LoadJob, attach, check_fits, new_patcher, state_dict


def block_config(sizes: Sizes) -> dict[str, Any]:
    """The sizes of Z-Image's blocks, which its ControlNet shares."""
    heads = sizes["width"] // sizes["head"]
    multiplier = (sizes["mlp_width"] + 0.5) / sizes["width"]  # the host truncates the product
    return {
        "dim": sizes["width"],
        "n_heads": heads,
        "n_kv_heads": heads,
        "multiple_of": 1,
        "ffn_dim_multiplier": multiplier,
    }


def _z_image_config(sizes: Sizes) -> dict[str, Any]:
    return {
        **block_config(sizes),
        "n_layers": sizes["depth"],
        "n_refiner_layers": sizes["refiners"],
        "axes_dims": rope_axes(sizes["head"]),
        "axes_lens": [1536, 512, 512],
        "rope_theta": 256.0,
        "z_image_modulation": True,
        "time_scale": 1000.0,
        "pad_tokens_multiple": 32,
    }


def _anima_config(sizes: Sizes) -> dict[str, Any]:
    return {
        "num_blocks": sizes["depth"],
        "num_heads": sizes["width"] // sizes["head"],
        "mlp_ratio": (sizes["mlp_width"] + 0.5) / sizes["width"],
        "adaln_lora_dim": sizes["adaln_width"],
        "crossattn_emb_channels": sizes["context_width"],
    }


def _shapes(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(weight.shape, dtype=dtypes.to_torch(weight.dtype), device="meta")
        for name, weight in checkpoint.weights.items()
    }


def _outline(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Enough for the host's detection: shapes, and the norms that it reads to judge fp16."""
    norms = {
        name: weight.read()
        for name, weight in checkpoint.weights.items()
        if name.endswith("ffn_norm1.weight") and weight.dtype not in dtypes.FP8
    }
    return _shapes(checkpoint) | norms


def _detect_config(checkpoint: Checkpoint) -> Any:
    detected = host("comfy.model_detection:detect_unet_config")(_outline(checkpoint), "")
    if checkpoint.family is ANIMA:
        return host("comfy.supported_models:Anima")({**detected, **_anima_config(checkpoint.sizes)})
    return host("comfy.supported_models:ZImage")({**detected, **_z_image_config(checkpoint.sizes)})


def _set_types(config: Any, checkpoint: Checkpoint, precision: str, device: torch.device) -> torch.dtype:
    """Choose the types that the host holds weights in and computes in, and return the first."""
    config.quant_config = host("comfy.utils:detect_layer_quantization")(checkpoint.stored(), "")
    supported = list(config.supported_inference_dtypes)
    # A precision that the user chose is for storage. Only a file's own type may sway what the host computes in.
    own = None if config.quant_config or precision in PLAIN else host("comfy.utils:weight_dtype")(_shapes(checkpoint))
    storage: torch.dtype = host("comfy.model_management:unet_dtype")(
        model_params=checkpoint.parameters, supported_dtypes=supported, weight_dtype=own
    )
    cast = host("comfy.model_management:unet_manual_cast")(None if config.quant_config else storage, device, supported)
    compute = cast or storage
    if precision in PLAIN:
        storage = dtypes.to_torch(PLAIN[precision])
        cast = None if storage == compute else compute
    config.set_inference_dtype(storage, cast, device=device)
    return storage


def _resize_adapter(model: Any, config: Any, sizes: Sizes, storage: torch.dtype) -> None:
    """The host's Anima always builds the published adapter."""
    if all(sizes[name] == size for name, size in ANIMA_ADAPTER.published[0].items()):
        return
    model.diffusion_model.llm_adapter = (
        host("comfy.ldm.anima.model:LLMAdapter")(
            source_dim=sizes["encoder_width"],
            target_dim=sizes["context_width"],
            model_dim=sizes["adapter_width"],
            num_layers=sizes["adapter_depth"],
            num_heads=sizes["adapter_width"] // sizes["adapter_head"],
            dtype=storage,
            operations=host("comfy.ops:pick_operations")(storage, model.manual_cast_dtype, model_config=config),
        )
        .requires_grad_(False)
        .eval()
    )
    host("comfy.model_management:archive_model_dtypes")(model.diffusion_model)


def empty_model(config: Any, checkpoint: Checkpoint, precision: str, device: torch.device, report: Report) -> Any:
    """The host's model for a rounded checkpoint, with no weights in it yet."""
    storage = _set_types(config, checkpoint, precision, device)
    model = config.get_model({}, "")
    if checkpoint.family is ANIMA:
        _resize_adapter(model, config, checkpoint.sizes, storage)
    check_fits(model.diffusion_model, checkpoint)
    if storage.itemsize == 1 and not any(weight.narrow for weight in checkpoint.weights.values()):
        report.warn(
            f"ComfyUI was started with an FP8 option, so it rounds {checkpoint.name} to FP8 with no scales, which can "
            "drown a subtle LoRA. Load it with precision fp8_scaled for a finer result, or bf16 for no rounding."
        )
    return model


def fill_model(model: Any, checkpoint: Checkpoint, handed: Handed, *, dynamic: bool) -> None:
    # The plain patcher would copy every tensor. Read in its own types, they can be adopted instead.
    held = {name: parameter.dtype for name, parameter in model.diffusion_model.named_parameters()}
    unbuilt = model.get_dtype_inference() if model.model_config.quant_config else model.get_dtype()
    tensors = state_dict(checkpoint, handed, cast=None if dynamic else lambda name: held.get(name, unbuilt))
    model.load_model_weights(tensors, "", assign=True)
    if (offload_device := host("comfy.model_management:unet_offload_device")()).type != "cpu":
        model.to(offload_device)


def load_model(job: LoadJob, report: Report | None = None, disable_dynamic: bool = False) -> Any:
    report = report or Report()
    device = host("comfy.model_management:get_torch_device")()
    source = job.open(report)
    rounded = job.round(source, report, device)
    model = empty_model(_detect_config(rounded.checkpoint), rounded.checkpoint, job.precision.name, device, report)
    patcher = new_patcher(model, source, disable_dynamic)
    handed = Handed()
    fill_model(model, rounded.checkpoint, handed, dynamic=patcher.is_dynamic())
    attach(job, patcher, source, load_model, handed=handed)
    report_fidelity(report, source.family, source.loras, rounded.noise)
    return patcher
