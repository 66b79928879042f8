"""The demo, run as a newcomer runs it."""

import json
import os
import subprocess
import sys

import pytest
from environment import ROOT
from support.files import metadata_of
from support.pictures import look_at, read_picture


@pytest.mark.comfyui
def test_the_demo_compares_merges_and_leaves_an_fp8_model(tmp_path):
    folder = tmp_path / "demo é"
    command = [sys.executable, ROOT / "scripts/demo.py", "--folder", folder]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"WEIGHTLOOM_PREPARED": "1"}, check=False
    )
    assert result.returncode == 0, result.stderr
    merges = [look_at(read_picture(file)) for file in sorted(folder.glob("output/merges_*.png"))]
    corners = [merges[index] for index in (0, 4, 5, 9)]
    assert {seen.subject.prompt for seen in corners} == {"a red circle on white"}
    assert [seen[1:] for seen in corners] == [(False, False), (False, True), (True, False), (True, True)]

    saved = [look_at(read_picture(file)) for file in sorted(folder.glob("output/saved_*.png"))]
    prompts = ["a red circle on white", "a yellow triangle on black", "a blue square on white"]
    assert [seen.subject.prompt for seen in saved] == prompts * 2
    assert [seen[1:] for seen in saved] == [(False, False)] * 3 + [(True, True)] * 3
    assert (folder / "merges.png").is_file() and (folder / "saved.png").is_file()
    (model,) = folder.glob("output/diffusion_models/*.safetensors")
    assert json.loads(metadata_of(model)["weightloom.recipe"])["precision"] == "fp8_scaled"
