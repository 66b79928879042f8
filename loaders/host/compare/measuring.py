"""How long the nodes of a cell took, and what they warned of.

Both are kept by the node's signature, since a cell that the host has cached does not run again.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ..api import host
from ..graph import running_graph, running_step

_MAX_REMEMBERED = 10_000


@dataclass
class Measurement:
    """Of one node, the last time that it ran."""

    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)


_by_signature: dict[str, Measurement] = {}
_by_node: WeakKeyDictionary[Any, dict[str, Measurement]] = WeakKeyDictionary()
"""For the running workflow, the nodes that are being measured. It has no entry unless a Compare has started."""


def measure(signatures: Mapping[str, str]) -> dict[str, Measurement]:
    """Return an entry for each of these nodes of the running workflow, which is filled in when that node runs."""
    measurements = {}
    for node_id, signature in signatures.items():
        measurements[node_id] = _by_signature.pop(signature, Measurement())
        _by_signature[signature] = measurements[node_id]  # last, as the newest
    while len(_by_signature) > _MAX_REMEMBERED:
        del _by_signature[next(iter(_by_signature))]

    graph = running_graph()
    if graph not in _by_node:
        _by_node[graph] = {}
        host("comfy_execution.progress:get_progress_state")().register_handler(_Stopwatch(_by_node[graph]))
    _by_node[graph].update(measurements)
    return measurements


def note_warnings(warnings: Sequence[str]) -> None:
    """Keep the running node's warnings if it is in a cell, where it has no panel to show them in."""
    graph = running_graph() if _by_node else None
    if graph is not None and running_step().node_id in _by_node.get(graph, {}):
        _by_node[graph][running_step().node_id].warnings = list(warnings)


class _Stopwatch:
    """One of the host's progress handlers, which are told when each node starts and finishes."""

    name = "weightloom"
    enabled = True

    def __init__(self, measurements: Mapping[str, Measurement]) -> None:
        self._measurements = measurements
        self._started: dict[str, float] = {}

    def start_handler(self, node_id: str, *_: Any) -> None:
        if node_id in self._measurements:
            self._started[node_id] = time.perf_counter()

    def finish_handler(self, node_id: str, *_: Any) -> None:
        if node_id in self._started:
            self._measurements[node_id].seconds = time.perf_counter() - self._started.pop(node_id)

    def update_handler(self, *_: Any) -> None:
        pass

    def reset(self) -> None:
        pass
