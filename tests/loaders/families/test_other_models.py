"""Other models where they differ from the usual: in a few tensors, in how they are sampled, or in their names."""

import json
import re

import gguf
import numpy
import pytest
import torch
from support.files import assert_same, metadata_of, read
from support.foreign_models import foreign_tensors
from support.other_models import (
    LONE_CLIP_L,
    OTHERS,
    PREFIX,
    diffusion_model,
    know_small_models,
    load_checkpoint,
    published,
    trained_lora,
    tuned,
)
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import Lora, WeightloomError

IDS = "conditioner.embedders.0.transformer.text_model.embeddings.position_ids"
FIRST_LAYER = PREFIX + "input_blocks.0.0.weight"
CLIP_LAYER = "text_model.encoder.layers.0.mlp.fc1"
V_PRED = {"v_pred": torch.tensor([]), "ztsnr": torch.tensor([])}


@pytest.fixture(autouse=True)
def _in_a_folder_with_small_models(host, monkeypatch, tmp_path):
    know_small_models(monkeypatch)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def put(tmp_path):
    return lambda stem, tensors, **options: write(tmp_path / f"{stem}.safetensors", tensors, **options)


def without(tensors, *starts):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(starts)}


def unet():
    return {name.removeprefix(PREFIX): t for name, t in published("sdxl").items() if name.startswith(PREFIX)}


def in_no_file(model):
    """As another pack's loader leaves a model."""
    model.cached_patcher_init = None
    return model


def test_a_merge_takes_what_is_not_shared_from_the_first_and_names_it(put):
    base = published("sdxl")
    inpainting = base | {FIRST_LAYER: torch.randn(64, 9, 3, 3), IDS: base[IDS].float()}
    custom = without(tuned(base), "first_stage_model.") | {IDS: base[IDS].float() + 0.25, "model_ema.x": torch.ones(2)}
    files = put("inpainting", inpainting), put("custom", custom), put("base", base)
    report = weightloom.merge(*files, out="o.safetensors", method="add_difference", ratio=1)
    expected = base | without(custom, "model_ema.") | {name: inpainting[name] for name in (FIRST_LAYER, IDS)}
    assert_same(read("o.safetensors"), expected, 1e-6)
    assert f"so it has no part in those: first_stage_model, {FIRST_LAYER}." in report.warnings[0]
    assert "the merge lacks them: model_ema.x" in report.warnings[1]


def test_a_lone_unet_merges_into_a_checkpoint_and_a_fragment_does_not(put):
    base, other = published("sdxl"), tuned(unet())
    weightloom.merge(put("a", base), put("b", other), out="o.safetensors", ratio=1)
    assert_same(read("o.safetensors"), base | {PREFIX + name: tensor for name, tensor in other.items()}, 1e-6)
    with pytest.raises(WeightloomError, match="most of their tensors"):
        weightloom.merge("a.safetensors", put("c", without(other, "middle", "output", "label")), out="no.safetensors")


@pytest.mark.parametrize("order", [1, -1])
def test_flux_dev_merges_with_schnell_as_in_stock(order, host):
    dev = tuned(diffusion_model("flux", guidance_embed=True).diffusion_model.state_dict())
    files = host.put("diffusion_models", "dev", dev), host.put("diffusion_models", "schnell", published("flux"))
    a, b = map(host.stock_model, files[::order])
    _, saved = host.save(model=host.ours("Merge", model_a=a, model_b=b, method="blend", ratio=0.25))
    assert host.report["summary"].endswith("verified")
    expected = host.weights(host.stock("ModelMergeSimple", model1=a, model2=b, ratio=0.75))
    assert_same(host.weights(host.stock_model(saved)), expected, 1e-6)


def test_a_layer_of_another_shape_is_left_out_when_allowed_and_counts_as_lost(host, put):
    flux = published("flux")
    fill = put("fill", flux | {"img_in.weight": torch.randn(128, 384)})
    layers = {name: flux[name].shape for name in ("img_in.weight", "double_blocks.0.img_attn.proj.weight")}
    lora = put("lora", tensors := random_lora(layers))
    with pytest.raises(WeightloomError, match=r"lora_unet_img_in has the wrong shape.*allow_unmatched"):
        weightloom.convert(fill, "o.safetensors", loras=[lora])
    report = weightloom.convert(fill, "o.safetensors", loras=[Lora(lora, allow_unmatched=True)])
    assert "1 layer of the wrong shape" in report.warnings[0]
    assert "Not carried over from lora.safetensors: 3 tensors (lora_unet_img_in)." in report.notes
    changed = [name for name, tensor in read("o.safetensors").items() if not torch.equal(tensor, read(fill)[name])]
    assert changed == ["double_blocks.0.img_attn.proj.weight"]

    sizes = [
        float((tensors[f"{module}.lora_up.weight"].float() @ tensors[f"{module}.lora_down.weight"].float()).norm()) ** 2
        for module in ("lora_unet_img_in", "lora_unet_double_blocks_0_img_attn_proj")
    ]
    report = weightloom.save_lora(Lora(lora, allow_unmatched=True), "new.safetensors", model=fill)
    assert f"keeps {sizes[1] / sum(sizes):.1%}" in report.summary


def test_an_extraction_counts_a_changed_vae_and_passes_over_nan_that_both_have(put):
    norm, vae = "conditioner.embedders.1.model.ln_final.weight", "first_stage_model.taesd_decoder.1.bias"
    base = published("sdxl") | {norm: torch.full((64,), torch.nan)}
    changed = base | {PREFIX + "out.0.bias": base[PREFIX + "out.0.bias"] + 1, vae: base[vae] + 3**0.5}
    report = weightloom.extract_lora(put("tuned", changed), put("base", base), "o.safetensors")
    assert "keeps 25.0%" in report.summary
    rest = "Of the rest it keeps 100.0%."
    assert report.warnings == [f"No LoRA for this model can hold 75.0% of the change, which is in {vae}. {rest}"]
    assert f"Not carried over from tuned.safetensors: 2 tensors ({IDS}, {vae})." in report.notes


def test_an_extraction_from_all_in_one_animas_has_the_text_encoder_too(host, put):
    parts = {"text_encoder": host.base / "models/text_encoders/qwen3_small.safetensors"}
    parts["vae"] = host.base / "models/vae/wan.safetensors"
    anima = put("anima", random_model("anima", vocabulary=8))
    lora = put("lora", random_lora(main_layers("anima")) | random_lora(main_layers("qwen3"), "lora_te"))
    weightloom.convert(anima, "base.safetensors", **parts)
    weightloom.convert(anima, "tuned.safetensors", loras=[lora], **parts)
    report = weightloom.extract_lora("tuned.safetensors", "base.safetensors", "o.safetensors", rank=4)
    assert {name.partition(".")[0] for name in read("o.safetensors")} == {"diffusion_model", "text_encoders"}
    assert not re.search(r"\d tensors? \(", str(report))


@pytest.mark.parametrize("names", ["comfyui", "kohya", "diffusers"])
def test_stock_applies_both_clips_of_an_extraction_under_any_names(names, host, put):
    import comfy.sd

    base, changed = put("base", published("sdxl")), put("tuned", tuned(published("sdxl")))
    weightloom.extract_lora(changed, base, "o.safetensors", rank=0, names=names)
    _, clip = comfy.sd.load_lora_for_models(None, load_checkpoint(base)[1], read("o.safetensors"), 1, 1)
    found, expected = host.weights(clip.patcher), host.weights(load_checkpoint(changed)[1].patcher)
    layers = [name for name, weight in expected.items() if ".layers." in name and weight.ndim == 2]
    assert_same({name: found[name] for name in layers}, {name: expected[name] for name in layers}, 1e-5)


def test_a_checkpoint_with_loras_in_its_encoders_is_rebuilt_and_so_is_one_from_before_they_went_in(put, tmp_path):
    base = put("base", published("sdxl"))
    lora = put("lora", trained_lora(*load_checkpoint(base)[:2]))
    weightloom.convert(base, "o.safetensors", loras=[Lora(lora, 0.5, text_strength=0.25)])
    weightloom.rebuild("o.safetensors", "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "o.safetensors").read_bytes()

    recipe = json.loads(metadata_of("o.safetensors")["weightloom.recipe"])
    del recipe["model"]["loras_in_text_encoders"]
    (tmp_path / "old.json").write_text(json.dumps(recipe))
    weightloom.rebuild("old.json", "old.safetensors")
    assert_same(without(read("old.safetensors"), PREFIX), without(published("sdxl"), PREFIX))


def test_encoder_layers_that_fit_no_encoder_of_a_checkpoint_only_warn(put):
    base = put("base", published("sdxl"))
    odd = random_lora({CLIP_LAYER: (8, 8)}, "lora_te1") | random_lora({"encoder.block.0.q": (8, 8)}, "lora_te3")
    lora = put("lora", trained_lora(load_checkpoint(base)[0]) | odd)
    assert len(weightloom.convert(base, "o.safetensors", loras=[lora]).warnings) == 2
    with pytest.raises(WeightloomError, match="matches nothing"):
        weightloom.convert(base, "no.safetensors", loras=[put("odd", odd)])


@pytest.mark.parametrize("source", ["bare", "prefixed"])
def test_a_v_prediction_model_under_a_key_prefix_is_one_to_both_stock_loaders(source, host):
    import comfy.sd

    tensors = unet() if source == "bare" else {PREFIX + name: tensor for name, tensor in unet().items()}
    name = host.put("diffusion_models", "v", tensors | V_PRED)
    path, _ = host.save("Convert", file_name=f"diffusion_models/{name}", key_prefix="model.diffusion_model")
    assert host.report["summary"].endswith("verified")
    as_checkpoint = comfy.sd.load_checkpoint_guess_config(str(path), output_vae=False, output_clip=False)[0]
    for model in (comfy.sd.load_diffusion_model(str(path)), as_checkpoint):
        assert (model.model.model_type.name, model.model.model_sampling.zsnr) == ("V_PREDICTION", True)


@pytest.mark.parametrize(
    "markers",
    [
        V_PRED,
        {"edm_vpred.sigma_max": torch.tensor(700.0), "edm_vpred.sigma_min": torch.tensor(0.03)},
        {"edm_mean": torch.zeros(4), "edm_std": torch.ones(4)},
    ],
    ids=lambda markers: next(iter(markers)),
)
@pytest.mark.parametrize("has_file", [True, False])
def test_a_model_and_its_merge_are_saved_to_be_sampled_as_they_were(markers, has_file, host):
    model = host.stock_model(host.put("diffusion_models", "marked", unet() | markers))
    if not has_file:
        in_no_file(model)
    expected = host.sample(model, foreign=OTHERS["sdxl"])
    for live in (model, host.ours("Merge", model_a=model, model_b=model, method="blend", ratio=0.5)):
        _, name = host.save(model=live)
        assert (host.report["warnings"], host.report["summary"][-8:]) == ([], "verified")
        torch.testing.assert_close(host.sample(host.stock_model(name), foreign=OTHERS["sdxl"]), expected)


def test_a_nodes_sampling_is_marked_if_it_can_be_and_else_warned_of(host):
    model = host.stock_model(host.put("diffusion_models", "eps", unet()))
    patched = host.stock("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=True)
    _, name = host.save(model=patched)
    assert host.report["warnings"] == []
    assert torch.equal(*(host.sample(one, foreign=OTHERS["sdxl"]) for one in (patched, host.stock_model(name))))
    path, _ = host.save(model=host.stock("ModelSamplingDiscrete", model=model, sampling="lcm", zsnr=False))
    assert ("does not keep them: model_sampling" in host.report["text"], read(path).keys()) == (True, unet().keys())


def test_settings_that_only_the_live_model_has_go_into_the_header(host):
    ltxv = OTHERS["ltxv"]
    model = in_no_file(host.stock_model(host.put("diffusion_models", "ltxv", published("ltxv"), "", ltxv.metadata)))
    _, name = host.save(model=model)
    assert host.report["summary"].endswith("verified")
    assert torch.equal(*(host.sample(one, foreign=ltxv) for one in (model, host.stock_model(name))))


def test_a_file_that_the_stock_loader_would_misread_is_not_called_verified(host):
    import comfy.model_base

    def assert_warns(warning, node="SaveModel", **inputs):
        host.save(node, **inputs)
        assert "verified" not in host.report["summary"]
        assert warning in " ".join(host.report["warnings"])

    flux = host.stock_model(host.put("diffusion_models", "flux", published("flux")))
    assert_warns("will not recognise this file as FluxSchnell. For ComfyUI, save it", model=flux, key_prefix="dit")
    assert_warns("will not recognise this file as Anima", model=host.model("anima.safetensors"), key_prefix="dit")
    flux.model.model_config.unet_config["theta"] = 500
    assert_warns("with another theta", model=flux)

    sd15 = host.stock_model(host.put("diffusion_models", "sd15", foreign_tensors("unet")))
    sd15.model.model_sampling = comfy.model_base.model_sampling(
        sd15.model.model_config, comfy.model_base.ModelType.V_PREDICTION
    )
    assert_warns("will sample this file as eps, not v_prediction", model=sd15)

    qwen3 = host.ours("Qwen3Loader", encoder_name="qwen3_small.safetensors", precision="keep")
    assert_warns("Load CLIP will not take", "SaveTextEncoder", clip=qwen3, key_prefix="llm")
    stack = host.stack(host.put("loras", "z", random_lora(main_layers("z_image"))))
    assert_warns("own LoRA nodes will not apply", "SaveLora", lora_stack=stack, rank=0, names="kohya")


def test_what_was_not_checked_is_said(host, put):
    report = weightloom.convert(put("flux", published("flux")), "o.safetensors")
    assert report.summary.endswith("read back")
    stack = host.stack(host.put("loras", "flux", random_lora({"double_blocks.0.img_attn.proj": (128, 128)})))
    host.save("SaveLora", lora_stack=stack, rank=2)
    assert host.report["summary"].endswith("read back") and "connect base_model" in host.report["text"]
    base = host.stock_model(host.put("diffusion_models", "flux", published("flux")))
    host.save("SaveLora", lora_stack=stack, rank=2, base_model=base)
    assert host.report["summary"].endswith("verified")


def test_a_save_names_the_tensors_and_header_fields_that_it_lacks(put):
    header = {"workflow": "{}", "note": "kept"}
    report = weightloom.convert(put("all", published("sdxl"), metadata=header), "o.safetensors", component="model")
    count = len(without(published("sdxl"), PREFIX))
    left_out = f"{count} tensors (conditioner.embedders, first_stage_model); 1 header field (workflow)"
    assert f"Not carried over from all.safetensors: {left_out}." in report.notes

    header = {f"ss_{number}": "x" for number in range(5)} | {"modelspec.title": "kept"}
    anima = random_model("anima", vocabulary=8) | {"pos_embedder.seq": torch.ones(2)}
    report = weightloom.convert(put("anima", anima, metadata=header), "p.safetensors")
    assert (
        "Not carried over from anima.safetensors: 1 tensor (pos_embedder.seq); 5 header fields (ss_*)." in report.notes
    )


def test_lumina_2_is_an_other_model_and_its_lora_no_z_images(host, put):
    name = host.put("diffusion_models", "lumina", published("lumina2"))
    with pytest.raises(WeightloomError, match=r"is a Lumina 2 model"):
        host.ours("ZImageLoader", model_name=name, precision="keep")
    assert "Z-Image" not in weightloom.inspect(put("lora", trained_lora(host.stock_model(name)))).summary


@pytest.mark.parametrize("out", ["o.safetensors", "o.gguf"])
def test_another_encoder_from_llama_cpp_is_refused(out):
    writer = gguf.GGUFWriter("qwen.gguf", "qwen2vl")
    for name in ("token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.ffn_up"):
        writer.add_tensor(f"{name}.weight", numpy.ones((64, 64), numpy.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with pytest.raises(WeightloomError, match=r"llama\.cpp's names.*download this model's \.safetensors"):
        weightloom.convert("qwen.gguf", out, precision="bf16")


def test_each_encoder_and_the_vae_of_a_checkpoint_are_saved_for_the_stock_loaders(host, put):
    import comfy.sd

    model, clip, vae = load_checkpoint(put("base", published("sdxl")))
    stack = host.stack(host.put("loras", "lora", trained_lora(model, clip)))
    _, clip = host.ours("ApplyLoras", model=model, clip=clip, lora_stack=stack)
    first, _ = host.save("SaveTextEncoder", clip=clip, precision="fp8_scaled")
    assert "without its scales" in host.report["warnings"][0]
    files = sorted(first.parent.iterdir())
    assert [path.name for path in files] == ["saved_clip_g_00001_.safetensors", "saved_clip_l_00001_.safetensors"]
    expected = host.weights(clip.patcher)
    for encoder, path in zip(("clip_g", "clip_l"), files, strict=True):
        saved = read(path)
        assert_same(saved, {name: expected[f"{encoder}.transformer.{name}"] for name in saved}, 1e-6)
        assert len(saved) == 52 + (encoder == "clip_g")

    alone = comfy.sd.load_clip([str(files[1])], model_options=LONE_CLIP_L)
    assert_same(read(host.save("SaveTextEncoder", clip=alone)[0]), read(files[1]))
    assert_same(host.stock("VAELoader", vae_name=host.save("SaveVAE", vae=vae)[1]).get_sd(), vae.get_sd())


def test_a_flux_checkpoint_of_four_files_is_what_stock_saves(host, put, tmp_path):
    import comfy.sd

    from weightloom.loaders.families.t5 import size_config

    clip_l = {n.partition(".0.transformer.")[2]: t for n, t in published("sdxl").items() if ".0.transformer." in n}
    files = [put("clip_l", clip_l), put("t5", random_model("t5", dtype=torch.float32))]
    options = LONE_CLIP_L | {"t5xxl_model_config": size_config(weightloom.open_checkpoint(files[1]).sizes)}
    parts = {
        "model": host.stock_model(host.put("diffusion_models", "flux", published("flux"))),
        "clip": comfy.sd.load_clip(list(map(str, files)), None, comfy.sd.CLIPType.FLUX, options),
        "vae": load_checkpoint(put("sdxl", published("sdxl")))[2],
    }
    path, _ = host.save("SaveCheckpoint", **parts)
    (warning,) = host.report["warnings"]  # the stock loader knows these encoders only at their published sizes
    assert "expects other sizes" in warning and "clip_l." in warning
    comfy.sd.save_checkpoint(str(tmp_path / "stock.safetensors"), **parts)
    unloaded = ("logit_scale", "text_projection.weight")
    assert_same(read(path), {name: t for name, t in read("stock.safetensors").items() if not name.endswith(unloaded)})
    with pytest.raises(WeightloomError, match="names that ComfyUI chose"):
        weightloom.rebuild(path, "again.safetensors", search=[tmp_path, host.base / "models"])


def test_each_remedy_works_when_it_is_followed(host, put):
    name = host.put("checkpoints", "sdxl", published("sdxl"))
    base = host.base / "models/checkpoints" / name
    model, clip, vae = load_checkpoint(base)
    layer = "transformer_blocks.0.attn1.to_q"
    loras = [
        host.put("loras", f"lora{number}", random_lora({f"{block}.{layer}": (64, 64)}))
        for number, block in enumerate(("input_blocks.1.1", "down_blocks.0.attentions.0"))
    ]
    paths = [host.base / "models/loras" / lora for lora in loras]
    for options in ({}, {"model": base}):
        with pytest.raises(WeightloomError, match=r"Save LoRA .*base_model"):
            weightloom.save_lora(paths, "o.safetensors", **options)
    stack = host.stack(loras[1], lora_stack=host.stack(loras[0]))
    assert len(read(host.save("SaveLora", lora_stack=stack, rank=0, base_model=model)[0])) == 2

    dora = random_lora({CLIP_LAYER: (64, 64)}, "lora_te2")
    dora = put("dora", dora | {f"lora_te2_{CLIP_LAYER.replace('.', '_')}.dora_scale": torch.ones(64, 1)})
    with pytest.raises(WeightloomError, match="--text-encoder"):
        weightloom.save_lora(dora, "o.safetensors")
    weightloom.save_lora(dora, "o.safetensors", text_encoder=base)
    assert f"text_encoders.clip_g.transformer.{CLIP_LAYER}.lora_A.weight" in read("o.safetensors")

    with pytest.raises(WeightloomError, match="only its diffusion model to Save Model"):
        host.save("Convert", file_name=f"checkpoints/{name}", precision="q8_0")
    host.save(model=model, precision="q8_0")
    assert host.report["summary"].endswith("verified")

    folder = host.base / "models"
    parts = {"text_encoder": folder / "text_encoders/qwen3_small.safetensors", "vae": folder / "vae/wan.safetensors"}
    with pytest.raises(WeightloomError, match="Weightloom's Save Checkpoint"):
        weightloom.convert(put("unet", unet()), "all.safetensors", **parts)
    with pytest.raises(
        WeightloomError, match=r"not a text encoder that a SmallSDXL checkpoint holds\. Connect its own"
    ):
        qwen3 = host.ours("Qwen3Loader", encoder_name="qwen3_small.safetensors", precision="keep")
        host.save("SaveCheckpoint", model=model, clip=qwen3, vae=vae)
    host.save("SaveCheckpoint", model=model, clip=clip, vae=vae)
