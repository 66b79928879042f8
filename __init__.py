"""Weightloom: load, merge, quantise and save Anima, Z-Image and their companions.

ComfyUI imports this file as a node pack. Programs import it for the names in __all__, each of which
is loaded on first use, so that neither pays for the other.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loaders.core.errors import WeightloomError
    from .loaders.core.report import Report
    from .loaders.families.checkpoint import Checkpoint
    from .loaders.jobs.api import convert, merge, merge_many, open_checkpoint
    from .loaders.jobs.edit import edit
    from .loaders.jobs.inspection import inspect
    from .loaders.jobs.load_into import load_into
    from .loaders.jobs.load_mlx import load_mlx
    from .loaders.jobs.load_text_encoder import load_text_encoder
    from .loaders.jobs.new_loras import extract_lora, save_lora
    from .loaders.jobs.rebuild import rebuild
    from .loaders.jobs.repack import Part, repack
    from .loaders.jobs.verify import verify
    from .loaders.recipe.lora import Lora

WEB_DIRECTORY = "./js"

__all__ = [
    "Checkpoint",
    "Lora",
    "Part",
    "Report",
    "WeightloomError",
    "convert",
    "edit",
    "extract_lora",
    "inspect",
    "load_into",
    "load_mlx",
    "load_text_encoder",
    "merge",
    "merge_many",
    "open_checkpoint",
    "rebuild",
    "repack",
    "save_lora",
    "verify",
]

_MODULES = {
    "Checkpoint": "families.checkpoint",
    "Lora": "recipe.lora",
    "Part": "jobs.repack",
    "Report": "core.report",
    "WeightloomError": "core.errors",
    "convert": "jobs.api",
    "edit": "jobs.edit",
    "extract_lora": "jobs.new_loras",
    "inspect": "jobs.inspection",
    "load_into": "jobs.load_into",
    "load_mlx": "jobs.load_mlx",
    "load_text_encoder": "jobs.load_text_encoder",
    "merge": "jobs.api",
    "merge_many": "jobs.api",
    "open_checkpoint": "jobs.api",
    "rebuild": "jobs.rebuild",
    "repack": "jobs.repack",
    "save_lora": "jobs.new_loras",
    "verify": "jobs.verify",
}


def comfy_entrypoint() -> Any:
    from .loaders.core.requirements import MissingRequirementError, requirements_named

    try:
        with requirements_named():
            from .nodes.extension import WeightloomExtension
    except MissingRequirementError as error:
        from .nodes.unfinished_install import UnfinishedInstall

        return UnfinishedInstall(str(error))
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
