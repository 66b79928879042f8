"""A model with its text encoder and VAE in one file, as the stock checkpoint loader wants it."""

import json

import pytest
import torch
from packaging.version import Version
from support.files import metadata_of, read
from support.random_models import BY_NAME, random_model, write
from support.shared_models import QWEN3_4B

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.safetensors", random_model("anima", vocabulary=8))


@pytest.mark.parametrize("precision", ["keep", "int8_convrot"])
def test_the_stock_checkpoint_loader_opens_and_samples_an_all_in_one_anima(precision, host):
    import comfy.sd

    from weightloom.loaders.families.qwen3 import size_config

    stack = host.stack("anima_stock.safetensors")
    parts = {
        "model": host.model("anima_stock.safetensors", precision, lora_stack=stack),
        "clip": host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision=precision, lora_stack=stack),
        "vae": host.ours("VAELoader", vae_name="wan.safetensors"),
    }
    path, _ = host.save("SaveCheckpoint", **parts)
    assert (path.parents[1].name, weightloom.inspect(path).components) == (
        "checkpoints",
        ["anima", "qwen3", "wan2.1_vae"],
    )
    # What CheckpointLoaderSimple calls, told of the small encoder's sizes.
    sizes = size_config(weightloom.open_checkpoint(path, component="text_encoder").sizes)
    model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(
        str(path), te_model_options={"qwen3_06b_model_config": sizes}
    )
    assert torch.equal(host.sample(model, steps=1), host.sample(parts["model"], steps=1))
    assert torch.equal(host.encode(clip)[0], host.encode(parts["clip"])[0])
    latent = torch.randn(1, 16, 1, 2, 2)
    assert torch.equal(vae.decode(latent), parts["vae"].decode(latent))
    assert "Load Checkpoint" not in str(weightloom.inspect(path).warnings)


def test_a_save_says_when_the_stock_loaders_would_build_another_depth(host, tmp_path):
    import comfy.model_detection
    import comfyui_version

    tensors = random_model("anima", width=2048, depth=1, vocabulary=8)
    counts_blocks = Version(comfyui_version.__version__) >= Version("0.33")
    assert comfy.model_detection.detect_unet_config(tensors, "")["num_blocks"] == (1 if counts_blocks else 28)
    model, folder = write(tmp_path / "pruned.safetensors", tensors), host.base / "models"
    parts = {"text_encoder": folder / "text_encoders/qwen3_small.safetensors", "vae": folder / "vae/wan.safetensors"}
    said = "every Anima to have 28 blocks. This one has 1,"
    assert said in str(weightloom.convert(model, "all.safetensors", **parts).warnings)
    assert said in str(weightloom.convert(model, "alone.safetensors").notes)
    assert BY_NAME["anima"].stock_trouble(BY_NAME["anima"].published[0]) is None


def test_an_all_in_one_z_image_has_the_hosts_names_and_a_repack_is_warned_of(host, tmp_path):
    import comfy.supported_models

    models = {"z_image": {}, "qwen3": QWEN3_4B | {"vocabulary": 8}, "flux_vae": {}}
    tensors = {family: random_model(family, **sizes) for family, sizes in models.items()}
    model, encoder, vae = (str(write(tmp_path / f"{name}.safetensors", one)) for name, one in tensors.items())
    assert run(["convert", model, "--text-encoder", encoder, "--vae", vae, "-o", "all.safetensors"]) == 0
    config = comfy.supported_models.ZImage({})
    expected = config.process_unet_state_dict_for_saving(dict(tensors["z_image"]))
    expected |= config.process_clip_state_dict_for_saving(
        {f"qwen3_4b.transformer.model.{n}": t for n, t in tensors["qwen3"].items()}
    )
    expected |= config.process_vae_state_dict_for_saving(dict(tensors["flux_vae"]))
    assert read("all.safetensors").keys() == expected.keys()
    weightloom.rebuild("all.safetensors", "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "all.safetensors").read_bytes()
    assert json.loads(metadata_of("all.safetensors")["weightloom.recipe"])["vae"]["source"] == "flux_vae.safetensors"

    with pytest.raises(WeightloomError, match=r"is for Z-Image, but .* is Anima, which needs Qwen3-0\.6B"):
        weightloom.convert("a.safetensors", "o.safetensors", text_encoder=encoder, vae=vae)
    report = weightloom.repack([weightloom.Part(model, "transformer"), weightloom.Part(vae, "vae")], "o.safetensors")
    assert "Load Checkpoint will not find its Z-Image" in report.warnings[0]
    assert report.warnings[0] in weightloom.inspect("o.safetensors").warnings
