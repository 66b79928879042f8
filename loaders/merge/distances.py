"""How far a merge is from each of its inputs, from the first rows of their matrices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import torch

from ..core.report import Chart, Report
from ..core.stacking import ComputedStack
from ..core.weights import Weight, uses
from ..families.blocks import by_block
from ..families.checkpoint import Checkpoint
from .align import aligned
from .merging import Mixed, StoredLike

_ROWS, _COLUMNS = 8, 1024
_MOST_READ_WHOLE = 8
_UNRELATED_BELOW = 0.5  # the cosine; a fine-tune's with its base is over 0.9
_MOST_CHARTS = 8


def _first_rows(weight: Weight) -> torch.Tensor:
    """A merge's are merged on their own, which for ties and slerp is an estimate."""
    while isinstance(weight, StoredLike | ComputedStack):
        weight = weight.sources[0]
    rows = min(_ROWS, weight.rows)
    sample = weight.on_rows(0, rows) if isinstance(weight, Mixed) else weight.slice(0, rows)
    return sample.values(torch.device("cpu")).flatten(1)[:, :_COLUMNS].flatten().double()


def report_distances(merged: Checkpoint, inputs: Sequence[Checkpoint], report: Report) -> None:
    by_input = [aligned(checkpoint, merged, Report()) for checkpoint in inputs]
    names = [
        name for name, weight in merged.weights.items() if weight.is_float and len(weight.shape) > 1 and weight.numel
    ]
    names = [name for name in names if all(name in one and one[name].shape == merged.shapes[name] for one in by_input)]
    costly = [name for name in names if any(used.needs_whole for one in by_input for used in uses(one[name]))]
    skipped = set(costly) - set(costly[:: max(1, -(-len(costly) // _MOST_READ_WHOLE))])
    names = [name for name in names if name not in skipped]
    # For each block, the products of every two of the inputs and the result.
    products: dict[str, torch.Tensor] = {}
    same = set(combinations(range(len(inputs)), 2))
    for block, inside in by_block(names, merged.family_or_generic).items():
        rows = torch.stack(
            [torch.cat([_first_rows(one[name]) for name in inside]) for one in (*by_input, merged.weights)]
        )
        products[block] = (rows @ rows.T).nan_to_num(0, 0, 0)
        same = {(a, b) for a, b in same if torch.equal(rows[a], rows[b])}
    if not products:
        return
    labels = [f"{one.name} (input {number})" for number, one in enumerate(inputs, 1)]
    whole = torch.stack(list(products.values())).sum(dim=0)
    listed = ", ".join(f"{_distance(whole, index):.2%} from {label}" for index, label in enumerate(labels))
    report.note(f"The result is about {listed}.")
    for index, label in enumerate(labels[:_MOST_CHARTS]):
        report.charts.append(
            Chart(f"Distance from {label}", list(products), [_distance(p, index) for p in products.values()])
        )
    for a, b in sorted(same)[:3]:
        report.warn(f"{labels[a]} and {labels[b]} look the same in every layer. Check that you chose the right models.")
    for index in range(1, len(inputs)):
        if whole[0, index] < _UNRELATED_BELOW * (whole[0, 0] * whole[index, index]).sqrt():
            report.warn(
                f"{labels[0]} and {labels[index]} have little in common, so they were not trained from one base, "
                "and their merge will probably make noise. Choose fine-tunes of one model."
            )


def _distance(products: torch.Tensor, index: int) -> float:
    """Against the size of the result, which is the last."""
    squared = products[index, index] - 2 * products[index, -1] + products[-1, -1]
    return float((squared.clamp_min(0) / products[-1, -1].clamp_min(1e-300)).sqrt())
