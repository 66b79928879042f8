"""Z-Image, and Ming-Image, which has the same tensors less two pad tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..core.weights import Shape
from .base import (
    AllInOne,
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
    base_model_fields,
)
from .layout import Layout, rename, split
from .shapes import ShapeProbe, Shapes, biased, repeat, weight

_PAD_TOKENS = ("x_pad_token", "cap_pad_token")
_MING_MARKER = "__ming_image__"  # for the variant that does have pad tokens
_PATCH_VALUES = 64  # 2x2 pixels of 16 latent channels
_TIME_FREQUENCIES = 256
_MAX_ADALN_WIDTH = 256

ATTENTION_RULES = (
    split("{block}.attention.qkv.weight", into=(f"{{block}}.attention.to_{part}.weight" for part in "qkv")),
    rename("{block}.attention.out.weight", "{block}.attention.to_out.0.weight"),
    rename("{block}.attention.q_norm.weight", "{block}.attention.norm_q.weight"),
    rename("{block}.attention.k_norm.weight", "{block}.attention.norm_k.weight"),
)

DIFFUSERS = Layout(
    "diffusers",
    *ATTENTION_RULES,
    rename("x_embedder.{param}", "all_x_embedder.2-1.{param}"),
    rename("final_layer.{rest}", "all_final_layer.2-1.{rest}"),
)


def rope_axes(head: int) -> list[int]:
    """Return how a head's width is shared between text position, height and width: 32, 48 and 48 of 128."""
    spatial = head * 3 // 16 * 2
    return [head - 2 * spatial, spatial, spatial]


def measure_blocks(probe: ShapeProbe, *stacks: str) -> Sizes:
    """Return the sizes of the blocks in some stacks, of which the first is the main one and the second a refiner."""

    def size(axis: int, name: str) -> int:
        return probe.size(axis, *(f"{stack}.*.{name}.weight" for stack in stacks))

    return {
        "depth": probe.count(stacks[0]),
        "refiners": probe.count(stacks[1]),
        "width": size(1, "feed_forward.w1"),
        "mlp_width": size(0, "feed_forward.w1"),
        "head": size(0, "attention.q_norm"),
    }


def block_shapes(sizes: Sizes, *, modulated: bool = True) -> Shapes:
    """Return the tensors of one block. A `modulated` one takes the timestep."""
    width = sizes["width"]
    mlp = sizes["mlp_width"]
    shapes = {
        **weight("attention.qkv", 3 * width, width),
        **weight("attention.out", width, width),
        **weight("attention.q_norm", sizes["head"]),
        **weight("attention.k_norm", sizes["head"]),
        **weight("feed_forward.w1", mlp, width),
        **weight("feed_forward.w2", width, mlp),
        **weight("feed_forward.w3", mlp, width),
        **weight("attention_norm1", width),
        **weight("attention_norm2", width),
        **weight("ffn_norm1", width),
        **weight("ffn_norm2", width),
    }
    if modulated:
        shapes |= biased("adaLN_modulation.0", 4 * width, min(width, _MAX_ADALN_WIDTH))
    return shapes


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        **measure_blocks(probe, "layers", "noise_refiner", "context_refiner"),
        "encoder_width": probe.size(1, "cap_embedder.1.weight"),
        "time_width": probe.size(0, "t_embedder.mlp.0.weight"),
    }


def _shapes_without_pads(sizes: Sizes) -> Shapes:
    width = sizes["width"]
    time = sizes["time_width"]
    adaln = min(width, _MAX_ADALN_WIDTH)
    return {
        **biased("x_embedder", width, _PATCH_VALUES),
        **biased("t_embedder.mlp.0", time, _TIME_FREQUENCIES),
        **biased("t_embedder.mlp.2", adaln, time),
        **weight("cap_embedder.0", sizes["encoder_width"]),
        **biased("cap_embedder.1", width, sizes["encoder_width"]),
        **repeat("noise_refiner", sizes["refiners"], block_shapes(sizes)),
        **repeat("context_refiner", sizes["refiners"], block_shapes(sizes, modulated=False)),
        **repeat("layers", sizes["depth"], block_shapes(sizes)),
        **biased("final_layer.adaLN_modulation.1", width, adaln),
        **biased("final_layer.linear", _PATCH_VALUES, width),
    }


def _shapes(sizes: Sizes) -> Shapes:
    return {**dict.fromkeys(_PAD_TOKENS, (1, sizes["width"])), **_shapes_without_pads(sizes)}


def _is_z_image(shapes: Mapping[str, Shape]) -> bool:
    return any(name in shapes for name in _PAD_TOKENS) and _MING_MARKER not in shapes


def diffusers_sizes(sizes: Sizes) -> dict[str, int]:
    """Return the fields of diffusers' config that the model and its ControlNets share."""
    heads = sizes["width"] // sizes["head"]
    return {"dim": sizes["width"], "n_refiner_layers": sizes["refiners"], "n_heads": heads, "n_kv_heads": heads}


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    sizes = checkpoint.sizes
    config = {
        "_class_name": "ZImageTransformer2DModel",
        **diffusers_sizes(sizes),
        "n_layers": sizes["depth"],
        "cap_feat_dim": sizes["encoder_width"],
        "axes_dims": rope_axes(sizes["head"]),
        "axes_lens": [1536, 512, 512],
    }
    return (Folder("transformer", config),)


BLOCK_SIZES = {"refiners": 2, "width": 3840, "mlp_width": 10240, "head": 128}

Z_IMAGE = Family(
    name="z_image",
    label="Z-Image",
    kind="model",
    measure=_measure,
    shapes=_shapes,
    published=({**BLOCK_SIZES, "depth": 30, "encoder_width": 2560, "time_width": 1024},),
    remedy="use Load Z-Image",
    detection=Detection(
        anchors=("noise_refiner.0.adaLN_modulation.0.weight", "layers.0.adaLN_modulation.0.weight"),
        accepts=_is_z_image,
        owns_its_names=True,
    ),
    naming=Naming(layouts=(DIFFUSERS,)),
    blocks=Blocks(
        stack="layers",
        groups={
            "noise_refiner": ("noise_refiner.",),
            "context_refiner": ("context_refiner.",),
            "refiners": ("noise_refiner.", "context_refiner."),
            "embedders": ("x_embedder.", "t_embedder.", "cap_embedder.", *_PAD_TOKENS),
            "final_layer": ("final_layer.",),
        },
    ),
    quantising=Quantising(
        layers=r"(layers|\w+_refiner)\.\d+\.(attention\.(qkv|out)|feed_forward\.w\d)\.weight",
    ),
    lora=LoraNaming(
        layout=DIFFUSERS, diffusers_prefix="transformer.", base_model=base_model_fields("z_image", "Z-Image")
    ),
    gguf=GgufNaming(architecture="lumina2"),
    config=Config(
        folders=_folders,
        class_names=("ZImageTransformer",),
        settings=lambda sizes: {
            "rope_theta": 256.0,
            "t_scale": 1000.0,
            "norm_eps": 1e-5,
            "axes_dims": rope_axes(sizes["head"]),
        },
    ),
    companions=Companions(
        goes_with=lambda sizes: {"text_encoder": "Qwen3-4B", "vae": "Flux VAE"},
        all_in_one=AllInOne(
            encoder_prefix="text_encoders.qwen3_4b.transformer.model.",
            vae_prefix="vae.",
            vae_family="flux_vae",
        ),
    ),
)

MING_IMAGE = replace(
    Z_IMAGE,
    name="ming_image",
    label="Ming-Image",
    shapes=_shapes_without_pads,
    remedy="it has Z-Image's layers but no pad tokens, or is marked as such, so use a ComfyUI that supports Ming-Image",
    detection=replace(
        Z_IMAGE.detection,
        accepts=lambda shapes: not _is_z_image(shapes),
        declared_by=lambda metadata: '"ming_image"' in metadata.get("config", ""),
        owns_its_names=False,
    ),
    naming=replace(Z_IMAGE.naming, extras=(*_PAD_TOKENS, _MING_MARKER)),
    lora=replace(Z_IMAGE.lora, base_model={}),
    config=replace(Z_IMAGE.config, folders=None),
    companions=replace(Z_IMAGE.companions, all_in_one=None, goes_with=lambda sizes: {}),
)
