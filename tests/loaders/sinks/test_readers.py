"""A save says which programs read its file, and the manual says the same."""

import pytest
from environment import ROOT
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom.loaders.sinks.readers import TABLE


def test_the_manual_has_the_codes_table():
    rows = [f"| {row.file} | {row.read_by()} | {row.wrong} | {row.refused} |" for row in TABLE]
    table = "\n".join(rows).replace("  ", " ")
    assert table in (ROOT / "docs/saving.md").read_text("utf-8"), table


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("a.safetensors", {}, "read by ComfyUI, sd-scripts"),
        ("a.safetensors", {"precision": "fp8_scaled"}, "InvokeAI and stable-diffusion.cpp load it without its scales"),
        ("a.safetensors", {"precision": "int8", "convrot": True}, "InvokeAI makes wrong pictures"),
        ("a.safetensors", {"precision": "int8"}, "It is read by ComfyUI.\n"),
        ("a.gguf", {"precision": "bf16"}, "read by ComfyUI-GGUF"),
        ("a", {"layout": "diffusers"}, "read by diffusers"),
    ],
)
def test_a_models_report_says_who_reads_it(name, options, said, tmp_path):
    source = write(tmp_path / "source.safetensors", random_model("z_image", depth=1))
    assert said in str(weightloom.convert(source, tmp_path / name, **options)) + "\n"


def test_a_kept_fp8_file_is_as_dangerous_as_a_new_one(tmp_path):
    source = write(tmp_path / "source.safetensors", random_model("anima", vocabulary=16))
    weightloom.convert(source, tmp_path / "fp8.safetensors", precision="fp8_scaled")
    assert "without its scales" in str(weightloom.convert(tmp_path / "fp8.safetensors", tmp_path / "kept.safetensors"))


@pytest.mark.parametrize(
    ("names", "said"),
    [("comfyui", "musubi-tuner apply none of it"), ("kohya", "own LoRA nodes leave out its attention layers")],
)
def test_a_loras_report_says_who_reads_it(names, said, tmp_path):
    source = write(tmp_path / "source.safetensors", random_lora(main_layers("z_image")))
    assert said in str(weightloom.save_lora([source], tmp_path / "new.safetensors", names=names).notes)
