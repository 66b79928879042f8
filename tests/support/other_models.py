"""Small SDXL, Flux, Wan, Qwen-Image, LTX and Lumina 2 files, made from the host's own classes. It needs the host."""

from functools import cache

import torch

from support.foreign_models import FOREIGN, Foreign, host_model
from support.random_models import random_lora, random_tensor

PREFIX = "model.diffusion_model."
_UNET = {"model_channels": 64, "context_dim": 96, "adm_in_channels": 1600, "use_linear_in_transformer": True}
_QWEN_IMAGE = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
_QWEN_IMAGE |= {"joint_attention_dim": 48}
_LUMINA = {"n_heads": 4, "n_kv_heads": 2, "axes_dims": [8, 8, 8], "axes_lens": [64, 16, 16], "n_refiner_layers": 1}
# The host knows these three only at their published sizes. Each gets a subclass, to match and to build it smaller.
_SMALLER = {
    "SDXL": (_UNET, {"num_heads": -1, "num_head_channels": 64}),
    "QwenImage": ({"image_model": "qwen_image"}, _QWEN_IMAGE),
    "Lumina2": ({"image_model": "lumina2", "dim": 96}, _LUMINA),
}
OTHERS = {
    "sdxl": Foreign(
        "SmallSDXL",
        FOREIGN["unet"].config | _UNET | {"num_classes": "sequential"},
        (4, 8, 8),
        96,
        64,
    ),
    "flux": FOREIGN["flux"],
    "wan": FOREIGN["wan"],
    "qwen_image": Foreign("SmallQwenImage", {"image_model": "qwen_image", "num_layers": 2}, (16, 1, 8, 8), 48),
    "ltxv": FOREIGN["ltxv"],
    "lumina2": Foreign(
        "SmallLumina2",
        {"image_model": "lumina2", "patch_size": 2, "in_channels": 16, "dim": 96, "cap_feat_dim": 48}
        | {"n_layers": 2, "qk_norm": True},
        (16, 8, 8),
        48,
    ),
}
CLIP_SIZES = {
    f"{name}_model_config": {"hidden_size": width, "intermediate_size": 64, "projection_dim": width}
    | {"num_hidden_layers": 3, "num_attention_heads": 2}
    for name, width in (("clip_l", 32), ("clip_g", 64))
}
LONE_CLIP_L = {"model_config": CLIP_SIZES["clip_l_model_config"].copy(), "dtype": torch.float32}
"""The same for the stock loaders of text encoders' own files."""


def _small_encoders(config, state_dict=None):
    from comfy.sdxl_clip import SDXLClipModel, SDXLTokenizer
    from comfy.supported_models_base import ClipTarget

    def build(model_options=None, **options):
        return SDXLClipModel(model_options=(model_options or {}) | CLIP_SIZES, **options)

    return ClipTarget(SDXLTokenizer, build)


def know_small_models(monkeypatch):
    import comfy.supported_models as known

    small = []
    for name, (matched, added) in _SMALLER.items():
        fields = {"unet_config": matched, "unet_extra_config": added}
        if name == "SDXL":
            fields["clip_target"] = _small_encoders
        small.append(type(f"Small{name}", (getattr(known, name),), fields))
        monkeypatch.setattr(known, f"Small{name}", small[-1], raising=False)
    monkeypatch.setattr(known, "models", [*small, *known.models])


def _randomised(module, seed):
    generator = torch.Generator().manual_seed(seed)
    state = module.state_dict()
    return {name: random_tensor(name, tuple(t.shape), generator, torch.bfloat16).float() for name, t in state.items()}


def _sdxl_companions(config):
    import comfy.sdxl_clip
    from comfy.taesd.taesd import TAESD

    clip = _randomised(comfy.sdxl_clip.SDXLClipModel(model_options=CLIP_SIZES), 2)
    vae = _randomised(TAESD(latent_channels=4), 3)  # the smallest VAE that the host builds
    return config.process_clip_state_dict_for_saving(clip) | config.process_vae_state_dict_for_saving(vae)


def diffusion_model(name, **changes):
    return host_model(OTHERS[name].host_class, OTHERS[name].config | changes)


@cache
def published(name):
    """The tensors of a model's file, named as its makers name them. They are float32, with bf16's values."""
    model = diffusion_model(name)
    tensors = dict(model.diffusion_model.state_dict())
    if name == "flux":
        return {key.replace("_norm.weight", "_norm.scale"): tensor for key, tensor in tensors.items()}
    if name in ("sdxl", "ltxv"):
        tensors = {PREFIX + key: tensor for key, tensor in tensors.items()}
    if name == "sdxl":
        tensors |= _sdxl_companions(model.model_config)
    return tensors


def tuned(tensors, seed=7):
    """A fine-tune, with a small change of rank 1 to every weight but the VAE's."""
    generator = torch.Generator().manual_seed(seed)
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("weight", "bias", "_norm.scale", "text_projection")) and "first_stage_model" not in name:
            rows = torch.randn(len(tensor), 1, generator=generator)
            columns = torch.randn(1, tensor[0].numel(), generator=generator)
            result[name] = tensor + 0.01 * (rows * columns).reshape(tensor.shape)
    return result


def trained_lora(model, clip=None, seed=1):
    """As sd-scripts writes one, for the matrices in the blocks of a live model and its text encoders."""
    state = model.model.diffusion_model.state_dict()
    in_blocks = {name: t.shape for name, t in state.items() if "block" in name or "layers." in name}
    lora = random_lora({n: s for n, s in in_blocks.items() if len(s) == 2 and n.endswith(".weight")}, seed=seed)
    if clip is None:
        return lora
    for wrapper, encoder in (("lora_te1", clip.cond_stage_model.clip_l), ("lora_te2", clip.cond_stage_model.clip_g)):
        state = encoder.transformer.state_dict()
        lora |= random_lora(
            {n: t.shape for n, t in state.items() if ".layers." in n and t.ndim == 2}, wrapper, seed=seed
        )
    return lora


def load_checkpoint(path):
    """What the stock Load Checkpoint calls, told of the small encoders' sizes."""
    import comfy.sd

    options = CLIP_SIZES | {"dtype": torch.float32}
    return comfy.sd.load_checkpoint_guess_config(str(path), te_model_options=options)[:3]
