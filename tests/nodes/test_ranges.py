"""A job with a range of steps through a real server, under the plain patcher and under dynamic VRAM."""

import json

import pytest
import torch
from support.files import read, relative_error
from support.gpu_graphs import adapters_for
from support.prompts import SAVE, loader, node, samples, sampling, saved_name
from support.random_models import main_layers, write

PLAIN, LOKR = {"name": "anima.safetensors", "strength": 2}, {"name": "ranges/lokr.safetensors"}
SETTINGS = {"positive": ["text", 0], "negative": ["text", 0], "cfg": 1.0, "sampler_name": "euler", "scheduler": "beta"}


@pytest.fixture(scope="module", autouse=True)
def _lokr(base):
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in main_layers("anima").items():
        for role, tensor in adapters_for(*shape, generator)["LoKr"].items():
            tensors[name.removesuffix("weight") + role] = 2 * tensor
    write(base / "models/loras" / LOKR["name"], tensors)
    yield
    (base / "models/loras" / LOKR["name"]).unlink()


def with_loras(name, *rows):
    applied = node("WeightloomApplyLoras", model=["base", 0], lora_stack=[f"{name} rows", 0])
    return {f"{name} rows": node("WeightloomLoras", loras=json.dumps(rows)), name: applied}


def two_passes(first, rest):
    """Eight steps, and then a second pass of four. Model `first` has the first two steps of each."""
    graph = sampling("anima") | {"base": loader("anima", precision="int8")}
    del graph["sampler"]
    latent = "latent"
    for name, steps, skipped in (("draft", 8, 0), ("sampler", 8, 4)):
        parts = [(first, skipped, steps)] if first == rest else [(first, skipped, skipped + 2), (rest, skipped + 2, 8)]
        for model, start, end in parts:
            part = name if end == steps else f"{name} start"
            graph[part] = node(
                "KSamplerAdvanced",
                **SETTINGS | {"model": [model, 0], "latent_image": [latent, 0], "noise_seed": 1, "steps": steps},
                **{"start_at_step": start, "end_at_step": end},
                add_noise="enable" if start == skipped else "disable",
                return_with_leftover_noise="disable" if end == steps else "enable",
            )
            latent = part
    return graph


@pytest.mark.parametrize("which", ["server", "dynamic_server"])
def test_a_lokr_acts_in_the_first_two_steps_of_each_pass_on_int8_and_the_rest_is_saved(which, request):
    server = request.getfixturevalue(which)
    models = with_loras("plain", PLAIN) | with_loras("both", LOKR, PLAIN)
    models |= with_loras("ranged", LOKR | {"end_at_step": 2}, PLAIN)
    job = server.queue(two_passes("ranged", "ranged") | models)
    found = samples(server, server.wait(job))
    expected = samples(server, server.run(two_passes("both", "plain") | models))
    save = node("WeightloomSaveModel", model=["plain", 0], **SAVE | {"precision": "fp8_scaled"})
    outputs = server.run(two_passes("plain", "plain") | models | {"save": save})
    without = samples(server, outputs)
    assert relative_error(found, expected) < relative_error(without, expected) / 10

    records = server.request(f"/weightloom/steps?prompt_id={job}")
    common = {"name": LOKR["name"], "start_at_step": 0, "end_at_step": 2, "steps": [1, 2], "warning": ""}
    assert [record.items() >= common.items() for record in records] == [True, True]
    assert [(record["node"], record["text"]) for record in records] == [
        ("draft", "steps 1\u20132 of 8"),
        ("sampler", "steps 1\u20132 of 4"),
    ]
    assert server.request("/weightloom/steps?prompt_id=none") == []

    saved = read(server.base / "output/diffusion_models" / saved_name(outputs), "net.")
    assert saved["blocks.0.mlp.layer1.weight"].dtype == torch.float8_e4m3fn
    reloaded = samples(server, server.run(two_passes("base", "base") | {"base": loader("anima", saved_name(outputs))}))
    bare = samples(server, server.run(two_passes("base", "base")))
    assert relative_error(reloaded, without) < relative_error(bare, without) / 4
