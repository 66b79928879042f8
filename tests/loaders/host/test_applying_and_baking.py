"""Applying LoRAs, merging and saving whatever a graph built, in a real ComfyUI."""

import os

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from support.files import (
    assert_same,
    dequantised,
    hub_repository,
    marker,
    metadata_of,
    read,
    relative_error,
    with_kohya_lora,
    write_shards,
)
from support.gpu_states import PARTLY_UNLOADED, held
from support.random_models import NARROW_ANIMA, main_layers, random_lora, random_model, write
from support.shared_models import as_tensor, spiece_model

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.host.catalog import dropdowns

pytestmark = pytest.mark.usefixtures("small_chunks")

MLP = "blocks.0.mlp.layer1.weight"
ANIMA, ANIMA_B = random_model("anima"), random_model("anima", seed=2)


def lora_file(host, name="anima"):
    return read(host.base / f"models/loras/{name}.safetensors")


def mixed_stack(host):
    """Every adapter type, several of them on one fused weight."""
    torch.manual_seed(0)

    def noise(*shape):
        return torch.randn(shape) / 10

    tensors = random_lora({"layers.0.attention.to_q": (256, 256), "layers.0.attention.to_v": (256, 256)})
    tensors["lora_unet_layers_0_attention_to_v.dora_scale"] = 1 + noise(1, 256)
    tensors |= {"layers.0.attention.to_k.lokr_w1": noise(4, 4), "layers.0.attention.to_k.lokr_w2": noise(64, 64)}
    tensors |= {
        f"layers.1.attention.out.hada_w{side}_{f}": noise(*s)
        for side in "12"
        for f, s in (("a", (256, 2)), ("b", (2, 256)))
    }
    tensors |= {
        "x_embedder.diff": noise(256, 64),
        "x_embedder.diff_b": noise(256),
        "layers.0.ffn_norm1.diff": noise(256),
    }
    tensors["x_pad_token.diff"] = noise(1, 256)  # which the host's own patching passes over
    first = host.stack("z_image.safetensors", 0.7, block_weights="1=0.5, refiners=0")
    return host.stack(host.put("loras", "mixed", tensors), -0.6, lora_stack=first)


def test_loader_graph_and_convert_give_the_same_weights_and_removing_restores(host, tmp_path):
    stack, base = mixed_stack(host), host.model("z_image.safetensors", "fp32")
    loras = [
        weightloom.Lora(host.base / "models/loras" / name, s, block_weights=name.block_weights) for name, s, _ in stack
    ]
    weightloom.convert(
        host.base / "models/diffusion_models/z_image.safetensors",
        tmp_path / "o.safetensors",
        loras=loras,
        precision="fp32",
    )
    expected = read(tmp_path / "o.safetensors")
    on_load = host.model("z_image.safetensors", "fp32", lora_stack=stack)
    assert_same(host.weights(on_load), expected)
    applied, _ = host.ours("ApplyLoras", model=base, lora_stack=stack)
    assert applied.model is base.model
    assert [chart["blocks"] for chart in host.report["charts"]] == [
        ["0", "1", "context_refiner", "noise_refiner"],
        ["0", "1", "embedders"],
    ]
    assert_same(host.weights(applied), expected, 1e-6)
    assert relative_error(host.denoise(applied, memory=100_000), host.denoise(on_load)) < 1e-5
    assert_same(read(host.save(model=applied)[0]), expected, 1e-6)
    assert_same(host.weights(base), random_model("z_image"))


def test_a_small_lora_on_a_quantised_model_is_kept_beside_it(host):
    stack = host.stack("anima_small.safetensors")

    def effect(base, **options):
        before = host.sample(base)
        after = host.sample(host.ours("ApplyLoras", model=base, lora_stack=stack, **options)[0])
        assert torch.equal(host.sample(base), before)
        return after - before

    true, quantised = effect(host.model("anima.safetensors", "fp32")), host.model("anima.safetensors", "fp8_scaled")
    assert relative_error(effect(quantised), true) < 0.08
    assert relative_error(effect(quantised, on_quantised="merge"), true) > 0.3
    assert "a second time" in host.report["warnings"][0]
    applied = host.ours("ApplyLoras", model=quantised, lora_stack=stack)[0]
    expected = host.sample(applied)
    with held(PARTLY_UNLOADED):
        assert torch.equal(host.sample(applied), expected)


def test_an_int8_layer_gains_exactly_the_loras_product(host):
    """Judged on one layer: the host rounds int8's inputs, so any change shifts the noise of all the later ones."""
    base, inputs, outputs = host.model("anima.safetensors", "int8"), torch.randn(2, 5, 64), []
    layer = base.model.diffusion_model.blocks[0].mlp.layer1
    for model in (base, host.ours("ApplyLoras", model=base, lora_stack=host.stack("anima_small.safetensors"))[0]):
        host.sample(model, steps=1, on_step=lambda *step: outputs.append(layer(inputs)))
    change = with_kohya_lora(ANIMA, lora_file(host, "anima_small"))[MLP] - ANIMA[MLP]
    assert relative_error(outputs[1] - outputs[0], inputs.double() @ change.T) < 1e-4


def test_a_lora_is_kept_beside_a_format_that_only_the_host_reads(host, narrow_adapter):
    name, weight = "blocks.0.cross_attn.k_proj.weight", random_model("anima", **NARROW_ANIMA)
    packed = QuantizedTensor.from_float(weight[name].float(), "TensorCoreConvRotW4A4Layout").state_dict(name)
    packed[name.replace("weight", "comfy_quant")] = marker(format="convrot_w4a4")
    model = host.stock_model(host.put("diffusion_models", "w4a4", weight | packed, "net."))
    applied = host.ours("ApplyLoras", model=model, lora_stack=host.stack("anima_stock.safetensors"))[0]
    assert "runtime LoRAs on 1 quantised layer," in host.report["text"]
    patched = []
    drawn = host.sample(applied, on_step=lambda *step: patched.extend(applied.model.current_patcher.patches))
    assert patched and f"diffusion_model.{name}" not in patched
    assert relative_error(drawn, host.sample(model)) > 0.01


def test_stock_model_and_clip_get_what_the_stock_lora_loader_gives(host, narrow_adapter):
    model, clip = (
        host.stock_model("anima_narrow.safetensors"),
        host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="keep"),
    )
    stock = host.stock(
        "LoraLoader", model=model, clip=clip, lora_name="anima_stock.safetensors", strength_model=0.9, strength_clip=0.4
    )
    foreign_stack = [["anima_stock.safetensors", 0.9, 0.4], ("None", 1.0, 1.0)]
    ours = host.ours("ApplyLoras", model=model, clip=clip, lora_stack=foreign_stack)
    assert relative_error(host.denoise(ours[0]), host.denoise(stock[0])) < 1e-3
    assert relative_error(host.encode(ours[1])[0], host.encode(stock[1])[0]) < 1e-3
    assert relative_error(host.encode(ours[1])[0], host.encode(clip)[0]) > 0.01
    host.ours("ApplyLoras", model=model, lora_stack=foreign_stack)
    assert (host.report["warnings"], "14 text-encoder layers" in host.report["text"]) == ([], True)


@pytest.mark.parametrize("with_clip", [True, False])
def test_a_lora_for_neither_model_is_an_error(with_clip, host):
    clip = host.ours("Qwen3Loader", encoder_name="qwen3_small.safetensors", precision="keep") if with_clip else None
    with pytest.raises(WeightloomError, match="is a LoRA for Z-Image"):
        host.ours(
            "ApplyLoras", model=host.model("anima.safetensors"), clip=clip, lora_stack=host.stack("z_image.safetensors")
        )


def test_one_stack_can_feed_both_loaders(host):
    host.ours(
        "Qwen3Loader",
        encoder_name="qwen3_small.safetensors",
        precision="keep",
        lora_stack=host.stack("anima_small.safetensors"),
    )
    assert "20 layers for the diffusion model, not applied here" in host.report["text"]
    with pytest.raises(WeightloomError, match="is a LoRA for Z-Image"):
        host.ours(
            "Qwen3Loader",
            encoder_name="qwen3_small.safetensors",
            precision="keep",
            lora_stack=host.stack("z_image.safetensors"),
        )


def test_options_survive_another_packs_stack_node(host):
    rebuilt = [(name, a, b) for name, a, b in host.stack("anima.safetensors", block_weights="0=0")]
    weights = host.weights(host.model("anima.safetensors", lora_stack=rebuilt))
    assert torch.equal(weights[MLP], ANIMA[MLP].float())
    assert not torch.equal(weights[MLP.replace("0", "1")], ANIMA[MLP.replace("0", "1")].float())


def stock_lora(host, model, node="LoraLoaderModelOnly"):
    return host.stock(node, model=model, lora_name="anima.safetensors", strength_model=0.5)


def with_wrapper(host, model):
    clone = model.clone()
    clone.add_weight_wrapper(f"diffusion_model.{MLP}", lambda weight: weight * 2)
    return clone


def with_foreign_patch(host, model):
    clone = model.clone()
    clone.add_patches({(f"diffusion_model.{MLP}", (0, 8, 4)): ("diff", (torch.ones(4, 64),))}, 0.5)
    return clone


BUILDS = {
    "stock LoRA": stock_lora,
    "bypass LoRA": lambda host, model: stock_lora(host, model, "LoraLoaderBypassModelOnly"),
    "stock merge": lambda host, model: host.stock(
        "ModelMergeSimple", model1=model, model2=stock_lora(host, host.model("anima_b.safetensors")), ratio=0.3
    ),
    "our merge": lambda host, model: host.ours(
        "Merge",
        model_a=stock_lora(host, model, "LoraLoaderBypassModelOnly"),
        model_b=host.model("anima_b.safetensors", "fp8_scaled"),
        method="blend",
        ratio=0.3,
    ),
    "wrapper": with_wrapper,
    "foreign patch": with_foreign_patch,
}


@pytest.mark.parametrize("build", BUILDS)
def test_each_patch_is_saved_once_whatever_state_the_model_is_in(build, host):
    base = host.model("anima.safetensors", "fp32")
    model = BUILDS[build](host, base)
    before, name = host.save(model=model)
    live = host.denoise(model)
    resident = host.save(model=model)[0]
    assert torch.equal(host.denoise(model), live)
    assert_same(read(host.save(model=base)[0], "net."), ANIMA)  # while its clone's patches are in the shared module
    host.free()
    model.patch_model(model.load_device, lowvram_model_memory=100_000)
    offloaded = host.save(model=model)[0]
    model.unpatch_model(model.offload_device)
    assert before.read_bytes() == resident.read_bytes() == offloaded.read_bytes()
    assert relative_error(host.denoise(host.model(name, "fp32")), live) < 1e-5
    assert relative_error(host.denoise(base), live) > 1e-3


def test_loading_as_fp8_and_saving_as_bf16_loses_nothing(host):
    model = host.model("anima.safetensors", "fp8_scaled", lora_stack=host.stack("anima.safetensors"))
    expected = with_kohya_lora(ANIMA, lora_file(host))
    assert relative_error(read(host.save(model=model, precision="bf16")[0], "net.")[MLP], expected[MLP]) < 0.002
    path, name = host.save(model=model)
    assert read(path, "net.")[MLP].dtype == torch.float8_e4m3fn
    assert torch.equal(host.denoise(host.model(name)), host.denoise(model))
    patched = dequantised(read(host.save(model=stock_lora(host, model))[0], "net."))
    assert relative_error(patched[MLP], with_kohya_lora(ANIMA, lora_file(host), 1.5)[MLP]) < 0.028


@pytest.mark.parametrize("precision", ["fp16", "fp8_scaled", "int8"])
def test_rows_that_rounding_wipes_out_are_not_taken_for_edits(precision, host):
    faint = ANIMA[MLP].clone()
    faint[:100] *= 1e-6
    model = host.model(host.put("diffusion_models", "faint", ANIMA | {MLP: faint}), precision)
    assert_same(read(host.save(model=model, precision="bf16")[0], "net."), ANIMA | {MLP: faint})
    assert "in place" not in host.report["text"]


def test_a_source_that_changed_on_disk_is_reported(host):
    model = host.model(host.put("diffusion_models", "moving", ANIMA), "fp8_scaled")
    host.put("diffusion_models", "moving", ANIMA_B, "net.")
    saved = read(host.save(model=model, precision="fp32")[0], "net.")
    assert "moving.safetensors changed on disk" in host.report["warnings"][0]
    assert 0.02 < relative_error(saved[MLP], ANIMA[MLP]) < 0.028


@pytest.mark.parametrize("lora", [None, "z_image.safetensors"])
@pytest.mark.parametrize("precision", ["keep", "fp16", "fp8_scaled", "int8"])
def test_an_edit_in_place_to_the_last_row_of_a_fused_weight_is_saved(precision, lora, host):
    name = "layers.1.attention.qkv.weight"
    model = host.model("z_image.safetensors", precision, lora_stack=lora and host.stack(lora))
    before = dequantised(read(host.save(model=model)[0]))
    assert "in place" not in host.report["text"]
    weight = model.model.diffusion_model.layers[1].attention.qkv.weight
    data = getattr(weight, "_qdata", weight)
    data[-1] = (-data[-1].float()).to(data.dtype)
    before[name][-1] *= -1
    assert_same(dequantised(read(host.save(model=model)[0])), before)
    assert f"changed {name} in place" in host.report["text"]
    assert '"weights_edited_in_place":1' in metadata_of(host.save(model=model)[0])["weightloom.recipe"]


def test_the_savers_options_are_added_to_the_loaders(host):
    model = host.model("z_image.safetensors", "int8", keep_layers="0")
    saved = read(host.save(model=model, keep_layers="refiners", convrot=True)[0])
    markers = {name: bytes(tensor.tolist()) for name, tensor in saved.items() if name.endswith("comfy_quant")}
    assert {name.partition(".attention")[0] for name in markers if "attention" in name} == {"layers.1"}
    assert b"convrot" in markers["layers.1.attention.qkv.comfy_quant"]


@pytest.mark.parametrize(("precision", "convrot"), [("fp8_scaled", False), ("int8", True), ("nvfp4", False)])
def test_the_stock_loader_runs_our_quantised_files_and_we_save_its_models(precision, convrot, host, narrow_adapter):
    model = host.model(
        "anima_narrow.safetensors", precision, convrot=convrot, lora_stack=host.stack("anima_stock.safetensors")
    )
    path, name = host.save(model=model)
    stock = host.stock_model(name)
    assert torch.equal(host.denoise(stock), host.denoise(model))
    again = host.save(model=stock)[0]
    assert metadata_of(again)["weightloom.sha256"] == metadata_of(path)["weightloom.sha256"]
    assert metadata_of(again)["modelspec.license"] == "Test Licence 1.0"


def test_keep_is_the_files_precision_not_the_hosts(host):
    native = random_model("wan2.1_vae")
    vae = host.stock("VAELoader", vae_name="wan.safetensors")
    assert vae.vae_dtype == torch.float32
    path, name = host.save("SaveVAE", vae=vae)
    assert {tensor.dtype for tensor in read(path).values()} == {torch.bfloat16}
    assert_same(host.stock("VAELoader", vae_name=name).get_sd(), native)


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled", "int8"])
def test_text_encoders_are_saved_with_their_loras(precision, host):
    clip = host.ours("Qwen3Loader", encoder_name="qwen3_small.safetensors", precision="keep")
    _, clip = host.stock(
        "LoraLoader", model=None, clip=clip, lora_name="anima.safetensors", strength_model=0, strength_clip=1
    )
    saved = dequantised(read(host.save("SaveTextEncoder", clip=clip, precision=precision)[0], "model."))
    expected = with_kohya_lora(random_model("qwen3", vocabulary=64), lora_file(host), 1, "lora_te")
    limit = {"keep": 0.002, "fp8_scaled": 0.028, "int8": 0.01}[precision]
    assert all(relative_error(saved[name], expected[name]) < limit for name in main_layers("qwen3"))
    assert "not weights" not in host.report["text"]


def test_the_stock_loader_reads_saved_text_encoders_and_we_read_clipsave(host):
    import comfy.sd

    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    clip = host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="fp8_scaled")
    stock = comfy.sd.load_clip(
        [str(host.save("SaveTextEncoder", clip=clip)[0])], model_options={"qwen3_06b_model_config": sizes}
    )
    assert torch.equal(host.encode(stock)[0], host.encode(clip)[0])
    host.stock("CLIPSave", clip=stock, filename_prefix="clip/scratch/stock")
    again = host.ours("Qwen3Loader", encoder_name="scratch/stock_00001_.safetensors", precision="keep")
    assert torch.equal(host.encode(again)[0], host.encode(clip)[0])

    tensors = random_model("umt5", depth=24, width=8, mlp_width=10240) | {"spiece_model": as_tensor(spiece_model())}
    clip = host.ours("T5Loader", encoder_name=host.put("text_encoders", "umt5", tensors), type="wan", precision="keep")
    options = {"umt5xxl_model_config": {"d_model": 8, "d_kv": 8, "num_heads": 2, "vocab_size": 64}}
    stock = comfy.sd.load_clip([str(host.save("SaveTextEncoder", clip=clip)[0])], None, comfy.sd.CLIPType.WAN, options)
    tokens = {"umt5xxl": [clip.tokenize("a red fox")["umt5xxl"][0][:16]]}  # of 512, which take seconds
    assert torch.equal(stock.encode_from_tokens(tokens), clip.encode_from_tokens(tokens))
    assert_same(read(host.save("SaveTextEncoder", clip=stock)[0]), tensors)


def test_merges_chain_and_start_from_the_unrounded_sources(host):
    a, b = host.model("anima.safetensors", "fp8_scaled"), host.model("anima_b.safetensors", "int8")
    first = host.ours("Merge", model_a=a, model_b=b, method="blend", ratio=0.25, block_ratios="llm_adapter=0")
    second = host.ours("Merge", model_a=first, model_b=stock_lora(host, a), model_c=a, method="add_difference", ratio=2)
    blend = {n: t.double().lerp(ANIMA_B[n].double(), 0 if "llm_adapter" in n else 0.25) for n, t in ANIMA.items()}
    assert_same(
        read(host.save(model=second, precision="fp32")[0], "net."), with_kohya_lora(blend, lora_file(host)), 1e-6
    )
    live = host.denoise(second)
    assert torch.equal(live, host.denoise(host.model(host.save(model=second)[1])))
    for _ in range(3):
        assert torch.equal(host.denoise(second, memory=100_000), live)
    assert torch.equal(host.denoise(a), host.denoise(host.model("anima.safetensors", "fp8_scaled")))


def test_a_shallow_model_merges_into_a_deep_one_in_the_graph(host, tmp_path):
    names = [
        host.put("diffusion_models", f"d{depth}", random_model("anima", depth=depth, seed=depth)) for depth in (28, 40)
    ]
    merged = host.ours("Merge", model_a=host.model(names[0]), model_b=host.model(names[1]), method="blend", ratio=0.5)
    weightloom.merge(*(host.base / "models/diffusion_models" / name for name in names), out=tmp_path / "o.safetensors")
    assert_same(host.weights(merged), read(tmp_path / "o.safetensors", "net."))


def test_what_cannot_be_baked_in_is_refused_or_named(host):
    import comfy.patcher_extension

    model = host.model("anima.safetensors")
    host.save(model=host.stock("ModelSamplingAuraFlow", model=model, shift=2.0))
    assert "model_sampling" in host.report["warnings"][0]
    injected, replaced = model.clone(), model.clone()
    injected.set_injections("mystery", [comfy.patcher_extension.PatcherInjection(lambda p: None, lambda p: None)])
    replaced.add_object_patch("diffusion_model.final_layer.linear", torch.nn.Linear(64, 64))
    for other, name in ((injected, "mystery"), (replaced, "final_layer.linear")):
        with pytest.raises(WeightloomError, match=f"{name}.* cannot be baked"):
            host.save(model=other)


def test_cancelling_leaves_nothing(host):
    import comfy.model_management as management

    model = host.model("anima.safetensors")
    management.interrupt_current_processing()
    with pytest.raises(management.InterruptProcessingException):
        host.save(model=model)
    assert os.listdir(host.base / "output/diffusion_models/scratch") == []


def test_drop_downs_list_a_set_once_and_pipeline_parts_where_they_belong(host):
    write_shards(host.base / "models/diffusers/scratch/transformer", ANIMA)
    write(host.base / "models/diffusers/scratch/vae/model.safetensors", random_model("wan2.1_vae"))
    write_shards(hub_repository(os.environ["HF_HUB_CACHE"], "someone/anima") / "transformer", ANIMA)

    def listed(shelf):
        import folder_paths

        with folder_paths.cache_helper:  # as when the page asks for every node
            names = dropdowns.names_on(shelf)
        return [name.replace("\\", "/") for name in names if "scratch" in name or "hf:" in name]

    first = "transformer/model-00001-of-00003.safetensors"
    assert listed("model") == [f"diffusers/scratch/{first}", f"hf:someone/anima/{first}"]
    assert listed("vae") == ["diffusers/scratch/vae/model.safetensors"]
    for name in (*listed("model"), "someone/anima", "diffusers\\scratch"):
        assert_same(host.weights(host.model(name)), ANIMA)
