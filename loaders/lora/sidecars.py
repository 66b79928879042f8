"""What model managers leave beside a LoRA: its trigger words and a picture."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.container import read_json
from ..files.stored import SourceFile
from ..recipe.metadata import stated_triggers

PICTURE_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".webp": "image/webp"}
# A1111's is the user's own, so it comes first. Then Lora-Manager's and Civitai Helper's.
_TRIGGER_FIELDS = {
    ".json": ("activation text",),
    ".metadata.json": ("civitai", "trainedWords"),
    ".civitai.info": ("trainedWords",),
}


def _sibling(lora: Path, ending: str) -> Path:
    return lora.parent / (lora.stem + ending)


def sidecar_notes(lora: Path) -> dict[str, SourceFile]:
    """By ending."""
    paths = {ending: _sibling(lora, ending) for ending in _TRIGGER_FIELDS}
    return {ending: SourceFile.at(path) for ending, path in paths.items() if os.path.isfile(path)}


def triggers_for_prompt(lora: Path, metadata: Mapping[str, str], report: Report) -> str:
    """Only what someone has stated. The commonest training tags are a guess, and do not belong in a prompt."""
    for ending, file in sidecar_notes(lora).items():
        try:
            value: Any = read_json(file)
        except WeightloomError as error:
            report.warn(f"No trigger words were taken from it: {error}")
            continue
        for key in _TRIGGER_FIELDS[ending]:
            value = value.get(key) if isinstance(value, dict) else None
        phrases = [phrase for phrase in (value if isinstance(value, list) else [value]) if isinstance(phrase, str)]
        if words := ", ".join(filter(None, (phrase.strip(", \r\n") for phrase in phrases))):
            return words
    return stated_triggers(metadata)


def sidecar_picture(lora: Path) -> Path | None:
    """Not one that is a link to some other folder."""
    pictures = (_sibling(lora, middle + suffix) for middle in (".preview", "") for suffix in PICTURE_TYPES)
    found = (picture for picture in pictures if os.path.isfile(picture))
    return next((picture for picture in found if picture.resolve().parent == lora.parent.resolve()), None)
