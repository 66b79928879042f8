"""The steps that make a model. A job writes them down, building fills in what was read, and a save records them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..files.sources import Source
from ..files.stored import SourceFile
from .lora import Lora

MAX_MERGE_DEPTH = 64


@dataclass(frozen=True)
class Provenance:
    """What a source turned out to be when it was opened."""

    name: str
    files: tuple[SourceFile, ...]
    licence: Mapping[str, str] = field(default_factory=dict)
    made_from: Mapping[str, Any] | str | None = None
    """Its own recipe as JSON, if Weightloom saved it; or a few words on why that was left out."""


@dataclass(frozen=True, eq=False)
class FromFile:
    source: Source
    take: tuple[str, ...] = ()
    """The names of the families that will do. With none, the source's main model is taken."""
    llm_adapter: Source | None = None
    read: Provenance | None = None
    companions: Mapping[str, Provenance] = field(default_factory=dict)
    """Other sources that completed it, by role."""


@dataclass(frozen=True, eq=False)
class WithLoras:
    model: Recipe
    loras: tuple[Lora, ...]
    read: tuple[Provenance, ...] = ()


@dataclass(frozen=True, eq=False)
class Merged:
    method: str
    inputs: tuple[Recipe, ...]
    ratio: float
    block_ratios: str = ""

    @cached_property
    def depth(self) -> int:
        return 1 + max((step.depth for recipe in self.inputs if isinstance(step := base_of(recipe), Merged)), default=0)


@dataclass(frozen=True, eq=False)
class Opaque:
    """A step that can be named but not repeated."""

    what: str
    """One of OPAQUE_STEPS."""
    model: Recipe | None = None
    weights: Collection[str] = ()
    """The names that it changed. A save may learn of more while it streams; with none, it did not happen."""


IN_MEMORY = "a model in memory"
PATCHED = "weights_patched_by_other_nodes"
EDITED = "weights_edited_in_place"
OPAQUE_STEPS = {IN_MEMORY: IN_MEMORY, PATCHED: "other nodes' patches", EDITED: "another node's edits in place"}

Recipe = FromFile | WithLoras | Merged | Opaque


def with_loras(model: Recipe, loras: tuple[Lora, ...]) -> Recipe:
    return WithLoras(model, loras) if loras else model


def base_of(recipe: Recipe) -> Recipe:
    """The source or merge that everything else in a recipe is on top of."""
    while isinstance(recipe, WithLoras | Opaque) and recipe.model is not None:
        recipe = recipe.model
    return recipe


def steps_in(recipe: Recipe) -> Iterator[Recipe]:
    """A step that is used several times comes once for each use, but what is under it comes only once."""
    seen, waiting = set(), [recipe]
    while waiting:
        yield (step := waiting.pop())
        if step not in seen:
            seen.add(step)
            if isinstance(step, Merged):
                waiting += reversed(step.inputs)
            elif isinstance(step, WithLoras | Opaque) and step.model is not None:
                waiting.append(step.model)


def files_in(recipe: Recipe) -> list[SourceFile]:
    read: list[Provenance] = []
    for step in steps_in(recipe):
        if isinstance(step, FromFile) and step.read:
            read += [step.read, *step.companions.values()]
        elif isinstance(step, WithLoras):
            read += step.read
    return list(dict.fromkeys(file for provenance in read for file in provenance.files))
