"""Name whatever a save's inputs hold and its output does not.

It trusts no step to say what it dropped. It follows the output's tensors back to the files, and compares the headers.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from ..core.report import Report
from ..core.weights import Described, uses
from ..core.wording import counted, first_few, grouped
from ..families.generic import is_trainable
from ..files.container import Container
from ..files.stored import FileWeight, SourceFile
from ..lora.keys import parse_key
from ..quant.markers import HEADER_FIELD, LEGACY_FLAG, SIDE_TENSORS
from ..recipe.metadata import is_made_anew
from ..recipe.privacy import Shareable
from ..recipe.tree import Provenance

_FIELDS_NAMED = 12
_LEAST_FIELDS_GROUPED = 4


class Account:
    """What has gone into one output."""

    def __init__(self) -> None:
        self._used: dict[SourceFile, set[str]] = {}
        self._names: set[str] = set()
        self._fields: set[str] = set()

    def add_used(self, tensors: Iterable[Described]) -> None:
        """Count as used every tensor in a file that these are made from."""
        to_visit = list(tensors)
        while to_visit:
            for source in uses(to_visit.pop()):
                to_visit += source.also_reads
                if isinstance(source, FileWeight):
                    self._used.setdefault(source.file, set()).add(source.key)

    def add_file(self, tensors: Mapping[str, Described], metadata: Mapping[str, str]) -> None:
        """Count a file that was written."""
        self.add_used(tensors.values())
        self._names.update(tensors)
        self._fields.update(metadata)

    def report_left_out(self, inputs: Iterable[Provenance], report: Report) -> None:
        """Give a note for each input of which something is in no file that was written."""
        by_files = {source.files: source for source in inputs}
        for source in by_files.values():
            phrases = [*self._tensors_left_out(source.contents), *self._fields_left_out(source.contents)]
            if phrases:
                report.note(f"Not carried over from {source.name}: {'; '.join(phrases)}.")

    def _tensors_left_out(self, containers: Collection[Container]) -> list[str]:
        tensors: dict[str, Described] = {}
        used_layers: set[str] = set()
        others: list[str] = []
        for container in containers:
            tensors |= container.weights
            used_layers.update(map(_layer_of, self._used.get(container.file, ())))
            others += container.left_out

        left_out = []
        for name, tensor in tensors.items():
            is_made_again = name in self._names and not is_trainable(name, tensor)
            if _layer_of(name) not in used_layers and not is_made_again and not name.endswith(LEGACY_FLAG):
                left_out.append(name)
        phrases = []
        if left_out:
            phrases.append(f"{counted(len(left_out), 'tensor')} ({grouped(left_out, tensors)})")
        if others:
            phrases.append(f"what is not a tensor ({first_few(others)})")
        return phrases

    def _fields_left_out(self, containers: Collection[Container]) -> list[str]:
        by_stem: dict[str, list[str]] = {}
        for key in dict.fromkeys(key for container in containers for key in container.metadata):
            if key not in self._fields and not is_made_anew(key) and key != HEADER_FIELD:
                by_stem.setdefault(re.split("(?<=[._])", key)[0], []).append(key)
        if not by_stem:
            return []
        listed = []
        for stem, keys in by_stem.items():
            if len(keys) < _LEAST_FIELDS_GROUPED:
                listed += keys
            elif any(key.startswith(stem) for key in self._fields):
                listed.append(f"{first_few(keys, 2)} of {stem}*")
            else:
                listed.append(f"{stem}*")
        count = sum(map(len, by_stem.values()))
        return [f"{counted(count, 'header field')} ({first_few(listed, _FIELDS_NAMED)})"]


def report_trimmed(header: Shareable, report: Report) -> None:
    """Name what was taken out of the fields that a file does have."""
    if header.trimmed:
        report.note(f"Left out of its header: {first_few(header.trimmed, _FIELDS_NAMED)}.")


def _layer_of(name: str) -> str:
    """Return one name for the tensors that are read together: a weight and its scales, or a LoRA's module."""
    module, _, suffix = name.rpartition(".")
    if suffix in SIDE_TENSORS:
        return f"{module}.weight"
    key = parse_key(name)
    return key.module if key else name
