"""Notice what another node has changed in a live model's own tensors, so that a save does not lose it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from ..core import dtypes
from ..core.weights import Derived, Fill, Weight
from ..files.proof import tensor_digest
from ..files.stored import bytes_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Handed:
    """What a loader gave the host, by weight."""

    dtypes: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the quantised ones, whose rounding would hide a small edit from any comparison with the source."""


def is_read_only(tensor: torch.Tensor) -> bool:
    """Whether it is still the host's map of a file under dynamic VRAM, which nobody can write to."""
    return hasattr(tensor.untyped_storage(), "_comfy_tensor_file_slice")


def checksum(tensors: Iterable[torch.Tensor]) -> str:
    digest = tensor_digest()
    for tensor in tensors:
        digest.update(bytes_of(tensor))
    return digest.hexdigest()


class UnlessEdited(Derived):
    """A weight as its source has it, except for the rows in memory that are no longer the source's, rounded."""

    def __init__(self, source: Weight, held: Weight, handed_as: str, on_edit: Callable[[], None]) -> None:
        super().__init__(source.shape, [source], exact=True)
        self._held, self._handed_as, self._on_edit = held, dtypes.to_torch(handed_as), on_edit

    def _edited(self, rows: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
        if self.exact:
            bits = _INTEGERS[held.element_size()]  # torch compares no FP8, and finds NaN unequal to itself
            return rows.to(self._handed_as).to(held.dtype).view(bits) != held.view(bits)
        # Sums differ in their last bits between devices, which can move a rounded value by one step.
        coarsest = max(torch.finfo(self._handed_as), torch.finfo(held.dtype), key=lambda info: info.eps)
        smallest = max(
            torch.finfo(kind).smallest_normal * torch.finfo(kind).eps for kind in (self._handed_as, held.dtype)
        )
        slack = rows.abs() * coarsest.eps + (smallest + 1e-5 * rows.abs().amax(dim=1, keepdim=True))
        return (held.float() - rows).abs() > slack

    def _mended(self, rows: torch.Tensor, start: int) -> torch.Tensor:
        held = self._held.raw(start, start + len(rows)).to(rows.device).contiguous()
        edited = self._edited(rows, held).any(dim=1, keepdim=True)
        if not edited.any():
            return rows
        self._on_edit()
        return torch.where(edited, held.float(), rows.float()).to(rows.dtype)

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return self._mended(self.sources[0].raw(start, stop), start)

    def filler(self, device: torch.device) -> Fill:
        from_source = self.sources[0].filler(device)

        def fill(out: torch.Tensor, start: int) -> None:
            from_source(out, start)
            if (mended := self._mended(out, start)) is not out:
                out.copy_(mended)

        return fill
