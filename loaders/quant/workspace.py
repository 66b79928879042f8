"""Where weights are rounded: the device and buffer of a job, and the float32 chunks that an encoder reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core.devices import cpu_after_failure, usable_device
from ..core.errors import WeightloomError
from ..core.kernels import largest, pieces, rotate, widen
from ..core.meter import Meter
from ..core.report import Report
from ..core.weights import Weight, fill_for

_DAMAGED_NAMED = 3


class Workspace:
    """What the weights of one job share: a device, a reused buffer and the measured error."""

    def __init__(self, source: str, device: torch.device | str, report: Report, *, masks: bool = False) -> None:
        self.source = source
        self.device = usable_device(device, report)
        self.report = report
        self.masks = masks
        """Whether a tensor may be an attention mask, in which minus infinity is no damage."""
        self.noise = Meter()
        self._buffer: torch.Tensor | None = None
        self._damaged: set[str] = set()

    def peak(self, name: str, values: torch.Tensor, *, is_copy: bool) -> float:
        """Return the largest finite magnitude. NaN and infinity are refused, or in a copy only warned of."""
        peak = largest(values)
        if math.isfinite(peak):
            return peak
        if not is_copy:
            raise WeightloomError(
                f"{self.source} gives NaN or infinity in {name}. An input holds those, or a strength is far too high. "
                "Lower the strength, use another save of that input, or leave that layer alone: give it 0 in the block "
                "weights or ratios, and name it in keep_layers."
            )
        values = values.float()
        is_mask = self.masks and math.isfinite(largest(values.masked_fill(values == -math.inf, 0)))
        if not is_mask:
            self._warn_of_damage(name)
        return largest(values.nan_to_num(nan=0, posinf=0, neginf=0))

    def _warn_of_damage(self, name: str) -> None:
        if name in self._damaged:
            return
        self._damaged.add(name)
        if len(self._damaged) <= _DAMAGED_NAMED:
            self.report.warn(
                f"{self.source} already has NaN or infinity in {name}, which was carried over as it is. "
                "If its pictures come out black, use another save of it."
            )
        else:
            self.report.warn(f"More tensors of {self.source} have NaN or infinity, and were carried over too.")

    def buffer(self, rows: int, columns: int) -> torch.Tensor:
        """Return a float32 matrix to work in, which the next call may reuse.

        Fresh memory costs more than the arithmetic done in it, so one buffer serves every weight.
        """
        if self.device.type != "cpu":  # its allocator reuses memory anyway, and a merge must not hold on to any
            return torch.empty((rows, columns), dtype=torch.float32, device=self.device)
        if self._buffer is None or len(self._buffer) < rows * columns:
            self._buffer = None  # freed first, so that there are never two
            self._buffer = torch.empty(rows * columns, dtype=torch.float32, device=self.device)
        return self._buffer[: rows * columns].view(rows, columns)

    def release(self) -> None:
        """Give the buffer back, for a job that outlives its work."""
        self._buffer = None

    def run(self, chunks: Callable[[], Iterator[torch.Tensor]], *, resumable: bool = True) -> Iterator[torch.Tensor]:
        """Yield a weight's chunks on the CPU, and go on there if the GPU runs out of memory.

        It goes on from the row that it had reached if that is `resumable`, and otherwise starts the weight again.
        """
        rows_done = 0
        try:
            on_cpu: Iterable[torch.Tensor] = (chunk.cpu() for chunk in chunks())
            if not resumable and self.device.type != "cpu":
                on_cpu = list(on_cpu)  # nothing is yielded until all of it has been made
            for chunk in on_cpu:
                yield chunk
                rows_done += len(chunk)
        except RuntimeError as error:
            self.device = cpu_after_failure(error, self.device, self.report)
        else:
            return
        rows_to_skip = rows_done
        for chunk in chunks():
            if rows_to_skip < len(chunk):
                yield chunk[rows_to_skip:]
            rows_to_skip = max(0, rows_to_skip - len(chunk))


class Chunk(NamedTuple):
    """Some rows of a weight."""

    values: torch.Tensor
    """In float32, and rotated if the weight is to be. The caller may write to them."""
    peak: float
    """Their largest magnitude before rotation."""


@dataclass(frozen=True)
class Rounding:
    """One weight on its way to being rounded: what a codec's encoder is given."""

    workspace: Workspace
    name: str
    weight: Weight
    rotation: int = 0

    def chunks(self, into: torch.Tensor | None = None, *, is_copy: bool = False) -> Iterator[Chunk]:
        """Yield the weight's chunks, each in the workspace's buffer, or in its own rows of `into`."""
        device = self.workspace.device
        fill = fill_for(self.weight, device)
        for start, stop in self.weight.spans(device):
            values = self.workspace.buffer(stop - start, self.weight.columns) if into is None else into[start:stop]
            fill(values, start)
            peak = self.workspace.peak(self.name, values, is_copy=is_copy)
            if self.rotation:
                rotate(values, self.rotation)
            yield Chunk(values, peak)

    def pieces(self) -> Iterator[torch.Tensor]:
        """Yield the weight's rows in pieces, for an encoder that makes many passes over them."""
        for chunk in self.chunks():
            yield from pieces(chunk.values)

    def whole(self) -> Chunk:
        """Return all of the weight as one chunk, for a format whose scale depends on every value."""
        values = self.workspace.buffer(self.weight.rows, self.weight.columns)
        peak = max(chunk.peak for chunk in self.chunks(into=values))
        return Chunk(values, peak)

    def measure(self, original: torch.Tensor, rounded: torch.Tensor, scale: torch.Tensor | float) -> None:
        """Record the error of values that were stored as `rounded` times `scale`."""
        restored = torch.empty(original.shape, dtype=torch.float32, device=original.device)
        widen(rounded, restored)
        self.measure_blocks(original, restored.mul_(scale))

    def measure_blocks(self, original: torch.Tensor, restored: torch.Tensor) -> None:
        """Record the error of values that read back as `restored`, which is overwritten."""
        self.workspace.noise.add(self.name, self.weight.numel, original, restored.sub_(original))
