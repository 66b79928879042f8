"""Lazy tensors: their shape and type are known at once, and their data is read or computed only when it is asked for.

A job builds a small graph of them for each tensor of a model, such as file -> LoRA -> merge -> rounding, and then pulls
the data through it a chunk of rows at a time. So a model never has to fit in memory.

    Described       has a shape and a type
      Weight        has values: any rows, in any order, in float32. Arithmetic takes these.
        Computed    is a Weight that is made from other Weights, such as a merge
      Stored        has bytes: all the rows, in order, in the stored type. Files and models take these.
      Plain         is both a Weight and Stored, such as a tensor in a file or in memory

Rounding turns a `Weight` into something that is only `Stored`, so nothing can be rounded twice.

Every tensor is seen as a matrix: its first axis is the rows, and the other axes together are the columns.
torch is imported only when data is touched, so that planning a job needs none.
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
"""fill(out, start) writes `len(out)` rows of a weight, from row `start`, into `out`, a contiguous float32 matrix.

The caller owns `out`, so each step of a chain can work in the same buffer.
"""

CHUNK_ELEMENTS = 1 << 20  # 4 MB of float32, which stays in the CPU's cache between steps
GPU_CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Quant:
    """How a weight is quantised."""

    format: str
    """The format's name in ComfyUI's comfy_quant marker."""
    label: str
    """The format's name as users know it."""
    rotation: int = 0
    """The convrot group size, or 0 if the weight is not rotated."""
    full_precision: bool = False
    """The marker's full_precision_matrix_mult: the layer's inputs are not to be quantised as well."""
    options: tuple[tuple[str, object], ...] = ()
    """Further fields of the marker, which the code that runs the layer needs."""


class Described:
    """What is known about a tensor without reading any of its data."""

    shape: Shape
    dtype: str
    """The type that it is stored in, or that `keep` would round it to, by its safetensors name, such as BF16."""
    quant: Quant | None = None
    """How it is quantised, or how `keep` would quantise it."""
    sources: Sequence[Described] = ()
    """The tensors that are read directly when this one is read: its inputs in the graph."""
    also_reads: Sequence[Described] = ()
    """Tensors that go into it without being inputs in the graph, such as a LoRA's factors."""
    needs_whole = False
    """True if a few of its rows cost as much to compute as all of them."""

    @property
    def rows(self) -> int:
        """The length of the first axis. A scalar has one row."""
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape[1:])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * dtypes.ITEM_SIZES[self.dtype]

    @property
    def is_low_precision(self) -> bool:
        """True if it is quantised, or cast to FP8 with no scales."""
        return bool(self.quant) or self.dtype in dtypes.FP8

    @property
    def is_float(self) -> bool:
        """True if it stands for real numbers, unlike an index or a tokenizer."""
        return bool(self.quant) or self.dtype in dtypes.FLOATS

    def spans(self, device: torch.device | None = None) -> Iterator[tuple[int, int]]:
        """Yield the start and stop row of each chunk, as in a slice. A GPU gets larger chunks than the CPU."""
        if not self.numel:
            return
        on_cpu = device is None or device.type == "cpu"
        chunk_elements = CHUNK_ELEMENTS if on_cpu else GPU_CHUNK_ELEMENTS
        chunk_rows = max(1, chunk_elements // max(1, self.columns))
        for start in range(0, self.rows, chunk_rows):
            yield start, min(start + chunk_rows, self.rows)


def uses(root: Described) -> Counter[Described]:
    """Return every tensor in the graph under `root`, with the number of times that it is another's direct source.

    `root` itself is included, and counts once.
    """
    counts = Counter([root])
    to_visit = [root]
    while to_visit:
        for source in to_visit.pop().sources:
            counts[source] += 1
            if counts[source] == 1:
                to_visit.append(source)
    return counts


class Stored(Described, ABC):
    """A tensor in its final type, ready to be written to a file or put into a model. Subclasses provide `chunks`."""

    block_type = ""
    """The quantised GGUF type, such as Q4_K, if its bytes are blocks of one."""
    values_shape: Shape = ()
    """The shape of the values that those blocks stand for. `shape` is then that of the bytes."""

    @abstractmethod
    def chunks(self) -> Iterator[torch.Tensor]:
        """Yield all of its rows, in order, as matrices of the stored type. The caller must not write to them."""

    def read(self) -> torch.Tensor:
        """Return the whole tensor, on the CPU and in the stored type."""
        return self.read_as(dtypes.to_torch(self.dtype))

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        """Return a new CPU tensor of `dtype`. Chunks are converted in turn, so it is never whole in the stored type."""
        import torch

        return self.read_into(torch.empty(self.numel, dtype=dtype, device="cpu"))

    def read_into(self, memory: torch.Tensor) -> torch.Tensor:
        """Fill a vector of as many values with the whole tensor, and return that in the tensor's shape."""
        out = memory.view(self.rows, self.columns)
        start = 0
        for chunk in self.chunks():
            out[start : start + len(chunk)] = chunk
            start += len(chunk)
        return out.reshape(self.shape)


class Weight(Described, ABC):
    """A tensor that can give the unrounded values of any of its rows, in float32. Subclasses provide `filler`.

    To read one, use `values` for all of it, or `fill_for` for a chunk at a time.
    """

    @abstractmethod
    def filler(self, reading: Reading) -> Fill:
        """Prepare for one pass over its values, and return the function that computes its rows.

        Get each source's `Fill` from `reading.of`, so that work is shared. A weight that doubles its source would be:

            def filler(self, reading):
                fill_source = reading.of(self.sources[0])

                def fill(out, start):
                    fill_source(out, start)
                    out.mul_(2)

                return fill
        """

    def filler_in(self, dtype: str, *, use_maps: bool) -> Fill | None:
        """Return a `Fill` that writes this type straight away, if one gives exactly the rounded values.

        With `use_maps` it reads its sources through `Plain.mapped`.
        """
        return None

    def values(self, device: torch.device) -> torch.Tensor:
        """Return the whole weight as a new float32 tensor on `device`."""
        import torch

        out = torch.empty((self.rows, self.columns), dtype=torch.float32, device=device)
        fill = fill_for(self, device)
        for start, stop in self.spans(device):
            fill(out[start:stop], start)
        return out.reshape(self.shape)

    def read(self) -> torch.Tensor:
        """Return the whole weight on the CPU: in float32, or in the stored type if it is `Plain`."""
        import torch

        return self.values(torch.device("cpu"))

    def slice(self, start: int, stop: int) -> Weight:
        """Return a lazy `self[start:stop]`."""
        return self.part(start, (stop - start, *self.shape[1:]))

    def part(self, start: int, shape: Shape) -> Weight:
        """Return a lazy view of the rows from `start`, with the given shape.

        `shape` says how many rows are taken. It must keep the number of columns, as [C, C, 1, 1] does for [C, C].
        """
        return _ComputedPart(self, start, shape)


class Reading:
    """One pass over a weight's values, on one device.

    A source that the weight reaches by several paths, such as the base of two merged models, is computed once for each
    chunk.
    """

    def __init__(self, root: Weight, device: torch.device) -> None:
        self.device = device
        self._use_counts = uses(root)
        self._shared_fills: dict[Weight, Fill] = {}

    def of(self, weight: Weight) -> Fill:
        """Return the `Fill` of the root, or of any weight under it."""
        is_shared = self._use_counts[weight] > 1
        if not is_shared:
            return weight.filler(self)
        if weight not in self._shared_fills:
            self._shared_fills[weight] = _with_last_chunk_cached(weight.filler(self))
        return self._shared_fills[weight]


def fill_for(weight: Weight, device: torch.device) -> Fill:
    """Start a pass over a weight's values, and return the function that computes its rows on `device`."""
    return Reading(weight, device).of(weight)


def _with_last_chunk_cached(compute: Fill) -> Fill:
    """Wrap a `Fill`, so that rows which are asked for twice running are copied and not computed again."""
    last_chunk: dict[tuple[int, int], torch.Tensor] = {}  # at most one entry

    def fill(out: torch.Tensor, start: int) -> None:
        span = (start, start + len(out))
        if span in last_chunk:
            out.copy_(last_chunk[span])
        else:
            last_chunk.clear()
            compute(out, start)
            last_chunk[span] = out.clone()

    return fill


class Plain(Stored, Weight):
    """A tensor whose stored numbers are its values, so any rows can be read at any time. Subclasses provide `raw`.

    `read` gives the stored type, as for anything `Stored`, and `values` gives float32.
    """

    @abstractmethod
    def raw(self, start: int, stop: int) -> torch.Tensor:
        """Return rows `start` to `stop` as a matrix of the stored type. The caller must not write to it."""

    def mapped(self) -> Plain:
        """Return the same from a map of its file, if there is one already. That spares a copy, and keeps it in RAM."""
        return self

    def chunks(self) -> Iterator[torch.Tensor]:
        return (self.raw(start, stop) for start, stop in self.spans())

    def filler(self, reading: Reading) -> Fill:
        from .kernels import widen

        def fill(out: torch.Tensor, start: int) -> None:
            widen(self.raw(start, start + len(out)), out)

        return fill

    def slice(self, start: int, stop: int) -> Plain:
        return self.part(start, (stop - start, *self.shape[1:]))

    def part(self, start: int, shape: Shape) -> Plain:
        return _PlainPart(self, start, shape)


class Computed(Weight):
    """A weight that is made from other weights, and must be rounded before it can be stored.

    It takes the type and quantisation of its first source, so the precision `keep` stores it as that source is stored.
    """

    sources: Sequence[Weight]

    def __init__(self, shape: Shape, sources: Sequence[Weight]) -> None:
        self.shape = shape
        self.sources = sources
        self.dtype = sources[0].dtype
        self.quant = sources[0].quant


class InMemory(Plain):
    """A torch tensor that already exists. It is not copied."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()
        self.shape = tuple(tensor.shape)
        self.dtype = dtypes.from_torch(tensor.dtype)

    def raw(self, start: int, stop: int) -> torch.Tensor:
        rows = self.tensor[start:stop] if self.shape else self.tensor  # a scalar cannot be sliced
        return rows.reshape(stop - start, self.columns)


class Bytes(Plain):
    """A byte string as a vector of uint8, which is how a file holds a quantisation marker or a tokenizer."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.shape = (len(data),)
        self.dtype = "U8"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        return torch.frombuffer(bytearray(self.data[start:stop]), dtype=torch.uint8)[:, None]


class Blank(Plain):
    """Zeros of some shape. It stands in for a real weight, as when asking which model a set of names and shapes is."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.dtype = "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        return torch.zeros(stop - start, self.columns, dtype=torch.float32, device="cpu")


# Each kind of view has two classes, so that a view of a Plain weight is Plain too and keeps its bytes when it is saved.


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """Return a lazy `weight.reshape(shape)`. Use it only on small weights, since reading any row reads them all."""
    if weight.shape == shape:
        return weight
    if isinstance(weight, Plain):
        return _PlainReshaped(weight, shape)
    return _ComputedReshaped(shape, [weight])


class _PlainReshaped(Plain):
    def __init__(self, whole: Plain, shape: Shape) -> None:
        self._whole = whole
        self.shape = shape
        self.dtype = whole.dtype
        self.sources = [whole]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.read().reshape(self.rows, self.columns)[start:stop]


class _ComputedReshaped(Computed):
    def filler(self, reading: Reading) -> Fill:
        values = self.sources[0].values(reading.device)
        return InMemory(values.reshape(self.shape)).filler(reading)


class _PlainPart(Plain):
    def __init__(self, whole: Plain, first_row: int, shape: Shape) -> None:
        self._whole = whole
        self._first_row = first_row
        self.shape = shape
        self.dtype = whole.dtype
        self.sources = [whole]

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._whole.raw(self._first_row + start, self._first_row + stop)


class _ComputedPart(Computed):
    def __init__(self, whole: Weight, first_row: int, shape: Shape) -> None:
        super().__init__(shape, [whole])
        self._first_row = first_row

    def filler(self, reading: Reading) -> Fill:
        fill_whole = reading.of(self.sources[0])

        def fill(out: torch.Tensor, start: int) -> None:
            fill_whole(out, self._first_row + start)

        return fill
