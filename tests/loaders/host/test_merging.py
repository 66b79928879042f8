"""A merge is a model of its own, which is computed when it is first needed."""

import weakref
from collections import OrderedDict, namedtuple
from functools import partial, reduce
from types import MethodType, SimpleNamespace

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


Holder = namedtuple("Holder", "layer")


class Slotted:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer


def _in_a_local_class(layer):
    class Patch:
        held = layer

    return Patch()


def _in_a_function_that_holds_itself(layer):
    def find(depth=1):
        return find(0) if depth else layer

    return find


_KEPT = {}


def _from_a_global():
    return _KEPT["layer"]


HOLDERS = {
    "namedtuple": Holder,
    "weakref": weakref.ref,
    "weak proxy": weakref.proxy,
    "set": lambda layer: {layer},
    "key": lambda layer: {layer: 1},
    "ordered dict": lambda layer: OrderedDict(layer=layer),
    "slots": Slotted,
    "deep object": lambda layer: reduce(lambda inner, _: SimpleNamespace(inner=inner), range(6), layer),
    "local class": _in_a_local_class,
    "recursion": _in_a_function_that_holds_itself,
    "global": lambda layer: _KEPT.update(layer=layer) or _from_a_global,
    "view of a weight": lambda layer: layer.weight.detach()[1:],
}


@pytest.mark.parametrize("form", HOLDERS)
def test_a_patch_that_holds_the_inputs_layer_in_any_other_form_is_left_out_and_named(form, host):
    base = host.model("anima.safetensors")
    held = HOLDERS[form](base.model.diffusion_model.final_layer.linear)
    base.add_object_patch("diffusion_model.final_layer.linear.forward", lambda x: held)
    merged = merge(host, base)
    _KEPT.clear()
    assert "lacks diffusion_model.final_layer.linear.forward" in str(host.report["warnings"])
    assert merged.object_patches == {}


def test_a_patcher_in_another_nodes_attachment_is_left_out_and_another_models_is_carried(host):
    base, other = host.model("anima.safetensors"), SimpleNamespace(patcher=host.model("anima_b.safetensors"))
    base.set_attachments("ours", SimpleNamespace(patcher=base.clone()))
    base.set_attachments("other", other)
    merged = merge(host, base)
    assert "lacks ours." in str(host.report["warnings"])
    assert merged.attachments["other"] is other


def test_patches_that_share_their_state_still_do(host):
    base = host.model("anima.safetensors")
    state = {"layer": base.model.diffusion_model.final_layer.linear}
    base.model_options |= {"first": lambda: state, "second": partial(lambda given: given, state)}
    merged = merge(host, base)
    first, second = merged.model_options["first"](), merged.model_options["second"]()
    assert first is second and first["layer"] is merged.model.diffusion_model.final_layer.linear


def test_a_swapped_module_is_told_from_the_inputs_own_after_it_was_sampled(host):
    base, path = host.model("anima.safetensors"), "diffusion_model.blocks.0.mlp.activation"
    own, swapped = base.get_model_object(path), torch.nn.ReLU()
    base.add_object_patch(path, swapped)
    base.model_options["own"] = lambda: own
    host.sample(base)
    merged = merge(host, base)
    assert merged.object_patches[path] is swapped
    assert merged.model_options["own"]() is merged.model.get_submodule(path)
