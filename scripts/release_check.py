"""Install the committed pack in each way that users do, and run the main job on it. Slow: run it before a release.

Arguments choose among the routes: git_url, wheel, packed_zip, manager, windows and frontend.
"""

from __future__ import annotations

import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from comfy_server import serve
from environment import ROOT, comfyui_path, enter, python_in, run
from wine import windows_python
from workflows import as_prompt, example, lora_rows

_FILE_TESTS = [
    "tests/loaders/files",
    "tests/loaders/jobs/test_edit.py",
    "tests/loaders/jobs/test_repack.py",
    "tests/loaders/jobs/test_verify.py",
    "tests/loaders/jobs/test_whole_folders.py",
    "tests/loaders/lora_export",
    "tests/loaders/quant/test_gguf.py",
    "tests/loaders/recipe",
    "tests/loaders/sinks",
    "tests/loaders/test_cli.py",
    "tests/loaders/test_odd_input.py",
]
_TORCH = "import torch; print(torch.__version__, torch.__file__)"


def _environment(folder: Path, *packages: str | Path) -> Path:
    """A throwaway one that sees the host's packages, so pip finds torch installed, as it would for a user."""
    venv.create(folder, with_pip=True)
    python = python_in(folder)
    own = _output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(own, "host.pth").write_text("\n".join(site.getsitepackages()), "utf-8")
    run(python, "-m", "pip", "install", "-q", *packages)
    return python


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=tempfile.gettempdir()).stdout.strip()


def _write_models(models: Path) -> None:
    from support.random_models import main_layers, random_lora, random_model, write

    write(models / "diffusion_models/anima.safetensors", random_model("anima"), "net.")
    write(models / "text_encoders/qwen3.safetensors", random_model("qwen3"), "model.")
    write(models / "vae/vae.safetensors", random_model("wan2.1_vae"))
    write(models / "loras/lora.safetensors", random_lora(main_layers("anima")))


def _passed(route: str, python: Path, saved: Path, *command: str | Path) -> None:
    assert "fp8_scaled" in _output(*command, "inspect", saved)
    assert "intact" in _output(*command, "verify", saved)
    assert _output(python, "-c", _TORCH) == _output(sys.executable, "-c", _TORCH), "the host's torch was changed"
    print(f"passed: {route}", flush=True)


def _run_in_comfyui(route: str, base: Path, python: Path, host: Path | None = None) -> None:
    _write_models(base / "models")
    names = {"model_name": "anima", "encoder_name": "qwen3", "vae_name": "vae"}
    changes = {key: f"{name}.safetensors" for key, name in names.items()} | {"width": 64, "height": 64, "steps": 2}
    changes |= {"loras": lora_rows("lora.safetensors"), "WeightloomSaveModel.precision": "fp8_scaled"}
    changes |= {"save_when": "every run"}
    with serve(base, python=python, host=host) as server:
        schemas = server.request("/object_info")
        server.run(as_prompt(example("Anima with LoRAs", schemas, changes), schemas))
    assert list(base.glob("output/*.png"))
    pack = next(base.glob("custom_nodes/*/loaders")).parent
    _passed(route, python, next(base.glob("output/diffusion_models/*.safetensors")), python, pack)


def manager(folder: Path, repository: Path) -> None:
    host, original = folder / "ComfyUI", comfyui_path()
    users_own = ("custom_nodes", "models", "output", "user")
    shutil.copytree(original, host, ignore=lambda parent, names: users_own if Path(parent) == original else ())
    python = _environment(folder / "venv", "comfyui-manager==4.2.2")
    (host / "custom_nodes").mkdir()
    (host / "user/__manager").mkdir(parents=True)
    (host / "user/__manager/config.ini").write_text("[default]\nnetwork_mode = offline\n")
    os.environ["COMFYUI_PATH"] = str(host)
    url = repository.as_uri().replace("file://", "file://localhost")
    run(python, "-m", "cm_cli", "install", url, "--mode", "cache", "--exit-on-fail", cwd=host)
    _run_in_comfyui("ComfyUI-Manager, from a git URL", host, python, host)


def packed_zip(folder: Path, repository: Path) -> None:
    tools = _environment(folder / "tools", "comfy-cli")
    run("git", "clone", "-q", repository, clone := folder / "clone")
    os.environ["DO_NOT_TRACK"] = "1"
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # it runs ruff
    for action in ("validate", "pack"):
        run(tools, "-m", "comfy_cli", "--skip-prompt", "--no-enable-telemetry", "node", action, cwd=clone)
    with zipfile.ZipFile(clone / "node.zip") as archive:
        assert not [name for name in archive.namelist() if name.startswith(("scripts/", "tests/"))]
        archive.extractall(pack := folder / "base/custom_nodes/weightloom")
    _run_in_comfyui(
        "the registry's zip", folder / "base", _environment(folder / "venv", "-r", pack / "requirements.txt")
    )


def _with_pip(route: str, folder: Path, package: str | Path) -> None:
    python, models, out = _environment(folder / "venv", package), folder / "models", folder / "out.safetensors"
    _write_models(models)
    options = ("--lora", models / "loras/lora.safetensors", "--precision", "fp8_scaled", "-o", out)
    _output(python.with_name("weightloom"), "convert", models / "diffusion_models/anima.safetensors", *options)
    _passed(route, python, out, python, "-m", "weightloom")


def wheel(folder: Path, repository: Path) -> None:
    run("git", "clone", "-q", repository, folder / "clone")
    _output(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    _with_pip("pip, from a wheel", folder, next(folder.glob("*.whl")))


def git_url(folder: Path, repository: Path) -> None:
    _with_pip("pip, from a git URL", folder, f"git+{repository.as_uri()}")


def windows(folder: Path, repository: Path) -> None:
    """Under Wine, from a folder whose name has a space and an accent."""
    run("git", "clone", "-q", repository, clone := folder / "My nodes é")
    if status := windows_python("scripts/demo.py", cwd=clone) or windows_python(
        "-m", "pytest", "-q", *_FILE_TESTS, cwd=clone
    ):
        raise SystemExit(status)
    assert list(clone.glob("demo_output/output/*.png"))
    print("passed: the demo and the file tests on Windows' Python", flush=True)


def frontend(folder: Path, repository: Path) -> None:
    """The browser tests against the newest frontend, in the renderer and theme pairs that they do not usually get."""
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "comfyui-frontend-package")
    settings = {"WEIGHTLOOM_FRONTEND": str(folder / "comfyui_frontend_package/static"), "WEIGHTLOOM_SWAP_THEMES": "1"}
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests/js"]
    subprocess.run(command, env=os.environ | settings, cwd=ROOT, check=True)
    print(f"passed: the browser tests on {next(folder.glob('*.dist-info')).stem}", flush=True)


def main() -> None:
    enter(tools=True)
    with tempfile.TemporaryDirectory() as temporary:
        run("git", "clone", "-q", "--bare", ROOT, repository := Path(temporary, "ComfyUI-Weightloom.git"))
        for route in (git_url, wheel, packed_zip, windows, frontend, manager):
            if route.__name__ in sys.argv[1:] or not sys.argv[1:]:
                (folder := Path(temporary, route.__name__)).mkdir()
                route(folder, repository)


if __name__ == "__main__":
    main()
