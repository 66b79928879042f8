"""average, slerp, ties and dare, against float64 arithmetic and mergekit."""

import json
import subprocess
import sys

import pytest
import torch
from environment import oracles_apart
from support import oracles
from support.files import assert_same, read, with_kohya_lora
from support.quantised import FP8_SOURCES
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

pytestmark = pytest.mark.usefixtures("small_chunks")

BASE = random_model("z_image", depth=1, refiners=1, mlp_width=64, dtype=torch.float32)
SHARES = (1, 0.5, 2)


def tuned(seed, base=BASE, size=0.2):
    """Rows change by different amounts, so that q, k and v have different statistics."""
    generator = torch.Generator().manual_seed(seed)
    ramps = {name: torch.linspace(0.2, 2, len(t)).view(-1, *[1] * (t.ndim - 1)) for name, t in base.items()}
    return {
        n: t + size * t.abs().mean() * ramps[n] * torch.randn(t.shape, generator=generator) for n, t in base.items()
    }


MODELS = [tuned(seed) for seed in range(3)]


@pytest.fixture
def merge(tmp_path):
    def merged(models, base=None, **options):
        paths = [write(tmp_path / f"{index}.safetensors", model) for index, model in enumerate(models)]
        base = base and write(tmp_path / "base.safetensors", base)
        options = {"precision": "fp32", "prefix": "", "force": True} | options
        merged.report = weightloom.merge_many(paths, tmp_path / "out.safetensors", base=base, **options)
        return read(tmp_path / "out.safetensors")

    return merged


def by_layer(formula, *models):
    split = [oracles.z_image_in_diffusers(model) for model in models]
    return {name: formula(*(one[name] for one in split)) for name in split[0]}


def ties(base, *models):
    changes = torch.stack([(model.float() - base.float()).flatten() for model in models]).double()
    order = changes.abs().argsort(dim=1, descending=True, stable=True)[:, : int(0.3 * base.numel())]
    shares = torch.tensor(SHARES).double()[:, None]
    kept = torch.zeros_like(changes).scatter(1, order, changes.gather(1, order)) * shares
    agrees = kept.sign() == torch.where(kept.sum(dim=0) >= 0, 1, -1)
    return base + ((kept * agrees).sum(dim=0) / (shares * agrees).sum(dim=0)).nan_to_num(0).view(base.shape)


def slerp(a, b):
    cosine = torch.cosine_similarity(a.double().flatten(), b.double().flatten(), dim=0)
    angle = cosine.acos()
    return a.lerp(b, 0.75) if cosine > 0.9995 else ((0.25 * angle).sin() * a + (0.75 * angle).sin() * b) / angle.sin()


def test_average_with_block_ratios_mixed_inputs_and_a_lora(merge, tmp_path):
    layers = main_layers("z_image", depth=1, refiners=1, mlp_width=64)
    quantised, _, values = FP8_SOURCES["markers"](MODELS[1], layers)
    lora = random_lora(layers)
    inputs = [MODELS[0], quantised, oracles.z_image_in_diffusers(MODELS[2])]
    found = merge(inputs, weights="1; 0.5 2", block_ratios="0.25", loras=[write(tmp_path / "lora.safetensors", lora)])
    mean = {name: (MODELS[0][name] + 0.5 * values[name] + 2 * MODELS[2][name]) / 3.5 for name in BASE}
    mean |= {name: MODELS[0][name].double().lerp(mean[name], 0.25) for name in BASE if name.startswith("layers.")}
    assert_same(found, with_kohya_lora(mean, lora), 1e-6)

    def distance(index, name="noise_refiner.0.attention.out.weight"):
        return float((mean[name] - MODELS[index][name])[:8].norm())

    charts = [dict(zip(chart.blocks, chart.change, strict=True)) for chart in merge.report.charts[:3]]
    assert charts[0]["noise_refiner"] / charts[2]["noise_refiner"] == pytest.approx(distance(0) / distance(2), rel=0.1)
    assert merge.report.warnings == []


@pytest.mark.parametrize("kind", ["float32", "bf16, with many equal changes", "mostly unchanged"])
def test_ties(kind, merge):
    base, *models = ({n: t.bfloat16() if "bf16" in kind else t for n, t in one.items()} for one in (BASE, *MODELS))
    if kind == "mostly unchanged":
        models[0] = {
            name: torch.where(tensor > tensor.abs().mean() * 2, tensor, base[name])
            for name, tensor in models[0].items()
        }
    found = merge(models, base, method="ties", weights=SHARES, density=0.3)
    assert_same(oracles.z_image_in_diffusers(found), by_layer(ties, base, *models), 1e-6)


@pytest.mark.parametrize("size", [0.01, 0.8])
def test_slerp(size, merge):
    models = BASE, tuned(1, size=size)
    found = merge(models, method="slerp", weights=(1, 3))
    assert_same(oracles.z_image_in_diffusers(found), by_layer(slerp, *models), 1e-5)


def test_dare_keeps_its_share_and_gives_the_same_bytes_whatever_the_chunks(merge, monkeypatch):
    options = {"method": "dare", "density": 0.25, "seed": 7, "weights": (1, 3)}
    found, name = merge(MODELS[:2], BASE, **options), "layers.0.attention.qkv.weight"
    first, second = ((model[name].double() - BASE[name]) * share for model, share in zip(MODELS, (1, 3), strict=False))
    choices = torch.stack([0 * first, first, second, first + second])
    error, chosen = (choices - (found[name].double() - BASE[name])).abs().min(dim=0)
    assert error.max() < 1e-6
    assert (chosen.flatten().bincount() / chosen.numel()).tolist() == pytest.approx(
        [9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=0.005
    )
    monkeypatch.setattr("weightloom.loaders.core.weights.CHUNK_ELEMENTS", 7777)
    assert_same(merge(MODELS[:2], BASE, **options), found)
    assert not torch.equal(merge(MODELS[:2], BASE, **options | {"seed": 8})[name], found[name])


IN_MERGEKIT = """
import sys
sys.path.insert(0, sys.argv[1])
from mergekit.scripts.merge_raw_pytorch import main
for config in sys.argv[2:]:
    main([config, config + ".out"], standalone_mode=False)
"""


@pytest.mark.slow
def test_ties_and_slerp_equal_mergekits_on_a_model_of_no_known_family(merge, tmp_path):
    base = {"stack.0.layer.weight": torch.randn(300, 200), "stack.0.layer.bias": torch.randn(300)}
    models = [tuned(seed, base) for seed in range(3)]
    ours = {"ties": merge(models, base, method="ties", weights=SHARES, density=0.3)}
    ours["slerp"] = merge(models[:2], method="slerp", weights=(1, 3))
    entries = [{"model": str(tmp_path / f"{n}.safetensors"), "parameters": {"weight": w}} for n, w in enumerate(SHARES)]
    configs = {
        "ties": {"base_model": str(tmp_path / "base.safetensors"), "models": entries, "parameters": {"density": 0.3}},
        "slerp": {
            "base_model": entries[0]["model"],
            "models": [{"model": e["model"]} for e in entries[:2]],
            "parameters": {"t": 0.75},
        },
    }
    for method, config in configs.items():
        (tmp_path / method).write_text(json.dumps(config | {"merge_method": method}))
    subprocess.run([sys.executable, "-c", IN_MERGEKIT, oracles_apart(), *(tmp_path / m for m in configs)], check=True)
    for method, found in ours.items():
        assert_same(found, read(next(tmp_path.glob(f"{method}.out/*.safetensors"))), 1e-5)


@pytest.mark.parametrize("fp8_depth", [28, 40])
def test_depths_merge_and_keep_gives_the_deeper_ones_precision_throughout(fp8_depth, merge, tmp_path):
    models = {depth: random_model("anima", depth=depth, vocabulary=8, seed=depth) for depth in (28, 40)}
    models[fp8_depth], _, _ = FP8_SOURCES["markers"](models[fp8_depth], main_layers("anima", depth=fp8_depth))
    found = merge([models[28], models[40], models[40]], precision="keep", block_ratios="0=0")
    weightloom.merge(
        tmp_path / "0.safetensors", tmp_path / "1.safetensors", out=tmp_path / "two.safetensors", block_ratios="0=0"
    )
    for saved in (found, read(tmp_path / "two.safetensors", "net.")):
        assert {saved[name].dtype for name in main_layers("anima", depth=40)} == {
            torch.bfloat16 if fp8_depth == 28 else torch.float8_e4m3fn
        }
    if fp8_depth == 28:
        assert torch.equal(found["blocks.2.mlp.layer1.weight"], models[40]["blocks.2.mlp.layer1.weight"])
    warnings = str(merge.report.warnings)
    assert "(input 2) and 2.safetensors (input 3) look the same" in warnings and "not trained from one base" in warnings


def test_the_node_samples_what_it_saves_which_is_what_the_command_writes(host, tmp_path):
    names = [host.put("diffusion_models", f"z_image{n}", model) for n, model in enumerate((BASE, *MODELS))]
    base, *models = (host.model(name) for name in names)
    sockets = dict(zip(("model10", "model2", "model0"), reversed(models), strict=True))
    merged = host.ours("MergeMany", models=sockets, method="ties", weights="1, 0.5, 2", base_model=base, density=0.3)
    assert len(host.report["charts"]) == 4
    path, name = host.save(model=merged)
    assert torch.equal(host.sample(merged), host.sample(host.ours("ZImageLoader", model_name=name, precision="keep")))
    files = [str(host.base / "models/diffusion_models" / name) for name in names]
    arguments = ["--method", "ties", "--weights", "1,.5,2", "--density", "0.3", "-o", str(tmp_path / "o.safetensors")]
    assert run(["merge", *files[1:], "--base", files[0], *arguments]) == 0
    assert_same(read(tmp_path / "o.safetensors"), read(path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "1, 2"}, "3 models but 2 weights"),
        ({"weights": "1, two, 3"}, "not all numbers"),
        ({"weights": (1, -1, 0)}, "add up to 0"),
        ({"method": "slerp"}, "2.safetensors would be ignored"),
        ({"method": "ties"}, "needs the model that the others were trained from"),
        ({"base": BASE}, "uses no base"),
        ({"method": "dare", "base": BASE, "density": 0}, "density is not above 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(options, message, merge):
    with pytest.raises(WeightloomError, match=message):
        merge(MODELS, **options)
