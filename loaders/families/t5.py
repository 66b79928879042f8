"""The T5-XXL and umt5-XXL encoders. umt5 has a position bias in every block, T5 in the first alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.weights import Shape
from .base import (
    Blocks,
    CheckpointLike,
    Config,
    Detection,
    Family,
    Folder,
    GgufNaming,
    LoraNaming,
    Naming,
    Quantising,
    Sizes,
    Tokenizer,
)
from .layout import Layout, rename, rename_each
from .shapes import ShapeProbe, Shapes, repeat, weight

TOKENIZER = "spiece_model"
TOKENIZER_FILES = ("spiece.model", "tokenizer/spiece.model", "google/umt5-xxl/spiece.model", "umt5-xxl/spiece.model")
_ATTENTION = "layer.0.SelfAttention"
_MLP = "layer.1.DenseReluDense"
_BIAS = f"{_ATTENTION}.relative_attention_bias"
_POSITION_BUCKETS = 32

_WAN_LAYERS = {
    f"{_ATTENTION}.q": "attn.q",
    f"{_ATTENTION}.k": "attn.k",
    f"{_ATTENTION}.v": "attn.v",
    f"{_ATTENTION}.o": "attn.o",
    _BIAS: "pos_embedding.embedding",
    "layer.0.layer_norm": "norm1",
    "layer.1.layer_norm": "norm2",
    f"{_MLP}.wi_0": "ffn.gate.0",
    f"{_MLP}.wi_1": "ffn.fc1",
    f"{_MLP}.wo": "ffn.fc2",
}
_WAN = Layout(
    "wan",
    *rename_each("encoder.block.{i}.*.weight", "blocks.{i}.*.weight", _WAN_LAYERS),
    rename("encoder.final_layer_norm.weight", "norm.weight"),
    rename("shared.weight", "token_embedding.weight"),
)

_LLAMA_CPP_LAYERS = {
    f"{_ATTENTION}.q": "attn_q",
    f"{_ATTENTION}.k": "attn_k",
    f"{_ATTENTION}.v": "attn_v",
    f"{_ATTENTION}.o": "attn_o",
    _BIAS: "attn_rel_b",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.layer_norm": "ffn_norm",
    f"{_MLP}.wi_0": "ffn_gate",
    f"{_MLP}.wi_1": "ffn_up",
    f"{_MLP}.wo": "ffn_down",
}
_LLAMA_CPP = Layout(
    "llama.cpp",
    *rename_each("encoder.block.{i}.*.weight", "enc.blk.{i}.*.weight", _LLAMA_CPP_LAYERS),
    rename("encoder.final_layer_norm.weight", "enc.output_norm.weight"),
    rename("shared.weight", "token_embd.weight"),
    rename("lm_head.weight", "output.weight"),
    rename("decoder.{rest}", "dec.{rest}"),
)


def _measure(probe: ShapeProbe) -> Sizes:
    block = "encoder.block.*"
    heads = probe.size(1, f"{block}.{_BIAS}.weight")
    return {
        "depth": probe.count("encoder.block"),
        "width": probe.size(0, f"{block}.layer.0.layer_norm.weight", f"{block}.layer.1.layer_norm.weight"),
        "mlp_width": probe.size(0, f"{block}.{_MLP}.wi_0.weight", f"{block}.{_MLP}.wi_1.weight"),
        "heads": heads,
        "head": probe.size(0, f"{block}.{_ATTENTION}.q.weight", f"{block}.{_ATTENTION}.k.weight") // heads,
        "vocabulary": probe.size(0, "shared.weight"),
    }


def _shapes(sizes: Sizes, *, bias_everywhere: bool) -> Shapes:
    width = sizes["width"]
    mlp = sizes["mlp_width"]
    inner = sizes["heads"] * sizes["head"]
    blocks_with_bias = sizes["depth"] if bias_everywhere else 1
    block = {
        **weight(f"{_ATTENTION}.q", inner, width),
        **weight(f"{_ATTENTION}.k", inner, width),
        **weight(f"{_ATTENTION}.v", inner, width),
        **weight(f"{_ATTENTION}.o", width, inner),
        **weight("layer.0.layer_norm", width),
        **weight(f"{_MLP}.wi_0", mlp, width),
        **weight(f"{_MLP}.wi_1", mlp, width),
        **weight(f"{_MLP}.wo", width, mlp),
        **weight("layer.1.layer_norm", width),
    }
    return {
        **weight("shared", sizes["vocabulary"], width),
        **repeat("encoder.block", blocks_with_bias, weight(_BIAS, _POSITION_BUCKETS, sizes["heads"])),
        **repeat("encoder.block", sizes["depth"], block),
        **weight("encoder.final_layer_norm", width),
    }


def _is_umt5(shapes: Mapping[str, Shape]) -> bool:
    biases = [name for name in shapes if name.startswith("encoder.") and _BIAS in name]
    return len(biases) > 1


def _is_t5(shapes: Mapping[str, Shape]) -> bool:
    is_version_1_0 = f"encoder.block.0.{_MLP}.wi.weight" in shapes
    return not _is_umt5(shapes) and not is_version_1_0


def size_config(sizes: Sizes) -> dict[str, int]:
    """Return the sizes under the names that transformers and ComfyUI share."""
    return {
        "d_model": sizes["width"],
        "d_ff": sizes["mlp_width"],
        "d_kv": sizes["head"],
        "num_heads": sizes["heads"],
        "num_layers": sizes["depth"],
        "vocab_size": sizes["vocabulary"],
    }


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    model_type = checkpoint.family_or_generic.name
    config: dict[str, Any] = {
        "architectures": [f"{model_type.upper()}EncoderModel"],
        "model_type": model_type,
        "feed_forward_proj": "gated-gelu",
        **size_config(checkpoint.sizes),
    }
    return (Folder("text_encoder", config),)


_XXL = {"depth": 24, "width": 4096, "mlp_width": 10240, "heads": 64, "head": 64}

T5 = Family(
    name="t5",
    label="T5",
    kind="text_encoder",
    measure=_measure,
    shapes=partial(_shapes, bias_everywhere=False),
    published=({**_XXL, "vocabulary": 32128},),
    remedy="use Load T5",
    detection=Detection(
        anchors=(f"encoder.block.0.{_ATTENTION}.q.weight", f"encoder.block.0.{_BIAS}.weight"),
        accepts=_is_t5,
    ),
    naming=Naming(
        unused=("decoder.", "lm_head."),
        extras=(TOKENIZER,),
        layouts=(_LLAMA_CPP,),
        tied={"encoder.embed_tokens.weight": "shared.weight"},
    ),
    blocks=Blocks(stack="encoder.block", groups={"embedders": ("shared.",)}),
    quantising=Quantising(
        layers=r"encoder\.block\.\d+\.layer\.\d\.(SelfAttention\.[qkvo]|DenseReluDense\.\w+)\.weight",
    ),
    lora=LoraNaming(prefix=lambda shapes: "text_encoders.t5xxl.transformer.", kohya_prefix="lora_te3_"),
    gguf=GgufNaming(architecture="t5encoder", layout=_LLAMA_CPP),
    config=Config(
        folders=_folders,
        class_names=("t5", "umt5"),
        settings=lambda sizes: {
            "layer_norm_epsilon": 1e-6,
            "relative_attention_max_distance": 128,
            "feed_forward_proj": "gated-gelu",
        },
    ),
)

UMT5 = replace(
    T5,
    name="umt5",
    label="umt5",
    shapes=partial(_shapes, bias_everywhere=True),
    published=({**_XXL, "vocabulary": 256384},),
    detection=replace(T5.detection, accepts=_is_umt5),
    naming=replace(T5.naming, layouts=(_WAN, _LLAMA_CPP)),
    lora=replace(T5.lora, prefix=lambda shapes: "text_encoders.umt5xxl.transformer.", kohya_prefix="lora_te_"),
    companions=replace(
        T5.companions,
        tokenizer=Tokenizer(TOKENIZER, TOKENIZER_FILES, "Put spiece.model, from google/umt5-xxl, in the same folder."),
        goes_with=lambda sizes: {"model": "Wan"},
    ),
)
