"""LoRAs for part of the steps. The judge is stock samplers in a row, with and without the LoRA baked in."""

import json

import pytest
import torch
from support.files import relative_error
from support.gpu_states import PARTLY_UNLOADED, PLAIN, held
from support.random_models import main_layers, random_lora, random_model

from weightloom import WeightloomError


def apply(host, model, *rows, **inputs):
    stack = host.ours("Loras", loras=json.dumps(rows))[0]
    return host.ours("ApplyLoras", model=model, lora_stack=stack, **inputs)[0]


def everywhere(host, family):
    """A LoRA with a diff for every weight: norms, biases, pad tokens and Anima's adapter too."""
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, weight in random_model(family).items():
        module = name.removesuffix(".weight").removesuffix(".bias")
        role = "diff_b" if name.endswith(".bias") else "diff"
        if "llm_adapter.embed" not in name:
            size = float(weight.float().square().mean().sqrt()) / 5
            tensors[f"diffusion_model.{module}.{role}"] = torch.randn(weight.shape, generator=generator) * size
    return host.put("loras", "everywhere", tensors)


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
        with pytest.raises(WeightloomError, match=r"anima.safetensors acts only from 0 to 0.4 of the steps"):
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


def test_a_range_that_no_step_falls_in_is_warned_of(host, caplog):
    base = host.model("anima.safetensors")
    between = apply(host, base, {"name": "anima.safetensors", "start": 0.1, "end": 0.4})
    assert torch.equal(host.sample(between), host.sample(base))
    assert "anima.safetensors did nothing: it acts from 0.1 to 0.4" in caplog.text


@pytest.mark.parametrize(("start", "end"), [(0.5, 0.5), (0.6, 0.2), (-0.1, 1), (0, 30)])
def test_a_bad_range_is_refused_when_queueing(start, end, host):
    rows = json.dumps([{"name": "anima.safetensors", "start": start, "end": end}])
    assert "is set to act from" in host.nodes["Loras"].validate_inputs(rows)
    assert "is set to act from" in host.nodes["LoraStack"].validate_inputs("anima.safetensors", "", start, end)
