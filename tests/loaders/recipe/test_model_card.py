"""Whose model a file says it is."""

import base64
import io

import pytest
import torch
from PIL import Image
from support.files import metadata_of
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

PICTURE = "data:image/gif;base64,R0lGODdhAQABAIAAAAAAAAAAACwAAAAAAQABAAAIBAABBAQAOw=="


def header(name):
    fields = {"title": f"Model {name}", "author": f"Maker {name}", "thumbnail": PICTURE, "description": "Theirs"}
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


def thumbnail_from(path):
    weightloom.convert("a.safetensors", "o.safetensors", metadata={"thumbnail": path})
    return Image.open(io.BytesIO(base64.b64decode(spec_of("o.safetensors")["thumbnail"].partition(",")[2])))


@pytest.mark.parametrize("name", ["grey.png", "grey.tiff"])
def test_a_16_bit_grey_thumbnail_keeps_its_grey(name):
    Image.new("I;16", (8, 8), 257 * 100).save(name)
    assert thumbnail_from(name).getpixel((0, 0)) == (100, 100, 100)


ORIENTATION = b"\x01\x12\x00\x03\x00\x00\x00\x01\x00\x06\x00\x00"
TEXT_FOR_A_NUMBER = b"\x01\x1a\x00\x02\x00\x00\x00\x03ab\x00\x00"


@pytest.mark.parametrize(
    "exif", [b"not EXIF at all", b"MM\x00*\x00\x00\x00\x08\x00\x02" + ORIENTATION + TEXT_FOR_A_NUMBER]
)
def test_a_thumbnail_with_damaged_exif_is_still_a_picture(exif):
    Image.new("RGB", (8, 8), "blue").save("odd.png", exif=b"Exif\x00\x00" + exif + bytes(4))
    assert thumbnail_from("odd.png").getpixel((0, 0))[2] > 250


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
