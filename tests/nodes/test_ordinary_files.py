"""Sound files that look unusual, other tools' spellings, and remedies that are tried."""

import pytest
import torch
from support.files import assert_same, read
from support.other_models import published
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError

ANIMA = random_model("anima")
NO_ADAPTER = {name: weight for name, weight in ANIMA.items() if not name.startswith("llm_adapter.")}


@pytest.mark.parametrize(("family", "stack"), [("anima", "blocks"), ("z_image", "layers")])
def test_a_model_that_was_compiled_by_block_loads(family, stack, host):
    tensors = random_model(family)
    compiled = {name.replace(f"{stack}.0.", f"{stack}.0._orig_mod."): one for name, one in tensors.items()}
    assert compiled.keys() != tensors.keys()
    model = host.model(host.put("diffusion_models", f"{family} compiled", compiled, "net."))
    assert torch.equal(host.sample(model), host.sample(host.model(f"{family}.safetensors")))
    assert "Not carried over" not in str(host.save(model=model)) + host.report["text"]


@pytest.mark.parametrize("own", ["net.conditioner.c0.W", "f128_receiver.proj.weight"])
def test_an_anima_with_its_own_conditioner_is_converted_whole_and_gets_no_adapter(own, host):
    tensors = {f"net.{name}": one for name, one in NO_ADAPTER.items()} | {own: torch.rand(8, 8).bfloat16()}
    name = host.put("diffusion_models", "own", tensors)
    with pytest.raises(WeightloomError, match=r"has no LLM adapter, but has (conditioner|f128_receiver)"):
        host.model(name)
    adapter = {key.removeprefix("llm_adapter."): one for key, one in ANIMA.items() if key not in NO_ADAPTER}
    host.put("diffusion_models", "text_conditioner/diffusion_pytorch_model", adapter)
    path, _ = host.save("Convert", file_name=f"diffusion_models/{name}")
    assert_same(read(path), tensors)
    assert "None was added" in host.report["text"] and "reads it" not in host.report["text"]
    path, _ = host.save("Convert", file_name=f"diffusion_models/{name}", precision="int8")
    assert torch.equal(read(path)[own], tensors[own])


@pytest.mark.parametrize(
    ("family", "theirs", "ours"),
    [
        ("anima", "net.blocks.0.", "0"),
        ("anima", "model.diffusion_model.blocks.1.mlp.", "1.mlp"),
        ("anima", "transformer.transformer_blocks.0.attn1.to_out.0", "0.self_attn.output_proj"),
        ("anima", "ff.net.2", "mlp.layer2"),
        ("z_image", "layers.0.", "0"),
        ("z_image", "attention.to_out.0", "attention.out"),
        ("z_image", "layers.1.attention.to_out.0.", "1.attention.out"),
    ],
)
def test_layers_may_be_named_as_other_tools_name_them(family, theirs, ours, tmp_path):
    model = write(tmp_path / "model.safetensors", random_model(family))
    lora = write(tmp_path / "lora.safetensors", random_lora(main_layers(family)))
    results = []
    for selector in (theirs, ours):
        options = {"loras": [weightloom.Lora(lora, block_weights=f"{selector}=0.3")], "keep_layers": selector}
        weightloom.convert(model, out := tmp_path / "out.safetensors", precision="int8", force=True, **options)
        results.append(read(out))
    assert_same(*results)


def test_a_piece_of_a_fused_layer_is_kept_with_it_and_takes_no_block_weight(tmp_path):
    model, out = write(tmp_path / "model.safetensors", random_model("z_image")), tmp_path / "out.safetensors"
    weightloom.convert(model, out, precision="int8", keep_layers="to_q")
    assert read(out)["layers.0.attention.qkv.weight"].is_floating_point()
    lora = weightloom.Lora(
        write(tmp_path / "a.safetensors", random_lora(main_layers("z_image"))), block_weights="to_q=0"
    )
    with pytest.raises(WeightloomError, match="only a part of this model's qkv"):
        weightloom.convert(model, out, loras=[lora], force=True)


def test_a_model_in_another_subfolder_is_named(host):
    with pytest.raises(WeightloomError, match=r"but you have anima_b\.safetensors\. Choose that"):
        host.model("theirs\\Anima_B.safetensors")


def refusal_of(host, loader, **inputs):
    with pytest.raises(WeightloomError) as caught:
        host.ours(loader, precision="keep", **inputs)
    return str(caught.value)


def test_a_stock_loader_is_named_only_for_a_file_that_it_takes(host):
    flux = dict(published("flux"))
    name = host.put("diffusion_models", "flux", flux)
    assert "The stock Load Diffusion Model takes it" in refusal_of(host, "AnimaLoader", model_name=name)
    host.stock_model(name)
    del flux["double_blocks.0.img_mlp.0.weight"]
    name = host.put("diffusion_models", "flux cut short", flux)
    assert "1 weight that it does not have" in refusal_of(host, "AnimaLoader", model_name=name)

    from diffusers import AutoencoderTiny

    name = host.put("vae", "tiny", AutoencoderTiny().state_dict())
    assert "stock" not in refusal_of(host, "VAELoader", vae_name=name)
    with pytest.raises(Exception, match="VAE is invalid"):
        host.stock("VAELoader", vae_name=name)

    name = host.put("text_encoders", "narrow", random_model("qwen3", width=512, vocabulary=64), "model.")
    assert "takes it" not in refusal_of(host, "Qwen3Loader", encoder_name=name)


@pytest.mark.parametrize("has_another_head", [False, True])
def test_a_qwen35_is_judged_by_the_names_that_the_host_gives_it(has_another_head, host):
    from comfy.text_encoders import qwen35

    from weightloom.loaders.host.stock_models import fit_of_encoder

    with torch.device("meta"):
        encoder = qwen35.te(model_type="qwen35_08b")(device="meta", dtype=torch.float32)
    tensors = {}
    for name, tensor in encoder.qwen35_08b.transformer.state_dict().items():
        tensors[f"model.{name.replace('model.', 'language_model.', 1)}"] = tensor  # as it is published
    if has_another_head:
        tensors["model.language_model.norm.0.weight"] = tensors.pop("model.language_model.norm.weight")
    fit = fit_of_encoder(tensors)
    expected = (["model.norm.weight"], ["model.norm.0.weight"]) if has_another_head else ([], [])
    assert (fit.missing, fit.unused) == expected


@pytest.mark.parametrize("version", ["2", "3"])
def test_an_lllite_is_sent_to_the_stock_node_only_if_that_reads_its_version(version, host):
    import comfy.ldm.anima.lllite as lllite

    parts = {
        "lllite_conditioning1": lllite.AnimaLLLiteConditioning(3, 32, 32, 0, (), operations=torch.nn),
        "lllite_dit_blocks_0_self_attn_q_proj": lllite.AnimaLLLiteModule(64, 32, 16, operations=torch.nn),
    }
    name = host.put("model_patches", "lllite", torch.nn.ModuleDict(parts).state_dict(), "", {"lllite.version": version})
    said = refusal_of(host, "ZImageControlLoader", patch_name=name)
    assert "is an Anima ControlNet-LLLite" in said and ("stock Load Model Patch takes it" in said) == (version == "2")
    if version == "2":
        host.stock("ModelPatchLoader", name=name)
        misplaced = host.put("loras", "lllite", read(host.base / "models/model_patches" / name))
        assert "takes it, from models/model_patches" in refusal_of(host, "Loras", loras=f'[{{"name": "{misplaced}"}}]')


def fine_tuned(rank):
    """Four matrices of an Anima, each changed by 3%."""
    generator, tuned = torch.Generator().manual_seed(0), {name: one.float() for name, one in ANIMA.items()}
    for name in list(main_layers("anima"))[:4]:
        rows, columns = tuned[name].shape
        change = torch.randn(rows, rank, generator=generator) @ torch.randn(rank, columns, generator=generator)
        tuned[name] = tuned[name] + change * 0.03 * tuned[name].norm() / change.norm()
    return tuned


def test_fp16s_rounding_of_the_smallest_values_is_no_change(tmp_path):
    tiny = {name: one.index_fill(0, torch.tensor([0]), 1.3e-7) for name, one in ANIMA.items()}
    changed = list(main_layers("anima"))[:4]
    tuned = {name: (fine_tuned(1)[name] if name in changed else one).half() for name, one in tiny.items()}
    files = write(tmp_path / "tuned.safetensors", tuned), write(tmp_path / "base.safetensors", tiny)
    weightloom.extract_lora(*files, out := tmp_path / "lora.safetensors", rank=2)
    assert len(read(out)) == 2 * 4


@pytest.mark.parametrize(("rank", "needs_more"), [(1, False), (32, True)])
def test_only_lost_change_and_not_rounding_asks_for_a_higher_rank(rank, needs_more, tmp_path):
    tuned, base = fine_tuned(rank), write(tmp_path / "base.safetensors", ANIMA)
    weightloom.convert(write(tmp_path / "tuned.safetensors", tuned), gguf := tmp_path / "tuned.gguf", precision="q8_0")
    report = weightloom.extract_lora(gguf, base, tmp_path / "lora.safetensors", rank=4)
    assert any("Raise the rank" in warning for warning in report.warnings) == needs_more
    weightloom.convert(gguf, unpacked := tmp_path / "unpacked.safetensors", precision="fp32")
    rounding = sum((one - tuned[name]).square().sum() for name, one in read(unpacked, "net.").items())
    change = sum((one - ANIMA[name]).square().sum() for name, one in tuned.items())
    (stated,) = (float(note.split()[1][:-1]) for note in report.notes if "is the inputs' rounding" in note)
    assert stated == pytest.approx(100 * float(rounding / (rounding + change)), abs=4)
