"""LoRAs for part of the steps. The judge is stock samplers in a row, with and without the LoRA baked in."""

import json
from functools import partial

import pytest
import torch
from support.files import relative_error
from support.gpu_states import PARTLY_UNLOADED, PLAIN, held
from support.loras import apply, everywhere
from support.random_models import main_layers, random_lora, random_model

from weightloom import WeightloomError
from weightloom.loaders.host.lora.step_ranges import Schedule


@pytest.mark.parametrize("state", [PLAIN, PARTLY_UNLOADED])
@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_a_range_equals_three_samplers_and_leaves_no_trace(family, state, host, caplog):
    name, base = everywhere(host, family), host.model(f"{family}.safetensors", "fp32")
    baked = host.model(f"{family}.safetensors", "fp32", lora_stack=host.stack(name, block_weights="0=0.5"))
    ranged = apply(host, base, {"name": name, "start": 0.25, "end": 0.5, "block_weights": "0=0.5"})
    with held(state):
        bare = host.sample_in_turn([base], steps=4)
        expected = host.sample_in_turn([base, baked, base, base], steps=4)
        assert relative_error(bare, expected) > 0.01
        assert relative_error(host.sample_in_turn([ranged], steps=4), expected) < 1e-4
        assert relative_error(host.sample_in_turn([ranged] * 4, steps=4), expected) < 1e-4  # a sampler split in four
        assert torch.equal(host.sample_in_turn([base], steps=4), bare)
    assert "did nothing" not in caplog.text


def test_a_lora_on_animas_adapter_alone_keeps_to_its_range(host):
    layer = "llm_adapter.blocks.0.cross_attn.v_proj"
    name = host.put("loras", "adapter", random_lora({layer: random_model("anima")[f"{layer}.weight"].shape}, size=2))
    base = host.model("anima.safetensors")
    whole = apply(host, base, {"name": name})
    for steps, turns in (({"end": 0.5}, [whole, base]), ({"start": 0.5}, [base, whole])):
        expected = host.sample_in_turn(turns)
        assert relative_error(host.sample_in_turn([base]), expected) > 1e-3
        assert relative_error(host.sample_in_turn([apply(host, base, {"name": name} | steps)]), expected) < 1e-5


def test_a_later_dora_acts_on_the_weight_with_the_ranged_lora_in_it(host):
    tensors = random_lora({"blocks.0.mlp.layer1": main_layers("anima")["blocks.0.mlp.layer1.weight"]}, size=0.5)
    rows = len(tensors["lora_unet_blocks_0_mlp_layer1.lora_up.weight"])
    dora = {
        "name": host.put("loras", "dora", tensors | {"lora_unet_blocks_0_mlp_layer1.dora_scale": torch.ones(rows, 1)})
    }
    lora, base = {"name": "anima.safetensors", "strength": 4}, host.model("anima.safetensors")
    expected = host.sample_in_turn([apply(host, base, lora, dora), apply(host, base, dora)])
    early = lora | {"end": 0.5}
    for model in (apply(host, base, early, dora), apply(host, apply(host, base, early), dora)):
        assert relative_error(host.sample_in_turn([model]), expected) < 1e-5


def test_nothing_is_patched_during_a_run_or_for_a_new_range(host, monkeypatch):
    base = host.model("anima.safetensors")
    host.sample(apply(host, base, {"name": "anima.safetensors", "end": 0.5}))
    monkeypatch.setattr("comfy.model_patcher.ModelPatcher.patch_weight_to_device", None)
    host.sample(apply(host, base, {"name": "anima.safetensors", "start": 0.5}))


def test_whatever_would_bake_it_in_is_refused_and_the_model_is_unharmed(host, tmp_path):
    import comfy.sd

    base = host.model("anima.safetensors")
    bare = host.sample(base)
    host.free()
    stack = host.stack("anima.safetensors", end=0.4, lora_stack=host.stack("anima_small.safetensors"))
    ranged = host.ours("ApplyLoras", model=base, lora_stack=stack)[0]
    other = host.model("anima_b.safetensors")
    for job in (
        lambda: host.model("anima.safetensors", lora_stack=stack),
        lambda: host.save("Convert", file_name="diffusion_models/anima.safetensors", lora_stack=stack),
        lambda: host.save("SaveLora", lora_stack=stack, rank=0),
        lambda: host.save(model=ranged),
        lambda: host.save("ExtractLora", model=ranged, base_model=base, rank=2),
        lambda: host.ours("Merge", model_a=other, model_b=ranged, method="blend", ratio=0.5),
        lambda: comfy.sd.save_checkpoint(str(tmp_path / "stock.safetensors"), ranged),
        lambda: host.sample(host.stock("ModelMergeSimple", model1=ranged, model2=other, ratio=0.5)),
        lambda: host.sample(host.stock("ModelMergeSimple", model1=other, model2=ranged, ratio=0.5)),
    ):
        with pytest.raises(WeightloomError, match=r"anima.safetensors acts only from 0 to 0.4 of the denoising"):
            job()
    assert torch.equal(host.sample(base), bare)


def test_text_encoder_layers_apply_whole_and_the_report_says_so(host):
    layer = "layers.0.mlp.up_proj"
    tensors = random_lora({layer: main_layers("qwen3")[f"{layer}.weight"]}, "lora_te", size=1)
    name = host.put("loras", "both", tensors | random_lora(main_layers("anima")))
    loader = {"encoder_name": "qwen3.safetensors", "precision": "keep"}
    inputs = {"model": host.model("anima.safetensors"), "clip": host.ours("Qwen3Loader", **loader)}
    whole = host.encode(host.ours("ApplyLoras", lora_stack=host.stack(name), **inputs)[1])[0]
    clip = host.ours("ApplyLoras", lora_stack=host.stack(name, end=0.3), **inputs)[1]
    assert "are applied whole" in host.report["text"]
    assert torch.equal(host.encode(clip)[0], whole)
    host.ours("Qwen3Loader", lora_stack=host.stack(name, end=0.3), **loader)
    assert "are applied whole" in host.report["text"]


@pytest.mark.parametrize("scheduler", ["simple", "karras", "linear_quadratic"])
def test_steps_are_counted_as_ksampler_advanced_counts_them(scheduler, host):
    base = host.model("z_image.safetensors", "fp32")
    baked = host.model("z_image.safetensors", "fp32", lora_stack=host.stack("z_image.safetensors"))
    sample = partial(host.sample_in_turn, steps=6, scheduler=scheduler)
    for steps, turns in (
        ({"end_at_step": 2}, [baked, base, base]),
        ({"start_at_step": 2, "end_at_step": 4}, [base, baked, base]),
        ({"start_at_step": 3}, [base, baked]),
    ):
        ranged = host.ours("ApplyLoras", model=base, lora_stack=host.stack("z_image.safetensors", **steps))[0]
        expected = sample(turns)
        assert relative_error(sample([ranged]), expected) < relative_error(sample([base]), expected) / 100
    first = apply(host, base, {"name": "z_image.safetensors", "end_at_step": 1})
    assert relative_error(sample([first] * 2), sample([baked, base, base] * 2)) < 1e-5  # in each sampler's own steps


@pytest.mark.parametrize(
    ("sigmas", "calls", "steps"),
    [
        ([1.0, 0.5, 0.2, 0.0], [0.9999, 0.7, 0.5000001, 0.4, 0.2], [0, 0, 1, 1, 2]),  # two calls a step
        ([1.0, 0.5, 0.2, 0.0], [1.0, 0.5, 0.2, 0.5], [0, 1, 2, 1]),  # looking ahead
        ([1.0, 0.5, 0.2, 0.5, 0.2, 0.0], [1.0, 0.5, 0.2, 0.5, 0.2], [0, 1, 2, 3, 4]),  # a restart
        ([0.1, 0.5, 1.0], [0.1, 0.3, 0.5, 0.7], [0, 0, 1, 1]),  # unsampling
    ],
)
def test_a_call_belongs_to_the_step_that_its_noise_level_is_in(sigmas, calls, steps):
    schedule = Schedule(sigmas, True, sigmas[0])
    assert [schedule.move_to(sigma) or schedule.step for sigma in calls] == steps


@pytest.mark.parametrize(
    ("steps", "denoise", "warning"),
    [
        ({"start": 0.1, "end": 0.4}, 1.0, "from 0.1 to 0.4 of the denoising, and none of the sampler's 2 steps begins"),
        ({"end": 0.3}, 0.4, "from 0 to 0.3 of the denoising, and the sampler starts after that. Raise its denoise"),
        ({"start_at_step": 2}, 1.0, "from step 3 on, and the sampler has only 2 steps"),
    ],
)
def test_a_range_that_no_step_falls_in_is_warned_of_whatever_ran_before(steps, denoise, warning, host, caplog):
    base = host.model("anima.safetensors")
    ranged = apply(host, base, {"name": "anima.safetensors"} | steps)
    host.sample_in_turn([ranged], steps=8)
    assert "did nothing" not in caplog.text
    assert torch.equal(*(host.sample_in_turn([model], denoise=denoise) for model in (ranged, base)))
    assert caplog.text.count("did nothing") == 1
    assert f"anima.safetensors did nothing: it acts {warning}" in caplog.text


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ({"start_at_step": 2, "end_at_step": 2}, "make start_at_step the smaller"),
        ({"start_at_step": -1}, "Give both from 0 to 10000"),
        ({"end": 0.5, "end_at_step": 2}, "two kinds of range"),
    ],
)
def test_a_bad_count_of_steps_is_refused_when_queueing(steps, cause, host):
    assert cause in host.nodes["Loras"].validate_inputs(json.dumps([{"name": "anima.safetensors"} | steps]))
    assert cause in host.nodes["LoraStack"].validate_inputs("anima.safetensors", **steps)


def test_a_row_takes_only_whole_steps(host):
    assert host.nodes["Loras"].validate_inputs('[{"name": "anima.safetensors", "end_at_step": "2"}]') is True
    assert "Use a whole number" in host.nodes["Loras"].validate_inputs('[{"name": "a", "end_at_step": 0.5}]')


@pytest.mark.parametrize(
    ("second", "is_twice"), [({"start_at_step": 1}, True), ({"start_at_step": 2}, False), ({"start": 0.5}, False)]
)
def test_a_lora_is_on_twice_only_in_steps_that_are_known_to_be_shared(second, is_twice, host):
    host.stack("anima.safetensors", lora_stack=host.stack("anima.safetensors", end_at_step=2), **second)
    assert ("is on twice" in host.report["text"]) == is_twice


@pytest.mark.parametrize(("start", "end"), [(0.5, 0.5), (0.6, 0.2), (-0.1, 1), (0, 30)])
def test_a_bad_range_is_refused_when_queueing(start, end, host):
    rows = json.dumps([{"name": "anima.safetensors", "start": start, "end": end}])
    assert "is set to act from" in host.nodes["Loras"].validate_inputs(rows)
    assert "is set to act from" in host.nodes["LoraStack"].validate_inputs("anima.safetensors", "", start, end)
