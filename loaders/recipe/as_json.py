"""Write a recipe as the JSON in a file's header, and read it back. docs/reference.md has the fields."""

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
"""Gives a file's SHA-256."""
Locate = Callable[[str, Sequence[Mapping[str, Any]]], Path]
"""Finds a source, given its name and the name, SHA-256 and perhaps size of each of its files."""
_INPUT_LETTERS = "abc"
"""The keys of the inputs of a merge by ratio."""
_COMPANIONS = ("text_encoder", "vae")
_MOST_WEIGHTS = 10**6
"""More weights than any model has. A draft counts this many as edited, to leave room for the real count."""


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
    """The fields that name a source, identify its files and credit it."""
    files = [{"name": file.path.name, "sha256": hash_of(file), "bytes": file.size} for file in read.files]
    return {
        "source": read.name,
        "files": files,
        **_non_empty(credit=read.credit, licence=read.licence, made_from=read.made_from),
    }


def _non_empty(**fields: object) -> Json:
    """The fields that are not empty, zero, False or None."""
    return {key: value for key, value in fields.items() if value}


def header_text(fields: Json) -> str:
    """A recipe's fields as compact JSON, with the format version first."""
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, separators=(",", ":"))


def to_json(saved: SaveRecipe, hash_of: HashOf, *, draft: bool = False) -> Json:
    """The fields of a saved model's recipe.

    A `draft` is at least as long as the recipe can turn out to be once the weights have been read.
    """
    fields: Json = {"family": saved.family, **saved.precision.as_recipe(), "layout": saved.layout}
    if saved.prefix is not None:
        fields["prefix"] = saved.prefix
    fields["model"] = _model_json(saved.model, hash_of, draft=draft)
    for role, companion in zip(_COMPANIONS, saved.companions, strict=False):
        fields[role] = _model_json(companion, hash_of, draft=draft)
    return fields


def lora_to_json(recipe: Stacked | Extracted, family: str, hash_of: HashOf, *, draft: bool = False) -> Json:
    """The fields of a new LoRA's recipe. `draft` is as for `to_json`."""
    size = recipe.size
    fields: Json = {"family": family, "rank": size.rank, **_non_empty(max_bytes=size.max_bytes), "diffs": size.diffs}
    if isinstance(recipe, Extracted):
        fields["extract"] = [
            {"tuned": _model_json(tuned, hash_of, draft=draft), "base": _model_json(base, hash_of, draft=draft)}
            for tuned, base in recipe.pairs
        ]
        return fields
    fields["stack"] = _loras_json(recipe, hash_of)
    if recipe.model:
        fields["model"] = _model_json(recipe.model, hash_of, draft=draft)
    if recipe.text_encoder:
        fields["text_encoder"] = _model_json(recipe.text_encoder, hash_of, draft=draft)
    return fields


def _model_json(model: Recipe, hash_of: HashOf, *, draft: bool) -> Json:
    return _Writer(model, hash_of, draft=draft).write(model)


class _Writer:
    """Writes the steps of one model. A merge that is used again is written once with an `id`, then as `same_as`."""

    def __init__(self, model: Recipe, hash_of: HashOf, *, draft: bool) -> None:
        self._hash_of = hash_of
        self._draft = draft
        self._merge_uses = Counter(step for step in steps_in(model) if isinstance(step, Merged))
        self._merge_ids: dict[Merged, int] = {}

    def write(self, step: Recipe) -> Json:
        """The fields of a step. LoRAs and opaque steps add theirs to those of the model under them."""
        if isinstance(step, Merged):
            return self._merge(step)
        if isinstance(step, FromFile):
            return self._file(step)
        if step.model is None:
            return {"source": IN_MEMORY}
        fields = self.write(step.model)
        if isinstance(step, Opaque):
            count = fields.get(step.what, 0) + len(step.weights)
            if self._draft and step.what == EDITED:
                count += _MOST_WEIGHTS
            if count:
                fields[step.what] = count
        else:
            fields["loras"] = [*fields.get("loras", []), *_loras_json(step, self._hash_of)]
        return fields

    def _file(self, step: FromFile) -> Json:
        assert step.read, "only a recipe that has been built knows its files"
        companions = {role: provenance_json(read, self._hash_of) for role, read in step.companions.items()}
        return provenance_json(step.read, self._hash_of) | _non_empty(take=list(step.take)) | companions

    def _merge(self, step: Merged) -> Json:
        if step in self._merge_ids:
            return {"same_as": self._merge_ids[step]}

        fields: Json = {"merge": step.method}
        if step.shares:
            fields["weights"] = [float(share) for share in step.shares]
        else:
            fields["ratio"] = float(step.ratio)
        if step.block_ratios:
            fields["block_ratios"] = step.block_ratios
        if self._merge_uses[step] > 1:
            self._merge_ids[step] = len(self._merge_ids) + 1
            fields["id"] = self._merge_ids[step]

        if step.shares:
            fields["models"] = [self.write(model) for model in step.inputs]
            if step.base:
                fields["density"] = float(step.density)
                fields["seed"] = step.seed
                fields["base"] = self.write(step.base)
        else:
            for letter, model in zip(_INPUT_LETTERS, step.inputs, strict=False):
                fields[letter] = self.write(model)
        return fields


def _loras_json(step: WithLoras | Stacked, hash_of: HashOf) -> list[Json]:
    return [_lora_json(lora, read, hash_of) for lora, read in zip(step.loras, step.read, strict=True)]


def _lora_json(lora: Lora, read: Provenance, hash_of: HashOf) -> Json:
    options = _non_empty(
        block_weights=lora.block_weights.strip(), depth=lora.depth, allow_unmatched=lora.allow_unmatched
    )
    text_strength = lora.strength_for(text=True)
    if text_strength != lora.strength:
        options["text_strength"] = float(text_strength)
    if lora.trigger_words is not None:
        options["trigger_words"] = lora.trigger_words
    return provenance_json(read, hash_of) | {"strength": float(lora.strength)} | options


@contextmanager
def _as_damage() -> Iterator[None]:
    """Turn whatever a missing or mistyped field raises into one error for the user."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, IndexError) as error:
        raise WeightloomError(
            f"The recipe is damaged, or is not of a converted or merged model ({type(error).__name__}: "
            f"{str(error)[:60]}). Take it from the header of the file that it was saved with."
        ) from None


def from_json(fields: Mapping[str, Any], locate: Locate) -> SaveRecipe:
    """Read a saved model's recipe, in either format version.

    A recipe is data: the only files in the result are those that `locate` gives.
    """
    with _as_damage():
        precision = Precision(
            fields["precision"],
            keep_layers=str(fields.get("keep_layers", "")),
            convrot=_read_bool(fields, "convrot"),
            fast_fp8=_read_bool(fields, "fast_fp8"),
        )
        prefix = str(fields["prefix"]) if "prefix" in fields else None
        model = _read_model(fields["model"], locate)
        companions: tuple[Recipe, ...] = ()
        if any(role in fields for role in _COMPANIONS):  # an all-in-one file must have both
            companions = tuple(_read_model(fields[role], locate) for role in _COMPANIONS)
        return SaveRecipe(
            model,
            family=str(fields["family"]),
            precision=precision,
            layout=str(fields["layout"]),
            prefix=prefix,
            companions=companions,
        )


def lora_from_json(fields: Mapping[str, Any], locate: Locate) -> Stacked | Extracted:
    """Read a new LoRA's recipe."""
    with _as_damage():
        size = LoraSize(
            rank=_read_int(fields["rank"]),
            max_bytes=_read_int(fields.get("max_bytes", 0)),
            diffs=_read_bool(fields, "diffs", default=True),
        )
        if "extract" in fields:
            pairs = [
                (_read_model(pair["tuned"], locate), _read_model(pair["base"], locate)) for pair in fields["extract"]
            ]
            first, *others = pairs  # raises if there are none
            return Extracted(size, (first, *others))
        loras = _Reader(locate).loras(fields["stack"])
        bases = {role: _read_model(fields[role], locate) for role in ("model", "text_encoder") if role in fields}
        return Stacked(size, loras, model=bases.get("model"), text_encoder=bases.get("text_encoder"))


def _read_bool(fields: Mapping[str, Any], name: str, *, default: bool = False) -> bool:
    value = fields.get(name, default)
    if not isinstance(value, bool):
        raise ValueError(f"{name} is neither true nor false")
    return value


def _read_int(value: object) -> int:
    if type(value) is int:  # not through a float, which would round a large seed
        return value
    number = read_number(value)
    if not number.is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(number)


def _read_model(step: Mapping[str, Any], locate: Locate) -> Recipe:
    return _Reader(locate).model(step)


class _Reader:
    """Reads the steps of one model, and remembers its merges by `id` for `same_as` to refer to."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._merges_by_id: dict[object, Recipe] = {}

    def model(self, step: Mapping[str, Any]) -> Recipe:
        recipe = self._base(step)
        if "loras" in step:
            recipe = WithLoras(recipe, self.loras(step["loras"]))
        for what in (EDITED, PATCHED):
            if step.get(what):
                recipe = Opaque(what, recipe, ["some"])  # the JSON counts the weights, but does not name them
        return recipe

    def loras(self, entries: Sequence[Mapping[str, Any]]) -> tuple[Lora, ...]:
        check_count(entries)
        return tuple(self._lora(entry) for entry in entries)

    def _lora(self, entry: Mapping[str, Any]) -> Lora:
        return Lora(
            self._source(entry),
            strength=read_number(entry["strength"]),
            text_strength=read_number(entry["text_strength"]) if "text_strength" in entry else None,
            block_weights=str(entry.get("block_weights", "")),
            depth=_read_int(entry["depth"]) if "depth" in entry else None,
            allow_unmatched=_read_bool(entry, "allow_unmatched"),
            trigger_words=entry.get("trigger_words"),
        )

    def _source(self, step: Mapping[str, Any], sidecars: Sequence[Mapping[str, Any]] = ()) -> Path:
        """Locate the source that has a step's files, and these sidecars too."""
        first_file = step["files"][0]  # raises if there are none
        files = [
            {"name": str(file["name"]), "sha256": str(file["sha256"]).strip().lower(), "bytes": file.get("bytes")}
            for file in (first_file, *step["files"][1:], *sidecars)
        ]
        return self._locate(str(step["source"]), files)

    def _base(self, step: Mapping[str, Any]) -> Recipe:
        """The file or merge that a step's LoRAs and opaque changes are on top of."""
        if "same_as" in step:
            return self._merges_by_id[step["same_as"]]
        if "merge" in step:
            merged = self._merge(step)
            self._merges_by_id[step.get("id")] = merged
            return merged
        if "files" not in step:
            return Opaque(IN_MEMORY)
        return self._file(step)

    def _file(self, step: Mapping[str, Any]) -> FromFile:
        sidecars: list[Mapping[str, Any]] = []
        for role in ("tokenizer", "config"):
            if role in step:
                sidecars.extend(step[role]["files"])
        adapter = self._source(step["llm_adapter"]) if "llm_adapter" in step else None
        source = self._source(step, sidecars)
        return FromFile(source, take=tuple(map(str, step.get("take", ()))), llm_adapter=adapter)

    def _merge(self, step: Mapping[str, Any]) -> Merged:
        is_by_ratio = "models" not in step
        models = self._lettered_inputs(step) if is_by_ratio else step["models"]
        return Merged(
            method=str(step["merge"]),
            inputs=tuple(map(self.model, models)),
            ratio=read_number(step["ratio"]) if is_by_ratio else 1.0,
            block_ratios=str(step.get("block_ratios", "")),
            shares=tuple(map(read_number, step.get("weights", ()))),
            base=self.model(step["base"]) if "base" in step else None,
            density=read_number(step.get("density", DEFAULT_DENSITY)),
            seed=_read_int(step.get("seed", 0)),
        )

    @staticmethod
    def _lettered_inputs(step: Mapping[str, Any]) -> list[Json]:
        return [step[letter] for letter in _INPUT_LETTERS if letter in step]
