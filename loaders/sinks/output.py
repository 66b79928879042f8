"""Where a save goes, and the rules about what may be there already."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..errors import WeightloomError
from ..files import staging
from ..files.sources import Source
from ..files.stored import SourceFile

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Output:
    path: Path
    force: bool = False
    another: Callable[[int], Path] | None = None
    """Gives further names to try, where a taken one is no error."""

    @classmethod
    def at(cls, out: Source, *, force: bool, folder: bool = False) -> Output:
        path = Path(os.path.abspath(os.path.expanduser(out)))
        if os.path.exists(path) and path.is_dir() != folder:
            is_a, needs = ("file", "folder") if folder else ("folder", "file")
            raise WeightloomError(f"{path.name} is a {is_a}, but this job writes a {needs}. Choose another name.")
        if not folder and path.suffix.lower() not in (SUFFIX, ".sft"):
            raise WeightloomError(f"{path.name} would not be recognised as a model. End its name with {SUFFIX}.")
        return cls(path, force)

    def check(self, inputs: Iterable[SourceFile]) -> None:
        if self.another or not os.path.exists(self.path):
            return
        for file in inputs:
            places = (file.path, *file.path.parents, *file.path.resolve().parents)
            if any(place.exists() and place.samefile(self.path) for place in places):
                raise WeightloomError(
                    f"{self.path.name} is, or holds, one of this job's inputs ({file.name}). Choose another output."
                )
        if not self.force and not self._is_empty_folder():
            raise self._taken()

    def publish(self, temporary: Path) -> Path:
        if self.force or (not self.another and self._is_empty_folder()):
            staging.overwrite(temporary, self.path)
            return self.path
        path = self.path
        for attempt in count(1):
            if staging.publish(temporary, path):
                break
            if self.another is None:
                raise self._taken()
            path = self.another(attempt)
        return path

    def _is_empty_folder(self) -> bool:
        return self.path.is_dir() and not any(self.path.iterdir())

    def _taken(self) -> WeightloomError:
        return WeightloomError(f"{self.path.name} already exists. Choose another name, or use --force to replace it.")
