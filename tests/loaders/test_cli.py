"""The command line, and that the core needs no ComfyUI."""

import json
import os
import subprocess
import sys

import pytest
from environment import copy_pack
from support.files import assert_same, read, with_kohya_lora
from support.random_models import main_layers, random_lora, random_model, write

from weightloom.loaders.cli import run

ANIMA = random_model("anima", vocabulary=16)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "模型.safetensors", ANIMA, "net.", {"note": "\x1b[2Jhello"})


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment, check=False
    )


def test_convert_merge_repack_and_verify(tmp_path, capsys):
    first, second = (random_lora(main_layers("anima"), seed=seed) for seed in (1, 2))
    write(tmp_path / "a=b.safetensors", first)
    write(tmp_path / "b c.safetensors", second)
    loras = ["--lora", f"{tmp_path / 'a=b.safetensors'}:-0.5", "--lora", "b c.safetensors", "--block-weights", "all=2"]
    assert run(["convert", "模型.safetensors", "-o", "out.safetensors", "--precision", "fp32", *loras]) == 0
    expected = with_kohya_lora(with_kohya_lora(ANIMA, first, -0.5), second, 2)
    assert_same(read("out.safetensors", "net."), expected, 1e-6)
    assert run(["merge", "out.safetensors", "模型.safetensors", "-o", "mix.safetensors", "--ratio", "0.25"]) == 0
    assert_same(
        read("mix.safetensors", "net."), {n: t.lerp(ANIMA[n].double(), 0.25) for n, t in expected.items()}, 1e-6
    )
    assert run(["repack", "x=out.safetensors:bf16", "a=b.safetensors", "-o", "all.safetensors"]) == 0
    assert read("all.safetensors").keys() == first.keys() | {f"x.net.{name}" for name in ANIMA}
    assert run(["verify", "mix.safetensors"]) == 0
    assert capsys.readouterr().err == ""


def test_inspect_json(capsys):
    assert run(["inspect", "模型.safetensors", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    parameters = sum(tensor.numel() for tensor in ANIMA.values())
    assert (
        found.items() >= {"family": "anima", "layout": "native", "precision": "bf16", "parameters": parameters}.items()
    )
    assert (found["problems"], found["goes_with"]["text_encoder"]) == ([], "Qwen3-0.6B")


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "absent.safetensors"],
        ["convert", "模型.safetensors", "-o", "模型.safetensors", "--force"],
        ["convert", "模型.safetensors", "-o", "out.txt"],
        ["convert", "模型.safetensors", "-o", "模型.safetensors/out.safetensors"],
        ["convert", "模型.safetensors", "-o", "out.safetensors", "--device", "abacus"],
        ["verify", "模型.safetensors"],
    ],
)
def test_a_refusal_is_one_line_and_exit_1(arguments, capsys):
    assert run(arguments) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("arguments", [[], ["convert", "a"], ["convert", "a", "-o", "b", "--block-weights", "0=1"]])
def test_wrong_usage_is_exit_2(arguments):
    with pytest.raises(SystemExit) as caught:
        run(arguments)
    assert caught.value.code == 2


def test_run_as_a_folder_inspect_imports_no_torch_and_prints_text_safely(tmp_path):
    copy_pack(tmp_path / "custom_nodes/ComfyUI-Weightloom.1")
    result = python(
        "-X", "importtime", "custom_nodes/ComfyUI-Weightloom.1", "inspect", "模型.safetensors", PYTHONIOENCODING="ascii"
    )
    assert result.returncode == 0
    assert "2 blocks" in result.stdout
    assert "\\x1b[2Jhello" in result.stdout
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "weightloom" in imported
    assert not imported & {"torch", "numpy", "comfy", "huggingface_hub"}


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    import pty

    copy_pack(tmp_path / "weightloom")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "weightloom", "convert", "模型.safetensors", "-o", "out.safetensors"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"})
    os.close(theirs)
    assert b"B/s" in os.read(ours, 4096)
    os.close(ours)
