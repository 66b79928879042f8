"""What we use of ComfyUI exists, is listed in one place, and is missed politely."""

import inspect
import logging
import re
import sys

import pytest
from environment import ROOT

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.host import api, version

SOURCES = [path for folder in ("loaders", "nodes") for path in (ROOT / folder).rglob("*.py")]


@pytest.mark.parametrize("name", api.FUNCTIONS)
def test_the_host_has_the_function_and_takes_our_keywords(name, host):
    found = api.host(name)
    assert found is not None
    if api.FUNCTIONS[name]:
        assert set(api.FUNCTIONS[name]) <= set(inspect.signature(found).parameters)


def test_the_hosts_objects_have_the_members(host):
    model = host.model("anima.safetensors")
    objects = {
        "ModelPatcher": model,
        "model config": model.model.model_config,
        "BaseModel": model.model,
        "CLIP": host.ours("T5Loader", encoder_name="umt5.safetensors", type="wan", precision="keep"),
        "VAE": host.stock("VAELoader", vae_name="wan.safetensors"),
        "ProgressBar": api.host("comfy.utils:ProgressBar")(1),
        "BypassInjectionManager": api.host("comfy.weight_adapter:BypassInjectionManager")(),
        "WeightAdapterBase": api.host("comfy.weight_adapter:WeightAdapterBase"),
    }
    assert [
        (kind, name) for kind, names in api.MEMBERS.items() for name in names if not hasattr(objects[kind], name)
    ] == []


def test_the_list_is_exactly_what_the_source_uses():
    text = "".join(path.read_text("utf-8") for path in SOURCES if path != ROOT / "loaders/host/api.py")
    used = set(re.findall(r'"((?:comfy[\w.]*|execution|folder_paths|nodes|server):\w+)"', text))
    assert used == {*api.FUNCTIONS, *api.OPTIONAL}


def test_a_node_says_what_the_host_lacks_and_the_rest_still_work(host, monkeypatch):
    model = host.model("anima.safetensors")
    monkeypatch.delattr("comfy.model_detection.detect_unet_config")
    monkeypatch.delattr("comfy.model_patcher.ModelPatcher.add_patches")
    with pytest.raises(WeightloomError, match=r"has no comfy\.model_detection\.detect_unet_config"):
        host.model("anima.safetensors")
    with pytest.raises(WeightloomError, match=r"has no ModelPatcher\.add_patches"):
        host.ours("ApplyLoras", model=model, lora_stack=host.stack("anima.safetensors"))
    assert host.ours("VAELoader", vae_name="wan.safetensors").latent_channels == 16


def test_the_pack_registers_whatever_the_host_lacks(host, monkeypatch):
    from weightloom.nodes.extension import NODES

    for name in api.FUNCTIONS:
        api.host(name)
    for module, _, attribute in (name.partition(":") for name in api.FUNCTIONS):
        monkeypatch.delattr(sys.modules[module], attribute)
    assert len({node.define_schema().node_id for node in NODES}) == len(NODES) > 0


@pytest.mark.parametrize(
    ("number", "refused"), [("0.3.68", True), ("0.29.9", True), ("0.30.0", False), ("1.0.0", False)]
)
def test_an_old_host_gets_one_message(number, refused, host, monkeypatch, caplog):
    monkeypatch.setattr("comfyui_version.__version__", number)
    version.refuse_old_host.cache_clear()
    with caplog.at_level(logging.ERROR):
        answers = [getattr(weightloom, "NODE_CLASS_MAPPINGS", None) for _ in range(3)]
    version.refuse_old_host.cache_clear()
    assert answers == [{} if refused else None] * 3
    assert [f"needs ComfyUI 0.30 or newer, and this is {number}" in message for message in caplog.messages] == [
        True
    ] * refused


def test_disable_metadata_keeps_the_workflow_out(host, monkeypatch):
    from weightloom.loaders.host.saving.workflow import embedded_workflow

    prompt = {"1": {"class_type": "WeightloomConvert", "inputs": {}}}
    assert "prompt" in embedded_workflow(prompt, None, "1").fields
    monkeypatch.setattr("comfy.cli_args.args.disable_metadata", True)
    assert embedded_workflow(prompt, None, "1").fields == {}
