"""Qwen3 as a text encoder: 0.6B for Anima, 4B for Z-Image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.weights import Shape
from .base import (
    Blocks,
    CheckpointLike,
    Companions,
    Config,
    Detection,
    Family,
    Folder,
    GgufNaming,
    LoraNaming,
    Naming,
    Quantising,
    Sizes,
)
from .layout import Layout, rename, rename_each
from .shapes import ShapeProbe, Shapes, repeat, weight

_WIDTH_06B = 1024
_WIDTH_4B = 2560
_SERVES = {_WIDTH_06B: "Anima", _WIDTH_4B: "Z-Image"}
_SETTINGS = {"rms_norm_eps": 1e-6, "rope_theta": 1000000.0, "rope_scaling": None, "hidden_act": "silu"}
_LLAMA_CPP_LAYERS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "self_attn.o_proj": "attn_output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}
_LLAMA_CPP = Layout(
    "llama.cpp",
    *rename_each("layers.{i}.*.weight", "blk.{i}.*.weight", _LLAMA_CPP_LAYERS),
    rename("embed_tokens.weight", "token_embd.weight"),
    rename("norm.weight", "output_norm.weight"),
    rename("lm_head.weight", "output.weight"),
)


def _measure(probe: ShapeProbe) -> Sizes:
    head = probe.size(0, "layers.*.self_attn.q_norm.weight", "layers.*.self_attn.k_norm.weight")
    return {
        "depth": probe.count("layers"),
        "width": probe.size(0, "layers.*.input_layernorm.weight", "layers.*.post_attention_layernorm.weight"),
        "mlp_width": probe.size(0, "layers.*.mlp.up_proj.weight", "layers.*.mlp.gate_proj.weight"),
        "head": head,
        "heads": probe.size(0, "layers.*.self_attn.q_proj.weight") // head,
        "kv_heads": probe.size(0, "layers.*.self_attn.k_proj.weight", "layers.*.self_attn.v_proj.weight") // head,
        "vocabulary": probe.size(0, "embed_tokens.weight"),
    }


def _shapes(sizes: Sizes) -> Shapes:
    width = sizes["width"]
    mlp = sizes["mlp_width"]
    head = sizes["head"]
    block = {
        **weight("input_layernorm", width),
        **weight("self_attn.q_proj", sizes["heads"] * head, width),
        **weight("self_attn.k_proj", sizes["kv_heads"] * head, width),
        **weight("self_attn.v_proj", sizes["kv_heads"] * head, width),
        **weight("self_attn.o_proj", width, sizes["heads"] * head),
        **weight("self_attn.q_norm", head),
        **weight("self_attn.k_norm", head),
        **weight("post_attention_layernorm", width),
        **weight("mlp.gate_proj", mlp, width),
        **weight("mlp.up_proj", mlp, width),
        **weight("mlp.down_proj", width, mlp),
    }
    embedding = weight("embed_tokens", sizes["vocabulary"], width)
    return {**embedding, **repeat("layers", sizes["depth"], block), **weight("norm", width)}


def _accepts(shapes: Mapping[str, Shape]) -> bool:
    if "layers.0.pre_feedforward_layernorm.weight" in shapes:  # that is Gemma
        return False
    # Some diffusion models are made of Qwen3's blocks, with other layers around them.
    return "embed_tokens.weight" in shapes or all(name.startswith(("layers.", "norm.", "lm_head.")) for name in shapes)


def size_config(sizes: Sizes) -> dict[str, int]:
    """Return the sizes under the names that transformers and ComfyUI share."""
    return {
        "vocab_size": sizes["vocabulary"],
        "hidden_size": sizes["width"],
        "intermediate_size": sizes["mlp_width"],
        "num_hidden_layers": sizes["depth"],
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes["kv_heads"],
    }


def transformers_config(sizes: Sizes) -> dict[str, Any]:
    """Return the config.json that transformers builds a model of these sizes from."""
    return {
        "architectures": ["Qwen3Model"],
        "model_type": "qwen3",
        **size_config(sizes),
        "head_dim": sizes["head"],
        "max_position_embeddings": 40960 if sizes["width"] == _WIDTH_4B else 32768,
        **{key: value for key, value in _SETTINGS.items() if value is not None},
        "tie_word_embeddings": True,
    }


def _lora_prefix(shapes: Mapping[str, Shape]) -> str:
    """Return the prefix with ComfyUI's name for the encoder, or at an unknown width without, which it also takes."""
    widths = {shape[1] for name, shape in shapes.items() if name.endswith(("q_proj.weight", "up_proj.weight"))}
    if widths == {_WIDTH_06B}:
        return "text_encoders.qwen3_06b.transformer.model."
    if widths == {_WIDTH_4B}:
        return "text_encoders.qwen3_4b.transformer.model."
    return "text_encoders.transformer.model."


def _goes_with(sizes: Sizes) -> dict[str, str]:
    model = _SERVES.get(sizes["width"])
    return {"model": model} if model else {}


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    return (Folder("text_encoder", transformers_config(checkpoint.sizes)),)


_SHARED = {"head": 128, "kv_heads": 8, "vocabulary": 151936}

QWEN3 = Family(
    name="qwen3",
    label="Qwen3",
    kind="text_encoder",
    measure=_measure,
    shapes=_shapes,
    published=(
        {**_SHARED, "depth": 28, "width": _WIDTH_06B, "mlp_width": 3072, "heads": 16},
        {**_SHARED, "depth": 36, "width": _WIDTH_4B, "mlp_width": 9728, "heads": 32},
    ),
    remedy="use Load Qwen3",
    detection=Detection(
        anchors=("layers.0.self_attn.q_norm.weight", "layers.1.self_attn.k_norm.weight"),
        accepts=_accepts,
    ),
    naming=Naming(prefix="model.", unused=("lm_head.",), layouts=(_LLAMA_CPP,)),
    blocks=Blocks(stack="layers", groups={"embedders": ("embed_tokens.",)}),
    quantising=Quantising(layers=r"layers\.\d+\.\w+\.\w+_proj\.weight"),
    lora=LoraNaming(prefix=_lora_prefix, kohya_prefix="lora_te_", diffusers_prefix="text_encoder."),
    gguf=GgufNaming(architecture="qwen3", layout=_LLAMA_CPP),
    config=Config(
        folders=_folders,
        class_names=("qwen3",),
        settings=lambda sizes: _SETTINGS,
        implied={"visual": {"rope_theta": 5000000.0}},  # Qwen3-VL
    ),
    companions=Companions(
        goes_with=_goes_with,
        serves=lambda shapes: _SERVES.get(shapes["norm.weight"][0]),
    ),
)
