"""Find the files that a recipe names, by their hashes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.report import Progress
from ..core.wording import counted
from ..files.hashes import SourceHashes
from ..files.sources import weights_files_under
from ..files.stored import SourceFile

_MOST_LISTED = 20


class SourceFinder:
    """Finds sources among some folders, reading as few files as it can."""

    def __init__(self, folders: Sequence[Path], hashes: SourceHashes, progress: Progress) -> None:
        self._hashes = hashes
        self._progress = progress
        self._files = [SourceFile.at(path) for path in weights_files_under(folders)]
        self.found: list[Path] = []
        # Each of these gives a name by its SHA-256.
        self._wanted: dict[str, str] = {}
        self._sidecars: dict[str, str] = {}
        self._missing: dict[str, str] = {}

    def locate(self, source: str, files: Sequence[Mapping[str, Any]]) -> Path:
        """Return the path of a source's first file, which stands for all of them. A missing one is only noted."""
        first, *others = files
        self._wanted |= {file["sha256"]: file["name"] for file in files}
        self._sidecars |= {file["sha256"]: file["name"] for file in others}

        candidates = [file for file in self._files if first.get("bytes") in (None, file.size)]
        # A file of the same name is likeliest, and a small one is quickest to hash.
        candidates.sort(key=lambda file: (file.path.name != first["name"], file.size))
        for file in candidates:
            if self._hash_of(file) == first["sha256"]:
                self.found.append(file.path)
                return file.path
        self._missing[first["sha256"]] = source
        return Path(source)

    def refuse_missing(self) -> None:
        """Raise one error that lists every source that `locate` did not find."""
        if not self._missing:
            return
        shown = list(self._missing.items())[:_MOST_LISTED]
        listed = "; ".join(_described(name, digest) for digest, name in shown)
        raise WeightloomError(
            f"The folders that were searched lack {counted(len(self._missing), 'source')} of this recipe: {listed}. "
            "Download them, or add their folder with --search."
        )

    def refuse_others(self, read: Iterable[SourceFile]) -> None:
        """Check that a job will read the recipe's own files. Shards and configs were found by name, not by hash."""
        by_hash = {self._hash_of(file): file for file in read}
        strangers = sorted(by_hash.keys() - self._wanted.keys())
        if strangers:
            raise WeightloomError(
                f"{by_hash[strangers[0]].name} would be read with a source of this recipe, but is not a file that it "
                "was made with. Restore the original, or move this one away."
            )
        absent = sorted(self._sidecars.keys() - by_hash.keys())
        if absent:
            sidecar = _described(self._sidecars[absent[0]], absent[0])
            raise WeightloomError(f"The recipe needs {sidecar} beside its source. Put it there.")

    def _hash_of(self, file: SourceFile) -> str:
        return self._hashes.result(file, lambda: self._progress(0, 1))  # so that it can be cancelled


def _described(name: str, digest: str) -> str:
    """Both come from a file, so they may be of any length."""
    return f"{name[:160]} (SHA-256 {digest[:64]})"
