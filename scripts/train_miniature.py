"""Train the miniature in tests/miniature again. Nobody has to: its weights are committed.

It uses diffusers, transformers and PEFT, and nothing of Weightloom's. All parts take about 70 minutes on one core.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from environment import comfyui_path, enter

if __name__ == "__main__":
    enter(tools=True)

import torch
from diffusers import AnimaTextConditioner, AutoencoderKLWan, CosmosTransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from support import shapes
from support.miniature import QWEN3_CONFIG, WEIGHTS, qwen3_weights
from torch.nn import functional
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3Model, T5TokenizerFast

PATCH, CHANNELS = 8, 16
CONTEXT_LENGTH = 512
"""ComfyUI pads a prompt's context to this many tokens with zeros, and the model attends to them."""
SHIFT = 3.0
"""Of the noise levels, as ComfyUI samples Anima."""
TRANSFORMER_CONFIG = {
    "num_attention_heads": 4,
    "attention_head_dim": 64,
    "num_layers": 4,
    "mlp_ratio": 2.0,
    "text_embed_dim": 32,
    "adaln_lora_dim": 32,
    "rope_scale": (1.0, 4.0, 4.0),
    "extra_pos_embed_type": None,
}
CONDITIONER_CONFIG = {"target_dim": 32, "model_dim": 32, "num_layers": 1, "num_attention_heads": 2}
MAIN_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")


def random_pictures(
    count: int, styles: Sequence[str], generator: torch.Generator, *, centred: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pictures from -1 to 1 that take turns at `styles`, and the index of each one's subject."""
    subjects = torch.randint(len(shapes.SUBJECTS), (count,), generator=generator)
    pictures = []
    for position, subject in enumerate(subjects.tolist()):
        style = styles[position % len(styles)]
        pictures.append(shapes.draw(shapes.SUBJECTS[subject], style, generator, centred=centred))
    return torch.stack(pictures) * 2 - 1, subjects


class PatchEncoder:
    """Stands in for a VAE's encoder: the whitened principal components of each 8x8 patch."""

    def __init__(self) -> None:
        pictures, _ = random_pictures(3000, shapes.STYLES, torch.Generator().manual_seed(0))
        patches = functional.unfold(pictures, PATCH, stride=PATCH).transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T.cov())
        whitening = directions[:, -CHANNELS:] / variances[-CHANNELS:].sqrt()
        self._kernels = whitening.T.reshape(CHANNELS, 3, PATCH, PATCH).float()
        self._bias = (-patches.mean(dim=0) @ whitening).float()

    def __call__(self, pictures: torch.Tensor) -> torch.Tensor:
        """Latents [batch, 16, 1, 8, 8], as the diffusion model sees them."""
        return functional.conv2d(pictures, self._kernels, self._bias, stride=PATCH).unsqueeze(2)


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised by Newton-Schulz (Jordan et al., 2024). torch's own runs in bf16, slow on most CPUs."""

    def __init__(self, matrices: Sequence[torch.Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 0.05)
            update = matrix.grad.lerp(momentum, 0.95)
            is_tall = update.shape[0] > update.shape[1]
            update = update.T if is_tall else update
            update = update / (update.norm() + 1e-7)
            for _ in range(5):
                gram = update @ update.T
                update = 3.4445 * update + (-4.775 * gram + 2.0315 * gram @ gram) @ update
            matrix.sub_(update.T if is_tall else update, alpha=group["lr"])


def fit(label: str, optimizers: Sequence[torch.optim.Optimizer], steps: int, loss_of: Callable[[], Any]) -> None:
    """Minimise `loss_of`, with a learning rate that warms up and then falls linearly to nothing."""

    def rate(step: int) -> float:
        return min((step + 1) / 50, 1, 1.5 * (1 - step / steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
    started, losses = time.monotonic(), []
    for step in range(1, steps + 1):
        loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(loss.item())
        if step % 100 == 0:
            mean = sum(losses[-100:]) / 100
            print(f"{label}: step {step} of {steps}, loss {mean:.4f}, {time.monotonic() - started:.0f} s", flush=True)


def _on_one_frame(layer: WanCausalConv3d, frame: torch.Tensor, cache: None = None) -> torch.Tensor:
    """The same result as the layer's own forward, in a third of the time: earlier frames are only zero padding."""
    padding = layer.kernel_size[-1] // 2
    return functional.conv2d(frame[:, :, 0], layer.weight[:, :, -1], layer.bias, padding=padding).unsqueeze(2)


def train_vae(encode: PatchEncoder, generator: torch.Generator) -> None:
    """Train and save a Wan VAE's decoder."""
    vae = AutoencoderKLWan(base_dim=8, z_dim=CHANNELS)
    for layer in vae.modules():
        if isinstance(layer, WanCausalConv3d):
            layer.forward = MethodType(_on_one_frame, layer)
    # ComfyUI multiplies latents by Wan's deviations and adds its means. This first layer undoes that.
    mean, deviation = torch.tensor(vae.config.latents_mean), torch.tensor(vae.config.latents_std)
    vae.post_quant_conv.weight.data = torch.diag(1 / deviation).view(CHANNELS, CHANNELS, 1, 1, 1)
    vae.post_quant_conv.bias.data = -mean / deviation

    def loss_of() -> torch.Tensor:
        pictures, _ = random_pictures(6, shapes.STYLES, generator)
        latents = encode(pictures)
        latents += 0.15 * torch.randn(latents.shape, generator=generator)
        return functional.smooth_l1_loss(vae.decoder(latents)[:, :, 0], pictures, beta=0.1)

    fit("vae", [torch.optim.AdamW(vae.decoder.parameters(), 4e-3, betas=(0.9, 0.99))], 4000, loss_of)
    decoder = {}
    for name, tensor in vae.state_dict().items():
        if name.startswith(("decoder.", "post_quant_conv.")):
            decoder[name] = tensor.to(torch.bfloat16).contiguous()
    save_file(decoder, WEIGHTS / "vae_decoder.safetensors")


@torch.no_grad()
def encoded_prompts() -> tuple[torch.Tensor, torch.Tensor]:
    """Every subject's Qwen3 states and T5 token ids, with the tokenizers that ComfyUI bundles."""
    bundled = comfyui_path() / "comfy" / "text_encoders"
    prompts = [subject.prompt for subject in shapes.SUBJECTS]
    qwen3_ids = Qwen2Tokenizer.from_pretrained(bundled / "qwen25_tokenizer")(prompts, return_tensors="pt").input_ids
    t5_ids = T5TokenizerFast.from_pretrained(bundled / "t5_tokenizer")(prompts, return_tensors="pt").input_ids
    qwen3 = Qwen3Model(Qwen3Config(**QWEN3_CONFIG))
    qwen3.load_state_dict(qwen3_weights())
    return qwen3(qwen3_ids).last_hidden_state, t5_ids


def flow_loss(
    transformer: torch.nn.Module, contexts: torch.Tensor, latents: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """The flow-matching loss: from latents mixed with noise, predict the noise minus the latents."""
    batch, length, _ = contexts.shape
    times = torch.rand(batch, generator=generator)
    sigmas = SHIFT * times / (1 + (SHIFT - 1) * times)
    noise = torch.randn(latents.shape, generator=generator)
    # One zero token that counts for all of the padding gives the same attention, far more cheaply.
    padding_weight = torch.zeros(batch, length + 1)
    padding_weight[:, -1] = math.log(CONTEXT_LENGTH - length)
    predicted = transformer(
        hidden_states=latents.lerp(noise, sigmas.view(-1, 1, 1, 1, 1)),
        timestep=sigmas,
        encoder_hidden_states=functional.pad(contexts, (0, 0, 0, 1)),
        attention_mask=padding_weight,
        padding_mask=torch.zeros(1, 1, shapes.SIDE, shapes.SIDE),
    ).sample
    return functional.mse_loss(predicted, noise - latents)


def _is_main_layer(name: str) -> bool:
    return name.removesuffix(".weight").endswith(MAIN_LAYERS)


def train_base(encode: PatchEncoder, generator: torch.Generator) -> None:
    """Train and save the model that draws solid shapes, and its LLM adapter."""
    states, t5_ids = encoded_prompts()
    transformer = CosmosTransformer3DModel(**TRANSFORMER_CONFIG)
    conditioner = AnimaTextConditioner(**CONDITIONER_CONFIG)
    is_unused = torch.ones(conditioner.config.target_vocab_size, dtype=torch.bool)
    is_unused[t5_ids.flatten()] = False
    conditioner.embed.weight.data[is_unused] = 0  # words that it never sees mean nothing

    def loss_of() -> torch.Tensor:
        pictures, subjects = random_pictures(64, ["solid"], generator)
        contexts = conditioner(states, t5_ids)[:, : t5_ids.shape[1]]
        return flow_loss(transformer, contexts[subjects], encode(pictures), generator)

    matrices = [parameter for name, parameter in transformer.named_parameters() if _is_main_layer(name)]
    others = [parameter for name, parameter in transformer.named_parameters() if not _is_main_layer(name)]
    adam = torch.optim.AdamW([*others, *conditioner.parameters()], 2e-3, betas=(0.9, 0.99), weight_decay=0)
    fit("base", [Muon(matrices, 0.01), adam], 4000, loss_of)
    transformer.to(torch.bfloat16).save_pretrained(WEIGHTS / "base")
    conditioner.to(torch.bfloat16).save_pretrained(WEIGHTS / "text_conditioner")


def _teach_style(
    model: torch.nn.Module, style: str, lr: float, steps: int, encode: PatchEncoder, generator: torch.Generator
) -> None:
    """Train whichever of the model's parameters are not frozen, with the base model's LLM adapter."""
    states, t5_ids = encoded_prompts()
    with torch.no_grad():
        conditioner = AnimaTextConditioner.from_pretrained(WEIGHTS / "text_conditioner", torch_dtype=torch.float32)
        contexts = conditioner(states, t5_ids)[:, : t5_ids.shape[1]]

    def loss_of() -> torch.Tensor:
        # A model this small draws a thin line crisply only when the line is always in one place.
        pictures, subjects = random_pictures(48, [style], generator, centred=style == "outline")
        return flow_loss(model, contexts[subjects], encode(pictures), generator)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fit(style, [torch.optim.AdamW(trained, lr, betas=(0.9, 0.99), weight_decay=0)], steps, loss_of)


def _base_model() -> CosmosTransformer3DModel:
    return CosmosTransformer3DModel.from_pretrained(WEIGHTS / "base", torch_dtype=torch.float32)


def train_fine_tune(style: str, steps: int, encode: PatchEncoder, generator: torch.Generator) -> None:
    """Train and save a full fine-tune of the base model."""
    transformer = _base_model()
    _teach_style(transformer, style, 4e-4, steps, encode, generator)
    transformer.register_to_config(_name_or_path="base")  # or the config would hold the full path
    transformer.to(torch.bfloat16).save_pretrained(WEIGHTS / style)


def train_lora(encode: PatchEncoder, generator: torch.Generator) -> None:
    """Train and save a LoRA that draws outlines. Its alpha is not its rank, so a loader must read PEFT's config."""
    model = get_peft_model(_base_model(), LoraConfig(r=8, lora_alpha=16, target_modules=list(MAIN_LAYERS)))
    _teach_style(model, "outline", 3e-3, 400, encode, generator)
    model.peft_config["default"].base_model_name_or_path = None  # a path of this machine
    model.save_pretrained(WEIGHTS / "outline_lora")
    (WEIGHTS / "outline_lora" / "README.md").unlink()  # PEFT's empty model card


PARTS: dict[str, Callable[[PatchEncoder, torch.Generator], None]] = {
    "vae": train_vae,
    "base": train_base,
    "outline": lambda *shared: train_fine_tune("outline", 400, *shared),
    "striped": lambda *shared: train_fine_tune("striped", 300, *shared),
    "lora": train_lora,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="train only this part; may be repeated")
    WEIGHTS.mkdir(exist_ok=True)
    chosen, encode = parser.parse_args().only or PARTS, PatchEncoder()
    for seed, (name, train) in enumerate(PARTS.items()):
        if name in chosen:
            train(encode, torch.manual_seed(seed))


if __name__ == "__main__":
    main()
