"""Reading every quantised format, and rounding once."""

import json
import sys

import comfy_kitchen.tensor as kitchen
import pytest
import torch
from support import oracles
from support.files import assert_same, dequantised, marker, read, relative_error, with_kohya_lora
from support.quantised import FP8_SOURCES, in_kitchen_format
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.core.kernels import largest, widen

pytestmark = pytest.mark.usefixtures("small_chunks")

SIZES = {"width": 256, "mlp_width": 2560, "vocabulary": 16}
MODEL = random_model("anima", **SIZES)
LAYERS = main_layers("anima", **SIZES)
MLP = "blocks.0.mlp.layer1.weight"


@pytest.fixture
def convert(tmp_path):
    def run(tensors, metadata=None, lora=None, **options):
        source = write(tmp_path / "source.safetensors", tensors, "net.", metadata)
        loras = [write(tmp_path / "lora.safetensors", lora)] if lora else []
        run.report = weightloom.convert(
            source, tmp_path / "out.safetensors", loras=loras, force=True, prefix="", **options
        )
        return read(tmp_path / "out.safetensors")

    return run


@pytest.mark.parametrize(
    ("precision", "dtype", "limit"), [("fp8_scaled", torch.float8_e4m3fn, 0.028), ("int8", torch.int8, 0.009)]
)
def test_quantised_merge_is_rounded_once(precision, dtype, limit, convert):
    lora = random_lora(LAYERS)
    saved, expected = convert(MODEL, lora=lora, precision=precision), with_kohya_lora(MODEL, lora)
    quantised = {name for name, tensor in saved.items() if tensor.dtype == dtype}
    assert quantised == {n for n in MODEL if n.startswith("blocks.") and ("_proj" in n or "mlp.layer" in n)}
    values = dequantised(saved)
    for name in quantised:
        assert relative_error(values[name], expected[name]) < limit
        scale = saved[f"{name}_scale"]
        assert (scale.dtype, scale.shape) == (torch.float32, () if precision == "fp8_scaled" else (len(saved[name]), 1))
    fields = json.loads(saved[MLP.replace("weight", "comfy_quant")].numpy().tobytes())
    fp8 = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    assert fields == (fp8 if precision == "fp8_scaled" else {"format": "int8_tensorwise"})
    assert all(torch.equal(saved[name], MODEL[name]) for name in MODEL.keys() - quantised)

    def overall(found, reference):
        return relative_error(
            *(torch.cat([side[n].flatten() for n in sorted(quantised)]) for side in (found, reference))
        )

    assert f"Rounding error: {overall(values, expected):.2%}" in str(convert.report)
    assert f"changes its layers by {overall(expected, MODEL):.2%}" in str(convert.report)
    assert convert.report.warnings == []


def test_noise_larger_than_a_lora_is_a_warning(convert):
    convert(MODEL, lora=random_lora(LAYERS, size=0.01), precision="fp8_scaled")
    assert "is larger than the change from lora.safetensors" in convert.report.warnings[0]
    assert "No picture was measured" in convert.report.warnings[0]
    assert [(chart.blocks, len(chart.change), len(chart.noise)) for chart in convert.report.charts] == [
        (["0", "1"], 0, 2),
        (["0", "1"], 2, 2),
    ]


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)]
)
def test_plain_precisions(precision, dtype, convert):
    model = random_model("anima", dtype=torch.float32, vocabulary=16)
    saved = convert(model, precision=precision)
    assert {tensor.dtype for tensor in saved.values()} == {dtype}
    assert_same(saved, {name: tensor.to(dtype) for name, tensor in model.items()})


def test_more_layers_can_be_kept(convert):
    saved = convert(MODEL, precision="int8", keep_layers="1, cross_attn, *.q_proj.*")
    quantised = {name.removeprefix("blocks.0.") for name, tensor in saved.items() if tensor.dtype == torch.int8}
    layers = ("self_attn.k_proj", "self_attn.v_proj", "self_attn.output_proj", "mlp.layer1", "mlp.layer2")
    assert quantised == {f"{layer}.weight" for layer in layers}
    with pytest.raises(WeightloomError, match="'cros_attn', names nothing"):
        convert(MODEL, precision="int8", keep_layers="cros_attn")


def test_convrot_is_what_comfy_kitchen_reads_and_helps_with_outliers(convert):
    weight = MODEL[MLP].clone()
    weight[:, 7] *= 30
    plain = dequantised(convert(MODEL | {MLP: weight}, precision="int8"))[MLP]
    saved = convert(MODEL | {MLP: weight}, precision="int8", convrot=True)
    layout = kitchen.TensorWiseINT8Layout
    parameters = layout.Params(
        scale=saved[f"{MLP}_scale"], orig_dtype=torch.float32, orig_shape=weight.shape, convrot=True
    )
    assert relative_error(layout.dequantize(saved[MLP], parameters), weight) < relative_error(plain, weight) / 3


@pytest.mark.parametrize("style", FP8_SOURCES)
def test_fp8_sources_give_the_right_weights(style, convert):
    tensors, metadata, expected = FP8_SOURCES[style](MODEL, LAYERS)
    assert_same(convert(tensors, metadata, precision="fp32"), expected, 1e-7)
    kept = convert(tensors, metadata)
    if style in ("row scales", "block scales", "tile scales"):
        assert kept[MLP].dtype == torch.bfloat16
        assert "expanded to bf16" in convert.report.warnings[0]
        assert relative_error(kept[MLP], expected[MLP]) < 0.002
    else:
        assert torch.equal(kept[MLP].view(torch.uint8), tensors[MLP].view(torch.uint8))
        assert_same({n: t for n, t in dequantised(kept).items() if "input_scale" not in n}, expected, 1e-7)
        assert torch.equal(convert(tensors, metadata, precision="fp8_scaled")[MLP].float(), kept[MLP].float())


@pytest.mark.parametrize("style", ["int8_tensorwise", "convrot", "mxfp8", "nvfp4", "convrot_w4a4"])
def test_kitchen_formats_pass_through_and_can_be_unpacked(style, convert):
    tensors, expected = in_kitchen_format(MODEL, LAYERS, style)
    kept = convert(tensors)
    assert kept.keys() == tensors.keys()
    assert all(
        torch.equal(kept[n].reshape(-1).view(torch.uint8), t.reshape(-1).view(torch.uint8)) for n, t in tensors.items()
    )
    assert_same(convert(tensors, precision="fp32"), expected, 1e-6)


def test_unpacking_without_comfy_kitchen_says_so(convert, monkeypatch):
    tensors, _ = in_kitchen_format(MODEL, LAYERS, "nvfp4")
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    assert convert(tensors)[MLP].dtype == torch.uint8
    with pytest.raises(WeightloomError, match="only comfy-kitchen can unpack"):
        convert(tensors, precision="bf16")


def test_rotation_named_in_the_header_under_another_prefix(convert):
    tensors, expected = in_kitchen_format(MODEL, LAYERS, "convrot")
    markers = {name: json.loads(tensors.pop(name).numpy().tobytes()) for name in list(tensors) if "comfy_quant" in name}
    layers = {"model.diffusion_model." + name.removesuffix(".comfy_quant"): fields for name, fields in markers.items()}
    assert_same(
        convert(tensors, {"_quantization_metadata": json.dumps({"layers": layers})}, precision="fp32"), expected, 1e-6
    )


def test_split_attention_with_different_scales(convert):
    native = random_model("z_image")
    native["layers.0.attention.qkv.weight"][:256] *= 8
    split = oracles.z_image_in_diffusers(native)
    tensors, _, expected = FP8_SOURCES["markers"](split, [name for name in split if ".attention.to_" in name])
    fused = torch.cat([expected[f"layers.0.attention.to_{part}.weight"] for part in "qkv"])
    assert relative_error(convert(tensors, precision="fp32")["layers.0.attention.qkv.weight"], fused) < 1e-7
    kept = dequantised(convert(tensors))
    assert relative_error(kept["layers.0.attention.qkv.weight"], fused) < 0.002
    assert relative_error(kept["layers.0.attention.out.weight"], expected["layers.0.attention.to_out.0.weight"]) < 1e-7


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"comfy_quant": marker(format="float8_e4m3fn")}, "scale is missing"),
        ({"comfy_quant": marker(format="int3"), "weight_scale": torch.ones(())}, "does not know the format 'int3'"),
        ({"weight_scale": torch.ones(7, 3)}, "do not fit"),
    ],
)
def test_broken_quantisation_is_refused(extra, cause, convert):
    side = {MLP.removesuffix("weight") + suffix: tensor for suffix, tensor in extra.items()}
    with pytest.raises(WeightloomError, match=cause):
        convert(MODEL | {MLP: MODEL[MLP].to(torch.float8_e4m3fn)} | side)


def test_lora_on_a_quantised_source_says_that_it_rounds_again(convert):
    saved = convert(FP8_SOURCES["markers"](MODEL, LAYERS)[0], lora=random_lora(LAYERS))
    assert saved[MLP].dtype == torch.float8_e4m3fn
    assert "rounded a second time" in convert.report.warnings[0]


@pytest.mark.parametrize("precision", ["keep", "fp16", "fp8_scaled", "int8"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_and_infinity_are_carried_with_a_warning_unless_the_layer_is_changed(precision, value, convert):
    weight = MODEL[MLP].clone()
    weight[-1, -1] = value
    damaged = MODEL | {MLP: weight}
    options = {"precision": precision}
    with pytest.raises(WeightloomError, match=f"gives NaN or infinity in {MLP}"):
        convert(damaged, lora=random_lora(LAYERS), **options)
    if precision in ("fp8_scaled", "int8"):
        with pytest.raises(WeightloomError, match=f"gives NaN or infinity in {MLP}.*keep_layers"):
            convert(damaged, **options)
        options["keep_layers"] = MLP
    saved = convert(damaged, **options)[MLP]
    torch.testing.assert_close(saved, weight.to(saved.dtype), equal_nan=True, atol=0, rtol=0)
    assert f"already has NaN or infinity in {MLP}" in convert.report.warnings[0]


def test_fp16_overflow_is_refused_by_name(convert):
    with pytest.raises(WeightloomError, match=f"overflows fp16 in {MLP}"):
        convert(MODEL | {MLP: MODEL[MLP] * 1e7}, precision="fp16")


@pytest.mark.parametrize("precision", ["fp8_scaled", "int8"])
def test_a_weight_of_zeros_stays_zero(precision, convert):
    assert not dequantised(convert(MODEL | {MLP: torch.zeros_like(MODEL[MLP])}, precision=precision))[MLP].any()


def test_a_vae_is_never_quantised(convert):
    vae = random_model("wan2.1_vae")
    assert_same(convert(vae, precision="fp8_scaled"), vae)
    assert "stays in high precision" in convert.report.warnings[0]


def test_fast_fp8_widening_equals_torch_for_every_value():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    for values in (every, every[:127], every[128:255]):
        widen(values, out := torch.empty(len(values), 1))
        torch.testing.assert_close(out, values.float(), equal_nan=True, atol=0, rtol=0)
    assert largest(every[128:255]) == 448


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp8_scaled", 0.028), ("int8", 0.009)])
def test_on_cuda(precision, limit, convert):
    lora = random_lora(LAYERS)
    saved = dequantised(convert(MODEL, lora=lora, precision=precision, device="cuda"))
    assert relative_error(saved[MLP], with_kohya_lora(MODEL, lora)[MLP]) < limit
