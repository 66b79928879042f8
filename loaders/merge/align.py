"""Bring a model's weights under the names that they have in a merge's result."""

from __future__ import annotations

from collections.abc import Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Shape, Weight
from ..core.wording import counted, first_few
from ..families.checkpoint import Checkpoint
from ..families.generic import is_marker


def aligned(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> Mapping[str, Weight]:
    """`frame` is the input whose names and shapes the result has."""
    family = frame.family_or_generic
    refuse_other_family(checkpoint, frame, "merged")
    if family.is_generic:
        _check_same_tensors(checkpoint, frame, report)
        return checkpoint.weights
    weights = _at_depth(checkpoint, frame, report)
    sizes = {**frame.sizes, **checkpoint.sizes}.keys() - {"depth"}
    if different := sorted(size for size in sizes if frame.sizes.get(size) != checkpoint.sizes.get(size)):
        listed = first_few(f"{size} {checkpoint.sizes.get(size)} against {frame.sizes.get(size)}" for size in different)
        raise WeightloomError(
            f"{checkpoint.name} and {frame.name} differ in size ({listed}). Choose models of one size."
        )
    return weights


def refuse_other_family(checkpoint: Checkpoint, frame: Checkpoint, verb: str) -> None:
    if checkpoint.family is not frame.family:
        raise WeightloomError(
            f"{frame.name} is {_label(frame)} and {checkpoint.name} is {_label(checkpoint)}, "
            f"which cannot be {verb}. Choose models of one family."
        )


def _label(checkpoint: Checkpoint) -> str:
    return checkpoint.family.label if checkpoint.family else "a model that Weightloom does not know"


def _at_depth(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> Mapping[str, Weight]:
    family = frame.family_or_generic
    depth, wanted = checkpoint.sizes.get("depth", 0), frame.sizes.get("depth", 0)
    if depth == wanted:
        return checkpoint.weights
    if family.blocks.depths is None or (places := family.blocks.depths.block_map(depth, wanted)) is None:
        raise WeightloomError(
            f"{checkpoint.name} has {depth} blocks and {frame.name} has {wanted}, and no block map joins them. "
            "Choose models of one depth."
        )
    weights = {}
    for name, weight in checkpoint.weights.items():
        if (index := family.block_of(name)) is None:
            weights[name] = weight
        elif index in places:
            weights[name.replace(f"{family.blocks.stack}.{index}.", f"{family.blocks.stack}.{places[index]}.", 1)] = (
                weight
            )
    report.note(f"The {depth} blocks of {checkpoint.name} were mapped onto {wanted}.")
    family.blocks.depths.note_caveats(report, depth, wanted)
    return weights


def _check_same_tensors(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> None:
    """Nothing else can say that two unknown models are of one kind. Index tables, which are not merged, may differ."""

    def shapes(model: Checkpoint) -> dict[str, Shape]:
        return {name: w.shape for name, w in model.weights.items() if w.is_float and not is_marker(name)}

    ours, theirs = shapes(frame), shapes(checkpoint)
    if different := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
        raise WeightloomError(
            f"{checkpoint.name} and {frame.name} differ in the names or shapes of {counted(len(different), 'tensor')} "
            f"({first_few(different, 2)}). Choose models of one kind and size, in one layout."
        )
    if markers := sorted(filter(is_marker, checkpoint.weights.keys() ^ frame.weights.keys())):
        report.warn(
            f"Only one of {frame.name} and {checkpoint.name} is marked {first_few(markers)}, so they are sampled in "
            f"different ways. The result is marked as {frame.name} is."
        )
