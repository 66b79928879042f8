"""The same small models in diffusers and transformers, converted by those libraries' own code."""

import diffusers
import transformers
from diffusers.loaders import single_file_utils as converters


def anima_in_diffusers(native):
    adapter = {name.removeprefix("llm_adapter."): t for name, t in native.items() if name.startswith("llm_adapter.")}
    rest = {f"net.{name}": tensor for name, tensor in native.items() if not name.startswith("llm_adapter.")}
    return converters.convert_cosmos_transformer_checkpoint_to_diffusers(rest), adapter


def z_image_in_diffusers(native):
    return {
        k: v.clone() for k, v in converters.convert_z_image_transformer_checkpoint_to_diffusers(dict(native)).items()
    }


def wan_animate_official(native):
    def rename(name):
        parts = name.split(".")
        return ".".join([*parts[:2], "block", *parts[2:]]) if parts[0] == "blocks" else name

    return {rename(name): tensor for name, tensor in native.items()}


def control_in_diffusers(native):
    """diffusers' converter knows the blocks, and would corrupt the embedder's name, which is the same in both."""
    embedder = {name: tensor for name, tensor in native.items() if "embedder" in name}
    return z_image_in_diffusers({name: tensor for name, tensor in native.items() if name not in embedder}) | embedder


def anima_transformer(depth=2):
    return diffusers.CosmosTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=32,
        num_layers=depth,
        text_embed_dim=32,
        adaln_lora_dim=8,
        rope_scale=(1.0, 4.0, 4.0),
        extra_pos_embed_type=None,
    )


def anima_conditioner():
    return diffusers.AnimaTextConditioner(target_dim=32, model_dim=32, num_layers=2, num_attention_heads=2)


def z_image_transformer(dim=256, layers=2):
    heads = dim // 128
    return diffusers.ZImageTransformer2DModel(dim=dim, n_layers=layers, n_heads=heads, n_kv_heads=heads)


def qwen3(kind=transformers.Qwen3Model, width=1024, depth=2, vocabulary=151936):
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "vocab_size": vocabulary, "intermediate_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    return kind(transformers.Qwen3Config(**sizes, **heads, rope_theta=1e6, tie_word_embeddings=True))


def t5(family):
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 2, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
    if family == "umt5":
        return transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=64, **sizes))
    return transformers.T5EncoderModel(transformers.T5Config(**sizes))


def filled(module, tensors):
    """Strictly, so that the module is also a check of our tables of shapes."""
    tied = {"encoder.embed_tokens.weight": tensors["shared.weight"]} if "shared.weight" in tensors else {}
    module.load_state_dict(tensors | tied)
    return module.eval().requires_grad_(False)
