"""Where weights are rounded: the device and buffer of a job, and the float32 chunks that an encoder reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..core.devices import cpu_after_failure, usable_device
from ..core.errors import WeightloomError
from ..core.kernels import largest, pieces, rotate, widen
from ..core.meter import Meter
from ..core.report import Report
from ..core.weights import Weight, fill_for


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

    def peak(self, name: str, values: torch.Tensor, *, may_be_mask: bool) -> float:
        """The largest magnitude, which must be finite."""
        peak = largest(values)
        if peak == math.inf and self.masks and may_be_mask:
            peak = largest(values.float().masked_fill(values == -math.inf, 0))
        if not math.isfinite(peak):
            raise WeightloomError(
                f"{self.source} gives NaN or infinity in {name}. An input holds those, or a strength is far too high. "
                "Lower the strength, or use another save of that input."
            )
        return peak

    def buffer(self, rows: int, columns: int) -> torch.Tensor:
        """Fresh memory costs more than the arithmetic done in it, so one buffer serves every weight."""
        if self.device.type != "cpu":  # its allocator reuses memory anyway, and a merge must not hold on to any
            return torch.empty((rows, columns), dtype=torch.float32, device=self.device)
        if self._buffer is None or len(self._buffer) < rows * columns:
            self._buffer = None
            self._buffer = torch.empty(rows * columns, dtype=torch.float32, device=self.device)
        return self._buffer[: rows * columns].view(rows, columns)

    def release(self) -> None:
        """Give the buffer back, for a job that outlives its work."""
        self._buffer = None

    def run(self, chunks: Callable[[], Iterator[torch.Tensor]], *, resumable: bool = True) -> Iterator[torch.Tensor]:
        """Yield a weight's chunks on the CPU, and go on there if the GPU runs out of memory.

        It goes on from the row that it had reached if that is `resumable`, and otherwise starts the weight again.
        """
        done = 0
        try:
            made = (chunk.cpu() for chunk in chunks())
            for chunk in made if resumable or self.device.type == "cpu" else list(made):
                yield chunk
                done += len(chunk)
        except RuntimeError as error:
            self.device = cpu_after_failure(error, self.device, self.report)
        else:
            return
        for chunk in chunks():
            if done < len(chunk):
                yield chunk[done:]
            done = max(0, done - len(chunk))


@dataclass(frozen=True)
class Rounding:
    """One weight on its way to being rounded: what a codec's encoder is given."""

    workspace: Workspace
    name: str
    weight: Weight
    rotation: int = 0

    def chunks(
        self, into: torch.Tensor | None = None, *, may_be_mask: bool = False
    ) -> Iterator[tuple[torch.Tensor, float]]:
        """Each chunk in float32, rotated, which the caller may write to; and its largest magnitude before rotation."""
        device = self.workspace.device
        fill = fill_for(self.weight, device)
        for start, stop in self.weight.spans(device):
            values = self.workspace.buffer(stop - start, self.weight.columns) if into is None else into[start:stop]
            fill(values, start)
            peak = self.workspace.peak(self.name, values, may_be_mask=may_be_mask)
            if self.rotation:
                rotate(values, self.rotation)
            yield values, peak

    def pieces(self) -> Iterator[torch.Tensor]:
        return (piece for values, _ in self.chunks() for piece in pieces(values))

    def whole(self) -> tuple[torch.Tensor, float]:
        """For a format whose scale depends on every value."""
        whole = self.workspace.buffer(self.weight.rows, self.weight.columns)
        return whole, max(peak for _, peak in self.chunks(whole))

    def measure(self, original: torch.Tensor, rounded: torch.Tensor, scale: torch.Tensor | float) -> None:
        restored = torch.empty(original.shape, dtype=torch.float32, device=original.device)
        widen(rounded, restored)
        self.workspace.noise.add(self.name, self.weight.numel, original, restored.mul_(scale).sub_(original))

    def measure_blocks(self, original: torch.Tensor, restored: torch.Tensor) -> None:
        self.workspace.noise.add(self.name, self.weight.numel, original, restored.sub_(original))
