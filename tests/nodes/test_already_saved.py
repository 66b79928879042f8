"""A save node says "Already saved" only of a file that is what it would write, and writes what was sampled."""

import json
import os
import shutil

import pytest
import torch
from support.files import metadata_of, read
from support.prompts import SAVE, node, sampling, saved_name
from support.random_models import STOCK_ANIMA, main_layers, random_lora, random_model, write

import weightloom
from weightloom.loaders.files.cache import cache_folder


def replace_unnoticed(path, tensors, prefix=""):
    """Put another file in its place, of the same size and time, as two out of one zip are."""
    other = write(path.with_suffix(".new"), tensors, prefix)
    shutil.copystat(path, other)
    assert (other.stat().st_size, other.stat().st_mtime_ns) == (path.stat().st_size, path.stat().st_mtime_ns)
    os.replace(other, path)


def written(server, outputs, folder="loras"):
    return server.base / "output" / folder / "served" / outputs["save"]["weightloom"][0]["written"][0]


@pytest.mark.parametrize("route", ["convert", "loader"])
def test_a_source_that_is_replaced_by_one_of_the_same_size_and_time_is_saved_anew(route, server):
    source = write(server.base / f"models/diffusion_models/epoch {route}.safetensors", random_model("anima"))
    graph = {"save": node("WeightloomConvert", file_name=f"diffusion_models/{source.name}", **SAVE)}
    if route == "loader":
        graph = {"model": node("WeightloomAnimaLoader", model_name=source.name, precision="keep")}
        graph["save"] = node("WeightloomSaveModel", model=["model", 0], **SAVE)
    server.run(graph)
    replace_unnoticed(source, later := random_model("anima", seed=2))
    saved = read(written(server, server.run(graph), "diffusion_models"), "net.")
    source.unlink()
    assert all(torch.equal(saved[name], later[name]) for name in later)


def test_a_cache_entry_with_any_damaged_byte_is_an_empty_one(host, monkeypatch, tmp_path):
    monkeypatch.setenv("WEIGHTLOOM_CACHE", str(tmp_path))
    name = host.put("loras", "small", random_lora(dict([*main_layers("anima").items()][:1])))

    def save():
        host.ours("SaveLora", lora_stack=host.stack(name), rank=0, filename_prefix="scratch/damaged")
        return host.report["already_saved"], (
            host.base / "output/loras/scratch" / host.report["written"][0]
        ).read_bytes()

    _, first = save()
    assert save() == (True, first)
    for old, new in ((b'"report"', b'"repnrt"'), (b'"descriptions"', b'"descriptiont"'), (b"Read back", b"Read bacj")):
        for entry in cache_folder().glob("receipts/*"):
            entry.write_bytes(entry.read_bytes().replace(old, new))
        for entry in cache_folder().glob("hashes/*"):
            entry.write_bytes(entry.read_bytes()[:-3] + b'00"')
        assert save() == (False, first)


def as_the_browser_draws(prompt, widgets, left=0):
    nodes = []
    for key, one in prompt.items():
        inputs = [{"name": name, **({"widget": {"name": name}} if name == "text" else {})} for name in one["inputs"]]
        drawn = {"id": int(key), "type": one["class_type"], "pos": [left, 0], "outputs": [{"type": "*"}]}
        nodes.append(drawn | {"inputs": inputs, "widgets_values": widgets.get(key, [])})
    return {"last_node_id": 9, "nodes": nodes}


def test_an_embedded_workflow_holds_what_ran_and_a_new_one_is_saved_when_asked(server):
    rows = json.dumps([{"name": "anima.safetensors"}, {"name": "a row that is off.safetensors", "on": False}])

    def save(words, save_when, left=0):
        inputs = {"filename_prefix": "served/embedded", "rank": 0, "embed_workflow": True, "save_when": save_when}
        prompt = {
            "1": node("PrimitiveString", value=words),
            "2": node("WeightloomLoras", loras=rows, text=["1", 0]),
            "3": node("WeightloomSaveLora", lora_stack=["2", 0], **inputs),
        }
        power_rows = [{"on": True, "lora": "shown"}, {"on": False, "lora": "a row that is off"}]
        widgets = {"1": [words, *power_rows], "2": [rows, "typed before it was linked"]}
        outputs = {"save": server.run(prompt, as_the_browser_draws(prompt, widgets, left))["3"]}
        return outputs["save"]["weightloom"][0], written(server, outputs)

    _, first = save("private words", "every run")
    assert b"that is off" not in first.read_bytes() and b"typed before" not in first.read_bytes()
    widgets = [one["widgets_values"] for one in json.loads(metadata_of(first)["workflow"])["nodes"]]
    assert widgets[:2] == [["private words", {"on": True, "lora": "shown"}], ['[{"name": "anima.safetensors"}]', ""]]
    assert save("private words", "now", left=50)[1] == first

    report, path = save("words", "every run")
    assert path == first and "The workflow is new, and that file has the old one." in str(report["warnings"])
    report, path = save("words", "now")
    assert report["summary"].startswith("Saved") and b"private" not in path.read_bytes()


@pytest.mark.parametrize("precision", ["keep", "int8"])
def test_a_file_that_is_replaced_under_the_stock_loaders_map_is_not_what_is_saved(precision, dynamic_server, tmp_path):
    tensors, name = random_model("anima", **STOCK_ANIMA), "blocks.0.mlp.layer1.weight"
    changed = tensors | {name: torch.cat([tensors[name][:-1], -tensors[name][-1:]])}
    path = dynamic_server.base / f"models/diffusion_models/mapped {precision}.safetensors"
    for model, out in ((tensors, path), (changed, tmp_path / "later.safetensors")):
        weightloom.convert(write(tmp_path / "source.safetensors", model), out, precision=precision)
    sampled = read(path, "net.")
    graph = {"model": node("UNETLoader", unet_name=path.name, weight_dtype="default")}
    saving = graph | {"save": node("WeightloomSaveModel", model=["model", 0], **SAVE)}
    assert dynamic_server.run(sampling("anima") | saving)["save"]["weightloom"][0]["warnings"] == []
    os.replace(tmp_path / "later.safetensors", path)
    outputs = dynamic_server.run(saving)
    path.unlink()
    saved = read(dynamic_server.base / "output/diffusion_models" / saved_name(outputs), "net.")
    assert torch.equal(saved[name], sampled[name])
    assert "was replaced on disk after loading" in outputs["save"]["weightloom"][0]["warnings"][0]
