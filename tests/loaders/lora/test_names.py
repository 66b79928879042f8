"""Each trainer's names: the right rows of the right weight move by the right amount, and nothing else does."""

import json

import pytest
import torch
from support.files import assert_same, with_kohya_lora
from support.merging import OLD_IN_40, merged
from support.random_models import main_layers, random_lora, random_model, write

from weightloom import Lora, WeightloomError, inspect

pytestmark = pytest.mark.usefixtures("small_chunks")

MODELS = {
    "anima": random_model("anima", vocabulary=16),
    "z_image": random_model("z_image"),
    "qwen3": random_model("qwen3", vocabulary=16),
    "t5": random_model("t5", vocabulary=16),
    "umt5": random_model("umt5"),
    "wan_animate_2": random_model("wan_animate_2"),
}
KOHYA, PEFT, NAMED = (
    ("lora_down.weight", "lora_up.weight"),
    ("lora_A.weight", "lora_B.weight"),
    ("lora_A.default.weight", "lora_B.default.weight"),
)
Q, QKV = "blocks.0.self_attn.q_proj", "layers.0.attention.qkv"
RANK, ALPHA = 16, 4

# The model, the LoRA's module, its tensors, where alpha is, the weight, and which third of it.
ROWS = [
    ("anima", "lora_unet_blocks_0_self_attn_q_proj", KOHYA, "tensor", Q, None),
    (
        "anima",
        "lora_unet_llm_adapter_blocks_0_cross_attn_o_proj",
        KOHYA,
        "tensor",
        "llm_adapter.blocks.0.cross_attn.o_proj",
        None,
    ),
    ("qwen3", "lora_te_layers_0_mlp_down_proj", KOHYA, "tensor", "layers.0.mlp.down_proj", None),
    ("anima", "diffusion_model.blocks.0.mlp.layer1", PEFT, "tensor", "blocks.0.mlp.layer1", None),
    (
        "qwen3",
        "text_encoders.qwen3_06b.transformer.model.layers.0.self_attn.q_proj",
        PEFT,
        "tensor",
        "layers.0.self_attn.q_proj",
        None,
    ),
    ("anima", "diffusion_model.blocks.0.adaln_modulation_mlp.1", PEFT, None, "blocks.0.adaln_modulation_mlp.1", None),
    ("anima", "net.blocks.0.self_attn.q_proj", PEFT, "tensor", Q, None),
    ("anima", "transformer.transformer_blocks.0.attn1.to_q", PEFT, None, Q, None),
    ("anima", "transformer.transformer_blocks.0.attn1.to_q", KOHYA, "tensor", Q, None),
    (
        "anima",
        "transformer.transformer_blocks.0.norm1.linear_1",
        PEFT,
        "transformer.",
        "blocks.0.adaln_modulation_self_attn.1",
        None,
    ),
    (
        "anima",
        "text_conditioner.blocks.0.cross_attn.q_proj",
        PEFT,
        "text_conditioner.",
        "llm_adapter.blocks.0.cross_attn.q_proj",
        None,
    ),
    ("qwen3", "text_encoder.layers.0.self_attn.k_proj", PEFT, "text_encoder.", "layers.0.self_attn.k_proj", None),
    ("anima", "blocks.0.self_attn.q_proj", NAMED, None, Q, None),
    (
        "anima",
        "transformer.core.transformer_blocks.0.attn2.to_out.0",
        PEFT,
        "transformer.",
        "blocks.0.cross_attn.output_proj",
        None,
    ),
    (
        "anima",
        "diffusion_model.core.transformer_blocks.0.attn2.to_out.0",
        PEFT,
        "tensor",
        "blocks.0.cross_attn.output_proj",
        None,
    ),
    ("anima", "base_model.model.transformer_blocks.0.attn1.to_q", PEFT, "config", Q, None),
    ("anima", "lora_unet_blocks_0_self_attn_q_proj", "lokr", "tensor", Q, None),
    ("anima", "lora_unet_blocks_0_self_attn_q_proj", "hada", "tensor", Q, None),
    ("anima", "lora_unet_blocks_0_self_attn_q_proj", "dora", "tensor", Q, None),
    ("anima", "lycoris_blocks_0_self_attn_q_proj", "lokr", "tensor", Q, None),
    ("z_image", "lora_unet_layers_0_attention_to_q", KOHYA, "tensor", QKV, 0),
    ("z_image", "lora_unet_layers_0_attention_to_out_0", KOHYA, "tensor", "layers.0.attention.out", None),
    ("z_image", "lora_unet_layers_0_feed_forward_w1", KOHYA, "tensor", "layers.0.feed_forward.w1", None),
    ("z_image", "lora_unet_layers_0_attention_qkv", KOHYA, "tensor", QKV, None),
    ("z_image", "diffusion_model.layers.0.attention.to_v", PEFT, None, QKV, 2),
    ("z_image", "diffusion_model.layers.0.attention.to_k", PEFT, "tensor", QKV, 1),
    ("z_image", "diffusion_model.layers.0.attention.qkv", PEFT, None, QKV, None),
    ("z_image", "layers.0.attention.to_q", NAMED, None, QKV, 0),
    ("z_image", "transformer.layers.0.attention.to_q", PEFT, "transformer.", QKV, 0),
    ("z_image", "base_model.model.layers.0.attention.to_q", PEFT, "config", QKV, 0),
    ("z_image", "lycoris_noise_refiner_0_attention_to_k", "hada", "tensor", "noise_refiner.0.attention.qkv", 1),
    # No trainer is known to write these.
    (
        "anima",
        "my-trainer/v2/_orig_mod/blocks/0/self_attn/q_proj",
        ("lora.down.weight", "lora.up.weight"),
        "tensor",
        Q,
        None,
    ),
    (
        "anima",
        "base_model.model.blocks.1.cross_attn.q_proj",
        PEFT,
        "config",
        "llm_adapter.blocks.1.cross_attn.q_proj",
        None,
    ),
    ("z_image", "unet.all_final_layer.2-1.linear", PEFT, None, "final_layer.linear", None),
    ("z_image", "layers.0.attention.to_v", "dora", "tensor", QKV, 2),
    (
        "t5",
        "lora_te3_encoder_block_1_layer_0_SelfAttention_q",
        KOHYA,
        "tensor",
        "encoder.block.1.layer.0.SelfAttention.q",
        None,
    ),
    ("umt5", "text_encoder.blocks.0.ffn.gate.0", PEFT, None, "encoder.block.0.layer.1.DenseReluDense.wi_0", None),
    ("wan_animate_2", "blocks.1.block.self_attn.q", PEFT, None, "blocks.1.self_attn.q", None),
    (
        "wan_animate_2",
        "transformer.blocks.1.cross_attn.add_k_proj",
        PEFT,
        "transformer.",
        "blocks.1.cross_attn.k_img",
        None,
    ),
]


@pytest.mark.parametrize(("family", "module", "kind", "alpha", "weight", "third"), ROWS, ids=[row[1] for row in ROWS])
def test_dialect(family, module, kind, alpha, weight, third, tmp_path):
    torch.manual_seed(0)
    expected = {name: tensor.float() for name, tensor in MODELS[family].items()}
    base = expected[f"{weight}.weight"] if third is None else expected[f"{weight}.weight"].chunk(3)[third]
    rows, columns = base.shape
    up, down, scale = torch.randn(rows, RANK), torch.randn(RANK, columns) / 10, ALPHA / RANK if alpha else 1
    if kind == "lokr":
        tensors = {"lokr_w1": torch.randn(4, 4), "lokr_w2_a": up[: rows // 4], "lokr_w2_b": down[:, : columns // 4]}
        change = scale * torch.kron(tensors["lokr_w1"], tensors["lokr_w2_a"] @ tensors["lokr_w2_b"])
    elif kind == "hada":
        tensors = {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up.flip(0), "hada_w2_b": down.flip(1)}
        change = scale * (up @ down) * (up.flip(0) @ down.flip(1))
    elif kind == "dora":
        tensors = {"lora_down.weight": down, "lora_up.weight": up, "dora_scale": torch.rand(rows, 1) + 0.5}
        direction = base + scale * up @ down
        change = tensors["dora_scale"] * direction / direction.norm(dim=1, keepdim=True) - base
    else:
        tensors, change = dict(zip(kind, (down, up), strict=True)), scale * up @ down
    base += -0.7 * change
    metadata = None
    if alpha == "tensor":
        tensors["alpha"] = torch.tensor(ALPHA)
    elif alpha == "config":
        (tmp_path / "adapter_config.json").write_text(
            json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}), "utf-8-sig"
        )
    elif alpha:
        metadata = {
            "lora_adapter_metadata": json.dumps(
                {f"{alpha}r": RANK, f"{alpha}lora_alpha": ALPHA, "x.r": 1, "x.lora_alpha": 9}
            )
        }
    path = write(tmp_path / "adapter_model.safetensors", tensors, f"{module}.", metadata)
    assert_same(merged(tmp_path, MODELS[family], Lora(path, -0.7))[0], expected, 1e-5)


@pytest.fixture
def apply(tmp_path):
    def run(lora, family="anima", model=None, metadata=None, **options):
        path = write(tmp_path / "lora.safetensors", lora, metadata=metadata)
        weights, run.report = merged(tmp_path, model or MODELS[family], Lora(path, **options))
        return weights

    return run


def test_full_diffs_of_weights_biases_and_norms(apply):
    names = {"cap_embedder.1.diff": "cap_embedder.1.weight", "cap_embedder.1.diff_b": "cap_embedder.1.bias"}
    names |= {
        "layers.1.attention.norm_q.diff": "layers.1.attention.q_norm.weight",
        "x_embedder.diff_b": "x_embedder.bias",
    }
    model = MODELS["z_image"]
    lora = {f"diffusion_model.{key}": torch.full(model[name].shape, 0.25) for key, name in names.items()}
    expected = model | {name: model[name].float() + 0.5 for name in names.values()}
    assert_same(apply(lora, "z_image", strength=2), expected, 1e-6)


def test_the_report_says_how_it_was_read(apply):
    lora = random_lora(main_layers("anima")) | random_lora(main_layers("qwen3"), "lora_te")
    apply(lora, metadata={"modelspec.trigger_phrase": "loomy style"})
    text = str(apply.report)
    assert "(LoRA, rank 4, native names under lora_unet, alpha from its .alpha tensors.)" in text
    assert "20 of 34 layers applied" in text
    assert "14 text-encoder layers, not applied here" in text
    assert "Trigger words of lora.safetensors: loomy style" in text
    assert "Change from lora.safetensors, by block: 0: " in text
    assert apply.report.warnings == []


def test_inspect_knows_loras(tmp_path):
    tags = {"ss_tag_frequency": json.dumps({"set": {"rare": 1, "loomy": 40}})}
    found = inspect(write(tmp_path / "a.safetensors", random_lora(main_layers("z_image")), metadata=tags))
    assert (found.family, found.problems, found.lora["for"], found.lora["modules"]) == ("lora", [], "Z-Image", 30)
    assert found.lora["trigger_words"].startswith("loomy, rare")


OLD_IN_52 = [block for block in range(52) if block % 4 != 3 or block > 47]


@pytest.mark.parametrize(
    ("blocks", "model_depth", "stated", "lands", "says"),
    [
        (range(28), 28, None, range(28), ""),
        (range(28), 40, None, OLD_IN_40, "remapped onto this model's 40"),
        (range(28), 52, None, [OLD_IN_52[block] for block in OLD_IN_40], "community reconstruction"),
        (range(40), 52, None, OLD_IN_52, "is for 40 blocks"),
        (OLD_IN_40, 40, None, OLD_IN_40, "not remapped"),
        (OLD_IN_40[:9], 40, None, OLD_IN_40[:9], "not remapped"),
        (range(10), 40, None, OLD_IN_40[:10], "judged by"),
        (range(10), 40, 40, range(10), "as you set"),
        (range(10), 40, "40", range(10), "as its header says"),
        (range(10), 52, "40", OLD_IN_52[:10], "as its header says"),
        (OLD_IN_40, 40, "28", OLD_IN_40, "says 28 blocks, but it uses block 39"),
        (range(10), 40, "36", range(10), "no block map leads"),
        (OLD_IN_40, 28, None, range(28), "remapped onto this model's 28"),
    ],
)
def test_anima_depths(blocks, model_depth, stated, lands, says, apply):
    model = random_model("anima", depth=model_depth, vocabulary=16, adapter_depth=3)

    def lora_for(indices):
        return random_lora(
            {f"blocks.{index}.mlp.layer1": (256, 64) for index in indices} | {"llm_adapter.blocks.2.mlp.0": (128, 32)}
        )

    options = {"metadata": {"ss_num_blocks": stated}} if isinstance(stated, str) else {"depth": stated}
    assert_same(apply(lora_for(blocks), model=model, **options), with_kohya_lora(model, lora_for(lands)), 1e-6)
    assert says in str(apply.report)


@pytest.mark.parametrize(
    "text",
    [
        "0-1=0.5, 2=0, llm_adapter=0",
        "\ufeffALL = .5\r\nblock 2: 0;LLM adapter=0,",
        "[0.5 0.5, 0]",
        "0\u20131\uff1d0.5\uff0c2=0\u3001llm_adapter=0 # note",
    ],
)
def test_block_weights(text, apply):
    model = random_model("anima", depth=3, vocabulary=16)
    lora = random_lora(
        main_layers("anima", depth=3) | ({"llm_adapter.blocks.0.mlp.0": (128, 32)} if "=" in text else {})
    )
    early = {
        name: tensor for name, tensor in lora.items() if name.startswith(("lora_unet_blocks_0", "lora_unet_blocks_1"))
    }
    assert_same(apply(lora, model=model, strength=0.8, block_weights=text), with_kohya_lora(model, early, 0.4), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0=1, 1=abc", "Part 2 .* '1=abc', needs a number"),
        ("0-1=0,5", "Part 2 .* '5', should look like"),
        ("0-9=1", "Part 1 .* has blocks 0-1"),
        ("1, 1, 0.5", "a list of 3 numbers, but this model has 2 blocks. Give 2"),
        ("1-0=1", "runs backwards"),
        ("0=nan", "needs a number"),
        ("adaptor=0", "'adaptor=0', names nothing .* llm_adapter"),
        ("0=1," * 3000, "limit of 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_block_weights_point_at_the_part(text, message, apply):
    with pytest.raises(WeightloomError, match=message):
        apply(random_lora(main_layers("anima")), block_weights=text)


GOOD = random_lora(main_layers("z_image"))
W1 = "lora_unet_layers_0_feed_forward_w1"


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (random_lora(main_layers("anima")), "is a LoRA for Anima"),
        (random_lora({"double_blocks.0.img_attn.qkv": (8, 8)}), "is a LoRA for Flux"),
        (random_lora(main_layers("z_image", width=128, mlp_width=8)), "another size of Z-Image"),
        (random_lora({"control_layers.0.attention.qkv": (768, 256)}), "is a LoRA for Z-Image ControlNet"),
        (random_lora({"nothing.known": (8, 8)}), "matches nothing"),
        (random_lora(main_layers("qwen3"), "lora_te"), "is a LoRA for Qwen3"),
        (GOOD | {f"{W1}.lora_up.weight": torch.ones(681, 4)}, f"{W1} has the wrong shape"),
        (GOOD | {f"{W1}.lora_up.weight": torch.ones(682, 5)}, f"{W1} has the wrong shape"),
        (GOOD | {f"{W1}.dora_scale": torch.ones(5)}, f"{W1} has the wrong shape"),
        ({k: v for k, v in GOOD.items() if k != f"{W1}.lora_up.weight"}, f"{W1} has lora_down but no lora_up"),
        (GOOD | {f"{W1}.lora_up.weight": torch.full((682, 4), torch.nan)}, f"NaN or infinity in {W1}"),
        (GOOD | {f"{W1}.alpha": torch.tensor(torch.inf)}, f"NaN or infinity in the alpha of {W1}"),
        (GOOD | random_lora({"layers.0.attention.to_k": (256, 256)}), "fused and split .*layers_0_attention_to_k"),
        (GOOD | {f"{W1}.oft_blocks": torch.ones(2, 2)}, f"mixes adapter types in {W1}"),
        (GOOD | {f"{W1}.lora_mid.weight": torch.ones(4, 5)}, "mid tensor that does not go with"),
        (GOOD | {f"{W1}.lora_E": torch.ones(4, 1)}, f"does not know: {W1}.lora_E. .* turn on allow_unmatched"),
        (GOOD | {f"{W1}.diff_b": torch.ones(682)}, "no place .* the bias of"),
        (GOOD | random_lora({"layers.9.attention.out": (256, 256)}), "1 layer with no place .*layers_9_attention_out"),
        (MODELS["anima"], "is a whole Anima model, not a LoRA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_loras(lora, message, apply):
    with pytest.raises(WeightloomError, match=f"lora.safetensors .*{message}"):
        apply(lora, "z_image")


def test_unmatched_modules_can_be_passed_over(apply):
    extra = random_lora({"layers.9.attention.out": (256, 256)})
    assert_same(apply(GOOD | extra, "z_image", allow_unmatched=True), with_kohya_lora(MODELS["z_image"], GOOD), 1e-6)
    assert "lora_unet_layers_9_attention_out" in apply.report.warnings[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 8, "lora_alpha": 8}, "its tensors have rank 4"),
        ({"r": 4, "lora_alpha": "much"}, "not a number"),
        ({"r": 4, "lora_alpha": 4, "peft_type": "ADALORA"}, "ADALORA is not a type"),
        ({"r": 4, "lora_alpha": 4, "init_lora_weights": "pissa"}, "pissa means"),
        ({"r": 4, "lora_alpha": 4, "init_lora_weights": "astra"}, "astra means"),
        ({"r": 4, "lora_alpha": 4, "fan_in_fan_out": True}, "stored transposed"),
    ],
)
def test_peft_configs_that_cannot_be_honoured(config, message, apply):
    with pytest.raises(WeightloomError, match=message):
        apply(
            {k: v for k, v in GOOD.items() if "alpha" not in k},
            "z_image",
            metadata={"lora_adapter_metadata": json.dumps(config)},
        )
