"""A recipe says all that made a file, and builds it again."""

import hashlib
import json
import re
from collections import Counter

import pytest
import torch
from support.files import DATA, assert_same, metadata_of, read
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import Lora, Report, WeightloomError
from weightloom.loaders.building.build import build
from weightloom.loaders.cli import run
from weightloom.loaders.core.weights import InMemory
from weightloom.loaders.files.output import Output
from weightloom.loaders.files.stored import FileWeight
from weightloom.loaders.jobs import api
from weightloom.loaders.quant.codecs import WRITABLE
from weightloom.loaders.quant.precision import Precision
from weightloom.loaders.quant.rounding import Rounder
from weightloom.loaders.recipe.tree import FromFile, Merged
from weightloom.loaders.sinks.options import ModelFormat, SaveOptions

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
    """From sources that have been moved and renamed."""
    (elsewhere := folder / "elsewhere/deeper").mkdir(parents=True, exist_ok=True)
    for name in ("a", "b", "l", "both"):
        (folder / f"{name}.safetensors").rename(elsewhere / f"renamed é {name}.safetensors")
    report = weightloom.rebuild(
        path, out := folder / f"again{path.suffix.replace('json', 'safetensors')}", search=[elsewhere.parent]
    )
    assert ("exactly those that" in str(report.notes)) == (path.suffix != ".json")
    return out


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
    "dare": lambda out: weightloom.merge_many(
        ["b.safetensors", "a.safetensors"],
        out,
        method="dare",
        base="a.safetensors",
        seed=2**60 + 1,
        weights="2,1",
        loras=[LORA],
        metadata={"title": "Mine", "license": "A; B"},
    ),
    "a stack": lambda out: weightloom.save_lora([LORA], out, rank=2, model="a.safetensors"),
    "kohya's names": lambda out: weightloom.save_lora([LORA], out, max_size="20kB", names="kohya"),
    "an extraction": lambda out: weightloom.extract_lora("b.safetensors", "a.safetensors", out, max_size="200kB"),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_saved_recipe_builds_the_same_bytes(job, tmp_path):
    JOBS[job](out := tmp_path / "out.safetensors")
    assert built_again(out, tmp_path).read_bytes() == out.read_bytes()


def test_a_recipe_as_text_gives_the_same_bytes_and_can_be_edited_or_rounded_otherwise(tmp_path):
    JOBS["dare"](out := tmp_path / "out.safetensors")
    recipe = recipe_of(out)
    assert len(json.dumps(recipe)) < 1500
    weightloom.merge_many(["b.safetensors", "a.safetensors"], "direct.gguf", weights=[1, 3], precision="q8_0")
    edited = recipe | {"model": {"merge": "average", "weights": [1, "3"], "models": recipe["model"]["models"]}}
    (tmp_path / "edited.json").write_text(json.dumps(edited, indent=4).replace("\n", "\r\n"), "utf-16")
    assert run(["rebuild", "edited.json", "-o", "edited.gguf", "--precision", "q8_0"]) == 0
    direct, rebuilt = (weightloom.inspect(f"{name}.gguf") for name in ("direct", "edited"))
    assert (rebuilt.metadata["weightloom.proof"], rebuilt.recipe["precision"]) == (
        direct.metadata["weightloom.proof"],
        "q8_0",
    )
    (tmp_path / "recipe.json").write_text(json.dumps(recipe, indent=2), "utf-8-sig")
    assert built_again(tmp_path / "recipe.json", tmp_path).read_bytes() == out.read_bytes()


def test_missing_sources_are_listed_and_a_name_in_a_recipe_leads_nowhere(tmp_path):
    JOBS["merge"](out := tmp_path / "out.safetensors")
    recipe = recipe_of(out)
    recipe["model"]["a"]["source"] = recipe["model"]["a"]["files"][0]["name"] = str(tmp_path / "a.safetensors")
    (shared := tmp_path / "shared").mkdir()
    (shared / "recipe.json").write_text(json.dumps(recipe | {"card": {"Thumbnail": str(out)}}))
    hashes = [hashlib.sha256((tmp_path / f"{name}.safetensors").read_bytes()).hexdigest() for name in "ab"]
    with pytest.raises(WeightloomError, match=f"lack 2 sources.*{hashes[0]}.*b.safetensors .SHA-256 {hashes[1]}"):
        weightloom.rebuild(shared / "recipe.json", "again.safetensors")
    weightloom.rebuild(shared / "recipe.json", "again.safetensors", search=tmp_path)
    with pytest.raises(WeightloomError, match="one of this job's inputs"):
        weightloom.rebuild(out, "a.safetensors", force=True)


def test_a_lora_that_has_lost_its_config_is_not_rebuilt_at_another_strength(tmp_path):
    pair = {
        f"base_model.model.{MLP[:-7]}.lora_{side}.weight": torch.ones(shape)
        for side, shape in (("A", (2, 64)), ("B", (256, 2)))
    }
    lora = write(tmp_path / "peft/adapter_model.safetensors", pair)
    (config := lora.with_name("adapter_config.json")).write_text('{"r": 2, "lora_alpha": 8}')
    weightloom.convert("a.safetensors", "out.safetensors", loras=[lora])
    config.write_text('{"r": 2, "lora_alpha": 2}')
    with pytest.raises(WeightloomError, match="is not a file that it was made with"):
        weightloom.rebuild("out.safetensors", "again.safetensors")
    config.unlink()
    with pytest.raises(WeightloomError, match=r"needs adapter_config\.json .* beside its source"):
        weightloom.rebuild("out.safetensors", "again.safetensors")


def test_a_version_1_recipe_is_rebuilt(tmp_path):
    JOBS["merge"](out := tmp_path / "out.safetensors")
    text = re.sub(r',"bytes":\d+', "", metadata_of(out)["weightloom.recipe"])  # which that version did not record
    (tmp_path / "old.json").write_text(json.dumps(json.loads(text) | {"format_version": 1}))
    assert_same(read(built_again(tmp_path / "old.json", tmp_path)), read(out))
    with pytest.raises(WeightloomError, match=r"lack \d sources? of this recipe"):
        weightloom.rebuild(DATA / "format_1.safetensors", "v1.safetensors", search=tmp_path)


def test_inspect_shows_a_recipe_as_a_tree():
    JOBS["dare"]("out.safetensors")
    weightloom.convert("out.safetensors", "fp8.safetensors", precision="fp8_scaled")
    lines = str(weightloom.inspect("fp8.safetensors").as_report()).splitlines()
    start = lines.index("Recipe: family anima, precision fp8_scaled, layout native")
    assert [line.partition(",")[0] for line in lines[start + 1 : start + 8]] == [
        "  model: out.safetensors",
        "    made from: family anima",
        "      model: merge by dare",
        "        model: b.safetensors",
        "        model: a.safetensors",
        "        base: a.safetensors",
        "        LoRA: l.safetensors",
    ]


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
    api.write_model(recipe, Output(out := tmp_path / "out.safetensors"), ModelFormat(Precision("fp32")), SaveOptions())
    assert set(reads.values()) == {1}
    assert_same(
        read(out, "net."), {name: t.double().lerp(OTHER[name].double(), 0.25) for name, t in ANIMA.items()}, 1e-6
    )
    assert len(metadata_of(out)["weightloom.recipe"]) < 5000
    for _ in range(30):
        recipe = Merged("blend", (recipe, recipe), 0.5)
    with pytest.raises(WeightloomError, match="64 deep at most"):
        build(recipe, Report())
    assert built_again(out, tmp_path).read_bytes() == out.read_bytes()


@pytest.mark.parametrize("codec", WRITABLE.values(), ids=list(WRITABLE))
def test_reading_a_freshly_quantised_weight_makes_one_pass_over_its_source(codec, small_chunks):
    class Counting(InMemory):
        rows_read = 0

        def raw(self, start, stop):
            self.rows_read += stop - start
            return super().raw(start, stop)

    source = Counting(torch.randn(2048, 256))
    assert len(list(source.spans())) == 22
    encoded = Rounder("model", "cpu", Report()).quantise(MLP, source, codec, codec.quant(256 * codec.always_rotated))
    size = sum(part.read().nbytes for part in encoded.parts(MLP).values())
    assert source.rows_read == 2048
    assert 8 * size / source.numel == pytest.approx(codec.bits, abs=0.15)


def rebuild_edited(job, edit, tmp_path):
    JOBS[job]("out.safetensors")
    recipe = recipe_of("out.safetensors")
    edit(recipe)
    (tmp_path / "edited.json").write_text(json.dumps(recipe))
    weightloom.rebuild("edited.json", "again.safetensors")


def model_with(**fields):
    return lambda recipe: recipe["model"].update(fields)


REFUSED_EDITS = {
    "other nodes' patches, which cannot be repeated": ("prefix", model_with(weights_patched_by_other_nodes=3)),
    "edits in place, which cannot be repeated": ("prefix", model_with(weights_edited_in_place=1)),
    "model.files is 5. Use a list": ("prefix", model_with(files=5)),
    "model.same_as is 9, but no earlier": ("prefix", lambda recipe: recipe.update(model={"same_as": 9})),
    "model.loras[0].files is missing": ("prefix", model_with(loras=[{}])),
    "model.loras[0] is a.safetensors. Use fields": ("prefix", model_with(loras=["a.safetensors"])),
    "model.strength is not a field of a model's file": ("prefix", model_with(strength=0.5)),
    "model.weights is not a field of a merge by blend": ("dare", model_with(merge="blend", ratio=0.3)),
    "model.ratio is not a field of a merge by dare": ("dare", model_with(ratio=0.3)),
    "model.density is not a field of a merge by average": ("dare", model_with(merge="average")),
    "model.c is not a field of a merge by blend": ("merge", model_with(merge="blend")),
    "ratoi is not a field of a merge by add_difference. Did you mean ratio?": ("merge", model_with(ratoi=0.3)),
    "model.ratio has True. Use a number": ("merge", model_with(ratio=True)),
    "model.ratio is missing": ("merge", lambda recipe: recipe["model"].pop("ratio")),
    "model.merge is missing": ("merge", lambda recipe: recipe["model"].pop("merge")),
    "model.merge is mix, which is no method": ("merge", model_with(merge="mix")),
    "model.loras[1].strenght is not": ("LoRAs", lambda recipe: recipe["model"]["loras"][1].update(strenght=1)),
    "ratio is not a field of a model's recipe": ("merge", lambda recipe: recipe.update(ratio=0.3)),
    "convrot does nothing with precision bf16": (
        "prefix",
        lambda recipe: recipe.update(precision="bf16", convrot=True),
    ),
    "family is z_image, but its sources are anima": ("prefix", lambda recipe: recipe.update(family="z_image")),
    "precision is not a field of this LoRA's recipe": ("a stack", lambda recipe: recipe.update(precision="fp16")),
    "extract[0].base is missing": ("an extraction", lambda recipe: recipe["extract"][0].pop("base")),
}


@pytest.mark.parametrize("message", REFUSED_EDITS)
def test_a_recipe_that_cannot_be_obeyed_is_refused_by_the_field(message, tmp_path):
    with pytest.raises(WeightloomError, match=re.escape(message)):
        rebuild_edited(*REFUSED_EDITS[message], tmp_path)
    assert not (tmp_path / "again.safetensors").exists()


def nudged(tensors, name):
    """With one value a rounding step away."""
    changed = tensors[name].clone()
    changed.view(torch.int16)[0, 0] += 1
    return tensors | {name: changed}


def with_signs_turned(tensors):
    """The same products, as another device's SVD may give them."""
    return {name: -tensor if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}


DIFFERENCES = {
    "one last bit": ("prefix", lambda tensors: nudged(tensors, MLP), "no more than rounding"),
    "a LoRA's signs": ("a stack", with_signs_turned, "no more than rounding"),
    "one weight": ("prefix", lambda tensors: tensors | {MLP: tensors[MLP] / 1.06}, f"{MLP} differs by 6.0"),
    "a LoRA's size": (
        "a stack",
        lambda tensors: {name: t * 0.9 for name, t in tensors.items()},
        "more than rounding ex",
    ),
    "a name": ("prefix", lambda tensors: tensors | {"extra": torch.ones(1)}, "only one of the two has extra"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_rounding_is_blamed_only_for_a_difference_that_it_can_explain(difference, tmp_path):
    job, change, message = DIFFERENCES[difference]
    JOBS[job](out := tmp_path / "out.safetensors")
    header = metadata_of(out) | {"weightloom.sha256": "1" * 64}
    write(original := tmp_path / "original.safetensors", change(read(out)), metadata=header)
    warning = weightloom.rebuild(original, "again.safetensors").warnings[-1]
    assert message in warning
    assert ("--device" in warning) == (message == "no more than rounding")
