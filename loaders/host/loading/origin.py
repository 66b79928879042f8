"""What a model remembers of how it was made, so that a deep clone or a save can start from the unrounded source."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...building.build import build
from ...core.report import Report
from ...families.checkpoint import Checkpoint
from ...quant.precision import Precision
from ...recipe.lora import OtherModel
from ...recipe.tree import Recipe, files_in
from .edits import LoadRecord

ORIGIN = "weightloom"
"""The key of an Origin among a patcher's attachments."""


@dataclass(frozen=True)
class Origin:
    """How a model was made. It travels with the model and its clones, and holds no file open."""

    recipe: Recipe
    """The recipe as it was built, so that it knows its files."""
    precision: Precision
    metadata: Mapping[str, str]
    merged: Checkpoint | None = None
    """A merge's result. Its inputs were live models, which no recipe can build again."""
    record: LoadRecord = field(default_factory=LoadRecord)

    def checkpoint(self, report: Report) -> Checkpoint:
        """The model's weights before any rounding."""
        if self.merged is not None:
            return self.merged
        return build(self.recipe, report, other=OtherModel.ELSEWHERE)

    def changed_files(self) -> list[str]:
        """The names of its files that have changed on disk since they were read."""
        return [file.name for file in files_in(self.recipe) if file.changed()]

    def attach(self, patcher: Any, factory: Callable[..., Any], *arguments: object) -> None:
        """Leave this on a patcher, and tell the host that factory(*arguments) makes the same patcher again."""
        patcher.cached_patcher_init = (factory, arguments)
        patcher.set_attachments(ORIGIN, self)
