"""A recipe as it stands in a header, and back. docs/saving.md describes the fields."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..files.stored import SourceFile
from ..quant.precision import KEEP, Precision
from .export import Extracted, Stacked
from .lora import Lora
from .metadata import FORMAT_VERSION
from .tree import (
    EDITED,
    IN_MEMORY,
    PATCHED,
    FromFile,
    Merged,
    Opaque,
    Provenance,
    Recipe,
    WithLoras,
    steps_in,
)

Json = dict[str, Any]
HashOf = Callable[[SourceFile], str]
Locate = Callable[[str, Sequence[Mapping[str, str]]], Path]
"""Finds a source, given its name and the name and SHA-256 of each of its files."""
_INPUTS = "abc"
_MOST_WEIGHTS = 10**6


@dataclass(frozen=True)
class SaveRecipe:
    """A model's recipe, and how it was written."""

    model: Recipe
    family: str
    precision: Precision = KEEP
    layout: str = "native"
    prefix: str | None = None


def provenance_json(read: Provenance, hash_of: HashOf) -> Json:
    files = [{"name": file.path.name, "sha256": hash_of(file)} for file in read.files]
    return {"source": read.name, "files": files, **_given(licence=read.licence, made_from=read.made_from)}


def _given(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def header_text(fields: Json) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, separators=(",", ":"))


def to_json(saved: SaveRecipe, hash_of: HashOf, *, draft: bool = False) -> Json:
    """A `draft` is at least as long as the recipe can turn out to be once the weights have been read."""
    settings = {"family": saved.family, **saved.precision.as_recipe(), "layout": saved.layout}
    prefix = {} if saved.prefix is None else {"prefix": saved.prefix}
    return settings | prefix | {"model": _model_json(saved.model, hash_of, draft)}


def lora_to_json(recipe: Stacked | Extracted, family: str, hash_of: HashOf, *, draft: bool = False) -> Json:
    size = recipe.size
    fields = {"family": family, "rank": size.rank, **_given(max_bytes=size.max_bytes), "diffs": size.diffs}
    if isinstance(recipe, Extracted):
        pairs = [[_model_json(model, hash_of, draft) for model in pair] for pair in recipe.pairs]
        return fields | {"extract": [{"tuned": tuned, "base": base} for tuned, base in pairs]}
    loras = [_lora_json(lora, read, hash_of) for lora, read in zip(recipe.loras, recipe.read, strict=True)]
    bases = {"model": recipe.model, "text_encoder": recipe.text_encoder}
    return fields | {"stack": loras} | {role: _model_json(base, hash_of, draft) for role, base in bases.items() if base}


def _model_json(model: Recipe, hash_of: HashOf, draft: bool) -> Json:
    uses = Counter(step for step in steps_in(model) if isinstance(step, Merged))
    numbers: dict[Merged, int] = {}

    def merged(step: Merged) -> Json:
        if step in numbers:
            return {"same_as": numbers[step]}
        fields: Json = {"merge": step.method, "ratio": float(step.ratio), **_given(block_ratios=step.block_ratios)}
        if uses[step] > 1:
            fields["id"] = numbers[step] = len(numbers) + 1
        return fields | {letter: written(recipe) for letter, recipe in zip(_INPUTS, step.inputs, strict=False)}

    def written(step: Recipe) -> Json:
        if isinstance(step, Merged):
            return merged(step)
        if isinstance(step, FromFile):
            assert step.read, "only a recipe that has been built knows its files"
            companions = {role: provenance_json(read, hash_of) for role, read in step.companions.items()}
            return provenance_json(step.read, hash_of) | _given(take=list(step.take)) | companions
        if step.model is None:
            return {"source": IN_MEMORY}
        fields = written(step.model)
        if isinstance(step, Opaque):
            count = fields.get(step.what, 0) + len(step.weights) + _MOST_WEIGHTS * (draft and step.what == EDITED)
            return fields | _given(**{step.what: count})
        loras = [_lora_json(lora, read, hash_of) for lora, read in zip(step.loras, step.read, strict=True)]
        return fields | {"loras": [*fields.get("loras", []), *loras]}

    return written(model)


def _lora_json(lora: Lora, read: Provenance, hash_of: HashOf) -> Json:
    options = _given(block_weights=lora.block_weights.strip(), depth=lora.depth, allow_unmatched=lora.allow_unmatched)
    if lora.strength_for(text=True) != lora.strength:
        options["text_strength"] = float(lora.strength_for(text=True))
    return provenance_json(read, hash_of) | {"strength": float(lora.strength)} | options


def from_json(fields: Mapping[str, Any], locate: Locate) -> SaveRecipe:
    """Reads both format versions. A recipe is data: the only files in the result are those that `locate` gives."""
    numbered: dict[object, Recipe] = {}

    def source(step: Mapping[str, Any]) -> Path:
        return locate(
            str(step["source"]), [{key: str(file[key]) for key in ("name", "sha256")} for file in step["files"]]
        )

    def base(step: Mapping[str, Any]) -> Recipe:
        if "same_as" in step:
            return numbered[step["same_as"]]
        if "merge" in step:
            inputs = tuple(read(step[letter]) for letter in _INPUTS if letter in step)
            ratio, block_ratios = read_number(step["ratio"]), str(step.get("block_ratios", ""))
            numbered[step.get("id")] = merged = Merged(str(step["merge"]), inputs, ratio, block_ratios)
            return merged
        if "files" not in step:
            return Opaque(IN_MEMORY)
        adapter = source(step["llm_adapter"]) if "llm_adapter" in step else None
        return FromFile(source(step), tuple(map(str, step.get("take", ()))), adapter)

    def lora(entry: Mapping[str, Any]) -> Lora:
        depth = int(read_number(entry["depth"])) if "depth" in entry else None
        options = (str(entry.get("block_weights", "")), depth, bool(entry.get("allow_unmatched")))
        return Lora(source(entry), read_number(entry["strength"]), None, *options)

    def read(step: Mapping[str, Any]) -> Recipe:
        recipe = base(step)
        if "loras" in step:
            recipe = WithLoras(recipe, tuple(map(lora, step["loras"])))
        for what in (EDITED, PATCHED):
            recipe = Opaque(what, recipe, ["some"]) if step.get(what) else recipe
        return recipe

    try:
        switches = (bool(fields.get(name)) for name in ("convrot", "fast_fp8"))
        precision = Precision(fields["precision"], str(fields.get("keep_layers", "")), *switches)
        prefix = str(fields["prefix"]) if "prefix" in fields else None
        return SaveRecipe(read(fields["model"]), str(fields["family"]), precision, str(fields["layout"]), prefix)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise WeightloomError(
            f"The recipe is damaged, or is not of a converted or merged model ({type(error).__name__}: "
            f"{str(error)[:60]}). Take it from the header of the file that it was saved with."
        ) from None
