"""Our nodes among pipes, switches, lists and loops, through a real server, under each of the host's caches."""

import pytest
import torch
from comfy_server import serve
from support.files import read, relative_error, with_kohya_lora
from support.prompts import SAVE, loader, node, samples, sampling, stack
from support.random_models import main_layers, random_lora, random_model, write

CACHES = {"classic": ["--cache-classic"], "lru": ["--cache-lru", "20"], "none": ["--cache-none"]}
LAYER = "blocks.0.mlp.layer1.weight"


@pytest.fixture(scope="module", params=["default", "dynamic VRAM", *CACHES])
def any_server(request, base):
    if request.param in CACHES:
        with serve(base, options=CACHES[request.param]) as running:
            yield running
    else:
        yield request.getfixturevalue("server" if request.param == "default" else "dynamic_server")


def piped():
    """An FP8 model with a LoRA, which comes out of node "piped"."""
    return {
        "base": loader("anima", precision="fp8_scaled"),
        "other": loader("anima", "anima_b.safetensors"),
        "stack": stack("anima"),
        "applied": node("WeightloomApplyLoras", model=["base", 0], lora_stack=["stack", 0]),
        "pipe": node("ToPipe", model=["applied", 0]),
        "switch": node("Switch", first=["other", 0], second=["pipe", 0], use_second=True),
        "piped": node("FromPipe", pipe=["switch", 0]),
    }


def merge(ratio, a="piped"):
    return node("WeightloomMerge", model_a=[a, 0], model_b=["other", 0], method="blend", ratio=ratio)


def save(server, name):
    return node("WeightloomSaveModel", model=["model", 0], **SAVE | {"filename_prefix": f"{folder(server)}/{name}"})


def folder(server):
    return f"packs {server.process.pid}"


def drawn(server, graph):
    return samples(server, server.run(sampling("anima") | graph))


def test_each_ratio_of_a_list_is_saved_once_and_its_file_draws_what_was_sampled(any_server):
    graph = sampling("anima") | piped()
    graph |= {"ratios": node("FloatList", numbers="0.2 0.5 0.8"), "model": merge(["ratios", 0])}
    graph["save"] = save(any_server, "list")
    outputs = any_server.run(graph)
    reports = outputs["save"]["weightloom"]
    assert [report["summary"].split(" · ")[0] for report in reports] == [
        f"Saved list_0000{number}_.safetensors" for number in (1, 2, 3)
    ]
    lora = read(any_server.base / "models/loras/anima.safetensors")
    a, b = with_kohya_lora(random_model("anima"), lora, 0.8)[LAYER], random_model("anima", seed=2)[LAYER]
    for ratio, report, latent in zip((0.2, 0.5, 0.8), reports, outputs["samples"]["latents"], strict=True):
        name = f"{folder(any_server)}/{report['written'][0]}"
        sampled = samples(any_server, {"samples": {"latents": [latent]}})
        assert torch.equal(drawn(any_server, {"model": loader("anima", name)}), sampled)
        saved = read(any_server.base / "output/diffusion_models" / name, "net.")
        assert relative_error(saved[LAYER].float() * saved[f"{LAYER}_scale"], a.float().lerp(b.float(), ratio)) < 0.028

    again = any_server.run(graph)["save"]["weightloom"]
    assert [(one["written"], one["already_saved"]) for one in again] == [(one["written"], True) for one in reports]


def test_a_stock_merge_behind_a_pipe_scales_the_lora_away(any_server):
    def merged(first):
        return piped() | {"model": node("ModelMergeSimple", model1=[first, 0], model2=["other", 0], ratio=0.0)}

    assert torch.equal(drawn(any_server, merged("piped")), drawn(any_server, merged("base")))


def test_each_strength_of_a_list_scales_the_stack_and_a_repeat_is_seen_behind_a_pipe(any_server):
    graph = sampling("anima") | piped() | {"strengths": node("FloatList", numbers="0 0.5")}
    graph["model"] = node(
        "WeightloomApplyLoras", model=["piped", 0], lora_stack=["stack", 0], strength=["strengths", 0]
    )
    outputs = any_server.run(graph)
    off, halved = (samples(any_server, {"samples": {"latents": [one]}}) for one in outputs["samples"]["latents"])
    is_warned = ["already, from an earlier node" in str(one["warnings"]) for one in outputs["model"]["weightloom"]]
    assert is_warned == [False, True]
    for latent, strength in ((off, 0), (halved, 0.4)):
        row = node("WeightloomLoraStack", lora_name="anima.safetensors", strength_model=strength, strength_clip=0)
        second = {"row": row, "model": node("WeightloomApplyLoras", model=["piped", 0], lora_stack=["row", 0])}
        assert torch.equal(latent, drawn(any_server, piped() | second))
    assert not torch.equal(off, halved)


def test_a_model_that_was_compiled_by_block_draws_as_its_source(any_server):
    compiled = {name.replace("blocks.0.", "blocks.0._orig_mod."): one for name, one in random_model("anima").items()}
    path = write(any_server.base / f"models/diffusion_models/compiled {any_server.process.pid}.safetensors", compiled)
    found = drawn(any_server, {"model": loader("anima", path.name)})
    assert torch.equal(found, drawn(any_server, {"model": loader("anima")}))


def test_a_node_that_reads_patches_finds_the_lora(any_server):
    outputs = any_server.run(piped() | {"reader": node("ReadPatches", model=["piped", 0])})
    zeros = {name: torch.zeros(shape) for name, shape in main_layers("anima").items()}
    expected = with_kohya_lora(zeros, read(any_server.base / "models/loras/anima.safetensors"), 0.8)[LAYER]
    assert relative_error(torch.tensor(outputs["reader"]["change"][0]), expected) < 1e-5


def test_a_lora_that_another_node_found_by_its_own_rule_is_saved_again_once_it_is_replaced(any_server):
    stem = f"retrained {any_server.process.pid}"
    graph = {"base": loader("anima"), "model": node("LoraByStem", model=["base", 0], stem=stem)}
    graph["save"] = save(any_server, "stem")
    said = []
    for seed in (1, 1, 2):
        write(any_server.base / f"models/loras/{stem}.safetensors", random_lora(main_layers("anima"), seed=seed))
        said.append(any_server.run(graph)["save"]["weightloom"][0]["summary"].split(".")[0])
    assert said == ["Saved stem_00001_", "Already saved as stem_00001_", "Saved stem_00002_"]


def test_each_turn_of_a_loop_draws_its_own_merge(any_server):
    graph = sampling("anima") | piped() | {"start": node("LoopStart", value=0.25), "model": merge(["start", 0])}
    graph["end"] = node("LoopEnd", result=["sampler", 0], turns=3, step=0.25)
    graph["samples"] = node("SaveLatent", samples=["end", 0], filename_prefix="served/latent")
    outputs = any_server.run(graph)
    assert torch.equal(samples(any_server, outputs), drawn(any_server, piped() | {"model": merge(0.75)}))


def test_another_nodes_patch_on_a_layer_acts_through_the_merge(any_server):
    graph = {"a": loader("anima"), "other": loader("anima", "anima_b.safetensors")}
    before = drawn(any_server, graph | {"negated": node("NegateMlp", model=["a", 0]), "model": merge(0.4, "negated")})
    after = drawn(any_server, graph | {"merged": merge(0.4, "a"), "model": node("NegateMlp", model=["merged", 0])})
    assert torch.equal(before, after)
    assert not torch.equal(before, drawn(any_server, graph | {"model": merge(0.4, "a")}))
