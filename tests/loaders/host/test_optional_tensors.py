"""Every loader takes every quantised format, with each tensor that a layer may have beside its scales."""

import itertools

import pytest
import torch
from support.files import read, relative_error
from support.quantised import in_style
from support.random_models import main_layers, random_lora, random_model
from support.shared_models import as_tensor, spiece_model

from weightloom import open_checkpoint

STYLES = ("markers", "e5m2", "int8_tensorwise", "convrot", "mxfp8", "nvfp4", "convrot_w4a4")
OPTIONAL = [(), ("input_scale",), ("pre_quant_scale",), ("input_scale", "pre_quant_scale")]
T5_SIZES = {"width": 256, "mlp_width": 256, "head": 128, "depth": 4}
# Each family's loader, its file input and folder, its sizes, and its other inputs. Each has at least 28 main layers.
LOADERS = {
    "anima": ("AnimaLoader", "model_name", "diffusion_models", {"width": 256, "context_width": 256, "depth": 3}, {}),
    "z_image": ("ZImageLoader", "model_name", "diffusion_models", {"mlp_width": 256}, {}),
    "qwen3": ("Qwen3Loader", "encoder_name", "text_encoders", {"mlp_width": 256, "vocabulary": 64, "depth": 4}, {}),
    "t5": ("T5Loader", "encoder_name", "text_encoders", T5_SIZES | {"vocabulary": 64}, {"type": "ltxv"}),
    "umt5": ("T5Loader", "encoder_name", "text_encoders", T5_SIZES, {"type": "wan"}),
}


def quantised_in_every_way(model, layers):
    """The layers take turns at each format with each set of optional tensors. Returns the tensors and their values."""
    cases = list(itertools.product(STYLES, OPTIONAL))
    assert len(layers) >= len(cases)
    tensors, values = dict(model), {name: tensor.float() for name, tensor in model.items()}
    for name, (style, optional) in zip(layers, cases, strict=False):
        stored, expected = in_style({name: model[name]}, [name], style)
        tensors |= stored
        values[name] = expected[name].float()
        if "input_scale" in optional:
            tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.0123)
        if "pre_quant_scale" in optional:
            smoothing = torch.linspace(0.8, 1.25, model[name].shape[1])
            tensors[name.removesuffix("weight") + "pre_quant_scale"] = smoothing
            values[name] = values[name] * smoothing
    return tensors, values


@pytest.mark.parametrize("family", LOADERS)
def test_it_loads_runs_takes_a_lora_and_saves(family, host):
    node, file_input, folder, sizes, inputs = LOADERS[family]
    is_encoder = folder == "text_encoders"
    layers = main_layers(family, **sizes)
    tokenizer = {"spiece_model": as_tensor(spiece_model())} if family == "umt5" else {}
    tensors, values = quantised_in_every_way(random_model(family, **sizes), layers)

    def load(name, tensors):
        return host.ours(node, precision="keep", **{file_input: host.put(folder, name, tensors | tokenizer)}, **inputs)

    def run(loaded):
        if not is_encoder:
            return host.sample(loaded)
        return loaded.encode_from_tokens({key: [[(3 + n, 1.0) for n in range(8)]] for key in loaded.tokenize("")})

    loaded = load("quantised", tensors)
    # Some layers are expanded to bf16, and the host rounds the inputs of a diffusion model's 4-bit layers too.
    assert relative_error(run(loaded), run(load("plain", values))) < (0.04 if is_encoder else 0.1)

    lora = host.put("loras", "lora", random_lora(layers, "lora_te" if is_encoder else "lora_unet", size=0.5))
    if is_encoder:
        _, applied = host.ours(
            "ApplyLoras", model=host.model("anima.safetensors"), clip=loaded, lora_stack=host.stack(lora)
        )
    else:
        applied, _ = host.ours("ApplyLoras", model=loaded, lora_stack=host.stack(lora))
    assert relative_error(run(applied), run(loaded)) > 0.1

    path, _ = host.save("SaveTextEncoder", clip=loaded) if is_encoder else host.save(model=loaded)
    assert "in place" not in host.report["text"]
    saved = open_checkpoint(path)
    for name in layers:
        assert relative_error(saved[name], values[name]) < 0.004, name  # some were expanded to bf16
    assert any(name.endswith("input_scale") for name in read(path))


def test_a_controlnet_is_expanded(host):
    model = random_model("z_image_control", mlp_width=256, depth=4)
    layers = [name for name, tensor in model.items() if tensor.ndim == 2 and "embedder" not in name]
    tensors, values = quantised_in_every_way(model, layers)
    patch = host.ours("ZImageControlLoader", patch_name=host.put("model_patches", "quantised", tensors))
    found = patch.model.state_dict()
    assert max(relative_error(found[name], values[name]) for name in layers) < 0.004
