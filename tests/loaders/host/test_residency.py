"""An earlier merge or load gives up its weights for the next, and is the same model if it is used again."""

import pytest
import torch
from support.random_models import main_layers

from weightloom.loaders.host.loading import residency
from weightloom.loaders.host.loading.deferred import children_of, is_waiting

LAYER = next(iter(main_layers("anima")))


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


@pytest.mark.parametrize("make", [merge, with_lora, quantised])
def test_only_the_latest_try_holds_weights_and_each_draws_the_same_again(make, host):
    tries, drawn = [], []
    for value in (0.2, 0.5, 0.8):
        tries.append(make(host, value))
        drawn.append(host.sample(tries[-1]))
    assert [weight_of(model).is_meta for model in tries] == [True, True, False]
    assert not torch.equal(drawn[0], drawn[1])
    assert torch.equal(host.sample(tries[0].clone()), drawn[0])
    assert [weight_of(model).is_meta for model in tries] == [False, True, True]


def test_a_text_encoder_gives_way_to_the_next_one_and_not_to_a_model(host):
    def encode(clip):
        return host.stock("CLIPTextEncode", clip=clip, text="a fox")[0][0]

    first = host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="int8")
    expected = encode(first)
    residency._tenants[first.patcher.model].filled_in = "an earlier node"
    host.sample(merge(host, 0.5))
    assert not is_waiting(first.patcher.model)
    host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="fp8_scaled")
    assert is_waiting(first.patcher.model)
    assert torch.equal(encode(first), expected)


def test_two_merges_that_gave_way_can_be_loaded_together(host):
    first, second = merge(host, 0.2), merge(host, 0.8)
    expected = [host.sample(first), host.sample(second)]
    host.sample(merge(host, 0.5))
    host.management.load_models_gpu([first, second])
    assert not weight_of(first).is_meta and not weight_of(second).is_meta
    assert torch.equal(torch.cat([host.sample(first), host.sample(second)]), torch.cat(expected))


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


def test_a_merge_that_will_not_fit_says_so_before_it_is_computed(host, monkeypatch):
    earlier = merge(host, 0.1)
    host.sample(earlier)
    monkeypatch.setattr(residency, "free_ram", lambda: 1000)
    merge(host, 0.5)
    assert not any("of RAM" in warning for warning in host.report["warnings"])  # the earlier one makes room
    z_image = host.model("z_image.safetensors")
    merged = host.ours("Merge", model_a=z_image, model_b=z_image, method="blend", ratio=0.5)
    assert any("of RAM, and only" in warning for warning in host.report["warnings"])
    assert is_waiting(merged.model)
