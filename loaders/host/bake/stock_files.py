"""The files that a stock loader read, as a checkpoint under the names that the live model has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...building.opening import open_model
from ...building.unknown import open_unknown
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import Plain, Weight
from ...families.bundled_encoders import encoders_in
from ...families.checkpoint import Checkpoint
from ...families.encoder_names import INNER, encoders_of
from ...families.generic import GENERIC_ENCODERS, shared_names
from ...families.survey import survey
from ...recipe.metadata import inherited
from ...recipe.tree import RENAMED, FromFile, Opaque, sources_in
from ..loading.edits import differs

_MOST_EDITED_SHARE = 0.25
"""If more of a model's weights than this differ from a file's, the file is taken for another model."""
_VAE_PREFIXES = ("first_stage_model.", "vae.", "")


def stock_source(in_memory: Checkpoint, patcher: Any) -> Checkpoint | None:
    """The model as its files have it. None if they are not known, or are no longer the ones that were loaded."""
    paths = list(_stock_paths(patcher))
    if in_memory.family is None and in_memory.generic_kind == "text_encoder":
        return _encoders_from(paths, in_memory)
    for path in paths:
        try:
            source = _model_in(path, in_memory)
        except WeightloomError:
            continue
        return source if _was_loaded_from(source.weights, in_memory) else None
    return None


def _stock_paths(patcher: Any) -> Iterator[str]:
    """The files that a stock loader read. It leaves their paths as the first argument in cached_patcher_init."""
    if not patcher.cached_patcher_init:
        return
    arguments = patcher.cached_patcher_init[1]
    if not arguments:
        return
    first = arguments[0]
    paths = first if isinstance(first, list) else [first]
    for path in paths:
        if isinstance(path, str) and Path(path).is_file():
            yield path


def _whole_file(path: str, *, diffusion_only: bool = False) -> Checkpoint:
    contents = survey(path)
    return open_unknown(contents, contents.opened[0], Report(), diffusion_only=diffusion_only)


def _model_in(path: str, in_memory: Checkpoint) -> Checkpoint:
    """The one model in a file that is of the live model's family, or failing that, of its kind."""
    if in_memory.family:
        return open_model(FromFile(path, (in_memory.family.name,)), Report())
    if in_memory.generic_kind == "vae":
        return _vae_in(_whole_file(path))
    source = _whole_file(path, diffusion_only=True)
    weights = {}
    for name, shared in shared_names(source).items():
        weights[shared if shared in in_memory else name] = source.weights[name]
    return replace(source, weights=weights)


def _vae_in(file: Checkpoint) -> Checkpoint:
    prefix = next(prefix for prefix in _VAE_PREFIXES if any(name.startswith(prefix) for name in file))
    weights = {name.removeprefix(prefix): file.weights[name] for name in file if name.startswith(prefix)}
    recipe = Opaque(RENAMED, file.recipe, list(weights)) if prefix else file.recipe
    return replace(file, weights=weights, recipe=recipe, prefix="", generic_kind="vae")


def _encoders_from(paths: Sequence[str], in_memory: Checkpoint) -> Checkpoint | None:
    """The text encoders of one all-in-one file, or of a file each, as one model."""
    found = []
    for path in paths:
        try:
            encoders = _encoders_in_file(_whole_file(path), in_memory)
        except WeightloomError:
            continue
        if encoders:
            found.append(encoders)
    if len(found) < 2:
        return found[0] if found else None

    weights = {key: weight for encoders in found for key, weight in encoders.weights.items()}
    metadata = inherited([], licences_from=[encoders.metadata for encoders in found])
    reads = [sources_in(encoders.recipe)[0] for encoders in found]
    read = replace(
        reads[0],
        name=" and ".join(one.name for one in reads),
        files=tuple(file for one in reads for file in one.files),
        contents=tuple(container for one in reads for container in one.contents),
        licence=metadata,
    )
    recipe = Opaque(RENAMED, FromFile(paths[0], read=read), list(weights))
    return Checkpoint(read.name, weights, metadata, recipe, generic_kind="text_encoder")


def _encoders_in_file(file: Checkpoint, in_memory: Checkpoint) -> Checkpoint | None:
    """The encoders whose keys the file shows, or else all of it as the live encoder that it matches."""
    bundled = encoders_in(file)
    if bundled and _was_loaded_from(bundled.weights, in_memory):
        assert isinstance(file.recipe, FromFile)
        return replace(bundled, name=file.name, recipe=replace(file.recipe, take=(GENERIC_ENCODERS,)))
    for encoder in encoders_of(in_memory):
        weights = {encoder + INNER + file.prefix + name: weight for name, weight in file.weights.items()}
        if _was_loaded_from(weights, in_memory):
            recipe = Opaque(RENAMED, file.recipe, list(weights))
            return replace(file, weights=weights, recipe=recipe, prefix="", generic_kind="text_encoder")
    return None


def _was_loaded_from(source: Mapping[str, Weight], in_memory: Checkpoint) -> bool:
    """Whether these weights are still the ones that were loaded. A node may have edited some of them since."""
    shared = [name for name in in_memory if name in source]
    if any(source[name].shape != in_memory.shapes[name] for name in shared):
        return False
    if in_memory.family and len(shared) < len(in_memory):
        return False
    if not shared and in_memory.generic_kind == "text_encoder":
        return False
    return _first_rows_mostly_match(source, in_memory, shared)


def _first_rows_mostly_match(source: Mapping[str, Weight], in_memory: Checkpoint, names: Iterable[str]) -> bool:
    compared = 0
    different = 0
    for name in names:
        live = in_memory.weights[name]
        if isinstance(live, Plain) and live.is_float and live.shape and live.numel:
            compared += 1
            if differs(source[name], live, live.dtype, rows=1):
                different += 1
    return different <= compared * _MOST_EDITED_SHARE
