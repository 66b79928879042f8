import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from environment import comfyui_path, copy_pack, import_pack
from hypothesis import HealthCheck, settings

# No test may see or change the user's own caches.
SCRATCH = Path(tempfile.mkdtemp(prefix="weightloom-tests-"))
os.environ |= {"WEIGHTLOOM_CACHE": str(SCRATCH / "cache"), "HF_HUB_CACHE": str(SCRATCH / "hub"), "HF_HUB_OFFLINE": "1"}
import_pack()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(autouse=True)
def _free_the_disk(request):
    """Some tests write gigabytes, which pytest would keep for three runs."""
    folder = request.getfixturevalue("tmp_path")
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small weights take several chunks, with edges that fall anywhere, as real ones do."""
    monkeypatch.setattr("weightloom.loaders.weights.CHUNK_ELEMENTS", 25_000)


@pytest.fixture(scope="session")
def base():
    """A ComfyUI base folder with the small models that many tests share."""
    from support.shared_models import write_shared_models

    folder = SCRATCH / "Comfy base é"
    write_shared_models(folder / "models")
    copy_pack(folder / "custom_nodes" / "ComfyUI-Weightloom")
    return folder


@pytest.fixture(scope="session")
def _host(base):
    sys.path.insert(0, str(comfyui_path()))
    from comfy.cli_args import args

    args.cpu, args.base_directory = True, str(base)
    import folder_paths

    for folder in ("diffusion_models", "clip", "vae"):  # as main.py does
        folder_paths.add_model_folder_path(folder, str(base / "output" / folder))
    from support.graph import Host

    import nodes

    for extra in ("model_merging", "model_patch", "lora_debug", "model_advanced", "hooks"):
        assert asyncio.run(nodes.load_custom_node(str(comfyui_path() / "comfy_extras" / f"nodes_{extra}.py")))
    return Host(base)


@pytest.fixture
def host(_host):
    """The real ComfyUI, in this process, in the mode that it runs nodes in."""
    import torch

    with torch.inference_mode():
        yield _host
        _host.reset()


@pytest.fixture(scope="session")
def server(base):
    from comfy_server import serve

    extra = base / "extra_model_paths.yaml"
    extra.write_text(f"other:\n  base_path: '{SCRATCH / 'elsewhere'}'\n  diffusion_models: models\n", "utf-8")
    with serve(base, options=["--extra-model-paths-config", str(extra)]) as running:
        yield running
