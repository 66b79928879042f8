"""What we use of ComfyUI exists, is listed in one place, and is missed politely."""

import importlib
import inspect
import logging
import re
import sys

import pytest
from environment import ROOT
from support.members import declared_members, foreign_members

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.host import api, version

SOURCES = [path for folder in ("loaders", "nodes") for path in (ROOT / folder).rglob("*.py")]


def source_without_the_lists():
    others = [path.read_text("utf-8") for path in SOURCES if path != ROOT / "loaders/host/api.py"]
    return "".join(others) + inspect.getsource(api.running_server)


@pytest.mark.parametrize("name", api.FUNCTIONS)
def test_the_host_has_the_function_and_takes_our_keywords(name, host):
    found = api.host(name)
    assert found is not None
    if api.FUNCTIONS[name]:
        assert set(api.FUNCTIONS[name]) <= set(inspect.signature(found).parameters)


def has_member(owner, name):
    module, _, attribute = owner.partition(":")
    found = importlib.import_module(module)
    if not attribute:
        return bool(re.search(rf'\.{name} ?= ?\w|setattr\(\s*\w+,\s*"{name}"', inspect.getsource(found)))
    found = getattr(found, attribute)
    if name in dir(found):
        return True
    sources = [inspect.getsource(kind) for kind in found.__mro__ if kind is not object]
    return bool(re.search(rf"\b(self|{attribute})\.{name}\b[^=\n(]*= ", "".join(sources)))


@pytest.mark.parametrize("owner", api.MEMBERS)
def test_the_hosts_objects_have_the_members(owner, host):
    assert [name for name in api.MEMBERS[owner] if not has_member(owner, name)] == []


def test_every_member_that_the_source_uses_is_listed():
    listed = {name for names in api.MEMBERS.values() for name in names} | set(api.OPTIONAL_MEMBERS)
    ours = declared_members(SOURCES)
    used = set()
    for path in (ROOT / "loaders/host").rglob("*.py"):
        used |= foreign_members(path.read_text("utf-8"), ours)
    assert used - listed == set()

    assert listed - set(re.findall(r'(?:[."]|def )(\w+)', source_without_the_lists())) == set()


def test_a_member_is_found_however_it_is_reached():
    source = """
import torch
def use(patcher: Any, report: Report):
    clone = patcher.clone_it()
    clone.new_member = getattr(clone, "looked_for", None), torch.zeros(1).float(), report.note
    return patcher.model.summary, host("a:b")().charts
"""
    found = foreign_members(source, {"note", "summary", "charts"})
    assert found == {"clone_it", "new_member", "looked_for", "model", "summary", "charts"}


def test_the_list_is_exactly_what_the_source_uses():
    pattern = r'"((?:comfy[\w.]*|execution|folder_paths|nodes|server):\w+)"'
    used = set(re.findall(pattern, source_without_the_lists()))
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


def test_the_host_is_not_blamed_for_an_object_that_is_not_its_own():
    with pytest.raises(AttributeError), api.explained():
        "another pack's text".add_patches()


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
