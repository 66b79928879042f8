"""The table of merge methods. Each gives the function that fills in some rows of one merged weight."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.numbers import read_number
from ..core.weights import Fill
from ..recipe.tree import MAX_MODELS
from . import formulas
from .mixing import Mixing


@dataclass(frozen=True)
class Method:
    """One way of merging, and the inputs that it takes."""

    formula: str
    """For the report, with the models' names by number."""
    filler: Callable[[Mixing], Fill]
    fewest: int = 2
    most: int = MAX_MODELS
    weighted: bool = True
    """Whether it takes a weight for each model, and not one ratio."""
    against_base: bool = False
    """Whether it needs the model that the others were trained from."""
    needs_whole: bool = False
    """Whether it looks at all of a weight before it gives any of it."""
    if_too_few: str = "at least two models"
    """What a refusal says that it needs."""


METHODS = {
    "blend": Method("{0} + {ratio:g} × ({1} − {0})", formulas.blend, most=2, weighted=False),  # noqa: RUF001
    "add_difference": Method(
        "{0} + {ratio:g} × ({1} − {2})",  # noqa: RUF001
        formulas.add_difference,
        fewest=3,
        most=3,
        weighted=False,
        if_too_few="a third model, the one that b was trained from. Give it as c",
    ),
    "average": Method("the average of {all}", formulas.average),
    "slerp": Method("slerp of {all}", formulas.slerp, most=2, needs_whole=True),
    "ties": Method(
        "TIES of {all} on {base}, at density {density:g}",
        formulas.ties,
        fewest=1,
        against_base=True,
        needs_whole=True,
    ),
    "dare": Method(
        "DARE of {all} on {base}, at density {density:g} with seed {seed}",
        formulas.dare,
        fewest=1,
        against_base=True,
    ),
}
OF_MANY = tuple(name for name, method in METHODS.items() if method.weighted)
BY_RATIO = tuple(name for name in METHODS if name not in OF_MANY)

# Shares are parted by commas (ideographic ones too), semicolons, spaces, brackets or a byte order mark.
_SHARE = re.compile(r"[^,;\s\[\]()\u3001\ufeff]+")


def method_for(name: str, models: Sequence[str], base: str | None) -> Method:
    """Return the method of that name, or refuse if it does not take the models and the base named."""
    if name not in METHODS:
        raise WeightloomError(f"{name!r} is not a merge method. Choose one of {', '.join(METHODS)}.")
    method = METHODS[name]
    if len(models) < method.fewest:
        raise WeightloomError(f"{name} needs {method.if_too_few}.")
    if len(models) > method.most:
        raise WeightloomError(
            f"{name} uses {method.most} models, so {models[-1]} would be ignored. Remove it, or use another method."
        )
    if method.against_base and base is None:
        raise WeightloomError(
            f"{name} needs the model that the others were trained from. Give it as base_model{hint('--base')}."
        )
    if base is not None and not method.against_base:
        raise WeightloomError(f"{name} uses no base, so {base} would be ignored. Remove it, or use ties or dare.")
    return method


def read_shares(weights: Sequence[float] | str) -> tuple[float, ...]:
    """Read each model's share from numbers, or from text such as 1, 1, 2."""
    if isinstance(weights, str):
        words: Sequence[object] = _SHARE.findall(unicodedata.normalize("NFKC", weights))
    else:
        words = weights
    try:
        return tuple(map(read_number, words))
    except ValueError:
        raise WeightloomError(
            f"The weights {str(weights)[:60]!r} are not all numbers. Write one for each model, such as 1, 1, 2."
        ) from None
