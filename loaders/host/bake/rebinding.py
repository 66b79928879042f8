"""Point another node's functions at a new model's layers, in place of the layers that they were made for.

Only lists, tuples, dicts and functions are copied. Whatever still leads to the old model after that is refused.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ..api import host
from ..loading.deferred import children_of


class CannotRebindError(Exception):
    """The value holds the old model in a way that cannot be changed."""


class Rebinder:
    """Copies values so that they refer to `result` wherever they referred to `source`. Both are patchers."""

    def __init__(self, source: Any, result: Any) -> None:
        self._source = source
        self._result = result
        self._patcher_class = host("comfy.model_patcher:ModelPatcher")
        self._copies: dict[int, tuple[Any, Any]] = {id(source.model): (source.model, result.model)}
        """Each value that has been met, and what stands for it. So two functions that shared one still do."""
        self._old = {id(source.model)}
        self._old_memory: set[int | None] = set()
        new_layers = dict(children_of(result.model)["diffusion_model"].named_modules())
        self._new = {id(result.model), *map(id, new_layers.values())}
        for name, layer in _own_layers(source, "diffusion_model", children_of(source.model)["diffusion_model"]):
            self._copies[id(layer)] = (layer, new_layers.get(name.partition(".")[2], layer))
            self._old.update(map(id, (layer, *layer.parameters(recurse=False))))
            self._old_memory.update(map(_memory_of, layer.parameters(recurse=False)))
        self._old_memory.discard(None)

    def rebound(self, value: Any) -> Any:
        """Return the value itself if it does not refer to the source, and otherwise a copy that refers to the result.

        Raises CannotRebindError if only a copy of some other object would do, since that may have state.
        """
        copied = self._copy_of(value)
        if self._leads_to_source(copied):
            raise CannotRebindError
        return copied

    def _copy_of(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, value)  # meanwhile, for a value that holds itself
            self._copies[id(value)] = (value, self._with_parts_copied(value))
        return self._copies[id(value)][1]

    def _with_parts_copied(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, self._patcher_class):
            return self._result if value.model is self._source.model else value
        if kind in (list, tuple):
            items = [self._copy_of(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else kind(items)
        if kind is dict:
            entries = {key: self._copy_of(item) for key, item in value.items()}
            is_same = all(entries[key] is item for key, item in value.items())
            return value if is_same else entries
        if kind is CellType:
            with suppress(ValueError):  # the cell is empty
                contents = self._copy_of(value.cell_contents)
                return value if contents is value.cell_contents else CellType(contents)
        if kind is MethodType:
            parts: Any = (value.__func__, value.__self__)
            new = self._copy_of(parts)
            return value if new is parts else MethodType(*new)
        if kind is partial:
            parts = (value.func, value.args, value.keywords)
            function, arguments, keywords = new = self._copy_of(parts)
            return value if new is parts else partial(function, *arguments, **keywords)
        if kind is FunctionType:
            return self._copy_of_function(value)
        return value

    def _copy_of_function(self, function: FunctionType) -> FunctionType:
        """A function holds things in its closure, its defaults and its attributes."""
        parts = (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        closure, defaults, keyword_defaults, attributes = new = self._copy_of(parts)
        if new is parts:
            return function
        copied = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
        copied.__kwdefaults__ = keyword_defaults
        vars(copied).update(attributes)
        return copied

    def _leads_to_source(self, start: Any) -> bool:
        """Whether any chain of references ends at one of the source's layers or weights."""
        seen = {}
        waiting = [start]
        while waiting:
            value = waiting.pop()
            if id(value) in seen or id(value) in self._new:
                continue
            seen[id(value)] = value
            if type(value) in weakref.ProxyTypes:  # there is no telling what it stands for
                return True
            if id(value) in self._old or _memory_of(value) in self._old_memory:
                return True
            if not issubclass(type(value), self._patcher_class):
                waiting.extend(_held_by(value))
            elif value.model is self._source.model:
                return True
        return False


def _own_layers(patcher: Any, name: str, layer: Any) -> Iterator[tuple[str, Any]]:
    """A module and all those in it, as they are without the object patches that are on the model now."""
    layer = patcher.object_patches_backup.get(name, layer)
    if isinstance(layer, torch.nn.Module):
        yield name, layer
        for child_name, child in layer.named_children():
            yield from _own_layers(patcher, f"{name}.{child_name}", child)


def _memory_of(value: Any) -> int | None:
    """Where a plain tensor's values are, which its views share."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    return value.untyped_storage().data_ptr() or None


def _held_by(value: Any) -> list[Any]:
    """What a value refers to. Modules and their classes are left out, since they lead to the whole of ComfyUI."""
    kind = type(value)
    if issubclass(kind, ModuleType | CodeType | FrameType):
        return []
    if issubclass(kind, type) and "<locals>" not in value.__qualname__:
        return []
    if issubclass(kind, weakref.ref):
        return [value()]
    if kind is FunctionType:
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    return gc.get_referents(value)
