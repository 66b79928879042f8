"""Say how a rebuilt file differs from the one whose recipe it was made from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ..building.unknown import open_as_is
from ..core import dtypes
from ..core.report import Report
from ..core.weights import Weight, fill_for
from ..core.wording import first_few
from ..families.survey import survey
from ..lora.keys import parse_key
from ..lora_export.svd import energy, energy_of_product
from ..quant.quantised import Quantised

_LEAST_ALLOWED = 0.002  # in any type, since last bits also decide which few values TIES keeps
_ALLOWED_IN_A_LORA = 0.01  # its factors are rounded to 16 bits, and last bits can turn them where components are alike
_CPU = torch.device("cpu")
_OTHER_CAUSES = "It was saved by another version of Weightloom, or has been changed since. Keep the original."


class _Difference(NamedTuple):
    name: str
    error: float
    """As a share of the original's L2 norm."""
    allowed: float
    """The most that another device's rounding explains."""


def report_difference(original: Path, rebuilt: Path, device: str, report: Report) -> None:
    """Compare two files value by value. Rounding gets the blame only if it can explain the difference."""
    before = open_as_is(survey(original)).weights
    after = open_as_is(survey(rebuilt)).weights
    start = f"Its tensors are not exactly those that {original.name} was saved with"

    in_only_one = sorted(before.keys() ^ after.keys())
    if in_only_one:
        report.warn(f"{start}: only one of the two has {first_few(in_only_one, 2)}. {_OTHER_CAUSES}")
        return
    worst = max(_differences(before, after), key=lambda difference: difference.error / difference.allowed)
    size = "in its shape" if math.isinf(worst.error) else f"by {worst.error:.2%}"
    if worst.error > worst.allowed:
        name = first_few([worst.name])
        report.warn(f"{start}: {name} differs {size}, which is more than rounding explains. {_OTHER_CAUSES}")
        return
    other_device = "cuda" if device == "cpu" else "cpu"
    report.warn(
        f"{start}, but differ by no more than rounding. A GPU, which the nodes use, rounds a few values differently "
        f"from a CPU, and so may another version of Weightloom. Try --device {other_device}."
    )


def _differences(before: Mapping[str, Weight], after: Mapping[str, Weight]) -> Iterator[_Difference]:
    """One for each tensor, but one for each of a LoRA's pairs, of which only the product counts."""
    pairs: dict[str, dict[str, str]] = {}
    for name, weight in before.items():
        key = parse_key(name)
        if key and key.role in ("down", "up", "alpha"):
            pairs.setdefault(key.module, {})[key.role] = name
        else:
            yield _Difference(name, _error(weight, after[name]), max(_LEAST_ALLOWED, _rounding_of(weight)))
    for module, names in pairs.items():
        if {"down", "up"} <= names.keys():
            error = _error_of_product(_factors(before, names), _factors(after, names))
            yield _Difference(module, error, _ALLOWED_IN_A_LORA)


def _rounding_of(weight: Weight) -> float:
    if isinstance(weight, Quantised):
        return weight.codec.typical_error
    return dtypes.ROUNDING.get(weight.dtype, 0)


def _relative(difference: float, total: float) -> float:
    """The relative L2 error, from the sums of squares."""
    return math.sqrt(difference / total) if total else float(difference > 0)


def _error(before: Weight, after: Weight) -> float:
    if before.shape != after.shape:
        return math.inf
    fill_before = fill_for(before, _CPU)
    fill_after = fill_for(after, _CPU)
    difference = 0.0
    total = 0.0
    for start, stop in before.spans():
        expected, found = torch.empty(2, stop - start, before.columns)
        fill_before(expected, start)
        fill_after(found, start)
        difference += energy((found - expected).nan_to_num())  # a mask may hold infinity in both
        total += energy(expected.nan_to_num(posinf=0, neginf=0))
    return _relative(difference, total)


def _factors(weights: Mapping[str, Weight], names: Mapping[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    """A module's up and down, as matrices."""
    return weights[names["up"]].read().flatten(1).double(), weights[names["down"]].read().flatten(1).double()


def _error_of_product(before: tuple[torch.Tensor, torch.Tensor], after: tuple[torch.Tensor, torch.Tensor]) -> float:
    up_before, down_before = before
    up_after, down_after = after
    if len(up_before) != len(up_after) or down_before.shape[1] != down_after.shape[1]:
        return math.inf
    difference = energy_of_product(torch.cat([up_after, -up_before], dim=1), torch.cat([down_after, down_before]))
    return _relative(difference, energy_of_product(up_before, down_before))
