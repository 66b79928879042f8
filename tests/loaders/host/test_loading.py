"""The loader nodes in a real ComfyUI, against the stock loaders, diffusers and transformers."""

import os

import diffusers
import pytest
import torch
from support import oracles
from support.files import assert_same, read, relative_error, with_kohya_lora, write_hollow
from support.quantised import FP8_SOURCES, in_kitchen_format
from support.random_models import BY_NAME, main_layers, random_model, random_tensor, shapes_of, write
from support.shared_models import QWEN3_4B, as_tensor, spiece_model

from weightloom import WeightloomError, open_checkpoint
from weightloom.loaders.host.loading.diffusion import load_model
from weightloom.loaders.quant.precision import KEEP
from weightloom.loaders.recipe.tree import FromFile

MLP = "blocks.0.mlp.layer1.weight"


def close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.large
def test_anima_qwen3_and_vae_equal_the_stock_loaders(host):
    ours, stock = host.model("anima_stock.safetensors"), host.stock_model("anima_stock.safetensors")
    assert type(ours) is type(stock)
    assert torch.equal(host.denoise(ours), host.denoise(stock))

    # The stock loader builds the published Qwen3 whatever the file holds.
    name = host.put("text_encoders", "real", random_model("qwen3", **BY_NAME["qwen3"].published[0]), "model.")
    states, extras = host.encode(host.ours("Qwen3Loader", encoder_name=name, precision="keep"))
    stock_states, stock_extras = host.encode(host.stock("CLIPLoader", clip_name=name, type="stable_diffusion"))
    assert torch.equal(states, stock_states)
    assert all(torch.equal(extras[key], stock_extras[key]) for key in ("t5xxl_ids", "t5xxl_weights"))
    assert extras["t5xxl_weights"].max() == pytest.approx(1.3)

    image = torch.rand(1, 32, 32, 3)
    for name in ("wan.safetensors", "flux.safetensors"):
        ours, stock = host.ours("VAELoader", vae_name=name), host.stock("VAELoader", vae_name=name)
        assert torch.equal(ours.decode(ours.encode(image)), stock.decode(stock.encode(image)))


def test_anima_agrees_with_diffusers(host):
    native = random_model("anima", dtype=torch.float32)
    model = host.model(host.put("diffusion_models", "anima", native), "fp32").model.diffusion_model
    transformer, conditioner = map(
        oracles.filled, (oracles.anima_transformer(), oracles.anima_conditioner()), oracles.anima_in_diffusers(native)
    )
    latent, states, ids, sigma = (
        torch.randn(1, 16, 1, 8, 8),
        torch.randn(1, 6, 1024),
        torch.tensor([[4, 9, 1]]),
        torch.tensor([0.3]),
    )
    expected = transformer(latent, sigma, conditioner(states, ids), padding_mask=torch.zeros(1, 1, 8, 8)).sample
    close(model(latent, sigma, states, t5xxl_ids=ids), expected)


def test_z_image_in_diffusers_layout_agrees_with_diffusers(host):
    native = random_model("z_image", dtype=torch.float32, width=1152, mlp_width=3072, time_width=1024)
    split = oracles.z_image_in_diffusers(native)
    model = host.model(host.put("diffusion_models", "z_image", split), "fp32").model.diffusion_model
    latent, states, sigma = torch.randn(1, 16, 8, 8), torch.randn(1, 6, 2560), torch.tensor([0.3])
    expected = oracles.filled(oracles.z_image_transformer(1152), split)(
        [latent[0, :, None]], 1 - sigma, [states[0]]
    ).sample
    close(model(latent, sigma, states, num_tokens=6)[0], -expected[0][:, 0])


@pytest.mark.parametrize("depth", [28, 40, 52])
def test_every_anima_depth_loads_whole(depth, host):
    native = random_model("anima", depth=depth)
    assert_same(host.weights(host.model(host.put("diffusion_models", "deep", native))), native)


@pytest.mark.parametrize(("name", "sizes", "layer"), [("qwen3", {}, -1), ("qwen3_4b", QWEN3_4B, -2)])
@pytest.mark.large
def test_qwen3_agrees_with_transformers(name, sizes, layer, host):
    clip = host.ours("Qwen3Loader", encoder_name=f"{name}.safetensors", precision="keep")
    ids = [token for token, _ in next(iter(clip.tokenize("a red fox").values()))[0]]
    with torch.device("meta"):
        reference = oracles.qwen3(**sizes)
    reference.load_state_dict(read(host.base / f"models/text_encoders/{name}.safetensors", "model."), assign=True)
    reference.rotary_emb = type(reference.rotary_emb)(reference.config)
    expected = reference.float()(torch.tensor([ids]), output_hidden_states=True).hidden_states[layer]
    close(host.encode(clip, "a red fox")[0], expected)


def in_wan_layout(native):
    pairs = {"encoder.block": "blocks", "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding"}
    pairs |= {"layer.0.SelfAttention": "attn", "layer.0.layer_norm": "norm1", "layer.1.layer_norm": "norm2"}
    pairs |= {
        f"layer.1.DenseReluDense.{a}": f"ffn.{b}" for a, b in (("wi_0", "gate.0"), ("wi_1", "fc1"), ("wo", "fc2"))
    }
    for old, new in (pairs | {"encoder.final_layer_norm": "norm", "shared": "token_embedding"}).items():
        native = {name.replace(old, new): tensor for name, tensor in native.items()}
    return native


@pytest.mark.parametrize("kind", ["wan", "wan.pth", "sd3", "ltxv", "mochi", "pixart", "chroma", "cogvideox"])
def test_t5_agrees_with_transformers(kind, host):
    family = "umt5" if "wan" in kind else "t5"
    native = random_model(family, dtype=torch.float32)
    native = {name: tensor.half().float() for name, tensor in native.items()}  # the host holds SD3's T5 in fp16
    name = host.put(
        "text_encoders", "t5", native | ({"spiece_model": as_tensor(spiece_model())} if kind == "wan" else {})
    )
    if kind == "wan.pth":
        torch.save(in_wan_layout(native), host.base / "models/text_encoders" / (name := "scratch/wan.pth"))
        with pytest.raises(WeightloomError, match=r"Put spiece\.model, from google/umt5-xxl, in the same folder"):
            host.ours("T5Loader", encoder_name=name, type="wan", precision="keep")
        (host.base / "models/text_encoders/scratch/spiece.model").write_bytes(spiece_model())
    clip = host.ours("T5Loader", encoder_name=name, type=kind.removesuffix(".pth"), precision="keep")
    ids = torch.tensor([[token for token, _ in clip.tokenize("a red fox")[f"{family}xxl"][0]]])
    mask = ids != 0 if kind in ("wan", "wan.pth", "ltxv", "mochi") else None
    length = int((ids != 0).sum())
    expected = oracles.filled(oracles.t5(family), native)(ids, attention_mask=mask).last_hidden_state
    close(host.encode(clip, "a red fox")[0][:, :length], expected[:, :length])


_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}


@pytest.mark.parametrize(
    "config", [{"base_dim": 8}, _WAN_22 | {"in_channels": 12, "out_channels": 12}], ids=["2.1", "2.2"]
)
@pytest.mark.large
def test_wan_vaes_in_diffusers_layout_agree_with_diffusers(config, host):
    with torch.device("meta"):
        reference = diffusers.AutoencoderKLWan(**config)
    generator = torch.Generator().manual_seed(0)
    tensors = {n: random_tensor(n, t.shape, generator, torch.bfloat16) for n, t in reference.state_dict().items()}
    name = host.put("vae", "wan", tensors)
    reference.load_state_dict(tensors, assign=True)
    del tensors
    video = torch.rand(5, 16, 16, 3, generator=generator)  # several frames, or the temporal layers would not run
    latent = reference.float().encode(video.permute(3, 0, 1, 2)[None] * 2 - 1).latent_dist.mode()
    decoded = reference.decode(latent).sample.permute(0, 2, 3, 4, 1) / 2 + 0.5
    del reference

    vae = host.ours("VAELoader", vae_name=name)
    close(vae.encode(video), latent)
    close(vae.decode(latent), decoded)


@pytest.mark.parametrize("name", ["wan", "flux"])
def test_decoder_only_vae(name, host):
    whole = host.stock("VAELoader", vae_name=f"{name}.safetensors")
    tensors = {
        n: t for n, t in read(host.base / f"models/vae/{name}.safetensors").items() if not n.startswith("encoder.")
    }
    decoder = host.ours("VAELoader", vae_name=host.put("vae", "decoder", tensors))
    latent = whole.encode(image := torch.rand(1, 32, 32, 3))
    assert torch.equal(decoder.decode(latent), whole.decode(latent))
    with pytest.raises(WeightloomError, match="only a decoder"):
        decoder.encode(image)
    assert read(host.save("SaveVAE", vae=decoder)[0]).keys() == {n for n in tensors if not n.startswith("conv1.")}


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled", "int8"])
def test_offloaded_cloned_and_deep_cloned_give_the_same_output(precision, host):
    model = host.model("anima.safetensors", precision, lora_stack=host.stack("anima.safetensors"))
    expected = host.denoise(model)
    assert relative_error(host.denoise(host.model("anima.safetensors", precision)), expected) > 0.01
    assert torch.equal(host.denoise(model, memory=100_000), expected)
    assert torch.equal(host.denoise(model.clone()), expected)
    for deep in (model.deepclone_multigpu(), model.clone(force_deepcopy=True)):
        assert deep.model is not model.model
        assert torch.equal(host.denoise(deep), expected)


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled"])
@pytest.mark.parametrize("name", ["anima.safetensors", "z_image.safetensors"])
def test_with_the_lazy_layers_that_the_host_builds_for_dynamic_vram(name, precision, host, monkeypatch):
    """Its dynamic patcher needs a GPU, but its layers, which have no weights until they are loaded, do not."""
    expected = host.denoise(host.model(name, precision))
    with monkeypatch.context() as patch:
        patch.setattr("comfy.memory_management.aimdo_enabled", True)
        model = host.model(name, precision)
        control = host.ours("ZImageControlLoader", patch_name="control.safetensors")
    assert torch.equal(host.denoise(model), expected)
    assert_same(control.model.state_dict(), random_model("z_image_control"))


def test_unchanged_tensors_are_the_hosts_own_mapped_ones(host, monkeypatch):
    import comfy.utils

    from weightloom import Report
    from weightloom.loaders.host.loading.edits import LoadRecord
    from weightloom.loaders.host.loading.state_dict import state_dict, store_for_host
    from weightloom.loaders.quant.precision import KEEP

    path = host.base / "models/diffusion_models/anima.safetensors"
    mapped = comfy.utils.load_torch_file(str(path))
    monkeypatch.setattr(comfy.utils, "load_torch_file", lambda name: mapped)
    stored = store_for_host(open_checkpoint(path), KEEP, Report(), torch.device("cpu"))
    assert all(tensor is mapped[f"net.{name}"] for name, tensor in state_dict(stored, LoadRecord()).items())


def test_clip_vae_and_control_can_be_deep_cloned(host):
    patchers = [
        host.ours(
            "Qwen3Loader",
            encoder_name="qwen3.safetensors",
            precision="int8",
            lora_stack=host.stack("anima.safetensors"),
        ).patcher,
        host.ours("VAELoader", vae_name="wan.safetensors").patcher,
        host.ours("ZImageControlLoader", patch_name="control.safetensors"),
    ]
    for patcher in patchers:
        ours, theirs = patcher.model.state_dict(), patcher.clone(force_deepcopy=True).model.state_dict()
        assert all(torch.equal(theirs[name], tensor) for name, tensor in ours.items())


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-6), ("fp8_scaled", 0.06)])
def test_the_stock_lora_loader_works_on_our_model(precision, limit, host):
    model = host.stock(
        "LoraLoaderModelOnly",
        model=host.model("anima.safetensors", precision),
        lora_name="anima.safetensors",
        strength_model=3,
    )
    expected = with_kohya_lora(random_model("anima"), read(host.base / "models/loras/anima.safetensors"), 3)
    assert relative_error(host.weights(model)[MLP], expected[MLP]) < limit


def test_loaded_fp8_is_within_the_bound_of_base_plus_lora(host):
    lora, stack = read(host.base / "models/loras/anima.safetensors"), host.stack("anima.safetensors", 0.8)
    weights, expected = (
        host.weights(host.model("anima.safetensors", "fp8_scaled", lora_stack=stack)),
        with_kohya_lora(random_model("anima"), lora, 0.8),
    )
    assert all(0.02 < relative_error(weights[name], expected[name]) < 0.028 for name in main_layers("anima"))
    clip = host.ours("Qwen3Loader", encoder_name="qwen3_small.safetensors", precision="fp8_scaled", lora_stack=stack)
    weights, expected = (
        host.weights(clip.patcher),
        with_kohya_lora(random_model("qwen3", vocabulary=64), lora, 0.8, "lora_te"),
    )
    assert all(
        0.02 < relative_error(weights[f"qwen3_06b.transformer.model.{n}"], expected[n]) < 0.028
        for n in main_layers("qwen3")
    )


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)]
)
def test_storage_precision_does_not_force_the_compute_type(precision, dtype, host):
    model = host.model("z_image.safetensors", precision).model
    assert {parameter.dtype for parameter in model.diffusion_model.parameters()} == {dtype}
    assert model.get_dtype_inference() == host.model("z_image.safetensors").model.get_dtype_inference()


@pytest.mark.parametrize("style", [*FP8_SOURCES, "int8_tensorwise", "convrot", "mxfp8", "nvfp4"])
def test_every_quantised_format_samples(style, host):
    sizes = {"width": 256, "mlp_width": 256}
    native, layers = random_model("anima", **sizes), main_layers("anima", **sizes)
    if style in FP8_SOURCES:
        tensors, metadata, expected = FP8_SOURCES[style](native, layers)
    else:
        (tensors, expected), metadata = in_kitchen_format(native, layers, style), None
    model = host.model(host.put("diffusion_models", "quantised", tensors, "net.", metadata))
    stays = hasattr(model.model.diffusion_model.blocks[0].mlp.layer1.weight, "_qdata")
    assert stays == (style not in ("block scales", "tile scales", "no scales"))
    reference = host.model(host.put("diffusion_models", "plain", {n: t.float() for n, t in expected.items()}), "fp32")
    exact = stays and style not in ("int8_tensorwise", "convrot")  # the host rounds an int8 layer's inputs too
    assert relative_error(host.denoise(model), host.denoise(reference)) < (1e-4 if exact else 0.02)


@pytest.mark.parametrize(
    ("node", "folder", "family", "sizes", "message"),
    [
        ("AnimaLoader", "diffusion_models", "z_image", {}, "is a Z-Image model, not an Anima model; use Load Z-Image"),
        ("ZImageLoader", "diffusion_models", "ming_image", {}, "is a Ming-Image model"),
        ("AnimaLoader", "diffusion_models", "wan_animate_2", {}, "is a Wan-Animate-2 model"),
        ("ZImageLoader", "diffusion_models", "z_image", {"time_width": 8}, "sizes that ComfyUI's Z-Image cannot take"),
        ("Qwen3Loader", "text_encoders", "qwen3", {"width": 4096, "vocabulary": 8}, "4096-wide Qwen3"),
        (
            "Qwen3Loader",
            "text_encoders",
            "t5",
            {"width": 4096, "vocabulary": 8},
            r"T5 text encoder \(4096 wide\).*use Load T5",
        ),
        ("T5Loader", "text_encoders", "t5", {}, "Wan needs umt5"),
        ("VAELoader", "vae", "qwen3", {"vocabulary": 8}, "not a VAE; use Load Qwen3"),
        ("VAELoader", "vae", "wan2.2_vae", {}, "cannot take"),
    ],
)
def test_the_wrong_kind_of_file(node, folder, family, sizes, message, host):
    name = host.put(folder, "wrong", random_model(family, **sizes))
    with pytest.raises(WeightloomError, match=f"wrong.safetensors .*{message}"):
        host.ours(node, model_name=name, encoder_name=name, vae_name=name, type="wan", precision="keep")


@pytest.mark.large
def test_real_width_z_image_and_controlnet_equal_the_stock_loaders(host):
    """The stock loaders know only the published width. Each model is freed before the next is loaded."""
    wide = {"width": 3840, "mlp_width": 10240}
    name = host.put("diffusion_models", "z_image", random_model("z_image", depth=1, time_width=1024, **wide))
    patch = host.put("model_patches", "control", oracles.control_in_diffusers(random_model("z_image_control", **wide)))
    plain = host.denoise(host.stock_model(name))
    host.free()
    model = host.model(name)
    assert torch.equal(host.denoise(model), plain)

    _, saved = host.save(model=model, precision="fp8_scaled", keep_layers="refiners")
    del model
    host.free()
    assert 0 < relative_error(host.denoise(host.stock_model(saved)), plain) < 0.15
    host.free()

    model = host.model(name, "bf16")  # on a CPU, keep holds it in float32
    inputs = {"vae": host.ours("VAELoader", vae_name="flux.safetensors"), "image": torch.rand(1, 64, 64, 3)}

    def controlled_by(control):
        controlled = host.stock("ZImageFunControlnet", model=model, model_patch=control, strength=1.0, **inputs)
        return host.denoise(controlled)

    ours = controlled_by(host.ours("ZImageControlLoader", patch_name=patch))
    host.free()
    assert torch.equal(ours, controlled_by(host.stock("ModelPatchLoader", name=patch)))
    assert relative_error(ours, plain) > 0.1


@pytest.mark.parametrize("spread", [0.3, 0.5])
def test_the_host_sees_the_norm_by_which_it_allows_z_image_fp16(spread, host, monkeypatch):
    shapes = shapes_of("z_image", **BY_NAME["z_image"].published[0] | {"depth": 2})
    norm = "layers.0.ffn_norm1.weight"
    path = host.base / "models/diffusion_models" / host.put("diffusion_models", "z_image", {})
    write_hollow(path, {name: ("BF16", shapes[name]) for name in sorted(shapes, key=lambda name: name == norm)})
    with path.open("r+b") as file:
        values = (1 + spread * torch.tensor([-1, 1]).repeat(shapes[norm][0] // 2)).bfloat16()
        file.seek(-values.nbytes, os.SEEK_END)
        file.write(values.view(torch.uint8).numpy())
    monkeypatch.setattr("weightloom.loaders.host.loading.diffusion.fill_model", lambda *arguments, **options: None)
    config = host.model("scratch/z_image.safetensors").model.model_config
    assert (torch.float16 in config.supported_inference_dtypes) == (spread < 0.42)


def test_a_controlnet_is_converted_to_the_published_names(host):
    saved = read(host.save("Convert", file_name="model_patches/control.safetensors")[0])
    assert_same(saved, oracles.control_in_diffusers(random_model("z_image_control")))


@pytest.mark.parametrize(
    ("sizes", "zeroed", "expected"),
    [
        ({"depth": 6, "channels": 16, "refiner_control": 0}, False, (6, 0, False, False)),
        ({"depth": 15}, True, (15, 17, True, True)),
        ({"depth": 15}, False, (15, 17, True, False)),
    ],
    ids=["union 1.0", "2.0", "2.1"],
)
def test_controlnet_variants_get_the_stock_loaders_settings(sizes, zeroed, expected, host):
    tensors = random_model("z_image_control", **sizes)
    if zeroed:
        tensors["control_noise_refiner.0.after_proj.weight"].zero_()
    model = host.ours("ZImageControlLoader", patch_name=host.put("model_patches", "control", tensors)).model
    assert (model.n_control_layers, model.additional_in_dim, model.refiner_control, model.broken) == expected
    assert_same(model.state_dict(), tensors)


def test_a_family_with_no_builder_is_refused_and_not_built_as_another(host, tmp_path):
    path = write(tmp_path / "wan.safetensors", random_model("wan_animate_2"))
    with pytest.raises(WeightloomError, match=r"wan\.safetensors is Wan-Animate-2.*, which this node cannot build"):
        load_model(FromFile(path), KEEP)
