"""Do one job for each of many files, into a folder that mirrors theirs."""

from __future__ import annotations

import bisect
import filecmp
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.report import Report
from ..files.container import SUFFIXES
from ..files.receipts import Receipt, find_receipt
from ..files.shards import entries, is_index
from ..files.sources import Source, files_behind, find_sidecar, has_library_name, locate, models_in
from ..files.staging import staged
from ..files.stored import SourceFile
from ..lora.peft import CONFIG_FILE

_SHARD_NUMBER = re.compile(r"-[0-9]+-of-[0-9]+$")
_STATES_A_HASH = ".sha256"


@dataclass(frozen=True)
class Batch:
    """A file or a folder of them, and the job to do for each."""

    source: Source
    run: Callable[[Path, Path], Report]
    """Given one model and its output."""
    suffix: Callable[[Path], str]
    """Gives the ending of one model's output."""
    settings: str
    """Whatever else the result depends on. A result counts as done only with the same."""


class Ending(Enum):
    """What became of a file, as the summary says it."""

    SAVED = "saved"
    DONE_BEFORE = "already done"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    """What became of one file. If it failed, the report's summary is why."""

    name: str
    """With its subfolders."""
    ending: Ending
    report: Report


def each(batches: Sequence[Batch], out: Source, *, force: bool) -> Iterator[Outcome]:
    """Yield each file's outcome as it ends. A bad file stops nothing."""
    folder = Path(out).expanduser().absolute()
    if folder.is_file():
        raise WeightloomError(f"{folder.name} is a file, and --each writes into a folder. Choose a folder.")
    sidecars = _Sidecars(force=force)
    listed = []  # all before any is written, so that no result is taken for an input
    for batch in batches:
        try:
            listed += [(batch, model, inside) for model, inside in _models_of(batch.source, folder)]
        except WeightloomError as error:
            yield Outcome(str(batch.source), Ending.FAILED, Report(str(error)))

    inputs = {model.resolve() for _, model, _ in listed}
    taken: dict[Path, Path] = {}
    for batch, model, inside in listed:
        stem = inside.name if model.is_dir() else _SHARD_NUMBER.sub("", inside.stem)
        try:
            output = folder / inside.with_name(stem + batch.suffix(model))
            if output.resolve() in inputs:
                raise WeightloomError(f"{output.name} is one of the inputs. Choose another folder for the results.")
            if taken.setdefault(output, model) != model:
                raise WeightloomError(f"{taken[output]} is saved as {output.name} already. Rename one of the two.")
            ending, report = _do(batch, model, output, force=force)
            sidecars.copy(model, output.with_name(stem), report)
        except (WeightloomError, OSError) as error:
            ending, report = Ending.FAILED, Report(str(error))
        yield Outcome(str(inside), ending, report)


def _models_of(source: Source, out: Path) -> list[tuple[Path, Path]]:
    """Each model under a source, and its path from there. The output folder may be inside, and is passed over."""
    root = locate(source)
    models = models_in(root)
    if models == [root]:
        is_named_by_its_folder = root.is_file() and has_library_name(root) and (root.parent / CONFIG_FILE).exists()
        return [(root, Path(root.parent.name + root.suffix if is_named_by_its_folder else root.name))]
    out = out.resolve()
    if root.resolve() in out.parents:
        models = [model for model in models if out not in (model.resolve(), *model.resolve().parents)]
    return [(model, model.relative_to(root)) for model in models]


def state_of(path: Path) -> str:
    """A text that changes when a model does."""
    files = files_behind(path) if path.is_dir() or _SHARD_NUMBER.search(path.stem) else [SourceFile.at(path)]
    config = find_sidecar(path, CONFIG_FILE)
    return ascii([*files, config and SourceFile.at(config)])


def _do(batch: Batch, model: Path, output: Path, *, force: bool) -> tuple[Ending, Report]:
    identity = ["each", state_of(model), batch.settings, str(output)]
    if not force and find_receipt(identity):
        return Ending.DONE_BEFORE, Report()
    report = batch.run(model, output)
    Receipt.of([output]).store(identity)
    return Ending.SAVED, report


class _Sidecars:
    """Copies the files that are named after a model: its previews, and what model managers note."""

    def __init__(self, *, force: bool) -> None:
        self._force = force
        self._names_in = cache(lambda folder: sorted(path.name for path in entries(folder) if path.is_file()))

    def _endings(self, model: Path) -> list[str]:
        """What follows the model's name in each sidecar's. Those of a model called a.v2 are not a's."""
        stem = model.name if model.is_dir() else model.stem
        names = self._names_in(model.parent)
        named_alike = names[bisect.bisect_left(names, f"{stem}.") : bisect.bisect_left(names, f"{stem}/")]
        models = [name for name in named_alike if name.lower().endswith(SUFFIXES)]
        longer = tuple(f"{Path(name).stem}." for name in models if Path(name).stem != stem)
        own = [name for name in named_alike if name not in models and not name.startswith(longer)]
        return [name.removeprefix(stem) for name in own if not is_index(Path(name))]

    def copy(self, model: Path, output_stem: Path, report: Report) -> None:
        for ending in self._endings(model):
            source = model.with_name((model.name if model.is_dir() else model.stem) + ending)
            target = output_stem.with_name(output_stem.name + ending)
            if ending == _STATES_A_HASH:
                report.warn(f"{source.name} was not copied, since it holds the old file's hash.")
            elif target.exists() and filecmp.cmp(source, target):
                continue
            elif target.exists() and not self._force:
                report.warn(f"{source.name} was not copied, since another {target.name} is there.")
            else:
                with staged(target, source.stat().st_size) as draft:
                    shutil.copyfile(source, draft.path)
                    draft.path.replace(target)
