"""The names in a new LoRA, as each trainer and library looks them up, and the arithmetic that it then does."""

import diffusers
import pytest
import torch
from support.files import assert_same, read, relative_error, with_kohya_lora
from support.foreign_models import block_weights, foreign_tensors
from support.oracles import z_image_in_diffusers
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import Lora, WeightloomError
from weightloom.loaders.cli import run

ANIMA = random_model("anima", dtype=torch.float32)
Z_IMAGE = random_model("z_image", dtype=torch.float32, depth=1)
QWEN3_LAYERS = main_layers("qwen3")
KOHYA_SUFFIXES = (".lora_down.weight", ".lora_up.weight", ".alpha")
# Layers of SDXL as sd-scripts and as diffusers name them, and their shapes in the small UNet below.
SDXL = [
    ("input_blocks.4.1.proj_in", "down_blocks.1.attentions.0.proj_in", (64, 64)),
    (
        "input_blocks.5.1.transformer_blocks.1.attn2.to_k",
        "down_blocks.1.attentions.1.transformer_blocks.1.attn2.to_k",
        (64, 32),
    ),
    (
        "middle_block.1.transformer_blocks.0.ff.net.2",
        "mid_block.attentions.0.transformer_blocks.0.ff.net.2",
        (64, 256),
    ),
    (
        "output_blocks.2.1.transformer_blocks.0.attn1.to_out.0",
        "up_blocks.0.attentions.2.transformer_blocks.0.attn1.to_out.0",
        (64, 64),
    ),
]
SDXL_LAYERS = {native: shape for native, _, shape in SDXL}
SDXL_LAYERS_IN_DIFFUSERS = {name: shape for _, name, shape in SDXL}
CLIP_LAYER = {"text_model.encoder.layers.0.mlp.fc1": (16, 8)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new.safetensors"


@pytest.fixture
def file(tmp_path):
    return lambda name, tensors, **metadata: write(tmp_path / f"{name}.safetensors", tensors, "", metadata or None)


def dotted_lora(layers, prefix, down=".lora_A.weight", up=".lora_B.weight", rank=4, seed=5):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, (rows, columns) in layers.items():
        module = prefix + name.removesuffix(".weight")
        tensors[module + down] = torch.randn(rank, columns, generator=generator) / 8
        tensors[module + up] = torch.randn(rows, rank, generator=generator) / 8
    return tensors


def changes(tensors):
    """Each module's change, by plain arithmetic."""
    found = {}
    for name, down in tensors.items():
        for down_word, up_word in ((".lora_down.", ".lora_up."), (".lora_A.", ".lora_B.")):
            if down_word in name:
                module = name.partition(down_word)[0]
                up = tensors[name.replace(down_word, up_word)]
                scale = float(tensors.get(f"{module}.alpha", len(down))) / len(down)
                found[module] = scale * up.double().flatten(1) @ down.double().flatten(1)
    return found


def kohya_module(layer, wrapper="lora_unet"):
    return f"{wrapper}_{layer.removesuffix('.weight').replace('.', '_')}"


def test_kohya_names_for_anima_and_its_encoder(file, out):
    layers = main_layers("anima") | {"llm_adapter.blocks.0.mlp.0.weight": (128, 32)}
    lora = dotted_lora(layers, "diffusion_model.") | dotted_lora(QWEN3_LAYERS, "text_encoder.")
    assert run(["lora", f"{file('in', lora)}:0.5", "-o", str(out), "--names", "kohya"]) == 0
    expected = {}
    for module, change in changes(lora).items():
        wrapper, _, layer = module.partition(".")
        expected[kohya_module(layer, "lora_te" if wrapper == "text_encoder" else "lora_unet")] = change / 2
    assert set(read(out)) == {module + suffix for module in expected for suffix in KOHYA_SUFFIXES}
    assert_same(changes(read(out)), expected, 1e-6)


def test_kohya_names_for_z_image_are_split_as_musubi_has_them(file, out):
    tuned = with_kohya_lora(Z_IMAGE, random_lora(main_layers("z_image", depth=1)))
    tuned = {name: weight.float() for name, weight in tuned.items()}
    report = weightloom.extract_lora(file("tuned", tuned), file("base", Z_IMAGE), out, rank=0, names="kohya")
    assert report.warnings == []
    assert {"lora_unet_layers_0_attention_to_k.alpha", "lora_unet_layers_0_attention_to_out_0.alpha"} < set(read(out))
    assert_same(with_kohya_lora(z_image_in_diffusers(Z_IMAGE), read(out)), z_image_in_diffusers(tuned), 1e-5)


@pytest.mark.parametrize(
    ("family", "extra", "named"),
    [
        ("anima", {"lora_unet_blocks_0_self_attn_q_norm.diff": torch.ones(32)}, "lora_unet_blocks_0_self_attn_q_norm"),
        ("anima", random_lora({"llm_adapter.out_proj": (32, 32)}), "lora_unet_llm_adapter_out_proj"),
        ("z_image", random_lora({"cap_embedder.1": (256, 2560)}), "lora_unet_cap_embedder_1"),
        ("z_image", random_lora({"layers.0.mlp.up_proj": (64, 2560)}, "lora_te"), "lora_te_layers_0_mlp_up_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_report_names_what_a_trainer_cannot_take(family, extra, named, file, out):
    report = weightloom.save_lora([file("in", random_lora(main_layers(family)) | extra)], out, names="kohya")
    assert report.warnings == [f"The trainers cannot take 1 layer of it: {named}."]


@pytest.mark.parametrize("names", ["comfyui", "kohya", "diffusers", "source"])
def test_rewriting_a_kohya_lora_under_other_names_warns(names, file, out):
    report = weightloom.save_lora([file("in", random_lora(main_layers("anima")))], out, names=names)
    assert ("will apply none of it" in str(report.warnings)) == (names in ("comfyui", "diffusers"))
    model = file("model", ANIMA)
    weightloom.convert(model, merged := out.with_stem("merged"), loras=[out], prefix="none")
    assert_same(read(merged), with_kohya_lora(ANIMA, random_lora(main_layers("anima"))), 1e-6)


OWN_NAMES = {
    "sd-scripts": random_lora(main_layers("anima")) | random_lora(QWEN3_LAYERS, "lora_te"),
    "fused kohya": random_lora(main_layers("z_image")),
    "musubi-tuner": random_lora({"layers.0.attention.to_v": (256, 256), "layers.1.attention.to_out.0": (256, 256)}),
    "DiffSynth": dotted_lora(main_layers("anima"), "", ".lora_A.default.weight", ".lora_B.default.weight"),
    "diffusers": dotted_lora({"transformer_blocks.1.attn1.to_q": (64, 64)}, "transformer."),
    "SDXL": random_lora(SDXL_LAYERS)
    | random_lora(CLIP_LAYER, "lora_te1")
    | random_lora(CLIP_LAYER, "lora_te2", seed=2),
    "Flux in diffusers": dotted_lora({"single_transformer_blocks.3.proj_mlp": (64, 16)}, "transformer."),
    "CLIP for ComfyUI": dotted_lora(CLIP_LAYER, "text_encoders.clip_l.transformer."),
}


@pytest.mark.parametrize("trainer", OWN_NAMES)
def test_source_keeps_every_name(trainer, file, out):
    lora = OWN_NAMES[trainer]
    weightloom.save_lora([(file("in", lora), -0.5)], out, names="source")
    assert set(read(out)) == set(lora)
    assert_same(changes(read(out)), {module: -change / 2 for module, change in changes(lora).items()}, 1e-6)


def test_source_renumbers_a_remapped_block(file, out):
    shallow = file("shallow", random_lora({"blocks.2.mlp.layer1": (256, 64)}))
    deep = file("deep", random_lora({"blocks.39.mlp.layer1": (256, 64)}))
    weightloom.save_lora([shallow, deep], out, names="source")
    assert set(changes(read(out))) == {"lora_unet_blocks_3_mlp_layer1", "lora_unet_blocks_39_mlp_layer1"}


def test_sources_of_two_dialects_get_the_names_nearest_the_first(file, out):
    fused = random_lora({"layers.0.attention.qkv": (768, 256)})
    split = dotted_lora({"layers.0.attention.to_k": (256, 256)}, "transformer.")
    report = weightloom.save_lora([file("fused", fused), file("split", split)], out, names="source")
    assert "so it has kohya names" in str(report)
    (whole,), (part,) = changes(fused).values(), changes(split).values()
    assert relative_error(changes(read(out))["lora_unet_layers_0_attention_to_k"], whole[256:512] + part) < 1e-6


def test_an_sdxl_lora_is_shrunk_with_no_base_and_keeps_its_names(file, out):
    lora = OWN_NAMES["SDXL"] | {
        "lora_unet_input_blocks_1_0_in_layers_2.lora_down.weight": torch.randn(4, 8, 3, 3),
        "lora_unet_input_blocks_1_0_in_layers_2.lora_up.weight": torch.randn(8, 4, 1, 1),
        "lora_unet_input_blocks_1_0_in_layers_2.alpha": torch.tensor(1.0),
    }
    weightloom.save_lora([file("in", lora)], out, rank=2)
    assert set(read(out)) == set(lora)
    assert read(out)["lora_unet_input_blocks_1_0_in_layers_2.lora_down.weight"].shape == (2, 8, 3, 3)
    for module, change in changes(lora).items():
        assert (changes(read(out))[module] - change).norm() < 1.001 * torch.linalg.svdvals(change)[2:].norm()


def test_two_spellings_of_one_layer_are_combined_with_no_base(file, out):
    underscored = random_lora(SDXL_LAYERS) | random_lora(CLIP_LAYER, "lora_te1")
    dotted = dotted_lora(SDXL_LAYERS, "diffusion_model.") | dotted_lora(CLIP_LAYER, "text_encoder.")
    weightloom.save_lora([file("dotted", dotted), file("underscored", underscored)], out)
    both = zip(changes(underscored).items(), changes(dotted).values(), strict=True)
    assert_same(changes(read(out)), {module: change + other for (module, change), other in both}, 1e-6)


def test_the_stock_node_applies_a_combination_that_had_no_base(host):
    tensors = foreign_tensors("flux", dtype=torch.float32)
    loras = [host.put("loras", f"l{seed}", random_lora(block_weights(tensors), seed=seed)) for seed in (1, 2)]
    base = host.stock_model(host.put("diffusion_models", "flux", tensors))
    _, combined = host.save("SaveLora", lora_stack=host.stack(loras[0]) + host.stack(loras[1]), rank=0)
    expected = base
    for lora in loras:
        expected = host.stock("LoraLoaderModelOnly", model=expected, lora_name=lora, strength_model=1)
    found = host.stock("LoraLoaderModelOnly", model=base, lora_name=combined, strength_model=1)
    assert_same(host.weights(found), host.weights(expected), 1e-6)


LOKR = {f"lora_unet_middle_block_0_in_layers_2.lokr_w{part}": torch.ones(2, 2) for part in (1, 2)}
WIDENING = dotted_lora({"patch_embedding": (8, 8)}, "diffusion_model.")
WIDENING |= {"diffusion_model.patch_embedding.reshape_weight": torch.tensor([8, 8])}


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (random_lora(SDXL_LAYERS_IN_DIFFUSERS), {}, "name their layers differently.* base_model"),
        (OWN_NAMES["Flux in diffusers"], {}, "for different models, Stable Diffusion or SDXL and Flux"),
        (random_lora(SDXL_LAYERS), {"block_weights": "0=0.5"}, "has block weights.* base_model"),
        (LOKR, {}, "is LoKr, which does not show a layer's shape.* base_model"),
        (WIDENING, {}, "may widen.* base_model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_without_the_base_asks_for_it(tensors, options, message, file, out):
    with pytest.raises(WeightloomError, match=message):
        weightloom.save_lora([file("first", random_lora(SDXL_LAYERS)), Lora(file("second", tensors), **options)], out)


def test_kohya_names_on_layers_that_the_trainer_calls_otherwise(file, out):
    with pytest.raises(WeightloomError, match="no program reads those with kohya's prefix"):
        weightloom.save_lora([file("flux", OWN_NAMES["Flux in diffusers"])], out, names="kohya")
    report = weightloom.save_lora([file("xl", dotted_lora(SDXL_LAYERS_IN_DIFFUSERS, "unet."))], out, names="kohya")
    assert "sd-scripts has other names for SDXL's layers" in report.warnings[0]


def changes_in_diffusers(loader, path, **modules):
    """What diffusers' own loader adds to each weight."""
    (module,) = modules.values()
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    encoders = {"text_encoder": None, "text_encoder_2": None, "lora_scale": 1.0}
    pipeline = type("Pipeline", (loader,), modules | encoders | {"components": modules, "hf_device_map": None})()
    pipeline.load_lora_weights(str(path))
    module.fuse_lora()
    module.unload_lora()
    after = module.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    return {name.removesuffix(".weight"): after[name] - before[name] for name in changed}


def with_ranks_that_differ(layers, prefix):
    tensors = {}
    for position, (name, shape) in enumerate(layers.items()):
        tensors |= dotted_lora({name: shape}, prefix, rank=2 + position % 3, seed=position)
    return tensors


@pytest.mark.parametrize("layers", [SDXL_LAYERS, SDXL_LAYERS_IN_DIFFUSERS], ids=["native", "diffusers"])
def test_diffusers_applies_its_names_to_sdxl(layers, file, out):
    lora = with_ranks_that_differ(layers, "diffusion_model.")
    weightloom.save_lora([file("in", lora)], out, names="diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2),
        cross_attention_dim=32,
        use_linear_projection=True,
    )
    found = changes_in_diffusers(diffusers.loaders.StableDiffusionXLLoraLoaderMixin, out, unet=unet)
    assert_same(found, dict(zip(SDXL_LAYERS_IN_DIFFUSERS, changes(lora).values(), strict=True)), 1e-5)


def test_diffusers_applies_its_names_to_flux(file, out):
    layers = {"double_blocks.0.img_attn.qkv": (96, 32), "double_blocks.0.txt_mlp.2": (32, 128)}
    lora = with_ranks_that_differ(layers, "diffusion_model.")
    weightloom.save_lora([file("in", lora)], out, names="diffusers")
    flux = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2, joint_attention_dim=32
    )
    qkv, mlp = changes(lora).values()
    expected = {f"transformer_blocks.0.attn.to_{part}": rows for part, rows in zip("qkv", qkv.chunk(3), strict=True)}
    found = changes_in_diffusers(diffusers.loaders.FluxLoraLoaderMixin, out, transformer=flux)
    assert_same(found, expected | {"transformer_blocks.0.ff_context.net.2": mlp}, 1e-5)


@pytest.mark.parametrize("names", ["kohya", "diffusers", "source"])
def test_a_size_limit_holds_under_any_names(names, file, out):
    lora = dotted_lora(main_layers("anima"), "", ".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight", 24)
    weightloom.save_lora([file("in", lora, ss_network_dim="24")], out, max_size=40_000, names=names)
    assert 37_000 < out.stat().st_size <= 40_000
