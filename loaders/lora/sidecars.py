"""The sidecars that model managers leave with a LoRA: its trigger words and a picture."""

from __future__ import annotations

import os
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.container import read_json
from ..files.shards import Tensors
from ..files.stored import SourceFile
from ..recipe.metadata import stated_triggers

PICTURE_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".webp": "image/webp"}
# Each sidecar's ending, and the path to the trigger words in its JSON.
# A1111's is the user's own, so it comes first. Then Lora-Manager's, Civitai Helper's and Stability Matrix's.
_TRIGGER_FIELDS = {
    ".json": ("activation text",),
    ".metadata.json": ("civitai", "trainedWords"),
    ".civitai.info": ("trainedWords",),
    ".cm-info.json": ("TrainedWords",),
}


def _sibling(lora: Path, ending: str) -> Path:
    return lora.parent / (lora.stem + ending)


def sidecar_notes(lora: Path) -> dict[str, SourceFile]:
    """The sidecars that exist and may hold trigger words, by ending."""
    paths = {ending: _sibling(lora, ending) for ending in _TRIGGER_FIELDS}
    return {ending: SourceFile.at(path) for ending, path in paths.items() if os.path.isfile(path)}


def triggers_of(lora: Tensors, report: Report) -> str:
    """The trigger words that a sidecar states, or else the header.

    The commonest training tags are only a guess, and do not belong in a prompt.
    """
    return sidecar_triggers(lora.shards[0].path, report) or stated_triggers(lora.metadata)


def sidecar_triggers(lora: Path, report: Report) -> str:
    """The trigger words that the first sidecar to have any states."""
    for ending, file in sidecar_notes(lora).items():
        try:
            notes = read_json(file)
        except WeightloomError as error:
            report.warn(f"No trigger words were taken from it: {error}")
            continue
        words = _joined_phrases(_value_at(notes, _TRIGGER_FIELDS[ending]))
        if words:
            return words
    return ""


def _value_at(value: object, keys: tuple[str, ...]) -> object:
    """Follow keys into nested JSON objects. None if they lead nowhere."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def _joined_phrases(value: object) -> str:
    """A phrase or a list of them as one text, with commas. Whatever is empty or not text is left out."""
    entries = value if isinstance(value, list) else [value]
    phrases = [entry.strip(", \r\n") for entry in entries if isinstance(entry, str)]
    return ", ".join(phrase for phrase in phrases if phrase)


def sidecar_picture(lora: Path) -> Path | None:
    """The LoRA's preview picture, if it has one that is not a link to some other folder."""
    for middle in (".preview", ""):
        for suffix in PICTURE_TYPES:
            picture = _sibling(lora, middle + suffix)
            if os.path.isfile(picture) and picture.resolve().parent == lora.parent.resolve():
                return picture
    return None
