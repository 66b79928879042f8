"""Copy the files that are named after a model, such as its previews and what model managers note."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from pathlib import Path

from ..core.report import Report
from .container import SUFFIXES
from .previews import WORKFLOW_MARK, without_text
from .shards import is_index
from .staging import staged

_TEXT_ENDINGS = (".json", ".info", ".txt", ".yaml", ".yml", ".toml", ".md", ".sha256")
_DESCRIBES_THE_BYTES = re.compile(
    rb'"(sha256|hash|hashes|autov2|size|sizekb|file_?size|file_?path)"\s*:|\b[0-9a-f]{64}\b', re.IGNORECASE
)


def stem_of(model: Path) -> str:
    """What the names of a model's sidecars start with."""
    return model.name if model.is_dir() else model.stem


def sidecars_of(model: Path, sorted_names: Sequence[str]) -> list[Path]:
    """A model's sidecars, among the names in its folder. Those of a model called a.v2 are not a's."""
    stem = stem_of(model)
    first, last = bisect.bisect_left(sorted_names, f"{stem}."), bisect.bisect_left(sorted_names, f"{stem}/")
    named_alike = sorted_names[first:last]
    models = [name for name in named_alike if name.lower().endswith(SUFFIXES)]
    longer = tuple(f"{Path(name).stem}." for name in models if Path(name).stem != stem)
    sidecars = []
    for name in named_alike:
        if name not in models and not name.startswith(longer) and not is_index(Path(name)):
            sidecars.append(model.with_name(name))
    return sidecars


def copy_sidecar(source: Path, target: Path, report: Report, *, force: bool) -> None:
    """Copy one beside a new file, unless it would say something untrue of that file. A picture loses its text."""
    content = source.read_bytes()
    is_text = source.name.lower().endswith(_TEXT_ENDINGS)
    copy = content if is_text else without_text(content) or content
    if source.suffix == ".sha256" or (is_text and _DESCRIBES_THE_BYTES.search(content)):
        report.warn(f"{source.name} was not copied, since it holds the old file's hash, size or path.")
    elif WORKFLOW_MARK in copy:
        report.warn(f"{source.name} was not copied, since it holds a workflow.")
    elif target.exists() and target.read_bytes() == copy:
        return
    elif target.exists() and not force:
        report.warn(f"{source.name} was not copied, since another {target.name} is there.")
    else:
        with staged(target, len(copy)) as draft:
            draft.path.write_bytes(copy)
            draft.path.replace(target)
        if copy != content:
            report.note(f"{source.name} was copied without the text inside it, such as a workflow or a prompt.")
