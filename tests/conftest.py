import ctypes
import gc
import os
import platform
import shutil
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest
from environment import copy_pack, import_pack
from hypothesis import HealthCheck, settings
from PIL import Image
from support import seldom_collect

# No test may see or change the user's own caches.
SCRATCH = Path(tempfile.mkdtemp(prefix="weightloom-tests-"))
os.environ |= {"WEIGHTLOOM_CACHE": str(SCRATCH / "cache"), "HF_HUB_CACHE": str(SCRATCH / "hub"), "HF_HUB_OFFLINE": "1"}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # other processes run beside this one, and torch's idle threads spin
# Huge pages, on Linux. Without them, first touching the memory of a large tensor takes longer than the work on it.
os.environ |= {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
import_pack()
SERVERS = {"server", "dynamic_server", "any_server"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


def _fixtures_of(item):
    """With any that a parameter names, for the test to ask for."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}


def _group_of(item):
    """The tests of a group run in one process. So each server starts once, and so does what a file's tests share."""
    if SERVERS & _fixtures_of(item) or item.get_closest_marker("large"):
        return "servers"
    return item.path.stem


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """The folders with long files start at once, and the short files fill in around them."""
    places = {folder: place for place, folder in enumerate(("gpu", "js", "nodes", "host", "project"))}
    items.sort(key=lambda item: (not item.get_closest_marker("large"), places.get(item.path.parent.name, len(places))))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        if item.path.parent.name == "gpu" or "base" in item.fixturenames or SERVERS & _fixtures_of(item):
            item.add_marker(pytest.mark.comfyui)


@pytest.fixture(autouse=True)
def _free_the_disk(request):
    """Some tests write gigabytes, which pytest would keep for three runs."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small weights take several chunks, with edges that fall anywhere, as real ones do."""
    monkeypatch.setattr("weightloom.loaders.core.weights.CHUNK_ELEMENTS", 25_000)


@pytest.fixture(scope="session")
def base():
    """A ComfyUI base folder with the small models that many tests share."""
    from support.shared_models import write_shared_models

    folder = SCRATCH / "Comfy base é"
    write_shared_models(folder / "models")
    (folder / "input").mkdir()
    Image.radial_gradient("L").resize((64, 64)).save(folder / "input/picture.png")
    copy_pack(folder / "custom_nodes" / "ComfyUI-Weightloom")
    for pack in ("probe_pack.py", "other_packs.py", "newer_host.py", "quick_python.py"):
        shutil.copy(Path(__file__).parent / "support" / pack, folder / "custom_nodes")
    (early := folder / "custom_nodes/seldom_collect").mkdir()
    shutil.copy(seldom_collect.__file__, early / "prestartup_script.py")
    (early / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}")
    return folder


@pytest.fixture(scope="session")
def with_miniature(base):
    from support.miniature import install

    install(base / "models")


@pytest.fixture(scope="session")
def _host(base):
    from support import shortcuts
    from support.in_process import Host

    started = Host(base)
    shortcuts.install(gpu=False)
    return started


@pytest.fixture
def host(_host):
    """The real ComfyUI, in this process, in the mode that it runs nodes in."""
    import torch

    held = psutil.Process().memory_info().rss
    with torch.inference_mode():
        yield _host
        _host.reset()
    if psutil.Process().memory_info().rss > held + 100e6:  # a collection takes longer than most tests do
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # which would keep gigabytes of what has been freed
            ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def narrow_adapter(host, monkeypatch):
    """Have the stock loader build anima_narrow.safetensors. The published adapter is nine tenths of anima_stock."""
    import comfy.ldm.anima.model as anima

    monkeypatch.setattr(anima, "LLMAdapter", partial(anima.LLMAdapter, num_layers=1, model_dim=64))


@pytest.fixture(scope="session")
def server(base):
    from comfy_server import serve

    extra = base / "extra_model_paths.yaml"
    extra.write_text(f"other:\n  base_path: '{SCRATCH / 'elsewhere'}'\n  diffusion_models: models\n", "utf-8")
    options = ["--extra-model-paths-config", str(extra)]
    if frontend := os.environ.get("WEIGHTLOOM_FRONTEND"):
        options += ["--front-end-root", frontend]
    with serve(base, options=options) as running:
        yield running


@pytest.fixture(scope="session")
def dynamic_server(base):
    """A server under dynamic VRAM, with a stand-in for the GPU, that computes in bf16."""
    from comfy_server import serve

    with serve(base, launcher=Path(__file__).parent / "support/dynamic_vram.py") as running:
        yield running


@pytest.fixture(scope="module")
def schemas(server):
    return server.request("/object_info")
