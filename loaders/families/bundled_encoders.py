"""The text encoders in a file of no known family, under the keys that ComfyUI holds them by."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ..core.weights import Shape, Weight
from .arrangement import Arrangement, Joined, put_together, take_apart
from .checkpoint import Checkpoint
from .encoder_names import INNER
from .layout import Layout, rename, rename_each, split

_ANY_ENCODER = "text_encoders."
# Where Stable Diffusion's files have CLIP, under transformers' names and under OpenCLIP's.
_IN_TRANSFORMERS = re.compile(r"(?:conditioner\.embedders\.0|cond_stage_model)\.transformer\.(.+)")
_IN_OPEN_CLIP = re.compile(r"((?:conditioner\.embedders\.[01]|cond_stage_model)\.model\.)(.+)")
_LONE_CLIP_NORM = "text_model.final_layer_norm.weight"
_CLIP_BY_WIDTH = {768: "clip_l", 1024: "clip_h", 1280: "clip_g"}

_BLOCK = "transformer.resblocks.{i}."
_LAYER = "text_model.encoder.layers.{i}."
_BLOCK_LAYERS = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "attn.out_proj": "self_attn.out_proj",
}
_FROM_OPEN_CLIP = Layout(
    "transformers",
    *rename_each(_BLOCK + "*.{param}", _LAYER + "*.{param}", _BLOCK_LAYERS),
    split(_BLOCK + "attn.in_proj_{param}", into=(f"{_LAYER}self_attn.{part}_proj.{{param}}" for part in "qkv")),
    rename("positional_embedding", "text_model.embeddings.position_embedding.weight"),
    rename("token_embedding.weight", "text_model.embeddings.token_embedding.weight"),
    rename("ln_final.{param}", "text_model.final_layer_norm.{param}"),
    rename("text_projection", "text_projection.weight"),
)


def encoders_in(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the text encoders of an all-in-one file, or a lone CLIP, as one model. None if it shows neither."""
    arrangement = encoder_arrangement(checkpoint)
    if not arrangement:
        return None
    weights = take_apart(checkpoint.weights, arrangement)
    name = checkpoint.name
    if len(arrangement) < len(checkpoint):
        name = f"the text encoders of {name}"
    return replace(checkpoint, name=name, weights=weights, prefix="", generic_kind="text_encoder")


def with_encoders(checkpoint: Checkpoint, changed: Mapping[str, Weight]) -> Checkpoint:
    """Return the checkpoint with these weights of its text encoders replaced. The others keep their bytes."""
    arrangement = encoder_arrangement(checkpoint)
    touched = {name: joined for name, joined in arrangement.items() if any(key in changed for key in joined.keys)}
    weights = {**take_apart(checkpoint.weights, touched), **changed}
    return replace(checkpoint, weights={**checkpoint.weights, **put_together(weights, touched)})


def encoder_arrangement(checkpoint: Checkpoint) -> Arrangement:
    """Return which of a file's tensors are its text encoders', and the keys of the weights in each."""
    if checkpoint.family or checkpoint.generic_kind != "model":
        return {}
    shapes = checkpoint.shapes
    if _LONE_CLIP_NORM in shapes:
        encoder = _CLIP_BY_WIDTH.get(checkpoint.weights[_LONE_CLIP_NORM].rows, "clip_l")
        return {name: Joined((encoder + INNER + name,)) for name in shapes}

    arrangement = {}
    for name in shapes:
        joined = _held_in(name, shapes)
        if joined:
            arrangement[name] = joined
    return arrangement


def _held_in(name: str, shapes: Mapping[str, Shape]) -> Joined | None:
    if name.startswith(_ANY_ENCODER):
        return Joined((name.removeprefix(_ANY_ENCODER),))

    in_transformers = _IN_TRANSFORMERS.fullmatch(name)
    if in_transformers:
        layer = in_transformers[1]
        if not layer.startswith("text_"):  # the oldest files lack it
            layer = f"text_model.{layer}"
        return Joined((f"clip_l{INNER}{layer}",))

    in_open_clip = _IN_OPEN_CLIP.fullmatch(name)
    if not in_open_clip:
        return None
    prefix, layer = in_open_clip.groups()
    is_clip_h = prefix.startswith("cond_stage_model") or shapes.get(prefix + "ln_final.weight") == (1024,)
    encoder = "clip_h" if is_clip_h else "clip_g"
    if layer == "logit_scale":
        return Joined((f"{encoder}.{layer}",))
    keys = tuple(encoder + INNER + piece for piece in _FROM_OPEN_CLIP.names(layer))
    return Joined(keys, is_transposed=layer == "text_projection" and len(shapes[name]) == 2)
