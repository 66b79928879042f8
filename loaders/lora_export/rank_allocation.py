"""Fit changes into a rank or a size, one at a time, and keep account of what is lost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ..core.devices import cpu_after_failure
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..core.weights import Weight, fill_for
from ..core.wording import first_few, size_text
from ..recipe.lora_export import LoraSize
from .changes import Change
from .svd import Components, energy, joined, of_matrix, of_product

_PROBED_RANK = 128
_SAMPLED_ROWS = 64
_ENTRY_BYTES = 110  # of a tensor's entry in the header, less its module's name


@dataclass
class Fitted:
    """At most one of `components`, `exact` and `whole` says how a change is held. With none, it is not."""

    change: Change
    total: float
    """Its squared size."""
    noise: float = 0.0
    """How much of that the inputs' rounding is expected to be."""
    components: Components | None = None
    exact: tuple[torch.Tensor, torch.Tensor] | None = None
    whole: bool = False
    may_have_more: bool = False

    @property
    def rank(self) -> int:
        if self.components:
            return len(self.components.energies)
        if self.whole and self.change.place.is_matrix:
            return min(self.change.values.rows, self.change.values.columns)
        return len(self.exact[1]) if self.exact else 0

    @property
    def kept(self) -> float:
        if self.components:
            return min(self.total, float(self.components.energies.sum()))
        return self.total if self.exact or self.whole else 0.0


def in_16_bits(factor: torch.Tensor) -> torch.Tensor:
    """fp16 is eight times finer, unless the values are too small or too large for it."""
    candidates = (factor.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return min(candidates, key=lambda rounded: float((rounded.float() - factor).norm().nan_to_num(math.inf)))


def _narrowest(factor: torch.Tensor) -> torch.Tensor:
    """In 16 bits if that loses nothing."""
    rounded = in_16_bits(factor)
    return rounded if torch.equal(rounded.float(), factor) else factor


@dataclass
class Fitter:
    size: LoraSize
    device: torch.device
    report: Report
    progress: Progress
    _buffer: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    def fit(self, changes: Sequence[Change], header_bytes: int) -> list[Fitted]:
        """Those that change anything."""
        room = self.size.max_bytes - header_bytes if self.size.max_bytes else None
        rank = self.size.rank
        if room is not None:
            per_rank = sum(_component_bytes(change) for change in changes if change.place.is_matrix)
            rank = min(rank or 1 << 30, max(8, 2 * room // max(per_rank, 1)))
        results, done, total = [], 0, sum(change.values.numel for change in changes)
        for change in changes:
            self.progress(done, total)
            results.append(self._with_cpu_fallback(change, rank))
            done += change.values.numel
        results = [fitted for fitted in results if fitted.total]
        while room is not None and results:
            _spend(results, room, self.size.max_bytes)
            if rank == self.size.rank or not any(fitted.may_have_more for fitted in results):
                break
            # A layer that kept all it was given may deserve more.
            rank = min(self.size.rank or 1 << 30, 2 * rank)
            for index, fitted in enumerate(results):
                self.progress(total, total)
                results[index] = self._with_cpu_fallback(fitted.change, rank) if fitted.may_have_more else fitted
        return results

    def _with_cpu_fallback(self, change: Change, rank: int) -> Fitted:
        try:
            return self._fit(change, rank)
        except RuntimeError as error:
            self.device, self._buffer = cpu_after_failure(error, self.device, self.report), torch.empty(0)
        return self._fit(change, rank)

    def _fit(self, change: Change, rank: int) -> Fitted:
        place, smaller_side = change.place, min(change.values.rows, change.values.columns)
        inner = sum(pair.rank for pair in change.pairs)
        if change.pairs and inner <= (max(smaller_side // 2, rank) if rank else smaller_side):
            fitted = self._from_pairs(change, rank)
        else:
            matrix, total = self._dense(change)
            fitted = Fitted(change, total, _noise(change) if total else 0.0)
            if total and place.is_matrix:
                fitted.components = of_matrix(matrix, rank or min(_PROBED_RANK, smaller_side), total)
            if total and (not place.is_matrix or (not rank and fitted.rank == min(_PROBED_RANK, smaller_side))):
                fitted.components, fitted.whole = None, True
        if not (place.is_layer or self.size.diffs):
            return Fitted(change, fitted.total, fitted.noise)
        if (found := fitted.components) and rank:
            if self.size.max_bytes and not change.is_quantised:
                found = found.first(max(1, int((found.energies > _noise_edge(fitted)).sum())))
            fitted.components = replace(found, up=in_16_bits(found.up), down=in_16_bits(found.down))
            fitted.may_have_more = fitted.rank == rank < min(smaller_side, inner or smaller_side)
        return fitted

    def _from_pairs(self, change: Change, rank: int) -> Fitted:
        up, down = joined(change.pairs, self.device)
        total = _finite(change, float(((up.T @ up).double() * (down @ down.T).double()).sum().clamp_min(0)))
        if not total:
            return Fitted(change, total)
        if rank:
            components = of_product(up, down, rank)
            return Fitted(change, components.total, components=components)
        return Fitted(change, total, exact=(_narrowest(up.cpu()), _narrowest(down.cpu())))

    def _dense(self, change: Change) -> tuple[torch.Tensor, float]:
        """The matrix is in a buffer that the next one reuses. Memory is not touched for rows that did not change."""
        values, fill = change.values, fill_for(change.values, self.device)
        matrix, total = self._buffer[:0], 0.0
        for start, stop in values.spans(self.device):
            rows = matrix[start:stop] if total else torch.empty(stop - start, values.columns, device=self.device)
            fill(rows, start)
            size = _finite(change, energy(rows))
            if size and not total:
                matrix = self._room_for(values)
                matrix[:start], matrix[start:stop] = 0, rows
            total += size
        return matrix, total

    def _room_for(self, values: Weight) -> torch.Tensor:
        if len(self._buffer) < values.numel:
            self._buffer = torch.empty(0)
            self._buffer = torch.empty(values.numel, device=self.device)
        return self._buffer[: values.numel].view(values.rows, values.columns)


def _finite(change: Change, size: float) -> float:
    if not math.isfinite(size):
        raise WeightloomError(
            f"The change to {first_few([change.place.weight])} has NaN or infinity. An input holds those, "
            "or a strength is "
            "far too high. Lower the strength, or use another save of that input."
        )
    return size


def _noise(change: Change) -> float:
    if not (change.before and change.rounding):
        return 0.0
    rows = torch.empty(min(_SAMPLED_ROWS, change.before.rows), change.before.columns)
    fill_for(change.before, rows.device)(rows, 0)
    return change.rounding**2 * energy(rows) * change.before.rows / len(rows)


def _noise_edge(fitted: Fitted) -> float:
    """The largest squared singular value that noise of this size has."""
    values = fitted.change.values
    return min(fitted.noise, fitted.total) / values.numel * (math.sqrt(values.rows) + math.sqrt(values.columns)) ** 2


def _component_bytes(change: Change) -> int:
    return 2 * (change.values.rows + change.values.columns)


def _spend(results: Sequence[Fitted], room: int, limit: int) -> None:
    """Across all layers, take what removes the most error for its bytes until no more fits."""
    offers: list[tuple[float, int, int]] = []
    for index, fitted in enumerate(results):
        entry = _ENTRY_BYTES + len(ascii(fitted.change.place.module))
        if fitted.components:
            cost = _component_bytes(fitted.change)
            for position, gain in enumerate(fitted.components.energies.tolist()):
                offers.append((gain / cost, index, cost + 2 * entry * (position == 0)))
        elif fitted.whole:
            offers.append((fitted.total / fitted.change.values.nbytes, index, fitted.change.values.nbytes + entry))
    counts, closed = [0] * len(results), set()
    for _, index, cost in sorted(offers, key=lambda offer: -offer[0]):
        if index in closed or cost > room:
            closed.add(index)
        else:
            counts[index] += 1
            room -= cost
    if offers and not any(counts):
        raise WeightloomError(f"A limit of {size_text(limit)} leaves no room for any layer. Raise it.")
    for fitted, count in zip(results, counts, strict=True):
        fitted.may_have_more &= count == fitted.rank
        fitted.components = fitted.components.first(count) if fitted.components and count else None
        fitted.whole &= bool(count)
