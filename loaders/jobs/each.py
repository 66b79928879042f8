"""Do one job for each of many files, into a folder that mirrors theirs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.version import VERSION
from ..files.output import CONFIG
from ..files.receipts import Receipt, find_receipt
from ..files.shards import entries, open_set
from ..files.sidecars import copy_sidecar, sidecars_of, stem_of
from ..files.sources import (
    Source,
    components_of,
    files_behind,
    find_sidecar,
    has_library_name,
    locate,
    models_in,
    one_set,
)
from ..files.stored import SourceFile
from ..lora.peft import CONFIG_FILE
from ..lora.sidecars import sidecar_notes
from ..recipe.metadata import read_recipe

_SHARD_NUMBER = re.compile(r"-[0-9]+-of-[0-9]+$")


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


class _Input(NamedTuple):
    """One model, and its job."""

    batch: Batch
    model: Path
    inside: Path
    """Its path from the folder that was given."""

    @property
    def stem(self) -> str:
        """Its name, less any suffix and shard number."""
        return self.inside.name if self.model.is_dir() else _SHARD_NUMBER.sub("", self.inside.stem)

    def output_in(self, folder: Path) -> Path:
        return folder / self.inside.with_name(self.stem + self.batch.suffix(self.model))


def each(batches: Sequence[Batch], out: Source, *, force: bool) -> Iterator[Outcome]:
    """Yield each file's outcome as it ends. A bad file stops nothing."""
    folder = Path(out).expanduser().absolute()
    if folder.is_file():
        raise WeightloomError(f"{folder.name} is a file, and --each writes into a folder. Choose a folder.")
    inputs = []  # all before any is written, so that no result is taken for an input
    for batch in batches:
        try:
            inputs += _inputs_of(batch, folder)
        except WeightloomError as error:
            yield Outcome(str(batch.source), Ending.FAILED, Report(str(error)))

    sidecars = _sidecars_by_model(inputs)
    protected: set[Path] = set()
    for model, beside in sidecars.items():
        protected.update(map(Path.resolve, (model, *beside)))
    taken: dict[Path, Path] = {}
    for one in inputs:
        try:
            output = one.output_in(folder)
            if output.resolve() in protected:
                raise WeightloomError(f"{output.name} is one of the inputs. Choose another folder for the results.")
            if taken.setdefault(output, one.model) != one.model:
                raise WeightloomError(f"{taken[output]} is saved as {output.name} already. Rename one of the two.")
            ending, report = _run_unless_done(one, output, force=force)
            for sidecar in sidecars[one.model]:
                target = output.with_name(one.stem + sidecar.name.removeprefix(stem_of(one.model)))
                copy_sidecar(sidecar, target, report, force=force and target.resolve() not in protected)
        except (WeightloomError, OSError) as error:
            ending, report = Ending.FAILED, Report(str(error))
        yield Outcome(str(one.inside), ending, report)


def _sidecars_by_model(inputs: Sequence[_Input]) -> dict[Path, list[Path]]:
    """The files that go with each model. A folder is listed only once, since it may hold thousands."""
    names_by_folder: dict[Path, list[str]] = {}
    sidecars = {}
    for one in inputs:
        folder = one.model.parent
        if folder not in names_by_folder:
            names_by_folder[folder] = sorted(path.name for path in entries(folder) if path.is_file())
        sidecars[one.model] = sidecars_of(one.model, names_by_folder[folder])
    return sidecars


def _inputs_of(batch: Batch, out: Path) -> list[_Input]:
    """Each model under a source. The output folder may be inside it, and then its earlier results are passed over."""
    root = locate(batch.source)
    models = models_in(root)
    if models == [root]:
        name = root.name
        if root.is_file() and has_library_name(root) and (root.parent / CONFIG_FILE).exists():
            name = root.parent.name + root.suffix
        return [_Input(batch, root, Path(name))]

    found = [_Input(batch, model, model.relative_to(root)) for model in models]
    if root.resolve() not in out.resolve().parents:
        return found
    by_output = {one.output_in(out).resolve(): one for one in found}
    inputs = []
    for one in found:
        place = one.model.resolve()
        if not (place.is_relative_to(out.resolve()) and _is_a_result(one.model, by_output.get(place))):
            inputs.append(one)
    return inputs


def _is_a_result(model: Path, source: _Input | None) -> bool:
    """True if Weightloom saved this model. If it is where a source's result goes, it must be made from that source."""
    try:
        component = next(iter(components_of(model).values()))
        recipe = read_recipe(open_set(one_set(component)).metadata)
        if recipe is None or source is None:
            return recipe is not None
        if "stack" in recipe:
            made_from = recipe["stack"][0]
        else:
            made_from = recipe["model"]
        own_names = {file.path.name for file in files_behind(source.model)}
        return any(file["name"] in own_names for file in made_from["files"])
    except (WeightloomError, LookupError, TypeError):
        return False


def state_of(path: Path) -> str:
    """A text that changes when a model does, or when a file beside it comes or goes that a job would read."""
    if path.is_dir() or _SHARD_NUMBER.search(path.stem):
        files = list(files_behind(path))
    else:
        files = [SourceFile.at(path)]
    files += sidecar_notes(path).values()
    for name in (CONFIG_FILE, CONFIG):
        config = find_sidecar(path, name)
        if config:
            files.append(SourceFile.at(config))
    return ascii(files)


def _run_unless_done(one: _Input, output: Path, *, force: bool) -> tuple[Ending, Report]:
    identity = ["each", VERSION, state_of(one.model), one.batch.settings, str(output)]
    if not force and find_receipt(identity):
        return Ending.DONE_BEFORE, Report()
    report = one.batch.run(one.model, output)
    Receipt.of([output, *report.read]).store(identity)
    return Ending.SAVED, report
