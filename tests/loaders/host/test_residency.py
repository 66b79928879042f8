"""A merge or a load gives up its weights when RAM is short, and is the same model if it is used again."""

import itertools
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.prompts import loader, node, sampling, stack
from support.random_models import main_layers

from weightloom.loaders.host.loading.deferred import children_of, is_waiting

LAYER = next(iter(main_layers("anima")))


@pytest.fixture
def short_of_ram(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000, total=16 << 30))


def merge(host, ratio):
    a, b = host.model("anima.safetensors"), host.model("anima_b.safetensors")
    return host.ours("Merge", model_a=a, model_b=b, method="blend", ratio=ratio)


def with_lora(host, strength):
    return host.model("anima.safetensors", lora_stack=host.stack("anima.safetensors", strength))


def quantised(host, strength):
    return host.model("anima.safetensors", "int8_convrot", lora_stack=host.stack("anima.safetensors", strength))


def weight_of(model):
    """As it is, with nothing computed for the asking."""
    return children_of(model.model)["diffusion_model"].get_parameter(LAYER)


def held_while_sampling(server, graph):
    """The most models that held computed weights after any sampler of this run."""
    graph = sampling("anima") | graph
    graph |= {
        "vae": node("WeightloomVAELoader", vae_name="wan.safetensors"),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "count": node("CountHeldMerges", image=["decode", 0]),
        "samples": node("PreviewImage", images=["count", 0]),
    }
    return max(server.run(graph)["count"]["held"])


def merging(ratio):
    merged = node("WeightloomMerge", model_a=["a", 0], model_b=["b", 0], method="blend", ratio=ratio)
    return {"a": loader("anima"), "b": loader("anima", "anima_b.safetensors"), "model": merged}


def test_each_run_holds_only_its_own_model(dynamic_server):
    loading = [
        {"stack": stack("anima"), "model": loader("anima", precision=precision, lora_stack=["stack", 0])}
        for precision in ("keep", "fp16")
    ]
    for graph in (merging(0.2), merging(0.3), *loading, merging(0.4)):
        assert held_while_sampling(dynamic_server, graph) == 1


def test_the_models_of_a_list_stay_while_there_is_room(dynamic_server):
    ratios = {"ratios": node("FloatList", numbers="0.1 0.6 0.7")}
    assert held_while_sampling(dynamic_server, ratios | merging(["ratios", 0])) == 3


def test_the_models_of_a_list_give_way_to_each_other_when_ram_is_short(dynamic_server):
    ratios = {"ratios": node("FloatList", numbers="0.15 0.65 0.75")}
    dynamic_server.run({"ram": node("UseUpRam", is_full=True)})
    try:
        assert held_while_sampling(dynamic_server, ratios | merging(["ratios", 0])) <= 1
    finally:
        dynamic_server.run({"ram": node("UseUpRam", is_full=False)})


@pytest.mark.usefixtures("short_of_ram")
@pytest.mark.parametrize("make", [merge, with_lora, quantised])
def test_only_the_latest_try_holds_weights_and_each_draws_the_same_again(make, host):
    tries, drawn = [], []
    for value in (0.2, 0.5, 0.8):
        tries.append(make(host, value))
        drawn.append(host.sample(tries[-1]))
    assert [weight_of(model).is_meta for model in tries] == [True, True, False]
    assert not any(torch.equal(*pair) for pair in itertools.pairwise(drawn))
    assert torch.equal(host.sample(tries[0].clone()), drawn[0])
    assert [weight_of(model).is_meta for model in tries] == [False, True, True]


@pytest.mark.usefixtures("short_of_ram")
def test_a_model_gives_way_whole_after_a_stock_save_and_an_unload_outside_a_run(host):
    base = host.model("anima.safetensors", "fp8_scaled")
    model = host.stock("LoraLoaderModelOnly", model=base, lora_name="anima.safetensors", strength_model=0.8)
    host.stock("ModelSave", model=model, filename_prefix="diffusion_models/scratch/stock")
    expected = host.sample(model)
    with torch.inference_mode(False):  # as the Unload Models button does it
        host.management.unload_all_models()
    host.model("anima.safetensors", "int8")
    assert weight_of(base).is_meta
    assert torch.equal(host.sample(model), expected)


@pytest.mark.usefixtures("short_of_ram")
def test_a_text_encoder_that_gave_way_encodes_the_same_again(host):
    from comfy_execution.utils import CurrentNodeContext

    first = host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="int8")
    expected, merged = host.encode(first)[0], merge(host, 0.5)
    with CurrentNodeContext("run", "a later node"):
        host.sample(merged)
    assert is_waiting(first.patcher.model)
    assert torch.equal(host.encode(first)[0], expected)


@pytest.mark.usefixtures("short_of_ram")
def test_two_merges_that_gave_way_can_be_loaded_together(host):
    first, second = merge(host, 0.2), merge(host, 0.8)
    expected = [host.sample(first), host.sample(second)]
    host.sample(merge(host, 0.5))
    host.management.load_models_gpu([first, second])
    assert not weight_of(first).is_meta and not weight_of(second).is_meta
    assert torch.equal(torch.cat([host.sample(first), host.sample(second)]), torch.cat(expected))


@pytest.mark.usefixtures("short_of_ram")
def test_another_nodes_edit_and_a_tensor_that_it_holds_survive(host):
    first = merge(host, 0.2)
    host.sample(first)
    weight_of(first).mul_(2)
    edited = host.sample(first)
    held = {name: tensor for name, tensor in first.model.state_dict().items() if "blocks.1." in name}
    copies = {name: tensor.clone() for name, tensor in held.items()}
    before = host.save(model=first)[0].read_bytes()

    host.sample(merge(host, 0.9))
    assert is_waiting(first.model)
    assert held and all(torch.equal(held[name], copies[name]) for name in held)
    assert host.save(model=first)[0].read_bytes() == before
    assert torch.equal(host.sample(first), edited)


@pytest.mark.usefixtures("short_of_ram")
def test_a_merge_that_will_not_fit_says_so_before_it_is_computed(host):
    host.free()
    earlier = merge(host, 0.1)
    assert any("of RAM, and only" in warning for warning in host.report["warnings"])
    assert is_waiting(earlier.model)
    host.sample(earlier)
    merge(host, 0.5)
    assert not any("of RAM" in warning for warning in host.report["warnings"])  # the earlier one makes room
