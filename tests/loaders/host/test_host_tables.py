"""Every row of the host's own tables gives stock's result, or a better one that docs/reference.md explains.

A row that a newer ComfyUI adds fails here by name.
"""

import inspect
import re
from pathlib import Path

import pytest
import torch
from support.files import assert_same, read, relative_error
from support.foreign_models import FOREIGN, foreign_tensors
from support.quantised import in_style
from support.random_models import NARROW_ANIMA, main_layers, random_model
from support.shared_models import QWEN3_4B

from weightloom.loaders.host.lora.applying import target_in_graph
from weightloom.loaders.host.patcher.live import read_live_shapes
from weightloom.loaders.lora.names import is_doubtful

LINEAR, CONVOLUTION = "input_blocks.1.1.transformer_blocks.0.attn1.to_q", "input_blocks.1.0.in_layers.2"
NORM, WIDTH = "input_blocks.1.0.in_layers.0", 320
UP, DOWN, CORE = (WIDTH, 4), (4, WIDTH), (4, 4, 3, 3)
ALPHA = {".alpha": 2.0}
PAIRS = [
    (".lora_up.weight", ".lora_down.weight"),
    ("_lora.up.weight", "_lora.down.weight"),
    (".lora_B.weight", ".lora_A.weight"),
    (".lora.up.weight", ".lora.down.weight"),
    (".lora_B", ".lora_A"),
    (".lora_linear_layer.up.weight", ".lora_linear_layer.down.weight"),
    (".lora_B.default.weight", ".lora_A.default.weight"),
]
PLAIN = {".lora_up.weight": UP, ".lora_down.weight": DOWN}
# The host's adapter or kind of patch, a layer, and the tensors' shapes or values.
SAMPLES = [
    *(("LoRAAdapter", LINEAR, {up: UP, down: DOWN} | ALPHA) for up, down in PAIRS),
    ("LoRAAdapter", LINEAR, PLAIN | {".dora_scale": (1, WIDTH)}),
    ("LoRAAdapter", LINEAR, PLAIN | {".lora_down.weight": (4, 400), ".reshape_weight": [WIDTH, 400]}),
    ("LoRAAdapter", CONVOLUTION, {key: (*shape, 1, 1) for key, shape in PLAIN.items()} | {".lora_mid.weight": CORE}),
    ("LoHaAdapter", LINEAR, {".hada_w1_a": UP, ".hada_w1_b": DOWN, ".hada_w2_a": UP, ".hada_w2_b": DOWN} | ALPHA),
    (
        "LoHaAdapter",
        CONVOLUTION,
        {f".hada_w{side}": DOWN for side in ("1_a", "1_b", "2_a", "2_b")} | {".hada_t1": CORE, ".hada_t2": CORE},
    ),
    ("LoKrAdapter", LINEAR, {".lokr_w1": (16, 16), ".lokr_w2": (20, 20)} | ALPHA),
    ("LoKrAdapter", LINEAR, {".lokr_w1_a": (16, 4), ".lokr_w1_b": (4, 16), ".lokr_w2": (20, 20)} | ALPHA),
    (
        "LoKrAdapter",
        CONVOLUTION,
        {".lokr_w1": (16, 16), ".lokr_w2_a": (4, 20), ".lokr_w2_b": (4, 20), ".lokr_t2": CORE},
    ),
    ("GLoRAAdapter", LINEAR, {".a1.weight": UP, ".a2.weight": DOWN, ".b1.weight": UP, ".b2.weight": DOWN} | ALPHA),
    ("GLoRAAdapter", LINEAR, {".a1.weight": DOWN, ".a2.weight": UP, ".b1.weight": DOWN, ".b2.weight": UP} | ALPHA),
    ("OFTAdapter", CONVOLUTION, {".oft_blocks": (40, 8, 8), ".alpha": 1.0}),
    ("BOFTAdapter", LINEAR, {".oft_blocks": (3, 40, 8, 8), ".rescale": (WIDTH, 1), ".alpha": 0.0}),
    ("diff", LINEAR, {".diff": (WIDTH, WIDTH)}),
    ("diff", NORM, {".w_norm": (WIDTH,), ".b_norm": (WIDTH,)}),
    ("diff", NORM, {".diff_b": (WIDTH,)}),
    ("set", LINEAR, {".set_weight": (WIDTH, WIDTH)}),
]
NOT_FROM_FILES = {"model_as_lora"}


def tensors_of(module, parts):
    generator = torch.Generator().manual_seed(0)
    return {
        module + suffix: torch.randn(part, generator=generator) / 4 if isinstance(part, tuple) else torch.tensor(part)
        for suffix, part in parts.items()
    }


def test_every_adapter_patch_and_spelling_has_a_sample(host):
    import comfy.lora
    import comfy.lora_convert
    import comfy.weight_adapter

    adapters = comfy.weight_adapter.adapters
    patches = re.findall(r'patch_type == "(\w+)"', inspect.getsource(comfy.lora.calculate_weight))
    assert {adapter.__name__ for adapter in adapters} | set(patches) == {row[0] for row in SAMPLES} | NOT_FROM_FILES
    source = "".join(map(inspect.getsource, [comfy.lora.load_lora, *(adapter.load for adapter in adapters)]))
    suffixes = set(re.findall(r"""["']\{x?\}([._][\w.]+)["']""", source)) - {".bias"}
    assert suffixes == {suffix for row in SAMPLES for suffix in row[2]}
    assert set(re.findall(r"return (convert_\w+)", Path(comfy.lora_convert.__file__).read_text())) == CONVERTED.keys()


def assert_as_stock(host, base, name, lora):
    """In the graph, and baked into a file both ways."""
    lora = host.put("loras", "sample", lora)
    before = host.weights(base)
    expected = host.weights(host.stock("LoraLoaderModelOnly", model=base, lora_name=lora, strength_model=1.0))
    assert any(not torch.equal(expected[key], before[key]) for key in before)
    applied = host.ours("ApplyLoras", model=base, lora_stack=host.stack(lora))[0]
    assert_same(host.weights(applied), expected, 1e-4)
    converted = host.save(
        "Convert", file_name=f"diffusion_models/{name}", lora_stack=host.stack(lora), precision="fp32"
    )
    for path, _ in (converted, host.save(model=applied, precision="fp32")):
        saved = read(path)
        assert_same({key: saved[key] for key in expected}, expected, 1e-4)


def test_each_sample_gives_stocks_weights(host):
    import comfy.lora

    name = host.put("diffusion_models", "unet", tensors := foreign_tensors("unet", dtype=torch.float32))
    base = host.stock_model(name)
    for kind, layer, parts in SAMPLES:
        lora = host.put("loras", "sample", tensors_of(f"diffusion_model.{layer}", parts))
        stock = comfy.lora.load_lora(
            read(host.base / "models/loras" / lora), comfy.lora.model_lora_keys_unet(base.model, {})
        )
        ours, _ = host.ours("ApplyLoras", model=base, lora_stack=host.stack(lora))
        assert ours.patches.keys() == stock.keys(), (kind, list(parts))
        for key, patch in stock.items():
            weight = tensors[key.removeprefix("diffusion_model.")]
            found, expected = (
                comfy.lora.calculate_weight(patches, weight.clone(), key)
                for patches in (ours.patches[key], [(1.0, patch, 1.0, None, None)])
            )
            assert not torch.equal(found, weight), (kind, list(parts))
            # The host's kron fails on this one, which it only logs. test_lycoris.py has its right value.
            is_dropped = ".lokr_t2" in parts and torch.equal(expected, weight)
            assert is_dropped or relative_error(found, expected) < 1e-5, (kind, list(parts))


def low_rank(module, rows, columns, up="lora_B.weight", down="lora_A.weight"):
    return tensors_of(module, {f".{up}": (rows, 2), f".{down}": (2, columns)})


def uso(blocks):
    layers = {"double_blocks.{}.processor.qkv_lora1": 384, "double_blocks.{}.processor.proj_lora2": 128}
    layers |= {"single_blocks.{}.processor.qkv_lora": 384}
    pairs = (low_rank(layer.format(blocks), rows, 128, "up.weight", "down.weight") for layer, rows in layers.items())
    return {name: tensor for pair in pairs for name, tensor in pair.items()}


CONVERTED = {
    "convert_lora_bfl_control": (
        "flux",
        low_rank("img_in", 128, 128)
        | {"img_in.lora_B.bias": torch.ones(128), "single_blocks.0.norm.key_norm.scale": torch.full((128,), 0.5)},
    ),
    "convert_lora_wan_fun": (
        "wan",
        low_rank("lora_unet__blocks_0_cross_attn_k", 128, 128, "lora_up.weight", "lora_down.weight"),
    ),
    "convert_uso_lora": ("flux", uso(0)),
}


@pytest.mark.parametrize("converter", CONVERTED)
def test_files_that_the_host_converts_first(converter, host, monkeypatch):
    import comfy.lora_convert

    # It knows some by blocks that a small model lacks.
    monkeypatch.setattr(comfy.lora_convert, "convert_lora", getattr(comfy.lora_convert, converter))
    family, lora = CONVERTED[converter]
    name = host.put("diffusion_models", family, foreign_tensors(family, dtype=torch.float32))
    assert_as_stock(host, host.stock_model(name), name, lora)


def test_diffusers_scale_and_shift_change_places_and_a_widened_layer_takes_more_loras(host):
    name = host.put("diffusion_models", "flux", foreign_tensors("flux", dtype=torch.float32))
    base = host.stock_model(name)
    assert_as_stock(host, base, name, low_rank("transformer.norm_out.linear", 256, 128))
    control, style = CONVERTED["convert_lora_bfl_control"][1], low_rank("diffusion_model.img_in", 128, 64)
    stack = host.stack(host.put("loras", "style", style), lora_stack=host.stack(host.put("loras", "control", control)))
    expected = control["img_in.lora_B.weight"] @ control["img_in.lora_A.weight"]
    expected[:, :64] += host.weights(base)["img_in.weight"] + torch.mm(*style.values())
    applied = host.ours("ApplyLoras", model=base, lora_stack=stack)[0]
    for weights in (host.weights(applied), read(host.save(model=applied, precision="fp32")[0])):
        torch.testing.assert_close(weights["img_in.weight"], expected)


@pytest.mark.parametrize("model", ["anima", "z_image", "qwen3", "qwen3_4b", "umt5", *FOREIGN])
def test_every_name_in_the_hosts_lora_tables_finds_the_same_rows(model, host):
    import comfy.lora

    is_text = model in ("qwen3", "qwen3_4b", "umt5")
    if model == "umt5":
        patcher = host.ours("T5Loader", encoder_name="umt5.safetensors", type="wan", precision="keep").patcher
    elif is_text:
        sizes = {"vocabulary": 64, **(QWEN3_4B if model == "qwen3_4b" else {})}
        name = host.put("text_encoders", model, random_model("qwen3", **sizes), "model.")
        patcher = host.ours("Qwen3Loader", encoder_name=name, precision="keep").patcher
    elif model in FOREIGN:
        metadata = FOREIGN[model].metadata or None
        patcher = host.stock_model(host.put("diffusion_models", model, foreign_tensors(model), "", metadata))
    else:
        patcher = host.model(f"{model}.safetensors")
    table = (comfy.lora.model_lora_keys_clip if is_text else comfy.lora.model_lora_keys_unet)(patcher.model, {})
    live = read_live_shapes(patcher, "text_encoder" if is_text else "model")
    target, wrong, checked = target_in_graph(patcher, live, ()), [], 0
    for alias, place in table.items():
        key, offset, *_ = (place, None) if isinstance(place, str) else place
        if (name := key.removeprefix(live.prefix)) in target.shapes and not name.endswith(".bias"):
            rows = (offset[1], offset[1] + offset[2]) if offset else (0, (*target.shapes[name], 1)[0])
            wrapper, slot = target.find(alias) or ("", None)
            checked += 1
            if not (slot and (slot.weight, slot.start, slot.stop) == (name, *rows) and not is_doubtful(wrapper)):
                wrong.append(alias)
    assert (wrong, checked > 20) == ([], True)


def test_every_quantised_format_loads_and_samples_as_it_does_in_stock(host, narrow_adapter):
    import comfy.quant_ops

    model = read(host.base / "models/diffusion_models/anima_narrow.safetensors", "net.")
    layers = [name for name in main_layers("anima", **NARROW_ANIMA) if name.endswith("layer2.weight")]
    styles = {"float8_e4m3fn": "markers", "float8_e5m2": "e5m2"}
    for name in comfy.quant_ops.QUANT_ALGOS:
        tensors = in_style(model, layers, styles.get(name, name))[0]
        file = host.put("diffusion_models", "anima_quantised", tensors, "net.")
        ours = host.model(file)
        assert host.report["warnings"] == [], name
        assert relative_error(host.denoise(ours), host.denoise(host.stock_model(file))) < 1e-6, name
        saved = read(host.save(model=ours)[0], "net.")
        assert all(torch.equal(*(t[layer].view(torch.uint8) for t in (saved, tensors))) for layer in layers), name
        del ours
        host.reset()


@pytest.mark.parametrize("kind", ["OFT", "BOFT", "GLoRA", "set_weight"])
def test_adapters_that_need_the_weight_stay_beside_a_quantised_one(kind, host):
    parts = {
        "OFT": {".oft_blocks": (8, 8, 8), ".rescale": (64, 1)},
        "BOFT": {".oft_blocks": (2, 8, 8, 8)},
        "GLoRA": {".a1.weight": (64, 4), ".a2.weight": (4, 64), ".b1.weight": (64, 4), ".b2.weight": (4, 64)},
        "set_weight": {".set_weight": (64, 64)},
    }[kind]
    stack = host.stack(host.put("loras", "lora", tensors_of("lora_unet_blocks_0_self_attn_v_proj", parts)), 0.6)
    _, fp8 = host.save(model=host.model("anima.safetensors", "fp8_scaled"))
    applied = host.ours("ApplyLoras", model=host.model(fp8), lora_stack=stack)[0]
    assert "runtime LoRAs on 1 quantised layer" in host.report["text"]
    expected = host.sample(host.model(fp8, "fp32", lora_stack=stack))
    assert relative_error(host.sample(applied), expected) < 0.1 * relative_error(host.sample(host.model(fp8)), expected)
