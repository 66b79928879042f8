"""Sound files that are not quite what Weightloom knows: it runs what stock runs, and names the rest truly."""

import json
import zipfile
from dataclasses import replace

import pytest
import torch
import transformers
from support import oracles
from support.files import assert_same, marker, read, relative_error, with_header
from support.quantised import FP8_SOURCES, in_kitchen_format, in_style
from support.random_models import main_layers, random_lora, random_model, write
from support.shared_models import QWEN3_4B

import weightloom
from weightloom import WeightloomError

SIZES = {"width": 256, "vocabulary": 16, "depth": 1}
ANIMA, LAYERS = random_model("anima", **SIZES), main_layers("anima", **SIZES)
Z_IMAGE = random_model("z_image", depth=1)
MLP = "blocks.0.mlp.layer1"


@pytest.fixture
def convert(tmp_path):
    def run(tensors, prefix="", lora=None, **options):
        loras = [write(tmp_path / "lora.safetensors", lora)] if lora else []
        source, out = write(tmp_path / "source.safetensors", tensors, prefix), tmp_path / "out.safetensors"
        run.report = weightloom.convert(source, out, loras=loras, force=True, prefix="", **options)
        return read(out)

    return run


def test_extra_parts_are_carried_through_file_jobs_and_left_out_by_loaders(host):
    plain = random_model("anima")
    # This connector is built like the adapter, as a trap.
    part = {name.replace("llm_adapter", "anima_v2_connector"): t * 2 for name, t in plain.items() if "llm_" in name}
    name = host.put("diffusion_models", "v2", plain | part, "net.")
    model = host.model(name)
    assert "has anima_v2_connector" in host.report["warnings"][0]
    assert torch.equal(host.denoise(model), host.denoise(host.model("anima.safetensors")))
    other = host.model("anima_b.safetensors")
    merged = host.ours("Merge", model_a=other, model_b=model, method="blend", ratio=0.5)
    host.denoise(merged)
    for path, _ in (
        host.save(model=model),
        host.save(model=merged),
        host.save("Convert", file_name=f"diffusion_models/{name}", precision="int8"),
    ):
        saved = read(path, "net.")
        assert_same({key: saved[key] for key in part}, part)


def test_an_extra_part_that_both_models_have_is_merged(tmp_path):
    a, b = (
        write(tmp_path / f"{n}.safetensors", Z_IMAGE | {"t_embedder_2.mlp.0.bias": torch.full((4,), n)})
        for n in (1.0, 3.0)
    )
    weightloom.merge(a, b, out=tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors")["t_embedder_2.mlp.0.bias"].tolist() == [2] * 4
    assert "t_embedder_2" in weightloom.inspect(a).warnings[0]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_module_is_filled_without_an_extra_part(streamed, tmp_path):
    path = write(
        tmp_path / "a.safetensors",
        random_model("z_image", time_width=1024, depth=1) | {"t_embedder_2.w": torch.ones(2)},
    )
    report = weightloom.load_into(oracles.z_image_transformer(layers=1), [path] if streamed else path)
    assert "t_embedder_2" in report.warnings[0]


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"orig_dtype": "torch.bfloat16", "per_row": True, "params": {"tool_version": 3}, "zeros": None}, None),
        ({"smooth_alpha": 0.5}, "smooth_alpha: 0.5"),
        ({"params": {"symmetric": False}}, "symmetric: False"),
    ],
)
def test_a_markers_unknown_fields(fields, refused, convert):
    tensors, _, expected = FP8_SOURCES["markers"](ANIMA, LAYERS)
    tensors[f"{MLP}.comfy_quant"] = marker(format="float8_e4m3fn", **fields)
    if refused:
        with pytest.raises(WeightloomError, match=f"{MLP}: its marker says {refused}.* may change"):
            convert(tensors)
    else:
        assert_same(convert(tensors, precision="fp32"), expected, 1e-6)


def test_a_rotation_that_the_host_would_ignore_is_undone(convert):
    from comfy_kitchen.tensor.int8_utils import _build_hadamard

    name = f"{MLP}.weight"
    tensors, _ = in_kitchen_format(ANIMA | {name: ANIMA[name].float() @ _build_hadamard(256)}, [name], "nvfp4")
    tensors[f"{MLP}.comfy_quant"] = marker(format="nvfp4", convrot=True)
    assert relative_error(convert(tensors)[name], ANIMA[name]) < 0.11
    assert "rotation" in convert.report.warnings[0]


@pytest.mark.parametrize("style", ["convrot_w4a4", "no scales", "e5m2", "markers", "int8_tensorwise"])
def test_any_change_of_format_under_keep_is_a_warning(style, convert):
    tensors = in_style(ANIMA, LAYERS, style)[0]
    convert(tensors)
    assert convert.report.warnings == []
    saved = convert(tensors, lora=random_lora({MLP: LAYERS[f"{MLP}.weight"]}))
    changed = saved[f"{MLP}.weight"].dtype != tensors[f"{MLP}.weight"].dtype or style == "no scales"
    assert changed == (style not in ("markers", "int8_tensorwise"))
    assert any("keep could not keep 1 layer" in text for text in convert.report.warnings) == changed


def instead_of(model, layer, **parts):
    rest = {name: tensor for name, tensor in model.items() if name != f"{layer}.weight"}
    return rest | {f"{layer}.{suffix.replace('__', '.')}": tensor for suffix, tensor in parts.items()}


def packed(*shape):
    return torch.zeros(shape, dtype=torch.int8)


OTHER_QUANTISERS = {
    "ComfyUI-nunchaku": {"qweight": packed(8, 4), "wscales": torch.ones(8), "proj_down": torch.ones(8, 2)},
    "bitsandbytes": {"weight": packed(32, 1), "weight__absmax": torch.ones(1)},
    "quanto": {"weight___data": packed(8, 8), "weight___scale": torch.ones(8), "input_scale": torch.ones(())},
    "SDNQ": {"weight": packed(8, 8), "scale": torch.ones(8)},
    "ComfyUI-QuantOps": {"weight": packed(8, 8), "comfy_quant": marker(format="int8_blockwise")},
}


@pytest.mark.parametrize("cause", OTHER_QUANTISERS)
def test_other_quantisers_are_named_and_block_only_their_own_component(cause, convert):
    broken = instead_of(Z_IMAGE, "layers.0.feed_forward.w1", **OTHER_QUANTISERS[cause])
    vae = random_model("flux_vae")
    both = {f"model.diffusion_model.{n}": t for n, t in broken.items()} | {f"vae.{n}": t for n, t in vae.items()}
    for tensors in (broken, both, instead_of({"x.weight": torch.ones(1)}, "blocks.0.q", **OTHER_QUANTISERS[cause])):
        with pytest.raises(WeightloomError, match=cause) as caught:
            convert(tensors)
        assert "ownload" not in str(caught.value)
    assert_same(convert(both, component="vae"), vae)


def test_a_type_that_we_lack_is_named_and_blocks_only_its_own_component(tmp_path):
    vae = random_model("flux_vae")
    tensors = {f"vae.{n}": t for n, t in vae.items()} | {f"net.{n}": t for n, t in ANIMA.items()}
    content = write(path := tmp_path / "a.safetensors", tensors).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header[f"net.{MLP}.weight"] |= {"dtype": "F4", "shape": [256, 1024]}
    path.write_bytes(with_header(header, content[start:]))
    for job in (lambda out: weightloom.convert(path, out), lambda out: weightloom.repack([path], out)):
        with pytest.raises(WeightloomError, match=r"as F4, a type that Weightloom cannot read. Use"):
            job(tmp_path / "o.safetensors")
    weightloom.convert(path, tmp_path / "o.safetensors", component="vae")
    assert_same(read(tmp_path / "o.safetensors"), vae)


def test_relatives_are_named_for_what_they_are(host, convert):
    pixels = {name: tensor for name, tensor in Z_IMAGE.items() if "final_layer" not in name}
    pixels |= {"dec_net.cond_embed.weight": torch.ones(4, 4), "__x0__": torch.tensor([])}
    with pytest.raises(WeightloomError, match=r"is a pixel-space Z-Image.* The page that it came from"):
        host.model(host.put("diffusion_models", "z_image_pixels", pixels))
    assert_same(convert(pixels), pixels)
    lllite = {"lllite_conditioning1.conv1.weight": torch.ones(4), "lllite_dit_blocks_0_q.down.weight": torch.ones(4)}
    for lora, words in (
        (lllite, "LLLite, not a LoRA"),
        ({"emb_params": torch.ones(4)}, "embeddings"),
    ):
        with pytest.raises(WeightloomError, match=words):
            convert(ANIMA, lora=lora)


def test_an_intact_file_is_never_to_be_downloaded_again(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip.safetensors", "w") as archive:
        archive.writestr("model.safetensors", "")
    (tmp_path / "png.safetensors").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    write(tmp_path / "wider.safetensors", ANIMA | {"x_embedder.proj.1.weight": torch.ones(256, 72)})
    for name, cause in {"zip": "zip archive", "png": "picture", "wider": "variant"}.items():
        (problem,) = weightloom.inspect(tmp_path / f"{name}.safetensors").problems
        assert cause in problem and "ownload" not in problem


def test_a_sources_rope_theta_is_honoured_and_passed_on(host, tmp_path):
    tensors = random_model("qwen3", **QWEN3_4B | {"vocabulary": 64})
    config = {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 5e6}}
    name = host.put("text_encoders", "instruct/model", tensors, "model.")
    (source := host.base / "models/text_encoders" / name).with_name("config.json").write_text(json.dumps(config))
    vision = {"model.visual.merger.linear_fc2.weight": torch.ones(4, 4)}
    vl = host.put("text_encoders", "vl", {f"model.language_model.{n}": t for n, t in tensors.items()} | vision)

    def theta(name):
        clip = host.ours("Qwen3Loader", encoder_name=name, precision="keep")
        return clip.cond_stage_model.qwen3_4b.transformer.model.config.rope_theta

    assert (theta("qwen3_4b.safetensors"), "1,000,000, is assumed" in host.report["text"]) == (1e6, True)
    assert (theta(vl), "has visual" in str(host.report["warnings"])) == (5e6, True)
    assert theta(name) == 5e6

    small = write(tmp_path / "small/model.safetensors", random_model("qwen3", vocabulary=16))
    small.with_name("config.json").write_bytes(source.with_name("config.json").read_bytes())
    report = weightloom.convert(small, tmp_path / "native.safetensors")
    assert "The stock loaders will ignore that" in str(report.warnings)
    weightloom.convert(tmp_path / "native.safetensors", tmp_path / "folder", layout="diffusers")
    saved = transformers.AutoConfig.from_pretrained(tmp_path / "folder/text_encoder")
    assert saved.rope_parameters["rope_theta"] == 5e6


def test_qwen3_vl_keeps_its_vision_part_under_the_names_that_stock_knows(tmp_path):
    language, vision = random_model("qwen3", vocabulary=16), {"visual.merger.norm.weight": torch.ones(4)}
    source = write(
        tmp_path / "vl.safetensors", {f"language_model.{n}": t for n, t in language.items()} | vision, "model."
    )
    weightloom.convert(source, tmp_path / "out.safetensors")
    assert_same(read(tmp_path / "out.safetensors", "model."), language | vision)


@pytest.mark.parametrize("node", ["Qwen3Loader", "T5Loader", "VAELoader"])
@pytest.mark.parametrize("fault", ["narrower", "deeper"])
def test_an_encoder_or_vae_that_the_host_builds_otherwise_is_refused(node, fault, host, monkeypatch):
    """As a ComfyUI would that ignored one of the sizes that we give it."""
    import comfy.ldm.wan.vae

    from weightloom.loaders.families import qwen3, t5
    from weightloom.loaders.host.loading.builders import BUILDERS

    if node == "VAELoader":
        build = comfy.ldm.wan.vae.WanVAE
        wrong = {"z_dim": 8} if fault == "narrower" else {"attn_scales": [1.0]}
        monkeypatch.setattr(comfy.ldm.wan.vae, "WanVAE", lambda **options: build(**options | wrong))
        inputs = {"vae_name": "wan.safetensors"}
    else:
        family = qwen3.QWEN3 if node == "Qwen3Loader" else t5.UMT5
        builder, wrong = BUILDERS[family], {"mlp_width": 8} if fault == "narrower" else {"depth": 3}
        mistaken = replace(builder, size_config=lambda sizes: builder.size_config({**sizes, **wrong}))
        monkeypatch.setitem(BUILDERS, family, mistaken)
        inputs = (
            {"encoder_name": "qwen3.safetensors"}
            if family is qwen3.QWEN3
            else {"encoder_name": "umt5.safetensors", "type": "wan"}
        )
        inputs["precision"] = "keep"
    with pytest.raises(WeightloomError, match="cannot take: they differ at"):
        host.ours(node, **inputs)


@pytest.mark.parametrize("style", ["markers", "legacy", "convrot", "nvfp4", "convrot_w4a4"])
def test_streamed_shards_may_bring_a_layers_tensors_in_any_order(style, tmp_path):
    tensors, expected = in_style({"0.weight": ANIMA[f"{MLP}.weight"][:32]}, ["0.weight"], style)
    tensors.setdefault("0.scale_input" if style == "legacy" else "0.input_scale", torch.ones(()))
    for names in (list(tensors), list(reversed(tensors)), sorted(tensors)):
        shards = (write(tmp_path / "shard.safetensors", {name: tensors[name]}) for name in names)
        module = torch.nn.Sequential(torch.nn.Linear(256, 32, bias=False))
        weightloom.load_into(module, shards, precision="fp32")
        assert_same(module.state_dict(), expected, 1e-5)
