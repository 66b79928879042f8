"""Qwen3 and T5 as the host's CLIP."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ...building.build import build
from ...building.opening import missing_tokenizer
from ...core import dtypes
from ...core.errors import WeightloomError
from ...core.report import Report
from ...families import qwen3, t5
from ...families.checkpoint import Checkpoint
from ...families.settings import honoured
from ...quant.precision import Precision
from ...recipe.lora import OtherModel
from ...recipe.tree import Recipe
from ..api import host
from .origin import Origin
from .state_dict import check_fits, loading, refuse_packed, state_dict, store_for_host, unbuildable


@dataclass(frozen=True)
class _Encoder:
    factory: str
    tokenizer: str
    name: str = "t5xxl"
    """What the host's options for its sizes are named after."""
    options: dict[str, Any] = field(default_factory=dict)


_QWEN3_BY_WIDTH = {
    1024: _Encoder("comfy.text_encoders.anima:te", "comfy.text_encoders.anima:AnimaTokenizer", "qwen3_06b"),
    2560: _Encoder("comfy.text_encoders.z_image:te", "comfy.text_encoders.z_image:ZImageTokenizer", "qwen3_4b"),
}
_PIXART = _Encoder("comfy.text_encoders.pixart_t5:pixart_te", "comfy.text_encoders.pixart_t5:PixArtTokenizer")
_T5_BY_TYPE = {
    "wan": _Encoder("comfy.text_encoders.wan:te", "comfy.text_encoders.wan:WanT5Tokenizer", "umt5xxl"),
    "sd3": _Encoder(
        "comfy.text_encoders.sd3_clip:sd3_clip",
        "comfy.text_encoders.sd3_clip:SD3Tokenizer",
        options={"clip_l": False, "clip_g": False},
    ),
    "ltxv": _Encoder("comfy.text_encoders.genmo:mochi_te", "comfy.text_encoders.lt:LTXVT5Tokenizer"),
    "mochi": _Encoder("comfy.text_encoders.genmo:mochi_te", "comfy.text_encoders.genmo:MochiT5Tokenizer"),
    "pixart": _PIXART,
    "chroma": _PIXART,
    "cogvideox": _Encoder(
        "comfy.text_encoders.cogvideo:cogvideo_te", "comfy.text_encoders.cogvideo:CogVideoXTokenizer"
    ),
}
T5_TYPES = tuple(_T5_BY_TYPE)


def _qwen3_encoder(checkpoint: Checkpoint) -> _Encoder:
    sizes = checkpoint.sizes
    if sizes["width"] not in _QWEN3_BY_WIDTH:
        raise WeightloomError(
            f"{checkpoint.name} is a {sizes['width']}-wide Qwen3, but Anima needs Qwen3-0.6B (1024 wide) and Z-Image "
            "needs Qwen3-4B (2560 wide). Choose one of those, or use the stock Load CLIP."
        )
    if sizes["head"] != 128 or (sizes["width"] == 2560 and sizes["depth"] < 3):
        raise unbuildable(checkpoint, "its heads must be 128 wide, and Z-Image needs at least 3 layers")
    return _QWEN3_BY_WIDTH[sizes["width"]]


def _t5_encoder(checkpoint: Checkpoint, t5_type: str) -> _Encoder:
    if t5_type not in _T5_BY_TYPE:
        raise WeightloomError(f"{t5_type!r} is not a T5 type. Choose one of {', '.join(T5_TYPES)}.")
    if checkpoint.family is t5.UMT5 and t5_type != "wan":
        raise WeightloomError(f"{checkpoint.name} is umt5, which only Wan uses, not {t5_type}. Set type to wan.")
    if checkpoint.family is t5.T5 and t5_type == "wan":
        raise WeightloomError(f"{checkpoint.name} is T5, but Wan needs umt5. Choose a umt5 file, or another type.")
    if (tokenizer := checkpoint.family_or_generic.companions.tokenizer) and tokenizer.tensor not in checkpoint:
        raise WeightloomError(missing_tokenizer(checkpoint.name, tokenizer))
    return _T5_BY_TYPE[t5_type]


def load_encoder(
    recipe: Recipe, precision: Precision, t5_type: str, report: Report, disable_dynamic: bool = False
) -> Any:
    source = build(recipe, report, other=OtherModel.ELSEWHERE)
    refuse_packed(source, precision)
    is_qwen3 = source.family is qwen3.QWEN3
    encoder = _qwen3_encoder(source) if is_qwen3 else _t5_encoder(source, t5_type)
    origin = Origin(source.recipe, precision, source.metadata)
    stored = store_for_host(source, precision, report, host("comfy.model_management:text_encoder_device")())
    tensors = state_dict(stored, origin.record, source.family_or_generic.naming.prefix)
    quantisation = host("comfy.utils:detect_layer_quantization")(tensors, "")
    # As in the stock loader, the last norm's type is the type that the encoder is held in.
    dtype = tensors["model.norm.weight" if is_qwen3 else "encoder.final_layer_norm.weight"].dtype
    if quantisation and dtypes.from_torch(dtype) in dtypes.FP8:
        dtype = torch.bfloat16
    kind = "llama" if is_qwen3 else "t5"
    options = {f"dtype_{kind}": dtype, f"{kind}_quantization_metadata": quantisation, **encoder.options}
    tokenizer = tensors.pop(t5.TOKENIZER, None)
    config: dict[str, Any] = {**(qwen3 if is_qwen3 else t5).size_config(source.sizes)}
    config |= honoured(source, ("rope_theta", "rms_norm_eps"), report)
    with loading(source):
        clip = host("comfy.sd:CLIP")(
            host("comfy.supported_models_base:ClipTarget")(host(encoder.tokenizer), host(encoder.factory)(**options)),
            embedding_directory=host("folder_paths:get_folder_paths")("embeddings"),
            tokenizer_data={} if tokenizer is None else {t5.TOKENIZER: tokenizer},
            parameters=stored.source.parameters,
            state_dict=[tensors],
            model_options={f"{encoder.name}_model_config": config},
            disable_dynamic=disable_dynamic,
        )
    built = next(module.transformer for module in clip.patcher.model.modules() if hasattr(module, "transformer"))
    check_fits(built.model if is_qwen3 else built, stored.source)
    origin.attach(clip.patcher, _load_patcher, recipe, precision, t5_type)
    stored.report_fidelity(report)
    return clip


def _load_patcher(recipe: Recipe, precision: Precision, t5_type: str, disable_dynamic: bool = False) -> Any:
    return load_encoder(recipe, precision, t5_type, Report(), disable_dynamic).patcher
