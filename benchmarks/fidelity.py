"""The error of every precision on real trained weights: the encoder of google/flan-t5-base."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import comfy_kitchen
import torch
from environment import import_pack
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, T5EncoderModel

REPOSITORY = "google/flan-t5-base"
PROMPTS = [
    "A red fox asleep in fresh snow, soft morning light.",
    "masterpiece, best quality, 1girl, silver hair, school uniform, cherry blossoms, looking at viewer",
    "An oil painting of a lighthouse in a storm, with waves breaking over black rocks and gulls overhead.",
    "Close-up photograph of an old watchmaker's hands, 85 mm lens, shallow depth of field.",
    "A neon sign that reads OPEN ALL NIGHT above a noodle bar in the rain.",
    "Three green apples to the left of a blue teapot on a wooden table.",
    "Isometric pixel art of a small harbour town at dusk.",
    "blurry, low resolution, extra fingers, watermark",
]
CASES = {
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16"},
    "bf16": {"precision": "bf16"},
    "int8 with convrot": {"precision": "int8", "convrot": True},
    "int8": {"precision": "int8"},
    "fp8_scaled": {"precision": "fp8_scaled"},
}


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def as_int8_layer(layer: torch.nn.Module, weight: Any) -> torch.utils.hooks.RemovableHandle:
    """Run it through the kernel that ComfyUI uses for a diffusion model's int8 layers."""
    data, scale, rotated = weight.data.read(), weight.scales["weight_scale"].read(), bool(weight.quant.rotation)
    return layer.register_forward_hook(
        lambda _, inputs, output: comfy_kitchen.int8_linear(
            inputs[0], data, scale, None, torch.float32, convrot=rotated
        )
    )


@torch.no_grad()
def main() -> None:
    weightloom = import_pack()
    source = hf_hub_download(REPOSITORY, "model.safetensors")
    model = T5EncoderModel.from_pretrained(REPOSITORY, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(REPOSITORY)(PROMPTS, padding=True, return_tensors="pt")
    checkpoint = weightloom.open_checkpoint(source)
    original, layers = dict(checkpoint), [name for name in checkpoint if checkpoint.family.may_quantise(name)]

    def encode(weights: dict[str, torch.Tensor]) -> torch.Tensor:
        model.load_state_dict({**weights, "encoder.embed_tokens.weight": weights["shared.weight"]})
        return model(**tokens).last_hidden_state[tokens.attention_mask.bool()]

    expected = encode(original)

    def show(label: str, weights: dict[str, torch.Tensor]) -> None:
        in_weights = relative_error(
            *(torch.cat([side[name].float().flatten() for name in layers]) for side in (weights, original))
        )
        print(f"  {label}: weights {in_weights:.2%}, output {relative_error(encode(weights), expected):.2%}")

    with tempfile.TemporaryDirectory() as folder:
        for label, options in CASES.items():
            weightloom.convert(source, out := Path(folder, "out.safetensors"), force=True, **options)
            saved = weightloom.open_checkpoint(out)
            show(label, dict(saved))
            if options["precision"] == "int8":
                hooks = [
                    as_int8_layer(model.get_submodule(n.removesuffix(".weight")), saved.weights[n]) for n in layers
                ]
                show(f"{label}, inputs rounded too", dict(saved))
                for hook in hooks:
                    hook.remove()
    cast = {name: tensor.to(torch.float8_e4m3fn).float() for name, tensor in original.items()}
    # Norms are cast too. The embedding table is spared, which favours the cast.
    show("the stock fp8_e4m3fn cast", cast | {"shared.weight": original["shared.weight"]})


if __name__ == "__main__":
    main()
