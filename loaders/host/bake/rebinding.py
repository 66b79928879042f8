"""Point another node's functions at a new model's layers, in place of the layers that they were made for."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ..api import host
from ..loading.deferred import children_of

_OBJECTS_FOLLOWED = 3
"""How many objects deep to look for a layer. Deeper lies the rest of ComfyUI."""


class CannotRebindError(Exception):
    """The value holds the old model in a way that cannot be changed."""


class Rebinder:
    """Copies values so that they refer to `result` wherever they referred to `source`. Both are patchers."""

    def __init__(self, source: Any, result: Any) -> None:
        self._source = source
        self._result = result
        self._counterparts: dict[int, Any] = {id(source.model): result.model}
        new_layers = dict(children_of(result.model)["diffusion_model"].named_modules())
        for name, layer in children_of(source.model)["diffusion_model"].named_modules():
            self._counterparts[id(layer)] = new_layers.get(name)
            for parameter in layer.parameters(recurse=False):
                self._counterparts[id(parameter)] = None  # the result's are not computed yet
        self._visiting: set[int] = set()

    def rebound(self, value: Any, depth: int = 0) -> Any:
        """Return the value itself if it does not refer to the source, and otherwise a copy that refers to the result.

        Raises CannotRebindError if only a copy of another pack's object would do, since that may have state.
        """
        if id(value) in self._counterparts:
            if self._counterparts[id(value)] is None:
                raise CannotRebindError
            return self._counterparts[id(value)]
        if isinstance(value, host("comfy.model_patcher:ModelPatcher")):
            return self._result if value.model is self._source.model else value
        if id(value) in self._visiting:
            return value
        self._visiting.add(id(value))
        try:
            return self._with_parts_rebound(value, depth)
        finally:
            self._visiting.remove(id(value))

    def _with_parts_rebound(self, value: Any, depth: int) -> Any:
        if type(value) in (list, tuple):
            items = [self.rebound(item, depth) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else type(value)(items)
        if isinstance(value, dict):
            entries = {key: self.rebound(item, depth) for key, item in value.items()}
            is_same = all(entries[key] is item for key, item in value.items())
            return value if is_same else entries
        if isinstance(value, MethodType):
            parts: Any = (value.__func__, value.__self__)
            new = self.rebound(parts, depth)
            return value if new is parts else MethodType(*new)
        if isinstance(value, partial):
            parts = (value.func, value.args, value.keywords)
            function, arguments, keywords = new = self.rebound(parts, depth)
            return value if new is parts else partial(function, *arguments, **keywords)
        if isinstance(value, FunctionType):
            return self._rebound_function(value, depth)

        is_worth_a_look = hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | torch.Tensor)
        if is_worth_a_look and depth < _OBJECTS_FOLLOWED and self.rebound(vars(value), depth + 1) is not vars(value):
            raise CannotRebindError
        return value

    def _rebound_function(self, function: FunctionType, depth: int) -> FunctionType:
        """The same for a function, which holds things in its closure and its defaults."""
        old_cells = function.__closure__ or ()
        cells = list(old_cells)
        for position, cell in enumerate(old_cells):
            with suppress(ValueError):  # the cell is empty
                contents = self.rebound(cell.cell_contents, depth)
                if contents is not cell.cell_contents:
                    cells[position] = CellType(contents)
        old_defaults = (function.__defaults__, function.__kwdefaults__)
        defaults = self.rebound(old_defaults, depth)
        if defaults is old_defaults and all(new is old for new, old in zip(cells, old_cells, strict=True)):
            return function
        copied = FunctionType(function.__code__, function.__globals__, function.__name__, defaults[0], tuple(cells))
        copied.__kwdefaults__ = defaults[1]
        vars(copied).update(vars(function))
        return copied
