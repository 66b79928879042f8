"""A model whose weights are computed only when the host first wants them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_WAITING = "weightloom_waiting"


def defer(model: Any, fill: Callable[[Any], None]) -> None:
    """Call fill(model) just before the model's first state_dict().

    The host measures a model that way before it loads or clones it, and reads it that way to patch, merge or save it.
    If `fill` fails or is cancelled, the next use tries again.
    """

    def before_state_dict(module: Any, prefix: str, keep_vars: bool) -> None:
        fill(module)
        getattr(module, _WAITING).remove()
        delattr(module, _WAITING)

    setattr(model, _WAITING, model.register_state_dict_pre_hook(before_state_dict))


def is_waiting(patcher: Any) -> bool:
    """True if the patcher's model was deferred and its weights have not been computed yet."""
    return hasattr(patcher.model, _WAITING)
