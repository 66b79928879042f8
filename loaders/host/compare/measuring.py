"""How long the nodes of a cell took, and what they warned of.

Both are kept by the node's signature, since a cell that the host has cached does not run again.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..api import host
from ..graph import nodes_in, running_graph, running_step
from ..prompts import signatures_of

_MAX_REMEMBERED = 10_000


@dataclass
class Measurement:
    """Of one node, the last time that it ran."""

    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)


_measurements: dict[str, Measurement] = {}


def measurement_of(graph: Any, node_id: str) -> Measurement:
    """The entry for a node of the running workflow, which is made if there is none."""
    signature = signatures_of(nodes_in(graph), [node_id])[node_id]
    _measurements[signature] = _measurements.pop(signature, Measurement())  # last, as the newest
    if len(_measurements) > _MAX_REMEMBERED:
        del _measurements[next(iter(_measurements))]
    return _measurements[signature]


def note_warnings(warnings: Sequence[str]) -> None:
    """Keep the running node's warnings for Compare, since a cell's copy of a node has no panel to show them in."""
    if running_graph() is not None:
        measurement_of(running_graph(), running_step().node_id).warnings = list(warnings)


class _Stopwatch:
    """One of the host's progress handlers, which are told when each node starts and finishes."""

    name = "weightloom"
    enabled = True

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._started: dict[str, float] = {}

    def start_handler(self, node_id: str, *_: Any) -> None:
        self._started[node_id] = time.perf_counter()

    def finish_handler(self, node_id: str, *_: Any) -> None:
        if node_id in self._started:
            seconds = time.perf_counter() - self._started.pop(node_id)
            measurement_of(self._graph, node_id).seconds = seconds

    def update_handler(self, *_: Any) -> None:
        pass

    def reset(self) -> None:
        pass


def start_timing() -> None:
    """Time every node from now until the run ends."""
    host("comfy_execution.progress:get_progress_state")().register_handler(_Stopwatch(running_graph()))
