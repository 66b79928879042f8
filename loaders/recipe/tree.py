"""The steps that make a model. A job writes them down, building fills in what was read, and a save records them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import check_factor
from ..files.container import Container
from ..files.sources import Source
from ..files.stored import SourceFile
from .lora import Lora

MAX_MERGE_DEPTH = 64
MAX_MODELS = 100
DEFAULT_DENSITY = 0.5
_LEAST_DENSITY = 1e-9  # DARE's draws have 32 bits, and it divides by the density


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
    host_names: bool = False
    """For a LoRA: whether it took ComfyUI's table of names to place it."""
    contents: tuple[Container, ...] = field(default=(), compare=False, repr=False)
    """All that its files hold, which a save has to account for."""


@dataclass(frozen=True, eq=False)
class FromFile:
    """A model that is read from a file or a folder."""

    source: Source
    take: tuple[str, ...] = ()
    """The names of the families that will do. With none, the source's main model is taken."""
    llm_adapter: Source | None = None
    read: Provenance | None = None
    """Filled in by building."""
    companions: Mapping[str, Provenance] = field(default_factory=dict)
    """Other sources that completed it, by role."""


@dataclass(frozen=True, eq=False)
class WithLoras:
    """A model with LoRAs baked in."""

    model: Recipe
    loras: tuple[Lora, ...]
    read: tuple[Provenance, ...] = ()
    """One for each LoRA, filled in by building."""
    into_encoders: bool = True
    """Whether they also go into the text encoders of an all-in-one file. Once built, whether any did."""


@dataclass(frozen=True, eq=False)
class Merged:
    """A merge of models, either by `ratio` or by `shares`."""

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
        if self.density < _LEAST_DENSITY:
            raise WeightloomError(f"A density of {self.density:g} would keep nothing. Use one such as 0.5.")
        if len(self.inputs) > MAX_MODELS:
            raise WeightloomError(f"A merge takes {MAX_MODELS} models at most. Merge them in groups.")

    @property
    def parts(self) -> tuple[Recipe, ...]:
        """The inputs, then the base if there is one."""
        if self.base is None:
            return self.inputs
        return (*self.inputs, self.base)

    @cached_property
    def depth(self) -> int:
        """How many merges deep it is, counting itself."""
        deepest = 0
        for part in self.parts:
            step = base_of(part)
            if isinstance(step, Merged):
                deepest = max(deepest, step.depth)
        return deepest + 1


@dataclass(frozen=True, eq=False)
class Opaque:
    """A step that can be named but not repeated."""

    what: str
    """One of OPAQUE_STEPS."""
    model: Recipe | None = None
    weights: Collection[str] = ()
    """The names that it changed. A save may learn of more while it streams; with none, it did not happen."""
    checksum: Callable[[], str | None] = lambda: None
    """Gives a checksum of what it did. That is empty if it did nothing, and None if it cannot be told."""


IN_MEMORY = "a model in memory"
PATCHED = "weights_patched_by_other_nodes"
EDITED = "weights_edited_in_place"
RENAMED = "weights_named_by_comfyui"
OPAQUE_STEPS = {
    IN_MEMORY: IN_MEMORY,
    PATCHED: "other nodes' patches",
    EDITED: "another node's edits in place",
    RENAMED: "names that ComfyUI chose",
}

Recipe = FromFile | WithLoras | Merged | Opaque


def with_loras(model: Recipe, loras: tuple[Lora, ...]) -> Recipe:
    """The model with these LoRAs on it, or the model itself if there are none."""
    return WithLoras(model, loras) if loras else model


def base_of(recipe: Recipe) -> Recipe:
    """The source or merge that everything else in a recipe is on top of."""
    while isinstance(recipe, WithLoras | Opaque) and recipe.model is not None:
        recipe = recipe.model
    return recipe


def is_unchanged(recipe: Recipe) -> bool:
    """True if the recipe is still the model that one file holds."""
    for step in steps_in(recipe):
        if isinstance(step, WithLoras | Merged):
            return False
        if isinstance(step, Opaque) and step.weights and step.what != RENAMED:
            return False
    return True


def steps_in(recipe: Recipe) -> Iterator[Recipe]:
    """Yield every step, depth first from the top.

    A step that is used several times comes once for each use, but what is under it comes only once.
    """
    seen: set[Recipe] = set()
    waiting = [recipe]
    while waiting:
        step = waiting.pop()
        yield step
        if step in seen:
            continue
        seen.add(step)
        if isinstance(step, Merged):
            waiting += reversed(step.parts)
        elif isinstance(step, WithLoras | Opaque) and step.model is not None:
            waiting.append(step.model)


def sources_in(recipe: Recipe) -> list[Provenance]:
    """Every source that a built recipe reads."""
    sources: list[Provenance] = []
    for step in steps_in(recipe):
        if isinstance(step, FromFile) and step.read:
            sources += [step.read, *step.companions.values()]
        elif isinstance(step, WithLoras):
            sources += step.read
    return sources


def files_in(recipe: Recipe) -> list[SourceFile]:
    """Every file that a built recipe reads, once each."""
    files: list[SourceFile] = []
    for source in sources_in(recipe):
        files += source.files
    return list(dict.fromkeys(files))
