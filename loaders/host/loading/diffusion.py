"""A diffusion model as the host's ModelPatcher, built at the sizes that its tensors have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...building.build import build
from ...core import dtypes
from ...core.report import Report
from ...core.weights import Blank
from ...families.base import Family
from ...families.checkpoint import Checkpoint
from ...families.generic import is_marker
from ...families.settings import honoured
from ...quant.precision import PLAIN, Precision
from ...recipe.lora import OtherModel
from ...recipe.tree import Recipe
from ...sinks.stored_model import StoredModel
from ..api import host
from ..detection import Detected
from .builders import DiffusionBuilder, builder_for, find_builder
from .edits import LoadRecord
from .origin import Origin
from .residency import register, room_for
from .state_dict import check_fits, meta_tensors, new_patcher, refuse_packed, state_dict, store_for_host


def load_model(
    recipe: Recipe, precision: Precision, report: Report | None = None, disable_dynamic: bool = False
) -> Any:
    """Build a recipe, and return it as a MODEL in this precision."""
    report = report or Report()
    device = host("comfy.model_management:get_torch_device")()
    source = build(recipe, report, other=OtherModel.ELSEWHERE)
    builder = builder_for(source, DiffusionBuilder)
    refuse_packed(source, precision)
    stored = store_for_host(source, precision, report, device)
    config = _model_config(builder, stored, report)
    model = empty_model(config, stored, device, report)
    patcher = new_patcher(model, source, disable_dynamic=disable_dynamic)
    origin = Origin(source.recipe, precision, source.metadata)
    with room_for(stored):
        fill_model(model, stored, origin.record, dynamic=patcher.is_dynamic())
    register(patcher, stored, origin.record, "diffusion_model")
    origin.attach(patcher, load_model, recipe, precision)
    stored.report_fidelity(report)
    return patcher


def _model_config(builder: DiffusionBuilder, stored: StoredModel, report: Report) -> Any:
    """The host's model config: what it detects, corrected by the model's measured sizes and its own settings."""
    tensors = meta_tensors(stored.weights)
    for name, weight in stored.weights.items():
        # The host reads these norms to judge whether fp16 is safe.
        if name.endswith("ffn_norm1.weight") and not weight.is_low_precision:
            tensors[name] = weight.data.read()
    detected = host("comfy.model_detection:detect_unet_config")(tensors, "", metadata=dict(stored.source.metadata))
    unet_config = {**detected, **builder.unet_config(stored.source.sizes)}
    for setting, value in honoured(stored.source, builder.settings, report).items():
        unet_config[builder.settings[setting]] = value
    return host(builder.config_class)(unet_config)


def published_model(family: Family, depth: int) -> Any:
    """The host's model of a family, at the published sizes and this depth, with no weights. None if it has none."""
    sizes = {**family.published[0], "depth": depth}
    weights = {name: Blank(shape) for name, shape in family.shapes(sizes).items()}
    builder = find_builder(Checkpoint(family.label, weights, family=family, sizes=sizes), DiffusionBuilder)
    if builder is None:
        return None
    tensors = meta_tensors(weights)
    detected = host("comfy.model_detection:detect_unet_config")(tensors, "")
    config = host(builder.config_class)({**detected, **builder.unet_config(sizes)})
    return Detected(config, tensors, "").empty_model()


def empty_model(config: Any, stored: StoredModel, device: torch.device, report: Report) -> Any:
    """The host's model, with no weights in it yet.

    Its family need not have a builder, since a merge brings the config of one of its inputs.
    """
    source = stored.source
    storage_dtype = _set_dtypes(config, stored, device)
    unmarked = {name: weight for name, weight in stored.weights.items() if not is_marker(name)}
    model = config.get_model(meta_tensors(unmarked), "")  # a merge gets its sampling from its input instead
    builder = find_builder(source, DiffusionBuilder)
    if builder and builder.resize:
        builder.resize(model, config, source.sizes, storage_dtype)
    check_fits(model.diffusion_model, source)
    is_stored_as_fp8 = storage_dtype.itemsize == 1
    if is_stored_as_fp8 and not any(weight.is_low_precision for weight in stored.weights.values()):
        report.warn(
            f"ComfyUI was started with an FP8 option, so it rounds {source.name} to FP8 with no scales, which can "
            "drown a subtle LoRA. Load it with precision fp8_scaled for a finer result, or bf16 for no rounding."
        )
    return model


def _set_dtypes(config: Any, stored: StoredModel, device: torch.device) -> torch.dtype:
    """Choose the types that the host holds weights in and computes in, and return the first."""
    config.quant_config = host("comfy.utils:detect_layer_quantization")(stored.tensors(), "")
    precision = stored.policy.precision.name
    supported = list(config.supported_inference_dtypes)

    file_dtype = host("comfy.utils:weight_dtype")(meta_tensors(stored.weights))
    if config.quant_config or precision in PLAIN:
        # A precision that the user chose is for storage. Only a file's own type may sway what the host computes in.
        file_dtype = None
    storage_dtype: torch.dtype = host("comfy.model_management:unet_dtype")(
        model_params=stored.source.parameters, supported_dtypes=supported, weight_dtype=file_dtype
    )
    cast_from = None if config.quant_config else storage_dtype
    cast_dtype = host("comfy.model_management:unet_manual_cast")(cast_from, device, supported)

    if precision in PLAIN:
        compute_dtype = cast_dtype or storage_dtype
        storage_dtype = dtypes.to_torch(PLAIN[precision])
        cast_dtype = None if storage_dtype == compute_dtype else compute_dtype
    config.set_inference_dtype(storage_dtype, cast_dtype, device=device)
    return storage_dtype


def fill_model(model: Any, stored: StoredModel, record: LoadRecord, *, dynamic: bool) -> None:
    """Read the weights into an empty model, and note in `record` what it was given."""
    dtype_of = _dtype_lookup(model)
    # The plain patcher would copy every tensor. Read in its own types, they can be adopted instead.
    tensors = state_dict(stored, record, cast=None if dynamic else dtype_of)
    model.load_model_weights({name: t for name, t in tensors.items() if not is_marker(name)}, "", assign=True)
    offload_device = host("comfy.model_management:unet_offload_device")()
    if offload_device.type != "cpu":
        model.to(offload_device)


def _dtype_lookup(model: Any) -> Callable[[str], torch.dtype]:
    """A function from a tensor's name to the type that the model holds it in, even if it has no such tensor yet."""
    inner = model.diffusion_model
    built = {name: tensor.dtype for name, tensor in (*inner.named_parameters(), *inner.named_buffers())}
    default: torch.dtype = model.get_dtype_inference() if model.model_config.quant_config else model.get_dtype()
    return lambda name: built.get(name, default)
