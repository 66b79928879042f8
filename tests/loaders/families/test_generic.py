"""Models of no family that Weightloom knows. The stock nodes and plain arithmetic are the oracles."""

import json

import pytest
import torch
from support.files import assert_same, dequantised, metadata_of, read, relative_error
from support.foreign_models import FOREIGN, block_weights, foreign_tensors, host_model
from support.prompts import SAVE, node
from support.random_models import random_lora, random_model, write

import weightloom
from weightloom import WeightloomError

PREFIX = "model.diffusion_model."


def lora_for(tensors, **options):
    """With a convolution's factors shaped as trainers save them."""
    lora = random_lora(block_weights(tensors), **options)
    for name, tensor in tensors.items():
        module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
        if tensor.ndim == 4 and f"{module}.alpha" in lora:
            lora[f"{module}.lora_down.weight"] = lora[f"{module}.lora_down.weight"].reshape(-1, *tensor.shape[1:])
            lora[f"{module}.lora_up.weight"] = lora[f"{module}.lora_up.weight"][..., None, None]
    return lora


def put(host, family, name=None, seed=0):
    tensors = foreign_tensors(family, seed)
    return host.put("diffusion_models", name or family, tensors, PREFIX, FOREIGN[family].metadata or None), tensors


def quantised(saved):
    return {name for name, tensor in saved.items() if tensor.dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize("family", FOREIGN)
def test_a_baked_lora_equals_the_stock_nodes_and_the_stock_loader_runs_our_fp8(family, host, tmp_path):
    name, tensors = put(host, family)
    lora = host.put("loras", "lora", lora_for(tensors, size=0.3))
    base = host.stock_model(name)
    stock = host.stock("LoraLoaderModelOnly", model=base, lora_name=lora, strength_model=0.8)
    expected, sampled = host.weights(stock), host.sample(stock, foreign=FOREIGN[family])
    models = host.base / "models"
    weightloom.convert(
        models / "diffusion_models" / name,
        out := tmp_path / "o.safetensors",
        loras=[(models / "loras" / lora, 0.8)],
        precision="fp32",
    )
    applied = host.ours("ApplyLoras", model=base, lora_stack=host.stack(lora, 0.8))[0]
    for path in (out, host.save(model=applied, precision="fp32")[0]):
        saved = read(path, PREFIX)
        assert saved.keys() == tensors.keys()
        assert_same({key: saved[key] for key in expected}, expected, 1e-6)

    options = {"lora_stack": host.stack(lora, 0.8), "precision": "fp8_scaled"}
    path, fp8 = host.save("Convert", file_name=f"diffusion_models/{name}", **options)
    assert "generic rule" in host.report["text"]
    layers = quantised(read(path, PREFIX))
    assert len(layers) >= 10
    assert not [
        key for key in layers if any(word in key.lower() for word in ("emb", "norm", "mod", "adaln", "final", "head"))
    ]
    error = relative_error(host.sample(host.stock_model(fp8), foreign=FOREIGN[family]), sampled)
    assert error < 0.1 < relative_error(host.sample(base, foreign=FOREIGN[family]), sampled)


@pytest.mark.parametrize("family", ["flux", "ltxv", "unet"])
def test_live_models_merge_and_sample_as_the_saved_merge_does(family, host, tmp_path):
    (a, first), (b, second) = put(host, family), put(host, family, "b", seed=1)
    merged = host.ours("Merge", model_a=host.stock_model(a), model_b=host.stock_model(b), method="blend", ratio=0.25)
    expected = {name: tensor.double().lerp(second[name].double(), 0.25) for name, tensor in first.items()}
    assert_same(read(host.save(model=merged, precision="fp32")[0], PREFIX), expected, 1e-6)
    reloaded = host.stock_model(host.save(model=merged)[1])
    assert torch.equal(*(host.sample(model, foreign=FOREIGN[family]) for model in (merged, reloaded)))


def test_through_the_server(server, host):
    (a, _), (b, _) = put(host, "wan"), put(host, "wan", "b", seed=1)
    graph = {key: node("UNETLoader", unet_name=name, weight_dtype="default") for key, name in (("a", a), ("b", b))} | {
        "merge": node("WeightloomMerge", model_a=["a", 0], model_b=["b", 0], method="blend", ratio=0.5),
        "save": node("WeightloomSaveModel", model=["merge", 0], **SAVE | {"precision": "int8"}),
        "convert": node("WeightloomConvert", file_name=f"diffusion_models/{a}", **SAVE | {"precision": "fp8_scaled"}),
        "inspect": node("WeightloomInspect", file_name=f"diffusion_models/{a}"),
    }
    outputs = server.run(graph)
    for key, precision in (("save", "int8"), ("convert", "fp8_scaled"), ("inspect", "bf16")):
        (report,) = outputs[key]["weightloom"]
        assert (f"Unknown model · 2 blocks · {precision}" in report["summary"], report["warnings"]) == (True, [])


def test_diffusers_names_for_a_lora_come_from_the_host(host, tmp_path):
    name, _ = put(host, "flux")
    shapes = (("A", (2, 128)), ("B", (128, 2)))
    lora = {f"transformer.transformer_blocks.0.attn.to_k.lora_{side}.weight": torch.randn(s) for side, s in shapes}
    lora, base = host.put("loras", "flux", lora), host.stock_model(name)
    expected = host.weights(host.stock("LoraLoaderModelOnly", model=base, lora_name=lora, strength_model=1.0))
    assert_same(host.weights(host.ours("ApplyLoras", model=base, lora_stack=host.stack(lora))[0]), expected, 1e-5)
    path, _ = host.save("Convert", file_name=f"diffusion_models/{name}", lora_stack=host.stack(lora), precision="fp32")
    assert_same(read(path, PREFIX), expected, 1e-5)
    with pytest.raises(WeightloomError, match="Convert Model File in ComfyUI knows those"):
        weightloom.convert(
            host.base / "models/diffusion_models" / name,
            tmp_path / "o.safetensors",
            loras=[host.base / "models/loras" / lora],
        )


@pytest.mark.parametrize("with_clip", [False, True])
def test_a_model_whose_names_look_like_qwen3s_gets_its_whole_lora(with_clip, host):
    import comfy.model_patcher

    sizes = {"hidden_size": 128, "num_attention_heads": 1, "num_layers": 2, "ffn_hidden_size": 64, "text_in_dim": 32}
    cpu = torch.device("cpu")
    ernie = comfy.model_patcher.ModelPatcher(host_model("ErnieImage", {"image_model": "ernie", **sizes}), cpu, cpu)
    state = ernie.model.diffusion_model.state_dict()
    layers = {name: tensor.shape for name, tensor in state.items() if name.startswith("layers.") and tensor.ndim == 2}
    lora = host.put("loras", "ernie", random_lora(layers))
    stock = host.stock("LoraLoaderModelOnly", model=ernie, lora_name=lora, strength_model=1.0)
    clip = host.ours("T5Loader", encoder_name="umt5.safetensors", type="wan", precision="keep") if with_clip else None
    applied, _ = host.ours("ApplyLoras", model=ernie, clip=clip, lora_stack=host.stack(lora))
    assert len(applied.patches) == len(stock.patches) == 14
    assert_same(host.weights(applied), host.weights(stock), 1e-6)


def test_blocks_are_numbered_through_the_stacks_in_the_order_that_they_run(host, tmp_path):
    first, second = foreign_tensors("unet"), foreign_tensors("unet", 1)
    a, b = write(tmp_path / "a.safetensors", first), write(tmp_path / "b.safetensors", second, PREFIX)
    report = weightloom.merge(a, b, out=tmp_path / "o.safetensors", ratio=0, block_ratios="1=1, 6=1, middle_block.2=1")
    assert "0-1 are input_blocks, 2-4 are middle_block, 5-6 are output_blocks" in str(report)
    taken = {
        n: t for n, t in second.items() if n.startswith(("input_blocks.1.", "output_blocks.1.", "middle_block.2."))
    }
    assert_same(read(tmp_path / "o.safetensors"), first | taken)
    report = weightloom.convert(a, tmp_path / "q.safetensors", precision="fp8_scaled", keep_layers="0-1, middle_block")
    assert {name.partition(".")[0] for name in quantised(read(tmp_path / "q.safetensors"))} == {"output_blocks"}
    assert report.charts[0].blocks == ["5", "6"]


def test_in_an_all_in_one_file_only_the_diffusion_model_is_quantised(host):
    unet = foreign_tensors("unet")
    others = {
        f"text_encoders.t5xxl.transformer.{n}": t for n, t in random_model("t5", width=128, mlp_width=128).items()
    }
    others |= {f"vae.{name}": tensor for name, tensor in random_model("flux_vae").items()}
    others |= {"v_pred": torch.tensor([]), "cond_stage_model.logit_scale": torch.tensor(4.0), "ids": torch.arange(4)}
    tensors = {PREFIX + name: tensor for name, tensor in unet.items()} | others
    name = host.put("checkpoints", "all", tensors, metadata={"note": "mine", "ss_note": "a", "workflow": "{}"})
    path, _ = host.save("Convert", file_name=f"checkpoints/{name}", precision="fp8_scaled")
    saved = read(path)
    assert (path.parents[1].name, dequantised(saved).keys()) == ("checkpoints", tensors.keys())
    assert_same({name: saved[name] for name in others}, others)
    assert quantised(saved) and "of other components" in host.report["text"]
    assert metadata_of(path)["note"] == "mine" and not metadata_of(path).keys() & {"ss_note", "workflow"}

    weightloom.convert(
        host.base / "models/checkpoints" / name, alone := path.with_name("unet.safetensors"), component="model"
    )
    assert_same(read(alone), unet | {"v_pred": others["v_pred"]})


def test_a_merge_of_v_prediction_models_is_sampled_and_saved_as_one(host):
    import comfy.model_base

    name = host.put("diffusion_models", "v", foreign_tensors("unet") | {"v_pred": torch.tensor([])})
    model = host.stock_model(name)
    model.model.model_type = comfy.model_base.ModelType.V_PREDICTION  # as the host's SDXL reads it from the marker
    model.model.model_sampling = comfy.model_base.model_sampling(model.model.model_config, model.model.model_type)
    merged = host.ours("Merge", model_a=model, model_b=model, method="blend", ratio=0.5)
    assert "v_pred" in read(host.save(model=merged)[0])
    assert torch.equal(*(host.sample(one, foreign=FOREIGN["unet"]) for one in (merged, model)))


def test_a_pipeline_folder_gives_its_unknown_transformer(host, tmp_path):
    write(tmp_path / "pipeline/transformer/diffusion_pytorch_model.safetensors", wan := foreign_tensors("wan"))
    write(tmp_path / "pipeline/vae/diffusion_pytorch_model.safetensors", random_model("wan2.1_vae"))
    weightloom.convert(tmp_path / "pipeline", tmp_path / "o.safetensors")
    assert_same(read(tmp_path / "o.safetensors"), wan)
    assert json.loads(metadata_of(tmp_path / "o.safetensors")["weightloom.recipe"])["family"] == "generic"
    with pytest.raises(WeightloomError, match="cannot write its config"):
        weightloom.convert(tmp_path / "pipeline", tmp_path / "folder", layout="diffusers")


def test_unknown_models_of_different_kinds_do_not_merge(host, tmp_path):
    flux, wan = (write(tmp_path / f"{name}.safetensors", foreign_tensors(name)) for name in ("flux", "wan"))
    for other, message in (
        (wan, "differ in the names or shapes"),
        (write(tmp_path / "a.safetensors", random_model("anima")), "one family"),
    ):
        with pytest.raises(WeightloomError, match=message):
            weightloom.merge(flux, other, out=tmp_path / "o.safetensors")


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("anima", ("blocks.0.", "t_embedding_norm.")),
        ("anima", ("blocks.0.", "t_embed", "llm_adapter.", "final_layer.", "x_embedder.")),
        ("z_image", ("layers.0.", "noise_refiner.0.")),
        ("z_image", ("layers.1.ffn_norm1",)),
    ],
)
def test_a_damaged_known_model_never_passes_for_an_unknown_one(family, lost, tmp_path):
    remains = {name: tensor for name, tensor in random_model(family).items() if not name.startswith(lost)}
    path = write(tmp_path / "a.safetensors", remains, PREFIX)
    with pytest.raises(WeightloomError, match=r"(Anima|Z-Image).*[Dd]ownload"):
        weightloom.convert(path, tmp_path / "o.safetensors")
    assert weightloom.inspect(path).problems
