"""Saves from a node: inside the output folder, under a new number, where the loaders will list them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ...building.build import build
from ...core.report import Report
from ...core.weights import InMemory
from ...families.checkpoint import Checkpoint
from ...families.generic import is_all_in_one
from ...files.container import GGUF_SUFFIX
from ...files.hashes import SourceHashes
from ...files.output import SUFFIX
from ...files.stored import SourceFile
from ...recipe.tree import Recipe
from ...sinks.gguf_file import wants_gguf
from ...sinks.model_file import SaveOptions, save
from ..api import host
from ..bake.baking import bake
from ..bake.settings import settings_of
from ..execution import compute_device, free_gpu_memory, progress_bar
from ..lora.spellings import spellings_for_file
from .filename_prefix import numbered_output

_FOLDERS = {"text_encoder": "clip", "vae": "vae", "control": "model_patches"}
_MODELS = "diffusion_models"
_BY_SOURCE = {"text_encoders": "clip", "vae": "vae", "model_patches": "model_patches", "controlnet": "controlnet"}


class SavedFiles:
    """What each graph last saved. The host reruns a node when its fingerprint changes, so a loss must change it."""

    def __init__(self) -> None:
        self._files: dict[str, list[SourceFile]] = {}
        self._losses: Counter[str] = Counter()

    def remember(self, graph: str, path: Path) -> None:
        self._files[graph] = [SourceFile.at(file) for file in (path, *path.glob("*/*")) if file.is_file()]

    def losses(self, graph: str) -> int:
        if any(file.changed() for file in self._files.get(graph, ())):
            del self._files[graph]
            self._losses[graph] += 1
        return self._losses[graph]


def workflow_metadata(prompt: Mapping[str, Any] | None, extra: Mapping[str, Any] | None) -> dict[str, str]:
    if host("comfy.cli_args:args").disable_metadata:
        return {}
    fields = {key: json.dumps(value) for key, value in (extra or {}).items() if key == "workflow"}
    if prompt:
        # The host notes each node's file fingerprint in the prompt, which would make equal jobs differ.
        nodes = {node: {k: v for k, v in entry.items() if k != "is_changed"} for node, entry in prompt.items()}
        fields["prompt"] = json.dumps(nodes)
    return fields


def _save(
    checkpoint: Checkpoint,
    folder: str,
    filename_prefix: str,
    options: SaveOptions,
    report: Report,
    companions: Sequence[Checkpoint] = (),
) -> Path:
    suffix = GGUF_SUFFIX if not companions and wants_gguf(checkpoint, options.precision) else SUFFIX
    output = numbered_output(filename_prefix, folder, suffix if options.layout == "native" else "")
    options = replace(options, device=compute_device(), free_memory=free_gpu_memory)
    with SourceHashes() as hashes:
        path = save(checkpoint, output, options, report, hashes, progress_bar(), companions)
    note_place(path, report)
    return path


def note_place(path: Path, report: Report) -> None:
    inside = path.relative_to(host("folder_paths:get_output_directory")())
    report.notes.insert(0, f"In the output folder: {inside.as_posix()}")


def _baked(value: Any, kind: str, report: Report) -> Checkpoint:
    patcher = value if kind == "model" else value.patcher
    checkpoint = bake(patcher, kind, report)
    if settings := settings_of(patcher):
        report.warn(f"These are not weights, so the file does not keep them: {settings}.")
    if (wanted := checkpoint.family_or_generic.companions.tokenizer) and wanted.tensor not in checkpoint:
        tokenizer = InMemory(value.tokenizer.state_dict()[wanted.tensor])
        checkpoint = replace(checkpoint, weights={**checkpoint.weights, wanted.tensor: tokenizer})
    return checkpoint


def save_live(value: Any, kind: str, filename_prefix: str, options: SaveOptions, report: Report) -> Path:
    """Save a MODEL, a CLIP or a VAE."""
    return _save(_baked(value, kind, report), _FOLDERS.get(kind, _MODELS), filename_prefix, options, report)


def save_all_in_one(
    model: Any, clip: Any, vae: Any, filename_prefix: str, options: SaveOptions, report: Report
) -> Path:
    first, *companions = (_baked(*one, report) for one in ((model, "model"), (clip, "text_encoder"), (vae, "vae")))
    return _save(first, "checkpoints", filename_prefix, options, report, companions)


def convert_file(recipe: Recipe, chosen: str, filename_prefix: str, options: SaveOptions, report: Report) -> Path:
    """`chosen` is the source's name in the drop-down, whose folder is all that says what an unknown model is for."""
    checkpoint = build(recipe, report, spellings=spellings_for_file)
    folder = _FOLDERS.get(checkpoint.family_or_generic.kind, _MODELS)
    if is_all_in_one(checkpoint.family_or_generic):
        folder = "checkpoints"
    elif checkpoint.family is None:
        folder = _BY_SOURCE.get(PureWindowsPath(chosen).parts[0], _MODELS)
    return _save(checkpoint, folder, filename_prefix, options, report)
