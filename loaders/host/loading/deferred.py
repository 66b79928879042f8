"""Put off making a model's weights until something looks at them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch


class _Watched(dict[str, Any]):
    """A module's table of children, which calls `before_use` when one of some children, or all of them, is asked for.

    Every way to a weight leads through here: an attribute, state_dict, parameters, to. So no node can meet the gap.
    """

    def __init__(self, children: dict[str, Any], watched: Collection[str], before_use: Callable[[], None]) -> None:
        super().__init__(children)
        self._watched = watched
        self._before_use = before_use

    def __getitem__(self, name: str) -> Any:
        if name in self._watched:
            self._before_use()
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # with its own, dict() goes through __getitem__ too
        return super().__iter__()

    def items(self) -> Any:
        self._before_use()
        return super().items()

    def values(self) -> Any:
        self._before_use()
        return super().values()


def children_of(model: torch.nn.Module) -> dict[str, Any]:
    """A model's children, with no weights made for the asking."""
    return dict(dict.items(model._modules))


def defer(model: torch.nn.Module, children: Collection[str], fill: Callable[[Any], None]) -> None:
    """Call fill(model) just before the next use of one of these children. If it fails, the use after tries again."""
    reference = weakref.ref(model)  # in a cycle, the model would outlive its last use, which the host takes for a leak

    def before_use() -> None:
        waiting = reference()
        if waiting is None or not isinstance(waiting._modules, _Watched):
            return
        watched = waiting._modules
        vars(waiting)["_modules"] = children_of(waiting)
        try:
            fill(waiting)
        except BaseException:  # which Cancel is
            vars(waiting)["_modules"] = watched
            raise

    vars(model)["_modules"] = _Watched(children_of(model), children, before_use)


def is_waiting(model: torch.nn.Module) -> bool:
    """True if a model's weights are put off."""
    return isinstance(model._modules, _Watched)
