"""The text that A1111, Forge and Civitai give for a picture: its prompt, its other prompts and its settings."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..core.numbers import is_factor, read_number

_SETTINGS = re.compile(r'(?<!\S)(Steps: \d+, *[A-Za-z][\w ]*:|Lora hashes: *"|Civitai resources: *\[)')
_NEGATIVE = re.compile(r"(?<!\S)Negative prompt:")
_NEGATIVE_LINE = re.compile(r"^[ \t]*Negative prompt:", re.MULTILINE)
_LORA_HASHES = re.compile(r'Lora hashes: *"([^"]*)"')
_HASH = re.compile("[0-9a-f]{8,64}")
_AIR = re.compile(r"(?:urn:)?(?:air:)?[\w.-]+:(?P<type>\w+):civitai:(?P<model>[0-9]{1,12})@(?P<version>[0-9]{1,12})")
_LORA_TYPES = ("lora", "locon", "lycoris", "dora")
_SITE = "https://civitai.com"


@dataclass(frozen=True)
class Resource:
    """A LoRA as Civitai lists it."""

    version: int
    strength: float
    name: str
    page: str


@dataclass(frozen=True)
class PictureText:
    """A text, taken apart. One that is only a prompt has nothing else."""

    prompt: str
    rest: str = ""
    """The negative prompt and the settings, among which are the prompts of later passes."""
    hashes: dict[str, str] = field(default_factory=dict)
    """By the name in a LoRA's tag, in lower case."""
    resources: list[Resource] = field(default_factory=list)

    @property
    def is_from_a1111(self) -> bool:
        """ComfyUI's image savers write the same form, but pass on tags as they were typed there."""
        return bool(self.rest) and "Version: ComfyUI" not in self.rest


def read_picture_text(text: str) -> PictureText:
    settings = _SETTINGS.search(text)
    negative = (_NEGATIVE if settings else _NEGATIVE_LINE).search(text)  # a box of one line joins the lines
    starts = [found.start() for found in (settings, negative) if found]
    if not starts:
        return PictureText(text)
    rest = text[min(starts) :]
    return PictureText(text[: min(starts)].strip("\ufeff \t\r\n"), rest, _hashes_in(rest), _resources_in(rest))


def search_page(sha256: str) -> str:
    return f"{_SITE}/search/models?query={sha256}"


def _json_after(label: str, text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text.partition(label)[2].lstrip())[0]
    return None


def _hashes_in(text: str) -> dict[str, str]:
    pairs = []
    of_all_models = _json_after(" Hashes:", text)
    if isinstance(of_all_models, dict):
        pairs += [(key[5:], str(value)) for key, value in of_all_models.items() if key.lower().startswith("lora:")]
    for listed in _LORA_HASHES.findall(text)[:1]:
        pairs += [part.rpartition(":")[::2] for part in listed.split(",")]
    plain = ((name.strip().casefold(), digits.strip().lower()) for name, digits in pairs)
    return {name: digits for name, digits in plain if _HASH.fullmatch(digits)}


def _resources_in(text: str) -> list[Resource]:
    listed = _json_after("Civitai resources:", text)
    resources = {}
    for fields in listed if isinstance(listed, list) else ():
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            resource = _resource(fields)
            if resource:
                resources[resource.version] = resource
    return list(resources.values())


def _resource(fields: dict[str, Any]) -> Resource | None:
    air = _AIR.match(str(fields.get("air", "")))
    strength = read_number(fields.get("weight", fields.get("strength", 1)))
    if str(air["type"] if air else fields.get("type")).lower() not in _LORA_TYPES or not is_factor(strength):
        return None
    version = int(air["version"] if air else fields["modelVersionId"])
    page = f"{_SITE}/models/{air['model']}?modelVersionId={version}" if air else f"{_SITE}/model-versions/{version}"
    return Resource(version, strength, str(fields.get("modelName") or f"Civitai's LoRA {version}")[:200], page)
