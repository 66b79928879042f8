"""Find the best source there is for a live model's own weights: the files that it was loaded from, where possible."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...building.opening import open_model
from ...building.unknown import open_unknown
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import Plain, Weight
from ...core.wording import first_few
from ...families.attention_config import is_attention_config
from ...families.checkpoint import Checkpoint
from ...families.generic import is_marker
from ...families.identify import check
from ...families.survey import survey
from ...quant.precision import Precision
from ...quant.quantised import Quantised
from ...recipe.tree import EDITED, IN_MEMORY, FromFile, Opaque
from ..loading.edits import LoadRecord, checksum, differs, unless_edited
from ..loading.origin import ORIGIN, Origin
from ..patcher.live import Live
from ..patcher.original_weights import has_checksum, is_still_mapped

_EDITS_NAMED = 3


def unpatched(patcher: Any, live: Live[Weight], report: Report) -> Checkpoint:
    held = Checkpoint(live.label, live.weights)
    if live.family:
        weights, sizes = check(live.label, live.family, live.weights, report)
        held = Checkpoint(live.label, weights, family=live.family, sizes=sizes)
    elif live.kind != "model":
        raise WeightloomError(f"{live.label} is not of a family that Weightloom knows. Use the stock nodes for it.")
    if live.elsewhere:
        used = live.family.label if live.family else "diffusion model"
        report.warn(f"Only the {used} in it is used; left out: {first_few(live.elsewhere, 2)}.")
    origin = patcher.attachments.get(ORIGIN)
    return _from_origin(held, origin, report) if origin else _from_stock_loader(held, patcher, report)


def _from_origin(held: Checkpoint, origin: Origin, report: Report) -> Checkpoint:
    if changed := origin.changed_files():
        report.warn(
            f"{first_few(changed)} changed on disk after loading, so the weights in memory were used, and they are "
            "already rounded. Run the loader again to start from the file."
        )
        return replace(held, metadata=origin.metadata, loaded_as=origin.precision)
    source = origin.checkpoint(report)
    return replace(_with_edits(source, held, origin.record, report), loaded_as=origin.precision)


def _with_edits(source: Checkpoint, held: Checkpoint, record: LoadRecord, report: Report) -> Checkpoint:
    """The source's weights, except for what another node has changed in memory. Most are compared as they stream."""
    edited: set[str] = set()

    def on_edit(name: str) -> None:
        edited.add(name)
        if len(edited) <= _EDITS_NAMED:
            report.warn(f"Another node changed {name} in place, so that change was taken from memory.")
        else:
            report.warn("More weights were changed in place, and taken from memory too.")

    weights = dict(source.weights)
    for name, weight in held.weights.items():
        if is_attention_config(name):  # the one in memory may be another clone's
            continue
        original, given_dtype = source.weights.get(name), record.dtypes.get(name, weight.dtype)
        if original is None or not weight.is_float:
            weights[name] = weight
        elif original.shape != weight.shape or _quantised_was_edited(
            original, weight, given_dtype, record.checksums.get(name)
        ):
            weights[name] = weight
            on_edit(name)
        elif isinstance(weight, Plain) and not (is_still_mapped(weight) or isinstance(original, Quantised)):
            is_intact = partial(has_checksum, weight, record.checksums.get(name, {}).get("weight"))
            weights[name] = unless_edited(original, weight, given_dtype, partial(on_edit, name), is_intact)
    return replace(source, weights=weights, recipe=Opaque(EDITED, source.recipe, edited))


def _quantised_was_edited(original: Weight, held: Weight, given_dtype: str, record: dict[str, str] | None) -> bool:
    """These are judged at once, since an edit changes which form the weight is saved in."""
    if isinstance(held, Plain):
        return isinstance(original, Quantised) and differs(original, held, given_dtype, held.rows)
    assert isinstance(held, Quantised), "a live model holds nothing else"

    def checksums_of(weight: Quantised) -> dict[str, str]:
        tensors = weight.scales if is_still_mapped(held.data) else {"weight": weight.data, **weight.scales}
        return {suffix: checksum(tensor.read()) for suffix, tensor in tensors.items()}

    if record is None:  # a stock loader hands over the file's bytes
        record = checksums_of(original) if isinstance(original, Quantised) else {}
    # Only what the host has kept: it drops a tensor that the format has no use for, such as int8's input_scale.
    return not checksums_of(held).items() <= record.items()


def _is_from(source: Checkpoint, held: Checkpoint) -> bool:
    """Whether this file is still the one that was loaded. A node may have edited some of the weights since."""
    shared = [name for name in held if name in source]
    if any(source.shapes[name] != held.shapes[name] for name in shared) or (held.family and len(shared) < len(held)):
        return False
    plain = {
        name: w for name in shared if isinstance(w := held.weights[name], Plain) and w.is_float and w.shape and w.numel
    }
    different = sum(differs(source.weights[name], weight, weight.dtype, 1) for name, weight in plain.items())
    return different * 4 <= len(plain)


def _stock_source(held: Checkpoint, patcher: Any) -> Checkpoint | None:
    """A stock loader leaves its file's path in cached_patcher_init."""
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    first = arguments[0] if arguments else None
    for path in first if isinstance(first, list) else [first]:
        if isinstance(path, str) and Path(path).is_file():
            try:
                if held.family:
                    return open_model(FromFile(path, (held.family.name,)), Report())
                contents = survey(path)
                return open_unknown(contents, contents.opened[0], Report(), diffusion_only=True)
            except WeightloomError:
                continue
    return None


def _from_stock_loader(held: Checkpoint, patcher: Any, report: Report) -> Checkpoint:
    """The file has the licence, the metadata that ComfyUI reads, and the values before the loader converted them."""
    source = _stock_source(held, patcher)
    if source is None or not _is_from(source, held):
        return held
    # The host renames some models' weights as it loads them, and passes over tensors that it has no use for.
    used = {}
    for name, weight in source.weights.items():
        if name in held or held.family or is_marker(name) or is_attention_config(name):
            used[name] = weight
    result = _with_edits(replace(source, weights=used), held, LoadRecord(), report)
    if any(name not in source and len(shape) > 1 for name, shape in held.shapes.items()):
        result = replace(result, recipe=Opaque(IN_MEMORY))
    was_cast = any(
        w.is_low_precision and not w.quant and name in source and not source.weights[name].is_low_precision
        for name, w in held.weights.items()
    )
    return replace(result, loaded_as=Precision("fp8_scaled") if was_cast else None)
