"""Nothing is replaced or removed unless the user named it, and a verified result is never thrown away."""

import ast
import errno
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from environment import ROOT
from support.files import assert_same, read, with_kohya_lora, write_shards
from support.random_models import main_layers, random_lora, random_model, write
from support.shared_models import as_tensor, spiece_model

import weightloom
from weightloom import Part, WeightloomError
from weightloom.loaders.files import staging

ANIMA = random_model("anima", vocabulary=16)
TENSORS = {"a": torch.arange(6.0).reshape(2, 3) / 7, "b": torch.ones(2)}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in/anima.safetensors", ANIMA)


def test_only_one_module_replaces_or_removes_what_we_did_not_make():
    destructive = {"unlink", "rmtree", "rmdir", "rename", "removedirs", "truncate"}
    users = set()
    for path in [*ROOT.glob("loaders/**/*.py"), *ROOT.glob("nodes/*.py")]:
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        users |= {path.name for node in nodes if isinstance(node, ast.Attribute) and node.attr in destructive}
    assert users == {"output.py", "staging.py", "load_into.py", "shard_stream.py"}  # the last two rename tensors


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["mine.safetensors", "ae.safetensors"], "holds other models"),
        (["diffusion_pytorch_model.safetensors"], "no config.json"),
    ],
)
def test_comfyuis_vae_folder_is_not_a_component(names, cause, force, tmp_path):
    vae = write(tmp_path / "vae.safetensors", random_model("wan2.1_vae"))
    for name in names:
        write(tmp_path / "models/vae" / name, random_model("wan2.1_vae", seed=1))
    before = snapshot(tmp_path)
    with pytest.raises(WeightloomError, match=f"models/vae .*{cause}") as caught:
        weightloom.convert(vae, tmp_path / "models", layout="diffusers", force=force)
    assert ("--force" in str(caught.value), snapshot(tmp_path)) == (False, before)


def test_a_component_of_another_kind_is_not_replaced(tmp_path):
    weightloom.convert(write(tmp_path / "t5.safetensors", random_model("t5")), tmp_path / "out", layout="diffusers")
    qwen3 = write(tmp_path / "qwen3.safetensors", random_model("qwen3", vocabulary=16))
    with pytest.raises(WeightloomError, match="out/text_encoder holds another kind of model"):
        weightloom.convert(qwen3, tmp_path / "out", layout="diffusers", force=True)


@pytest.mark.skipif(os.name == "nt", reason="making a link needs special rights")
def test_a_linked_component_belongs_to_another_pipeline_too(source, tmp_path):
    weightloom.convert(source, tmp_path / "first", layout="diffusers")
    (tmp_path / "second").mkdir()
    (tmp_path / "second/transformer").symlink_to(tmp_path / "first/transformer")
    with pytest.raises(WeightloomError, match="is a link"):
        weightloom.convert(source, tmp_path / "second", layout="diffusers", force=True)


def test_umt5_replaces_its_own_files_in_a_pipeline_and_no_others(tmp_path):
    pipeline, new = tmp_path / "pipeline", random_model("umt5", seed=1)
    write_shards(pipeline / "text_encoder", random_model("umt5"), 2)
    write(pipeline / "text_encoder/model.fp16.safetensors", random_model("umt5"))
    (pipeline / "tokenizer").mkdir()
    for name in ("tokenizer/tokenizer.json", "tokenizer/spiece.model", "text_encoder/README.md", "model_index.json"):
        (pipeline / name).write_text("{}")
    theirs = {
        path: data for path, data in snapshot(pipeline).items() if not path.name.startswith(("model-", "model.s"))
    }
    (pipeline / "text_encoder/config.json").write_text("{}")
    source = write(tmp_path / "umt5.safetensors", new | {"spiece_model": as_tensor(spiece_model())})
    report = weightloom.convert(source, pipeline, layout="diffusers", force=True)
    assert snapshot(pipeline).items() >= theirs.items()
    (shard,) = pipeline.glob("text_encoder/model-*")
    assert_same(read(shard), new)
    assert ["spiece.model" in report.warnings[0], "model.fp16" in report.warnings[1]] == [True, True]
    assert "intact" in weightloom.verify(pipeline).summary


@pytest.mark.parametrize(
    ("job", "how", "states"),
    [
        ("folder", "kill", {"old", "unfinished", "new"}),
        ("folder", "interrupt", {"old", "unfinished", "new"}),
        ("repack", "kill", {"not begun", "both", "partly removed"}),
        ("repack", "interrupt", {"not begun", "both", "partly removed"}),
    ],
)
@pytest.mark.slow
def test_stopping_at_any_file_operation_loses_nothing_and_running_again_finishes(job, how, states, tmp_path):
    if how == "kill" and not hasattr(os, "fork"):
        pytest.skip("needs fork")
    command = [sys.executable, ROOT / "tests/support/stopping.py", job, how, tmp_path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "scripts")])}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert result.returncode == 0, result.stderr
    operations, *seen = result.stdout.strip().split(",")
    assert (int(operations) > 10, set(seen)) == (True, states)


def test_two_forced_folder_saves_at_once_do_not_mix(source, tmp_path, monkeypatch):
    models = [random_model("anima", seed=seed, vocabulary=16) for seed in (1, 2, 3)]
    sources = [write(tmp_path / f"in/{index}.safetensors", model) for index, model in enumerate(models)]
    weightloom.convert(source, tmp_path / "out", layout="diffusers")
    real = staging.move
    monkeypatch.setattr(staging, "move", lambda *paths: time.sleep(0.01) or real(*paths))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda one: weightloom.convert(one, tmp_path / "out", layout="diffusers", force=True), sources))
    found = dict(weightloom.open_checkpoint(tmp_path / "out"))
    assert sum(all(torch.equal(found[name], model[name]) for name in model) for model in models) == 1


@pytest.mark.parametrize("how", ["strength 0", "zero block weights", "adapter"])
def test_an_input_that_was_named_but_not_used_is_never_the_output(how, source, tmp_path):
    lora = write(tmp_path / "l.safetensors", ANIMA if how == "adapter" else random_lora(main_layers("anima")))
    options = {
        "strength 0": {"loras": [(lora, 0)]},
        "zero block weights": {"loras": [weightloom.Lora(lora, block_weights="all=0")]},
        "adapter": {"llm_adapter": lora},
    }[how]
    before = lora.read_bytes()
    with pytest.raises(WeightloomError, match="one of this job's inputs"):
        weightloom.convert(source, lora, force=True, **options)
    assert lora.read_bytes() == before


def _named_in_a_recipe(path, **fields):
    files = [{"name": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}]
    return {"source": path.name, "files": files, **fields}


@pytest.mark.parametrize("role", ["model's LoRA", "merged model's LoRA", "LoRA in a stack", "unused base"])
def test_whatever_a_recipe_names_is_never_the_output(role, source, tmp_path):
    used, idle = (random_lora(main_layers("anima"), seed=seed) for seed in (1, 2))
    other = write(tmp_path / "other.safetensors", random_model("anima", seed=5) if role == "unused base" else idle)
    model, at_zero = _named_in_a_recipe(source), _named_in_a_recipe(other, strength=0)
    stack = [_named_in_a_recipe(write(tmp_path / "used.safetensors", used), strength=1)]
    saved = {"family": "anima", "precision": "keep", "layout": "native"}
    recipe = {
        "model's LoRA": saved | {"model": model | {"loras": [at_zero]}},
        "merged model's LoRA": saved
        | {"model": {"merge": "blend", "ratio": 0.5, "a": model, "b": model | {"loras": [at_zero]}}},
        "LoRA in a stack": {"family": "anima", "rank": 0, "stack": [*stack, at_zero]},
        "unused base": {"family": "anima", "rank": 0, "stack": stack, "model": _named_in_a_recipe(other)},
    }[role]
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    before = other.read_bytes()
    with pytest.raises(WeightloomError, match="one of this job's inputs"):
        weightloom.rebuild(tmp_path / "recipe.json", other, force=True)
    assert other.read_bytes() == before
    weightloom.rebuild(tmp_path / "recipe.json", tmp_path / "elsewhere.safetensors")


def held_for(attempts, monkeypatch):
    """Like an antivirus, which keeps a new file from being moved."""
    left = [attempts]

    def refusing(real):
        def call(source, *arguments, **options):
            if str(source).endswith(staging.TEMPORARY_SUFFIX) and left[0]:
                left[0] -= 1
                raise PermissionError(errno.EACCES, "It is being used by another process")
            return real(source, *arguments, **options)

        return call

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("layout", ["native", "diffusers"])
def test_a_file_that_is_held_for_a_moment_is_saved(layout, replaces, source, tmp_path, monkeypatch):
    out = tmp_path / "out.safetensors"
    if replaces:
        weightloom.convert(source, out, layout=layout, precision="fp16")
    held_for(4, monkeypatch)
    weightloom.convert(source, out, layout=layout, force=replaces)
    assert_same(dict(weightloom.open_checkpoint(out)), ANIMA)


def test_a_verified_file_that_cannot_be_moved_is_kept_and_later_saves_leave_it(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(WeightloomError, match="finished and verified") as caught:
        patch.setattr(staging, "PATIENCE_SECONDS", 0.1)
        held_for(10**6, patch)
        weightloom.convert(source, tmp_path / "out.safetensors")
    weightloom.convert(source, tmp_path / "later.safetensors")
    (kept,) = tmp_path.glob("*" + staging.TEMPORARY_SUFFIX)
    assert str(kept) in str(caught.value)
    assert_same(read(kept.rename(tmp_path / "out.safetensors"), "net."), ANIMA)


def test_a_name_that_is_taken_during_the_work_costs_neither_file(source, tmp_path):
    out = tmp_path / "out.safetensors"
    with pytest.raises(WeightloomError, match=r"already exists.*kept as"):
        weightloom.convert(source, out, progress=lambda done, total: out.write_bytes(b"theirs"))
    assert out.read_bytes() == b"theirs"
    assert_same(read(next(tmp_path.glob("out_saved_*.safetensors")), "net."), ANIMA)


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses to replace an open file")
def test_force_over_an_open_file_is_refused_before_the_work(source, tmp_path):
    out, steps = write(tmp_path / "out.safetensors", TENSORS), []
    with out.open("rb"), pytest.raises(WeightloomError, match="open in another program"):
        weightloom.convert(source, out, force=True, progress=lambda *step: steps.append(step))
    assert steps == []


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (TENSORS | {"moments": [torch.ones(3)]}, r"not named tensors \(moments\)"),
        ({"model": TENSORS, "settings": {"steps": 100}}, r"not named tensors \(settings.steps\)"),
        ({"x": {"a": torch.ones(1)}, "x.a": torch.zeros(1)}, r"same name \(x.a\)"),
    ],
)
def test_a_pickle_that_was_not_wholly_copied_is_kept(content, reason, tmp_path):
    torch.save(content, source := tmp_path / "a.pt")
    for _ in range(2):
        report = weightloom.repack([source], tmp_path / "out.safetensors", remove_sources=True)
        assert source.exists()
        assert re.search(f"a.pt was kept, because .*{reason}", str(report))


def test_a_pickle_that_was_wholly_copied_is_removed(tmp_path):
    shared = torch.arange(12.0).reshape(3, 4)
    tensors = {"whole": shared, "rows": shared[1:], "turned": shared.T, "none": torch.ones(0), "one": torch.tensor(3)}
    torch.save(tensors, source := tmp_path / "a.pt")
    weightloom.repack([source], tmp_path / "out.safetensors", remove_sources=True)
    assert_same(read(tmp_path / "out.safetensors"), tensors)
    assert not source.exists()


def test_a_source_whose_metadata_or_exact_values_were_left_out_is_kept(tmp_path):
    a, c = (write(tmp_path / f"{name}.safetensors", TENSORS, f"{name}.", {"notes": name}) for name in "ac")
    b = write(tmp_path / "rounded.safetensors", TENSORS, "r.")
    report = weightloom.repack([a, c, Part(b, precision="bf16")], tmp_path / "out.safetensors", remove_sources=True)
    assert [path.exists() for path in (a, b, c)] == [False, True, True]
    assert "metadata that another source has too (notes)" in str(report)
    assert "rounded to bf16" in str(report)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("removes", [False, True])
def test_only_the_same_sources_are_already_repacked(removes, force, tmp_path):
    out, options = tmp_path / "out.safetensors", {"force": force, "remove_sources": removes}
    write_shards(tmp_path / "first/model", TENSORS, 2)
    weightloom.repack([tmp_path / "first/model"], out, remove_sources=removes)
    with pytest.raises(WeightloomError, match="does not exist"):
        weightloom.repack([tmp_path / "nowhere/model"], out, **options)
    for folder in ("second", "first"):
        for old in tmp_path.glob(f"{folder}/model/*"):
            old.unlink()
        other = write(tmp_path / folder / "model/other.safetensors", {folder: torch.ones(1)})
        if force:
            weightloom.repack([other.parent], out, **options)
            assert list(read(out)) == [folder]
        else:
            with pytest.raises(WeightloomError, match="already exists"):
                weightloom.repack([other.parent], out, **options)
            assert other.exists()


@pytest.mark.parametrize("prefix", ["", "transformer"])
def test_a_repacked_peft_folder_is_as_strong_as_before(prefix, source, tmp_path):
    name = "blocks.0.mlp.layer1.weight"
    kohya = random_lora({name: ANIMA[name].shape})
    down, up, _ = kohya.values()
    module = f"base_model.model.{name.removesuffix('.weight')}"
    write(tmp_path / "peft/adapter_model.safetensors", {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up})
    (tmp_path / "peft/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 16}))
    weightloom.repack([Part(tmp_path / "peft", prefix)], lora := tmp_path / "one.safetensors", remove_sources=True)
    assert os.listdir(tmp_path / "peft") == ["adapter_config.json"]
    weightloom.convert(source, tmp_path / "out.safetensors", loras=[lora], precision="fp32")
    assert_same(read(tmp_path / "out.safetensors", "net."), with_kohya_lora(ANIMA, kohya, 8), 1e-6)


@pytest.mark.parametrize("change", ["rewritten", "cut short"])
@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_source_that_changes_mid_job_never_gives_a_mix(kind, change, tmp_path):
    def save(model):
        if kind == "safetensors":
            return write(source, model)
        torch.save(model, source, _use_new_zipfile_serialization=kind == "zip")

    def progress(done, total):
        if not changed:
            changed.append(save(random_model("anima", seed=1, vocabulary=16)) if change == "rewritten" else None)
            os.truncate(source, source.stat().st_size if change == "rewritten" else 100)

    source, changed = tmp_path / ("a.safetensors" if kind == "safetensors" else "a.pt"), []
    save(ANIMA)
    try:
        weightloom.convert(source, tmp_path / "out.safetensors", progress=progress)
    except WeightloomError as error:
        assert "changed on disk" in str(error)
        assert not (tmp_path / "out.safetensors").exists()
    else:  # an old-style pickle is read whole when it is opened
        assert kind == "legacy"
        assert_same(read(tmp_path / "out.safetensors", "net."), ANIMA)
