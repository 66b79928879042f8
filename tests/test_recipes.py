"""A recipe says all that made a file, and builds it again."""

import hashlib
import json
from collections import Counter

import pytest
import torch
from random_models import main_layers, random_lora, random_model, write
from support.files import assert_same, metadata_of, read

import weightloom
from weightloom import Lora, Report, WeightloomError
from weightloom.loaders.building.build import build
from weightloom.loaders.core.weights import InMemory
from weightloom.loaders.files.output import Output
from weightloom.loaders.files.stored import FileWeight
from weightloom.loaders.jobs import api
from weightloom.loaders.quant.codecs import WRITABLE
from weightloom.loaders.quant.precision import Precision
from weightloom.loaders.quant.rounding import Rounder
from weightloom.loaders.recipe.as_json import from_json
from weightloom.loaders.recipe.tree import FromFile, Merged
from weightloom.loaders.sinks.save import SaveOptions

ANIMA, OTHER = (random_model("anima", seed=seed, vocabulary=16) for seed in (0, 1))
MLP = "blocks.0.mlp.layer1.weight"


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.safetensors", ANIMA)
    write(tmp_path / "b.safetensors", OTHER)
    write(tmp_path / "l.safetensors", random_lora(main_layers("anima")) | random_lora({"nowhere": (2, 2)}))
    vae = {f"vae.{name}": tensor for name, tensor in random_model("wan2.1_vae").items()}
    write(tmp_path / "both.safetensors", {f"net.{name}": tensor for name, tensor in ANIMA.items()} | vae)


def recipe_of(path):
    return json.loads(metadata_of(path)["weightloom.recipe"])


def built_again(path, folder):
    by_hash = {hashlib.sha256(file.read_bytes()).hexdigest(): file for file in folder.glob("*.safetensors")}
    saved = from_json(recipe_of(path), lambda name, files: by_hash[files[0]["sha256"]])
    api.write(
        saved.model, Output(folder / "again.safetensors"), SaveOptions(saved.precision, saved.layout, saved.prefix)
    )
    return folder / "again.safetensors"


LORA = Lora("l.safetensors", 0.7, block_weights="0=0.5", allow_unmatched=True)
JOBS = {
    "prefix": lambda out: weightloom.convert("a.safetensors", out, prefix="none"),
    "LoRAs": lambda out: weightloom.convert(
        "a.safetensors", out, loras=[LORA, LORA], precision="int8", convrot=True, keep_layers="1"
    ),
    "adapter": lambda out: weightloom.convert("a.safetensors", out, llm_adapter="b.safetensors"),
    "component": lambda out: weightloom.convert("both.safetensors", out, component="vae"),
    "merge": lambda out: weightloom.merge(
        "a.safetensors", "b.safetensors", "a.safetensors", out=out, method="add_difference", block_ratios="0=2"
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_saved_recipe_builds_the_same_bytes(job, tmp_path):
    JOBS[job](out := tmp_path / "out.safetensors")
    assert built_again(out, tmp_path).read_bytes() == out.read_bytes()


def test_quantising_a_merge_remembers_the_merge_for_four_saves():
    weightloom.merge("a.safetensors", "b.safetensors", out="0.safetensors", ratio=0.3)
    for step in range(1, 6):
        weightloom.convert(f"{step - 1}.safetensors", f"{step}.safetensors", precision="fp8_scaled")
    assert recipe_of("1.safetensors")["model"]["made_from"] == recipe_of("0.safetensors")
    assert ['"ratio": 0.3' in json.dumps(recipe_of(f"{step}.safetensors")) for step in (4, 5)] == [True, False]
    assert "left out" in json.dumps(recipe_of("5.safetensors"))


def test_a_merge_that_is_used_twice_at_every_level_is_computed_and_written_once(tmp_path, monkeypatch, small_chunks):
    recipe = Merged("blend", (FromFile("a.safetensors"), FromFile("b.safetensors")), 0.25)
    for _ in range(40):
        recipe = Merged("blend", (recipe, recipe), 0.5)
    reads, real = Counter(), FileWeight.raw
    monkeypatch.setattr(FileWeight, "raw", lambda self, *rows: reads.update([(self, rows)]) or real(self, *rows))
    api.write(recipe, Output(out := tmp_path / "out.safetensors"), SaveOptions(Precision("fp32")))
    assert set(reads.values()) == {1}
    assert_same(
        read(out, "net."), {name: t.double().lerp(OTHER[name].double(), 0.25) for name, t in ANIMA.items()}, 1e-6
    )
    assert len(metadata_of(out)["weightloom.recipe"]) < 5000
    assert built_again(out, tmp_path).read_bytes() == out.read_bytes()
    for _ in range(30):
        recipe = Merged("blend", (recipe, recipe), 0.5)
    with pytest.raises(WeightloomError, match="64 deep at most"):
        build(recipe, Report())


@pytest.mark.parametrize("codec", WRITABLE.values(), ids=list(WRITABLE))
def test_reading_a_freshly_quantised_weight_makes_one_pass_over_its_source(codec, small_chunks):
    class Counting(InMemory):
        rows_read = 0

        def raw(self, start, stop):
            self.rows_read += stop - start
            return super().raw(start, stop)

    source = Counting(torch.randn(2000, 250))
    assert len(list(source.spans())) == 20
    encoded = Rounder("model", "cpu", Report()).quantise(MLP, source, codec, codec.quant(0))
    data, scale, _ = (part.read() for part in encoded.parts(MLP).values())
    assert source.rows_read == 2000
    assert (data.float() * scale - source.tensor).norm() / source.tensor.norm() < 0.028


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights_patched_by_other_nodes": 3}, "other nodes' patches, which cannot be repeated"),
        ({"weights_edited_in_place": 1}, "edits in place, which cannot be repeated"),
        ({"files": 5}, "recipe is damaged"),
        ({"same_as": 9}, "recipe is damaged"),
        ({"loras": [{}]}, "recipe is damaged"),
    ],
)
def test_a_recipe_that_cannot_be_built_says_why(change, message, tmp_path):
    weightloom.convert("a.safetensors", "out.safetensors")
    recipe = recipe_of("out.safetensors")
    recipe["model"] |= change
    with pytest.raises(WeightloomError, match=message):
        build(from_json(recipe, lambda name, files: tmp_path / name).model, Report())
