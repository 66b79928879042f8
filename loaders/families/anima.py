"""Anima: a Cosmos-Predict2 transformer, plus an adapter that turns Qwen3 states into its context."""

from __future__ import annotations

from ..core.hints import hint
from .base import (
    AllInOne,
    Blocks,
    CheckpointLike,
    Companions,
    Config,
    Depths,
    Detection,
    Family,
    Folder,
    GgufNaming,
    LoraNaming,
    Naming,
    Part,
    Quantising,
    Sizes,
    base_model_fields,
)
from .layout import Layout, rename, rename_each
from .shapes import ShapeProbe, Shapes, biased, repeat, under, weight

ADAPTER_PREFIX = "llm_adapter."
ADAPTER_FOLDERS = ("text_conditioner", "llm_adapter")

# Where each deeper model has blocks that the one before it lacks. The old blocks keep their order.
_INSERTED = {40: (2, 5, 8, 11, 14, 17, 21, 24, 27, 30, 33, 36), 52: tuple(range(3, 48, 4))}
_ROPE_SCALE = [1.0, 4.0, 4.0]
DEPTHS = (28, *_INSERTED)
_CAVEATS = {52: "The block map for 52 blocks is a community reconstruction, not an official one."}
_PUBLISHED_WIDTH = 2048
# A patch is 2x2 pixels of 16 latent channels. On the way in, the padding mask is one more channel.
_PATCH_INPUTS = 68
_PATCH_OUTPUTS = 64


def _block_map(source: int, target: int) -> dict[int, int] | None:
    """Return where each block of a model of one depth sits in another, or None if that is not known."""
    if source == target:
        return {index: index for index in range(source)}
    if source not in DEPTHS or target not in DEPTHS:
        return None
    if source < target:
        return dict(enumerate(_places_in_deeper(source, target)))
    return {place: index for index, place in enumerate(_places_in_deeper(target, source))}


def _places_in_deeper(shallow: int, deep: int) -> list[int]:
    """Return the number that each block of the shallower model has in the deeper one."""
    places = list(range(shallow))
    for depth, inserted in _INSERTED.items():
        if shallow < depth <= deep:
            old_blocks = [index for index in range(depth) if index not in inserted]
            places = [old_blocks[place] for place in places]
    return places


def _stock_trouble(sizes: Sizes) -> str | None:
    if sizes["width"] != _PUBLISHED_WIDTH or sizes["depth"] == DEPTHS[0]:
        return None
    return (
        f"Before ComfyUI 0.33.1, the stock loaders take every Anima to have {DEPTHS[0]} blocks. This one has "
        f"{sizes['depth']}, so they will not run it properly. Use Load Anima, or a newer ComfyUI."
    )


def _measure_adapter(probe: ShapeProbe, prefix: str = "") -> Sizes:
    block = f"{prefix}blocks.*"
    return {
        "adapter_depth": probe.count(f"{prefix}blocks"),
        "adapter_width": probe.size(1, f"{block}.cross_attn.q_proj.weight", f"{block}.self_attn.q_proj.weight"),
        "adapter_head": probe.size(0, f"{block}.cross_attn.q_norm.weight", f"{block}.self_attn.q_norm.weight"),
        "encoder_width": probe.size(1, f"{block}.cross_attn.k_proj.weight", f"{block}.cross_attn.v_proj.weight"),
        "context_width": probe.size(0, f"{prefix}norm.weight", f"{prefix}out_proj.weight", f"{prefix}out_proj.bias"),
        "vocabulary": probe.size(0, f"{prefix}embed.weight"),
    }


def _attention(module: str, out: str, *, width: int, source: int, head: int) -> Shapes:
    """Return an attention module whose keys and values come from states that are `source` wide."""
    return {
        **weight(f"{module}.q_proj", width, width),
        **weight(f"{module}.k_proj", width, source),
        **weight(f"{module}.v_proj", width, source),
        **weight(f"{module}.{out}", width, width),
        **weight(f"{module}.q_norm", head),
        **weight(f"{module}.k_norm", head),
    }


def _adapter_shapes(sizes: Sizes) -> Shapes:
    width = sizes["adapter_width"]
    head = sizes["adapter_head"]
    context = sizes["context_width"]
    block = {
        **_attention("self_attn", "o_proj", width=width, source=width, head=head),
        **_attention("cross_attn", "o_proj", width=width, source=sizes["encoder_width"], head=head),
        **biased("mlp.0", 4 * width, width),
        **biased("mlp.2", width, 4 * width),
        **weight("norm_self_attn", width),
        **weight("norm_cross_attn", width),
        **weight("norm_mlp", width),
    }
    shapes = weight("embed", sizes["vocabulary"], context)
    if width != context:
        shapes |= biased("in_proj", width, context)
    shapes |= repeat("blocks", sizes["adapter_depth"], block)
    shapes |= biased("out_proj", context, width)
    shapes |= weight("norm", context)
    return shapes


def _measure(probe: ShapeProbe) -> Sizes:
    sizes = {
        "depth": probe.count("blocks"),
        "width": probe.size(1, "blocks.*.self_attn.q_proj.weight", "blocks.*.self_attn.k_proj.weight"),
        "head": probe.size(0, "blocks.*.self_attn.q_norm.weight", "blocks.*.cross_attn.q_norm.weight"),
        "mlp_width": probe.size(0, "blocks.*.mlp.layer1.weight"),
        "adaln_width": probe.size(0, "blocks.*.adaln_modulation_mlp.1.weight", "final_layer.adaln_modulation.1.weight"),
        "context_width": probe.size(1, "blocks.*.cross_attn.k_proj.weight", "blocks.*.cross_attn.v_proj.weight"),
    }
    if probe.has(ADAPTER_PREFIX):
        return {**_measure_adapter(probe, ADAPTER_PREFIX), **sizes}
    return sizes


def _shapes(sizes: Sizes) -> Shapes:
    width = sizes["width"]
    head = sizes["head"]
    adaln = sizes["adaln_width"]
    block = {
        **_attention("self_attn", "output_proj", width=width, source=width, head=head),
        **_attention("cross_attn", "output_proj", width=width, source=sizes["context_width"], head=head),
        **weight("mlp.layer1", sizes["mlp_width"], width),
        **weight("mlp.layer2", width, sizes["mlp_width"]),
    }
    for part in ("self_attn", "cross_attn", "mlp"):
        block |= weight(f"adaln_modulation_{part}.1", adaln, width)
        block |= weight(f"adaln_modulation_{part}.2", 3 * width, adaln)
    shapes = {
        **weight("x_embedder.proj.1", width, _PATCH_INPUTS),
        **weight("t_embedder.1.linear_1", width, width),
        **weight("t_embedder.1.linear_2", 3 * width, width),
        **weight("t_embedding_norm", width),
        **repeat("blocks", sizes["depth"], block),
        **weight("final_layer.adaln_modulation.1", adaln, width),
        **weight("final_layer.adaln_modulation.2", 2 * width, adaln),
        **weight("final_layer.linear", _PATCH_OUTPUTS, width),
    }
    if "adapter_depth" in sizes:
        shapes |= under("llm_adapter", _adapter_shapes(sizes))
    return shapes


def _adapter_folder(sizes: Sizes, prefix: str) -> Folder:
    config = {
        "_class_name": "AnimaTextConditioner",
        "source_dim": sizes["encoder_width"],
        "target_dim": sizes["context_width"],
        "model_dim": sizes["adapter_width"],
        "num_layers": sizes["adapter_depth"],
        "num_attention_heads": sizes["adapter_width"] // sizes["adapter_head"],
        "target_vocab_size": sizes["vocabulary"],
    }
    return Folder("text_conditioner", config, prefix)


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    sizes = checkpoint.sizes
    config = {
        "_class_name": "CosmosTransformer3DModel",
        "in_channels": 16,
        "out_channels": 16,
        "num_attention_heads": sizes["width"] // sizes["head"],
        "attention_head_dim": sizes["head"],
        "num_layers": sizes["depth"],
        "mlp_ratio": sizes["mlp_width"] / sizes["width"],
        "text_embed_dim": sizes["context_width"],
        "adaln_lora_dim": sizes["adaln_width"],
        "max_size": [128, 240, 240],
        "patch_size": [1, 2, 2],
        "rope_scale": _ROPE_SCALE,
        "concat_padding_mask": True,
        "extra_pos_embed_type": None,
    }
    transformer = Folder("transformer", config)
    if "adapter_depth" in sizes:
        return (_adapter_folder(sizes, "text_conditioner."), transformer)
    return (transformer,)


_DIFFUSERS_ATTENTION = {
    "q_proj": "to_q",
    "k_proj": "to_k",
    "v_proj": "to_v",
    "output_proj": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_DIFFUSERS_OTHER_LAYERS = {
    "adaln_modulation_self_attn.{j}": "norm1.linear_{j}",
    "adaln_modulation_cross_attn.{j}": "norm2.linear_{j}",
    "adaln_modulation_mlp.{j}": "norm3.linear_{j}",
    "mlp.layer1": "ff.net.0.proj",
    "mlp.layer2": "ff.net.2",
}

DIFFUSERS = Layout(
    "diffusers",
    *rename_each("blocks.{i}.self_attn.*.weight", "transformer_blocks.{i}.attn1.*.weight", _DIFFUSERS_ATTENTION),
    *rename_each("blocks.{i}.cross_attn.*.weight", "transformer_blocks.{i}.attn2.*.weight", _DIFFUSERS_ATTENTION),
    *rename_each("blocks.{i}.*.weight", "transformer_blocks.{i}.*.weight", _DIFFUSERS_OTHER_LAYERS),
    rename("x_embedder.proj.1.weight", "patch_embed.proj.weight"),
    rename("t_embedder.1.{rest}", "time_embed.t_embedder.{rest}"),
    rename("t_embedding_norm.weight", "time_embed.norm.weight"),
    rename("final_layer.adaln_modulation.{j}.weight", "norm_out.linear_{j}.weight"),
    rename("final_layer.linear.weight", "proj_out.weight"),
    rename("llm_adapter.{rest}", "text_conditioner.{rest}"),
)

_ADAPTER_SIZES = {
    "adapter_depth": 6,
    "adapter_width": 1024,
    "adapter_head": 64,
    "encoder_width": 1024,
    "context_width": 1024,
    "vocabulary": 32128,
}
_SIZES = {"width": _PUBLISHED_WIDTH, "head": 128, "mlp_width": 8192, "adaln_width": 256, **_ADAPTER_SIZES}

ANIMA_ADAPTER = Family(
    name="anima_llm_adapter",
    label="Anima LLM adapter",
    kind="adapter",
    measure=_measure_adapter,
    shapes=_adapter_shapes,
    published=(_ADAPTER_SIZES,),
    remedy="choose it as llm_adapter_name in Load Anima",
    detection=Detection(anchors=("blocks.0.norm_cross_attn.weight", "blocks.0.cross_attn.o_proj.weight")),
    blocks=Blocks(stack="blocks"),
    config=Config(folders=lambda checkpoint: (_adapter_folder(checkpoint.sizes, ""),)),
)

ANIMA = Family(
    name="anima",
    label="Anima",
    kind="model",
    measure=_measure,
    shapes=_shapes,
    published=tuple({"depth": depth, **_SIZES} for depth in DEPTHS),
    remedy="use Load Anima",
    stock_trouble=_stock_trouble,
    detection=Detection(
        anchors=("blocks.0.adaln_modulation_mlp.1.weight", "t_embedding_norm.weight"),
        owns_its_names=True,
    ),
    naming=Naming(layouts=(DIFFUSERS,), prefix="net."),
    blocks=Blocks(
        stack="blocks",
        groups={
            "llm_adapter": (ADAPTER_PREFIX,),
            "embedders": ("x_embedder.", "t_embedder.", "t_embedding_norm."),
            "final_layer": ("final_layer.",),
        },
        depths=Depths(DEPTHS, _block_map, _CAVEATS),
    ),
    quantising=Quantising(
        layers=r"blocks\.\d+\.(\w+_attn\.\w+_proj|mlp\.layer\d)\.weight",
        four_bit_warning=(
            "Anima is a small model, and four bits damage it far more than they do Z-Image. Prefer 6 or 8 bits."
        ),
    ),
    lora=LoraNaming(
        diffusers_prefix="transformer.",
        base_model=base_model_fields("anima", "anima-preview"),
        relatives_layers={"x_embedder.proj.1.weight": ("Cosmos", 72)},
    ),
    gguf=GgufNaming(architecture="cosmos"),
    config=Config(
        folders=_folders,
        class_names=("CosmosTransformer",),
        settings=lambda sizes: {"rope_scale": _ROPE_SCALE},
    ),
    companions=Companions(
        goes_with=lambda sizes: {"text_encoder": "Qwen3-0.6B", "vae": "Qwen-Image VAE (Wan 2.1 layout)"},
        all_in_one=AllInOne(
            encoder_prefix="cond_stage_model.qwen3_06b.transformer.model.",
            vae_prefix="first_stage_model.",
            vae_family="wan2.1_vae",
        ),
        part=Part(
            family=ANIMA_ADAPTER,
            prefix=ADAPTER_PREFIX,
            folders=ADAPTER_FOLDERS,
            label="LLM adapter",
            if_missing=lambda: (
                "Anima makes nonsense without one. Choose a file that has it (any complete Anima will do) as "
                f"llm_adapter_name{hint('--llm-adapter')}. Only Cosmos-Predict2 needs none."
            ),
        ),
    ),
)
