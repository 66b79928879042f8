"""ComfyUI as it runs on an NVIDIA GPU, with support/dynamic_vram.py standing in for the GPU."""

import pytest
import torch
from support.files import read, relative_error
from support.prompts import CHANGES, EVERY_RUN, SAVE, loader, node, samples, sampling, saved_name, stack
from support.random_models import STOCK_ANIMA, main_layers, random_lora, write
from workflows import as_prompt, example

import weightloom


def dynamic_loads(dynamic_server):
    return dynamic_server.log.read_text(errors="replace").count("prepared for dynamic VRAM loading")


@pytest.mark.parametrize("name", CHANGES)
def test_a_template_runs(name, dynamic_server):
    schemas, before = dynamic_server.request("/object_info"), dynamic_loads(dynamic_server)
    prompt = as_prompt(example(name, schemas, CHANGES[name] | EVERY_RUN), schemas)
    outputs = dynamic_server.run(prompt)
    for key, entry in prompt.items():
        if entry["class_type"] in ("SaveImage", "WeightloomCompare"):
            assert len(outputs[key]["images"]) == 1
            assert dynamic_loads(dynamic_server) > before
        elif entry["class_type"] in ("WeightloomSaveModel", "WeightloomConvert"):
            saved = dynamic_server.base / "output/diffusion_models" / saved_name({"save": outputs[key]})
            assert "intact" in weightloom.verify(saved).summary
        elif entry["class_type"].endswith("Lora"):
            assert outputs[key]["weightloom"][0]["summary"].endswith("verified")


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled", "int8"])
def test_a_merge_is_sampled_exactly_as_it_is_saved(precision, dynamic_server):
    graph = sampling("z_image") | {
        "a": loader("z_image", precision=precision),
        "stack": stack("z_image"),
        "applied": node("WeightloomApplyLoras", model=["a", 0], lora_stack=["stack", 0]),
        "b": loader("z_image", "z_image_b.safetensors"),
        "model": node("WeightloomMerge", model_a=["applied", 0], model_b=["b", 0], method="blend", ratio=0.3),
        "save": node("WeightloomSaveModel", model=["model", 0], **SAVE),
    }
    outputs = dynamic_server.run(graph)
    reloaded = dynamic_server.run(sampling("z_image") | {"model": loader("z_image", saved_name(outputs))})
    assert torch.equal(samples(dynamic_server, reloaded), samples(dynamic_server, outputs))


def test_a_model_that_the_stock_loader_casts_to_fp8_is_known_to_be_quantised(dynamic_server):
    layers = main_layers("anima", **STOCK_ANIMA)
    write(dynamic_server.base / "models/loras/faint.safetensors", random_lora(layers, size=0.005))
    graph = {
        "base": node("UNETLoader", unet_name="anima_stock.safetensors", weight_dtype="fp8_e4m3fn"),
        "stack": stack("faint"),
        "model": node("WeightloomApplyLoras", model=["base", 0], lora_stack=["stack", 0]),
        "save": node("WeightloomSaveModel", model=["base", 0], **SAVE),
    }
    outputs = dynamic_server.run(sampling("anima") | graph)
    report = outputs["model"]["weightloom"][0]
    assert (report["warnings"], f"runtime LoRAs on {len(layers)} quantised layers" in str(report)) == ([], True)
    saved = read(dynamic_server.base / "output/diffusion_models" / saved_name(outputs), "net.")
    source, name = (
        read(dynamic_server.base / "models/diffusion_models/anima_stock.safetensors", "net."),
        next(iter(layers)),
    )
    assert saved[name].dtype == torch.float8_e4m3fn
    assert relative_error(saved[name].float() * saved[f"{name}_scale"], source[name]) < 0.028  # rounded once


def test_two_merges_in_one_run_under_dynamic_vram(dynamic_server):
    def graph(ratio):
        merged = node("WeightloomMerge", model_a=["a", 0], model_b=["b", 0], method="blend", ratio=ratio)
        return sampling("anima") | {"a": loader("anima"), "b": loader("anima", "anima_b.safetensors"), "model": merged}

    alone = [samples(dynamic_server, dynamic_server.run(graph(ratio))) for ratio in (0.15, 0.85)]
    both = graph(0.15) | {"other": graph(0.85)["model"]}
    sampler = both["sampler"]["inputs"]
    both["sampler"] = node("KSampler", **sampler | {"negative": ["zero", 0]})  # unused at cfg 1, but not cached
    both["zero"] = node("ConditioningZeroOut", conditioning=["text", 0])
    both["second"] = node("KSampler", **both["sampler"]["inputs"] | {"model": ["other", 0]})
    both["second samples"] = node("SaveLatent", samples=["second", 0], filename_prefix="served/latent")
    outputs = dynamic_server.run(both)
    assert torch.equal(samples(dynamic_server, outputs), alone[0])
    assert torch.equal(samples(dynamic_server, {"samples": outputs["second samples"]}), alone[1])
