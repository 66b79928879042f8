"""Bring a model's weights under the names that they have in a merge's result."""

from __future__ import annotations

from collections.abc import Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Shape, Weight
from ..core.wording import counted, first_few, grouped
from ..families.checkpoint import Checkpoint
from ..families.generic import is_marker, is_trainable, shared_names


def aligned(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> Mapping[str, Weight]:
    """Return the checkpoint's weights under the names of `frame`, or refuse if the two do not match.

    `frame` is the input whose names and shapes the result has.
    """
    refuse_other_family(checkpoint, frame, "merged")
    if frame.family_or_generic.is_generic:
        weights = under_names_of(frame, checkpoint)
        _refuse_unrelated(checkpoint, frame, weights)
        _report_differences(checkpoint, frame, weights, report)
        return weights
    renumbered = _at_depth(checkpoint, frame, report)
    _check_same_sizes(checkpoint, frame)
    return renumbered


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


def under_names_of(frame: Checkpoint, checkpoint: Checkpoint) -> dict[str, Weight]:
    """Return an unknown model's weights, named as another save of that model has them. The rest keep their names."""
    in_frame = {shared: name for name, shared in shared_names(frame).items()}
    weights = {}
    for name, shared in shared_names(checkpoint).items():
        weights[in_frame.get(shared, name)] = checkpoint.weights[name]
    return weights


def main_parameters(model: Checkpoint, shared_with: Mapping[str, Weight] | None = None) -> int:
    """Count an unknown model's values, less its text encoders' and VAE's, or just those that another model has too."""
    names = list(model.family_or_generic.lora_names(model) or model)
    if shared_with is not None:
        names = [name for name in names if weight_of_shape(shared_with, name, model.shapes[name])]
    return sum(model.weights[name].numel for name in names)


def _refuse_unrelated(checkpoint: Checkpoint, frame: Checkpoint, weights: Mapping[str, Weight]) -> None:
    """Refuse unknown models that share no more than half of the larger. `weights` have the frame's names."""
    if 2 * main_parameters(frame, shared_with=weights) <= max(main_parameters(frame), main_parameters(checkpoint)):
        raise WeightloomError(
            f"{checkpoint.name} and {frame.name} differ in the names or shapes of most of their tensors. "
            "Choose models of one kind and size, in one layout."
        )


def _report_differences(
    checkpoint: Checkpoint, frame: Checkpoint, weights: Mapping[str, Weight], report: Report
) -> None:
    """Name the tensors that two unknown models do not share, and warn if they are sampled in different ways."""
    lacking = []
    for name, weight in frame.weights.items():
        if is_trainable(name, weight) and not weight_of_shape(weights, name, weight.shape):
            lacking.append(name)
    if lacking:
        report.warn(
            f"{checkpoint.name} lacks {counted(len(lacking), 'tensor')} of {frame.name}, or has them in another shape, "
            f"so it has no part in those: {grouped(lacking, frame)}."
        )
    added = [name for name, weight in weights.items() if is_trainable(name, weight) and name not in frame]
    if added:
        report.warn(
            f"{frame.name} has no place for {counted(len(added), 'tensor')} of {checkpoint.name}, so the merge lacks "
            f"them: {grouped(added, weights)}."
        )
    markers = sorted(_markers_of(checkpoint) ^ _markers_of(frame))
    if markers:
        report.warn(
            f"Only one of {frame.name} and {checkpoint.name} is marked {first_few(markers)}, so they are sampled in "
            f"different ways. The result is marked as {frame.name} is."
        )


def _markers_of(model: Checkpoint) -> set[str]:
    return set(filter(is_marker, shared_names(model).values()))
