"""Choose the host's wrapper for Qwen3, T5 or umt5. It has one for each diffusion model that uses an encoder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ....building.opening import missing_tokenizer
from ....core.errors import OtherKindError, WeightloomError
from ....families.checkpoint import Checkpoint
from ..state_dict import unbuildable


@dataclass(frozen=True)
class HostEncoder:
    """A text encoder and its tokenizer, as the host sets them up for one diffusion model."""

    factory: str
    """The host's function that returns the encoder's class."""
    tokenizer: str
    """The host's tokenizer class."""
    name: str = "t5xxl"
    """What the host's options for its sizes are named after."""
    options: dict[str, Any] = field(default_factory=dict)
    """More arguments for `factory`."""


_ANIMA_QWEN3_WIDTH = 1024
_Z_IMAGE_QWEN3_WIDTH = 2560
_Z_IMAGE_FEWEST_LAYERS = 3
_QWEN3_HEAD_WIDTH = 128
_QWEN3_BY_WIDTH = {
    _ANIMA_QWEN3_WIDTH: HostEncoder(
        "comfy.text_encoders.anima:te", "comfy.text_encoders.anima:AnimaTokenizer", name="qwen3_06b"
    ),
    _Z_IMAGE_QWEN3_WIDTH: HostEncoder(
        "comfy.text_encoders.z_image:te", "comfy.text_encoders.z_image:ZImageTokenizer", name="qwen3_4b"
    ),
}

_PIXART = HostEncoder("comfy.text_encoders.pixart_t5:pixart_te", "comfy.text_encoders.pixart_t5:PixArtTokenizer")
T5_BY_TYPE = {
    "wan": HostEncoder("comfy.text_encoders.wan:te", "comfy.text_encoders.wan:WanT5Tokenizer", name="umt5xxl"),
    "sd3": HostEncoder(
        "comfy.text_encoders.sd3_clip:sd3_clip",
        "comfy.text_encoders.sd3_clip:SD3Tokenizer",
        options={"clip_l": False, "clip_g": False},
    ),
    "ltxv": HostEncoder("comfy.text_encoders.genmo:mochi_te", "comfy.text_encoders.lt:LTXVT5Tokenizer"),
    "mochi": HostEncoder("comfy.text_encoders.genmo:mochi_te", "comfy.text_encoders.genmo:MochiT5Tokenizer"),
    "pixart": _PIXART,
    "chroma": _PIXART,
    "cogvideox": HostEncoder(
        "comfy.text_encoders.cogvideo:cogvideo_te", "comfy.text_encoders.cogvideo:CogVideoXTokenizer"
    ),
}


def choose_qwen3(checkpoint: Checkpoint, t5_type: str) -> HostEncoder:
    """Anima's or Z-Image's encoder. The width says which, so the type is not used."""
    sizes = checkpoint.sizes
    if sizes["width"] not in _QWEN3_BY_WIDTH:
        raise OtherKindError(
            f"{checkpoint.name} is a {sizes['width']}-wide Qwen3, but Anima needs Qwen3-0.6B (1024 wide) and Z-Image "
            "needs Qwen3-4B (2560 wide).",
            "Choose one of those.",
        )
    is_too_shallow = sizes["width"] == _Z_IMAGE_QWEN3_WIDTH and sizes["depth"] < _Z_IMAGE_FEWEST_LAYERS
    if sizes["head"] != _QWEN3_HEAD_WIDTH or is_too_shallow:
        raise unbuildable(checkpoint, "its heads must be 128 wide, and Z-Image needs at least 3 layers")
    return _QWEN3_BY_WIDTH[sizes["width"]]


def choose_t5(checkpoint: Checkpoint, t5_type: str) -> HostEncoder:
    """The encoder of this type, which may be any but wan."""
    _check_type(t5_type)
    if t5_type == "wan":
        raise WeightloomError(f"{checkpoint.name} is T5, but Wan needs umt5. Choose a umt5 file, or another type.")
    return T5_BY_TYPE[t5_type]


def choose_umt5(checkpoint: Checkpoint, t5_type: str) -> HostEncoder:
    """Wan's encoder, whose tokenizer must come with the weights."""
    _check_type(t5_type)
    if t5_type != "wan":
        raise WeightloomError(f"{checkpoint.name} is umt5, which only Wan uses, not {t5_type}. Set type to wan.")
    tokenizer = checkpoint.family_or_generic.companions.tokenizer
    if tokenizer and tokenizer.tensor not in checkpoint:
        raise WeightloomError(missing_tokenizer(checkpoint.name, tokenizer))
    return T5_BY_TYPE[t5_type]


def _check_type(t5_type: str) -> None:
    if t5_type not in T5_BY_TYPE:
        raise WeightloomError(f"{t5_type!r} is not a T5 type. Choose one of {', '.join(T5_BY_TYPE)}.")
