"""The table of merge methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Method:
    inputs: int
    formula: str
    """For the report, with the inputs' names by number."""
    mix: Callable[[torch.Tensor, Sequence[torch.Tensor], float], object]
    """mix(a, others, ratio) turns some float32 rows of the first input into the result's. It may change the others."""
    if_too_few: str = ""


METHODS = {
    "blend": Method(2, "{0} + {ratio:g} × ({1} − {0})", lambda a, others, ratio: a.lerp_(others[0], ratio)),  # noqa: RUF001
    "add_difference": Method(
        3,
        "{0} + {ratio:g} × ({1} − {2})",  # noqa: RUF001
        lambda a, others, ratio: a.add_(others[0].sub_(others[1]), alpha=ratio),
        "a third model, the one that b was trained from. Give it as c",
    ),
}


def method_for(name: str, inputs: Sequence[str]) -> Method:
    if name not in METHODS:
        raise WeightloomError(f"{name!r} is not a merge method. Choose {' or '.join(METHODS)}.")
    method = METHODS[name]
    if len(inputs) < method.inputs:
        raise WeightloomError(f"{name} needs {method.if_too_few or 'more models'}.")
    if len(inputs) > method.inputs:
        raise WeightloomError(
            f"{name} uses {method.inputs} models, so {inputs[-1]} would be ignored. Remove it, or use another method."
        )
    return method
