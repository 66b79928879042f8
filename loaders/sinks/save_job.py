"""What every file of one save shares: its metadata, its recipe, its sources' hashes and its progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.report import Progress
from ..core.weights import Stored
from ..files.formats import SAFETENSORS, Format
from ..files.hashes import SourceHashes
from ..files.stored import SourceFile
from ..files.writer import UNKNOWN_HASH, Written, write_file
from ..recipe.as_json import HashOf, Json, header_text
from ..recipe.metadata import RECIPE_FIELD
from ..recipe.model_card import THUMBNAIL_FIELD, with_card

RecipeJson = Callable[[HashOf, bool], Json]
"""Gives a recipe's JSON, or with True its draft."""


@dataclass(frozen=True)
class Original:
    """The file that a rebuild is to be the same as, whatever its sources are called now."""

    recipe: Json
    metadata: Mapping[str, str] | None
    """None if only its recipe is at hand."""
    check: Callable[[Iterable[SourceFile]], None]
    """Refuses sources that are not its own."""


class FileJob:
    def __init__(
        self,
        metadata: Callable[[], Mapping[str, str]],
        recipe: RecipeJson,
        hashes: SourceHashes,
        progress: Progress,
        total: int,
        card: Mapping[str, str] | None = None,
        original: Original | None = None,
    ) -> None:
        self._metadata, self._recipe, self._hashes = metadata, recipe, hashes
        self._card, self._original = card or {}, original
        self._progress, self._done, self.total = progress, 0, total

    def advance(self, size: int = 0) -> None:
        self._done += size
        self._progress(self._done, self.total)

    def metadata(self, final: bool) -> dict[str, str]:
        def hash_of(file: SourceFile) -> str:
            return self._hashes.result(file, self.advance) if final else UNKNOWN_HASH

        original = self._original
        recipe = original.recipe if original else self._recipe(hash_of, not final)
        if card := {key: value for key, value in self._card.items() if key != THUMBNAIL_FIELD}:
            recipe = {**recipe, "card": card}
        fields = original.metadata if original and original.metadata is not None else self._metadata()
        return {**with_card(fields, self._card), "format": "pt", RECIPE_FIELD: header_text(recipe)}

    def write(self, path: Path, label: str, tensors: Mapping[str, Stored], kind: Format = SAFETENSORS) -> Written:
        return write_file(path, label, tensors, self.metadata, self.advance, kind)
