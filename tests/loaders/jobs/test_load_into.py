"""load_into, the Qwen3 helper and MLX, against modules that were filled the ordinary way."""

import os
import re
import runpy
import shutil
import sys

import accelerate
import diffusers
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading
from diffusers.loaders import single_file_utils as converters
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from environment import ROOT, comfyui_path
from support import oracles
from support.files import assert_same, dequantised, relative_error, with_kohya_lora, write_shards
from support.quantised import FP8_SOURCES
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError, load_into
from weightloom.loaders.files.stored import FileWeight

needs_mlx = pytest.mark.skipif(sys.platform == "win32", reason="MLX has no Windows build")
Z_SIZES = {"time_width": 1024}
IDS = torch.tensor([[3, 9, 4, 1]])


def noise(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def run_z_image(module, dtype):
    return module([noise(dtype, 16, 1, 8, 8)], torch.tensor([0.4]), [noise(dtype, 6, 2560)]).sample[0]


def run_anima(module, dtype):
    inputs = noise(dtype, 1, 16, 1, 8, 8), torch.tensor([0.4]), noise(dtype, 1, 6, 32)
    return module(*inputs, padding_mask=torch.zeros(1, 1, 8, 8, dtype=dtype)).sample


def run_control(module, dtype):
    base = oracles.filled(
        oracles.z_image_transformer(), oracles.z_image_in_diffusers(random_model("z_image", **Z_SIZES))
    )
    module = diffusers.ZImageControlNetModel.from_transformer(module, base.to(dtype))
    inputs = [noise(dtype, 16, 1, 8, 8)], torch.tensor([0.4]), [noise(dtype, 6, 2560)], [noise(dtype, 33, 1, 8, 8)]
    return torch.stack(list(module(*inputs).values()))


def run_animate(module, dtype):
    inputs = [noise(dtype, 16, 1, 4, 4)], torch.tensor([500.0]), [noise(dtype, 5, 32)], [noise(dtype, 20, 1, 4, 4)]
    options = {
        "encoder_hidden_states_image": noise(dtype, 1, 257, 1280),
        "offset_grid_sizes": torch.tensor([[1, 2, 2]]),
    }
    return module(*inputs, WanAnimate2KVCache(2), "extract", 4, **options).sample[0]


def control():
    places = {"control_layers_places": [0, 10, 20], "control_refiner_layers_places": [0, 1]}
    sizes = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "control_in_dim": 33}
    return diffusers.ZImageControlNetModel(**places, **sizes, add_control_noise_refiner="control_noise_refiner")


def run_encoder(module, dtype):
    return module(IDS).last_hidden_state


# The family, its sizes, the module, the native tensors under that module's names, and how to run it.
CASES = {
    "anima": ("anima", {}, oracles.anima_transformer, lambda t: oracles.anima_in_diffusers(t)[0], run_anima),
    "conditioner": (
        "anima",
        {},
        oracles.anima_conditioner,
        lambda t: oracles.anima_in_diffusers(t)[1],
        lambda m, dtype: m(noise(dtype, 1, 6, 1024), IDS),
    ),
    "z_image": ("z_image", Z_SIZES, oracles.z_image_transformer, oracles.z_image_in_diffusers, run_z_image),
    "control": ("z_image_control", {}, control, oracles.control_in_diffusers, run_control),
    "vae": (
        "wan2.1_vae",
        {},
        lambda: diffusers.AutoencoderKLWan(base_dim=8),
        converters.convert_wan_vae_to_diffusers,
        lambda m, dtype: m(noise(dtype, 1, 3, 5, 16, 16)).sample,
    ),
    "animate": (
        "wan_animate_2",
        {},
        lambda: diffusers.WanAnimate2Transformer3DModel(dim=128, ffn_dim=192, text_dim=32, num_heads=1, num_layers=2),
        lambda native: converters.convert_wan_animate_2_transformer_to_diffusers(oracles.wan_animate_official(native)),
        run_animate,
    ),
    "qwen3": ("qwen3", {"vocabulary": 16}, lambda: oracles.qwen3(vocabulary=16), dict, run_encoder),
    "t5": ("t5", {}, lambda: oracles.t5("t5"), dict, run_encoder),
    "umt5": ("umt5", {}, lambda: oracles.t5("umt5"), dict, run_encoder),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def empty(build):
    with accelerate.init_empty_weights():
        return build()


def one_at_a_time(shards):
    for shard in shards:
        yield shard
        shard.unlink()


@pytest.mark.parametrize(
    ("case", "streamed"),
    [(case, streamed) for case in CASES for streamed in (False, True)[: 1 + (case != "conditioner")]],
)
def test_the_output_equals_an_ordinary_load(case, streamed, tmp_path):
    family, sizes, build, convert, run = CASES[case]
    native = random_model(family, dtype=torch.float32, **sizes)
    wrapper = "lora_te" if family in ("qwen3", "t5", "umt5") else "lora_unet"
    layers = main_layers(family, **sizes) | ({"llm_adapter.blocks.0.mlp.0": (128, 32)} if family == "anima" else {})
    lora = random_lora(layers, wrapper)
    loras = [write(tmp_path / "lora/a.safetensors", lora)] if lora else []
    stored = {f"model.net.{name}": tensor for name, tensor in native.items()}
    source = one_at_a_time(write_shards(tmp_path, stored)) if streamed else write(tmp_path / "a.safetensors", stored)
    load_into(module := empty(build), source, loras=loras)
    shutil.rmtree(tmp_path)
    assert not any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    merged = {name: tensor.float() for name, tensor in with_kohya_lora(native, lora, 1, wrapper).items()}
    expected = run(oracles.filled(build(), convert(merged)), torch.float32)
    torch.testing.assert_close(run(module, torch.float32), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["anima", "z_image", "animate", "qwen3", "t5"])
def test_fp8_is_stored_in_fp8_and_computed_in_bf16(case, tmp_path):
    family, sizes, build, convert, run = CASES[case]
    native = random_model(family, **sizes)
    native |= {
        name: tensor / 4 for name, tensor in native.items() if name.endswith("SelfAttention.q.weight")
    }  # T5 does not scale
    load_into(module := empty(build), write(tmp_path / "a.safetensors", native), precision="fp8_scaled")
    state, expected = module.state_dict(), convert(dict(native))
    fp8 = [name for name, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn]
    assert len(fp8) >= 12
    assert all(relative_error(dequantised(state)[name], expected[name]) < 0.03 for name in fp8[:12])
    kept = getattr(module, "_keep_in_fp32_modules", None) or ()
    for name, parameter in module.named_parameters():
        in_fp32 = any(part in name.split(".") for part in kept)
        assert parameter.dtype == (torch.float32 if in_fp32 else torch.float8_e4m3fn if name in fp8 else torch.bfloat16)
    assert relative_error(run(module, torch.bfloat16), run(oracles.filled(build(), expected), torch.float32)) < 0.12


CPU = torch.device("cpu")
OFFLOADS = {
    "blocks": lambda module, folder: apply_group_offloading(module, CPU, num_blocks_per_group=1),
    "leaves": lambda module, folder: apply_group_offloading(module, CPU, offload_type="leaf_level"),
    "group to disk": lambda module, folder: apply_group_offloading(
        module, CPU, num_blocks_per_group=1, offload_to_disk_path=str(folder)
    ),
    "accelerate": lambda module, folder: accelerate.cpu_offload(module, CPU, offload_buffers=True),
    "accelerate to disk": lambda module, folder: accelerate.disk_offload(module, folder, CPU),
}


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled", "int8"])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_gives_the_same_output(offload, precision, tmp_path):
    module = empty(oracles.anima_transformer)
    load_into(module, write(tmp_path / "a.safetensors", random_model("anima")), precision=precision)
    expected = run_anima(module, torch.bfloat16)
    OFFLOADS[offload](module, tmp_path / "offloaded")
    assert torch.equal(run_anima(module, torch.bfloat16), expected)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_quantised_source_keeps_its_bytes_even_when_split(streamed, tmp_path):
    tensors, _, expected = FP8_SOURCES["markers"](random_model("z_image", **Z_SIZES), main_layers("z_image"))
    shards = write_shards(tmp_path, tensors)
    load_into(module := empty(oracles.z_image_transformer), one_at_a_time(shards) if streamed else tmp_path)
    assert module.layers[0].attention.to_k.weight.dtype == torch.float8_e4m3fn
    assert_same(dequantised(module.state_dict()), oracles.z_image_in_diffusers(expected), 1e-7)


def test_split_pieces_in_different_shards(tmp_path):
    split = oracles.z_image_in_diffusers(random_model("z_image", **Z_SIZES))
    load_into(module := empty(oracles.z_image_transformer), one_at_a_time(write_shards(tmp_path, split)))
    assert_same(module.state_dict(), split)


def test_a_compiled_module_is_filled_under_its_own_names(tmp_path):
    tensors = random_model("z_image", **Z_SIZES)
    module = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"_orig_mod": empty(oracles.z_image_transformer)})})
    load_into(module, write(tmp_path / "a.safetensors", tensors))
    assert_same(module.model._orig_mod.state_dict(), oracles.z_image_in_diffusers(tensors))


def test_the_conditioner_streams_from_its_own_shards(tmp_path):
    adapter = random_model("anima_llm_adapter")
    load_into(module := empty(oracles.anima_conditioner), one_at_a_time(write_shards(tmp_path, adapter)))
    assert_same(module.state_dict(), adapter)


def test_controlnet_2_0_without_its_idle_refiner(tmp_path):
    tensors = random_model("z_image_control", depth=15, width=128, mlp_width=341)
    tensors["control_noise_refiner.0.after_proj.weight"].zero_()
    weightloom.convert(source := write(tmp_path / "a.safetensors", tensors), tmp_path / "out", layout="diffusers")
    kind = diffusers.ZImageControlNetModel
    load_into(module := empty(lambda: kind.from_config(kind.load_config(tmp_path / "out/controlnet"))), source)
    assert module.control_noise_refiner is None
    assert torch.equal(module.control_layers[14].after_proj.weight, tensors["control_layers.14.after_proj.weight"])


def test_tied_weights_stay_tied(tmp_path):
    module = empty(lambda: oracles.qwen3(transformers.Qwen3ForCausalLM, vocabulary=16))
    load_into(module, write(tmp_path / "a.safetensors", random_model("qwen3", vocabulary=16)))
    assert module.lm_head.weight is module.model.embed_tokens.weight
    load_into(module := empty(lambda: oracles.t5("t5")), write(tmp_path / "a.safetensors", random_model("t5")))
    assert module.shared.weight is module.encoder.embed_tokens.weight


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"depth": 1}, "missing tensors"), ({"depth": 3}, "unexpected tensors"), ({"mlp_width": 8}, "wrong shapes")],
)
def test_a_misfit_is_an_error_before_anything_is_filled(sizes, message, tmp_path):
    module = empty(oracles.anima_transformer)
    with pytest.raises(WeightloomError, match=message):
        load_into(module, write(tmp_path / "a.safetensors", random_model("anima", **sizes)))
    assert all(parameter.is_meta for parameter in module.parameters())


@pytest.mark.parametrize(("order", "message"), [([0, 1], "missing"), ([0, 1, 1, 2], "duplicate")])
def test_streamed_shards_are_checked(order, message, tmp_path):
    shards = write_shards(tmp_path, random_model("anima"))
    with pytest.raises(WeightloomError, match=message):
        load_into(empty(oracles.anima_transformer), [shards[index] for index in order])


def test_a_module_of_no_known_family_is_filled_by_name(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    expected = build().state_dict()
    load_into(module := empty(build), write(tmp_path / "a.safetensors", expected))
    assert_same(module.state_dict(), expected)


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The files that docs/python.md names."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "anima.safetensors", random_model("anima"), "net.")
    write(tmp_path / "style.safetensors", random_lora(main_layers("anima")))
    write(tmp_path / "z_style.safetensors", random_lora(main_layers("z_image")))
    for family, sizes, folder in (
        ("z_image", Z_SIZES, "Z-Image"),
        ("qwen3", {"width": 64}, "Z-Image"),
        ("flux_vae", {}, "Z-Image"),
        ("wan_animate_2", {}, "Wan-Animate-2"),
    ):
        source = write(tmp_path / f"{family}.safetensors", random_model(family, **sizes))
        weightloom.convert(source, folder, layout="diffusers", force=True)
    shutil.copytree(comfyui_path() / "comfy/text_encoders/qwen25_tokenizer", "Z-Image/tokenizer")
    shutil.copytree(comfyui_path() / "comfy/text_encoders/t5_tokenizer", "t5_tokenizer")


EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)


def test_every_public_call_has_an_example():
    calls = [name for name in weightloom.__all__ if name.islower()]
    assert [name for name in calls if f"weightloom.{name}(" not in "".join(EXAMPLES)] == []


@pytest.mark.parametrize(
    "code", [pytest.param(c, marks=[needs_mlx] * ("mlx" in c), id=str(i)) for i, c in enumerate(EXAMPLES)]
)
def test_documented_example(code, examples, tmp_path):
    before = set(os.listdir())
    (tmp_path / "example.py").write_text(code, "utf-8")
    names = runpy.run_path("example.py")
    if "model" in names:
        assert not any(parameter.is_meta for parameter in names["model"].parameters())
    assert set(re.findall(r'"(\w+\.safetensors)"', code)) <= set(os.listdir()) >= before


def test_the_qwen3_helper(examples):
    encoder = weightloom.load_text_encoder("qwen3.safetensors", tokenizer="Z-Image/tokenizer", precision="fp32")
    tokens = encoder.tokenizer("a red fox", return_tensors="pt")
    assert encoder.tokenizer.decode(tokens.input_ids[0]) == "a red fox"
    assert encoder.t5_tokenizer.decode(encoder.t5_tokenizer("a red fox").input_ids) == "a red fox</s>"
    reference = oracles.filled(oracles.qwen3(width=64), random_model("qwen3", width=64))
    torch.testing.assert_close(encoder.model(**tokens).last_hidden_state, reference(**tokens).last_hidden_state)
    with pytest.raises(WeightloomError, match="no tokenizer beside it"):
        weightloom.load_text_encoder("qwen3.safetensors")


@needs_mlx
def test_mlx_arrays_equal_torchs(examples, monkeypatch, tmp_path):
    import mlx.core as mx
    import numpy as np

    def as_torch(arrays, dtype):
        assert {array.dtype for array in arrays.values()} == {dtype}
        return {name: torch.from_numpy(np.array(array.astype(mx.float32))) for name, array in arrays.items()}

    expected = oracles.z_image_in_diffusers(random_model("z_image", **Z_SIZES))
    assert_same(as_torch(weightloom.load_mlx("z_image.safetensors"), mx.bfloat16), expected)
    prefixed = write(tmp_path / "q.safetensors", expected := random_model("qwen3", vocabulary=8), "model.")
    assert_same(as_torch(weightloom.load_mlx(prefixed), mx.bfloat16), expected)

    vae, keys_read, real = diffusers.AutoencoderKL.from_pretrained("Z-Image/vae").float(), [], FileWeight.raw
    monkeypatch.setattr(FileWeight, "raw", lambda self, *rows: keys_read.append(self.key) or real(self, *rows))
    decoder = weightloom.load_mlx("flux_vae.safetensors", decoder_only=True)
    assert {key.partition(".")[0] for key in keys_read} == {"decoder"}
    expected = {
        f"decoder.{n}": t.permute(0, 2, 3, 1) if t.ndim == 4 else t for n, t in vae.decoder.state_dict().items()
    }
    assert_same(as_torch(decoder, mx.float32), expected)
    latent = torch.randn(1, 16, 6, 5)
    found = mx.conv2d(mx.array(latent.permute(0, 2, 3, 1).numpy()), decoder["decoder.conv_in.weight"], padding=1)
    found = torch.from_numpy(np.array(found + decoder["decoder.conv_in.bias"]))
    torch.testing.assert_close(found.permute(0, 3, 1, 2), vae.decoder.conv_in(latent), atol=1e-4, rtol=1e-4)
