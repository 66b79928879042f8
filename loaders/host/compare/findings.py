"""What Compare's report says of the cells that have been drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...core.report import Report
from ...core.wording import first_few
from ...recipe.steps import StepRange
from ..prompts import Node, Prompt
from .axes import Axis
from .cells import Position
from .node_classes import is_ours, title_of

_PRECISION_INPUTS = ("precision", "keep_layers", "convrot", "fast_fp8")


@dataclass(frozen=True)
class Drawn:
    """What is known of a finished cell."""

    seconds: float
    loading_seconds: float
    distance: float | None
    """From the first cell. None if their sizes differ."""
    warnings: list[str]
    checksums: tuple[str, ...]
    """Of each of its pictures."""


Labels = Sequence[Sequence[str]]
"""For each axis, the label of each value."""


def labels_at(labels: Labels, position: Position) -> list[str]:
    return [of_axis[index] for of_axis, index in zip(labels, position, strict=True)]


def report_warnings(drawn: Mapping[Position, Drawn], labels: Labels, report: Report) -> None:
    """Pass on each warning of the cells' nodes, with the values that it came at."""
    positions_by_warning: dict[str, list[Position]] = {}
    for position, cell in drawn.items():
        for warning in dict.fromkeys(cell.warnings):
            positions_by_warning.setdefault(warning, []).append(position)
    for warning, positions in positions_by_warning.items():
        if len(positions) == len(drawn):
            report.warn(warning)
        else:
            report.warn(f"{warning} (With {_describe(positions, drawn, labels)}.)")


def _describe(positions: Sequence[Position], drawn: Mapping[Position, Drawn], labels: Labels) -> str:
    """Name some of the drawn cells, by the values of one axis if those say which."""
    for number, of_axis in enumerate(labels):
        indices = {position[number] for position in positions}
        if sum(position[number] in indices for position in drawn) == len(positions):
            return "; ".join(of_axis[index] for index in sorted(indices))
    return "; ".join(", ".join(labels_at(labels, position)) for position in positions)


def report_identical(
    drawn: Mapping[Position, Drawn], axes: Sequence[Axis], labels: Labels, prompt: Prompt, report: Report
) -> None:
    """Warn where cells with different labels have the same picture. Every cell must have been drawn."""
    in_order = sorted(drawn)
    for number, axis in enumerate(axes):
        # Values are alike if they give the same picture with every value of the other axis.
        alike: dict[object, list[str]] = {}
        for index, label in enumerate(labels[number]):
            pictures = tuple(drawn[position].checksums for position in in_order if position[number] == index)
            alike.setdefault(pictures, []).append(label)
        cause = _likely_cause(axis, prompt[axis.node_id])
        if len(alike) == 1 and len(axis.values) > 1:
            report.warn(f"Every value of {axis.title} gives the same picture. {cause}")
            continue
        for group in alike.values():
            if len(group) > 1:
                report.warn(f"These give the same picture: {first_few(group, 6)}. {cause}")

    earlier: dict[object, Position] = {}
    for position in in_order:
        twin = earlier.setdefault(drawn[position].checksums, position)
        if twin != position:
            report.note("Some cells are exactly alike, as they are at a strength or a ratio of 0.")


def _likely_cause(axis: Axis, node: Node) -> str:
    if is_ours(node) and axis.input_name in _PRECISION_INPUTS:
        return (
            "A merge reads its models from their files, and has the precision of the first or the deepest. "
            "With no merge, the file may be stored that way already."
        )
    if is_ours(node) and (axis.field or axis.input_name) in StepRange._fields:
        return "The LoRA acts in the same steps with each of them. Use more steps, or values that lie further apart."
    if axis.each:
        return "A LoRA that changes nothing may have strength 0, or a range that holds no step."
    if "block_" in (axis.field or axis.input_name):
        return "The parts in which they differ may be off already, or not be changed at all."
    return f"As it is set now, {title_of(node)} may not use {axis.field or axis.input_name}, or a switch may skip it."
