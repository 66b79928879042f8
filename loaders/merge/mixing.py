"""What a merge method is given: one weight of every model, and the settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.weights import Described, Fill

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Mixing:
    """One weight of every model."""

    name: str
    weight: Described
    models: Sequence[Fill]
    shares: Sequence[float]
    base: Fill | None
    ratio: float
    density: float
    seed: int
    device: torch.device

    def each(self, like: torch.Tensor, start: int) -> Iterator[tuple[float, torch.Tensor]]:
        """Each model's share and rows, in one buffer."""
        rows = like.new_empty(like.shape)
        for share, fill in zip(self.shares, self.models, strict=True):
            fill(rows, start)
            yield share, rows

    def chunks(self) -> Iterator[tuple[torch.Tensor, int]]:
        """A buffer for each chunk of the weight, and its first row."""
        import torch

        for start, stop in self.weight.spans(self.device):
            yield torch.empty(stop - start, self.weight.columns, dtype=torch.float32, device=self.device), start
