"""What Apply LoRAs says of a stack. The judge of an overlap is the dense changes."""

import re
import shutil

import pytest
import torch
from support.files import relative_error, with_kohya_lora
from support.gpu_graphs import adapters_for
from support.loras import apply, stack_of
from support.random_models import main_layers, random_lora, random_model

from weightloom.loaders.lora import overlap

INK = {"name": "z_image.safetensors", "strength": 0.5}
LAYERS = main_layers("z_image")


def repeats(host):
    return [warning for warning in host.report["warnings"] if "add up" in warning]


@pytest.fixture
def copy(host):
    (host.base / "models/loras/scratch").mkdir(exist_ok=True)
    shutil.copy(host.base / "models/loras" / INK["name"], host.base / "models/loras/scratch/copy.safetensors")
    return {"name": "scratch/copy.safetensors"}


def test_a_lora_that_the_model_has_already_is_named_with_where_it_came_from(host, copy):
    bare = host.model("z_image.safetensors")
    baked = host.model("z_image.safetensors", "int8", lora_stack=stack_of(host, INK))
    other = host.model("z_image_b.safetensors")
    holders = {
        "its loader or a merge, as z_image.safetensors at 0.5": baked,
        "its loader or a merge,": host.ours("Merge", model_a=other, model_b=baked, method="blend", ratio=0.5),
        "an earlier node, as z_image.safetensors at 0.5": apply(host, bare, INK),
        "another LoRA node": host.stock("LoraLoaderModelOnly", model=bare, lora_name=INK["name"], strength_model=1),
    }
    unrelated = {"name": host.put("loras", "unrelated", random_lora(LAYERS, seed=7))}
    holders["the file that it was loaded from"] = host.model(
        host.save(model=baked, filename_prefix="scratch/z_image")[1]
    )
    for source, model in holders.items():
        apply(host, model, copy, unrelated)
        (warning,) = repeats(host)
        assert warning.startswith(f"The model has copy.safetensors already, from {source}")
    apply(host, host.ours("Merge", model_a=other, model_b=bare, model_c=baked, method="add_difference", ratio=1), copy)
    assert repeats(host) == []


def test_other_steps_blocks_or_regions_are_no_repeat(host):
    bare = host.model("z_image.safetensors")
    for first, second, count in (
        ({"end": 0.5}, {"start": 0.5}, 0),
        ({"end": 0.5}, {"start": 0.4}, 1),
        ({"block_weights": "all=0, attention=1"}, {"block_weights": "attention=0"}, 0),
        ({"block_weights": "all=0, 0=1"}, {}, 1),
    ):
        apply(host, apply(host, bare, INK | first), INK | second)
        assert len(repeats(host)) == count
    prompt = host.noise_and_prompt(bare, 32)[1]
    chain = {"model": bare, "positive": prompt, "negative": prompt}
    for place in ("left half", "right half"):
        outputs = host.ours("Region", lora_stack=stack_of(host, INK), place=place, feather=0, **chain)
        chain = dict(zip(chain, outputs, strict=False))
        assert repeats(host) == []
    apply(host, chain["model"], INK)
    assert len(repeats(host)) == 1


def test_a_rewritten_copy_is_nearly_the_same_and_loras_that_only_started_alike_are_not(host):
    bare = host.model("z_image.safetensors")
    _, shrunk = host.save("SaveLora", lora_stack=stack_of(host, INK), rank=0)
    apply(host, bare, INK, {"name": shrunk})
    assert "is nearly the same LoRA as z_image.safetensors" in repeats(host)[0]
    rows = []
    for trained in list(LAYERS)[:2]:
        tensors, module = random_lora(LAYERS), trained.removesuffix(".weight").replace(".", "_")
        untrained = {key: one * 0 for key, one in tensors.items() if "lora_up" in key and module not in key}
        rows.append({"name": host.put("loras", module, tensors | untrained)})
    apply(host, bare, *rows)
    assert repeats(host) == []


def dense_change(base, lora, strength):
    changed = with_kohya_lora(base, lora, strength)
    return torch.cat([(changed[name] - base[name]).flatten() for name in LAYERS])


def test_overlaps_and_the_total_are_the_dense_changes_and_a_new_strength_computes_none_again(host, monkeypatch):
    base, model = random_model("z_image"), host.model("z_image.safetensors")
    one, other = random_lora(LAYERS, seed=1), random_lora(LAYERS, seed=2)
    mixed = {key: one[key] if "down" in key else one[key].lerp(other[key], 0.6) for key in one}
    files = {"one": one, "other": other, "mixed": mixed}
    rows = [{"name": host.put("loras", name, tensors)} for name, tensors in files.items()]
    for strengths in ((1, 0.5, 0.8), (1, 2, -0.3)):
        apply(host, model, *(row | {"strength": strength} for row, strength in zip(rows, strengths, strict=True)))
        changes = {name: dense_change(base, files[name], at) for name, at in zip(files, strengths, strict=True)}
        found = re.findall(r"(\w+)\.safetensors and (\w+)\.safetensors (-?\d\.\d\d)", host.report["text"])
        assert len(found) == 3 and abs(float(found[0][2])) > 0.4 and repeats(host) == []
        for a, b, stated in found:
            assert float(stated) == pytest.approx(float(torch.cosine_similarity(changes[a], changes[b], 0)), abs=0.02)
        total = sum(changes.values()).norm() / torch.cat([base[name].double().flatten() for name in LAYERS]).norm()
        stated = float(re.search(r"Together they change their layers by ([0-9.]+)%", host.report["text"])[1])
        assert stated == pytest.approx(100 * float(total), rel=0.05)
        monkeypatch.setattr(overlap, "_sampled_change", None)


@pytest.mark.parametrize("kind", ["LoKr", "LoHa", "OFT"])
def test_other_types_overlap_their_plain_form_or_say_that_it_is_not_known(kind, host):
    name, model = "layers.0.attention.out.weight", host.model("z_image.safetensors")
    factors = adapters_for(*LAYERS[name], torch.Generator().manual_seed(3))[kind]
    row = {"name": host.put("loras", kind, {name.removesuffix("weight") + role: one for role, one in factors.items()})}
    _, plain = host.save("SaveLora", lora_stack=stack_of(host, row), base_model=model, rank=0)
    apply(host, model, row, {"name": plain})
    assert ("is not known" if kind == "OFT" else ".safetensors 1.00.") in host.report["text"]
    apply(host, apply(host, model, row), row)
    assert len(repeats(host)) == 1


def test_the_stacks_strength_multiplies_each_loras(host):
    model, rows = host.model("z_image.safetensors", "fp32"), (INK, {"name": INK["name"], "end": 0.5})
    halved = host.sample(apply(host, model, *(row | {"strength": row.get("strength", 1) / 2} for row in rows)))
    assert torch.equal(host.sample(apply(host, model, *rows, strength=0.5)), halved)
    assert relative_error(host.sample(apply(host, model, *rows)), halved) > 1e-3
    assert torch.equal(host.sample(apply(host, model, *rows, strength=0)), host.sample(model))
