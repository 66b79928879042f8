"""The cases of test_gpu_table.py. Importing this installs the stand-in for a GPU, so it needs a process of its own."""

from support import dynamic_vram as rig  # isort: skip  (before torch, as in ComfyUI's main.py)

import logging
import os
import tempfile
from functools import cache
from pathlib import Path

import torch

from support import shortcuts
from support.gpu_graphs import GROUPS, write_models
from support.gpu_table import run_group
from support.in_process import Host


@cache
def _host():
    base = Path(tempfile.mkdtemp(dir=Path(os.environ["WEIGHTLOOM_CACHE"]).parent))
    (base / "custom_nodes").mkdir()
    host = Host(base)
    logging.disable(logging.WARNING)
    rig.install()
    shortcuts.install()
    write_models(base / "models")
    return host


@cache
@torch.inference_mode()
def cells(group, compute):
    """Run one of GROUPS, by its position."""
    return run_group(_host(), *GROUPS[group], compute)


def unused_nodes():
    for group in range(len(GROUPS)):
        cells(group, "float32")
    return sorted(_host().nodes.keys() - _host().used)
