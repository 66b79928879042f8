"""What a saved file inherits from its sources' metadata."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..core.report import Report
from ..files.container import parse_json
from ..files.proof import HASH_FIELD, PROOF_FIELD
from ..files.stored import SourceFile
from .tree import Provenance

FORMAT_VERSION = 2
RECIPE_FIELD = "weightloom.recipe"
TRIGGER_FIELD, TAGS_FIELD = "modelspec.trigger_phrase", "ss_tag_frequency"
_TRIGGER_KEY = re.compile("trigger|activation.?text|trained.?words")
GENERATIONS = 4
"""How many earlier saves a recipe remembers."""
_MAX_NESTED_LEVELS, _MAX_NESTED_BYTES = 100, 250_000
_LEFT_OUT = "an earlier recipe, left out for its size or age"


def is_licence(key: str) -> bool:
    return "license" in key.lower() or "licence" in key.lower()


def inherited(sources: Iterable[Mapping[str, str]], licences_from: Iterable[Mapping[str, str]] = ()) -> dict[str, str]:
    """The sources' modelspec fields (the first to have one wins), and every licence of all of them."""
    sources = list(sources)
    fields = {
        key: value
        for metadata in reversed(sources)
        for key, value in metadata.items()
        if key.startswith("modelspec.") and not key.startswith("modelspec.hash")
    }
    licences: dict[str, list[str]] = {}
    for metadata in (*sources, *licences_from):
        for key, value in metadata.items():
            if is_licence(key):
                licences.setdefault(key, []).extend(value.split("; "))
    return fields | {key: "; ".join(dict.fromkeys(values)) for key, values in licences.items()}


def stated_triggers(metadata: Mapping[str, str]) -> str:
    stated = (value for key, value in metadata.items() if _TRIGGER_KEY.search(key.lower()))
    return next(filter(None, stated), "")


def common_tags(metadata: Mapping[str, str]) -> list[tuple[str, int]]:
    counts: Counter[str] = Counter()
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        for tags in parse_json(metadata.get(TAGS_FIELD, "{}")).values():
            counts.update({tag.strip(): int(count) for tag, count in tags.items()})
    return counts.most_common(5)


def trigger_words(metadata: Mapping[str, str]) -> str:
    """For showing to the user."""
    if words := stated_triggers(metadata):
        return words[:300]
    tags = ", ".join(tag for tag, _ in common_tags(metadata))
    return f"{tags[:300]} (its commonest training tags)" if tags else ""


def joined_triggers(sources: Iterable[Mapping[str, str]]) -> dict[str, str]:
    joined = join_phrases(map(stated_triggers, sources))
    return {TRIGGER_FIELD: joined} if joined else {}


def join_phrases(texts: Iterable[str]) -> str:
    """Each phrase between commas, once."""
    phrases = (phrase.strip() for text in texts for phrase in text.split(","))
    return ", ".join(dict.fromkeys(filter(None, phrases)))


def is_made_anew(key: str) -> bool:
    """Whether a field describes one file's bytes, and so is never inherited."""
    return key in ("format", RECIPE_FIELD, HASH_FIELD, PROOF_FIELD) or key.startswith("modelspec.hash")


def provenance(name: str, files: Iterable[SourceFile], metadata: Mapping[str, str]) -> Provenance:
    licences = {key: value for key, value in sorted(metadata.items()) if is_licence(key)}
    made_from: Mapping[str, Any] | str | None = None
    if own := read_recipe(metadata):
        try:
            made_from = _pruned(own, GENERATIONS - 1, _MAX_NESTED_LEVELS)
        except ValueError:
            made_from = _LEFT_OUT
        if len(json.dumps(made_from)) > _MAX_NESTED_BYTES:
            made_from = _LEFT_OUT
    stated = {key: metadata.get(f"modelspec.{key}", metadata.get(key, ""))[:300] for key in ("title", "author")}
    return Provenance(name, tuple(files), licences, made_from, {key: text for key, text in stated.items() if text})


def _pruned(value: Any, generations: int, levels: int) -> Any:
    """A recipe with only so many further recipes inside it. Raises ValueError if it is deeper than `levels`."""
    if not isinstance(value, dict | list):
        return value
    if not levels:
        raise ValueError
    if isinstance(value, list):
        return [_pruned(item, generations, levels - 1) for item in value]
    return {
        key: _LEFT_OUT
        if key == "made_from" and not generations
        else _pruned(item, generations - (key == "made_from"), levels - 1)
        for key, item in value.items()
    }


def read_recipe(metadata: Mapping[str, str], report: Report | None = None) -> dict[str, Any] | None:
    try:
        return parse_json(metadata[RECIPE_FIELD]) if RECIPE_FIELD in metadata else None
    except ValueError as error:
        if report:
            report.warn(f"Its recipe cannot be read: {str(error)[:100]}. The weights do not depend on it.")
        return None
