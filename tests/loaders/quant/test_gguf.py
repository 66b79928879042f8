"""GGUF in and out. The gguf package writes the inputs and decodes the outputs, and ggml's own encoders set the bar."""

import json
import sys
from contextlib import suppress

import gguf
import numpy
import pytest
import sentencepiece
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.files import assert_same, read, relative_error, with_kohya_lora
from support.ggml_oracle import ggml_encoded
from support.prompts import SAVE, node
from support.random_models import main_layers, random_lora, random_model, write
from support.shared_models import as_tensor, spiece_model

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

pytestmark = pytest.mark.usefixtures("small_chunks")

TYPES = gguf.GGMLQuantizationType
SIZES = {"depth": 1, "mlp_width": 288}
Z_IMAGE, LAYERS = random_model("z_image", **SIZES), main_layers("z_image", **SIZES)
QKV, W2 = "layers.0.attention.qkv.weight", "layers.0.feed_forward.w2.weight"


def write_gguf(path, tensors, packed=(), kind=TYPES.Q8_0, architecture="lumina2", more=lambda writer: None):
    """Gives the values that the file stands for."""
    writer, values = gguf.GGUFWriter(path, architecture), {}
    if architecture is None:
        writer.kv_data[0].clear()
    for name, tensor in tensors.items():
        own = kind if name in packed else TYPES.BF16 if tensor.dtype == torch.bfloat16 else TYPES.F32
        data = gguf.quantize(tensor.float().numpy(), own)
        writer.add_tensor(name, data, raw_dtype=own)
        values[name] = torch.from_numpy(gguf.dequantize(data, own).copy())
    more(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def read_gguf(path):
    """Each tensor's values, type and bytes; and the fields."""
    reader = gguf.GGUFReader(path)
    values = {
        t.name: torch.from_numpy(gguf.dequantize(t.data, t.tensor_type).copy()).reshape(t.shape.tolist()[::-1])
        for t in reader.tensors
    }
    stored = {t.name: (t.tensor_type.name, t.data.tobytes()) for t in reader.tensors}
    return values, stored, {key: field.contents() for key, field in reader.fields.items()}


@pytest.mark.parametrize(
    "kind", [kind for kind in TYPES if hasattr(gguf.quants, kind.name)], ids=lambda kind: kind.name
)
def test_every_type_that_the_package_decodes_is_read(kind, tmp_path):
    shape = gguf.quant_shape_to_byte_shape((6, 512), kind)
    data = numpy.random.default_rng(0).integers(0, 60, shape, dtype=numpy.uint8)  # no NaN among the scales
    write_gguf(tmp_path / "a.gguf", {}, more=lambda writer: writer.add_tensor("a.weight", data, raw_dtype=kind))
    found = weightloom.open_checkpoint(tmp_path / "a.gguf")["a.weight"]
    assert torch.equal(found.float(), torch.from_numpy(gguf.dequantize(data, kind).copy()))


@pytest.mark.parametrize("precision", ["q8_0", "q6_k", "q5_k", "q4_k"])
def test_the_package_decodes_our_files_and_the_error_is_within_3_percent_of_ggmls(precision, tmp_path):
    torch.manual_seed(0)
    heavy = torch.distributions.StudentT(3).sample((256, 256)) / 50
    model = Z_IMAGE | {
        "layers.0.attention.out.weight": heavy,
        "noise_refiner.0.attention.out.weight": heavy.abs() + 0.1,
    }
    model["context_refiner.0.attention.out.weight"] = torch.zeros(256, 256)
    lora = random_lora({QKV: LAYERS[QKV]})
    source = write(tmp_path / "a.safetensors", model, "", {"modelspec.license": "Test é"})
    loras = [write(tmp_path / "lora.safetensors", lora)]
    report = weightloom.convert(source, out := tmp_path / "a.gguf", precision=precision, loras=loras)
    (values, stored, fields), expected = read_gguf(out), with_kohya_lora(model, lora)
    assert not values["context_refiner.0.attention.out.weight"].any()
    for name in (QKV, "layers.0.attention.out.weight", "noise_refiner.0.attention.out.weight") * (
        sys.platform == "linux"
    ):
        theirs = gguf.dequantize(ggml_encoded(expected[name].float(), precision), TYPES[precision.upper()])
        assert relative_error(values[name], expected[name]) < 1.03 * relative_error(
            torch.from_numpy(theirs), expected[name]
        )
    assert_same(
        {name: values[name] for name in model if name not in LAYERS},
        {n: t for n, t in model.items() if n not in LAYERS},
    )
    types = [stored[name][0] for name in (QKV, W2, "x_pad_token", "x_embedder.bias", "x_embedder.weight")]
    assert types == [precision.upper(), "Q8_0", "F32", "F32", "BF16"]
    assert ("so they are finer: q8_0" in str(report.warnings)) == (precision != "q8_0")
    assert (fields["general.architecture"], fields["general.quantization_version"]) == ("lumina2", 2)
    assert (fields["modelspec.license"], json.loads(fields["weightloom.recipe"])["precision"]) == ("Test é", precision)
    assert precision in gguf.LlamaFileType(fields["general.file_type"]).name.lower()
    assert_same(dict(weightloom.open_checkpoint(out)), values)
    assert abs(weightloom.inspect(source).bytes_at[precision] / out.stat().st_size - 1) < 0.03
    assert "intact" in weightloom.verify(out).summary
    content = bytearray(out.read_bytes())
    content[-2000] ^= 1
    out.write_bytes(content)
    with pytest.raises(WeightloomError, match="no longer match"):
        weightloom.verify(out)


def test_the_m_mix_and_the_warning_for_anima(tmp_path):
    source = write(tmp_path / "a.safetensors", random_model("anima", width=256, depth=1, vocabulary=16))
    report = weightloom.convert(source, tmp_path / "a.gguf", precision="q4_k_m")
    _, stored, fields = read_gguf(tmp_path / "a.gguf")
    layers = ("self_attn.q_proj", "self_attn.v_proj", "mlp.layer2")
    assert [stored[f"blocks.0.{layer}.weight"][0] for layer in layers] == ["Q4_K", "Q6_K", "Q6_K"]
    assert (fields["general.architecture"], fields["general.file_type"]) == ("cosmos", gguf.LlamaFileType.MOSTLY_Q4_K_M)
    assert "four bits damage it" in report.warnings[0] and "need ComfyUI-GGUF" in str(report)


def test_keep_keeps_untouched_bytes_and_repairs_the_pad_tokens(tmp_path):
    """As stable-diffusion.cpp writes one: no fields, split attention under a prefix, and flat, packed pad tokens."""
    split = oracles.z_image_in_diffusers(Z_IMAGE)
    split |= {name: split[name].flatten() for name in ("x_pad_token", "cap_pad_token")}
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in split.items()}
    packed = [name for name in tensors if any(word in name for word in (".to_", "forward.w", "x_pad"))]
    values = write_gguf(source := tmp_path / "a.gguf", tensors, packed, TYPES.Q4_0, None)
    before = {name.removeprefix("model.diffusion_model."): one for name, one in read_gguf(source)[1].items()}
    report = weightloom.convert(source, out := tmp_path / "b.gguf")
    after, stored, _ = read_gguf(out)
    assert (stored[W2], report.warnings) == (before[W2], [])
    assert stored[QKV] == ("Q4_0", b"".join(before[f"layers.0.attention.to_{part}.weight"][1] for part in "qkv"))
    assert stored["x_pad_token"][0] == stored["cap_pad_token"][0] == "F32"
    assert torch.equal(after["x_pad_token"], values["model.diffusion_model.x_pad_token"][None])

    lora = random_lora({W2: LAYERS[W2]})
    report = weightloom.convert(source, out, loras=[write(tmp_path / "lora.safetensors", lora)], force=True)
    changed, kept, _ = read_gguf(out)
    assert (kept[QKV], kept[W2][0]) == (stored[QKV], "Q8_0") and "could not keep 1 layer" in str(report.warnings)
    assert relative_error(changed[W2], with_kohya_lora(after, lora)[W2]) < 0.006
    weightloom.extract_lora(out, source, tmp_path / "extracted.safetensors", rank=4)
    assert len(read(tmp_path / "extracted.safetensors")) == 2
    weightloom.merge(source, out, out=tmp_path / "mix.safetensors", precision="fp32")
    assert_same(read(tmp_path / "mix.safetensors"), {name: (after[name] + changed[name]) / 2 for name in after}, 1e-6)


def test_a_shape_in_the_fields_overrides_the_stored_one(tmp_path):
    weight = torch.randn(8, 256)
    more = lambda writer: writer.add_array("comfy.gguf.orig_shape.conv.weight", [128, 4, 2, 2])  # noqa: E731
    values = write_gguf(tmp_path / "a.gguf", {"conv.weight": weight}, ["conv.weight"], more=more)
    assert torch.equal(
        weightloom.open_checkpoint(tmp_path / "a.gguf")["conv.weight"], values["conv.weight"].view(128, 4, 2, 2)
    )


@pytest.mark.parametrize("family", ["qwen3", "t5", "umt5"])
def test_encoders_have_llama_cpps_names_both_ways(family, tmp_path):
    model = random_model(family, vocabulary=64)
    architecture = gguf.MODEL_ARCH.QWEN3 if family == "qwen3" else gguf.MODEL_ARCH.T5ENCODER
    table, prefix = gguf.get_tensor_name_map(architecture, 2), "model." * (family == "qwen3")
    names = {name: table.get_name(prefix + name, (".weight",)) for name in model}
    extra = {"spiece_model": as_tensor(spiece_model())} if family == "umt5" else {}
    weightloom.convert(write(tmp_path / "a.safetensors", model | extra), out := tmp_path / "a.gguf", precision="q8_0")
    values, _, fields = read_gguf(out)
    assert (values.keys(), fields["general.architecture"]) == (set(names.values()), gguf.MODEL_ARCH_NAMES[architecture])
    weightloom.convert(out, tmp_path / "b.safetensors", precision="fp32", prefix="")
    back = read(tmp_path / "b.safetensors")
    if extra:
        ours, theirs = (
            sentencepiece.SentencePieceProcessor(model_proto=t.numpy().tobytes())
            for t in (back.pop("spiece_model"), extra["spiece_model"])
        )
        text = "a  red \uff46ox sits?"
        assert (ours.encode(text, add_eos=True), ours.pad_id()) == (theirs.encode(text, add_eos=True), theirs.pad_id())
    assert_same(back, {name: values[theirs] for name, theirs in names.items()})
    assert max(relative_error(back[name], model[name]) for name in model) < 0.007


def test_stable_diffusion_cpps_wan_vae_has_its_convolutions_unfolded(tmp_path):
    vae = random_model("wan2.1_vae")
    folded = {f"first_stage_model.{name}": t.flatten(0, 1) if t.ndim == 5 else t for name, t in vae.items()}
    write_gguf(tmp_path / "vae.gguf", folded, architecture=None)
    weightloom.convert(tmp_path / "vae.gguf", tmp_path / "vae.safetensors")
    assert_same(read(tmp_path / "vae.safetensors"), vae)


@pytest.mark.parametrize(
    ("old", "new"),
    [("<unk>", "<unc>"), ("t5encoder", "t5decoder"), ("ggml.eos_token_id", "ggml.bos_token_id")],
    ids=["a word", "the architecture", "an id"],
)
def test_the_proof_covers_the_tokenizer_and_the_architecture(old, new, tmp_path):
    model = random_model("umt5") | {"spiece_model": as_tensor(spiece_model("identity"))}
    weightloom.convert(write(tmp_path / "a.safetensors", model), out := tmp_path / "a.gguf", precision="q8_0")
    assert "intact" in weightloom.verify(out).summary
    out.write_bytes(out.read_bytes().replace(old.encode(), new.encode(), 1))
    with pytest.raises(WeightloomError, match="no longer match the proof"):
        weightloom.verify(out)


def test_llama_cpps_rope_theta_counts(tmp_path):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    model = {table.get_name(f"model.{n}", (".weight",)): t for n, t in random_model("qwen3", vocabulary=8).items()}
    model["output.weight"] = model["token_embd.weight"]
    write_gguf(tmp_path / "a.gguf", model, architecture="qwen3", more=lambda writer: writer.add_rope_freq_base(5e6))
    assert "rope_theta 5000000" in str(weightloom.inspect(tmp_path / "a.gguf").notes)


def test_the_nodes_write_one_and_a_loader_unpacks_it_or_explains(server, host):
    name = host.put("diffusion_models", "z_image", Z_IMAGE)
    graph = {"save": node("WeightloomConvert", file_name=f"diffusion_models/{name}", **SAVE | {"precision": "q6_k"})}
    saved = server.run(graph)["save"]["weightloom"][0]["notes"][0].split("diffusion_models/")[1]
    listed = server.request("/object_info/WeightloomZImageLoader")["WeightloomZImageLoader"]["input"]["required"]
    assert saved.endswith(".gguf") and saved in [name.replace("\\", "/") for name in listed["model_name"][1]["options"]]
    with pytest.raises(WeightloomError, match=r"only ComfyUI-GGUF runs as it is \(\d\.\d MB\).* bf16 is \d\.\d MB"):
        host.ours("ZImageLoader", model_name=saved, precision="keep")
    model = host.ours("ZImageLoader", model_name=saved, precision="fp32")
    assert_same(host.weights(model), read_gguf(server.base / "output/diffusion_models" / saved)[0])


class Packed(torch.Tensor):
    """Holds a tensor as ComfyUI-GGUF does: the file's bytes, with their type and shape beside them."""

    def detach(self):
        return self


def test_a_model_that_holds_gguf_tensors_is_saved_with_its_loras(host):
    model = host.model(host.put("diffusion_models", "z_image", Z_IMAGE)).clone()
    model.attachments, model.cached_patcher_init = {}, None
    data = gguf.quantize(Z_IMAGE[QKV].float().numpy(), TYPES.Q8_0)
    packed = torch.nn.Parameter(torch.from_numpy(data).as_subclass(Packed), requires_grad=False)
    packed.tensor_type, packed.tensor_shape = TYPES.Q8_0, Z_IMAGE[QKV].shape
    model.model.diffusion_model.layers[0].attention.qkv.weight = packed
    assert read_gguf(host.save(model=model)[0])[1][QKV] == ("Q8_0", data.tobytes())
    lora = random_lora({QKV: LAYERS[QKV]})
    applied = host.ours("ApplyLoras", model=model, lora_stack=host.stack(host.put("loras", "lora", lora)))[0]
    assert (len(applied.patches), host.report["warnings"]) == (1, [])
    expected = with_kohya_lora(Z_IMAGE | {QKV: torch.from_numpy(gguf.dequantize(data, TYPES.Q8_0))}, lora)
    assert_same(read(host.save(model=applied, precision="fp32")[0]), expected, 1e-6)


@pytest.mark.parametrize(
    ("family", "name", "precision", "message"),
    [
        ("z_image", "o.safetensors", "q4_k", "End the name o.safetensors with .gguf"),
        ("z_image", "o.gguf", "int8", "cannot be int8 in a GGUF file"),
        ("flux_vae", "o.gguf", "q8_0", "ComfyUI-GGUF cannot load"),
    ],
)
def test_a_name_or_a_model_that_does_not_go_with_the_precision(family, name, precision, message, tmp_path, capsys):
    source = write(tmp_path / "a.safetensors", random_model(family))
    assert run(["convert", str(source), "-o", str(tmp_path / name), "--precision", precision]) == 1
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


@pytest.fixture
def sound(tmp_path):
    def more(writer):
        writer.add_token_list(["a", "b"])
        writer.add_array("comfy.gguf.orig_shape.b.0.a.weight", [4, 32])

    write_gguf(
        path := tmp_path / "sound.gguf",
        {"b.0.a.weight": torch.ones(2, 64), "b.0.a.bias": torch.ones(8)},
        ["b.0.a.weight"],
        more=more,
    )
    return path.read_bytes()


@settings(max_examples=300)
@given(data=st.data())
def test_damage_only_raises_our_error(data, sound, tmp_path):
    content = bytearray(sound)
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(4, 300))] = data.draw(st.sampled_from([0, 1, 2, 8, 9, 12, 30, 127, 255]))
    (path := tmp_path / "damaged.gguf").write_bytes(content)
    with suppress(WeightloomError):
        dict(weightloom.open_checkpoint(path))
    assert weightloom.inspect(path).summary


def test_every_truncation_and_every_limit_is_refused(sound, tmp_path):
    path = tmp_path / "bad.gguf"
    for length in range(4, len(sound), 7):
        path.write_bytes(sound[:length])
        assert "incomplete" in weightloom.inspect(path).problems[0]
    text = b"GGUF\3\0\0\0" + bytes(8) + (1).to_bytes(8, "little") + (40_000_000).to_bytes(8, "little")
    for content, size in ((sound[:8] + (10**9).to_bytes(8, "little") + sound[16:], len(sound)), (text, 50_000_000)):
        with path.open("wb") as file:
            file.write(content)
            file.truncate(size)
        assert "over the limit" in weightloom.inspect(path).problems[0]
