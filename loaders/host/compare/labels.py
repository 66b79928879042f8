"""What stands over Compare's cells."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...files.container import SUFFIXES
from ...lora.library import NAMED_BY_THEIR_FOLDERS
from ..prompts import Node
from .axes import Axis, Value
from .node_classes import title_of

_LONG_TEXT = 40
_GAP = "..."


def title_of_axis(axis: Axis, node: Node) -> str:
    """Say what an axis varies in this node."""
    if axis.each:
        return "without each LoRA" if axis.each == "off" else "only each LoRA"
    if axis.row is not None:
        return f"{axis.field} of {_row_names(axis, node)[axis.row]}"
    if axis.field is not None:
        return f"{axis.field} of {axis.input_name} in {title_of(node)}"
    if axis.find is not None:
        return f"{(axis.find[1:-1] if axis.text else axis.find)[:_LONG_TEXT]!r} in {title_of(node)}"
    return f"{axis.input_name} of {title_of(node)}"


def _row_names(axis: Axis, node: Node) -> list[str]:
    """What to call each row of a LoRAs node: its file, with its folder or its number if that does not tell."""
    paths = [_without_suffix(row["name"]) for row in axis.rows_in(node["inputs"])]
    parts = [[part for part in path.split("/") if part not in NAMED_BY_THEIR_FOLDERS] or [path] for path in paths]
    short = [of_path[-1] for of_path in parts]
    names = [name if short.count(name) == 1 else "/".join(of_path) for name, of_path in zip(short, parts, strict=True)]
    return [name if names.count(name) == 1 else f"{name} (row {row})" for row, name in enumerate(names, 1)]


def labels_of(axis: Axis, node: Node) -> list[str]:
    """Return a label for each of an axis's values."""
    if axis.each:
        names, word = _row_names(axis, node), "without" if axis.each == "off" else "only"
        return [f"{word} {names[value]}" if isinstance(value, int) else f"{value} of them" for value in axis.values]
    texts = [_as_text(value) for value in axis.values]
    if all(text.lower().endswith(SUFFIXES) for text in texts):
        names = [_without_suffix(text) for text in texts]
        if _are_as_distinct(names, texts):
            return names
        return texts
    if max(map(len, texts)) > _LONG_TEXT and len(set(texts)) > 1:
        texts = _what_differs(texts)
    if axis.find is not None:
        return texts
    return [f"{axis.field or axis.input_name}: {text}" for text in texts]


def _as_text(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return " ".join(str(value).split()) or "(empty)"


def _without_suffix(name: str) -> str:
    if name.lower().endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name.replace("\\", "/")


def _are_as_distinct(labels: Sequence[str], texts: Sequence[str]) -> bool:
    return len(set(labels)) == len(set(texts))


def _what_differs(texts: Sequence[str]) -> list[str]:
    """Shorten texts to the words that not all of them have. Where that tells too little, cut off their common ends."""
    shared = _words_of(texts[0])
    for text in texts[1:]:
        shared &= _words_of(text)
    labels = [_without_words(text, shared) for text in texts]
    if shared and _are_as_distinct(labels, texts):
        return labels
    return _without_common_ends(texts)


def _words_of(text: str) -> set[str]:
    return {word.strip(",.") for word in text.split()}


def _without_common_ends(texts: Sequence[str]) -> list[str]:
    start = _shared_length(texts)
    end = _shared_length([text[start:][::-1] for text in texts])
    labels = []
    for text in texts:
        label = text[start : len(text) - end]
        if start:
            label = _GAP + label
        if end:
            label += _GAP
        labels.append(label)
    return labels


def _shared_length(texts: Sequence[str]) -> int:
    """How many characters all the texts start with."""
    length = 0
    for characters in zip(*texts, strict=False):
        if len(set(characters)) > 1:
            break
        length += 1
    return length


def _without_words(text: str, words: set[str]) -> str:
    parts = []
    for is_left_out, run in itertools.groupby(text.split(), key=lambda word: word.strip(",.") in words):
        parts.append(_GAP if is_left_out else " ".join(run))
    return " ".join(parts)
