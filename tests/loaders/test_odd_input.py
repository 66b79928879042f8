"""Input that nobody means gets one sentence, and an option takes effect or is reported."""

import json
import math

import pytest
import torch
from support.files import assert_same, metadata_of, read, with_kohya_lora
from support.random_models import random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

ANIMA = random_model("anima", vocabulary=16)
MLP = "blocks.0.mlp.layer1.weight"
LORA = random_lora({MLP: ANIMA[MLP].shape})
CONVERT = ["convert", "a.safetensors", "-o", "out.safetensors", "--precision", "fp32"]
MERGE = ["merge", "a.safetensors", "a.safetensors", "-o", "out.safetensors"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.safetensors", ANIMA)
    write(tmp_path / "l.safetensors", LORA)


def refusal(arguments, capsys):
    assert run(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 500
    return line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([*CONVERT, "--lora", "l.safetensors:1e39"], "limit of ±1,000,000"),
        ([*CONVERT, "--lora", "l.safetensors", "--block-weights", "0=1e39"], "limit of ±1,000,000"),
        ([*MERGE, "--method", "dare", "--base", "a.safetensors", "--density", "1e-40"], "would keep nothing"),
        ([*MERGE, "--ratio", "1e39"], "limit of ±1,000,000"),
        ([*MERGE, "--block-ratios", "0=-1e39"], "limit of ±1,000,000"),
        ([*MERGE, "--block-ratios", "9" * 5000 + "=1"], "names nothing"),
        ([*MERGE, "--block-ratios", "0=1_0"], "needs a number"),
        ([*CONVERT, *["--lora", "l.safetensors"] * 500], "limit of 400"),
        ([*CONVERT, "--lora", "l.safetensors", "--lora-depth", "1e30"], "limit of 1,000 blocks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbers_past_a_limit(arguments, words, capsys):
    assert words in refusal(arguments, capsys)


@pytest.mark.parametrize("text", ["1_0", "nan", "0,8", "0x1"])
def test_what_is_not_a_number_is_not_one_anywhere(text, capsys):
    for arguments in ([*CONVERT, "--lora", f"l.safetensors:{text}"], [*MERGE, "--ratio", text]):
        with pytest.raises(SystemExit, match="2"):
            run(arguments)
        assert text in capsys.readouterr().err.splitlines()[-1]


def test_full_width_digits_are_a_number_everywhere(tmp_path):
    eight = "\uff10\uff0e\uff18"
    assert run([*CONVERT, "--lora", f"l.safetensors:\u2212{eight}", "--block-weights", f"0={eight}"]) == 0
    assert_same(read("out.safetensors", "net."), with_kohya_lora(ANIMA, LORA, -0.64), 1e-6)
    assert run([*MERGE, "--force", "--ratio", eight]) == 0
    assert json.loads(metadata_of("out.safetensors")["weightloom.recipe"])["model"]["ratio"] == 0.8


def test_as_many_loras_as_the_limit_allows():
    weightloom.convert("a.safetensors", "out.safetensors", loras=[("l.safetensors", 0.0025)] * 400, precision="fp32")
    assert_same(read("out.safetensors", "net."), with_kohya_lora(ANIMA, LORA), 1e-4)


def peft_lora(tmp_path, **config):
    down, up, _ = LORA.values()
    module = "base_model.model.blocks.0.mlp.layer1"
    fields = {"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 2} | config)}
    return write(
        tmp_path / "l.safetensors", {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, "", fields
    )


def test_a_pattern_that_would_backtrack_for_hours_simply_does_not_match(tmp_path):
    peft_lora(tmp_path, alpha_pattern={"(.*.*)*x": 100})
    assert run([*CONVERT, "--lora", "l.safetensors"]) == 0
    assert_same(read("out.safetensors", "net."), with_kohya_lora(ANIMA, LORA), 1e-6)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"alpha_pattern": {r"(.|.|..?|\w|[a-z.])*(?<=x)\1": 1}}, "takes too long"),
        ({"alpha_pattern": {"((x{999}){999}){999}": 1}}, "takes too long"),
        ({"lora_alpha": 1e39}, "over 1e+12"),
        ({"lora_alpha": "1_0"}, "not a number"),
    ],
)
def test_odd_peft_settings(config, words, tmp_path, capsys):
    peft_lora(tmp_path, **config)
    assert words in refusal([*CONVERT, "--lora", "l.safetensors"], capsys)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("x_" * 20_000, "limit of 1,000"),
        (f"blocks_{'9' * 5000}_mlp_layer1", "limit of 1,000"),
        (f"blocks_{'9' * 30}_mlp_layer1", "no place"),
    ],
    ids=["long", "5,000 digits", "30 digits"],
)
def test_odd_tensor_names(module, words, tmp_path, capsys):
    write(tmp_path / "a.safetensors", random_model("anima", depth=28, vocabulary=16))
    write(tmp_path / "l.safetensors", LORA | random_lora({module: (256, 64)}))
    assert words in refusal([*CONVERT, "--lora", "l.safetensors"], capsys)


def test_a_recipe_nested_600_deep_is_one_warning(tmp_path, capsys):
    write(tmp_path / "a.safetensors", ANIMA, metadata={"weightloom.recipe": '{"a":' * 600 + "1" + "}" * 600})
    assert run(["inspect", "a.safetensors", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["recipe"], "limit of 250 levels" in found["warnings"][0]) == (None, True)
    assert run(CONVERT) == 0


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta tensor"),
        (torch.ones(2, dtype=torch.complex128), "complex128"),
    ],
)
def test_odd_tensors_in_a_pickle(tensor, words, capsys):
    torch.save({"fine": torch.ones(2), "odd": tensor}, "a.pt")
    assert words in refusal(["repack", "a.pt", "-o", "out.safetensors"], capsys)


def test_a_name_cannot_forge_a_line(tmp_path, capsys):
    forged = "x\nSaved out.safetensors \u2028\x1b[2K\rverified"
    write(tmp_path / "l.safetensors", LORA | {forged: torch.ones(1)})
    assert "x\\nSaved" in refusal([*CONVERT, "--lora", "l.safetensors"], capsys)
    write(tmp_path / "l.safetensors", LORA, metadata={"trigger": forged, forged: "v"})
    report = weightloom.convert("a.safetensors", "out.safetensors", loras=["l.safetensors"])
    for one in (report, weightloom.inspect("l.safetensors").as_report()):
        lines = [*str(one).split("\n"), *one.as_dict()["notes"], *one.as_dict()["warnings"]]
        assert all(line.isprintable() for line in lines)
        assert any("x\\nSaved" in line for line in lines)


def test_a_cast_leaves_a_masks_minus_infinity_alone(tmp_path):
    mask = torch.full((3, 3), -math.inf).triu(1)
    weightloom.repack([write(tmp_path / "m.safetensors", {"mask": mask})], "out.safetensors", precision="fp16")
    assert torch.equal(read("out.safetensors")["mask"], mask.half())
    with pytest.raises(WeightloomError, match="overflows fp16"):
        weightloom.repack([write(tmp_path / "m.safetensors", {"mask": mask + 1e6})], "b.safetensors", precision="fp16")


@pytest.mark.parametrize("selector", ["0.mlp", "blocks.0.mlp", "0.mlp.*"])
def test_a_numbered_selector_means_a_main_block(selector, tmp_path):
    other = random_model("anima", seed=1, vocabulary=16)
    write(tmp_path / "b.safetensors", other)
    weightloom.merge("a.safetensors", "b.safetensors", out="out.safetensors", ratio=0, block_ratios=f"{selector}=1")
    assert_same(
        read("out.safetensors", "net."), ANIMA | {n: t for n, t in other.items() if n.startswith("blocks.0.mlp")}
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep_layers": "0"}, "keep_layers does nothing with precision keep"),
        ({"convrot": True}, "convrot does nothing with precision keep"),
        ({"precision": "fp8_scaled", "convrot": True}, "convrot does nothing with precision fp8_scaled"),
        ({"precision": "int8", "convrot": True}, "convrot does nothing for 18 layers"),
    ],
)
def test_an_option_that_does_nothing_is_reported(options, words):
    (warning,) = weightloom.convert("a.safetensors", "out.safetensors", **options).warnings
    assert words in warning


def test_keeping_layers_that_are_quantised_already_is_reported():
    weightloom.convert("a.safetensors", "fp8.safetensors", precision="fp8_scaled")
    report = weightloom.convert("fp8.safetensors", "out.safetensors", precision="fp8_scaled", keep_layers="0")
    assert "10 layers that fp8.safetensors has only in quantised form" in report.warnings[0]
