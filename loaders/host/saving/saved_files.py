"""Notice that a saved file is gone, so that running its graph again saves it again."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from ...files.stored import SourceFile


class SavedFiles:
    """What each graph last saved. The host reruns a node when its fingerprint changes, so a loss must change it."""

    def __init__(self) -> None:
        self._files: dict[str, list[SourceFile]] = {}
        self._losses: Counter[str] = Counter()

    def remember(self, graph: str, path: Path) -> None:
        """Note the file, or the files of the diffusers folder, that the graph with this signature saved."""
        self._files[graph] = [SourceFile.at(file) for file in (path, *path.glob("*/*")) if file.is_file()]

    def losses(self, graph: str) -> int:
        """Return how often this graph's files have been found changed or gone."""
        if any(file.changed() for file in self._files.get(graph, ())):
            del self._files[graph]
            self._losses[graph] += 1
        return self._losses[graph]
