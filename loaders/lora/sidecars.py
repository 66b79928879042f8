"""The sidecars that model managers leave with a LoRA: its trigger words, its ids and a picture."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.container import parse_json, read_json
from ..files.shards import Tensors
from ..files.stored import SourceFile
from ..recipe.metadata import TAGS_FIELD, phrases_of, stated_triggers
from .tag_context import without_tags

_MOST_ENTRIES = 200
_LONGEST_TOOLKIT_FIELD = 2000
PICTURE_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".webp": "image/webp"}
# Each sidecar's ending, and the path to the trigger words in its JSON.
# A1111's is the user's own, so it comes first. Then Lora-Manager's, Civitai Helper's and Stability Matrix's.
_TRIGGER_FIELDS = {
    ".json": ("activation text",),
    ".metadata.json": ("civitai", "trainedWords"),
    ".civitai.info": ("trainedWords",),
    ".cm-info.json": ("TrainedWords",),
}
SIDECAR_ENDINGS = tuple(_TRIGGER_FIELDS)
_HASH = re.compile("[0-9a-f]{10,64}")


class Published(NamedTuple):
    """What a model site knows a LoRA by."""

    versions: list[int]
    hashes: list[str]
    has_data_hash: bool
    """Whether one of those is of its tensors alone, which Civitai calls AutoV3."""


def published_as(sidecars: Iterable[SourceFile]) -> Published:
    """The ids and hashes in the sidecars of Civitai Helper, Lora-Manager and Stability Matrix."""
    versions: list[object] = []
    hashes: list[tuple[str, object]] = []
    for file in sidecars:
        with suppress(WeightloomError):
            notes = read_json(file)
            is_civitais = file.path.name.endswith(".civitai.info") or "modelId" in notes
            version = notes if is_civitais else notes.get("civitai")
            versions += [_value_at(version, ("id",)), notes.get("VersionId")]
            downloads = _value_at(version, ("files",))
            tables = [_value_at(one, ("hashes",)) for one in downloads] if isinstance(downloads, list) else []
            for table in (*tables, notes.get("Hashes"), {"sha256": notes.get("sha256")}):
                hashes += table.items() if isinstance(table, dict) else ()
    stated = [(kind, str(digits).lower()) for kind, digits in hashes if _HASH.fullmatch(str(digits).lower())]
    return Published(
        [number for number in versions if isinstance(number, int)],
        [digits for _, digits in stated],
        has_data_hash=any(kind == "AutoV3" for kind, _ in stated),
    )


def _sibling(lora: Path, ending: str) -> Path:
    return lora.parent / (lora.stem + ending)


def sidecar_notes(lora: Path) -> dict[str, SourceFile]:
    """The sidecars that exist and may hold trigger words, by ending."""
    stem = str(lora).removesuffix(lora.suffix)  # as text, since each run asks this of every LoRA
    return {ending: SourceFile.at(Path(stem + ending)) for ending in _TRIGGER_FIELDS if os.path.isfile(stem + ending)}


def triggers_of(lora: Tensors, report: Report) -> str:
    """The trigger words that a sidecar states, or else the header.

    The commonest training tags are only a guess, and do not belong in a prompt.
    """
    return trigger_choices(lora, report)[0]


def trigger_choices(lora: Tensors, report: Report) -> list[str]:
    """The same, and then any alternatives to them, such as those for other outfits."""
    return _sidecar_choices(lora.shards[0].path, report) or [header_triggers(lora.metadata)]


def header_triggers(metadata: Mapping[str, str]) -> str:
    """The trigger words in a header. ai-toolkit writes its one word as if it were the only training tag."""
    stated = stated_triggers(metadata)
    if stated:
        return without_tags(stated)
    text = metadata.get(TAGS_FIELD, "")
    with suppress(ValueError):
        if len(text) < _LONGEST_TOOLKIT_FIELD:
            ((folder, tags),) = parse_json(text).items()
            if tags == {folder.removeprefix("1_"): 1} and folder.startswith("1_"):
                return folder.removeprefix("1_")
    return ""


def sidecar_triggers(lora: Path, report: Report) -> str:
    """The trigger words that the first sidecar to have any states."""
    return next(iter(_sidecar_choices(lora, report)), "")


def _sidecar_choices(lora: Path, report: Report) -> list[str]:
    for ending, file in sidecar_notes(lora).items():
        try:
            notes = read_json(file)
        except WeightloomError as error:
            report.warn(f"No trigger words were taken from it: {error}")
            continue
        choices = _choices_in(_value_at(notes, _TRIGGER_FIELDS[ending]))
        if choices:
            return choices
    return []


def _value_at(value: object, keys: tuple[str, ...]) -> object:
    """Follow keys into nested JSON objects. None if they lead nowhere."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def _choices_in(value: object) -> list[str]:
    """Each prompt that a sidecar's entries make.

    An entry of one phrase goes into all of them. Entries of several phrases are alternatives, and each makes one.
    """
    given = value if isinstance(value, list) else [value]
    entries = [without_tags(entry).strip(", \r\n") for entry in given[:_MOST_ENTRIES] if isinstance(entry, str)]
    entries = [entry for entry in dict.fromkeys(entries) if entry]
    alternatives = [entry for entry in entries if len(phrases_of(entry)) > 1]
    choices = []
    for chosen in alternatives or entries[:1]:
        others = [entry for entry in entries if entry not in alternatives and entry not in phrases_of(chosen)]
        choices.append(", ".join(entry for entry in entries if entry == chosen or entry in others))
    return choices


def sidecar_picture(lora: Path) -> Path | None:
    """The LoRA's preview picture, if it has one that is not a link to some other folder."""
    for middle in (".preview", ""):
        for suffix in PICTURE_TYPES:
            picture = _sibling(lora, middle + suffix)
            if os.path.isfile(picture) and picture.resolve().parent == lora.parent.resolve():
                return picture
    return None
