"""What a saved file inherits from its sources' metadata."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..core.report import Report
from ..files.container import parse_json
from ..files.limits import as_text
from ..files.proof import HASH_FIELD, PROOF_FIELD
from ..files.shards import Tensors
from ..files.stored import SourceFile
from .paths import has_path, is_path
from .tree import Provenance

FORMAT_VERSION = 3
RECIPE_FIELD = "weightloom.recipe"
TRIGGER_FIELD = "modelspec.trigger_phrase"
WORKFLOW_FIELDS = ("workflow", "prompt")
TAGS_FIELD = "ss_tag_frequency"
CREDITS_FIELD = "credits"
"""The titles and authors of a file's sources, once its recipe has been taken out. It is passed on as a licence is."""
KEEP_TRAINING = "keep_training"
RESULT_HASH = "result_sha256"
"""In a recipe that is shared apart from its file: the hash of that file's data."""
_TRIGGER_KEY = re.compile("trigger|activation.?text|trained.?words")
_PHRASE_MARKS = re.compile(r"\\.|[0-9],[0-9]{3}\b|[(\[{}\]),]")
GENERATIONS = 4
"""How many earlier saves a recipe remembers."""
_MAX_NESTED_LEVELS = 100
_MAX_NESTED_BYTES = 250_000
_MAX_TEXT_LENGTH = 300
_COMMON_TAG_COUNT = 5
_LEFT_OUT = "an earlier recipe, left out for its size or age"


def is_licence(key: str) -> bool:
    return "license" in key.lower() or "licence" in key.lower()


def inherited(sources: Iterable[Mapping[str, str]], licences_from: Iterable[Mapping[str, str]] = ()) -> dict[str, str]:
    """The sources' modelspec fields (the first to have one wins), and every licence of all of them."""
    sources = list(sources)
    fields: dict[str, str] = {}
    for metadata in reversed(sources):
        for key, value in metadata.items():
            if key.startswith("modelspec.") and not key.startswith("modelspec.hash"):
                fields[key] = value
    return fields | _joined_licences([*sources, *licences_from])


def _joined_licences(sources: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each licence field, with every licence that the sources name in it, once."""
    licences: dict[str, list[str]] = {}
    for metadata in sources:
        for key, value in metadata.items():
            if is_licence(key) or key == CREDITS_FIELD:
                licences.setdefault(key, []).extend(value.split("; "))
    return {key: "; ".join(dict.fromkeys(values)) for key, values in licences.items()}


def is_trigger_field(key: str) -> bool:
    return bool(_TRIGGER_KEY.search(key.lower()))


def stated_triggers(metadata: Mapping[str, str]) -> str:
    """The text of the first field that gives trigger words, or an empty string."""
    for key, value in metadata.items():
        if is_trigger_field(key) and value:
            return value
    return ""


def with_triggers(metadata: Mapping[str, str], words: str) -> dict[str, str]:
    """The metadata with these trigger words in place of any others that it states."""
    if words == stated_triggers(metadata):
        return dict(metadata)
    fields = {key: value for key, value in metadata.items() if not is_trigger_field(key)}
    if words:
        fields[TRIGGER_FIELD] = as_text(words)
    return fields


def common_tags(metadata: Mapping[str, str]) -> list[tuple[str, int]]:
    """The commonest training tags that a trainer recorded, each with its count."""
    counts: Counter[str] = Counter()
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        for tags in parse_json(metadata.get(TAGS_FIELD, "{}")).values():
            counts.update({tag.strip(): int(count) for tag, count in tags.items()})
    return counts.most_common(_COMMON_TAG_COUNT)


def trigger_words(metadata: Mapping[str, str]) -> str:
    """The stated trigger words, or else the commonest training tags, cut short for showing to the user."""
    words = stated_triggers(metadata)
    if words:
        return words[:_MAX_TEXT_LENGTH]
    tags = ", ".join(tag for tag, _ in common_tags(metadata))
    if tags:
        return f"{tags[:_MAX_TEXT_LENGTH]} (its commonest training tags)"
    return ""


def joined_triggers(sources: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """One metadata field with all the sources' trigger words, or no field if they have none."""
    joined = join_phrases(map(stated_triggers, sources))
    return {TRIGGER_FIELD: joined} if joined else {}


def join_phrases(texts: Iterable[str]) -> str:
    """Join lists of phrases that are separated by commas, keeping each phrase once."""
    return ", ".join(dict.fromkeys(phrase for text in texts for phrase in phrases_of(text)))


def phrases_of(text: str) -> list[str]:
    """Split a prompt at its commas, but not at those inside brackets, as in (red, blue:1.2), or inside a number."""
    phrases = []
    start = depth = 0
    for mark in _PHRASE_MARKS.finditer(text):
        if mark[0] in "([{":
            depth += 1
        elif mark[0] in ")]}":
            depth = max(0, depth - 1)
        elif mark[0] == "," and not depth:
            phrases.append(text[start : mark.start()].strip())
            start = mark.end()
    return [phrase for phrase in (*phrases, text[start:].strip()) if phrase]


def is_made_anew(key: str) -> bool:
    """Whether a field describes one file's bytes, and so is never inherited."""
    return key in ("format", RECIPE_FIELD, HASH_FIELD, PROOF_FIELD) or key.startswith("modelspec.hash")


def provenance(name: str, files: Iterable[SourceFile], metadata: Mapping[str, str]) -> Provenance:
    """What a recipe records about a source: its files, its licences, its own recipe and its credit."""
    licences = {key: value for key, value in sorted(metadata.items()) if is_licence(key) and not is_path(value)}
    made_from = _earlier_recipe(metadata)
    return Provenance(name, tuple(files), licence=licences, made_from=made_from, credit=credit_of(metadata))


def provenance_of(name: str, tensors: Tensors) -> Provenance:
    """The same for a set of shards, with its contents."""
    return replace(provenance(name, tensors.files, tensors.metadata), contents=tensors.containers)


def credit_of(metadata: Mapping[str, str]) -> dict[str, str]:
    """The title and the author, where they are stated."""
    credit = {}
    for key in ("title", "author"):
        text = metadata.get(f"modelspec.{key}", metadata.get(key, ""))
        if text and not has_path(text):
            credit[key] = text[:_MAX_TEXT_LENGTH]
    return credit


def _earlier_recipe(metadata: Mapping[str, str]) -> Mapping[str, Any] | str | None:
    """A source's own recipe, pruned to go inside a new one; or a few words if it is too deep or too long."""
    recipe = read_recipe(metadata)
    if not recipe:
        return None
    try:
        pruned: Mapping[str, object] = _pruned(recipe, GENERATIONS - 1, _MAX_NESTED_LEVELS)
    except ValueError:
        return _LEFT_OUT
    if len(json.dumps(pruned)) > _MAX_NESTED_BYTES:
        return _LEFT_OUT
    return pruned


def _pruned(value: Any, generations: int, levels: int) -> Any:
    """A recipe with only so many further recipes inside it. Raises ValueError if it is deeper than `levels`."""
    if not isinstance(value, dict | list):
        return value
    if levels == 0:
        raise ValueError
    if isinstance(value, list):
        return [_pruned(item, generations, levels - 1) for item in value]
    pruned = {}
    for key, item in value.items():
        if key in ("trigger_words", TRIGGER_FIELD):  # the new file may have been given others in their place
            continue
        if key != "made_from":
            pruned[key] = _pruned(item, generations, levels - 1)
        elif generations > 0:
            pruned[key] = _pruned(item, generations - 1, levels - 1)
        else:
            pruned[key] = _LEFT_OUT
    return pruned


def read_recipe(metadata: Mapping[str, str], report: Report | None = None) -> dict[str, Any] | None:
    """The JSON of the recipe in a header. None if there is none, or, with a warning, if it cannot be read."""
    if RECIPE_FIELD not in metadata:
        return None
    try:
        return parse_json(metadata[RECIPE_FIELD])
    except ValueError as error:
        if report:
            report.warn(f"Its recipe cannot be read: {str(error)[:100]}. The weights do not depend on it.")
        return None
