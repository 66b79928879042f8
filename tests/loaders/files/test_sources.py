"""Everything that a user may point at gives the same weights as a clean file."""

import json
import os

import pytest
import torch
from support import oracles
from support.files import assert_same, hub_repository, read, write_shards
from support.random_models import random_model, write
from support.shared_models import spiece_model

import weightloom
from weightloom import WeightloomError, open_checkpoint

ANIMA = random_model("anima", vocabulary=16)
QWEN3 = random_model("qwen3", vocabulary=16)
VAE = random_model("wan2.1_vae")


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "prefix", ["", "net.", "model.diffusion_model.", "model.diffusion_model.net.", "a.0._orig_mod."]
)
def test_any_prefix(prefix, tmp_path):
    path = write(tmp_path / "模型 é.safetensors", ANIMA, prefix)
    assert_same(dict(open_checkpoint(path)), ANIMA)
    assert weightloom.inspect(path).prefix == prefix


def test_stray_buffers_are_dropped_and_never_written(tmp_path):
    names = (
        "model_sampling.sigmas",
        "net.pos_embedder.seq",
        "net.llm_adapter.rotary_emb.inv_freq",
        "net.norm_final.weight",
    )
    path = write(
        tmp_path / "a.safetensors", under("net.", ANIMA) | {name: torch.full((4,), torch.nan) for name in names}
    )
    assert weightloom.convert(path, tmp_path / "out.safetensors").warnings == []
    assert_same(read(tmp_path / "out.safetensors", "net."), ANIMA)


@pytest.mark.parametrize("model_prefix", ["model.diffusion_model.", ""])
def test_each_component_of_an_all_in_one_checkpoint(model_prefix, tmp_path):
    everything = (
        under(model_prefix, ANIMA) | under("vae.", VAE) | under("text_encoders.qwen3_06b.transformer.model.", QWEN3)
    )
    path = write(tmp_path / "all.safetensors", everything | {"text_encoders.qwen3_06b.logit_scale": torch.ones(())})
    for component, expected in (("model", ANIMA), ("vae", VAE), ("text_encoder", QWEN3)):
        assert_same(dict(open_checkpoint(path, component=component)), expected)
    assert weightloom.inspect(path).components == ["anima", "qwen3", "wan2.1_vae"]


def test_control_and_base_model_in_one_file_with_fused_keys(tmp_path):
    base, control = random_model("z_image"), random_model("z_image_control")
    single = {name.replace("control_all_x_embedder.2-1", "control_x_embedder"): t for name, t in control.items()}
    path = write(tmp_path / "both.safetensors", base | single)
    assert_same(dict(open_checkpoint(path, component="controlnet")), control)
    assert_same(dict(open_checkpoint(path)), base)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_qwen3_with_lm_head(prefix, tmp_path):
    path = write(tmp_path / "q.safetensors", under(prefix, QWEN3) | {"lm_head.weight": torch.ones(16, 1024)})
    assert "Left out lm_head" in weightloom.convert(path, tmp_path / "out.safetensors").notes[0]
    assert_same(read(tmp_path / "out.safetensors", "model."), QWEN3)


@pytest.mark.parametrize("index", [True, False])
def test_folder_index_or_any_shard_opens_the_set(index, tmp_path):
    native = random_model("z_image")
    shards = write_shards(tmp_path, oracles.z_image_in_diffusers(native), index=index)
    (tmp_path / "._model-00001-of-00003.safetensors").write_bytes(b"\0\5\26\7")
    for source in (tmp_path, *shards, *tmp_path.glob("*.json")):
        assert_same(dict(open_checkpoint(source)), native)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_as_an_editor_saves_it_with_shards_of_any_name(encoding, tmp_path):
    names = sorted(QWEN3)
    weight_map = {name: "first part.safetensors" if name < names[9] else "rest.safetensors" for name in names}
    for shard in set(weight_map.values()):
        write(tmp_path / shard, {name: QWEN3[name] for name in names if weight_map[name] == shard})
    text = json.dumps({"weight_map": weight_map}, indent=1).replace("\n", "\r\n")
    (tmp_path / "model.safetensors.index.json").write_bytes(text.encode(encoding))
    assert_same(dict(open_checkpoint(tmp_path / "rest.safetensors")), QWEN3)


def write_pipeline(folder):
    transformer, adapter = oracles.anima_in_diffusers(ANIMA)
    write(folder / "text_conditioner/diffusion_pytorch_model.safetensors", adapter)
    write(folder / "vae/diffusion_pytorch_model.safetensors", VAE)
    write(folder / "vae/diffusion_pytorch_model.fp16.safetensors", random_model("wan2.1_vae", seed=9))
    (folder / "vae/diffusion_pytorch_model.bin").write_bytes(b"an older copy")
    return write_shards(folder / "transformer", transformer, stem="diffusion_pytorch_model")


def test_pipeline_folder_and_a_file_inside_it(tmp_path):
    shards = write_pipeline(tmp_path)
    for source in (tmp_path, tmp_path / "transformer", shards[1]):
        assert_same(dict(open_checkpoint(source)), ANIMA)
    shards[0].unlink()
    assert_same(dict(open_checkpoint(tmp_path, component="vae")), VAE)
    with pytest.raises(WeightloomError, match=shards[0].name):
        open_checkpoint(tmp_path)


def test_repository_in_the_hugging_face_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    snapshot = hub_repository(tmp_path, "someone/Anima")
    write_pipeline(snapshot)
    if os.name != "nt":  # the real cache links every file to a blob
        (snapshot.parents[1] / "blobs").mkdir()
        for number, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
            file.symlink_to(file.rename(snapshot.parents[1] / "blobs" / f"{number:040}"))
    assert_same(dict(open_checkpoint("someone/Anima")), ANIMA)
    assert_same(dict(open_checkpoint("hf:someone/Anima/vae")), VAE)
    with pytest.raises(WeightloomError, match="Hugging Face cache"):
        open_checkpoint("someone/absent")


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: {"state_dict": t, "step": 5}], ids=["bare", "wrapped"])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["vae.pth", "renamed.safetensors"])
def test_pytorch_files(wrap, zipped, name, tmp_path):
    strided = {key: t.transpose(0, -1).contiguous().transpose(0, -1) for key, t in VAE.items()}
    torch.save(wrap(strided), tmp_path / name, _use_new_zipfile_serialization=zipped)
    weightloom.convert(tmp_path / name, tmp_path / "out.safetensors")
    assert_same(read(tmp_path / "out.safetensors"), VAE)


@pytest.mark.parametrize("prefix", ["", "llm_adapter.", "net.llm_adapter."])
def test_a_separate_adapter_wins(prefix, tmp_path):
    adapter = random_model("anima_llm_adapter", seed=7, vocabulary=16, adapter_depth=1)
    checkpoint = open_checkpoint(
        write(tmp_path / "a.safetensors", ANIMA, "net."), llm_adapter=write(tmp_path / "b.safetensors", adapter, prefix)
    )
    rest = {name: tensor for name, tensor in ANIMA.items() if "llm_adapter" not in name}
    assert_same(dict(checkpoint), rest | under("llm_adapter.", adapter))


@pytest.mark.parametrize("family", ["t5", "umt5"])
def test_the_encoder_of_a_whole_t5(family, tmp_path):
    encoder = random_model(family)
    decoder = {name.replace("encoder.", "decoder."): t.clone() for name, t in encoder.items() if "encoder." in name}
    whole = encoder | decoder | {"lm_head.weight": torch.ones(2, 2)}
    checkpoint = open_checkpoint(write(tmp_path / "a.safetensors", whole))
    assert checkpoint.family.name == family
    assert_same(dict(checkpoint), encoder)


def test_umt5_takes_its_tokenizer_from_beside_it(tmp_path):
    path = write(tmp_path / "text_encoder/model.safetensors", random_model("umt5"))
    assert "Put spiece.model" in weightloom.inspect(path).warnings[0]
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/spiece.model").write_bytes(tokenizer := spiece_model())
    weightloom.convert(path, tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors")["spiece_model"].numpy().tobytes() == tokenizer


def test_a_file_that_changes_after_opening_is_noticed(tmp_path):
    checkpoint = open_checkpoint(write(tmp_path / "a.safetensors", VAE))
    write(tmp_path / "a.safetensors", VAE, metadata={"longer": "header"})
    with pytest.raises(WeightloomError, match="changed on disk"):
        checkpoint["conv1.weight"]


def test_an_unknown_model_opens_under_its_own_names(tmp_path):
    checkpoint = open_checkpoint(write(tmp_path / "a.safetensors", {"x.weight": torch.eye(3)}))
    assert (checkpoint.family, checkpoint.weights["x.weight"].shape) == (None, (3, 3))
    assert torch.equal(checkpoint["x.weight"], torch.eye(3))
