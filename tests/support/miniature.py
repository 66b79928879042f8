"""The miniature: a tiny trained model with Anima's architecture. tests/miniature/README.md says what it is."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from environment import ROOT
from safetensors.torch import load_file, save_file

from support.shapes import SIDE, SUBJECTS, Subject

WEIGHTS = ROOT / "tests" / "miniature"
MODELS = {style: f"miniature_{style}.safetensors" for style in ("base", "outline", "striped")}
ENCODER, VAE = "miniature_qwen3.safetensors", "miniature_vae.safetensors"
LORA = "miniature_outline/adapter_model.safetensors"
SAMPLER = {"seed": 2, "steps": 10, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
QWEN3_CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rope_theta": 1e6,
}
_POOL = 1_000_003  # a prime, so that no two rows of the embedding table are alike


def qwen3_weights() -> dict[str, torch.Tensor]:
    """The miniature's text encoder, which is random. NumPy's legacy generator gives the same numbers everywhere."""
    from transformers import Qwen3Config, Qwen3Model

    with torch.device("meta"):
        empty = Qwen3Model(Qwen3Config(**QWEN3_CONFIG)).state_dict()
    generator = numpy.random.RandomState(0)
    weights = {}
    for name in sorted(empty):
        shape, count = empty[name].shape, empty[name].numel()
        if len(shape) == 1:
            weights[name] = torch.ones(shape, dtype=torch.bfloat16)
            continue
        pool = torch.from_numpy(generator.standard_normal(min(count, _POOL)) / math.sqrt(shape[1]))
        weights[name] = pool.to(torch.bfloat16).repeat(math.ceil(count / len(pool)))[:count].view(shape)
    return weights


def install(models: Path) -> None:
    """Put the miniature's files into a ComfyUI models folder, under the names above."""
    for folder in ("diffusion_models", "text_encoders", "vae", "loras"):
        (models / folder).mkdir(parents=True, exist_ok=True)
    conditioner = load_file(WEIGHTS / "text_conditioner" / "diffusion_pytorch_model.safetensors")
    adapter = {f"text_conditioner.{name}": tensor for name, tensor in conditioner.items()}
    for style, name in MODELS.items():
        transformer = load_file(WEIGHTS / style / "diffusion_pytorch_model.safetensors")
        save_file(transformer | adapter, models / "diffusion_models" / name)
    save_file({f"model.{name}": weight for name, weight in qwen3_weights().items()}, models / "text_encoders" / ENCODER)
    shutil.copy(WEIGHTS / "vae_decoder.safetensors", models / "vae" / VAE)
    shutil.copytree(WEIGHTS / "outline_lora", (models / "loras" / LORA).parent, dirs_exist_ok=True)


class Painter:
    """Draws with the miniature's text encoder and VAE, in a ComfyUI that runs in this process."""

    def __init__(self, host: Any) -> None:
        import comfy.utils

        comfy.utils.set_progress_bar_enabled(False)  # one bar a picture would bury the results
        self._host = host
        self._vae = host.ours("VAELoader", vae_name=VAE)
        clip = host.ours("Qwen3Loader", encoder_name=ENCODER, precision="keep")
        self._prompts = {subject: host.stock("CLIPTextEncode", clip=clip, text=subject.prompt) for subject in SUBJECTS}

    def draw(self, model: Any, subjects: Sequence[Subject]) -> torch.Tensor:
        """Pictures [subjects, 3, SIDE, SIDE] from 0 to 1. A subject always starts from the same noise."""
        latent = self._host.stock("EmptyLatentImage", width=SIDE, height=SIDE, batch_size=1)
        pictures = []
        for subject in subjects:
            prompt = self._prompts[subject]
            settings = SAMPLER | {"seed": SUBJECTS.index(subject), "positive": prompt, "negative": prompt}
            samples = self._host.stock("KSampler", model=model, latent_image=latent, **settings)
            pictures.append(self._host.stock("VAEDecode", vae=self._vae, samples=samples))
        return torch.cat(pictures).movedim(-1, 1).float().cpu()
