"""LoRA files as trainers and extractors really write them. Plain arithmetic says what is right."""

import json

import pytest
import torch
from support.files import assert_same, with_kohya_lora
from support.merging import merged
from support.random_models import random_lora, random_model, write

import weightloom
from weightloom import Lora, WeightloomError

ANIMA, Z_IMAGE = random_model("anima", vocabulary=16, dtype=torch.float32), random_model("z_image", depth=1)
Q = "blocks.1.self_attn.q_proj"
UP, DOWN, W1, W2 = (
    torch.randn(shape, generator=torch.Generator().manual_seed(seed)).half()
    for seed, shape in enumerate([(64, 4), (4, 64), (8, 8), (8, 8)])
)
PRODUCT = UP.float() @ DOWN.float()


def pair(module, names=("lora_A", "lora_B")):
    return {f"{module}.{names[0]}.weight": DOWN.clone(), f"{module}.{names[1]}.weight": UP.clone()}


@pytest.fixture
def apply(tmp_path):
    def run(lora, metadata=None, model=ANIMA, name="lora", **options):
        path = write(tmp_path / f"{name}.safetensors", lora, metadata=metadata)
        weights, run.report = merged(tmp_path, model, Lora(path, **options))
        return weights

    return run


def assert_change(weights, change):
    assert_same(weights, ANIMA | {f"{Q}.weight": ANIMA[f"{Q}.weight"] + change}, 1e-4)


def header(rank, alpha, **arguments):
    return {"ss_network_dim": str(rank), "ss_network_alpha": str(alpha), "ss_network_args": json.dumps(arguments)}


@pytest.mark.parametrize(
    ("alpha", "metadata", "scale", "says"),
    [
        (torch.tensor(torch.inf).half(), None, 1, "scale 1 assumed"),
        (torch.tensor(1.0), None, 1, "scale 1 assumed"),
        (torch.tensor(100_000).half(), header(100_000, 1), 1, "as LyCORIS"),
        (torch.tensor(100_000).bfloat16(), header(100_000, 100_000), 1, "as LyCORIS"),
        (torch.tensor(9_999_999_999.0).half(), header(9_999_999_999, 9_999_999_999), 1, "as LyCORIS"),
        (torch.tensor(32.0), header(32, 1), 1, "as LyCORIS"),
        (torch.tensor(1.0), header(32, 1.0, algo="lokr"), 1 / 32, "from its header"),
        (torch.tensor(12.8).bfloat16(), header(32, 12.8), 0.4, "from its header"),
        (torch.tensor(64.0), {"lycoris_config": '{"linear_dim": 16, "rs_lora": true}'}, 4, "rs_lora"),
        (torch.tensor(1.0), header("Dynamic", "Dynamic"), 1, "scale 1 assumed"),
    ],
)
def test_a_lokr_of_two_full_factors(alpha, metadata, scale, says, apply):
    weights = apply({f"{Q}.lokr_w1": W1, f"{Q}.lokr_w2": W2, f"{Q}.alpha": alpha}, metadata)
    assert_change(weights, scale * torch.kron(W1.float(), W2.float()))
    assert says in str(apply.report)


RSLORA = {"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 3, "use_rslora": True})}


@pytest.mark.parametrize(
    ("lora", "metadata", "scale"),
    [
        (pair(Q, ("lora_down", "lora_up")), header(4, 1), 0.25),
        (pair(Q, ("lora_down", "lora_up")), header(8, 1), 1),  # it has been resized since
        (pair(Q), header(4, 1), 1),  # a converter has folded the alpha in
        (pair(Q) | {f"{Q}.alpha": torch.tensor(2)}, header(4, 1), 0.5),
        (pair(Q) | {f"{Q}.alpha": torch.tensor(3)}, header(4, 3, rs_lora=True), 1.5),
        (pair(Q) | {f"{Q}.alpha": torch.tensor(3)}, RSLORA, 1.5),
        (pair(Q) | {f"{Q}.alpha": torch.tensor(6)}, RSLORA, 1.5),
    ],
)
def test_what_a_header_says_of_a_plain_lora(lora, metadata, scale, apply):
    assert_change(apply(lora, metadata), scale * PRODUCT)


@pytest.mark.parametrize(
    ("lora", "source"),
    [
        (pair(Q, ("lora_down", "lora_up")), "its header"),
        (pair(Q), "its rank"),
        (pair(Q) | {f"{Q}.alpha": torch.tensor(2)}, ".alpha tensors"),
    ],
)
def test_inspect_names_the_alpha_that_is_used(lora, source, tmp_path):
    path = write(tmp_path / "lora.safetensors", lora, metadata=header(4, 1))
    assert weightloom.inspect(path).lora["alpha_from"] == source


PEFT = f"base_model.model.{Q}"
CONFIG = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]}


@pytest.mark.parametrize(
    ("name", "module", "config", "scale"),
    [
        ("adapter_model", PEFT, CONFIG, 3),
        ("renamed", PEFT, CONFIG, 3),
        ("renamed", PEFT, CONFIG | {"target_modules": r".*\.[qk]_proj"}, 3),
        ("renamed", PEFT, CONFIG | {"target_modules": r".*\.layer2"}, 1),
        ("renamed", PEFT, CONFIG | {"target_modules": ["proj"]}, 1),
        ("renamed", PEFT, CONFIG | {"r": 8}, 1),
        ("renamed", PEFT, "{ cut short", 1),
        ("adapter_model", PEFT, CONFIG | {"target_modules": ["layer2"]}, 1),
        ("other", f"diffusion_model.{Q}", CONFIG, 1),
        ("other", f"diffusion_model.{Q}", CONFIG | {"peft_type": "ADALORA"}, 1),
    ],
)
def test_a_config_applies_only_to_the_file_that_it_describes(name, module, config, scale, apply, tmp_path):
    (tmp_path / "adapter_config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    assert_change(apply(pair(module), name=name), scale * PRODUCT)
    assert bool(apply.report.warnings) == (module == PEFT and scale == 1)
    weightloom.repack([tmp_path / f"{name}.safetensors"], repacked := tmp_path / "elsewhere/lora.safetensors")
    assert_change(merged(tmp_path, ANIMA, repacked)[0], scale * PRODUCT)


def test_a_config_that_has_its_own_file_beside_it_leaves_the_neighbours_alone(apply, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "adapter_model.safetensors").touch()
    assert_change(apply(pair(PEFT)), PRODUCT)


@pytest.mark.parametrize(
    "module",
    [
        f"vace_{Q}",
        f"extra_{Q}",
        f"diffusion_model.vace_{Q}",
        f"diffusion_model.second_stack.{Q}",
        f"anima_v2_connector.{Q}",
        f"controlnet.transformer.{Q}",
        "lora_unet_side_blocks_1_self_attn_q_proj",
    ],
)
def test_a_module_of_a_part_that_the_model_lacks_is_unmatched(module, apply):
    with pytest.raises(WeightloomError, match=r"lora.safetensors matches nothing"):
        apply(pair(module))
    with pytest.raises(WeightloomError, match="1 layer with no place"):
        apply(pair(module) | pair(f"diffusion_model.{Q}"))
    assert_change(apply(pair(module) | pair(f"diffusion_model.{Q}"), allow_unmatched=True), PRODUCT)


def test_an_unknown_prefix_is_a_wrapper_only_around_the_whole_file(apply):
    assert_change(apply(pair(f"acme.{Q}")), PRODUCT)
    assert "has acme before every name" in apply.report.warnings[0]
    with pytest.raises(WeightloomError, match=f"no place .*acme.{Q}"):
        apply(pair(f"acme.{Q}") | pair("blocks.0.self_attn.q_proj"))


def test_ai_toolkits_dora(apply):
    direction, lengths = ANIMA[f"{Q}.weight"] + PRODUCT, torch.linspace(0.5, 2, 64)
    expected = lengths[:, None] * direction / direction.norm(dim=1, keepdim=True)
    assert_change(apply(pair(Q) | {f"{Q}.magnitude": lengths}), expected - ANIMA[f"{Q}.weight"])


def test_junk_and_bundled_embeddings_are_left_out(apply):
    lora = random_lora({"layers.0.attention.out": (256, 256)})
    more = {"diffusion_model.norm_final.diff": torch.full((256,), torch.nan)}
    more |= {f"bundle_emb.style{number}.qwen3_4b": torch.ones(2, 8) for number in range(20)}
    assert_same(apply(lora | more, model=Z_IMAGE), with_kohya_lora(Z_IMAGE, lora), 1e-6)
    assert "norm_final" in " ".join(apply.report.notes) and "bundled embeddings" in apply.report.warnings[0]


def test_a_layer_with_an_unknown_tensor_is_left_out_whole_when_that_is_allowed(apply):
    other = pair("blocks.0.self_attn.q_proj") | {"blocks.0.self_attn.q_proj.lora_E": torch.ones(4, 1)}
    assert_change(apply(pair(Q) | other, allow_unmatched=True), PRODUCT)
    assert "lora_E" in apply.report.warnings[0]


@pytest.mark.parametrize("parts", ["qkv", "k"])
def test_fused_and_split_entries_that_agree_are_applied_once(parts, apply):
    split = random_lora({f"layers.0.attention.to_{part}": (256, 256) for part in "qkv"})
    ups, downs = ([t for name, t in split.items() if f"lora_{side}" in name] for side in ("up", "down"))
    fused = {"lora_B.weight": torch.block_diag(*ups) / 2, "lora_A.weight": torch.cat(downs)}
    lora = {f"diffusion_model.layers.0.attention.qkv.{role}": tensor for role, tensor in fused.items()}
    lora |= {name: tensor for name, tensor in split.items() if name.partition(".")[0][-1] in parts}
    name = "layers.0.attention.qkv.weight"
    expected = Z_IMAGE[name].float() + fused["lora_B.weight"].float() @ fused["lora_A.weight"].float()
    assert_same(apply(lora, model=Z_IMAGE), Z_IMAGE | {name: expected}, 1e-6)
    assert "They agree, so each was applied once" in str(apply.report)
    lora["lora_unet_layers_0_attention_to_k.alpha"] = torch.tensor(3.0)
    with pytest.raises(WeightloomError, match=r"fused and split .* and they differ"):
        apply(lora, model=Z_IMAGE)
