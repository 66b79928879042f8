"""The parts of a header that people do not mean to share, and taking a field out of all of it."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ..files.container import parse_json
from ..files.proof import proven_keys
from .metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS, is_licence
from .model_card import SPEC

# A drive, a share or a folder at the root, where a path can start.
_FULL_PATH = re.compile(r"""(^|["'\s=])([A-Za-z]:[\\/]|\\\\+[\w.-]+\\|/[\w.-]+/[\w.-])""")
# What kohya's scripts, OneTrainer, ai-toolkit and diffusion-pipe record of a training run.
_TRAINING = re.compile(r"(ss|ot)_.*|training_.*|diffusion_pipe_.*")
# Of those, the fields by which programs apply a LoRA or find it.
_NEEDED = re.compile(r"ss_(network_(dim|alpha|args|module)|base_model_version|num_blocks|output_name|v2)")


def training_keys(metadata: Mapping[str, str]) -> list[str]:
    """The fields that tell of a training run: its folders, captions, models and settings."""
    return [key for key in metadata if _TRAINING.fullmatch(key) and not _NEEDED.fullmatch(key)]


def without_paths(metadata: Mapping[str, str]) -> dict[str, str]:
    """The fields that name no folder of someone's machine. Those that the file needs, or its card, stay."""
    needed = proven_keys(metadata)
    kept = {}
    for key, value in metadata.items():
        is_needed = key in needed or key.startswith((SPEC, "weightloom.")) or is_licence(key)
        if is_needed or not _FULL_PATH.search(value):
            kept[key] = value
    return kept


def other_mentions_removed(metadata: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    """The new text of the recipe and the workflow, where they repeat what these fields say."""
    old_values = {metadata[key] for key in keys if metadata.get(key)}
    changed = {}
    for field in (RECIPE_FIELD, *WORKFLOW_FIELDS):
        with suppress(KeyError, ValueError):
            before = parse_json(metadata[field])
            after = _recipe_without(before, keys) if field == RECIPE_FIELD else _blanked(before, old_values)
            if after != before:
                changed[field] = json.dumps(after, separators=(",", ":"))
    return changed


def _recipe_without(value: Any, keys: Collection[str]) -> Any:
    """A recipe without these fields in any model card, credit or licence, its sources' recipes included."""
    if isinstance(value, list):
        return [_recipe_without(item, keys) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if name in ("card", "credit", "licence") and isinstance(item, dict):
            rest = {key: text for key, text in item.items() if key not in keys and SPEC + key not in keys}
            if rest:
                kept[name] = rest
        elif name != "trigger_words" or TRIGGER_FIELD not in keys:
            kept[name] = _recipe_without(item, keys)
    return kept


def _blanked(value: Any, texts: Collection[str]) -> Any:
    """JSON data with each of these texts made empty."""
    if isinstance(value, list):
        return [_blanked(item, texts) for item in value]
    if isinstance(value, dict):
        return {key: _blanked(item, texts) for key, item in value.items()}
    return "" if isinstance(value, str) and value.strip() in texts else value
