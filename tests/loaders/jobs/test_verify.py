"""What "verified" covers, and what it leaves free to edit."""

import hashlib
import json
import shutil

import pytest
import torch
from blake3 import blake3
from safetensors.torch import save_file
from support.files import DATA, metadata_of, read, with_header
from support.random_models import random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

ANIMA = random_model("anima", vocabulary=16)
MLP = "net.blocks.0.mlp.layer1.weight"


@pytest.fixture
def saved(tmp_path):
    source = write(tmp_path / "in/source.safetensors", ANIMA, metadata={"modelspec.title": "Mine"})
    weightloom.convert(source, tmp_path / "out/a.safetensors")
    return tmp_path / "out/a.safetensors"


def folder_of(model, path):
    weightloom.convert(write(path.with_suffix(".safetensors"), model), path, layout="diffusers")
    return path


def edit_header(path, change):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    change(header)
    path.write_bytes(with_header(header, content[start:]))


def test_the_proof_is_as_the_manual_describes_it(saved):
    described = {
        name: ["BF16", list(tensor.shape), blake3(tensor.view(torch.uint8).numpy().tobytes()).hexdigest()]
        for name, tensor in read(saved).items()
    }
    text = json.dumps(
        {"format_version": 3, "metadata": {}, "tensors": described}, sort_keys=True, separators=(",", ":")
    )
    assert metadata_of(saved)["weightloom.proof"] == hashlib.sha256(text.encode()).hexdigest()


EDITS = {
    "type": lambda header: header[MLP].update(dtype="F16"),
    "shape": lambda header: header[MLP]["shape"].reverse(),
    "name": lambda header: header.update({MLP + "s": header.pop(MLP)}),
    "two names swapped": lambda header: header.update({MLP: header[o := MLP.replace("0", "1")], o: header[MLP]}),
    "proof removed": lambda header: header["__metadata__"].pop("weightloom.proof"),
    "meaning": lambda header: header["__metadata__"].update(config="{}"),
    "a LoRA's depth": lambda header: header["__metadata__"].update(ss_num_blocks="40"),
    "a LoRA's alpha": lambda header: header["__metadata__"].update(ss_network_alpha="8"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_header_is_found(edit, saved):
    edit_header(saved, EDITS[edit])
    with pytest.raises(WeightloomError, match=r"a\.safetensors (is damaged|has lost)"):
        weightloom.verify(saved)


def test_a_new_title_and_another_order_are_no_damage(saved):
    before = saved.read_bytes()
    save_file(read(saved), saved, metadata_of(saved) | {"modelspec.title": "Another"})
    assert saved.read_bytes()[-1000:] != before[-1000:]
    assert "intact" in weightloom.verify(saved).summary


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_file_of_each_format_version_verifies_and_opens(version, tmp_path):
    path = DATA / f"format_{version}.safetensors"
    report, found = weightloom.verify(path), weightloom.inspect(path)
    assert ("intact" in report.summary, "not names, types or shapes" in str(report)) == (True, version == 1)
    assert (found.family, found.precision, found.problems) == ("anima", "fp8_scaled", [])
    assert found.recipe["format_version"] == version
    stored, name = read(path, "net."), "blocks.0.mlp.layer1.weight"
    assert torch.equal(weightloom.open_checkpoint(path)[name], stored[name].float() * stored[f"{name}_scale"])
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    (tmp_path / "bit.safetensors").write_bytes(content)
    with pytest.raises(WeightloomError, match=r"bit\.safetensors is damaged"):
        weightloom.verify(tmp_path / "bit.safetensors")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("ending", "family"), [(".gguf", "umt5"), ("_lora.safetensors", "lora")])
def test_a_gguf_file_and_a_lora_of_each_version_verify_and_open(version, ending, family, tmp_path):
    path = DATA / f"format_{version}{ending}"
    report, found = weightloom.verify(path), weightloom.inspect(path)
    assert ("intact" in report.summary, "does not cover" in str(report)) == (True, version == 2)
    assert (found.family, found.problems, found.recipe["format_version"]) == (family, [], version)
    if family == "lora":
        weightloom.convert(DATA / "format_2.safetensors", tmp_path / "merged.safetensors", loras=[path])
    else:
        weightloom.convert(path, tmp_path / "unpacked.safetensors", precision="fp32")


SHARD = "transformer/diffusion_pytorch_model-00001-of-00001.safetensors"
DAMAGE = {
    "missing text_conditioner": lambda ours, other: shutil.rmtree(ours / "text_conditioner"),
    "missing config.json": lambda ours, other: (ours / "transformer/config.json").unlink(),
    "config.json is not valid": lambda ours, other: (ours / "transformer/config.json").write_text(""),
    "config.json has been changed": lambda ours, other: (ours / "transformer/config.json").write_text("{}"),
    "00001.safetensors has been changed or is from another": lambda ours, other: shutil.copy(
        other / SHARD, ours / SHARD
    ),
    "from another save": lambda ours, other: shutil.copytree(
        other / "transformer", ours / "transformer", dirs_exist_ok=True
    ),
    "lost the index": lambda ours, other: next(ours.glob("transformer/*.index.json")).unlink(),
    "several models": lambda ours, other: shutil.copy(
        other / SHARD, ours / "transformer/diffusion_pytorch_model.safetensors"
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_folder_must_have_the_files_that_were_saved_together(message, tmp_path):
    ours, other = (
        folder_of(ANIMA, tmp_path / "ours"),
        folder_of(random_model("anima", seed=1, vocabulary=16), tmp_path / "b"),
    )
    config = ours / "transformer/config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    assert all("intact" in weightloom.verify(path).summary for path in (ours, ours / "transformer", ours / SHARD))
    DAMAGE[message](ours, other)
    with pytest.raises(WeightloomError, match=message):
        weightloom.verify(ours)


def test_a_file_that_the_safetensors_library_refuses_is_never_verified(saved, tmp_path, monkeypatch):
    edit_header(saved, lambda header: header["__metadata__"].update(steps=5))
    with pytest.raises(WeightloomError, match="safetensors library refuses"):
        weightloom.verify(saved)
    monkeypatch.setattr("weightloom.loaders.files.formats.json.dumps", lambda value, **options: "{" + " " * 10 + "}")
    with pytest.raises(WeightloomError, match="safetensors library would not open"):
        weightloom.convert(saved, tmp_path / "again.safetensors")
    assert not (tmp_path / "again.safetensors").exists()


def test_half_a_character_in_a_sources_metadata_still_gives_a_file_that_the_library_opens(saved, tmp_path):
    edit_header(saved, lambda header: header["__metadata__"].update({"modelspec.title": "Cut \ud83d"}))
    weightloom.convert(saved, tmp_path / "again.safetensors")
    assert metadata_of(tmp_path / "again.safetensors")["modelspec.title"] == "Cut ?"


def test_several_paths_and_a_folder_of_unrelated_models(saved, tmp_path, capsys):
    out = saved.parent
    second = shutil.copy(saved, out / "b.fp16.safetensors")
    folder_of(ANIMA, out / "more/pipeline")
    assert run(["verify", str(out)]) == 0
    printed = capsys.readouterr().out
    assert ("All 3 models" in printed, "pipeline.safetensors was not checked" in printed) == (True, True)
    assert run(["inspect", str(out), str(saved), "--json"]) == 0
    names = [found["name"] for found in json.loads(capsys.readouterr().out)]
    assert names == ["a.safetensors", "b.fp16.safetensors", "pipeline.safetensors", "pipeline", "a.safetensors"]
    edit_header(second, EDITS["type"])
    for paths in ([out], [second, saved]):
        assert run(["verify", *map(str, paths)]) == 1
        assert "b.fp16.safetensors is damaged" in capsys.readouterr().err
