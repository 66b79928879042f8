"""Read a recipe's JSON, of any format version. People edit it, so every field is checked, by name.

A recipe is data: the only files in the result are those that `locate` gives.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..merge.methods import METHODS
from ..quant.precision import Precision
from ..recipe.as_json import COMPANIONS, HOST_NAMES, INPUT_LETTERS, INTO_ENCODERS, SaveRecipe
from ..recipe.lora import Lora, check_count
from ..recipe.lora_export import NAMES, Extracted, LoraFormat, Stacked
from ..recipe.metadata import KEEP_TRAINING, RESULT_HASH
from ..recipe.tree import (
    DEFAULT_DENSITY,
    EDITED,
    IN_MEMORY,
    PATCHED,
    RENAMED,
    FromFile,
    Merged,
    Opaque,
    Recipe,
    WithLoras,
)

Locate = Callable[[str, Sequence[Mapping[str, Any]]], Path]
"""Finds a source, given its name and the name, SHA-256 and perhaps size of each of its files."""

_AT_THE_TOP = ("format_version", "family", "card", KEEP_TRAINING, RESULT_HASH)
_IN_A_SOURCE = ("source", "files", "credit", "licence", "made_from")
_ON_ANY_MODEL = ("loras", INTO_ENCODERS, EDITED, PATCHED, RENAMED)
_SIDECARS = ("tokenizer", "config")
_LORA_OPTIONS = ("strength", "text_strength", "block_weights", "depth", "allow_unmatched", "trigger_words", HOST_NAMES)
_PRECISION_OPTIONS = ("keep_layers", "convrot", "fast_fp8")
_TYPE_NAMES = {str: "text in quotes", bool: "true or false", list: "a list in [ ]", dict: "fields in { }"}
_REQUIRED: Any = object()


class _Fields:
    """One JSON object of a recipe. It knows where it is, so that an error can say."""

    def __init__(self, values: Mapping[str, Any], file_name: str, place: str = "") -> None:
        self._values = values
        self._file_name = file_name
        self._place = place

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def error(self, key: str, problem: str) -> WeightloomError:
        return WeightloomError(f"In the recipe of {self._file_name}, {self._place}{key[:60]} {problem}")

    def allow_only(self, what: str, *keys: str) -> None:
        """Refuse any field but these. `what` says what this object is."""
        for key in self._values:
            if key in keys:
                continue
            nearest = difflib.get_close_matches(key[:60], keys, n=1)
            remedy = f"Did you mean {nearest[0]}?" if nearest else f"Remove it, or use one of {', '.join(keys)}."
            raise self.error(key, f"is not a field of {what}. {remedy}")

    def _value(self, key: str) -> Any:
        if key not in self._values:
            raise self.error(key, "is missing. Add it.")
        return self._values[key]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self._values and default is not _REQUIRED:
            return default
        value = self._value(key)
        if not isinstance(value, kind):
            raise self.error(key, f"is {str(value)[:40]}. Use {_TYPE_NAMES[kind]}.")
        return value

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._values and default is not _REQUIRED:
            return default
        return self._as_number(key, self._value(key))

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(self._as_number(key, value) for value in self.get(key, list, []))

    def whole_number(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._values and default is not _REQUIRED:
            return default
        value = self._value(key)
        if type(value) is int:  # not through a float, which would round a large seed
            return value
        number = self._as_number(key, value)
        if not number.is_integer():
            raise self.error(key, f"is {number:g}. Use a whole number.")
        return int(number)

    def _as_number(self, key: str, value: object) -> float:
        try:
            return read_number(str(value) if isinstance(value, bool) else value)
        except (ValueError, TypeError, OverflowError):
            raise self.error(key, f"has {str(value)[:40]}. Use a number such as 0.5.") from None

    def inner(self, key: str) -> _Fields:
        return _Fields(self.get(key, dict), self._file_name, f"{self._place}{key}.")

    def each(self, key: str, *, may_be_empty: bool = False) -> list[_Fields]:
        """The objects in a list."""
        entries = self.get(key, list)
        if not entries and not may_be_empty:
            raise self.error(key, "is empty. Give it at least one entry.")
        by_position = {f"{key}[{position}]": entry for position, entry in enumerate(entries)}
        numbered = _Fields(by_position, self._file_name, self._place)
        return [numbered.inner(position) for position in by_position]


def from_json(values: Mapping[str, Any], locate: Locate, file_name: str) -> SaveRecipe:
    """Read a saved model's recipe. `file_name` is for errors."""
    fields = _Fields(values, file_name)
    if "repack" in fields:
        raise WeightloomError(f"{file_name} was repacked, and has no recipe to rebuild. Run `weightloom repack` again.")
    options = ("precision", *_PRECISION_OPTIONS, "layout", "prefix")
    _check_top(fields, "a model's recipe", *options, "model", *COMPANIONS)
    precision = _read_precision(fields)
    model = _read_model(fields.inner("model"), locate)
    companions: tuple[Recipe, ...] = ()
    if any(role in fields for role in COMPANIONS):  # an all-in-one file must have both
        companions = tuple(_read_model(fields.inner(role), locate) for role in COMPANIONS)
    return SaveRecipe(
        model,
        family=fields.get("family", str),
        precision=precision,
        layout=fields.get("layout", str),
        prefix=fields.get("prefix", str, None),
        companions=companions,
    )


def lora_from_json(values: Mapping[str, Any], locate: Locate, file_name: str) -> Stacked | Extracted:
    """Read a new LoRA's recipe. `file_name` is for errors."""
    fields = _Fields(values, file_name)
    inputs = ("extract",) if "extract" in fields else ("stack", "model", "text_encoder")
    _check_top(fields, "this LoRA's recipe", "rank", "max_bytes", "header_bytes", "diffs", "names", *inputs)
    lora_format = LoraFormat(
        rank=fields.whole_number("rank"),
        max_bytes=fields.whole_number("max_bytes", 0),
        diffs=fields.get("diffs", bool, True),
        names=fields.get("names", str, NAMES[0]),
        header_bytes=fields.whole_number("header_bytes", 0),
    )
    if "extract" in fields:
        return Extracted(lora_format, tuple(_read_pair(pair, locate) for pair in fields.each("extract")))
    loras = _Reader(locate).loras(fields.each("stack"))
    bases = {role: _read_model(fields.inner(role), locate) for role in ("model", "text_encoder") if role in fields}
    return Stacked(lora_format, loras, model=bases.get("model"), text_encoder=bases.get("text_encoder"))


def _check_top(fields: _Fields, what: str, *keys: str) -> None:
    fields.allow_only(what, *_AT_THE_TOP, *keys)
    fields.get("family", str)
    fields.get("card", dict, {})
    fields.get(KEEP_TRAINING, bool, False)
    fields.get(RESULT_HASH, str, "")


def _read_precision(fields: _Fields) -> Precision:
    precision = Precision(
        fields.get("precision", str),
        keep_layers=fields.get("keep_layers", str, ""),
        convrot=fields.get("convrot", bool, False),
        fast_fp8=fields.get("fast_fp8", bool, False),
    )
    if fields.whole_number("format_version", 0) != 1:  # which recorded options that did nothing
        for option in precision.idle_options():
            raise fields.error(option, f"does nothing with precision {precision.name}. Remove it.")
    return precision


def _read_pair(pair: _Fields, locate: Locate) -> tuple[Recipe, Recipe]:
    pair.allow_only("an extraction", "tuned", "base")
    return _read_model(pair.inner("tuned"), locate), _read_model(pair.inner("base"), locate)


def _read_model(step: _Fields, locate: Locate) -> Recipe:
    return _Reader(locate).model(step)


class _Reader:
    """Reads the steps of one model, and remembers its merges by `id` for `same_as` to refer to."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._merges_by_id: dict[int, Recipe] = {}

    def model(self, step: _Fields) -> Recipe:
        recipe = self._base(step)
        if "loras" in step:
            loras = self.loras(step.each("loras", may_be_empty=True))
            recipe = WithLoras(recipe, loras, into_encoders=step.get(INTO_ENCODERS, bool, False))
        for what in (EDITED, PATCHED, RENAMED):
            if step.whole_number(what, 0):
                recipe = Opaque(what, recipe, ["some"])  # the JSON counts the weights, but does not name them
        return recipe

    def loras(self, entries: Sequence[_Fields]) -> tuple[Lora, ...]:
        check_count(entries)
        return tuple(self._lora(entry) for entry in entries)

    def _lora(self, entry: _Fields) -> Lora:
        entry.allow_only("a LoRA", *_IN_A_SOURCE, *_LORA_OPTIONS)
        if entry.get(HOST_NAMES, bool, False):
            raise WeightloomError(
                f"This recipe includes {entry.get('source', str)[:160]}, whose layers have names that only ComfyUI "
                "can match to the model's. Run its workflow again there."
            )
        return Lora(
            self._source(entry),
            strength=entry.number("strength"),
            text_strength=entry.number("text_strength", None),
            block_weights=entry.get("block_weights", str, ""),
            depth=entry.whole_number("depth", None),
            allow_unmatched=entry.get("allow_unmatched", bool, False),
            trigger_words=entry.get("trigger_words", str, None),
        )

    def _source(self, step: _Fields, sidecars: Sequence[_Fields] = ()) -> Path:
        """Locate the source that has a step's files, and these sidecars too."""
        files = []
        for file in (*step.each("files"), *sidecars):
            file.allow_only("a file", "name", "sha256", "bytes")
            sha256 = file.get("sha256", str).strip().lower()
            files.append({"name": file.get("name", str), "sha256": sha256, "bytes": file.whole_number("bytes", None)})
        return self._locate(step.get("source", str), files)

    def _base(self, step: _Fields) -> Recipe:
        """The file or merge that a step's LoRAs and opaque changes are on top of."""
        if "same_as" in step:
            return self._earlier_merge(step)
        if "merge" in step:
            merged = self._merge(step)
            if "id" in step:
                self._merges_by_id[step.whole_number("id")] = merged
            return merged
        if "files" not in step and step.get("source", str, "") == IN_MEMORY:
            return Opaque(IN_MEMORY)
        if any(key in step for key in ("a", "models")):
            step.get("merge", str)  # which says that it is missing
        return self._file(step)

    def _earlier_merge(self, step: _Fields) -> Recipe:
        step.allow_only("a merge that is used again", "same_as", *_ON_ANY_MODEL)
        merge_id = step.whole_number("same_as")
        if merge_id not in self._merges_by_id:
            raise step.error("same_as", f"is {merge_id}, but no earlier merge has that id. Correct it.")
        return self._merges_by_id[merge_id]

    def _file(self, step: _Fields) -> FromFile:
        step.allow_only("a model's file", *_IN_A_SOURCE, "take", "llm_adapter", *_SIDECARS, *_ON_ANY_MODEL)
        sidecars = []
        for role in _SIDECARS:
            if role in step:
                sidecars += self._companion(step, role).each("files")
        adapter = self._source(self._companion(step, "llm_adapter")) if "llm_adapter" in step else None
        take = tuple(map(str, step.get("take", list, [])))
        return FromFile(self._source(step, sidecars), take=take, llm_adapter=adapter)

    @staticmethod
    def _companion(step: _Fields, role: str) -> _Fields:
        companion = step.inner(role)
        companion.allow_only(f"a model's {role}", *_IN_A_SOURCE)
        return companion

    def _merge(self, step: _Fields) -> Merged:
        name = step.get("merge", str)
        if name not in METHODS:
            raise step.error("merge", f"is {name[:40]}, which is no method. Use one of {', '.join(METHODS)}.")
        method = METHODS[name]
        letters = INPUT_LETTERS[: method.most]
        keys = ["weights", "models"] if method.weighted else ["ratio", *letters]
        if method.against_base:
            keys += ["base", "density", "seed"]
        step.allow_only(f"a merge by {name}", "merge", *keys, "block_ratios", "id", *_ON_ANY_MODEL)

        inputs = step.each("models") if method.weighted else [step.inner(letter) for letter in letters]
        return Merged(
            method=name,
            inputs=tuple(map(self.model, inputs)),
            ratio=1.0 if method.weighted else step.number("ratio"),
            block_ratios=step.get("block_ratios", str, ""),
            shares=step.numbers("weights"),
            base=self.model(step.inner("base")) if method.against_base else None,
            density=step.number("density", DEFAULT_DENSITY),
            seed=step.whole_number("seed", 0),
        )
