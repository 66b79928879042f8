"""The one memory of finished jobs: for the save nodes, for --each, and for a repack that removes its sources.

A receipt is kept in the cache, and not in the output, whose bytes do not depend on where the sources were.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from .cache import recall, remember
from .stored import SourceFile


@dataclass(frozen=True)
class Receipt:
    """What one job read and wrote, and whatever else it wants to find again."""

    files: dict[str, str]
    """The state of each file or folder, by its path."""
    details: dict[str, Any]

    @classmethod
    def of(cls, paths: Iterable[Path], details: dict[str, Any] | None = None) -> Receipt:
        """A receipt for these files and folders as they are now. One may be missing, which is a state too."""
        return cls({str(path): _state_of(path) for path in paths}, details or {})

    def is_current(self) -> bool:
        """True if all its files are still as they were."""
        return all(_state_of(Path(path)) == state for path, state in self.files.items())

    def store(self, job: object) -> None:
        """Keep it. `job` is any value whose repr tells the job from every other."""
        remember("receipts", job, asdict(self))


def find_receipt(job: object) -> Receipt | None:
    """The receipt of the same job, unless there is none or any of its files has changed since."""
    fields = recall("receipts", job)
    if fields is None:
        return None
    receipt = Receipt(**fields)
    return receipt if receipt.is_current() else None


def _state_of(path: Path) -> str:
    """The state of a file, or of each file in a folder."""
    try:
        files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        return ascii([SourceFile.at(file) for file in files])
    except (OSError, WeightloomError):
        return "missing"
