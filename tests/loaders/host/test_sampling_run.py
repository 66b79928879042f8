"""A sampling run among other nodes' patches, caches, guiders and devices. The judge is stock samplers in a row."""

import copy
import gc
import weakref
from functools import partial
from itertools import pairwise

import pytest
import torch
from support.files import relative_error
from support.gguf_pack import as_gguf
from support.gpu_graphs import adapters_for
from support.gpu_states import second_device
from support.loras import apply, everywhere
from support.random_models import main_layers, random_model

from weightloom import WeightloomError
from weightloom.loaders.host.lora.model_loras import ModelLoras
from weightloom.loaders.host.lora.runtime_patches import runtime_patches_out

LAYERS = main_layers("z_image")
OUT = "layers.0.attention.out.weight"
PATH = f"diffusion_model.{OUT.removesuffix('.weight')}"
WHOLE = {"name": "z_image.safetensors"}
EARLY = WHOLE | {"end": 0.5}


@pytest.fixture
def base_model(host):
    return host.model("z_image.safetensors", "fp32")


def adapter(host, kind):
    tensors = adapters_for(*LAYERS[OUT], torch.Generator().manual_seed(3))[kind]
    return {"name": host.put("loras", kind, {OUT.removesuffix("weight") + role: one for role, one in tensors.items()})}


def assert_acts_in_the_first_step(host, ranged, whole, bare, **settings):
    expected = host.sample_in_turn([whole, bare], **settings)
    assert relative_error(host.sample_in_turn([bare], **settings), expected) > 1e-3
    assert relative_error(host.sample_in_turn([ranged], **settings), expected) < 1e-5


@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_a_range_acts_on_a_second_device(family, host, caplog):
    base, row = host.model(f"{family}.safetensors", "fp32"), {"name": everywhere(host, family)}
    with second_device() as split:
        ranged = split(apply(host, base, row | {"end": 0.5}))
        assert_acts_in_the_first_step(host, ranged, apply(host, base, row), base, cfg=3.0)
        (other,) = ranged.get_additional_models_with_key("multigpu")
        assert other.model is not base.model and other.loaded_size() > 0
        assert "forward" not in vars(other.model.get_submodule("diffusion_model.final_layer.linear"))
        assert other.injections == {}
    assert "did nothing" not in caplog.text


@pytest.mark.parametrize("kind", ["LoKr", "LoHa", "DoRA by rows", "DoRA by columns", "OFT", "LoRA"])
def test_any_adapter_keeps_to_its_range_on_gguf_layers_beside_a_plain_one(kind, host, base_model, caplog):
    packed, values = as_gguf(base_model, [name for name in LAYERS if LAYERS[name][1] % 32 == 0])
    unpacked = host.put("diffusion_models", "z_image_unpacked", random_model("z_image") | values)
    rows = (WHOLE, adapter(host, kind))
    stack = host.stack(rows[1]["name"], lora_stack=host.stack(WHOLE["name"]))
    ranged = apply(host, packed, *(row | {"end": 0.5} for row in rows))
    whole, bare = host.model(unpacked, "fp32", lora_stack=stack), host.model(unpacked, "fp32")
    assert_acts_in_the_first_step(host, ranged, whole, bare)
    assert "did nothing" not in caplog.text


def test_a_layer_that_lets_nobody_change_its_weight_is_refused_by_name(host, base_model):
    layer = base_model.get_model_object(PATH)
    layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight)
    assert_acts_in_the_first_step(host, apply(host, base_model, EARLY), apply(host, base_model, WHOLE), base_model)
    with pytest.raises(
        WeightloomError, match=r"LoKr.safetensors has to change the weight of .*attention.out.*range off\.$"
    ):
        host.sample(apply(host, base_model, adapter(host, "LoKr") | {"end": 0.5}))


def test_a_module_that_a_sibling_branch_swapped_in_does_not_take_the_lora(host, base_model):
    sibling, ranged = base_model.clone(), apply(host, base_model, EARLY)
    expected = host.sample_in_turn([apply(host, base_model, WHOLE), base_model])
    swapped = copy.deepcopy(base_model.get_model_object(PATH))
    swapped.weight.mul_(3)
    sibling.add_object_patch(PATH, swapped)
    host.sample(sibling)
    assert relative_error(host.sample_in_turn([ranged]), expected) < 1e-5


def test_a_layer_that_a_later_node_has_wrapped_is_refused_by_name(host, base_model):
    ranged = apply(host, base_model, EARLY)
    ranged.add_object_patch(PATH, torch.nn.Sequential(base_model.get_model_object(PATH)))
    with pytest.raises(WeightloomError, match=r"out.weight, and another node has put something else") as caught:
        host.sample(ranged)
    assert caught.tb  # which keeps the garbage collector from tidying up for us
    assert not any("forward" in vars(layer) for layer in base_model.model.modules())


@pytest.mark.parametrize("how", ["on the layer", "object patch"])
def test_another_packs_forward_runs_and_stays(how, host, base_model):
    layer = base_model.get_model_object(PATH)

    def shifted(x):
        return type(layer).forward(layer, x) + 0.5

    if how == "on the layer":
        layer.forward = shifted
    else:
        base_model.add_object_patch(f"{PATH}.forward", shifted)
    assert_acts_in_the_first_step(host, apply(host, base_model, EARLY), apply(host, base_model, WHOLE), base_model)
    assert layer.forward is shifted


def test_a_forward_that_is_wrapped_during_a_run_keeps_its_wrapper_and_loses_the_lora(host, base_model):
    layer, bare, calls = base_model.get_model_object(PATH), host.sample(base_model), []

    def wrap(*step):
        inner = layer.forward
        layer.forward = lambda x: calls.append(x) or inner(x)

    host.sample(apply(host, base_model, WHOLE | {"start": 0.5}), on_step=wrap)
    calls.clear()
    assert torch.equal(host.sample(base_model), bare) and calls


def test_the_stock_bypass_lora_acts_with_a_range_and_leaves_no_trace(host, base_model):
    bare = host.sample(base_model)
    inputs = {"model": base_model, "lora_name": "z_image.safetensors", "strength_model": -0.5}
    bypassed = host.stock("LoraLoaderBypassModelOnly", **inputs)
    assert_acts_in_the_first_step(host, apply(host, bypassed, EARLY), apply(host, bypassed, WHOLE), bypassed)
    assert torch.equal(host.sample(base_model), bare)


def test_a_model_that_is_loaded_again_or_cloned_during_a_run_has_its_lora_once(host):
    base = host.model("anima.safetensors", "fp32")
    ranged = apply(host, base, {"name": everywhere(host, "anima"), "end": 0.9})

    def load_again(*step):
        host.management.load_models_gpu([ranged])  # as a ControlNet does, after it has used the VAE
        ranged.clone()

    assert torch.equal(host.sample(ranged, on_step=load_again), host.sample(ranged))


def test_a_run_that_fails_leaves_the_model_as_it_was_and_nothing_keeps_it_alive(host):
    base = host.model("anima.safetensors", "fp32")
    bare, ranged = host.sample(base), apply(host, base, {"name": everywhere(host, "anima"), "end": 0.5})
    before = dict(ranged.patches), ranged.patches_uuid, dict(ranged.injections)
    with pytest.raises(ZeroDivisionError):
        host.sample(ranged, on_step=lambda *step: 1 / 0)
    assert (ranged.patches, ranged.patches_uuid, ranged.injections) == before
    assert not any(getattr(layer, "weight_function", ()) for layer in base.model.modules())
    assert torch.equal(host.sample(base), bare)
    host.free()
    gc.disable()
    try:
        host.sample(ranged)
        model = weakref.ref(base.model)
        del base, ranged, before
        assert model() is None
    finally:
        gc.enable()


def test_a_newer_hosts_fused_kernels_are_kept_off_a_layer_for_the_run(host, base_model):
    layer, seen = base_model.get_model_object(PATH), []
    layer.comfy_force_forward = False
    host.sample(apply(host, base_model, EARLY), on_step=lambda *step: seen.append(layer.comfy_force_forward))
    assert (seen, layer.comfy_force_forward) == ([True, True], False)


@pytest.mark.parametrize(("kind", "reads"), [("blocks", 2), ("everywhere", 4)])
def test_a_prompt_is_read_again_only_if_a_range_can_change_it(kind, reads, host):
    base, calls = host.model("anima.safetensors"), []
    base.model.diffusion_model.llm_adapter.register_forward_hook(lambda *call: calls.append(1))
    name = everywhere(host, "anima") if kind == "everywhere" else "anima.safetensors"
    host.sample(apply(host, base, {"name": name, "end_at_step": 2}), steps=4)
    assert len(calls) == reads


def test_a_norm_in_animas_adapter_keeps_to_its_range(host):
    base = host.model("anima.safetensors", "fp32")
    size = base.model.diffusion_model.llm_adapter.norm.weight.shape
    row = {"name": host.put("loras", "norm", {"diffusion_model.llm_adapter.norm.diff": torch.full(size, 3.0)})}
    assert_acts_in_the_first_step(host, apply(host, base, row | {"end": 0.5}), apply(host, base, row), base)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("cache", ["EasyCache", "LazyCache"])
def test_a_cache_reuses_nothing_across_a_change_of_loras_and_goes_on_as_a_new_one(cache, is_last, host, caplog):
    def cached(model):
        return host.stock(cache, model=model, reuse_threshold=3.0, start_percent=0.0, end_percent=1.0, verbose=False)

    base, row = host.model("anima.safetensors", "fp32"), {"name": "anima.safetensors"}
    middle = row | {"start_at_step": 4, "end_at_step": 8}
    ranged = cached(apply(host, base, middle)) if is_last else apply(host, cached(base), middle)
    calls = []
    base.model.diffusion_model.final_layer.register_forward_hook(lambda *call: calls.append(1))
    found = host.sample_in_turn([ranged], steps=12)
    assert len(calls) < 12
    expected = host.sample_in_turn([cached(base), cached(apply(host, base, row)), cached(base)], steps=12)
    assert relative_error(found, expected) < 1e-5
    assert "did nothing" not in caplog.text


def guided(guider, cfg, sigmas=(1.0, 0.75, 0.0), sampler=None):
    import comfy.samplers

    prompt = [[torch.ones(1, 6, 2560), {}]]
    guider.set_conds(prompt, prompt)
    guider.set_cfg(cfg)
    noise = torch.randn(1, 16, 4, 4, generator=torch.Generator().manual_seed(0))
    sampler = comfy.samplers.KSAMPLER(sampler) if sampler else comfy.samplers.sampler_object("euler")
    return guider.sample(noise, torch.zeros_like(noise), sampler, torch.tensor(sigmas), disable_pbar=True)


def test_a_range_on_only_a_guiders_second_model_is_refused_with_a_remedy_that_works(
    host, base_model, caplog, monkeypatch
):
    from comfy.samplers import CFGGuider
    from comfy_extras.nodes_custom_sampler import Guider_DualModel

    first, second = host.model("z_image_b.safetensors"), apply(host, base_model, EARLY)
    with pytest.raises(WeightloomError, match="pass the first through Apply LoRAs too"):
        guided(Guider_DualModel(first, second), 0.0)
    found = guided(Guider_DualModel(apply(host, first), second), 0.0)
    assert relative_error(found, guided(CFGGuider(second), 1.0)) < 1e-5
    assert "did nothing" not in caplog.text
    guided(Guider_DualModel(apply(host, base_model), second), 2.0)  # the host holds one set of weights for both
    assert "the guider never ran its model" in caplog.text
    noted = []
    monkeypatch.setattr("weightloom.loaders.host.lora.sampling_run.note_steps", lambda *facts: noted.append(facts[2]))
    guided(Guider_DualModel(apply(host, base_model), second), 2.0)
    assert noted == [[]]


def test_a_sampler_that_goes_around_the_guider_keeps_to_the_range(host, base_model):
    import comfy.samplers

    def euler(model, x, sigmas, extra_args, **others):
        guider = model.inner_model
        for sigma, following in pairwise(sigmas):
            inputs = (guider.inner_model, [guider.conds["positive"]], x, sigma[None], extra_args["model_options"])
            x = torch.lerp(comfy.samplers.calc_cond_batch(*inputs)[0], x, following / sigma)
        return x

    run = partial(guided, comfy.samplers.CFGGuider(apply(host, base_model, EARLY)), 1.0)
    assert relative_error(run(sampler=euler), run()) < 1e-5


def test_a_sampler_with_no_step_warns_of_nothing(host, base_model, caplog):
    from comfy.samplers import CFGGuider

    guided(CFGGuider(apply(host, base_model, EARLY)), 1.0, sigmas=[0.5])
    assert "did nothing" not in caplog.text


def test_loras_of_several_ranges_are_one_product_in_a_step(host, base_model):
    def products(*rows):
        model = apply(host, base_model, *rows)
        with torch.profiler.profile() as profile:
            host.sample(model, steps=1)
        return sum(event.name == "aten::addmm_" for event in profile.events())

    assert products(EARLY, WHOLE | {"end": 0.7}, WHOLE | {"end": 0.9}) == products(EARLY) == len(LAYERS)


def test_a_layer_that_stops_letting_its_weight_be_changed_is_refused_too(host, base_model):
    layer, calls = base_model.get_model_object(PATH), []

    def cached_after_once(x):
        calls.append(x)
        return type(layer).forward(layer, x) if len(calls) == 1 else torch.nn.functional.linear(x, layer.weight)

    layer.forward = cached_after_once
    with pytest.raises(WeightloomError, match="has to change the weight"):
        host.sample(apply(host, base_model, adapter(host, "LoKr") | {"end_at_step": 5}))


def test_a_layer_of_torchs_own_keeps_to_a_range(host, base_model):
    expected = host.sample_in_turn([apply(host, base_model, WHOLE), base_model])
    plain = torch.nn.Linear(*reversed(LAYERS[OUT]), bias=False)
    plain.weight = base_model.get_model_object(PATH).weight
    base_model.get_model_object(PATH.rpartition(".")[0]).out = plain
    assert relative_error(host.sample_in_turn([apply(host, base_model, EARLY)]), expected) < 1e-5


@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e4m3fn"])
def test_a_norms_change_is_not_rounded_to_fp8_and_is_gone_after_the_run(weight_dtype, host, narrow_adapter):
    base = host.stock_model("anima_narrow.safetensors", weight_dtype)
    norm, seen = base.model.diffusion_model.t_embedding_norm, []
    before = norm.weight.float().clone()
    name = host.put("loras", "norm", {"diffusion_model.t_embedding_norm.diff": torch.full_like(before, 0.01)})
    late = apply(host, base, {"name": name, "start_at_step": 1})
    # The injections keep the run alive, as an error's traceback would.
    host.sample(late, size=16, on_step=lambda *step: seen.append((norm.weight.float() - before, dict(late.injections))))
    assert [round(float(change.mean()), 3) for change, _ in seen] == [0, 0.01]
    assert torch.equal(norm.weight.float(), before)


@pytest.mark.parametrize(
    ("free", "is_partly_loaded", "place"), [(1e12, False, "meta"), (0, False, "cpu"), (1e12, True, "cpu")]
)
def test_factors_stay_off_a_gpu_that_has_no_room(free, is_partly_loaded, place, host, base_model):
    ranged = apply(host, base_model, EARLY)
    ranged.load_device, ranged.get_free_memory = torch.device("meta"), lambda device: free
    ranged.model.model_lowvram = is_partly_loaded
    with runtime_patches_out(ranged) as by_key:
        loras = ModelLoras(by_key)
        loras.bind(ranged)
        loras.unbind()
    assert loras.layers[f"{PATH}.weight"].groups[0].products[0].down.device.type == place


def test_a_chain_of_nodes_opens_one_run(host, base_model):
    assert len(apply(host, apply(host, base_model, EARLY), WHOLE).get_all_wrappers("outer_sample")) == 1


def test_the_host_patches_again_for_a_later_nodes_new_strength_and_hears_of_other_layers(host, base_model):
    ranged, inputs = apply(host, base_model, EARLY), {"lora_name": WHOLE["name"]}
    weak, strong = (host.stock("LoraLoaderModelOnly", model=ranged, strength_model=at, **inputs) for at in (0.2, 1))
    assert relative_error(host.sample(weak), host.sample(strong)) > 1e-3
    ids = []
    for model in (ranged, apply(host, base_model, adapter(host, "LoRA") | {"end": 0.5})):
        host.sample(model)
        ids.append(model.model.current_weight_patches_uuid)
    assert ids[0] != ids[1]


def test_a_later_nodes_wrapper_acts_on_a_quantised_weight_with_its_lora(host):
    base = host.model("z_image.safetensors", "fp8_scaled")
    with_lora = apply(host, base, adapter(host, "LoRA"))
    for model in (base, with_lora):
        model.add_weight_wrapper(f"{PATH}.weight", torch.zeros_like)
    assert torch.equal(host.sample(with_lora), host.sample(base))
