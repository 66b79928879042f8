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
_in_use: Counter[int] = Counter()
_waiting_model: weakref.ref[object] | None = None


def keep_blocks_for(model: object, sizes: Iterable[int]) -> None:
    """Keep freed blocks of these sizes for a model that is yet to be computed, for as long as it exists.

    The host drops the last run's model just after the node that makes the next one.
    """
    global _waiting_model
    _want(sizes)
    _waiting_model = weakref.ref(model, lambda _: _want(()))


@contextmanager
def recycling(sizes: Iterable[int]) -> Iterator[None]:
    """Meanwhile, keep freed blocks of these sizes for `read_recycled`."""
    global _waiting_model
    _waiting_model = None
    _want(sizes)
    try:
        yield
    finally:
        _want(())


def spare_bytes() -> int:
    """The size of all the blocks that are being kept."""
    return sum(size * len(blocks) for size, blocks in list(_spare.items()))


def is_any_in_use(size: int) -> bool:
    """True if some tensor still has a block of this size."""
    return _in_use[size] > 0


def _want(sizes: Iterable[int]) -> None:
    """Keep blocks of just these sizes from now on, starting with those that are spare already."""
    blocks = [block for of_one_size in list(_spare.values()) for block in of_one_size]
    _spare.clear()
    _wanted.clear()
    _wanted.update(sizes)
    for block in blocks:
        _keep_if_wanted(block)


def _keep_if_wanted(memory: _Memory) -> None:
    if _wanted[len(memory)] > 0:
        _wanted[len(memory)] -= 1
        _spare[len(memory)].append(memory)


def _on_freed(memory: _Memory) -> None:
    _in_use[len(memory)] -= 1
    _keep_if_wanted(memory)


def read_recycled(part: Stored) -> torch.Tensor:
    """Read a tensor, into a spare block if there is one."""
    if not part.nbytes:
        return part.read()
    spare = _spare.get(part.nbytes)
    memory = spare.pop() if spare else np.empty(part.nbytes, np.uint8)
    lease = memory[:]  # it dies with the last tensor that views it, so a block that any node still uses is never reused
    _in_use[part.nbytes] += 1
    weakref.finalize(lease, _on_freed, memory)
    return part.read_into(torch.from_numpy(lease).view(dtypes.to_torch(part.dtype)))
