"""Write a recipe as the JSON in a file's header. docs/reference.md has the fields."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..files.limits import MAX_TENSORS
from ..files.stored import SourceFile
from ..quant.precision import KEEP, Precision
from .lora import Lora
from .lora_export import Extracted, Stacked
from .metadata import FORMAT_VERSION
from .tree import (
    EDITED,
    IN_MEMORY,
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
INPUT_LETTERS = "abc"
"""The keys of the inputs of a merge by ratio."""
COMPANIONS = ("text_encoder", "vae")
HOST_NAMES = "placed_by_comfyui"
INTO_ENCODERS = "loras_in_text_encoders"
_STEP = re.compile(r'"(source|merge|same_as)":')
_LONGEST_COUNT_OF_EDITS = len(f',"{EDITED}":{MAX_TENSORS}')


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


def with_room_to_grow(recipe_text: str) -> str:
    """A recipe's text, padded to the length that it could have once a save has found weights that were edited.

    The room depends on the text alone, so that a rebuild leaves the same and gives the same bytes.
    """
    steps = len(_STEP.findall(recipe_text))
    return recipe_text + " " * steps * _LONGEST_COUNT_OF_EDITS


def to_json(saved: SaveRecipe, hash_of: HashOf) -> Json:
    """The fields of a saved model's recipe."""
    fields: Json = {"family": saved.family, **saved.precision.as_recipe(), "layout": saved.layout}
    if saved.prefix is not None:
        fields["prefix"] = saved.prefix
    fields["model"] = _model_json(saved.model, hash_of)
    for role, companion in zip(COMPANIONS, saved.companions, strict=False):
        fields[role] = _model_json(companion, hash_of)
    return fields


def lora_to_json(recipe: Stacked | Extracted, family: str, hash_of: HashOf) -> Json:
    """The fields of a new LoRA's recipe."""
    lora_format = recipe.format
    fields: Json = {
        "family": family,
        "rank": lora_format.rank,
        **_non_empty(max_bytes=lora_format.max_bytes, header_bytes=lora_format.header_bytes),
        "diffs": lora_format.diffs,
    }
    fields["names"] = lora_format.names
    if isinstance(recipe, Extracted):
        fields["extract"] = [
            {"tuned": _model_json(tuned, hash_of), "base": _model_json(base, hash_of)} for tuned, base in recipe.pairs
        ]
        return fields
    fields["stack"] = _loras_json(recipe, hash_of)
    if recipe.model:
        fields["model"] = _model_json(recipe.model, hash_of)
    if recipe.text_encoder:
        fields["text_encoder"] = _model_json(recipe.text_encoder, hash_of)
    return fields


def _model_json(model: Recipe, hash_of: HashOf) -> Json:
    return _Writer(model, hash_of).write(model)


class _Writer:
    """Writes the steps of one model. A merge that is used again is written once with an `id`, then as `same_as`."""

    def __init__(self, model: Recipe, hash_of: HashOf) -> None:
        self._hash_of = hash_of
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
            if count:
                fields[step.what] = count
        else:
            fields["loras"] = [*fields.get("loras", []), *_loras_json(step, self._hash_of)]
            if step.into_encoders:
                fields[INTO_ENCODERS] = True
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
            for letter, model in zip(INPUT_LETTERS, step.inputs, strict=False):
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
    if read.host_names:
        options[HOST_NAMES] = True
    if lora.trigger_words is not None:
        options["trigger_words"] = lora.trigger_words
    return provenance_json(read, hash_of) | {"strength": float(lora.strength)} | options
