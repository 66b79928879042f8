"""Whole graphs through a real ComfyUI server's HTTP API."""

import json
import os
import urllib.error
from pathlib import Path
from urllib.parse import urlencode

import pytest
import torch
from comfy_server import PromptError, serve
from environment import ROOT
from help_pages import with_inputs
from support.files import DATA, metadata_of, read, relative_error
from support.foreign_models import foreign_tensors
from support.prompts import QWEN3, SAVE, loader, node, samples, sampling, saved_name, stack
from support.random_models import main_layers, random_lora, random_model, write

CARD_FIELDS = ("title", "author", "description", "license", "trigger_phrase")


def test_the_main_job_and_a_comfyui_without_the_pack_reloads_it(server, tmp_path):
    graph = sampling("anima", QWEN3) | {
        "first": stack("anima_stock"),
        "second": stack("anima_stock", lora_stack=["first", 0], block_weights="0-4=-0.5"),
        "model": loader("anima_stock", precision="fp8_scaled", lora_stack=["second", 0]),
        "vae": node("WeightloomVAELoader", vae_name="wan.safetensors"),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "picture": node("SaveImage", images=["decode", 0], filename_prefix="served/picture"),
        "save": node("WeightloomSaveModel", model=["model", 0], **SAVE),
    }
    outputs = server.run(graph, {"nodes": ["as the browser sent it"]})
    assert outputs["save"]["weightloom"][0]["summary"].endswith("verified")
    assert len(outputs["picture"]["images"]) == 1
    assert outputs["model"]["weightloom"][0]["summary"].startswith("Anima · 10 blocks · fp8_scaled")
    name = saved_name(outputs)
    path = server.base / "output/diffusion_models" / name
    metadata = metadata_of(path)
    assert metadata["format"] == "pt" and not {"workflow", "prompt"} & metadata.keys()
    listed = server.request("/object_info/WeightloomAnimaLoader")["WeightloomAnimaLoader"]["input"]["required"][
        "model_name"
    ]
    assert str(Path(name)) in listed[1]["options"]

    again = server.run(
        sampling("anima", QWEN3) | {"model": node("UNETLoader", unet_name=str(Path(name)), weight_dtype="default")}
    )
    assert torch.equal(samples(server, again), samples(server, outputs))

    (tmp_path / "models/diffusion_models").mkdir(parents=True)
    os.link(path, tmp_path / "models/diffusion_models/saved.safetensors")
    with serve(tmp_path) as stock:
        assert "WeightloomAnimaLoader" not in stock.request("/object_info")
        resave = node("ModelSave", model=["model", 0], filename_prefix="stock")
        stock.run({"model": node("UNETLoader", unet_name="saved.safetensors", weight_dtype="default"), "save": resave})
    ours, theirs = read(path, "net."), read(next(tmp_path.glob("output/stock*")), "model.diffusion_model.")
    assert all(
        torch.equal(theirs[key].float(), tensor.float()) for key, tensor in ours.items() if "comfy_quant" not in key
    )


def builds(family):
    lora = {"model": ["base", 0], "lora_name": f"{family}.safetensors", "strength_model": 0.8}
    return {
        "loader": loader(family, precision="int8", lora_stack=["stack", 0]),
        "apply": node("WeightloomApplyLoras", model=["base", 0], lora_stack=["stack", 0]),
        "stock lora": node("LoraLoaderModelOnly", **lora),
        "bypass": node("LoraLoaderBypassModelOnly", **lora),
        "stock merge": node("ModelMergeSimple", model1=["base", 0], model2=["other", 0], ratio=0.7),
        "merge": node("WeightloomMerge", model_a=["base", 0], model_b=["other", 0], method="blend", ratio=0.3),
    }


@pytest.mark.parametrize("build", builds(""))
@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_the_saved_file_gives_the_live_models_output(family, build, server):
    inputs = {
        "base": loader(family, precision="fp32"),
        "other": loader(family, f"{family}_b.safetensors"),
        "stack": stack(family),
    }
    save = node("WeightloomSaveModel", model=["model", 0], embed_workflow=False, **SAVE)
    outputs = server.run(sampling(family) | inputs | {"model": builds(family)[build], "save": save})
    assert "prompt" not in metadata_of(server.base / "output/diffusion_models" / saved_name(outputs))
    precision = "keep" if build == "loader" else "fp32"
    reloaded = server.run(sampling(family) | {"model": loader(family, saved_name(outputs), precision)})
    plain = server.run(sampling(family) | {"model": inputs["base"]})
    assert relative_error(samples(server, reloaded), samples(server, outputs)) < 1e-5
    assert relative_error(samples(server, plain), samples(server, outputs)) > 1e-3


def test_z_image_with_controlnet(server):
    control = {
        "model": ["base", 0],
        "model_patch": ["patch", 0],
        "vae": ["vae", 0],
        "image": ["image", 0],
        "strength": 1.0,
    }
    graph = sampling("z_image") | {
        "base": loader("z_image"),
        "patch": node("WeightloomZImageControlLoader", patch_name="control.safetensors"),
        "vae": node("WeightloomVAELoader", vae_name="flux.safetensors"),
        "image": node("EmptyImage", width=64, height=64, batch_size=1, color=0x336699),
        "model": node("ZImageFunControlnet", **control),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "picture": node("SaveImage", images=["decode", 0], filename_prefix="served/picture"),
    }
    outputs = server.run(graph)
    assert len(outputs["picture"]["images"]) == 1
    plain = server.run(sampling("z_image") | {"model": loader("z_image")})
    assert relative_error(samples(server, outputs), samples(server, plain)) > 0.01


def test_extra_model_paths_and_a_file_that_changes_reloads(server):
    path = server.base.parent / "elsewhere/models/moving.safetensors"
    graph, results = sampling("anima") | {"model": loader("anima", "moving.safetensors")}, []
    for seed in (0, 1):
        write(path, random_model("anima", seed=seed))
        results.append(samples(server, server.run(graph)))
    assert relative_error(*results) > 0.1


def test_a_save_runs_again_only_when_its_own_file_is_gone(server):
    def saved(ratio):
        merge = node("WeightloomMerge", model_a=["a", 0], model_b=["b", 0], method="blend", ratio=ratio)
        graph = {"a": loader("anima"), "b": loader("anima", "anima_b.safetensors"), "merge": merge}
        graph["save"] = node("WeightloomSaveModel", model=["merge", 0], **SAVE | {"filename_prefix": "again/model"})
        return server.base / "output/diffusion_models" / saved_name(server.run(graph))

    first, second = saved(0.1), saved(0.2)
    content = second.read_bytes()
    first.unlink()
    assert [saved(0.2), *second.parent.iterdir()] == [second, second]
    second.unlink()
    again = saved(0.2)
    assert [saved(0.2), *second.parent.iterdir()] == [again, again]
    assert again.read_bytes() == content
    assert saved(0.1).exists()


def test_an_unchanged_model_is_saved_once_from_any_tab_and_only_when_asked(server):
    source = write(server.base / "models/diffusion_models/once.safetensors", random_model("anima"))

    def run(tab, **inputs):
        save = node("WeightloomSaveModel", model=[tab, 0], **SAVE | {"filename_prefix": "once/model"} | inputs)
        outputs = server.run({tab: loader("anima", source.name), f"{tab} save": save}, {"id": tab})
        count = len(list(server.base.glob("output/diffusion_models/once/*")))
        return outputs[f"{tab} save"]["weightloom"][0]["summary"].split(" · ")[0], count, tab in outputs

    assert run("a", save_when="I press Save") == ("Not saved. Press Save to keep it.", 0, False)
    assert run("a") == ("Saved model_00001_.safetensors", 1, True)
    for same in ({}, {"save_when": "now"}, {"filename_prefix": "once/model.safetensors"}):
        assert run("b", **same)[:2] == ("Already saved as model_00001_.safetensors", 1)
    assert run("b", precision="fp16")[1] == 2
    write(source, random_model("anima", seed=5))
    assert run("b")[1] == 3


def test_a_new_thumbnail_alone_is_written_only_by_save(server):
    def run(colour, **inputs):
        graph = {
            "model": loader("anima"),
            "picture": node("EmptyImage", width=32, height=32, batch_size=1, color=colour),
            "card": node("WeightloomModelCard", thumbnail=["picture", 0], **dict.fromkeys(CARD_FIELDS, "Mine")),
        }
        inputs |= SAVE | {"filename_prefix": "thumbnail/model"}
        graph["save"] = node("WeightloomSaveModel", model=["model", 0], card=["card", 0], **inputs)
        report = server.run(graph)["save"]["weightloom"][0]
        return report["summary"].split(".")[0], any("The thumbnail is new" in text for text in report["warnings"])

    assert run(1) == ("Saved model_00001_", False)
    assert run(0xFF0000) == ("Already saved as model_00001_", True)
    assert run(0xFF0000, save_when="now") == ("Saved model_00002_", False)
    assert run(0xFF0000, save_when="now") == ("Already saved as model_00002_", False)


def test_a_stock_save_and_an_unload_leave_a_model_whole(server):
    def run(precision):
        lora = node("LoraLoaderModelOnly", model=["base", 0], lora_name="anima.safetensors", strength_model=0.8)
        graph = sampling("anima") | {"base": loader("anima", precision=precision), "model": lora}
        return samples(server, server.run(graph | {"save": node("ModelSave", model=["model", 0], filename_prefix="s")}))

    first = run("fp8_scaled")
    server.request("/free", {"unload_models": True})
    assert relative_error(run("int8"), first) < 0.1
    assert torch.equal(run("fp8_scaled"), first)


def test_running_again_works_after_the_source_of_a_cached_merge_was_touched(server, host):
    name = host.put("diffusion_models", "touched", foreign_tensors("flux"))
    graph = {
        "stock": node("UNETLoader", unet_name=name, weight_dtype="default"),  # which never notices a changed file
        "merge": node("WeightloomMerge", model_a=["stock", 0], model_b=["stock", 0], method="blend", ratio=0.5),
    }

    def save(precision):
        inputs = SAVE | {"precision": precision}
        return server.run(graph | {"save": node("WeightloomSaveModel", model=["merge", 0], **inputs)})

    save("keep")
    os.utime(server.base / "models/diffusion_models" / name, (1, 1))
    with pytest.raises(PromptError, match="Run the job again"):
        save("fp16")
    assert save("fp16")["save"]["weightloom"][0]["summary"].endswith("verified")


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
@pytest.mark.parametrize("name", ["style: ink", "back\\slash"])
def test_a_name_that_is_listed_is_found(name, host):
    listed = host.put("loras", name, random_lora(main_layers("anima")))
    assert listed in host.nodes["LoraStack"].inputs()[0].options
    assert host.stack(listed) and host.report["summary"].startswith("Anima LoRA")


@pytest.mark.parametrize(("precision", "layout"), [("q8_0", "native"), ("int8", "diffusers")])
def test_every_precision_that_save_vae_offers_saves(precision, layout, host):
    vae = host.ours("VAELoader", vae_name="wan.safetensors")
    host.save("SaveVAE", vae=vae, precision=precision, layout=layout)
    assert " · bf16 · " in host.report["summary"] and "too sensitive to quantise" in host.report["warnings"][0]


def test_a_refusal_reaches_the_user(server):
    with pytest.raises(PromptError, match=r"z_image\.safetensors is a Z-Image model, not an Anima model"):
        server.run(sampling("anima") | {"model": loader("anima", "z_image.safetensors")})
    with pytest.raises(PromptError, match="is not in models/diffusion_models"):
        server.run(sampling("anima") | {"model": loader("anima", "../loras/anima.safetensors")})


def describe(server, kind, **names):
    return server.request("/weightloom/describe?" + urlencode({"node": f"Weightloom{kind}", **names}))


def test_the_route_describes_a_file_as_its_node_would(server):
    assert (
        describe(server, "AnimaLoader", model_name="anima.safetensors")["summary"] == "Anima · 2 blocks · bf16 · 2.7 MB"
    )
    assert "use Load Z-Image" in describe(server, "AnimaLoader", model_name="z_image.safetensors")["problems"][0]
    assert describe(server, "LoraStack", lora_name="z_image.safetensors")["summary"].startswith("Z-Image LoRA · rank 4")


def test_the_route_serves_only_the_model_folders(server):
    outside = write(server.base / "outside.safetensors", random_model("wan2.1_vae"))
    for name in (
        str(outside),
        "../../outside.safetensors",
        "..\\..\\outside.safetensors",
        "vae/../../outside.safetensors",
        "",
        ".",
    ):
        with pytest.raises(urllib.error.HTTPError) as caught:
            describe(server, "Inspect", file_name=name)
        assert caught.value.code == 404


WORKFLOWS = json.loads((DATA / "node_workflows.json").read_text("utf-8"))


@pytest.mark.parametrize("kind", WORKFLOWS)
def test_a_stored_workflow_for_each_node_still_runs(kind, server):
    assert WORKFLOWS[kind]["it"]["class_type"] == kind
    assert server.run(WORKFLOWS[kind])["it"]["weightloom"][0]["summary"]


def schema_of(info):
    """What a saved workflow depends on."""
    inputs = []
    for section in ("required", "optional"):
        for name in info["input_order"].get(section, []):
            kind, options = info["input"][section][name]
            entry = {"name": name, "type": kind, "required": section == "required"}
            if "default" in options:
                entry["default"] = options["default"]
            if kind == "COMBO" and not name.endswith("_name"):
                entry["options"] = options["options"]
            inputs.append(entry)
    return {"inputs": inputs, "outputs": info["output"]}


def test_no_schema_change_breaks_a_saved_workflow(server):
    released = json.loads((DATA / "node_schemas.json").read_text("utf-8"))
    infos = {kind: info for kind, info in server.request("/object_info").items() if kind.startswith("Weightloom")}
    assert infos.keys() == released.keys() == WORKFLOWS.keys()
    for kind, info in infos.items():
        now, then = schema_of(info), released[kind]
        assert now["outputs"][: len(then["outputs"])] == then["outputs"]
        assert not any(added["required"] for added in now["inputs"][len(then["inputs"]) :])
        for current, old in zip(now["inputs"][: len(then["inputs"])], then["inputs"], strict=True):
            assert set(old.pop("options", ())) <= set(current.pop("options", ()))
            assert current == old
        assert (info["category"], bool(info["search_aliases"])) == ("weightloom", True)
        page = (ROOT / f"js/docs/{kind}.md").read_text("utf-8")
        assert page == with_inputs(page, info), "run scripts/help_pages.py"
