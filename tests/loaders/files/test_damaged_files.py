"""Bad input gets one error that names the file and the cause, before any weight is read."""

import argparse
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.files import with_header, write_shards
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.files.stored import FileWeight

ANIMA = random_model("anima", depth=3, vocabulary=16)
Q = "blocks.0.self_attn.q_proj.weight"


@pytest.fixture
def refused(tmp_path, monkeypatch):
    def forbidden(*arguments):
        raise AssertionError("a weight was read")

    def check(source, *words):
        monkeypatch.setattr(FileWeight, "raw", forbidden)
        with pytest.raises(WeightloomError) as caught:
            weightloom.convert(source, tmp_path / "out/out.safetensors")
        assert all(word in str(caught.value) for word in words), caught.value
        assert "\n" not in str(caught.value)
        assert not (tmp_path / "out").exists()

    return check


ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
NOT_MODELS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 4182218328\n",
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html><title>Sign in</title>",
    "version 9 GGUF": b"GGUF\x09\0\0\0" + bytes(100),
    "JSON text": b'{"error": "Unauthorized"}',
    "incomplete: it has no header": bytes(4096),
    "incomplete: it ends inside": with_header({"a": ENTRY})[:20],
    "incomplete: its archive": b"PK\x03\x04" + b"x" * 100,
    "over the limit of 32.0 MB": (10**9).to_bytes(8, "little") + b"{}",
    "over the limit of 100,000": with_header({str(index): 0 for index in range(100_001)}),
    "more than its header lists": with_header({"a": ENTRY}, bytes(9)),
    "does not start where": with_header({"a": ENTRY, "b": ENTRY}, bytes(4)),
    "holds no tensors": with_header({}),
}


@pytest.mark.parametrize("cause", NOT_MODELS)
def test_files_that_are_not_models(cause, refused, tmp_path):
    (path := tmp_path / "bad.safetensors").write_bytes(NOT_MODELS[cause])
    refused(path, "bad.safetensors", cause)
    assert cause in weightloom.inspect(path).problems[0]


def test_truncated_download(refused, tmp_path):
    path = write(tmp_path / "cut.safetensors", ANIMA)
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:300_000])
    refused(path, "cut.safetensors is incomplete", f"300.0 kB of the {size / 1000:.1f} kB", "Download it again")


def test_pickle_that_would_run_code(refused, tmp_path):
    torch.save({"weights": ANIMA, "arguments": argparse.Namespace()}, tmp_path / "a.pth")
    refused(tmp_path / "a.pth", "a.pth", "weights_only")


def without(start):
    return {name: tensor for name, tensor in ANIMA.items() if not name.startswith(start)}


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (without("blocks.1."), ("gap", "blocks.1")),
        (without("blocks.0."), ("gap", "blocks.0")),
        (without(Q), ("missing", Q)),
        (without("llm_adapter.out_proj.bias"), ("missing", "out_proj.bias")),
        (without("llm_adapter."), ("no LLM adapter", "llm_adapter_name")),
        (ANIMA | {"blocks.1.gate.weight": torch.ones(2)}, ("unknown", "blocks.1.gate.weight")),
        (ANIMA | {Q: torch.ones(64, 63)}, ("wrong shape", f"{Q} is [64, 63], not [64, 64]")),
        (ANIMA | {Q: torch.ones(())}, ("wrong shape", Q)),
        (ANIMA | {Q: torch.ones(64, 64, dtype=torch.int8)}, ("no scale", Q)),
        (ANIMA | {"blocks.9.x.weight_scale": torch.ones(())}, ("scales with no weight", "blocks.9.x")),
        (ANIMA | {"blocks.99999999.mlp.layer1.weight": torch.ones(1)}, ("limit of 1,000 blocks",)),
        (ANIMA | {"transformer_blocks.0.attn1.to_q.weight": torch.ones(64, 64)}, ("twice", Q)),
        (ANIMA | {f"ema.{name}": t.clone() for name, t in ANIMA.items()}, ("2 Anima models", "ema.")),
        (random_lora(main_layers("z_image")), ("is a Z-Image LoRA", "the LoRAs node")),
    ],
)
def test_damaged_models(tensors, words, refused, tmp_path):
    refused(write(tmp_path / "bad.safetensors", tensors), "bad.safetensors", *words)


def test_split_attention_with_a_piece_missing(refused, tmp_path):
    tensors = oracles.z_image_in_diffusers(random_model("z_image"))
    del tensors["layers.1.attention.to_k.weight"]
    refused(write(tmp_path / "bad.safetensors", tensors), "missing layers.1.attention.to_k.weight")


@pytest.mark.parametrize("index", [True, False])
def test_missing_shard(index, refused, tmp_path):
    shards = write_shards(tmp_path, ANIMA, index=index)
    shards[1].unlink()
    refused(shards[0], "missing 1 shard", "model-00002-of-00003.safetensors")


def test_tensor_in_two_shards(refused, tmp_path):
    shards = write_shards(tmp_path, ANIMA)
    write(shards[2], ANIMA)
    refused(tmp_path, "in two shards", shards[2].name)


@pytest.mark.parametrize(
    "target", ["../a.safetensors", "..\\a.safetensors", "/a.safetensors", "C:\\a.safetensors", "C:a"]
)
def test_index_that_points_outside_its_folder(target, refused, tmp_path):
    write(tmp_path / "a.safetensors", ANIMA)
    (index := tmp_path / "set/model.safetensors.index.json").parent.mkdir()
    index.write_text(json.dumps({"weight_map": {Q: target}}))
    refused(index, "index.json points outside its folder")


def test_too_many_shards(refused, tmp_path):
    refused(write(tmp_path / "a-00001-of-99999.safetensors", ANIMA), "limit of 1,000")


def test_folder_of_several_models(refused, tmp_path):
    write(tmp_path / "a.safetensors", ANIMA)
    write(tmp_path / "b.safetensors", ANIMA)
    refused(tmp_path, "several models", "b.safetensors")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["F32", "U8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


def survives(path):
    with suppress(WeightloomError):
        weightloom.open_checkpoint(path)
    return weightloom.inspect(path).summary


@pytest.fixture
def sound(tmp_path):
    source = write(tmp_path / "source.safetensors", random_model("anima", depth=1, adapter_depth=1, vocabulary=4))
    weightloom.convert(source, tmp_path / "fp8.safetensors", precision="fp8_scaled")
    content = (tmp_path / "fp8.safetensors").read_bytes()
    return content, 8 + int.from_bytes(content[:8], "little")


@settings(max_examples=150)
@given(data=st.data())
def test_damaged_header_bytes_only_raise_our_error(data, sound, tmp_path):
    content = bytearray(sound[0])
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, sound[1] - 1))] = data.draw(st.sampled_from(b'019."{}[],:a-\0\xff'))
    (tmp_path / "damaged.safetensors").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    assert survives(tmp_path / "damaged.safetensors")


@settings(max_examples=150)
@given(data=st.data())
def test_damaged_header_fields_only_raise_our_error(data, sound, tmp_path):
    content, start = sound
    header = json.loads(content[8:start])
    key = data.draw(st.sampled_from(list(header)))
    change = data.draw(st.sampled_from(["dtype", "shape", "data_offsets", "entry", "name", "flatten", "metadata"]))
    if change == "name":
        header[data.draw(st.sampled_from([key[:-1], key + "_scale", "", "net.blocks.7.x"]))] = header.pop(key)
    elif change == "flatten":
        header[key]["shape"] = [
            torch.Size(header[key].get("shape", [])).numel(),
            *data.draw(st.sampled_from([[], [1, 1]])),
        ]
    elif change == "metadata":
        field = data.draw(st.sampled_from(["_quantization_metadata", "weightloom.recipe"]))
        header["__metadata__"][field] = json.dumps({"layers": data.draw(JSON)})
    else:
        header[key] = data.draw(JSON) if change == "entry" else header[key] | {change: data.draw(JSON)}
    (tmp_path / "damaged.safetensors").write_bytes(with_header(header, content[start:]))
    assert survives(tmp_path / "damaged.safetensors")


@settings(max_examples=150)
@given(index=JSON | st.fixed_dictionaries({"weight_map": JSON | st.dictionaries(st.just(Q), st.text(max_size=300))}))
def test_damaged_index_only_raises_our_error(index, tmp_path):
    (path := tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(WeightloomError):
        weightloom.open_checkpoint(path)
