"""Editing a header. The safetensors and gguf libraries are the judges."""

import hashlib
import json
import shutil

import gguf
import pytest
import torch
from PIL import Image
from support import miniature
from support.files import DATA, metadata_of, read, write_shards
from support.random_models import main_layers, random_lora, random_model, write
from workflows import node

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

LORA = random_lora(main_layers("anima"))
FIELDS = {
    "modelspec.sai_model_spec": "1.0.0",
    "modelspec.title": "Old",
    "modelspec.author": "Someone",
    "modelspec.license": "Theirs",
    "modelspec.trigger_phrase": "wrnog",
    "ss_network_alpha": "4",
    "note": "模型",
    "workflow": "{}",
    "prompt": '{"1": "private"}',
}


@pytest.fixture
def lora(tmp_path):
    return write(tmp_path / "ink é.safetensors", LORA, metadata=FIELDS)


def data_of(path):
    content = path.read_bytes()
    return content[8 + int.from_bytes(content[:8], "little") :]


def test_given_values_replace_the_old_and_all_else_stays(lora, tmp_path, capsys):
    out, before = tmp_path / "out.safetensors", lora.read_bytes()
    changes = ["--meta", "trigger_phrase=right", "--meta", "licence=Mine", "--meta", "author=", "--meta", "new=1"]
    assert run(["edit", str(lora), "-o", str(out), *changes, "--remove", "workflow"]) == 0
    expected = FIELDS | {"modelspec.trigger_phrase": "right", "modelspec.license": "Mine", "new": "1"}
    gone = ("modelspec.author", "workflow", "prompt")
    assert metadata_of(out) == {key: value for key, value in expected.items() if key not in gone}
    assert (data_of(out), lora.read_bytes()) == (data_of(lora), before)
    said = capsys.readouterr().out
    assert "hash has changed" in said and "holds a workflow" not in said
    assert hashlib.sha256(out.read_bytes()).hexdigest()[:10].upper() in said


def test_a_wrong_trigger_word_survives_nowhere(tmp_path):
    source = write(tmp_path / "source.safetensors", LORA, metadata={"trigger_words": "wrnog"})
    weightloom.edit(source, tmp_path / "plain.safetensors", metadata={"trigger_phrase": "right"})
    assert "wrnog" not in str(metadata_of(tmp_path / "plain.safetensors"))

    write(source, LORA)
    saved, edited, rebuilt = (tmp_path / f"{name}.safetensors" for name in ("saved", "edited", "rebuilt"))
    weightloom.save_lora([source], saved, metadata={"trigger_phrase": "wrnog"})
    edited.with_suffix(".json").write_text('{"activation text": "wrnog"}')
    report = weightloom.edit(saved, edited, metadata={"trigger_phrase": "right"})
    assert "A sidecar of edited.safetensors gives other trigger words" in report.warnings[-1]
    weightloom.rebuild(edited, rebuilt)
    for path in (edited, rebuilt):
        assert metadata_of(path)["modelspec.trigger_phrase"] == "right" and "wrnog" not in str(metadata_of(path))


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("format_*")))
def test_a_file_of_every_version_is_still_intact_once_edited(name, tmp_path):
    out = tmp_path / name
    weightloom.edit(DATA / name, out, metadata={"title": "Новый " * 50}, remove="author")
    assert "intact" in weightloom.verify(out).summary
    assert weightloom.inspect(out).metadata["modelspec.title"].startswith("Новый")
    if name.endswith(".gguf"):
        before, after = gguf.GGUFReader(DATA / name), gguf.GGUFReader(out)
        for old, new in zip(before.tensors, after.tensors, strict=True):
            assert (old.name, old.tensor_type, old.data.tobytes()) == (new.name, new.tensor_type, new.data.tobytes())
        for key in ("general.architecture", "general.file_type"):
            assert (after.fields[key].types, after.fields[key].contents()) == (
                before.fields[key].types,
                before.fields[key].contents(),
            )


def test_a_field_that_the_proof_covers_gets_a_new_proof_unless_the_file_is_damaged(tmp_path):
    source = shutil.copy(DATA / "format_3_lora.safetensors", tmp_path)
    report = weightloom.edit(source, tmp_path / "out.safetensors", metadata={"ss_network_alpha": "2"})
    assert "Programs go by ss_network_alpha" in report.warnings[0]
    assert "intact" in weightloom.verify(tmp_path / "out.safetensors").summary
    with open(source, "r+b") as file:
        file.seek(-2, 2)
        file.write(b"\1\2")
    with pytest.raises(WeightloomError, match="is damaged"):
        weightloom.edit(source, tmp_path / "bad.safetensors", metadata={"ss_network_alpha": "2"})


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("format_*")))
def test_a_damaged_file_is_not_edited(name, tmp_path):
    content = bytearray((DATA / name).read_bytes())
    content[-1 if name.endswith(".safetensors") else -200] ^= 1  # GGUF ends with padding
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WeightloomError, match="is damaged"):
        weightloom.edit(tmp_path / name, tmp_path / f"out {name}", metadata={"title": "New"})


def test_a_removed_author_is_gone_from_the_recipe_and_the_workflow_too(tmp_path):
    first, second, third, out = (tmp_path / f"{name}.safetensors" for name in "abcd")
    weightloom.save_lora([write(tmp_path / "source.safetensors", LORA)], first, metadata={"author": "Real Name"})
    weightloom.save_lora([first], second)
    fields = metadata_of(second) | {
        "prompt": json.dumps({"1": node("WeightloomModelCard", author="Real Name", title="Ink")})
    }
    write(third, read(second), metadata=fields)
    assert fields["weightloom.recipe"].count("Real Name") == 2
    report = weightloom.edit(third, out, metadata={"author": ""})
    assert b"Real Name" not in out.read_bytes() and "Ink" in metadata_of(out)["prompt"]
    assert len(report.warnings) == 1
    weightloom.rebuild(out, tmp_path / "rebuilt.safetensors")

    write(third, LORA, metadata={"modelspec.author": "Real Name", "modelspec.description": "By Real Name."})
    report = weightloom.edit(third, out, remove="author", force=True)
    assert "'Real Name' is still part of modelspec.description" in report.warnings[-1]


def test_removing_training_keeps_what_programs_go_by(tmp_path, host):
    needed = {"ss_network_dim": "4", "ss_network_alpha": "2", "ss_network_module": "networks.lora"}
    private = {"ss_dataset_dirs": '{"10_my dog": {}}', "ss_tag_frequency": '{"10_my dog": {"rex": 3, "garden": 1}}'}
    private |= {"ss_datasets": "[]", "ss_sd_model_name": "D:/me/anima.safetensors", "training_info": "{}"}
    name = host.put("loras", "trained", LORA, metadata=needed | private)
    host.ours("EditFile", file_name=f"loras/{name}", filename_prefix="scratch/clean", remove_training=True)
    assert metadata_of(next(host.base.glob("output/loras/scratch/clean*"))) == needed
    out = tmp_path / "out.safetensors"
    assert run(["edit", str(host.base / "models/loras" / name), "-o", str(out), "--remove", "training"]) == 0
    assert metadata_of(out) == needed


def test_the_copy_acts_and_shows_as_its_source_did(tmp_path):
    source = shutil.copytree(miniature.WEIGHTS / "outline_lora", tmp_path / "peft") / "adapter_model.safetensors"
    config = json.loads(source.with_name("adapter_config.json").read_text())
    config |= {"lora_alpha": 3 * config["r"], "base_model_name_or_path": "C:/Users/me/anima"}
    source.with_name("adapter_config.json").write_text(json.dumps(config))
    source.with_suffix(".json").write_text('{"activation text": "outline"}')
    Image.new("L", (8, 8)).save(source.with_suffix(".preview.png"))
    out = tmp_path / "mine.safetensors"
    weightloom.edit(source, out, metadata={"title": "Mine"})

    baked = []
    for lora in (source, out):
        weightloom.convert(miniature.WEIGHTS / "base", tmp_path / "baked.safetensors", loras=[lora], force=True)
        baked.append(data_of(tmp_path / "baked.safetensors"))
    assert baked[0] == baked[1]
    assert weightloom.inspect(out).lora["trigger_words"] == "outline"
    assert out.with_suffix(".preview.png").is_file() and "Users" not in str(metadata_of(out))


def test_with_nothing_to_change_it_is_an_exact_copy_that_says_what_it_holds(lora, tmp_path):
    report = weightloom.edit(lora, tmp_path / "out.safetensors", metadata={"title": "Old"})
    assert (tmp_path / "out.safetensors").read_bytes() == lora.read_bytes()
    assert report.summary.endswith("holds a workflow · read back")
    assert report.warnings == ["Nothing was to be changed, so this is an exact copy."]


def test_refusals_leave_everything_as_it_was(lora, tmp_path):
    out = tmp_path / "out.safetensors"
    torch.save(LORA, tmp_path / "old.pt")
    write_shards(tmp_path / "shards", random_model("anima"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
    for cause, source, target, keywords in (
        ("one of this job's inputs", lora, lora, {"force": True}),
        ("keeps the format", lora, out.with_suffix(".gguf"), {}),
        ("needed to read or check", lora, out, {"remove": ["_quantization_metadata"]}),
        ("not a field that you can set", lora, out, {"metadata": {"weightloom.proof": "0"}}),
        ("both given a value and removed", lora, out, {"metadata": {"title": "a"}, "remove": ["title"]}),
        ("has no recipe to take out", lora, out, {"remove": "recipe"}),
        ("has no worklow to take out", lora, out, {"remove": "worklow", "metadata": {"title": "New"}}),
        ("has no fields to edit", tmp_path / "old.pt", out, {}),
        ("in several files", tmp_path / "shards", out, {}),
    ):
        with pytest.raises(WeightloomError, match=cause):
            weightloom.edit(source, target, **keywords)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")} == before


def test_other_commands_say_that_an_empty_value_changed_nothing(lora, tmp_path, capsys):
    assert run(["lora", str(lora), "-o", str(tmp_path / "out.safetensors"), "--meta", "title="]) == 0
    assert "The empty title changed nothing" in capsys.readouterr().out


def test_inspect_leads_with_the_card_and_shows_no_base64(tmp_path):
    fields = FIELDS | {"modelspec.thumbnail": "data:image/png;base64," + "A" * 500}
    lines = str(weightloom.inspect(write(tmp_path / "a.safetensors", LORA, metadata=fields)).as_report()).splitlines()
    assert lines[1:4] == ["Title: Old", "Author: Someone", "Trigger words: wrnog"]
    assert "Metadata modelspec.thumbnail: a picture" in lines


def test_the_node_saves_a_release_under_its_own_name_where_the_lists_find_it(host):
    def edit(title, **inputs):
        card = host.ours("ModelCard", title=title, trigger_phrase="right")
        host.ours("EditFile", card=card, filename_prefix="scratch/Mine_%precision%", add_number="if taken", **inputs)
        return host.base / "output" / host.report["notes"][0].partition(": ")[2]

    name = "loras/" + host.put("loras", "ink", LORA, metadata=FIELDS)
    first, second = edit("One", file_name=name, remove_workflow=True), edit("Two", file_name=name)
    precision = weightloom.inspect(first).precision
    assert first == host.base / f"output/loras/scratch/Mine_{precision}.safetensors"
    assert second.name == f"Mine_{precision}_00001_.safetensors"
    assert (metadata_of(first)["modelspec.title"], metadata_of(first)["modelspec.trigger_phrase"]) == ("One", "right")
    assert ("prompt" in metadata_of(first), "prompt" in metadata_of(second)) == (False, True)
    assert "Edit File takes it out." in host.report["text"]
    assert edit("Three", file_name="text_encoders/umt5.safetensors").parent == host.base / "output/clip/scratch"

    inputs = {"filename_prefix": "scratch/MyMix_%precision%", "add_number": "if taken"}
    path, _ = host.save(model=host.model("anima.safetensors", "int8_convrot"), **inputs)
    assert path.name == "MyMix_int8_convrot.safetensors"
    assert f"as {hashlib.sha256(path.read_bytes()).hexdigest()[:10].upper()} (AutoV2)" in host.report["text"]
