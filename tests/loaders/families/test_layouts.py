"""The published layouts at real size, and our conversions against diffusers'."""

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from hypothesis import given
from hypothesis import strategies as st
from support import oracles
from support.files import assert_same, metadata_of, published_layouts, read, write_hollow
from support.random_models import BY_NAME, random_model, write

import weightloom
from weightloom.loaders.core.weights import InMemory

ANIMATE_TAG = {"config": '{"transformer": {"model_type": "animate2"}}'}
PUBLISHED = {
    "anima_diffusers_text_conditioner": ("anima_llm_adapter", "native"),
    "anima_diffusers_transformer": ("anima", "diffusers"),
    "anima_native": ("anima", "native"),
    "flux_vae_diffusers": ("flux_vae", "diffusers"),
    "flux_vae_native": ("flux_vae", "native"),
    "ming_image_design_transformer_diffusers": ("ming_image", "diffusers"),
    "qwen3_0.6b": ("qwen3", "native"),
    "qwen3_0.6b_with_lm_head": ("qwen3", "native"),
    "qwen3_4b": ("qwen3", "native"),
    "t5_xxl_encoder": ("t5", "native"),
    "t5_xxl_encoder_comfy": ("t5", "native"),
    "umt5_xxl_encoder": ("umt5", "native"),
    "umt5_xxl_encoder_comfy": ("umt5", "native"),
    "umt5_xxl_encoder_wan_native": ("umt5", "wan"),
    "wan2.1_vae_diffusers": ("wan2.1_vae", "diffusers"),
    "wan2.1_vae_native": ("wan2.1_vae", "native"),
    "wan2.2_vae_diffusers": ("wan2.2_vae", "diffusers"),
    "wan2.2_vae_native": ("wan2.2_vae", "native"),
    "wan_animate_2_14b_comfy": ("wan_animate_2", "native"),
    "wan_animate_2_14b_diffusers": ("wan_animate_2", "diffusers"),
    "wan_animate_2_14b_official": ("wan_animate_2", "official"),
    "z_image_diffusers": ("z_image", "diffusers"),
    "z_image_fun_controlnet_2.0": ("z_image_control", "diffusers"),
    "z_image_fun_controlnet_2.1": ("z_image_control", "diffusers"),
    "z_image_fun_controlnet_2.1_lite": ("z_image_control", "diffusers"),
    "z_image_fun_controlnet_union_1.0": ("z_image_control", "diffusers"),
    "z_image_native": ("z_image", "native"),
}


@pytest.mark.parametrize("name", published_layouts())
def test_published_layout_is_identified_with_no_key_left_over(name, tmp_path):
    layout = published_layouts()[name]
    path = write_hollow(tmp_path / "transformer.safetensors", layout, ANIMATE_TAG if "animate" in name else None)
    found = weightloom.inspect(path)
    assert (found.family, found.layout) == PUBLISHED[name]
    assert ["no LLM adapter" in problem for problem in found.problems] == [True] * (
        name == "anima_diffusers_transformer"
    )
    assert [warning for warning in found.warnings if "tokenizer" not in warning] == []
    unused = ("lm_head.weight", "encoder.embed_tokens.weight", "spiece_model")
    assert found.parameters == sum(torch.Size(shape).numel() for key, (_, shape) in layout.items() if key not in unused)
    assert any(found.sizes.items() <= sizes.items() for sizes in BY_NAME[found.family].published)


@pytest.mark.parametrize(
    ("source", "native"),
    [
        ("flux_vae_diffusers", "flux_vae_native"),
        ("umt5_xxl_encoder_wan_native", "umt5_xxl_encoder"),
        ("wan2.1_vae_diffusers", "wan2.1_vae_native"),
        ("wan2.2_vae_diffusers", "wan2.2_vae_native"),
        ("wan_animate_2_14b_diffusers", "wan_animate_2_14b_comfy"),
        ("wan_animate_2_14b_official", "wan_animate_2_14b_comfy"),
        ("z_image_diffusers", "z_image_native"),
    ],
)
def test_one_published_layout_becomes_the_other(source, native, tmp_path):
    checkpoint = weightloom.open_checkpoint(write_hollow(tmp_path / "a.safetensors", published_layouts()[source]))
    shapes = {name: list(weight.shape) for name, weight in checkpoint.weights.items()}
    assert shapes == {name: shape for name, (_, shape) in published_layouts()[native].items()}


def _anima(native):
    transformer, adapter = oracles.anima_in_diffusers(native)
    return transformer | {f"text_conditioner.{name}": tensor for name, tensor in adapter.items()}


_FLUX_CONFIG = {"down_block_types": [""] * 4, "up_block_types": [""] * 4, "layers_per_block": 2}
CONVERTERS = {
    "anima": _anima,
    "z_image": oracles.z_image_in_diffusers,
    "wan2.1_vae": converters.convert_wan_vae_to_diffusers,
    "flux_vae": lambda native: converters.convert_ldm_vae_checkpoint(native, _FLUX_CONFIG),
    "wan_animate_2": lambda native: converters.convert_wan_animate_2_transformer_to_diffusers(
        oracles.wan_animate_official(native)
    ),
}


@pytest.mark.parametrize("family", CONVERTERS)
def test_conversion_matches_diffusers_in_both_directions(family, tmp_path):
    native = random_model(family)
    theirs = CONVERTERS[family](dict(native))
    ours = BY_NAME[family].diffusers.from_native({name: InMemory(tensor) for name, tensor in native.items()})
    assert_same({name: weight.read() for name, weight in ours.items()}, theirs)
    assert_same(dict(weightloom.open_checkpoint(write(tmp_path / "theirs.safetensors", theirs))), native)


@given(family=st.sampled_from(sorted(BY_NAME)), depth=st.integers(2, 12), seed=st.integers(0, 99))
def test_native_to_any_layout_and_back_is_the_identity(family, depth, seed):
    native = random_model(family, seed=seed, depth=depth, vocabulary=8, mlp_width=8)
    for layout in BY_NAME[family].naming.layouts:
        there = layout.from_native({name: InMemory(tensor) for name, tensor in native.items()})
        back = BY_NAME[family].to_native("model", there)
        assert back.keys() == native.keys()
        assert all(torch.equal(back[name].read(), tensor) for name, tensor in native.items())


def test_wan_animate_is_saved_with_the_keys_and_metadata_that_comfyui_needs(tmp_path):
    native = random_model("wan_animate_2")
    source = write(tmp_path / "official.safetensors", oracles.wan_animate_official(native))
    weightloom.convert(source, tmp_path / "out.safetensors")
    assert_same(read(tmp_path / "out.safetensors"), native)
    weightloom.convert(tmp_path / "out.safetensors", tmp_path / "fp8.safetensors", precision="fp8_scaled")
    assert ANIMATE_TAG.items() <= metadata_of(tmp_path / "fp8.safetensors").items()
    fp8 = {name for name, tensor in read(tmp_path / "fp8.safetensors").items() if tensor.dtype == torch.float8_e4m3fn}
    assert fp8 == {name for name, tensor in native.items() if name.startswith("blocks.") and tensor.ndim == 2}


def test_plain_wan_is_not_relabelled_as_wan_animate(tmp_path):
    report = weightloom.convert(
        write(tmp_path / "i2v.safetensors", random_model("wan_animate_2")), tmp_path / "o.safetensors"
    )
    assert "config" not in metadata_of(tmp_path / "o.safetensors")
    assert "Wan 2.1 I2V" in report.warnings[0]


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [({"__ming_image__": torch.zeros(0)}, None), ({}, {"config": '{"transformer": {"image_model": "ming_image"}}'})],
)
def test_ming_image_with_pad_tokens_is_known_by_its_mark(tensors, metadata, tmp_path):
    path = write(tmp_path / "a.safetensors", random_model("z_image") | tensors, metadata=metadata)
    assert (weightloom.inspect(path).family, weightloom.inspect(path).problems) == ("ming_image", [])
    with pytest.raises(weightloom.WeightloomError, match="repack"):
        weightloom.convert(path, tmp_path / "out.safetensors")


def test_unpublished_depth_at_a_published_width_loads_with_a_warning(tmp_path):
    layout = {key: value for key, value in published_layouts()["anima_native"].items() if ".blocks.27." not in key}
    found = weightloom.inspect(write_hollow(tmp_path / "pruned.safetensors", layout))
    assert found.problems == []
    assert "27 blocks" in found.warnings[0]
    assert found.summary == "Anima · 27 blocks · bf16 · 4.0 GB"
