"""Whose model a file says it is, and all-in-one checkpoints."""

import base64
import io
import json

import pytest
import torch
from packaging.version import Version
from PIL import Image
from support.files import metadata_of, read
from support.random_models import BY_NAME, main_layers, random_lora, random_model, write
from support.shared_models import QWEN3_4B

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run


def header(name):
    fields = {"title": f"Model {name}", "author": f"Maker {name}", "thumbnail": "data:x", "description": "Theirs"}
    fields |= {"license": f"Licence {name}", "trigger_phrase": f"style, {name}", "resolution": "1024x1024"}
    return {f"modelspec.{key}": value for key, value in fields.items()}


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write(tmp_path / f"{name}.safetensors", random_model("anima", seed=seed, vocabulary=8), "", header(name))
    write(tmp_path / "l.safetensors", random_lora(main_layers("anima")), "", header("l"))


def spec_of(path):
    return {key[10:]: value for key, value in weightloom.inspect(path).metadata.items() if key.startswith("modelspec.")}


@pytest.mark.parametrize(
    ("arguments", "sources"),
    [
        (["convert", "a.safetensors"], "a"),
        (["convert", "a.safetensors", "--lora", "l.safetensors"], "al"),
        (["merge", "a.safetensors", "b.safetensors", "--lora", "l.safetensors"], "abl"),
    ],
)
def test_only_a_mere_conversion_keeps_its_identity(arguments, sources):
    assert run([*arguments, "-o", "o.safetensors", "--precision", "int8"]) == 0
    spec, recipe = spec_of("o.safetensors"), metadata_of("o.safetensors")["weightloom.recipe"]
    assert [key in spec for key in ("title", "author", "thumbnail", "description")] == [sources == "a"] * 4
    assert spec["license"] == "; ".join(f"Licence {name}" for name in sources)
    assert (spec["trigger_phrase"], spec["resolution"]) == (", ".join(["style", *sources]), "1024x1024")
    assert all(f'"credit":{{"title":"Model {name}","author":"Maker {name}"}}' in recipe for name in sources)


@pytest.mark.parametrize(
    ("arguments", "out"),
    [
        (["convert", "a.safetensors", "--precision", "q8_0"], "o.gguf"),
        (["merge", "a.safetensors", "b.safetensors", "--method", "average"], "o.safetensors"),
        (["extract", "b.safetensors", "a.safetensors"], "o.safetensors"),
        (["lora", "l.safetensors"], "o.safetensors"),
        (["repack", "a.safetensors"], "o.safetensors"),
    ],
)
def test_every_command_that_writes_takes_a_card(arguments, out):
    Image.new("RGBA", (3000, 1500), "red").save("my picture é.png")
    title = '<b>"Mine"</b> = 日本語\nline'
    fields = (f"title={title}", "license=My terms", "trigger_phrase=mine", "thumbnail=my picture é.png", "homepage=x")
    assert run([*arguments, "-o", out, *(word for field in fields for word in ("--meta", field))]) == 0
    spec = spec_of(out)
    assert (spec["title"], weightloom.inspect(out).metadata["homepage"]) == (title, "x")
    assert spec["license"].startswith("My terms; Licence ") and spec["trigger_phrase"].startswith("mine, style")
    picture = Image.open(io.BytesIO(base64.b64decode(spec["thumbnail"].removeprefix("data:image/jpeg;base64,"))))
    assert picture.size == (512, 256) and picture.getpixel((9, 9))[0] > 250
    assert "intact" in weightloom.verify(out).summary


@pytest.mark.parametrize(
    "metadata",
    [
        {"weightloom.recipe": "{}"},
        {"Format": "x"},
        {"modelspec.hash_sha256": "0"},
        {"config": "{}"},
        {"thumbnail": "a.safetensors"},
        {"title": "x" * 200_000},
    ],
    ids=lambda metadata: next(iter(metadata)),
)
def test_a_card_cannot_set_our_fields_or_hold_just_anything(metadata):
    with pytest.raises(WeightloomError, match=r"not a field that you can set|as a picture|over the limit"):
        weightloom.convert("a.safetensors", "o.safetensors", metadata=metadata)


def test_the_card_node(host):
    texts = {"title": " Mine ", "author": "", "description": "Two\nlines", "license": "", "trigger_phrase": ""}
    card = host.ours("ModelCard", thumbnail=torch.ones(2, 600, 1200, 3), **texts)
    merged = host.ours(
        "Merge",
        model_a=host.model("anima.safetensors"),
        model_b=host.model("anima_b.safetensors"),
        method="blend",
        ratio=0.5,
    )
    assert "title" not in spec_of(host.save(model=merged)[0])
    spec = spec_of(host.save(model=merged, card=card)[0])
    assert (spec["title"], spec["description"], spec["license"]) == ("Mine", "Two\nlines", "Test Licence 1.0")
    assert spec["thumbnail"].startswith("data:image/jpeg") and "author" not in spec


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
    parts = {"text_encoder": folder / "text_encoders/qwen3.safetensors", "vae": folder / "vae/wan.safetensors"}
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
