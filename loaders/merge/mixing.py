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
    """The merged weight, for its shape and its chunks."""
    models: Sequence[Fill]
    shares: Sequence[float]
    """How much each model counts. Users know these as the merge's weights."""
    base: Fill | None
    ratio: float
    density: float
    """The fraction of each model's delta that TIES and DARE keep."""
    seed: int
    device: torch.device

    def each_model(self, like: torch.Tensor, start: int) -> Iterator[tuple[float, torch.Tensor]]:
        """Yield each model's share and rows. All the rows come in one buffer, which the caller may write to."""
        rows = like.new_empty(like.shape)
        for share, fill in zip(self.shares, self.models, strict=True):
            fill(rows, start)
            yield share, rows

    def chunks(self) -> Iterator[tuple[torch.Tensor, int]]:
        """Yield an empty buffer for each chunk of the weight, and the number of its first row."""
        import torch

        for start, stop in self.weight.spans(self.device):
            yield torch.empty(stop - start, self.weight.columns, dtype=torch.float32, device=self.device), start
