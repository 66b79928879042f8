"""Find the best source there is for a live model's own weights: the files that it was loaded from, where possible."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..building.opening import open_model
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Weight
from ..core.wording import some
from ..families.checkpoint import Checkpoint
from ..families.identify import check
from ..quant.choices import Precision
from ..quant.quantised import Quantised
from .edits import UnlessEdited, checksum
from .handover import ORIGIN, Origin
from .live import Live, is_still_mapped

_EDITS_NAMED = 3


def unpatched(patcher: Any, live: Live, report: Report) -> Checkpoint:
    if live.family is None:
        raise WeightloomError(f"{live.label} is not of a family that Weightloom knows. Use the stock nodes for it.")
    if live.elsewhere:
        report.warn(f"Only the {live.family.label} in it is used; left out: {some(live.elsewhere, 2)}.")
    weights, sizes = check(live.label, live.family, live.weights, report)
    held = Checkpoint(live.label, weights, {}, {"source": "a model in memory"}, live.family, sizes)
    origin = patcher.attachments.get(ORIGIN)
    return _from_origin(held, origin, report) if origin else _from_stock_loader(held, patcher)


def _from_origin(held: Checkpoint, origin: Origin, report: Report) -> Checkpoint:
    precision = origin.job.precision
    if changed := [file.name for file in origin.files if file.changed()]:
        report.warn(
            f"{some(changed)} changed on disk after loading, so the weights in memory were used, and they are "
            "already rounded. Run the loader again to start from the file."
        )
        return replace(held, metadata=origin.metadata, loaded_as=precision)
    source = origin.job.open(report)
    edited: set[str] = set()

    def on_edit(name: str) -> None:
        edited.add(name)
        if len(edited) <= _EDITS_NAMED:
            report.warn(f"Another node changed {name} in place, so that change was taken from memory.")
        else:
            report.warn("More weights were changed in place, and taken from memory too.")

    weights = dict(source.weights)
    for name, weight in held.weights.items():
        original = source.weights.get(name)
        if is_still_mapped(weight):
            continue
        if original is None or original.shape != weight.shape:
            is_edited = True
        elif isinstance(weight, Quantised):
            data, *scales = weight.numbers()
            parts = scales if is_still_mapped(data) else [data, *scales]
            is_edited = origin.handed.checksums.get(name) != checksum(part.read() for part in parts)
        elif original.quant:  # expanded on loading; it must stay a quantised weight unless it really was edited
            is_edited = _differs(original, weight, origin.handed.dtypes[name], weight.rows)
        else:
            weights[name] = UnlessEdited(original, weight, origin.handed.dtypes[name], partial(on_edit, name))
            continue
        if is_edited:
            weights[name] = weight
            on_edit(name)
    return replace(source, weights=weights, loaded_as=precision)


def _differs(source: Weight, held: Weight, handed_as: str, rows: int) -> bool:
    """Whether any of the first rows of a plain weight in memory is not its source's."""
    edits: list[None] = []
    UnlessEdited(source, held, handed_as, lambda: edits.append(None)).slice(0, rows).values(torch.device("cpu"))
    return bool(edits)


def _is_from(source: Checkpoint, held: Checkpoint) -> bool:
    """Whether this file is still the one that was loaded. A node may have edited some of the weights since."""
    if {name: w.shape for name, w in source.weights.items() if name in held} != {
        n: w.shape for n, w in held.weights.items()
    }:
        return False
    plain = [name for name, weight in held.weights.items() if not weight.quant and weight.shape]
    different = sum(_differs(source.weights[name], held.weights[name], held.weights[name].dtype, 1) for name in plain)
    return different * 4 <= len(plain)


def _from_stock_loader(held: Checkpoint, patcher: Any) -> Checkpoint:
    """A stock loader leaves its file's path in cached_patcher_init, and the file has the licence and the precision."""
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    first = arguments[0] if arguments else None
    for path in first if isinstance(first, list) else [first]:
        if not isinstance(path, str) or not Path(path).is_file():
            continue
        try:
            source = open_model(path, Report(), [held.known_family])
        except WeightloomError:
            continue
        if not _is_from(source, held):
            break
        weights, loaded_as = dict(source.weights), None
        for name, weight in held.weights.items():
            original = source.weights[name]
            converted = original.dtype != weight.dtype and not (weight.quant or original.quant)
            weights[name] = UnlessEdited(original, weight, weight.dtype, lambda: None) if converted else weight
            if converted and weight.narrow:
                loaded_as = Precision("fp8_scaled")
        return replace(source, weights=weights, loaded_as=loaded_as)
    return held
