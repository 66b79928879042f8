"""The error of every precision on real trained weights: the encoder of google/flan-t5-base, and two others."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import comfy_kitchen
import torch
from comfy_kitchen.tensor import QuantizedTensor
from environment import import_pack
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer, T5EncoderModel

REPOSITORY = "google/flan-t5-base"
UNKNOWN = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2")
FINE_TUNE = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilbert-base-uncased")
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
# How ComfyUI rounds a layer's inputs: for FP8 with fast_fp8, and for the other two on an RTX 50.
INPUT_LAYOUTS = {
    "fp8_scaled": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
}


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def rounded_inputs(precision: str, weight: Any) -> Callable[..., torch.Tensor] | None:
    """A forward hook that computes a diffusion model's layer as ComfyUI would, if that rounds its inputs too."""
    if precision in INPUT_LAYOUTS:

        def hook(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            rows = inputs[0].flatten(0, -2)
            if precision == "fp8_scaled":  # with no scale
                rows = rows.clamp(-448, 448).to(torch.float8_e4m3fn).float()
            else:
                rows = QuantizedTensor.from_float(rows, INPUT_LAYOUTS[precision]).dequantize()
            return (rows @ layer.weight.T).view(output.shape)

        return hook
    if precision.startswith("int8"):
        data, scale, rotated = weight.data.read(), weight.scales["weight_scale"].read(), bool(weight.quant.rotation)
        return lambda _, inputs, output: comfy_kitchen.int8_linear(
            inputs[0], data, scale, None, torch.float32, convrot=rotated
        )
    return None


@torch.no_grad()
def main() -> None:
    weightloom = import_pack()
    from weightloom.loaders.quant.precision import PRECISIONS, Precision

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
        for precision in PRECISIONS[1:]:
            out = Path(folder, "out.gguf" if Precision(precision).is_gguf else "out.safetensors")
            weightloom.convert(source, out, precision=precision, force=True)
            saved = weightloom.open_checkpoint(out)
            show(precision, weights := dict(saved))
            hooks = {name: hook for name in layers if (hook := rounded_inputs(precision, saved.weights[name]))}
            with ExitStack() as stack:
                for name, hook in hooks.items():
                    stack.enter_context(model.get_submodule(name.removesuffix(".weight")).register_forward_hook(hook))
                if hooks:
                    show(f"{precision}, inputs rounded too", weights)
    cast = {name: tensor.to(torch.float8_e4m3fn).float() for name, tensor in original.items()}
    # Norms are cast too. The embedding table is spared, which favours the cast.
    show("the stock fp8_e4m3fn cast", cast | {"shared.weight": original["shared.weight"]})


@torch.no_grad()
def unknown_models() -> None:
    """Models that only the generic rule covers, quantised and then run by transformers."""
    weightloom = import_pack()
    for repository in UNKNOWN:
        source = hf_hub_download(repository, "model.safetensors")
        model = AutoModel.from_pretrained(repository, dtype=torch.float32).eval()
        inputs = [AutoTokenizer.from_pretrained(repository)(prompt, return_tensors="pt") for prompt in PROMPTS]

        def outputs(model: Any, inputs: list[Any] = inputs) -> torch.Tensor:
            return torch.cat([model(**one).last_hidden_state[0] for one in inputs])

        expected = outputs(model)
        for precision in ("int8", "fp8_scaled"):
            with tempfile.TemporaryDirectory() as folder:
                weightloom.convert(source, out := Path(folder, "out.safetensors"), precision=precision)
                stored = load_file(out)
                scales = {name.removesuffix("_scale"): t for name, t in stored.items() if name.endswith("weight_scale")}
                weights = {name: stored[name].float() * scales.get(name, 1) for name in load_file(source)}
                model.config.save_pretrained(folder)
                save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
                found = outputs(AutoModel.from_pretrained(folder, dtype=torch.float32).eval())
            worst = float(torch.cosine_similarity(found, expected).min())
            error = relative_error(found, expected)
            print(f"  {repository}, {precision}: {len(scales)} layers, output {error:.2%}, worst cosine {worst:.4f}")


def extraction() -> None:
    """A real fine-tune's LoRA against the best that a full SVD can do, over all of its matrices."""
    tuned, base = (hf_hub_download(repository, "model.safetensors") for repository in FINE_TUNE)
    after, before = load_file(tuned), load_file(base)
    changes = {name: after[name] - before[name] for name in after if name in before and after[name].ndim == 2}
    spectra = {name: torch.linalg.svdvals(change) for name, change in changes.items()}
    for rank in (8, 32, 128):
        with tempfile.TemporaryDirectory() as folder:
            import_pack().extract_lora(tuned, base, out := Path(folder, "out.safetensors"), rank=rank)
            lora = {name.removeprefix("diffusion_model."): tensor.float() for name, tensor in load_file(out).items()}
        ratios = []
        for name, change in changes.items():
            up, down = (lora[name.replace("weight", f"lora_{side}.weight")] for side in "BA")
            if (best := spectra[name][rank:].double().norm()) > 0.01 * change.norm():  # else 16 bits decide
                ratios.append(float((change - up @ down).double().norm() / best))
        print(f"  extracting rank {rank}, error against a full SVD's: worst of {len(ratios)} layers {max(ratios):.4f}")


if __name__ == "__main__":
    main()
    unknown_models()
    extraction()
