"""The demo, run as a newcomer runs it."""

import json
import os
import subprocess
import sys

from environment import ROOT
from support.files import metadata_of
from support.pictures import look_at, read_picture


def test_the_demo_draws_each_stage_and_leaves_an_fp8_model(tmp_path):
    folder = tmp_path / "demo é"
    command = [sys.executable, ROOT / "scripts/demo.py", "--folder", folder]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"WEIGHTLOOM_PREPARED": "1"}, check=False
    )
    assert result.returncode == 0, result.stderr
    styles = {"1": (False, False), "2": (True, False), "3": (True, True), "4": (True, True)}
    files = list(folder.glob("output/*.png"))
    assert len(files) == 12
    for file in files:
        subject, *style = look_at(read_picture(file))
        assert (subject.prompt in file.name, tuple(style)) == (True, styles[file.name[0]]), file.name
    assert (folder / "stages.png").is_file()
    (model,) = folder.glob("output/diffusion_models/*.safetensors")
    assert json.loads(metadata_of(model)["weightloom.recipe"])["precision"] == "fp8_scaled"
