"""Small random-weight models of ComfyUI's other classes, at sizes that its own loader detects. It needs the host."""

import json
from dataclasses import dataclass, field

import torch

from support.random_models import random_tensor


@dataclass(frozen=True)
class Foreign:
    host_class: str
    config: dict
    latent: tuple[int, ...]
    context: int
    pooled: int = 0
    needs_mask: bool = False
    metadata: dict = field(default_factory=dict)


_LTXV = {"num_attention_heads": 2, "attention_head_dim": 48, "cross_attention_dim": 96, "caption_channels": 64}
FOREIGN = {
    "flux": Foreign(
        "FluxSchnell",
        {"image_model": "flux", "hidden_size": 128, "num_heads": 1, "axes_dim": [16, 56, 56], "mlp_ratio": 4.0}
        | {"depth": 2, "depth_single_blocks": 2, "in_channels": 16, "out_channels": 16, "patch_size": 2}
        | {"vec_in_dim": 8, "context_in_dim": 64, "theta": 10000, "qkv_bias": True, "guidance_embed": False}
        | {"txt_ids_dims": []},
        (16, 8, 8),
        64,
        8,
    ),
    "sd3": Foreign(
        "SD3",
        {"in_channels": 16, "patch_size": 2, "depth": 2, "input_size": None, "adm_in_channels": 8}
        | {"num_patches": 64, "pos_embed_max_size": 8, "pos_embed_scaling_factor": None}
        | {
            "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}
        },
        (16, 8, 8),
        64,
        8,
    ),
    "wan": Foreign(
        "WAN21_T2V",
        {"image_model": "wan2.1", "model_type": "t2v", "dim": 128, "num_heads": 1, "ffn_dim": 256, "num_layers": 2},
        (16, 1, 8, 8),
        4096,
    ),
    "ltxv": Foreign(
        "LTXV",
        {"image_model": "ltxv", "num_layers": 2, **_LTXV},
        (128, 1, 4, 4),
        64,
        needs_mask=True,
        metadata={"config": json.dumps({"transformer": _LTXV})},  # without which the loader builds other sizes
    ),
    "unet": Foreign(
        "SD15",
        {"model_channels": 320, "context_dim": 768, "in_channels": 4, "out_channels": 4, "image_size": 32}
        | {"num_res_blocks": [1], "channel_mult": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1]}
        | {"transformer_depth_middle": 1, "use_spatial_transformer": True, "use_linear_in_transformer": False}
        | {"adm_in_channels": None, "use_temporal_attention": False, "legacy": False, "use_checkpoint": False},
        (4, 8, 8),
        768,
    ),
}


def host_model(host_class, config, seed=0):
    import comfy.supported_models

    model_config = getattr(comfy.supported_models, host_class)(config)
    model_config.set_inference_dtype(torch.float32, None)
    model, generator = model_config.get_model({}), torch.Generator().manual_seed(seed)
    for name, tensor in model.diffusion_model.state_dict().items():
        tensor.copy_(random_tensor(name, tuple(tensor.shape), generator, torch.bfloat16))
    return model


def foreign_tensors(name, seed=0, dtype=torch.bfloat16):
    state = host_model(FOREIGN[name].host_class, FOREIGN[name].config, seed).diffusion_model.state_dict()
    return {key: tensor.to(dtype) for key, tensor in state.items()}


def block_weights(tensors):
    """The matrices and convolutions in the blocks, which is what LoRAs are trained on."""
    inside = {name: t for name, t in tensors.items() if "block" in name and name.endswith(".weight") and t.ndim > 1}
    return {name: (len(tensor), tensor[0].numel()) for name, tensor in inside.items()}
