"""Find the best source there is for a live model's own weights: the files that it was loaded from, where possible."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from ...core.checksum import checksum
from ...core.report import Report
from ...core.weights import Plain, Weight
from ...core.wording import first_few
from ...families.attention_config import is_attention_config
from ...families.checkpoint import Checkpoint
from ...families.generic import is_marker
from ...families.identify import check
from ...files.stored import FileWeight, SourceFile
from ...quant.precision import Precision
from ...quant.quantised import Quantised
from ...recipe.tree import EDITED, IN_MEMORY, Opaque, files_in
from ..loading.edits import LoadRecord, differs, unless_edited
from ..loading.origin import ORIGIN, Origin
from ..patcher.live import Live
from ..patcher.original_weights import has_checksum, is_still_mapped
from .checksums import checksum_of_weights
from .stock_files import stock_source

_EDITS_NAMED = 3
_TOKENIZERS = ("spiece_model", "tekken_model", "tokenizer_json")
_OFTEN_UNLOADED = (".logit_scale", ".transformer.text_projection.weight")
_compared_with: WeakKeyDictionary[Any, list[SourceFile]] = WeakKeyDictionary()
"""For each model from a stock loader, the files that were last found to be the ones that it has mapped."""


class _AlsoMapped(FileWeight):
    """A tensor in a file, which a live model has the host's map of."""

    def __init__(self, original: FileWeight, live: Plain) -> None:
        super().__init__(original.file, original.key, original.dtype, original.shape, original.offset)
        self._live = live

    def mapped(self) -> Plain:
        is_the_same = self._live.dtype == self.dtype and is_still_mapped(self._live) and not self.file.changed()
        return self._live if is_the_same else self


def unpatched_checkpoint(patcher: Any, live: Live[Weight], report: Report) -> Checkpoint:
    """A live model before any patch, from its files where possible and otherwise from memory."""
    if live.family:
        weights, sizes = check(live.label, live.family, live.weights, report)
        in_memory = Checkpoint(live.label, weights, family=live.family, sizes=sizes)
    else:
        in_memory = Checkpoint(live.label, live.weights, generic_kind=live.kind)
    in_memory = replace(in_memory, recipe=Opaque(IN_MEMORY, checksum=partial(checksum_of_weights, in_memory.weights)))
    parameters = dict(patcher.model.named_parameters())
    left_out = [key for key in live.elsewhere if key in parameters]  # the host computes the buffers again
    if left_out:
        used = live.family.label if live.family else "diffusion model"
        report.warn(f"Only the {used} in it is used; left out: {first_few(left_out, 2)}.")
    origin = patcher.attachments.get(ORIGIN)
    if origin:
        return _from_origin(in_memory, origin, report)
    return _from_stock_loader(in_memory, patcher, report)


def _from_origin(in_memory: Checkpoint, origin: Origin, report: Report) -> Checkpoint:
    """The source of a model that one of our loaders or merges made."""
    changed = origin.changed_files()
    if changed:
        report.warn(
            f"{first_few(changed)} changed on disk after loading, so the weights in memory were used, and they are "
            "already rounded. Run the loader again to start from the file."
        )
        return replace(in_memory, metadata=origin.metadata, loaded_as=origin.precision)
    source = origin.checkpoint(report)
    return replace(_with_edits(source, in_memory, origin.record, report), loaded_as=origin.precision)


def _with_edits(source: Checkpoint, in_memory: Checkpoint, record: LoadRecord, report: Report) -> Checkpoint:
    """The source's weights, except for what another node has changed in memory. Most are compared as they stream."""
    edited: set[str] = set()  # the recipe shares this set, which goes on growing during a save

    def on_edit(name: str) -> None:
        edited.add(name)
        if len(edited) <= _EDITS_NAMED:
            report.warn(f"Another node changed {name} in place, so that change was taken from memory.")
        else:
            report.warn("More weights were changed in place, and taken from memory too.")

    weights = dict(source.weights)
    may_differ: dict[str, Callable[[], bool]] = {}  # for each weight that is or may be taken from memory
    for name, live in in_memory.weights.items():
        if is_attention_config(name):  # the one in memory may be another clone's
            continue
        original = source.weights.get(name)
        given_dtype = record.dtypes.get(name, live.dtype)
        checksums = record.checksums.get(name)
        if original is None or not live.is_float:
            weights[name] = live
            may_differ[name] = partial(_has_other_bytes, live, original)
        elif original.shape != live.shape or _quantised_was_edited(original, live, given_dtype, checksums):
            weights[name] = live
            may_differ[name] = lambda: True
            on_edit(name)
        elif isinstance(original, FileWeight) and isinstance(live, Plain) and is_still_mapped(live):
            weights[name] = _AlsoMapped(original, live)
        elif isinstance(live, Plain) and not is_still_mapped(live) and not isinstance(original, Quantised):
            is_intact = cache(partial(has_checksum, live, checksums.get("weight") if checksums else None))
            weights[name] = unless_edited(original, live, given_dtype, partial(on_edit, name), is_intact)
            may_differ[name] = partial(_is_edited, original, live, given_dtype, is_intact, partial(on_edit, name))

    def checksum_of_edits() -> str:
        return checksum_of_weights({name: in_memory.weights[name] for name, test in may_differ.items() if test()})

    return replace(source, weights=weights, recipe=Opaque(EDITED, source.recipe, edited, checksum_of_edits))


def _has_other_bytes(live: Weight, original: Weight | None) -> bool:
    return original is None or checksum(live.read()) != checksum(original.read())


def _is_edited(
    original: Weight, live: Plain, given_dtype: str, is_intact: Callable[[], bool], on_edit: Callable[[], None]
) -> bool:
    """Compare a whole weight now, which a save would do as it streams."""
    if is_intact() or not differs(original, live, given_dtype, rows=live.rows):
        return False
    on_edit()
    return True


def _quantised_was_edited(original: Weight, live: Weight, given_dtype: str, checksums: dict[str, str] | None) -> bool:
    """True if a weight that is quantised, in its source or in memory, has been edited.

    These are judged at once, since an edit changes which form the weight is saved in.
    """
    if isinstance(live, Plain):
        return isinstance(original, Quantised) and differs(original, live, given_dtype, rows=live.rows)
    assert isinstance(live, Quantised), "a live model holds nothing else"
    include_data = not is_still_mapped(live.data)
    if checksums is None:  # a stock loader hands over the file's bytes
        checksums = {}
        if isinstance(original, Quantised):
            checksums = _checksums_of(original, include_data=include_data)
    # Only what the host has kept: it drops a tensor that the format has no use for, such as int8's input_scale.
    live_checksums = _checksums_of(live, include_data=include_data)
    return any(checksums.get(suffix) != value for suffix, value in live_checksums.items())


def _checksums_of(weight: Quantised, *, include_data: bool) -> dict[str, str]:
    """The checksums of a quantised weight's scales, and perhaps of its data, by suffix."""
    checksums = {}
    if include_data:
        checksums["weight"] = checksum(weight.data.read())
    for suffix, scale in weight.scales.items():
        checksums[suffix] = checksum(scale.read())
    return checksums


def _from_stock_loader(in_memory: Checkpoint, patcher: Any, report: Report) -> Checkpoint:
    """The file that a stock loader read, if it is still there, and otherwise the weights in memory.

    The file has the licence, the metadata that ComfyUI reads, and the values before the loader converted them.
    """
    source = stock_source(in_memory, patcher)
    if source is None:
        return in_memory
    if not _is_the_mapped_file(source, in_memory, patcher.model):
        report.warn(
            f"{source.name} was replaced on disk after loading, so the weights in memory were used, without its "
            "licence and other details. Run the loader again to use the new file."
        )
        return in_memory
    in_memory = _without_unloaded(in_memory, source)
    # The host renames some models' weights as it loads them, and passes over tensors that it has no use for.
    used = {}
    for name, weight in source.weights.items():
        is_no_weight = is_marker(name) or is_attention_config(name) or name.endswith(_TOKENIZERS)
        if name in in_memory or in_memory.family or is_no_weight:
            used[name] = weight
    result = _with_edits(replace(source, weights=used), in_memory, LoadRecord(), report)
    if _lacks_a_matrix(source, in_memory):
        result = replace(result, recipe=in_memory.recipe)
    loaded_as = None
    if _was_cast_to_fp8(source, in_memory):
        loaded_as = Precision("fp8_scaled")
    return replace(result, loaded_as=loaded_as)


def _is_the_mapped_file(source: Checkpoint, in_memory: Checkpoint, model: Any) -> bool:
    """Whether each tensor that the host has mapped is the file's. A map outlives a file that is replaced."""
    files = files_in(source.recipe)
    if _compared_with.get(model) == files:
        return True
    for name, live in in_memory.weights.items():
        original = source.weights.get(name)
        if isinstance(live, Quantised) and isinstance(original, Quantised):
            live, original = live.data, original.data
        if original is None or not isinstance(live, Plain) or not is_still_mapped(live):
            continue
        is_stored_alike = isinstance(original, Plain) and original.dtype == live.dtype
        if _has_other_bytes(live, original) if is_stored_alike else differs(original, live, live.dtype, live.rows):
            return False
    _compared_with[model] = files
    return True


def _without_unloaded(in_memory: Checkpoint, source: Checkpoint) -> Checkpoint:
    """Leave out what the host gives every text encoder and this one's file did not fill. It may hold anything."""
    weights = {}
    for name, weight in in_memory.weights.items():
        if name in source or not name.endswith(_OFTEN_UNLOADED):
            weights[name] = weight
    return replace(in_memory, weights=weights)


def _lacks_a_matrix(source: Checkpoint, in_memory: Checkpoint) -> bool:
    """True if the model in memory has a weight of two or more dimensions that the file does not."""
    return any(name not in source and len(shape) > 1 for name, shape in in_memory.shapes.items())


def _was_cast_to_fp8(source: Checkpoint, in_memory: Checkpoint) -> bool:
    """True if the loader cast some weight of the file from high precision to FP8 with no scales."""
    for name, live in in_memory.weights.items():
        is_unscaled_fp8 = live.is_low_precision and not live.quant
        if is_unscaled_fp8 and name in source and not source.weights[name].is_low_precision:
            return True
    return False
