"""A diffusion model as the host's ModelPatcher. Anima and Z-Image are built at the sizes that their tensors have."""

from __future__ import annotations

from typing import Any

import torch

from ...building.build import build
from ...core import dtypes
from ...core.report import Report
from ...families.anima import ANIMA, ANIMA_ADAPTER
from ...families.base import Sizes
from ...families.generic import is_marker
from ...families.settings import honoured
from ...families.z_image import rope_axes
from ...quant.precision import PLAIN, Precision
from ...recipe.lora import OtherModel
from ...recipe.tree import Recipe
from ...sinks.stored_model import StoredModel
from ..api import host
from .edits import LoadRecord
from .origin import Origin
from .state_dict import check_fits, meta_tensors, new_patcher, refuse_packed, state_dict, store_for_host

# diffusers' names for what a config can set, and the host's.
_Z_IMAGE_SETTINGS = {
    "rope_theta": "rope_theta",
    "t_scale": "time_scale",
    "norm_eps": "norm_eps",
    "axes_dims": "axes_dims",
}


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


def _detect_config(stored: StoredModel, report: Report) -> Any:
    source = stored.source
    # The host reads these norms to judge whether fp16 is safe.
    norms = {
        name: weight.data.read()
        for name, weight in stored.weights.items()
        if name.endswith("ffn_norm1.weight") and not weight.is_low_precision
    }
    detected = host("comfy.model_detection:detect_unet_config")(meta_tensors(stored.weights) | norms, "")
    settings = {_Z_IMAGE_SETTINGS[key]: value for key, value in honoured(source, _Z_IMAGE_SETTINGS, report).items()}
    if source.family is ANIMA:
        return host("comfy.supported_models:Anima")({**detected, **_anima_config(source.sizes)})
    return host("comfy.supported_models:ZImage")({**detected, **_z_image_config(source.sizes), **settings})


def _set_types(config: Any, stored: StoredModel, device: torch.device) -> torch.dtype:
    """Choose the types that the host holds weights in and computes in, and return the first."""
    config.quant_config = host("comfy.utils:detect_layer_quantization")(stored.tensors(), "")
    precision = stored.policy.precision.name
    supported = list(config.supported_inference_dtypes)
    # A precision that the user chose is for storage. Only a file's own type may sway what the host computes in.
    own = host("comfy.utils:weight_dtype")(meta_tensors(stored.weights))
    own = None if config.quant_config or precision in PLAIN else own
    storage: torch.dtype = host("comfy.model_management:unet_dtype")(
        model_params=stored.source.parameters, supported_dtypes=supported, weight_dtype=own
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


def empty_model(config: Any, stored: StoredModel, device: torch.device, report: Report) -> Any:
    """The host's model, with no weights in it yet."""
    source = stored.source
    storage = _set_types(config, stored, device)
    model = config.get_model(meta_tensors(stored.weights), "")
    if source.family is ANIMA:
        _resize_adapter(model, config, source.sizes, storage)
    check_fits(model.diffusion_model, source)
    if storage.itemsize == 1 and not any(weight.is_low_precision for weight in stored.weights.values()):
        report.warn(
            f"ComfyUI was started with an FP8 option, so it rounds {source.name} to FP8 with no scales, which can "
            "drown a subtle LoRA. Load it with precision fp8_scaled for a finer result, or bf16 for no rounding."
        )
    return model


def fill_model(model: Any, stored: StoredModel, record: LoadRecord, *, dynamic: bool) -> None:
    # The plain patcher would copy every tensor. Read in its own types, they can be adopted instead.
    inner = model.diffusion_model
    held = {name: tensor.dtype for name, tensor in (*inner.named_parameters(), *inner.named_buffers())}
    unbuilt = model.get_dtype_inference() if model.model_config.quant_config else model.get_dtype()
    tensors = state_dict(stored, record, cast=None if dynamic else lambda name: held.get(name, unbuilt))
    model.load_model_weights({name: t for name, t in tensors.items() if not is_marker(name)}, "", assign=True)
    if (offload_device := host("comfy.model_management:unet_offload_device")()).type != "cpu":
        model.to(offload_device)


def load_model(
    recipe: Recipe, precision: Precision, report: Report | None = None, disable_dynamic: bool = False
) -> Any:
    report = report or Report()
    device = host("comfy.model_management:get_torch_device")()
    source = build(recipe, report, other=OtherModel.ELSEWHERE)
    refuse_packed(source, precision)
    stored = store_for_host(source, precision, report, device)
    model = empty_model(_detect_config(stored, report), stored, device, report)
    patcher, origin = new_patcher(model, source, disable_dynamic), Origin(source.recipe, precision, source.metadata)
    fill_model(model, stored, origin.record, dynamic=patcher.is_dynamic())
    origin.attach(patcher, load_model, recipe, precision)
    stored.report_fidelity(report)
    return patcher
