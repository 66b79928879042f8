"""Compute a model's weights into the memory that an earlier model has just given up.

Fresh memory costs more than a merge's arithmetic, since the system has to find and clear each page of it.
"""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from ...core import dtypes
from ...core.weights import Stored

_Memory = NDArray[np.uint8]
_wanted: Counter[int] = Counter()
"""How many more blocks of each size are worth keeping."""
_spare: defaultdict[int, list[_Memory]] = defaultdict(list)


@contextmanager
def recycling(sizes: Iterable[int]) -> Iterator[None]:
    """Meanwhile, keep freed blocks of these sizes for `read_recycled`."""
    _wanted.update(sizes)
    try:
        yield
    finally:
        _wanted.clear()
        _spare.clear()


def _on_freed(memory: _Memory) -> None:
    if _wanted[len(memory)] > 0:
        _wanted[len(memory)] -= 1
        _spare[len(memory)].append(memory)


def read_recycled(part: Stored) -> torch.Tensor:
    """Read a tensor, into a spare block if there is one."""
    if not part.nbytes:
        return part.read()
    spare = _spare.get(part.nbytes)
    memory = spare.pop() if spare else np.empty(part.nbytes, np.uint8)
    lease = memory[:]  # it dies with the last tensor that views it, so a block that any node still uses is never reused
    weakref.finalize(lease, _on_freed, memory)
    return part.read_into(torch.from_numpy(lease).view(dtypes.to_torch(part.dtype)))
