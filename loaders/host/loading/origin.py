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


@dataclass(frozen=True)
class Origin:
    """Travels with a model and its clones. It holds no file open."""

    recipe: Recipe
    """As built, so that it knows its files."""
    precision: Precision
    metadata: Mapping[str, str]
    merged: Checkpoint | None = None
    """A merge's result. Its inputs were live models, which no recipe can build again."""
    record: LoadRecord = field(default_factory=LoadRecord)

    def checkpoint(self, report: Report) -> Checkpoint:
        return build(self.recipe, report, other=OtherModel.ELSEWHERE) if self.merged is None else self.merged

    def changed_files(self) -> list[str]:
        return [file.name for file in files_in(self.recipe) if file.changed()]

    def attach(self, patcher: Any, factory: Callable[..., Any], *arguments: object) -> None:
        """factory(*arguments) makes the same patcher again."""
        patcher.cached_patcher_init = (factory, arguments)
        patcher.set_attachments(ORIGIN, self)
