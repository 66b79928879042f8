"""The metadata of a saved file: how it was made, and what it inherits from its sources."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..core.report import Report
from ..files.container import parse_json
from ..files.stored import SourceFile

FORMAT_VERSION = 2
RECIPE_FIELD = "weightloom.recipe"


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
            if is_licence(key) and not any(f"; {value}; " in f"; {known}; " for known in licences.get(key, [])):
                licences.setdefault(key, []).append(value)
    return fields | {key: "; ".join(values) for key, values in licences.items()}


def source_recipe(name: str, files: Iterable[SourceFile], metadata: Mapping[str, str]) -> dict[str, Any]:
    recipe: dict[str, Any] = {"source": name, "files": list(files)}
    if licences := {key: value for key, value in sorted(metadata.items()) if is_licence(key)}:
        recipe["licence"] = licences
    return recipe


def files_in(recipe: object) -> Iterator[SourceFile]:
    if isinstance(recipe, SourceFile):
        yield recipe
    elif isinstance(recipe, Mapping | list | tuple):
        for item in recipe.values() if isinstance(recipe, Mapping) else recipe:
            yield from files_in(item)


def recipe_text(recipe: Mapping[str, Any], hash_of: Callable[[SourceFile], str]) -> str:
    return json.dumps(
        {"format_version": FORMAT_VERSION, **recipe},
        default=lambda file: {"name": file.path.name, "sha256": hash_of(file)},
        separators=(",", ":"),
    )


def read_recipe(metadata: Mapping[str, str], report: Report | None = None) -> dict[str, Any] | None:
    try:
        return parse_json(metadata[RECIPE_FIELD]) if RECIPE_FIELD in metadata else None
    except ValueError as error:
        if report:
            report.warn(f"Its recipe cannot be read: {str(error)[:100]}. The weights do not depend on it.")
        return None
