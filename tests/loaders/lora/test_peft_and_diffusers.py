"""Files written by the real PEFT and diffusers merge to what those packages make of them."""

import diffusers
import peft
import pytest
import torch
from support import oracles
from support.files import assert_same
from support.merging import merged
from support.random_models import random_model

pytestmark = pytest.mark.usefixtures("small_chunks")

Z_IMAGE = random_model("z_image", dtype=torch.float32, time_width=1024, depth=1)
ANIMA = random_model("anima", dtype=torch.float32)
PATTERNS = {
    "rank_pattern": {"to_k": 2, "^layers.0.feed_forward.w2": 8},
    "alpha_pattern": {r"layers\.0\.attention\.to_v": 20},
}
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "w2"]


def z_image():
    return oracles.filled(oracles.z_image_transformer(layers=1), oracles.z_image_in_diffusers(Z_IMAGE))


def train(parameters):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.1 * torch.randn_like(parameter)


def trainable(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=4, lora_alpha=1, target_modules=TARGETS, **PATTERNS),
        peft.LoraConfig(r=4, lora_alpha=6, target_modules=TARGETS, use_rslora=True, **PATTERNS),
        peft.LoraConfig(r=4, lora_alpha=6, target_modules=TARGETS, use_dora=True),
        peft.LoraConfig(r=4, lora_alpha=6, target_modules=["cap_embedder.1"], lora_bias=True),
        peft.LoHaConfig(r=4, alpha=6, target_modules=TARGETS),
        peft.LoKrConfig(r=2, alpha=6, target_modules=TARGETS),
        peft.LoKrConfig(r=2, alpha=6, target_modules=TARGETS, decompose_both=True, alpha_pattern={"to_k": 1}),
        peft.LoKrConfig(r=64, alpha=16, target_modules=TARGETS),
    ],
    ids=["patterns", "rslora", "dora", "bias", "loha", "lokr", "lokr of two products", "full lokr"],
)
def test_peft(config, tmp_path):
    model = peft.get_peft_model(z_image(), config)
    train(trainable(model))
    model.save_pretrained(tmp_path / "adapter")
    ours, _ = merged(tmp_path, Z_IMAGE, tmp_path / "adapter")
    assert_same(oracles.z_image_in_diffusers(ours), model.merge_and_unload().state_dict(), 1e-4)
    assert max(float((ours[name] - tensor).abs().max()) for name, tensor in Z_IMAGE.items()) > 0.01


def fused(module):
    module.fuse_lora()
    module.unload_lora()
    return module.state_dict()


@pytest.mark.parametrize("through", ["pipeline", "model"])
def test_diffusers_z_image(through, tmp_path):
    model, config = z_image(), peft.LoraConfig(r=16, lora_alpha=4, target_modules=TARGETS, **PATTERNS)
    model.add_adapter(config)
    train(trainable(model))
    if through == "model":
        model.save_lora_adapter(tmp_path / "adapter")
    else:
        layers = peft.get_peft_model_state_dict(model)
        diffusers.ZImagePipeline.save_lora_weights(
            tmp_path / "adapter", layers, transformer_lora_adapter_metadata=config.to_dict()
        )
    assert_same(oracles.z_image_in_diffusers(merged(tmp_path, Z_IMAGE, tmp_path / "adapter")[0]), fused(model), 1e-4)


@pytest.mark.parametrize("part", [0, 1], ids=["transformer", "conditioner"])
def test_diffusers_anima(part, tmp_path):
    expected = list(oracles.anima_in_diffusers(ANIMA))
    model = oracles.filled((oracles.anima_transformer, oracles.anima_conditioner)[part](), expected[part])
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=10, target_modules="all-linear"))
    train(trainable(model))
    model.save_lora_adapter(tmp_path / "adapter")
    expected[part] = fused(model)
    for ours, theirs in zip(
        oracles.anima_in_diffusers(merged(tmp_path, ANIMA, tmp_path / "adapter")[0]), expected, strict=True
    ):
        assert_same(ours, theirs, 1e-4)
