"""What a model's config.json says and its tensors cannot, such as its rope_theta.

Settings that differ from the family's own travel in the checkpoint's metadata, and so into every file made from it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.container import parse_json, read_json
from ..files.shards import Tensors
from ..files.sources import has_library_name
from ..files.stored import SourceFile
from .base import Family, Sizes
from .checkpoint import Checkpoint

SETTINGS_FIELD = "weightloom.settings"
_MAX_LENGTH = 2000  # of one setting, as JSON
_MAX_NUMBER = 1e15


class SidecarConfig(NamedTuple):
    """A model's config.json, and what it says."""

    file: SourceFile
    fields: dict[str, Any]


def sidecar_config(tensors: Tensors, family: Family) -> SidecarConfig | None:
    """Read the model's own config.json, if it has one. One in a folder of unrelated models is not its own."""
    path = tensors.shards[0].path
    if not family.config.class_names or not has_library_name(path):
        return None
    config_path = path.with_name("config.json")
    if not config_path.is_file():
        return None
    file = SourceFile.at(config_path)
    config = read_json(file)
    class_name = str(config.get("_class_name") or config.get("model_type"))
    if not class_name.startswith(family.config.class_names):
        return None
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    return SidecarConfig(file, _with_separate_rope_fields(config))


def _with_separate_rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with rope_theta and rope_scaling apart, since transformers 5 keeps both in one table."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(rope, dict):
        return config
    config = dict(config)
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type in ("default", "mrope"):
        config["rope_scaling"] = None
    else:
        config["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
    return config


def config_in_gguf(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the rope_theta in a GGUF header as a config, or None if the header has none."""
    try:
        architecture = metadata["general.architecture"]
        return {"rope_theta": float(metadata[f"{architecture}.rope.freq_base"])}
    except (KeyError, ValueError):
        return None


def unusual(source: str, family: Family, sizes: Sizes, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a config that are not the family's own."""
    usual = family.config.settings(sizes)
    settings = {key: config[key] for key in usual if config.get(key) not in (None, usual[key])}
    for key, value in settings.items():
        if not _is_like(value, usual[key]) or len(json.dumps(value)) > _MAX_LENGTH:
            raise WeightloomError(f"The config of {source} has an unusable {key}, {str(value)[:40]}. Correct it.")
    return settings


def _is_like(value: object, usual: object) -> bool:
    """True if a value is of the same kind as the usual one. Where that is None, a table is expected."""
    if isinstance(usual, list):
        return isinstance(value, list) and len(value) == len(usual) and all(map(_is_like, value, usual))
    if isinstance(usual, int | float):
        return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < _MAX_NUMBER
    if usual is None:
        return isinstance(value, dict)
    return isinstance(value, type(usual))


def in_header(source: str, metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that a header carries."""
    try:
        return parse_json(metadata.get(SETTINGS_FIELD, "{}"))
    except ValueError:
        raise WeightloomError(
            f"{source} has a damaged {SETTINGS_FIELD} field. Save it again from its source."
        ) from None


def own_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings in which a checkpoint differs from its family."""
    return in_header(checkpoint.name, checkpoint.metadata)


def listed(settings: Mapping[str, Any]) -> str:
    """Spell out settings for a message."""
    return ", ".join(f"{key} {json.dumps(value)[:60]}" for key, value in settings.items())


def honoured(checkpoint: Checkpoint, takes: Collection[str], report: Report) -> dict[str, Any]:
    """Return those of its settings that a loader `takes` and can pass on to ComfyUI, and warn of the others."""
    settings = own_settings(checkpoint)
    others = {key: value for key, value in settings.items() if key not in takes}
    if others:
        report.warn(
            f"{checkpoint.name} was made with {listed(others)}, which ComfyUI cannot be given. "
            f"It runs with {checkpoint.family_or_generic.label}'s usual values, so its results may be off."
        )
    return {key: value for key, value in settings.items() if key in takes}
