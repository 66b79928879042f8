"""What a model's config.json says and its tensors cannot, such as its rope_theta.

Settings that differ from the family's own travel in the checkpoint's metadata, and so into every file made from it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.container import parse_json, read_json
from ..files.shards import Tensors
from ..files.sources import has_library_name
from ..files.stored import SourceFile
from .base import Family, Sizes
from .checkpoint import Checkpoint

SETTINGS_FIELD = "weightloom.settings"
_MAX_LENGTH = 2000


def sidecar_config(tensors: Tensors, family: Family) -> tuple[SourceFile, dict[str, Any]] | None:
    """A config.json in a folder of unrelated models is not this one's."""
    path = tensors.shards[0].path
    if not (family.config.class_names and has_library_name(path) and path.with_name("config.json").is_file()):
        return None
    file = SourceFile.at(path.with_name("config.json"))
    config = read_json(file)
    if not str(config.get("_class_name") or config.get("model_type")).startswith(family.config.class_names):
        return None
    inner = config.get("text_config")
    config = inner if isinstance(inner, dict) else config
    # transformers 5 has moved both into one table.
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        is_plain = rope.get("rope_type", rope.get("type", "default")) in ("default", "mrope")
        config = {**config, "rope_scaling": None if is_plain else scaling}
        config |= {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
    return file, config


def config_in_gguf(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    try:
        return {"rope_theta": float(metadata[f"{metadata['general.architecture']}.rope.freq_base"])}
    except (KeyError, ValueError):
        return None


def unusual(source: str, family: Family, sizes: Sizes, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a config that are not the family's own."""
    usual = family.config.settings(sizes)
    found = {key: config[key] for key in usual if config.get(key) not in (None, usual[key])}
    for key, value in found.items():
        if not _is_like(value, usual[key]) or len(json.dumps(value)) > _MAX_LENGTH:
            raise WeightloomError(f"The config of {source} has an unusable {key}, {str(value)[:40]}. Correct it.")
    return found


def _is_like(value: object, usual: object) -> bool:
    if isinstance(usual, list):
        return isinstance(value, list) and len(value) == len(usual) and all(map(_is_like, value, usual))
    if isinstance(usual, int | float):
        return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e15
    return isinstance(value, dict if usual is None else type(usual))


def in_header(source: str, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        return parse_json(metadata.get(SETTINGS_FIELD, "{}"))
    except ValueError:
        raise WeightloomError(
            f"{source} has a damaged {SETTINGS_FIELD} field. Save it again from its source."
        ) from None


def own_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return in_header(checkpoint.name, checkpoint.metadata)


def listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {json.dumps(value)[:60]}" for key, value in settings.items())


def honoured(checkpoint: Checkpoint, takes: Collection[str], report: Report) -> dict[str, Any]:
    """Those of its settings that a loader can pass on to ComfyUI. It warns of the others."""
    settings = own_settings(checkpoint)
    if others := {key: value for key, value in settings.items() if key not in takes}:
        report.warn(
            f"{checkpoint.name} was made with {listed(others)}, which ComfyUI cannot be given. "
            f"It runs with {checkpoint.family_or_generic.label}'s usual values, so its results may be off."
        )
    return {key: value for key, value in settings.items() if key in takes}
