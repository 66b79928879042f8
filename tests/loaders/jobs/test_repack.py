"""Joining shards and components of any model into one file."""

import json
from pathlib import Path

import pytest
import torch
from support import oracles
from support.files import assert_same, hub_repository, metadata_of, read, write_shards
from support.random_models import random_model, write

import weightloom
from weightloom import Part, WeightloomError
from weightloom.loaders.quant import rounding

torch.manual_seed(0)
ENCODER = {
    "a.weight": torch.randn(5, 3),
    "b.weight": torch.randn(7),
    "steps": torch.arange(3),
    "mask": torch.tensor([True]),
}


def test_ming_image_components_with_prefixes_and_casts(tmp_path):
    write_shards(tmp_path / "encoder", ENCODER, 2)
    connector = write(tmp_path / "connector/model.safetensors", {"a.weight": ENCODER["b.weight"]})
    mlp = write(
        tmp_path / "mlp.safetensors", {"proj.weight": torch.randn(2, 2), "proj.weight_scale": torch.tensor(0.1)}
    )
    parts = [tmp_path / "encoder", Part(connector, "connector", "keep"), mlp]
    weightloom.repack(parts, tmp_path / "te.safetensors", precision="bf16")
    expected = {n: t.bfloat16() if n.endswith(".weight") else t for n, t in (ENCODER | read(mlp)).items()}
    expected["connector.a.weight"] = ENCODER["b.weight"]
    assert_same(found := read(tmp_path / "te.safetensors"), expected)
    assert all(found[name].dtype == tensor.dtype for name, tensor in expected.items())

    transformer = oracles.z_image_in_diffusers(random_model("ming_image"))
    write_shards(tmp_path / "transformer", transformer)
    weightloom.repack([Part(tmp_path / "transformer", "transformer.")], tmp_path / "dit.safetensors")
    assert_same(read(tmp_path / "dit.safetensors", "transformer."), transformer)
    assert weightloom.inspect(tmp_path / "dit.safetensors").family == "ming_image"


def test_names_in_the_quantisation_header_follow_the_prefix(tmp_path):
    header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "float8_e4m3fn"}}})}
    weightloom.repack(
        [Part(write(tmp_path / "a.safetensors", ENCODER, metadata=header), "x")], tmp_path / "o.safetensors"
    )
    assert list(json.loads(metadata_of(tmp_path / "o.safetensors")["_quantization_metadata"])["layers"]) == ["x.a"]


def test_a_duplicate_key_is_an_error(tmp_path):
    sources = [write(tmp_path / f"{name}.safetensors", ENCODER) for name in "ab"]
    with pytest.raises(WeightloomError, match=r"duplicate: it is in both a\.safetensors and b\.safetensors"):
        weightloom.repack(sources, tmp_path / "out.safetensors", remove_sources=True)
    assert sorted(tmp_path.iterdir()) == sources


def test_a_wrong_tensor_is_caught_before_anything_is_renamed_or_removed(tmp_path, monkeypatch):
    source, real = write(tmp_path / "a.safetensors", ENCODER), rounding._Cast._round
    monkeypatch.setattr(rounding._Cast, "_round", lambda self: (chunk * 2 for chunk in real(self)))
    with pytest.raises(WeightloomError, match="differs from its source"):
        weightloom.repack([source], tmp_path / "out.safetensors", precision="fp16", remove_sources=True)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("removed_before_the_stop", [0, 1, 3])
@pytest.mark.parametrize("named", ["", "model-00001-of-00003.safetensors", "model.safetensors.index.json"])
def test_running_again_finishes_an_interrupted_removal(removed_before_the_stop, named, tmp_path, monkeypatch):
    write_shards(folder := tmp_path / "set", ENCODER)
    (folder / "config.json").write_text("{}")
    real, removed = Path.unlink, []

    def unlink(path, **options):
        if path.parent == folder and len(removed) == removed_before_the_stop:
            raise KeyboardInterrupt
        removed.extend([path] * (path.parent == folder))
        real(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", unlink)
        weightloom.repack([folder / named], tmp_path / "out.safetensors", remove_sources=True)
    for _ in range(2):
        weightloom.repack([folder / named], tmp_path / "out.safetensors", remove_sources=True)
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert_same(read(tmp_path / "out.safetensors"), ENCODER)


def test_changed_sources_are_not_taken_for_a_finished_job(tmp_path):
    source = write(tmp_path / "a.safetensors", ENCODER)
    weightloom.repack([source], tmp_path / "out.safetensors")
    write(source, {"new": torch.ones(1)})
    with pytest.raises(WeightloomError, match="already exists"):
        weightloom.repack([source], tmp_path / "out.safetensors", remove_sources=True)
    assert source.exists()


def test_a_folder_that_gained_shards_is_not_taken_for_a_finished_job(tmp_path):
    write(tmp_path / "set/a/model.safetensors", ENCODER)
    weightloom.repack([tmp_path / "set"], tmp_path / "out.safetensors")
    write(tmp_path / "set/b/other.safetensors", ENCODER)
    weightloom.repack([tmp_path / "set"], tmp_path / "out.safetensors", force=True)
    assert len(read(tmp_path / "out.safetensors")) == 2 * len(ENCODER)


def test_the_hugging_face_cache_is_never_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    shards = write_shards(hub_repository(tmp_path, "someone/model"), ENCODER)
    report = weightloom.repack(["someone/model"], tmp_path / "out.safetensors", remove_sources=True)
    assert all(shard.exists() for shard in shards)
    assert "left in place" in str(report)
