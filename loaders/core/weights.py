"""Tensors whose shape and type are known before any of them is read. There are two interfaces.

A `Weight` has values, which come in float32, chunk by chunk. Something `Stored` has bytes, which come in order.
`Plain` is both, `Computed` only the first, and a rounded result only the second. Each is seen as rows (its first axis)
by columns (the rest). torch is imported only when data is touched.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import dtypes

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
Fill = Callable[["torch.Tensor", int], None]
"""fill(out, start) writes the rows from `start` into `out`, a contiguous float32 matrix."""

CHUNK_ELEMENTS = 1 << 20  # 4 MB of float32, which stays in the CPU's cache between steps
GPU_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Quant:
    """How a weight is quantised."""

    format: str
    """As the host's comfy_quant marker names it."""
    label: str
    """As users know it."""
    rotation: int = 0
    """The convrot group size, or 0."""
    full_precision: bool = False
    options: tuple[tuple[str, object], ...] = ()
    """More fields of its marker, which its runner needs."""


class Described:
    shape: Shape
    dtype: str
    """The type it is stored in, or that `keep` would round it to."""
    quant: Quant | None = None
    sources: Sequence[Described] = ()
    """What reading it reads."""
    needs_whole = False
    """Whether a few of its rows cost as much as all of them."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * dtypes.ITEM_SIZES[self.dtype]

    @property
    def is_low_precision(self) -> bool:
        """Quantised, or cast to FP8 with no scales."""
        return bool(self.quant) or self.dtype in dtypes.FP8

    @property
    def is_float(self) -> bool:
        """Whether it stands for real numbers, unlike an index or a tokenizer."""
        return bool(self.quant) or self.dtype in dtypes.FLOATS

    def spans(self, device: torch.device | None = None) -> Iterator[tuple[int, int]]:
        """The start and stop row of each chunk, as in a slice."""
        elements = CHUNK_ELEMENTS if device is None or device.type == "cpu" else GPU_CHUNK_ELEMENTS
        step = max(1, elements // max(1, self.columns))
        for start in range(0, self.rows if self.numel else 0, step):
            yield start, min(start + step, self.rows)


def uses(root: Described) -> Counter[Described]:
    """Everything that reading `root` reads, and by how many others each is read directly."""
    counts, waiting = Counter([root]), [root]
    while waiting:
        for source in waiting.pop().sources:
            counts[source] += 1
            if counts[source] == 1:
                waiting.append(source)
    return counts


class Stored(Described, ABC):
    block_type = ""
    """Which of GGUF's quantised types its bytes are, if any."""
    values_shape: Shape = ()
    """The shape that they then stand for."""

    @abstractmethod
    def chunks(self) -> Iterator[torch.Tensor]:
        """All of its rows, in order, in the stored type. The caller must not write to them."""

    def read(self) -> torch.Tensor:
        return self.read_as(dtypes.to_torch(self.dtype))

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor, converted chunk by chunk, so that it is never whole in its stored type."""
        import torch

        out = torch.empty((self.rows, self.columns), dtype=dtype, device="cpu")
        start = 0
        for chunk in self.chunks():
            out[start : start + len(chunk)] = chunk
            start += len(chunk)
        return out.reshape(self.shape)


class Weight(Described, ABC):
    @abstractmethod
    def filler(self, reading: Reading) -> Fill:
        """Prepare to give its true values, unrounded. It gets its sources' from `reading.of`."""

    def values(self, device: torch.device) -> torch.Tensor:
        """The whole weight in float32."""
        import torch

        out = torch.empty((self.rows, self.columns), dtype=torch.float32, device=device)
        fill = fill_for(self, device)
        for start, stop in self.spans(device):
            fill(out[start:stop], start)
        return out.reshape(self.shape)

    def read(self) -> torch.Tensor:
        import torch

        return self.values(torch.device("cpu"))

    def slice(self, start: int, stop: int) -> Weight:
        return self.part(start, (stop - start, *self.shape[1:]))

    def part(self, start: int, shape: Shape) -> Weight:
        """The rows from `start`, under a shape with as many columns, such as [C, C, 1, 1] for [C, C]."""
        return _ComputedPart(self, start, shape)


class Reading:
    """One pass over a weight's values. A source that it reaches by several paths is computed once for each chunk."""

    def __init__(self, root: Weight, device: torch.device) -> None:
        self.device, self._uses = device, uses(root)
        self._shared: dict[Weight, Fill] = {}

    def of(self, weight: Weight) -> Fill:
        if self._uses[weight] < 2:
            return weight.filler(self)
        if weight not in self._shared:
            self._shared[weight] = _remembering(weight.filler(self))
        return self._shared[weight]


def fill_for(weight: Weight, device: torch.device) -> Fill:
    return Reading(weight, device).of(weight)


def _remembering(compute: Fill) -> Fill:
    last: dict[tuple[int, int], torch.Tensor] = {}

    def fill(out: torch.Tensor, start: int) -> None:
        if (start, len(out)) in last:
            out.copy_(last[start, len(out)])
        else:
            last.clear()
            compute(out, start)
            last[start, len(out)] = out.clone()

    return fill


class Plain(Stored, Weight):
    """Stored as it is, so that any rows can be had at any time. `read` gives its stored type."""

    @abstractmethod
    def raw(self, start: int, stop: int) -> torch.Tensor:
        """Some rows in the stored type. The caller must not write to them."""

    def chunks(self) -> Iterator[torch.Tensor]:
        return (self.raw(start, stop) for start, stop in self.spans())

    def filler(self, reading: Reading) -> Fill:
        from .kernels import widen

        return lambda out, start: widen(self.raw(start, start + len(out)), out)

    def slice(self, start: int, stop: int) -> Plain:
        return self.part(start, (stop - start, *self.shape[1:]))

    def part(self, start: int, shape: Shape) -> Plain:
        return _PlainPart(self, start, shape)


class Computed(Weight):
    """Made from other weights, and still to be rounded. `keep` stores it the way the first of them is."""

    sources: Sequence[Weight]

    def __init__(self, shape: Shape, sources: Sequence[Weight]) -> None:
        self.shape, self.sources = shape, sources
        self.dtype, self.quant = sources[0].dtype, sources[0].quant


class InMemory(Plain):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()
        self.shape = tuple(tensor.shape)
        self.dtype = dtypes.from_torch(tensor.dtype)

    def raw(self, start: int, stop: int) -> torch.Tensor:
        rows = self.tensor[start:stop] if self.shape else self.tensor
        return rows.reshape(stop - start, self.columns)


class Bytes(Plain):
    def __init__(self, data: bytes) -> None:
        self.data, self.shape, self.dtype = data, (len(data),), "U8"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        return torch.frombuffer(bytearray(self.data[start:stop]), dtype=torch.uint8)[:, None]


class Blank(Plain):
    """Zeros of some shape, for asking which model a set of names and shapes is."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.dtype = shape, "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        return torch.zeros(stop - start, self.columns, dtype=torch.float32, device="cpu")


class _Reshaped(Computed):
    def filler(self, reading: Reading) -> Fill:
        return InMemory(self.sources[0].values(reading.device).reshape(self.shape)).filler(reading)


class _PlainReshaped(Plain):
    def __init__(self, whole: Plain, shape: Shape) -> None:
        self._whole, self.shape, self.dtype, self.sources = whole, shape, whole.dtype, [whole]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.read().reshape(self.rows, self.columns)[start:stop]


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """For a small weight: it is read whole."""
    if weight.shape == shape:
        return weight
    return _PlainReshaped(weight, shape) if isinstance(weight, Plain) else _Reshaped(shape, [weight])


class _PlainPart(Plain):
    def __init__(self, whole: Plain, start: int, shape: Shape) -> None:
        self._whole, self._start = whole, start
        self.shape, self.dtype, self.sources = shape, whole.dtype, [whole]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.raw(self._start + start, self._start + stop)


class _ComputedPart(Computed):
    def __init__(self, whole: Weight, start: int, shape: Shape) -> None:
        super().__init__(shape, [whole])
        self._start = start

    def filler(self, reading: Reading) -> Fill:
        fill = reading.of(self.sources[0])
        return lambda out, start: fill(out, self._start + start)
