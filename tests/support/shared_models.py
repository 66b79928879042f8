"""The small models that the host, server and browser tests share."""

import io

import sentencepiece
import torch

from support.random_models import NARROW_ANIMA, STOCK_ANIMA, main_layers, random_lora, random_model, write

LICENCE = {"modelspec.license": "Test Licence 1.0", "modelspec.title": "Small Anima"}
QWEN3_4B = {"width": 2560, "depth": 3}


def spiece_model(normalisation="nmt_nfkc"):
    """With "identity" it lacks a table of 230 kB, which the gguf package takes seconds to read."""
    sentences = (
        f"a {colour} {thing} sits by the quiet jazz box" for colour in ("red", "blue") for thing in ("fox", "cat")
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences,
        model_writer=model,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=3,
        normalization_rule_name=normalisation,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    return model.getvalue()


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def write_shared_models(models):
    diffusion, loras = models / "diffusion_models", models / "loras"
    write(diffusion / "anima.safetensors", random_model("anima"), "net.", LICENCE)
    write(diffusion / "anima_b.safetensors", random_model("anima", seed=2), "model.diffusion_model.")
    other = random_model("anima", seed=3)
    write(
        diffusion / "anima_tuned.safetensors",
        {name: w.lerp(other[name], 0.05) for name, w in random_model("anima").items()},
    )
    write(diffusion / "anima_stock.safetensors", random_model("anima", **STOCK_ANIMA), "net.", LICENCE)
    write(diffusion / "anima_narrow.safetensors", random_model("anima", **NARROW_ANIMA), "net.", LICENCE)
    write(diffusion / "z_image.safetensors", random_model("z_image"), "", LICENCE)
    write(diffusion / "z_image_b.safetensors", random_model("z_image", seed=2))
    write(models / "model_patches/control.safetensors", random_model("z_image_control"))
    write(models / "text_encoders/qwen3.safetensors", random_model("qwen3"), "model.")
    # For tests that encode no text, since the vocabulary is nearly all of the file.
    write(models / "text_encoders/qwen3_small.safetensors", random_model("qwen3", vocabulary=64), "model.")
    write(models / "text_encoders/qwen3_4b.safetensors", random_model("qwen3", **QWEN3_4B), "model.")
    write(models / "text_encoders/umt5.safetensors", random_model("umt5") | {"spiece_model": as_tensor(spiece_model())})
    write(models / "vae/wan.safetensors", random_model("wan2.1_vae"))
    write(models / "vae/flux.safetensors", random_model("flux_vae", width=32, encoder=128))
    text = random_lora(main_layers("qwen3"), "lora_te")
    write(
        loras / "anima.safetensors", random_lora(main_layers("anima")) | text, "", {"modelspec.trigger_phrase": "loomy"}
    )
    write(loras / "anima_small.safetensors", random_lora(main_layers("anima"), size=0.01, seed=3))
    write(loras / "anima_stock.safetensors", random_lora(main_layers("anima", **STOCK_ANIMA)) | text)
    write(loras / "z_image.safetensors", random_lora(main_layers("z_image")))
