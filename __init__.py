"""Weightloom: load, merge, quantise and save Anima, Z-Image and their companions.

ComfyUI imports this file as a node pack. Programs import it for the names in __all__, each of which
is loaded on first use, so that neither pays for the other.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loaders.api import convert, merge, open_checkpoint
    from .loaders.checkpoint import Checkpoint
    from .loaders.errors import WeightloomError
    from .loaders.inspection import inspect
    from .loaders.lora.stack import Lora
    from .loaders.report import Report
    from .loaders.sinks.mlx_arrays import load_mlx
    from .loaders.sinks.repack import Part, repack
    from .loaders.sinks.text_encoder import load_text_encoder
    from .loaders.sinks.torch_module import load_into
    from .loaders.verify import verify

WEB_DIRECTORY = "./js"

__all__ = [
    "Checkpoint",
    "Lora",
    "Part",
    "Report",
    "WeightloomError",
    "convert",
    "inspect",
    "load_into",
    "load_mlx",
    "load_text_encoder",
    "merge",
    "open_checkpoint",
    "repack",
    "verify",
]

_MODULES = {
    "Checkpoint": "checkpoint",
    "Lora": "lora.stack",
    "Part": "sinks.repack",
    "Report": "report",
    "WeightloomError": "errors",
    "convert": "api",
    "inspect": "inspection",
    "load_into": "sinks.torch_module",
    "load_mlx": "sinks.mlx_arrays",
    "load_text_encoder": "sinks.text_encoder",
    "merge": "api",
    "open_checkpoint": "api",
    "repack": "sinks.repack",
    "verify": "verify",
}


def comfy_entrypoint() -> Any:
    from .nodes.extension import WeightloomExtension

    return WeightloomExtension()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f".loaders.{_MODULES[name]}", __name__), name)
    if name == "NODE_CLASS_MAPPINGS" and "folder_paths" in sys.modules:
        from .loaders.host.version import refuse_old_host

        # Every ComfyUI asks for this first, and any answer keeps it from calling comfy_entrypoint.
        if refuse_old_host():
            return {}
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
