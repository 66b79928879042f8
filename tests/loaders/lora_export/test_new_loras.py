"""Save LoRA and Extract LoRA. The stock node, diffusers and torch's full SVD say what is right."""

import json
import math

import diffusers
import pytest
import torch
from support import oracles
from support.files import assert_same, metadata_of, read, relative_error, with_kohya_lora
from support.foreign_models import block_weights, foreign_tensors
from support.merging import OLD_IN_40, merged
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import Lora, WeightloomError
from weightloom.loaders.cli import run
from weightloom.loaders.lora_export import rank_allocation

pytestmark = pytest.mark.usefixtures("small_chunks")

ANIMA = random_model("anima", dtype=torch.float32)
Z_IMAGE = random_model("z_image", dtype=torch.float32, depth=1)
Q, MLP = "blocks.0.self_attn.q_proj", "blocks.1.mlp.layer1"


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))) / 8


def products(path):
    """Each module's change, by plain arithmetic."""
    tensors = {name.removeprefix("diffusion_model."): tensor.double() for name, tensor in read(path).items()}
    return {
        name.removesuffix(".lora_A.weight"): tensors[name.replace("lora_A", "lora_B")].flatten(1) @ down.flatten(1)
        for name, down in tensors.items()
        if "lora_A" in name
    }


def best_error(change, rank):
    return float(torch.linalg.svdvals(change.double())[rank:].norm())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new.safetensors"


@pytest.fixture
def file(tmp_path):
    return lambda name, tensors, **metadata: write(tmp_path / f"{name}.safetensors", tensors, "", metadata or None)


def stack_for(family, file):
    """Two dialects, with an alpha that only the header has, and layers that only one of them changes."""
    config = json.dumps({"transformer.r": 4, "transformer.lora_alpha": 12})
    model, first = (ANIMA, main_layers("anima")) if family == "anima" else (Z_IMAGE, main_layers("z_image", depth=1))
    peft = (
        {"transformer_blocks.0.attn1.to_q": (64, 64)} if family == "anima" else {"layers.0.attention.to_k": (256, 256)}
    )
    peft |= {"proj_out": (64, 64)} if family == "anima" else {"all_final_layer.2-1.linear": (64, 256)}
    first |= {"llm_adapter.blocks.0.mlp.0": (128, 32)} if family == "anima" else {}
    second = {f"transformer.{name}.lora_A.weight": noise(4, columns) for name, (_, columns) in peft.items()}
    second |= {f"transformer.{name}.lora_B.weight": noise(rows, 4) for name, (rows, _) in peft.items()}
    paths = file("first", random_lora(first)), file("second", second, lora_adapter_metadata=config)
    return model, [Lora(paths[0], 0.7, block_weights="0=0.3"), Lora(paths[1], -1.3)]


@pytest.mark.parametrize("names", ["comfyui", "diffusers"])
@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_the_stock_node_and_diffusers_apply_it_as_we_would_the_stack(family, names, host, file, out, tmp_path):
    model, stack = stack_for(family, file)
    expected, _ = merged(tmp_path, model, *stack)
    report = weightloom.save_lora(stack, out, names=names)
    assert ("keeps 100.0%" in report.summary, len(report.warnings)) == (True, 1)  # that the first had kohya's names
    assert "intact" in weightloom.verify(out).summary

    base, lora = host.model(host.put("diffusion_models", family, model), "fp32"), host.put("loras", "new", read(out))
    in_stock = host.weights(host.stock("LoraLoaderModelOnly", model=base, lora_name=lora, strength_model=1))
    stock_applies_none = "ComfyUI's own LoRA nodes and sd-scripts apply none of it" in str(report)
    assert stock_applies_none == ((family, names) == ("anima", "diffusers"))
    assert_same(in_stock, model if stock_applies_none else expected, 1e-6)

    with torch.inference_mode(False):
        if family == "anima":
            modules = [oracles.anima_transformer(), oracles.anima_conditioner()]
            before, after = oracles.anima_in_diffusers(model), oracles.anima_in_diffusers(expected)
        else:
            modules = [oracles.z_image_transformer(layers=1)]
            wide = {n: t for n, t in random_model("z_image", time_width=1024, depth=1).items() if "t_embedder" in n}
            before, after = ([oracles.z_image_in_diffusers(one | wide)] for one in (model, expected))
        parts = dict(zip(("transformer", "text_conditioner"), map(oracles.filled, modules, before), strict=False))
        loader = (
            diffusers.loaders.AnimaLoraLoaderMixin if family == "anima" else diffusers.loaders.ZImageLoraLoaderMixin
        )
        pipeline = type("Pipeline", (loader,), parts | {"components": parts, "hf_device_map": None})()
        pipeline.load_lora_weights(str(out))
        for module, weights in zip(modules, after, strict=True):
            module.fuse_lora()
            module.unload_lora()
            assert_same(module.state_dict(), weights, 1e-5)


KINDS = {
    "LoHa": {"hada_w1_a": (256, 2), "hada_w1_b": (2, 64), "hada_w2_a": (256, 3), "hada_w2_b": (3, 64)},
    "LoKr": {"lokr_w1": (4, 4), "lokr_w2_a": (64, 2), "lokr_w2_b": (2, 16)},
    "LoKr of two products": {"lokr_w1_a": (4, 2), "lokr_w1_b": (2, 4), "lokr_w2_a": (64, 2), "lokr_w2_b": (2, 16)},
    "full LoKr": {"lokr_w1": (4, 4), "lokr_w2": (64, 16)},
    "diff": {"diff": (256, 64)},
    "DoRA": {"lora_up.weight": (256, 4), "lora_down.weight": (4, 64), "dora_scale": (256, 1)},
    "OFT": {"oft_blocks": (32, 8, 8)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_is_factorised(kind, file, out, tmp_path):
    odd = file("odd", {f"{MLP}.{role}": noise(*shape, seed=len(role)) for role, shape in KINDS[kind].items()})
    stack = [file("plain", random_lora({MLP: (256, 64)})), (odd, 0.5)]
    change = merged(tmp_path, ANIMA, *stack)[0][f"{MLP}.weight"] - ANIMA[f"{MLP}.weight"]
    options = {"force": True}
    if kind in ("DoRA", "OFT"):
        with pytest.raises(WeightloomError, match=rf"odd\.safetensors is {kind}.* base_model \(--model\)"):
            weightloom.save_lora(stack, out)
        options["model"] = file("base", ANIMA)
    weightloom.save_lora(stack, out, **options)
    assert relative_error(products(out)[MLP], change) < 1e-5
    weightloom.save_lora(stack, out, rank=3, **options)
    assert (products(out)[MLP] - change).norm() < 1.001 * best_error(change, 3)


def test_numbered_layers_of_one_block_keep_their_own_shapes_at_an_unpublished_size(file, out):
    layers = {"blocks.0.adaln_modulation_mlp.1": (8, 64), "blocks.0.adaln_modulation_mlp.2": (192, 8)}
    weightloom.save_lora([file("lora", random_lora(layers))], out)
    assert {name: change.shape for name, change in products(out).items()} == layers


def test_resizing_forms_no_dense_matrix(file, out, monkeypatch):
    monkeypatch.delattr(rank_allocation.Fitter, "_dense")
    lora = random_lora({MLP: (256, 64)}, rank=16)
    report = weightloom.save_lora([file("lora", lora)], out, rank=2)
    change = with_kohya_lora(ANIMA, lora)[f"{MLP}.weight"] - ANIMA[f"{MLP}.weight"]
    assert (products(out)[MLP] - change).norm() < 1.001 * best_error(change, 2)
    kept = 1 - (best_error(change, 2) / change.norm()) ** 2
    assert report.charts[0].change == [pytest.approx(float(kept), rel=1e-3)]
    assert f"keeps only {kept:.0%}" in report.warnings[-1]


def test_a_size_limit_is_spent_where_it_removes_the_most_error(file, out):
    layers = main_layers("anima")
    lora = random_lora(layers, rank=24, size=0.01) | random_lora({MLP: (256, 64)}, rank=48, size=1)
    report = weightloom.save_lora([file("lora", lora)], out, max_size="60 kB")
    assert 58_000 < out.stat().st_size <= 60_000
    changes = {name: with_kohya_lora(ANIMA, lora)[name] - ANIMA[name] for name in layers}
    offers = [(float(s) ** 2, 2 * sum(c.shape)) for c in changes.values() for s in torch.linalg.svdvals(c)]
    room, best = sum(tensor.nbytes for tensor in read(out).values()), 0.0
    for gain, cost in sorted(offers, key=lambda offer: -offer[0] / offer[1]):
        room -= cost
        best += gain * (room < 0)
    found = products(out)
    error = sum(float((found.get(name.removesuffix(".weight"), 0) - c).square().sum()) for name, c in changes.items())
    assert math.sqrt(error / best) < 1.02
    assert len(read(out)[f"diffusion_model.{MLP}.lora_A.weight"]) == 48 and "Ranks by block" in str(report)
    with pytest.raises(WeightloomError, match="leaves no room"):
        weightloom.save_lora([file("lora", lora)], out, max_size=500, force=True)


def test_depths_text_encoders_licences_and_trigger_words_come_along(host, file, out):
    text = random_lora(main_layers("qwen3"), "lora_te")
    shallow = file("shallow", random_lora({"blocks.2.mlp.layer1": (256, 64)}) | text, license="A", trigger_words="ink")
    deep = file(
        "deep",
        random_lora({"blocks.4.mlp.layer1": (256, 64)}),
        ss_num_blocks="40",
        license="B",
        activation_text="ink, wash",
    )
    weightloom.save_lora([Lora(shallow, 1, 0.5), deep], out)
    assert {name for name in products(out) if "text" not in name} == {"blocks.3.mlp.layer1", "blocks.4.mlp.layer1"}
    metadata = metadata_of(out)
    assert [metadata[key] for key in ("ss_num_blocks", "license", "modelspec.trigger_phrase")] == [
        "40",
        "A; B",
        "ink, wash",
    ]
    assert [entry["source"] for entry in json.loads(metadata["weightloom.recipe"])["stack"]] == [
        shallow.name,
        deep.name,
    ]

    clip = host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="keep")
    stock = (
        host.stock(
            "LoraLoader",
            model=None,
            clip=clip,
            lora_name=host.put("loras", name, lora),
            strength_model=0,
            strength_clip=strength,
        )[1]
        for name, lora, strength in (("new", read(out), 1), ("old", text, 0.5))
    )
    ours, theirs = (host.encode(one)[0] for one in stock)
    assert relative_error(ours, theirs) < 0.1 * relative_error(host.encode(clip)[0], theirs)


def test_another_family_takes_its_models_names_and_keeps_an_unknown_encoders_names(host):
    name = host.put("diffusion_models", "unet", tensors := foreign_tensors("unet", dtype=torch.float32))
    clip = random_lora({"text_model.encoder.layers.0.mlp.fc1": (8, 8)}, "lora_te")
    lora = host.put("loras", "lora", random_lora(block_weights(tensors)) | clip)
    base = host.stock_model(name)
    path, saved = host.save("SaveLora", lora_stack=host.stack(lora, 0.6), rank=0, base_model=base)
    assert "lora_te_text_model_encoder_layers_0_mlp_fc1" in products(path)
    ours, theirs = (
        host.weights(host.stock("LoraLoaderModelOnly", model=base, lora_name=name, strength_model=strength))
        for name, strength in ((saved, 1), (lora, 0.6))
    )
    assert_same(ours, theirs, 1e-6)


@pytest.mark.parametrize("decay", [0, 0.5, 1.5])
def test_the_randomised_svd_is_within_2_percent_of_a_full_one_and_repeats(decay, file, out):
    left, right = torch.linalg.qr(noise(900, 500)).Q, torch.linalg.qr(noise(500, 500)).Q
    change = noise(900, 500) if decay == 0 else left * torch.arange(1, 501) ** -decay @ right
    base = {"stack.0.layer.weight": noise(900, 500, seed=1)}
    files = file("tuned", {name: tensor + change for name, tensor in base.items()}), file("base", base)
    weightloom.extract_lora(*files, out, rank=16)
    assert (products(out)["stack.0.layer"] - change).norm() < 1.005 * best_error(change, 16)
    content = out.read_bytes()
    weightloom.extract_lora(*files, out, rank=16, force=True)
    assert out.read_bytes() == content


def test_extraction_across_layouts_and_precisions_with_diffs(host, file, out):
    lora = random_lora({"layers.0.attention.qkv": (768, 256), "x_embedder": (256, 64)})
    base = {name: tensor.bfloat16() for name, tensor in Z_IMAGE.items()}
    tuned = {name: tensor.float() for name, tensor in with_kohya_lora(base, lora).items()}
    tuned |= {name: tuned[name] + 0.1 for name in ("layers.0.attention.q_norm.weight", "x_embedder.bias")}
    unrounded = {name: tensor for name, tensor in Z_IMAGE.items() if "refiner" in name}
    files = file("tuned", oracles.z_image_in_diffusers(tuned | unrounded)), file("base", base)
    report = weightloom.extract_lora(*files, out)
    assert (len(read(out)), "rank 4 " in report.summary, report.warnings) == (10, True, [])
    model, lora = host.model(host.put("diffusion_models", "z_image", base), "fp32"), host.put("loras", "new", read(out))
    assert_same(
        host.weights(host.stock("LoraLoaderModelOnly", model=model, lora_name=lora, strength_model=1)), tuned, 1e-4
    )
    assert run(["extract", *map(str, files), "-o", str(out), "--force", "--no-diffs", "--rank", "2"]) == 0
    assert {tuple(tensor.shape) for tensor in read(out).values()} == {(2, 256), (256, 2), (2, 64)}


@pytest.mark.parametrize("depths", [(28, 40), (40, 28)])
def test_extraction_lands_on_the_bases_blocks(depths, file, out):
    deep = random_model("anima", depth=40, vocabulary=16)
    shallow = {name: tensor for name, tensor in deep.items() if not name.startswith("blocks.")}
    for new, block in enumerate(OLD_IN_40):
        shallow |= {n.replace(str(block), str(new), 1): t for n, t in deep.items() if n.startswith(f"blocks.{block}.")}
    models, changed = {28: shallow, 40: deep}, {28: "blocks.2.mlp.layer1", 40: "blocks.3.mlp.layer1"}
    tuned = models[depths[0]] | {f"{changed[depths[0]]}.weight": noise(256, 64)}
    report = weightloom.extract_lora(file("tuned", tuned), file("base", models[depths[1]]), out, rank=0)
    assert (list(products(out)), metadata_of(out)["ss_num_blocks"]) == ([changed[depths[1]]], str(depths[1]))
    assert ("cannot hold the 12 blocks" in str(report.warnings)) == (depths[0] == 40)


def test_a_merge_and_a_text_encoder_become_a_lora_in_the_graph(host):
    a, b = host.model("anima.safetensors", "fp8_scaled"), host.model("anima_b.safetensors")
    clip = host.ours("Qwen3Loader", encoder_name="qwen3_small.safetensors", precision="keep")
    applied, tuned_clip = host.ours("ApplyLoras", model=a, clip=clip, lora_stack=host.stack("anima.safetensors"))
    merge = host.ours("Merge", model_a=applied, model_b=b, method="blend", ratio=0.1)
    expected = read(host.save(model=merge, precision="fp32")[0], "net.")
    path, name = host.save("ExtractLora", model=merge, base_model=a, clip=tuned_clip, base_clip=clip, rank=0)
    assert (path.parents[1].name, metadata_of(path)["modelspec.trigger_phrase"]) == ("loras", "loomy")
    assert sum(module.startswith("text_encoders.qwen3_06b.") for module in products(path)) == 14
    base = host.model("anima.safetensors", "fp32")
    assert_same(
        host.weights(host.stock("LoraLoaderModelOnly", model=base, lora_name=name, strength_model=1)), expected, 1e-5
    )


def test_quantisation_noise_is_named_unless_both_share_it(file, out, tmp_path):
    base, fp8 = file("base", ANIMA), tmp_path / "fp8.safetensors"
    weightloom.convert(
        base, fp8, precision="fp8_scaled", loras=[file("l", random_lora(main_layers("anima"), size=0.01))]
    )
    assert "mostly the rounding noise" in weightloom.extract_lora(fp8, base, out).warnings[0]
    weightloom.convert(
        base, fp8, precision="fp8_scaled", loras=[file("l", random_lora(main_layers("anima")))], force=True
    )
    assert weightloom.extract_lora(fp8, base, out, force=True).warnings == []


@pytest.mark.parametrize(
    ("tuned", "options", "message"),
    [
        (ANIMA, {}, "have the same weights"),
        ({name: tensor.bfloat16() for name, tensor in ANIMA.items()}, {}, "apart from any rounding"),
        (Z_IMAGE, {}, "is Anima and tuned.safetensors is Z-Image, which cannot be compared"),
        (ANIMA | {f"{Q}.weight": torch.full((64, 64), torch.nan)}, {}, f"{Q}.weight has NaN"),
        (ANIMA | {"t_embedding_norm.weight": torch.zeros(64)}, {"diffs": False}, "diffs are off"),
        (ANIMA, {"rank": -1}, "rank is not a whole number"),
        (ANIMA, {"max_size": "big"}, "not a size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_leave_nothing(tuned, options, message, file, out):
    with pytest.raises(WeightloomError, match=message):
        weightloom.extract_lora(file("tuned", tuned), file("base", ANIMA), out, **options)
    assert sorted(path.stem for path in out.parent.iterdir()) == ["base", "tuned"]


def test_the_command_never_replaces_an_input_or_mixes_families(file, out, capsys):
    anima, z_image = (file(family, random_lora(main_layers(family))) for family in ("anima", "z_image"))
    assert run(["lora", f"{anima}:0.5", "--block-weights", "0=0", "--lora", str(anima), "-o", str(out)]) == 0
    ranks = {name.split(".")[2]: len(tensor) for name, tensor in read(out).items() if "lora_A" in name}
    assert ranks == {"0": 4, "1": 8}
    for arguments, message in (
        ([anima, "-o", anima, "--force"], "one of this job's inputs"),
        ([anima, z_image, "-o", out, "--force"], "z_image.safetensors is a LoRA for Z-Image"),
        ([f"{anima}:0", "-o", out, "--force"], "change nothing"),
    ):
        assert run(["lora", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err


def test_a_gpu_that_runs_out_of_memory_hands_over_to_the_cpu(file, out, monkeypatch):
    def fit(fitter, change, rank, on_the_cpu=rank_allocation.Fitter._fit):
        if fitter.device.type != "cpu":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return on_the_cpu(fitter, change, rank)

    monkeypatch.setattr(rank_allocation.Fitter, "_fit", fit)
    monkeypatch.setattr("weightloom.loaders.sinks.options._check_device", str)
    report = weightloom.save_lora([file("lora", random_lora({MLP: (256, 64)}))], out, rank=4, device="cuda")
    assert "keeps 100.0%" in report.summary and "cuda ran out of memory" in str(report)
