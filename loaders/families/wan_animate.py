"""Wan-Animate-2 14B: the tensors of Wan 2.1 I2V, run by another forward pass."""

from __future__ import annotations

from collections.abc import Mapping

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
    template,
)
from .layout import Layout, rename, rename_each
from .shapes import ShapeProbe, Shapes, biased, repeat, weight

_HEAD = 128  # the norms span all heads, so no tensor shows this
_IMAGE_WIDTH = 1280  # of the image encoder's states
_PATCH_OUTPUTS = 64

_OFFICIAL = Layout("official", rename("blocks.{i}.{rest}", "blocks.{i}.block.{rest}"))
_DIFFUSERS_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}
_DIFFUSERS = Layout(
    "diffusers",
    *rename_each("blocks.{i}.{kind}_attn.*.{param}", "blocks.{i}.{kind}_attn.*.{param}", _DIFFUSERS_ATTENTION),
)


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        "depth": probe.count("blocks"),
        "width": probe.size(1, "blocks.*.self_attn.q.weight", "blocks.*.self_attn.k.weight"),
        "mlp_width": probe.size(0, "blocks.*.ffn.0.weight"),
        "channels": probe.size(1, "patch_embedding.weight"),
        "encoder_width": probe.size(1, "text_embedding.0.weight"),
        "time_width": probe.size(1, "time_embedding.0.weight"),
    }


def _attention(module: str, width: int, *, projections: tuple[str, ...], norms: tuple[str, ...]) -> Shapes:
    shapes: Shapes = {}
    for name in projections:
        shapes |= biased(f"{module}.{name}", width, width)
    for name in norms:
        shapes |= weight(f"{module}.norm_{name}", width)
    return shapes


def _shapes(sizes: Sizes) -> Shapes:
    width = sizes["width"]
    block: Shapes = {
        "modulation": (1, 6, width),
        **biased("norm3", width),
        **_attention("self_attn", width, projections=("q", "k", "v", "o"), norms=("q", "k")),
        **_attention(
            "cross_attn", width, projections=("q", "k", "v", "o", "k_img", "v_img"), norms=("q", "k", "k_img")
        ),
        **biased("ffn.0", sizes["mlp_width"], width),
        **biased("ffn.2", width, sizes["mlp_width"]),
    }
    return {
        **biased("patch_embedding", width, sizes["channels"], 1, 2, 2),
        **biased("text_embedding.0", width, sizes["encoder_width"]),
        **biased("text_embedding.2", width, width),
        **biased("time_embedding.0", width, sizes["time_width"]),
        **biased("time_embedding.2", width, width),
        **biased("time_projection.1", 6 * width, width),
        **biased("img_emb.proj.0", _IMAGE_WIDTH),
        **biased("img_emb.proj.1", _IMAGE_WIDTH, _IMAGE_WIDTH),
        **biased("img_emb.proj.3", width, _IMAGE_WIDTH),
        **biased("img_emb.proj.4", width),
        **repeat("blocks", sizes["depth"], block),
        "head.modulation": (1, 2, width),
        **biased("head.head", _PATCH_OUTPUTS, width),
    }


def _accepts(shapes: Mapping[str, Shape]) -> bool:
    """False for Wan's other image-to-video models, which have these tensors and more."""
    return all(template(name) in WAN_ANIMATE_2.templates for name in shapes)


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    sizes = checkpoint.sizes
    config = {
        "_class_name": "WanAnimate2Transformer3DModel",
        "in_dim": sizes["channels"],
        "dim": sizes["width"],
        "ffn_dim": sizes["mlp_width"],
        "freq_dim": sizes["time_width"],
        "text_dim": sizes["encoder_width"],
        "num_heads": max(1, sizes["width"] // _HEAD),
        "num_layers": sizes["depth"],
    }
    return (Folder("transformer", config),)


WAN_ANIMATE_2: Family = Family(
    name="wan_animate_2",
    label="Wan-Animate-2",
    kind="model",
    measure=_measure,
    shapes=_shapes,
    published=(
        {"depth": 40, "width": 5120, "mlp_width": 13824, "channels": 36, "encoder_width": 4096, "time_width": 256},
    ),
    remedy="convert it with Convert Model File, whose report says whether your ComfyUI can load the result",
    detection=Detection(
        anchors=("blocks.0.cross_attn.k_img.weight", "blocks.0.cross_attn.norm_k_img.weight"),
        accepts=_accepts,
        without_tags="plain Wan 2.1 I2V",
        tags={"config": '{"transformer": {"model_type": "animate2"}}'},
    ),
    naming=Naming(layouts=(_OFFICIAL, _DIFFUSERS)),
    blocks=Blocks(
        stack="blocks",
        groups={
            "embedders": ("patch_embedding.", "text_embedding.", "time_embedding.", "time_projection.", "img_emb."),
            "final_layer": ("head.",),
        },
    ),
    quantising=Quantising(layers=r"blocks\.\d+\.(\w+_attn\.[qkvo](_img)?|ffn\.\d)\.weight"),
    lora=LoraNaming(label="Wan", base_model={"ss_base_model_version": "wan"}),
    gguf=GgufNaming(architecture="wan"),
    config=Config(folders=_folders),
    companions=Companions(goes_with=lambda sizes: {"text_encoder": "umt5-XXL", "vae": "Wan 2.1 VAE"}),
)
