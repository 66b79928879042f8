"""Guess which model a LoRA was made for, so that an error can name it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

from ..core.weights import Described
from ..families import FAMILIES
from ..families.base import Family
from ..families.relatives import is_embedding
from .conventions import other_model_of
from .keys import module_name, parse_key
from .names import Placement, Target, is_text_module, recognise

_Size = tuple[int, int]
_MAX_LABEL_LENGTH = 60
_MOST_ODD_SHARE = 0.1  # a damaged layer or two do not make another model
_BLOCK_NUMBER = re.compile(r"(?<=[._])[0-9]+(?=[._])")


def family_of(modules: Iterable[str]) -> Family | None:
    """The family that knows at least half of the names, text-encoder modules aside unless that is all."""
    modules = list(modules)
    diffusion_modules = [name for name in modules if not is_text_module(name)]
    voters = diffusion_modules or modules
    votes: Counter[Family] = Counter()
    for name in voters:
        votes.update(recognise(name).families)
    best = max(FAMILIES, key=lambda family: votes[family])
    if votes[best] and votes[best] * 2 >= len(voters):
        return best
    return None


def only_looks_like(family: Family, tensors: Mapping[str, Described], metadata: Mapping[str, str]) -> bool:
    """Whether a LoRA that has a family's names is for another model, as Lumina 2's have Z-Image's, and LTX's Anima's.

    One that does not have the published sizes must have the published proportions, and its header must agree.
    """
    if family.kind != "model":
        return False
    published = _published(family)
    layers = _layers_by_kind(tensors)
    sizes = _with_published_sizes(layers, published.find)
    if all(own == theirs for own, theirs in sizes):
        return False
    stated = _letters(_stated_model(metadata))
    if stated and _letters(family.label) not in stated:
        return True
    part = family.companions.part
    if part and _has_the_proportions(_with_published_sizes(layers, partial(published.find_in_part, part=part))):
        return False
    return not _has_the_proportions(sizes)


@cache
def _published(family: Family) -> Target:
    return Target(family.label, family.shapes(family.published[0]), family, text=False)


def _layers_by_kind(tensors: Mapping[str, Described]) -> Counter[tuple[str, _Size]]:
    """Count a LoRA's pairs by their size and by the name that they would have in the first block."""
    rows = {}
    columns = {}
    for name, tensor in tensors.items():
        key = parse_key(name)
        if key and key.role == "up":
            rows[key.module] = tensor.rows
        elif key and key.role == "down":
            columns[key.module] = tensor.columns
    layers: Counter[tuple[str, _Size]] = Counter()
    for module in rows.keys() & columns.keys():
        layers[_BLOCK_NUMBER.sub("0", module, count=1), (rows[module], columns[module])] += 1
    return layers


def _with_published_sizes(
    layers: Counter[tuple[str, _Size]], find: Callable[[str], Placement | None]
) -> Counter[tuple[_Size, _Size]]:
    """Count the layers that have a place, by their own size and that of the place."""
    sizes: Counter[tuple[_Size, _Size]] = Counter()
    for (module, size), count in layers.items():
        place = find(module)
        if place and not is_text_module(module):
            sizes[size, (place.slot.rows, place.slot.columns)] += count
    return sizes


def _has_the_proportions(sizes: Counter[tuple[_Size, _Size]]) -> bool:
    """Whether nearly every layer is square, or three squares as a fused q, k and v is, just where its place is."""
    odd = sum(count for (own, theirs), count in sizes.items() if _squares(own) != _squares(theirs))
    return bool(sizes) and odd <= _MOST_ODD_SHARE * sizes.total()


def _squares(size: _Size) -> int:
    rows, columns = size
    return next((count for count in (1, 3) if rows == count * columns), 0)


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())


def _stated_model(metadata: Mapping[str, str]) -> str:
    return metadata.get("ss_base_model_version") or metadata.get("modelspec.architecture", "").partition("/")[0]


def made_for(tensors: Mapping[str, Described], metadata: Mapping[str, str]) -> str | None:
    """The name of the model that a LoRA is for, from its tensors or else its header. None if neither tells."""
    modules = {module_name(key) for key in tensors if not is_embedding(key)}
    other_model = other_model_of(modules)
    if other_model:
        return other_model
    family = family_of(modules)
    if family and not only_looks_like(family, tensors, metadata):
        return family.lora.label or family.label
    return _stated_model(metadata)[:_MAX_LABEL_LENGTH] or None
