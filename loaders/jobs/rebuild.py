"""Make a file again from its recipe. A recipe is data: all it can do is name files by their hashes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..building.build import build, refuse_unrepeatable
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.wording import counted
from ..files.container import SUFFIXES, open_container, parse_json, read_json
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.proof import HASH_FIELD, PROOF_FIELD
from ..files.shards import open_set
from ..files.sources import Source, components_of, locate, one_set
from ..files.stored import SourceFile, display_name
from ..quant.precision import Precision
from ..recipe.as_json import Json, SaveRecipe, from_json, lora_from_json
from ..recipe.lora import OtherModel
from ..recipe.metadata import FORMAT_VERSION, RECIPE_FIELD, is_made_anew
from ..recipe.model_card import read_card
from ..sinks.model_file import SaveOptions, save
from ..sinks.save_job import Original
from .api import checked_device

_MOST_LISTED = 20


class _Finder:
    """Finds sources among some folders, reading as few files as it can."""

    def __init__(self, folders: Sequence[Path], hashes: SourceHashes, progress: Progress) -> None:
        self._hashes, self._progress = hashes, progress
        self._files = list(_files_under(folders))
        self.missing: dict[str, str] = {}
        self.wanted: dict[str, str] = {}
        self.beside: dict[str, str] = {}
        self.found: list[Path] = []

    def hash_of(self, file: SourceFile) -> str:
        return self._hashes.result(file, lambda: self._progress(0, 1))

    def locate(self, source: str, files: Sequence[Mapping[str, Any]]) -> Path:
        """The first of a source's files, which stands for all of them."""
        self.wanted |= {file["sha256"]: file["name"] for file in files}
        first, *others = files
        self.beside |= {file["sha256"]: file["name"] for file in others}
        candidates = [file for file in self._files if first.get("bytes") in (None, file.size)]
        candidates.sort(key=lambda file: (file.path.name != first["name"], file.size))
        for file in candidates:
            if self.hash_of(file) == first["sha256"]:
                self.found.append(file.path)
                return file.path
        self.missing[first["sha256"]] = source
        return Path(source)

    def refuse_missing(self) -> None:
        if self.missing:
            listed = "; ".join(
                f"{name[:160]} (SHA-256 {digest[:64]})" for digest, name in list(self.missing.items())[:_MOST_LISTED]
            )
            raise WeightloomError(
                f"The folders that were searched lack {counted(len(self.missing), 'source')} of this recipe: {listed}. "
                "Download them, or add their folder with --search."
            )

    def protected(self, output: Output) -> Output:
        """The same output, which may not replace any source found so far, even one that the job will not read."""
        return replace(output, named=[*output.named, *self.found])

    def refuse_others(self, read: Iterable[SourceFile]) -> None:
        """Opening a source finds its shards and its config by their names, so those have still to be checked."""
        found = {self.hash_of(file): file for file in read}
        for digest in sorted(found.keys() - self.wanted.keys()):
            raise WeightloomError(
                f"{found[digest].name} would be read with a source of this recipe, but is not a file that it was made "
                "with. Restore the original, or move this one away."
            )
        for digest in sorted(self.beside.keys() - found.keys()):
            raise WeightloomError(
                f"The recipe needs {self.beside[digest][:160]} (SHA-256 {digest[:64]}) beside its source. Put it there."
            )


def _files_under(folders: Sequence[Path]) -> Iterator[SourceFile]:
    for folder in folders:
        for root, subfolders, names in os.walk(folder):  # which follows no link to another folder
            subfolders.sort()
            for path in (Path(root, name) for name in sorted(names)):
                if path.suffix.lower() in SUFFIXES and path.is_file():
                    yield SourceFile.at(path)


def _recipe_in(path: Path) -> tuple[Json, Mapping[str, str] | None]:
    """The recipe, and the header that it stood in."""
    if path.suffix.lower() in (".json", ".txt"):
        fields = read_json(SourceFile.at(path))
        return fields["recipe"] if isinstance(fields.get("recipe"), dict) else fields, None  # as inspect --json has it
    sets = (open_set(one_set(component)) for component in components_of(path).values())
    metadata = next((tensors.metadata for tensors in sets if RECIPE_FIELD in tensors.metadata), {})
    try:
        return parse_json(metadata[RECIPE_FIELD]), metadata
    except (KeyError, ValueError):
        raise WeightloomError(
            f"{display_name(path)} has no recipe that can be read. Choose a file that Weightloom saved."
        ) from None


def rebuild(
    source: Source,
    out: Source,
    *,
    search: Sequence[Source] | Source = (),
    precision: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    device: str = "cpu",
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Make a model or LoRA again from the recipe in a saved file, or in a JSON file.

    Its sources are found by their hashes in `search`, or else in the recipe's own folder, and in folders below.
    """
    path, progress, card = locate(source), progress or no_progress, read_card(metadata)
    fields, header = _recipe_in(path)
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise WeightloomError(f"{path.name} was saved by a newer Weightloom. Update Weightloom to rebuild it.")
    is_lora = "stack" in fields or "extract" in fields
    if precision is not None:
        if is_lora:
            raise WeightloomError(f"{path.name} is a LoRA, which has no precision to choose. Leave that out.")
        fields = _at_precision(fields, precision)
    folders = [locate(folder) for folder in ([search] if isinstance(search, str | os.PathLike) else search)]
    if files := [folder.name for folder in folders if not folder.is_dir()]:
        raise WeightloomError(f"{files[0]} is not a folder. Give --search the folder that it is in.")
    output = Output.at(out, force=force, named=[path], folder=fields.get("layout") == "diffusers", gguf=not is_lora)
    inherited = None if header is None else {key: value for key, value in header.items() if not is_made_anew(key)}
    report = Report()
    with SourceHashes() as hashes:
        finder = _Finder(folders or [path.parent], hashes, progress)
        original = Original(
            {key: value for key, value in fields.items() if key != "format_version"}, inherited, finder.refuse_others
        )
        if is_lora:
            from .new_loras import write_lora

            recipe = lora_from_json(fields, finder.locate)
            refuse_unrepeatable(recipe.models())
            finder.refuse_missing()
            output = finder.protected(output)
            report = write_lora(recipe, output, checked_device(device), progress, _card_in(fields) | card, original)
        else:
            saved = from_json(fields, finder.locate)
            refuse_unrepeatable([saved.model, *saved.companions])
            finder.refuse_missing()
            options = SaveOptions(saved.precision, saved.layout, saved.prefix, checked_device(device))
            options = replace(options, card=_card_in(fields) | card, original=original)
            _save(saved, finder.protected(output), options, report, hashes, progress)
    if header and precision is None and output.path.is_file():
        _compare(header, output.path, path.name, device, report)
    return report


def _card_in(fields: Json) -> dict[str, str]:
    """Never a thumbnail, which could name a file."""
    card = fields.get("card")
    return read_card({k: v for k, v in card.items() if "thumbnail" not in k.lower()}) if isinstance(card, dict) else {}


def _at_precision(fields: Json, name: str) -> Json:
    layers = str(fields.get("keep_layers", ""))
    rest = {key: value for key, value in fields.items() if key not in ("keep_layers", "convrot", "fast_fp8")}
    changed = rest | Precision(name, layers).as_recipe()
    return changed | {"layout": "native"} if Precision(name).quantises else changed


def _save(
    saved: SaveRecipe, output: Output, options: SaveOptions, report: Report, hashes: SourceHashes, progress: Progress
) -> None:
    model, *companions = (
        build(recipe, report, other=OtherModel.ELSEWHERE) for recipe in (saved.model, *saved.companions)
    )
    save(model, output, options, report, hashes, progress, companions)


def _compare(header: Mapping[str, str], path: Path, name: str, device: str, report: Report) -> None:
    field = PROOF_FIELD if PROOF_FIELD in header else HASH_FIELD
    if header.get(field) == open_container(path).metadata[field]:
        report.note(f"Its tensors are exactly those that {name} was saved with.")
    else:
        other_device = "cuda" if device == "cpu" else "cpu"
        report.warn(
            f"Its tensors are not exactly those that {name} was saved with. A GPU, which the nodes use, rounds a few "
            f"values differently from a CPU, and so may another version of Weightloom. Try --device {other_device}."
        )
