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
    """Return the checkpoint's weights under the names of `frame`, or refuse if the two do not match.

    `frame` is the input whose names and shapes the result has.
    """
    refuse_other_family(checkpoint, frame, "merged")
    if frame.family_or_generic.is_generic:
        _check_same_tensors(checkpoint, frame, report)
        return checkpoint.weights
    weights = _at_depth(checkpoint, frame, report)
    _check_same_sizes(checkpoint, frame)
    return weights


def weight_of_shape(weights: Mapping[str, Weight], name: str, shape: Shape) -> Weight | None:
    """Return the weight of that name, or None if there is none or it has another shape."""
    if name in weights and weights[name].shape == shape:
        return weights[name]
    return None


def refuse_other_family(checkpoint: Checkpoint, frame: Checkpoint, verb: str) -> None:
    """Refuse two models of different families. `verb` is what they cannot be, such as "merged"."""
    if checkpoint.family is not frame.family:
        raise WeightloomError(
            f"{frame.name} is {_label(frame)} and {checkpoint.name} is {_label(checkpoint)}, "
            f"which cannot be {verb}. Choose models of one family."
        )


def _label(checkpoint: Checkpoint) -> str:
    if checkpoint.family:
        return checkpoint.family.label
    return "a model that Weightloom does not know"


def _at_depth(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> Mapping[str, Weight]:
    """Renumber the checkpoint's blocks as those of `frame`. A block that has no place there is left out."""
    family = frame.family_or_generic
    depth = checkpoint.sizes.get("depth", 0)
    frame_depth = frame.sizes.get("depth", 0)
    if depth == frame_depth:
        return checkpoint.weights
    depths = family.blocks.depths
    block_map = None if depths is None else depths.block_map(depth, frame_depth)
    if depths is None or block_map is None:
        raise WeightloomError(
            f"{checkpoint.name} has {depth} blocks and {frame.name} has {frame_depth}, and no block map joins them. "
            "Choose models of one depth."
        )
    stack = family.blocks.stack
    weights = {}
    for name, weight in checkpoint.weights.items():
        index = family.block_of(name)
        if index is None:
            weights[name] = weight
        elif index in block_map:
            new_name = name.replace(f"{stack}.{index}.", f"{stack}.{block_map[index]}.", 1)
            weights[new_name] = weight
    report.note(f"The {depth} blocks of {checkpoint.name} were mapped onto {frame_depth}.")
    depths.note_caveats(report, depth, frame_depth)
    return weights


def _check_same_sizes(checkpoint: Checkpoint, frame: Checkpoint) -> None:
    """Refuse models of one family that differ in any size but their depth."""
    differences = []
    for size in sorted({*frame.sizes, *checkpoint.sizes} - {"depth"}):
        if frame.sizes.get(size) != checkpoint.sizes.get(size):
            differences.append(f"{size} {checkpoint.sizes.get(size)} against {frame.sizes.get(size)}")
    if differences:
        raise WeightloomError(
            f"{checkpoint.name} and {frame.name} differ in size ({first_few(differences)}). Choose models of one size."
        )


def _check_same_tensors(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> None:
    """Refuse unknown models whose tensors differ, since nothing else can say that they are of one kind."""
    frame_shapes = _mergeable_shapes(frame)
    shapes = _mergeable_shapes(checkpoint)
    different = [name for name in frame_shapes | shapes if frame_shapes.get(name) != shapes.get(name)]
    if different:
        raise WeightloomError(
            f"{checkpoint.name} and {frame.name} differ in the names or shapes of {counted(len(different), 'tensor')} "
            f"({first_few(different, 2)}). Choose models of one kind and size, in one layout."
        )
    in_only_one = checkpoint.weights.keys() ^ frame.weights.keys()
    markers = sorted(filter(is_marker, in_only_one))
    if markers:
        report.warn(
            f"Only one of {frame.name} and {checkpoint.name} is marked {first_few(markers)}, so they are sampled in "
            f"different ways. The result is marked as {frame.name} is."
        )


def _mergeable_shapes(model: Checkpoint) -> dict[str, Shape]:
    """The shape of each weight that is merged. Index tables and markers are not, so they may differ."""
    return {name: weight.shape for name, weight in model.weights.items() if weight.is_float and not is_marker(name)}
