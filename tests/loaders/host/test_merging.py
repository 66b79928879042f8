"""A merge is a model of its own, which is computed when it is first needed."""

from types import MethodType

import pytest
import torch
from support.files import assert_same, relative_error
from support.random_models import random_model

from weightloom.loaders.host.loading.deferred import is_waiting


def merge(host, a, b=None):
    return host.ours("Merge", model_a=a, model_b=b or host.model("anima_b.safetensors"), method="blend", ratio=0.25)


def test_saving_or_merging_again_computes_nothing_in_memory(host):
    first = merge(host, host.model("anima.safetensors", "fp8_scaled"))
    second = merge(host, first)
    before = host.save(model=second)[0]
    assert is_waiting(first.model) and is_waiting(second.model)
    host.sample(second)
    assert is_waiting(first.model) and not is_waiting(second.model)
    assert host.save(model=second)[0].read_bytes() == before.read_bytes()


def test_it_holds_one_copy_of_its_weights_however_often_it_is_loaded(host):
    merged = merge(host, host.model("anima.safetensors", "fp32"))
    places = []
    for _ in range(3):
        host.sample(merged)
        host.free()
        places.append([parameter.data_ptr() for parameter in merged.model.parameters()])
    assert (places[1:], merged.patches, merged.backup) == (places[:-1], {}, {})


def test_cancel_stops_it_while_it_is_computed_and_the_next_run_finishes(host):
    merged = merge(host, host.model("anima.safetensors", "fp32"))
    host.management.interrupt_current_processing()
    with pytest.raises(host.management.InterruptProcessingException):
        host.management.load_models_gpu([merged])
    assert is_waiting(merged.model)
    a, b = random_model("anima"), random_model("anima", seed=2)
    assert_same(host.weights(merged), {name: a[name].double().lerp(b[name].double(), 0.25) for name in a}, 1e-6)


@pytest.mark.parametrize("use", ["deep clone", "stock merge", "stock save"])
def test_the_stock_nodes_get_its_weights_before_it_was_ever_sampled(use, host):
    base = host.model("anima.safetensors", "fp32")
    expected, merged = host.sample(merge(host, base)), merge(host, base)
    if use == "deep clone":
        model = merged.clone(force_deepcopy=True)
    elif use == "stock merge":
        model = host.stock("ModelMergeSimple", model1=base, model2=merged, ratio=0.0)
    else:
        host.stock("ModelSave", model=merged, filename_prefix="diffusion_models/scratch/stock")
        model = host.model("scratch/stock_00001_.safetensors")
    assert relative_error(host.sample(model), expected) < 1e-5


def test_settings_carry_over_but_never_the_inputs_layers(host):
    def doubled(layer, x):
        return 2 * type(layer).forward(layer, x)

    def with_settings(model):
        model = host.stock("ModelSamplingAuraFlow", model=model, shift=7.0)
        layer = model.model.diffusion_model.final_layer.linear
        model.add_object_patch("diffusion_model.final_layer.linear.forward", MethodType(doubled, layer))
        return model

    base = host.model("anima.safetensors")
    expected = host.sample(with_settings(merge(host, base)))
    compiled = host.stock("TorchCompileModel", model=with_settings(base), backend="inductor")
    assert torch.equal(host.sample(merge(host, compiled)), expected)
    assert "lacks torch.compile" in str(host.report["warnings"])
    assert not torch.equal(host.sample(merge(host, base)), expected)
