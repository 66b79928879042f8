"""What a new LoRA's header says, which is what model managers list it by."""

import json

import pytest
import torch
from support.files import metadata_of
from support.random_models import main_layers, random_lora, random_model, write

import weightloom

TAGS = json.dumps({"set": {f"tag {number}": number for number in range(50)}})
STILL_TRUE = {
    "ss_base_model_version": "anima",
    "modelspec.architecture": "anima-preview/lora",
    "modelspec.title": "Ink",
    "modelspec.author": "Someone",
    "ss_tag_frequency": TAGS,
    "ss_steps": "2000",
    "ss_network_module": "networks.lora_anima",
}
OF_THE_OLD_FILE = {"sshs_model_hash": "abc", "ss_network_args": '{"rs_lora": true}', "workflow": "{}"}


def base_model_of(path):
    header = metadata_of(path)
    return header.get("ss_base_model_version"), header.get("modelspec.architecture")


@pytest.mark.parametrize(("options", "rank"), [({"rank": 2}, "2"), ({"max_size": 25_000}, "Dynamic")], ids=str)
def test_with_keep_training_one_lora_keeps_all_that_is_still_true(options, rank, tmp_path):
    old = (
        STILL_TRUE | OF_THE_OLD_FILE | {"ss_network_dim": "4", "ss_network_alpha": "2", "modelspec.hash_sha256": "0x1"}
    )
    source = write(tmp_path / "in.safetensors", random_lora(main_layers("anima")), metadata=old)
    report = weightloom.save_lora(
        [source], out := tmp_path / "out.safetensors", names="kohya", keep_training=True, **options
    )
    header = metadata_of(out)
    assert STILL_TRUE.items() <= header.items()
    assert (header["ss_network_dim"], header["ss_network_alpha"]) == (rank, rank)
    assert header["modelspec.hash_sha256"] == "0x" + header["weightloom.sha256"]
    for key in OF_THE_OLD_FILE:
        assert key not in header and key in str(report)


def test_a_peft_config_is_not_kept_since_its_scale_is_in_the_new_weights(tmp_path):
    module = "transformer.transformer_blocks.0.attn1.to_q"
    pair = {f"{module}.lora_A.weight": torch.ones(4, 64), f"{module}.lora_B.weight": torch.ones(64, 4)}
    config = {"lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.lora_alpha": 12})}
    weightloom.save_lora(
        [write(tmp_path / "in.safetensors", pair, metadata=config)], out := tmp_path / "out.safetensors"
    )
    assert "lora_adapter_metadata" not in metadata_of(out)


@pytest.mark.parametrize(
    ("family", "stated"), [("anima", ("anima", "anima-preview/lora")), ("z_image", ("z_image", "Z-Image/lora"))]
)
def test_an_extraction_and_a_combination_state_their_base_model(family, stated, tmp_path):
    models = [write(tmp_path / f"m{seed}.safetensors", random_model(family, seed=seed, depth=1)) for seed in (0, 1)]
    loras = [write(tmp_path / f"l{seed}.safetensors", random_lora(main_layers(family), seed=seed)) for seed in (0, 1)]
    weightloom.extract_lora(*models, extracted := tmp_path / "extracted.safetensors", rank=1)
    weightloom.save_lora(loras, combined := tmp_path / "combined.safetensors")
    assert base_model_of(extracted) == base_model_of(combined) == stated


@pytest.mark.parametrize(
    ("layer", "headers", "stated"),
    [
        ("middle_block.1.transformer_blocks.1.attn1.to_q", [{}, {}], "sdxl_base_v1-0"),
        ("double_blocks.0.img_mod.lin", [{}, {}], "flux1"),
        ("double_blocks.0.img_attn.qkv", [{}, {}], None),  # which several models have
        ("double_blocks.0.img_attn.qkv", [{"ss_base_model_version": "chroma"}, {}], "chroma"),
        ("double_blocks.0.img_attn.qkv", [{"ss_base_model_version": name} for name in ("chroma", "flux1")], None),
    ],
)
def test_another_model_is_stated_only_where_the_inputs_show_it(layer, headers, stated, tmp_path):
    lora = random_lora({layer: (8, 8)})
    loras = [write(tmp_path / f"{at}.safetensors", lora, metadata=header) for at, header in enumerate(headers)]
    weightloom.save_lora(loras, out := tmp_path / "out.safetensors")
    assert base_model_of(out)[0] == stated
