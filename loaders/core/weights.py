"""A weight whose shape and type are known before any of it is read.

Every weight is seen as rows (its first axis) by columns (the rest), and is worked on a few rows
at a time. torch is imported only when data is touched.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from . import dtypes

if TYPE_CHECKING:
    import torch

    from ..files.stored import Extent
    from ..quant.quantised import Quant

Shape = tuple[int, ...]
Fill = Callable[["torch.Tensor", int], None]
"""fill(out, start) writes the rows from `start` into `out`, a contiguous float32 matrix."""

CHUNK_ELEMENTS = 1 << 20  # 4 MB of float32, which stays in the CPU's cache between steps
GPU_CHUNK_ELEMENTS = 1 << 24


class Weight:
    shape: Shape
    dtype: str
    """The type it is stored in, or that `keep` would round it to."""
    quant: Quant | None = None
    exact = True
    """False when the values exist only in float32 and still have to be rounded."""
    checked = False
    """True when reading it already refuses NaN and infinity."""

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
    def narrow(self) -> bool:
        """Quantised, or cast to FP8 with no scales."""
        return bool(self.quant) or self.dtype in dtypes.FP8

    def spans(self, device: torch.device | None = None) -> Iterator[tuple[int, int]]:
        """The start and stop row of each chunk, as in a slice."""
        elements = CHUNK_ELEMENTS if device is None or device.type == "cpu" else GPU_CHUNK_ELEMENTS
        step = max(1, elements // max(1, self.columns))
        for start in range(0, self.rows if self.numel else 0, step):
            yield start, min(start + step, self.rows)

    def raw(self, start: int, stop: int) -> torch.Tensor:
        """Some rows of an exact weight in the stored type. The caller must not write to them."""
        return self.read().reshape(self.rows, self.columns)[start:stop]

    def chunks(self) -> Iterator[torch.Tensor]:
        """All of an exact weight's rows, in order, in the stored type."""
        return (self.raw(start, stop) for start, stop in self.spans())

    def filler(self, device: torch.device) -> Fill:
        """Prepare to give this weight's true values, unrounded."""
        from .kernels import widen

        return lambda out, start: widen(self.raw(start, start + len(out)), out)

    def read(self) -> torch.Tensor:
        """A new tensor: in the stored type if plain and exact, otherwise in float32."""
        import torch

        if self.quant or not self.exact:
            return self.values(torch.device("cpu"))
        return self.read_as(dtypes.to_torch(self.dtype))

    def read_as(self, dtype: torch.dtype) -> torch.Tensor:
        """A plain, exact weight converted chunk by chunk, so that it is never whole in its stored type."""
        import torch

        out = torch.empty((self.rows, self.columns), dtype=dtype, device="cpu")
        start = 0
        for chunk in self.chunks():
            out[start : start + len(chunk)] = chunk
            start += len(chunk)
        return out.reshape(self.shape)

    def values(self, device: torch.device) -> torch.Tensor:
        """The whole weight in float32."""
        import torch

        out = torch.empty((self.rows, self.columns), dtype=torch.float32, device=device)
        fill = self.filler(device)
        for start, stop in self.spans(device):
            fill(out[start:stop], start)
        return out.reshape(self.shape)

    def parts(self, name: str) -> dict[str, Weight]:
        """The plain tensors that stand for this weight in a file."""
        return {name: self}

    def extents(self) -> list[Extent]:
        """The stretches of files that reading this weight will touch."""
        return []

    def slice(self, start: int, stop: int) -> Weight:
        return _Slice(self, start, stop)


class InMemory(Weight):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()
        self.shape = tuple(tensor.shape)
        self.dtype = dtypes.from_torch(tensor.dtype)

    def raw(self, start: int, stop: int) -> torch.Tensor:
        rows = self.tensor[start:stop] if self.shape else self.tensor
        return rows.reshape(stop - start, self.columns)


class Bytes(Weight):
    def __init__(self, data: bytes) -> None:
        self.data, self.shape, self.dtype = data, (len(data),), "U8"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        return torch.frombuffer(bytearray(self.data[start:stop]), dtype=torch.uint8)[:, None]


class Derived(Weight):
    """A weight made from others. It is stored the way the first of them is."""

    def __init__(self, shape: Shape, sources: Sequence[Weight], *, exact: bool = False) -> None:
        self.shape, self.sources = shape, sources
        self.dtype, self.quant = sources[0].dtype, sources[0].quant
        self.exact = exact and all(
            source.exact and not source.quant and source.dtype == self.dtype for source in sources
        )

    def extents(self) -> list[Extent]:
        return [extent for source in self.sources for extent in source.extents()]


class _Slice(Derived):
    def __init__(self, source: Weight, start: int, stop: int, shape: Shape | None = None) -> None:
        super().__init__(shape or (stop - start, *source.shape[1:]), [source], exact=True)
        self._start = start

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self.sources[0].raw(self._start + start, self._start + stop)

    def filler(self, device: torch.device) -> Fill:
        fill = self.sources[0].filler(device)
        return lambda out, start: fill(out, self._start + start)


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """The same rows under another shape, such as [C, C] as [C, C, 1, 1]."""
    return _Slice(weight, 0, weight.rows, shape)


class Stacked(Derived):
    """Weights one above the other, such as q, k and v as qkv."""

    def __init__(self, sources: Sequence[Weight]) -> None:
        rows = sum(source.rows for source in sources)
        super().__init__((rows, *sources[0].shape[1:]), sources, exact=True)
        if not self.quant and any(source.dtype != self.dtype for source in sources):
            self.dtype = "F32"  # the only type that holds all of them

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        offset = 0
        for index, source in enumerate(self.sources):
            low, high = max(start, offset), min(stop, offset + source.rows)
            if low < high:
                yield index, low - offset, high - offset, low - start
            offset += source.rows

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        pieces = [self.sources[i].raw(low, high) for i, low, high, _ in self._overlaps(start, stop)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def filler(self, device: torch.device) -> Fill:
        fills = [source.filler(device) for source in self.sources]

        def fill(out: torch.Tensor, start: int) -> None:
            for index, low, high, at in self._overlaps(start, start + len(out)):
                fills[index](out[at : at + high - low], low)

        return fill
