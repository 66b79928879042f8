"""How far a merge is from each of its inputs, from the first rows of their matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import torch

from ..core.report import Chart, Report
from ..core.stacking import ComputedStack
from ..core.weights import Weight, uses
from ..families.blocks import by_block
from ..families.checkpoint import Checkpoint
from .align import aligned, weight_of_shape
from .merging import Mixed, StoredLike

_SAMPLED_ROWS = 8
_SAMPLED_COLUMNS = 1024
_MOST_READ_WHOLE = 8
_UNRELATED_BELOW = 0.5  # the cosine; a fine-tune's with its base is over 0.9
_MOST_CHARTS = 8
_MOST_IDENTICAL_PAIRS = 3
_RESULT = -1  # its index in a matrix of dot products, after the inputs
_TINY = 1e-300

_Weights = Mapping[str, Weight]


class _Comparison(NamedTuple):
    dot_products: dict[str, torch.Tensor]
    """For each block, a matrix of the dot products of every two of the inputs and the result."""
    identical_pairs: set[tuple[int, int]]
    """The indices of inputs whose samples are equal in every block."""


def report_distances(merged: Checkpoint, inputs: Sequence[Checkpoint], report: Report) -> None:
    """Report how far the merge is from each input, and warn of inputs that look identical or unrelated."""
    by_blocks, identical_pairs = _compare(merged, inputs)
    if not by_blocks:
        return
    labels = [f"{checkpoint.name} (input {number})" for number, checkpoint in enumerate(inputs, 1)]
    overall = torch.stack(list(by_blocks.values())).sum(dim=0)
    listed = ", ".join(f"{_distance(overall, index):.2%} from {label}" for index, label in enumerate(labels))
    report.note(f"The result is about {listed}.")
    for index, label in enumerate(labels[:_MOST_CHARTS]):
        distances = [_distance(dot_products, index) for dot_products in by_blocks.values()]
        report.charts.append(Chart(f"Distance from {label}", list(by_blocks), distances))
    for a, b in sorted(identical_pairs)[:_MOST_IDENTICAL_PAIRS]:
        report.warn(f"{labels[a]} and {labels[b]} look the same in every layer. Check that you chose the right models.")
    _warn_of_unrelated(overall, labels, report)


def _compare(merged: Checkpoint, inputs: Sequence[Checkpoint]) -> _Comparison:
    """Sample the inputs and the result, one block at a time."""
    aligned_inputs = [aligned(checkpoint, merged, Report()) for checkpoint in inputs]
    names = _shared_matrices(merged, aligned_inputs)
    names = _with_few_read_whole(names, aligned_inputs)
    models = [*aligned_inputs, merged.weights]
    dot_products = {}
    identical_pairs = set(combinations(range(len(inputs)), 2))
    for block, block_names in by_block(names, merged.family_or_generic).items():
        samples = torch.stack([_sample_block(weights, block_names) for weights in models])
        dot_products[block] = (samples @ samples.T).nan_to_num(nan=0, posinf=0, neginf=0)
        identical_pairs = {(a, b) for a, b in identical_pairs if torch.equal(samples[a], samples[b])}
    return _Comparison(dot_products, identical_pairs)


def _shared_matrices(merged: Checkpoint, inputs: Sequence[_Weights]) -> list[str]:
    """The names of the result's matrices that every input has in the same shape."""
    names = []
    for name, weight in merged.weights.items():
        is_matrix = weight.is_float and len(weight.shape) > 1 and weight.numel > 0
        if is_matrix and all(weight_of_shape(weights, name, merged.shapes[name]) for weights in inputs):
            names.append(name)
    return names


def _with_few_read_whole(names: Sequence[str], inputs: Sequence[_Weights]) -> list[str]:
    """Leave out all but a few, evenly spread, of the weights whose first rows cost as much as all of them."""
    costly = [name for name in names if _is_read_whole(name, inputs)]
    stride = max(1, math.ceil(len(costly) / _MOST_READ_WHOLE))
    skipped = set(costly) - set(costly[::stride])
    return [name for name in names if name not in skipped]


def _is_read_whole(name: str, inputs: Sequence[_Weights]) -> bool:
    for weights in inputs:
        for source in uses(weights[name]):
            if source.needs_whole:
                return True
    return False


def _sample_block(weights: _Weights, names: Sequence[str]) -> torch.Tensor:
    return torch.cat([_sample_weight(weights[name]) for name in names])


def _sample_weight(weight: Weight) -> torch.Tensor:
    """Return the start of a weight's first rows, as one float64 vector.

    A merge's first rows are merged on their own, which for ties and slerp is an estimate.
    """
    while isinstance(weight, StoredLike | ComputedStack):
        weight = weight.sources[0]
    rows = min(_SAMPLED_ROWS, weight.rows)
    first_rows = weight.on_rows(0, rows) if isinstance(weight, Mixed) else weight.slice(0, rows)
    values = first_rows.values(torch.device("cpu")).flatten(1)
    return values[:, :_SAMPLED_COLUMNS].flatten().double()


def _distance(dot_products: torch.Tensor, index: int) -> float:
    """The distance from one input to the result, as a fraction of the result's norm."""
    squared_norm = dot_products[_RESULT, _RESULT]
    squared_distance = dot_products[index, index] - 2 * dot_products[index, _RESULT] + squared_norm
    return float((squared_distance.clamp_min(0) / squared_norm.clamp_min(_TINY)).sqrt())


def _warn_of_unrelated(dot_products: torch.Tensor, labels: Sequence[str], report: Report) -> None:
    """Warn of each input whose cosine with the first is too low for them to share a base."""
    for index in range(1, len(labels)):
        product_of_norms = (dot_products[0, 0] * dot_products[index, index]).sqrt()
        if dot_products[0, index] < _UNRELATED_BELOW * product_of_norms:
            report.warn(
                f"{labels[0]} and {labels[index]} have little in common, so they were not trained from one base, "
                "and their merge will probably make noise. Choose fine-tunes of one model."
            )
