"""ComfyUI's own formats under 8 bits, against comfy-kitchen and the stock loader."""

import json
import subprocess
import sys

import comfy_kitchen
import pytest
import torch
from environment import oracles_apart
from support.files import assert_same, marker, metadata_of, read, relative_error
from support.foreign_models import FOREIGN, foreign_tensors
from support.quantised import in_kitchen_format
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError

pytestmark = pytest.mark.usefixtures("small_chunks")

SIZES = {"width": 256, "mlp_width": 352, "vocabulary": 16, "depth": 1}
MODEL = random_model("anima", **SIZES)
MLP, NARROW = "blocks.0.mlp.layer1.weight", "blocks.0.mlp.layer2.weight"


@pytest.fixture
def convert(tmp_path):
    def run(tensors, **options):
        source, run.out = write(tmp_path / "source.safetensors", tensors), tmp_path / "out.safetensors"
        run.report = weightloom.convert(source, run.out, force=True, prefix="", **options)
        return read(run.out)

    return run


@pytest.mark.parametrize(("precision", "limit"), [("nvfp4", 0.084), ("mxfp8", 0.027)])
def test_kitchen_decodes_it_to_within_the_error_that_we_report(precision, limit, convert, tmp_path):
    saved = convert(MODEL, precision=precision)
    data, scale = saved[MLP], saved[f"{MLP}_scale"]
    if precision == "nvfp4":
        values = comfy_kitchen.dequantize_nvfp4(data, saved[f"{MLP}_scale_2"], scale, torch.float32)
    else:
        values = comfy_kitchen.dequantize_mxfp8(data, scale.view(torch.float8_e8m0fnu), torch.float32)
    error, theirs = relative_error(values, MODEL[MLP]), in_kitchen_format(MODEL, [MLP], precision)[1][MLP]
    assert error < min(limit, 1.001 * relative_error(theirs, MODEL[MLP]))
    assert convert.report.charts[0].noise == [pytest.approx(error, rel=0.05)]
    assert f"{precision} layers need ComfyUI" in str(convert.report) and "RTX 50" in str(convert.report)
    assert_same({MLP: weightloom.open_checkpoint(convert.out)[MLP]}, {MLP: values})

    again = convert(saved, loras=[write(tmp_path / "lora.safetensors", random_lora({MLP: (352, 256)}))])
    assert (again[MLP].shape, torch.equal(again[NARROW].view(torch.uint8), saved[NARROW].view(torch.uint8))) == (
        data.shape,
        True,
    )
    assert "rounded a second time" in convert.report.warnings[0]


IN_THE_NEWER_KITCHEN = """
import sys
sys.path.insert(0, sys.argv[1])
import torch
from comfy_kitchen.backends.eager.w4a8_int8 import dequantize_w4a8_int8_weight, quantize_w4a8_int8_weight
weight, ours = torch.load(sys.argv[2])
decoded = {bits: dequantize_w4a8_int8_weight(*parts, output_dtype=torch.float32) for bits, parts in ours.items()}
theirs = {}
for bits in (3, 4, 5, 6):
    data, group_scales, row_scales, _, codebook = quantize_w4a8_int8_weight(weight, bits=bits)
    parts = (data, group_scales, row_scales, codebook)
    theirs[bits] = (parts, dequantize_w4a8_int8_weight(*parts, output_dtype=torch.float32))
torch.save((decoded, theirs), sys.argv[2])
"""
GROUPED = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}
MLP_MARKER = MLP.replace("weight", "comfy_quant")


@pytest.mark.slow
def test_grouped_formats_agree_with_a_newer_kitchen_both_ways(convert, tmp_path):
    names = [MLP + suffix for suffix in ("", "_s_rel", "_s_channel", "_codebook")]
    saved = {bits: convert(MODEL, precision=f"w{bits}a8") for bits in (4, 6)}
    assert "their size does not fit it, so they are finer: int8" in str(convert.report.warnings)
    exchange = tmp_path / "x.pt"
    torch.save((MODEL[MLP].float(), {bits: list(map(one.get, names)) for bits, one in saved.items()}), exchange)
    subprocess.run([sys.executable, "-c", IN_THE_NEWER_KITCHEN, oracles_apart(), exchange], check=True)
    ours_decoded, theirs = torch.load(exchange)

    def assert_kept_and_decoded(tensors, values):
        kept = convert(tensors)
        assert all(torch.equal(kept[n].view(torch.uint8), tensors[n].view(torch.uint8)) for n in names if n in tensors)
        assert torch.equal(kept[MLP_MARKER], tensors[MLP_MARKER])
        torch.testing.assert_close(convert(tensors, precision="fp32")[MLP], values, atol=1e-6, rtol=0)

    for bits, (parts, values) in theirs.items():
        described = {MLP_MARKER: marker(format=GROUPED[bits], convrot_groupsize=256)}
        foreign = {name: part for name, part in zip(names, parts, strict=True) if part is not None}
        assert_kept_and_decoded(MODEL | foreign | described, values)
        if bits in saved:
            assert torch.equal(saved[bits][MLP_MARKER], described[MLP_MARKER])
            assert relative_error(ours_decoded[bits], MODEL[MLP]) < 1.02 * relative_error(values, MODEL[MLP])
            assert_kept_and_decoded(saved[bits], ours_decoded[bits])


@pytest.mark.parametrize("bits", [3, 5])
def test_a_loader_takes_3_and_5_bits_only_where_the_host_has_them(bits, host):
    import comfy.quant_ops

    layer = {
        MLP: torch.zeros(256, 256 * bits // 8, dtype=torch.int8),
        f"{MLP}_s_rel": torch.ones(256, 16).to(torch.float8_e4m3fn),
        f"{MLP}_s_channel": torch.ones(256),
        MLP_MARKER: marker(format=GROUPED[bits], group_size=16, convrot_groupsize=256),
    }
    name = host.put("diffusion_models", "grouped", random_model("anima", width=256, depth=1) | layer)
    if GROUPED[bits] in comfy.quant_ops.QUANT_ALGOS:
        assert host.model(name) and f"w{bits}a8" in host.report["summary"]
    else:
        with pytest.raises(WeightloomError, match=f"would run as w{bits}a8, which needs a newer ComfyUI"):
            host.model(name)
    assert host.model(name, "int8_convrot") and "int8_convrot" in host.report["summary"]


def test_w4a8_samples_as_its_values_do_where_the_host_has_it(host):
    import comfy.quant_ops

    source = host.put("diffusion_models", "z_image", random_model("z_image", mlp_width=512))
    if GROUPED[4] not in comfy.quant_ops.QUANT_ALGOS:
        with pytest.raises(WeightloomError, match=r"needs ComfyUI 0\.31 or later"):
            host.model(source, "w4a8")
        return
    loaded = host.model(source, "w4a8")
    path, saved = host.save(model=loaded)
    assert "in place" not in host.report["text"]
    assert torch.equal(host.sample(loaded), host.sample(host.ours("ZImageLoader", model_name=saved, precision="keep")))
    unpacked = host.ours("ZImageLoader", model_name=saved, precision="fp32")
    rounding = relative_error(host.sample(host.model(source)), host.sample(unpacked))
    assert relative_error(host.sample(loaded), host.sample(unpacked)) < rounding / 4  # it rounds its inputs too
    assert GROUPED[4].encode() in read(path)["layers.0.attention.qkv.comfy_quant"].numpy().tobytes()


def test_a_loader_refuses_what_this_comfyui_cannot_run(host, convert):
    import comfy.quant_ops

    name = host.put("diffusion_models", "w6a8", convert(random_model("anima", width=256, depth=1), precision="w6a8"))
    if "w6a8_int8" not in comfy.quant_ops.QUANT_ALGOS:
        with pytest.raises(WeightloomError, match=r"needs ComfyUI 0\.44 or later, and this is 0\.\d+"):
            host.model(name)
    assert host.model(name, "int8_convrot") and "int8_convrot" in host.report["summary"]


@pytest.mark.parametrize("precision", ["nvfp4", "mxfp8"])
def test_the_stock_loader_samples_an_unknown_model_whose_telling_shapes_were_not_packed(precision, host):
    name = host.put("diffusion_models", "unet", foreign_tensors("ltxv"), "", FOREIGN["ltxv"].metadata)
    path, saved = host.save("Convert", file_name=f"diffusion_models/{name}", precision=precision)
    assert ("reads their shapes" in host.report["text"]) == (precision == "nvfp4")
    assert precision.encode() in read(path)["transformer_blocks.1.attn2.to_k.comfy_quant"].numpy().tobytes()
    ours, plain = (host.sample(host.stock_model(one), foreign=FOREIGN["ltxv"]) for one in (saved, name))
    assert 0 < relative_error(ours, plain) < 0.15


def test_int8_convrot_is_the_switch_under_a_name_of_its_own(convert):
    switched = convert(MODEL, precision="int8", convrot=True)
    assert " · int8_convrot · " in convert.report.summary
    assert_same(convert(MODEL, precision="int8_convrot"), switched)
    assert weightloom.inspect(convert.out).precision == "int8_convrot"
    convert(MODEL, precision="int8")
    assert " · int8 · " in convert.report.summary


def test_fast_fp8_changes_only_the_marker_and_is_remembered_by_a_save(host):
    layers = main_layers("anima")
    for fast in (False, True):
        model = host.model("anima.safetensors", "fp8_scaled", fast_fp8=fast)
        assert model.model.diffusion_model.blocks[0].mlp.layer1._full_precision_mm_config is not fast
        path, _ = host.save(model=model)
        markers = [t.numpy().tobytes() for name, t in read(path).items() if name.endswith("comfy_quant")]
        assert [b"full_precision" not in one for one in markers] == [fast] * len(layers)
        assert json.loads(metadata_of(path)["weightloom.recipe"]).get("fast_fp8", False) == fast


def test_inspect_gives_the_size_at_each_precision(convert, tmp_path):
    sizes = weightloom.inspect(write(tmp_path / "a.safetensors", MODEL)).bytes_at
    for precision in ("fp32", "fp8_scaled", "nvfp4", "w6a8"):
        assert sum(t.nbytes for t in convert(MODEL, precision=precision).values()) == pytest.approx(
            sizes[precision], rel=0.02
        )
