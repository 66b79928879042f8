"""A missing requirement gives one message, with the command to run."""

import re
import subprocess
import sys

import pytest
from comfy_server import serve
from environment import ROOT, copy_pack
from playwright.sync_api import expect
from support.browser import chromium
from support.random_models import random_model, write

from weightloom.loaders.core.requirements import REQUIREMENTS, MissingRequirementError, requirements_named

# Runs the program in its arguments as if a package were not installed.
WITHOUT = """
import runpy, sys
sys.modules[{!r}] = None
del sys.argv[0]
sys.path.insert(0, sys.argv[0].removesuffix("main.py"))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_every_requirement_is_known():
    assert list(REQUIREMENTS.values()) == re.findall(r"(?m)^\w+", (ROOT / "requirements.txt").read_text("utf-8"))


def test_another_missing_module_is_not_blamed_on_the_install():
    with pytest.raises(ModuleNotFoundError), requirements_named():
        import no_such_module  # noqa: F401


def test_on_windows_a_quoted_python_is_for_command_prompt(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(sys, "executable", r"C:\Users\Jo Ann\python.exe")
    with pytest.raises(MissingRequirementError) as refusal, requirements_named():
        raise ModuleNotFoundError(name="blake3")
    assert r'run this in Command Prompt: "C:\Users\Jo Ann\python.exe" ' in str(refusal.value)


@pytest.mark.parametrize("module", ["blake3", "gguf", "filelock"])
def test_the_command_says_what_to_run(module, tmp_path):
    source = write(tmp_path / "a.safetensors", random_model("qwen3", vocabulary=64), "model.")
    command = [sys.executable, "-s", "-c", WITHOUT.format(module), ROOT, "convert", source, "-o", tmp_path / "b.gguf"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [source])
    assert f"package {module}," in line
    assert line.replace('"', "").endswith(f"{sys.executable} -s -m pip install -r {ROOT / 'requirements.txt'}")


@pytest.mark.comfyui
def test_the_browser_says_why_there_are_no_nodes(tmp_path):
    base = tmp_path / "My ComfyUI"
    copy_pack(pack := base / "custom_nodes/weightloom")
    (launcher := tmp_path / "without.py").write_text(WITHOUT.format("blake3"))
    with serve(base, launcher=launcher) as server, chromium() as browser:
        page = browser.new_page()
        page.route(re.compile(f"^(?!{re.escape(server.url)})"), lambda route: route.abort())
        page.goto(server.url)
        message = page.get_by_text("Weightloom needs the Python package blake3")
        expect(message).to_contain_text(f'-r "{pack / "requirements.txt"}"', timeout=120_000)
        assert server.log.read_text("utf-8").count("Weightloom needs") == 1
