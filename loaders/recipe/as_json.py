"""A recipe as it stands in a header, and back. docs/saving.md describes the fields."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..files.stored import SourceFile
from ..quant.precision import KEEP, Precision
from .lora import Lora, check_count
from .lora_export import Extracted, LoraSize, Stacked
from .metadata import FORMAT_VERSION
from .tree import (
    DEFAULT_DENSITY,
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
Locate = Callable[[str, Sequence[Mapping[str, Any]]], Path]
"""Finds a source, given its name and the name, SHA-256 and perhaps size of each of its files."""
_INPUTS = "abc"
_COMPANIONS = ("text_encoder", "vae")
_MOST_WEIGHTS = 10**6


@dataclass(frozen=True)
class SaveRecipe:
    """A model's recipe, and how it was written."""

    model: Recipe
    family: str
    precision: Precision = KEEP
    layout: str = "native"
    prefix: str | None = None
    companions: tuple[Recipe, ...] = ()
    """The text encoder and the VAE of an all-in-one file."""


def provenance_json(read: Provenance, hash_of: HashOf) -> Json:
    files = [{"name": file.path.name, "sha256": hash_of(file), "bytes": file.size} for file in read.files]
    return {
        "source": read.name,
        "files": files,
        **_given(credit=read.credit, licence=read.licence, made_from=read.made_from),
    }


def _given(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def header_text(fields: Json) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, separators=(",", ":"))


def to_json(saved: SaveRecipe, hash_of: HashOf, *, draft: bool = False) -> Json:
    """A `draft` is at least as long as the recipe can turn out to be once the weights have been read."""
    settings = {"family": saved.family, **saved.precision.as_recipe(), "layout": saved.layout}
    prefix = {} if saved.prefix is None else {"prefix": saved.prefix}
    models = zip(("model", *_COMPANIONS), (saved.model, *saved.companions), strict=False)
    return settings | prefix | {role: _model_json(model, hash_of, draft) for role, model in models}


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
        amounts = {"weights": list(map(float, step.shares))} if step.shares else {"ratio": float(step.ratio)}
        fields: Json = {"merge": step.method, **amounts, **_given(block_ratios=step.block_ratios)}
        if uses[step] > 1:
            fields["id"] = numbers[step] = len(numbers) + 1
        if step.shares:
            fields["models"] = [written(recipe) for recipe in step.inputs]
            if step.base:
                fields |= {"density": float(step.density), "seed": step.seed, "base": written(step.base)}
            return fields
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


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, IndexError) as error:
        raise WeightloomError(
            f"The recipe is damaged, or is not of a converted or merged model ({type(error).__name__}: "
            f"{str(error)[:60]}). Take it from the header of the file that it was saved with."
        ) from None


def from_json(fields: Mapping[str, Any], locate: Locate) -> SaveRecipe:
    """Reads both format versions. A recipe is data: the only files in the result are those that `locate` gives."""
    with _as_damage():
        switches = (_switch(fields, name) for name in ("convrot", "fast_fp8"))
        precision = Precision(fields["precision"], str(fields.get("keep_layers", "")), *switches)
        prefix = str(fields["prefix"]) if "prefix" in fields else None
        roles = ["model", *_COMPANIONS * any(role in fields for role in _COMPANIONS)]
        model, *companions = (_Reader(locate).model(fields[role]) for role in roles)
        return SaveRecipe(model, str(fields["family"]), precision, str(fields["layout"]), prefix, tuple(companions))


def lora_from_json(fields: Mapping[str, Any], locate: Locate) -> Stacked | Extracted:
    with _as_damage():
        size = LoraSize(_whole(fields["rank"]), _whole(fields.get("max_bytes", 0)), _switch(fields, "diffs", True))
        if "extract" in fields:
            (first, *others) = (
                (_Reader(locate).model(pair["tuned"]), _Reader(locate).model(pair["base"]))
                for pair in fields["extract"]
            )
            return Extracted(size, (first, *others))
        bases = (_Reader(locate).model(fields[role]) if role in fields else None for role in ("model", "text_encoder"))
        return Stacked(size, _Reader(locate).loras(fields["stack"]), (), *bases)


def _switch(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := fields.get(name, default), bool):
        raise ValueError(f"{name} is neither true nor false")
    return value


def _whole(value: object) -> int:
    if type(value) is not int and not read_number(value).is_integer():
        raise ValueError(f"{value} is not a whole number")
    return value if type(value) is int else int(read_number(value))


class _Reader:
    def __init__(self, locate: Locate) -> None:
        self._locate, self._numbered = locate, dict[object, Recipe]()

    def model(self, step: Mapping[str, Any]) -> Recipe:
        recipe = self._base(step)
        if "loras" in step:
            recipe = WithLoras(recipe, self.loras(step["loras"]))
        for what in (EDITED, PATCHED):
            recipe = Opaque(what, recipe, ["some"]) if step.get(what) else recipe
        return recipe

    def loras(self, entries: Sequence[Mapping[str, Any]]) -> tuple[Lora, ...]:
        check_count(entries)
        return tuple(
            Lora(
                self._source(entry),
                read_number(entry["strength"]),
                read_number(entry["text_strength"]) if "text_strength" in entry else None,
                str(entry.get("block_weights", "")),
                _whole(entry["depth"]) if "depth" in entry else None,
                _switch(entry, "allow_unmatched"),
            )
            for entry in entries
        )

    def _source(self, step: Mapping[str, Any], beside: Sequence[Mapping[str, Any]] = ()) -> Path:
        files = [
            {"name": str(file["name"]), "sha256": str(file["sha256"]).strip().lower(), "bytes": file.get("bytes")}
            for file in (step["files"][0], *step["files"][1:], *beside)
        ]
        return self._locate(str(step["source"]), files)

    def _base(self, step: Mapping[str, Any]) -> Recipe:
        if "same_as" in step:
            return self._numbered[step["same_as"]]
        if "merge" in step:
            self._numbered[step.get("id")] = merged = self._merged(step)
            return merged
        if "files" not in step:
            return Opaque(IN_MEMORY)
        beside = [file for role in ("tokenizer", "config") if role in step for file in step[role]["files"]]
        adapter = self._source(step["llm_adapter"]) if "llm_adapter" in step else None
        return FromFile(self._source(step, beside), tuple(map(str, step.get("take", ()))), adapter)

    def _merged(self, step: Mapping[str, Any]) -> Merged:
        models = step["models"] if "models" in step else [step[letter] for letter in _INPUTS if letter in step]
        return Merged(
            str(step["merge"]),
            tuple(map(self.model, models)),
            1.0 if "models" in step else read_number(step["ratio"]),
            str(step.get("block_ratios", "")),
            tuple(map(read_number, step.get("weights", ()))),
            self.model(step["base"]) if "base" in step else None,
            read_number(step.get("density", DEFAULT_DENSITY)),
            _whole(step.get("seed", 0)),
        )
