"""A text encoder as the host's CLIP."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...building.build import build
from ...core import dtypes
from ...core.report import Report
from ...families.settings import honoured
from ...families.t5 import TOKENIZER
from ...quant.precision import Precision
from ...recipe.lora import OtherModel
from ...recipe.tree import Recipe
from ..api import host
from .builders import EncoderBuilder, builder_for
from .by_family.text_encoders import T5_BY_TYPE
from .origin import Origin
from .residency import register, room_for
from .state_dict import check_fits, loading, refuse_packed, state_dict, store_for_host

T5_TYPES = tuple(T5_BY_TYPE)
_SETTINGS = ("rope_theta", "rms_norm_eps")
"""The settings of a config.json that the host's encoders can be given."""


def load_encoder(
    recipe: Recipe, precision: Precision, t5_type: str, report: Report, disable_dynamic: bool = False
) -> Any:
    """Build a recipe, and return it as a CLIP in this precision. `t5_type` names the model that a T5 is for."""
    source = build(recipe, report, other=OtherModel.ELSEWHERE)
    builder = builder_for(source, EncoderBuilder)
    refuse_packed(source, precision)
    encoder = builder.choose(source, t5_type)
    origin = Origin(source.recipe, precision, source.metadata)
    stored = store_for_host(source, precision, report, host("comfy.model_management:text_encoder_device")())
    with room_for(stored):
        tensors = state_dict(stored, origin.record, source.family_or_generic.naming.prefix)

    options = {**_precision_options(builder, tensors), **encoder.options}
    tokenizer_data = {}
    if TOKENIZER in tensors:
        tokenizer_data[TOKENIZER] = tensors.pop(TOKENIZER)
    config = {**builder.size_config(source.sizes), **honoured(source, _SETTINGS, report)}
    with loading(source):
        clip = host("comfy.sd:CLIP")(
            host("comfy.supported_models_base:ClipTarget")(host(encoder.tokenizer), host(encoder.factory)(**options)),
            embedding_directory=host("folder_paths:get_folder_paths")("embeddings"),
            tokenizer_data=tokenizer_data,
            parameters=stored.source.parameters,
            state_dict=[tensors],
            model_options={f"{encoder.name}_model_config": config},
            disable_dynamic=disable_dynamic,
        )
    path = f"{_transformer_path(clip)}.{builder.submodule}".rstrip(".")
    check_fits(clip.patcher.model.get_submodule(path), stored.source)
    register(clip.patcher, stored, origin.record, path)
    origin.attach(clip.patcher, _load_patcher, recipe, precision, t5_type)
    stored.report_fidelity(report)
    return clip


def _precision_options(builder: EncoderBuilder, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The options that tell the host which type to hold an encoder in, and whether it is quantised."""
    quantisation = host("comfy.utils:detect_layer_quantization")(tensors, "")
    # As in the stock loader, the last norm's type is the type that the encoder is held in.
    dtype = tensors[builder.last_norm].dtype
    if quantisation and dtypes.from_torch(dtype) in dtypes.FP8:
        dtype = torch.bfloat16
    return {f"dtype_{builder.architecture}": dtype, f"{builder.architecture}_quantization_metadata": quantisation}


def _transformer_path(clip: Any) -> str:
    """Where the encoder itself is, inside the host's wrappers."""
    names: list[str] = [name for name, _ in clip.patcher.model.named_modules()]
    return next(name for name in names if name.rpartition(".")[2] == "transformer")


def _load_patcher(recipe: Recipe, precision: Precision, t5_type: str, disable_dynamic: bool = False) -> Any:
    """Load the encoder again, for a deep clone."""
    return load_encoder(recipe, precision, t5_type, Report(), disable_dynamic=disable_dynamic).patcher
