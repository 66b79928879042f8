"""The steps that make a model. A job writes them down, building fills in what was read, and a save records them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import check_factor
from ..files.sources import Source
from ..files.stored import SourceFile
from .lora import Lora

MAX_MERGE_DEPTH = 64
MAX_MODELS = 100
DEFAULT_DENSITY = 0.5


@dataclass(frozen=True)
class Provenance:
    """What a source turned out to be when it was opened."""

    name: str
    files: tuple[SourceFile, ...]
    licence: Mapping[str, str] = field(default_factory=dict)
    made_from: Mapping[str, Any] | str | None = None
    """Its own recipe as JSON, if Weightloom saved it; or a few words on why that was left out."""
    credit: Mapping[str, str] = field(default_factory=dict)
    """Its title and author."""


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
    shares: tuple[float, ...] = ()
    """Each input's weight, for the methods that take any number."""
    base: Recipe | None = None
    density: float = DEFAULT_DENSITY
    seed: int = 0

    def __post_init__(self) -> None:
        check_factor(self.ratio, "The merge ratio")
        for share in self.shares:
            check_factor(share, "A weight of the merge")
        if not 0 < self.density <= 1:
            raise WeightloomError("The density is not above 0 and at most 1. Use one such as 0.5.")
        if len(self.inputs) > MAX_MODELS:
            raise WeightloomError(f"A merge takes {MAX_MODELS} models at most. Merge them in groups.")

    @property
    def parts(self) -> tuple[Recipe, ...]:
        return self.inputs if self.base is None else (*self.inputs, self.base)

    @cached_property
    def depth(self) -> int:
        return 1 + max((step.depth for recipe in self.parts if isinstance(step := base_of(recipe), Merged)), default=0)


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


def is_unchanged(recipe: Recipe) -> bool:
    """Whether it is still the model that one file holds."""
    return all(
        isinstance(step, FromFile) or (isinstance(step, Opaque) and not step.weights) for step in steps_in(recipe)
    )


def steps_in(recipe: Recipe) -> Iterator[Recipe]:
    """A step that is used several times comes once for each use, but what is under it comes only once."""
    seen, waiting = set(), [recipe]
    while waiting:
        yield (step := waiting.pop())
        if step not in seen:
            seen.add(step)
            if isinstance(step, Merged):
                waiting += reversed(step.parts)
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
