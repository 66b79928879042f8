"""Fit changes into a rank or a size, one at a time, and keep account of what is lost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..core.devices import cpu_after_failure
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..core.weights import Weight, fill_for
from ..core.wording import first_few, size_text
from ..recipe.lora_export import LoraFormat
from .changes import Change
from .svd import Components, energy, energy_of_product, joined, of_matrix, of_product

_PROBED_RANK = 128  # at rank 0, a change that has this many components is stored whole
_LOWEST_FIRST_RANK = 8  # under a size limit, every layer is first fitted at no less than this
_NO_RANK_LIMIT = 1 << 30
_SAMPLED_ROWS = 64
_ENTRY_BYTES = 96  # of a tensor's entry in the header, less its name


@dataclass
class Fitted:
    """How the new LoRA holds one change: as `components`, `exact` or `whole`, or with none of those, not at all."""

    change: Change
    total: float
    """Its squared size."""
    noise: float = 0.0
    """How much of that the inputs' rounding is expected to be."""
    components: Components | None = None
    """Its largest singular components."""
    exact: tuple[torch.Tensor, torch.Tensor] | None = None
    """An up and a down whose product is the whole change."""
    whole: bool = False
    """Whether every value of it is stored."""
    may_have_more: bool = False
    """Whether it used all the rank that it was given, so that a higher rank may find more components."""

    @property
    def rank(self) -> int:
        if self.components:
            return len(self.components.energies)
        if self.whole and self.change.place.is_matrix:
            return min(self.change.values.rows, self.change.values.columns)
        if self.exact:
            _, down = self.exact
            return len(down)
        return 0

    @property
    def kept(self) -> float:
        """How much of `total` the new LoRA holds."""
        if self.components:
            return min(self.total, float(self.components.energies.sum()))
        if self.exact or self.whole:
            return self.total
        return 0.0


def in_16_bits(factor: torch.Tensor) -> torch.Tensor:
    """A factor in bf16 or fp16, whichever is closer. fp16 is eight times finer, if the values are in its range."""

    def error(rounded: torch.Tensor) -> float:
        return float((rounded.float() - factor).norm().nan_to_num(math.inf))

    return min(factor.to(torch.bfloat16), factor.to(torch.float16), key=error)


def _in_16_bits_if_exact(factor: torch.Tensor) -> torch.Tensor:
    rounded = in_16_bits(factor)
    return rounded if torch.equal(rounded.float(), factor) else factor


@dataclass
class Fitter:
    """Factorises changes within the rank and size that were asked for. Rank 0 sets no limit on the rank."""

    format: LoraFormat
    device: torch.device
    report: Report
    progress: Progress
    _buffer: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    def fit(self, changes: Sequence[Change], header_bytes: int) -> list[Fitted]:
        """Fit every change, and return those that are not zero."""
        if self.format.max_bytes:
            return self._fit_into(changes, room=self.format.max_bytes - header_bytes)
        return self._fit_each(changes, self.format.rank)

    def _fit_each(self, changes: Sequence[Change], rank: int) -> list[Fitted]:
        """Fit every change at one rank, and return those that are not zero."""
        total = sum(change.values.numel for change in changes)
        done = 0
        results = []
        for change in changes:
            self.progress(done, total)
            results.append(self._with_cpu_fallback(change, rank))
            done += change.values.numel
        return [fitted for fitted in results if fitted.total]

    def _fit_into(self, changes: Sequence[Change], room: int) -> list[Fitted]:
        """Share `room` bytes among the changes. Each is fitted at twice the average rank that fits, and then cut."""
        highest_rank = self.format.rank or _NO_RANK_LIMIT
        within_reach = [change for change in changes if not change.is_out_of_reach]
        bytes_per_rank = sum(_component_bytes(change) for change in within_reach if change.place.is_matrix)
        twice_average_rank = 2 * room // max(bytes_per_rank, 1)
        rank = min(highest_rank, max(_LOWEST_FIRST_RANK, twice_average_rank))
        results = self._fit_each(changes, rank)
        total = sum(change.values.numel for change in changes)
        while results:
            _spend(results, room, self.format.max_bytes)
            if rank == self.format.rank or not any(fitted.may_have_more for fitted in results):
                break
            # A layer that kept all it was given may deserve more.
            rank = min(highest_rank, 2 * rank)
            for index, fitted in enumerate(results):
                self.progress(total, total)
                if fitted.may_have_more:
                    results[index] = self._with_cpu_fallback(fitted.change, rank)
        return results

    def _with_cpu_fallback(self, change: Change, rank: int) -> Fitted:
        try:
            return self._fit(change, rank)
        except RuntimeError as error:
            self.device = cpu_after_failure(error, self.device, self.report)
            self._buffer = torch.empty(0)
        return self._fit(change, rank)

    def _fit(self, change: Change, rank: int) -> Fitted:
        """Fit one change into at most `rank` components, or hold all of it if that is 0."""
        if change.is_out_of_reach:
            return Fitted(change, self._squared_size(change.values))
        factorise = self._from_pairs if _prefers_pairs(change, rank) else self._from_matrix
        fitted = factorise(change, rank)
        if not (change.place.is_layer or self.format.diffs):
            return Fitted(change, fitted.total, fitted.noise)  # measured for the report, but not held

        components = fitted.components
        if components and rank:
            if self.format.max_bytes and not change.is_quantised:
                above_noise = int((components.energies > _noise_edge(fitted)).sum())
                components = components.first(max(1, above_noise))
            fitted.components = replace(components, up=in_16_bits(components.up), down=in_16_bits(components.down))
            fitted.may_have_more = fitted.rank == rank and rank < _highest_possible_rank(change)
        return fitted

    def _squared_size(self, values: Weight) -> float:
        fill = fill_for(values, self.device)
        total = 0.0
        for start, stop in values.spans(self.device):
            rows = torch.empty(stop - start, values.columns, device=self.device)
            fill(rows, start)
            total += energy(rows.nan_to_num_(nan=0, posinf=0, neginf=0))
        return total

    def _from_pairs(self, change: Change, rank: int) -> Fitted:
        """Fit a change from its factors, without forming its matrix."""
        up, down = joined(change.pairs, self.device)
        total = _finite(change, energy_of_product(up, down))
        if not total:
            return Fitted(change, total)
        if rank:
            components = of_product(up, down, rank)
            return Fitted(change, components.total, components=components)
        exact = (_in_16_bits_if_exact(up.cpu()), _in_16_bits_if_exact(down.cpu()))
        return Fitted(change, total, exact=exact)

    def _from_matrix(self, change: Change, rank: int) -> Fitted:
        """Fit a change from its values."""
        matrix, total = self._dense(change)
        if not total:
            return Fitted(change, total)
        noise = _noise(change)
        if not change.place.is_matrix:
            return Fitted(change, total, noise, whole=True)
        if rank:
            return Fitted(change, total, noise, components=of_matrix(matrix, rank, total))
        probed_rank = min(_PROBED_RANK, _smaller_side(change))
        components = of_matrix(matrix, probed_rank, total)
        if len(components.energies) == probed_rank:  # it has no low rank
            return Fitted(change, total, noise, whole=True)
        return Fitted(change, total, noise, components=components)

    def _dense(self, change: Change) -> tuple[torch.Tensor, float]:
        """A change as a matrix, and its squared size. The matrix is empty if that is 0.

        It is in a buffer that the next one reuses, and which is not touched until some row has changed.
        """
        values = change.values
        fill = fill_for(values, self.device)
        matrix = self._buffer[:0]
        total = 0.0
        for start, stop in values.spans(self.device):
            rows = matrix[start:stop] if total else torch.empty(stop - start, values.columns, device=self.device)
            fill(rows, start)
            size = _finite(change, energy(rows))
            if size and not total:  # the first rows that changed
                matrix = self._room_for(values)
                matrix[:start] = 0
                matrix[start:stop] = rows
            total += size
        return matrix, total

    def _room_for(self, values: Weight) -> torch.Tensor:
        """The buffer as a matrix of this size, made larger if need be."""
        if len(self._buffer) < values.numel:
            self._buffer = torch.empty(0)  # let go of the old one before allocating
            self._buffer = torch.empty(values.numel, device=self.device)
        return self._buffer[: values.numel].view(values.rows, values.columns)


def _smaller_side(change: Change) -> int:
    return min(change.values.rows, change.values.columns)


def _rank_of_pairs(change: Change) -> int:
    return sum(pair.rank for pair in change.pairs)


def _prefers_pairs(change: Change, rank: int) -> bool:
    """Whether a change has factors that are small enough to be worth using in place of its matrix."""
    if not change.pairs:
        return False
    if not rank:
        return _rank_of_pairs(change) <= _smaller_side(change)
    return _rank_of_pairs(change) <= max(_smaller_side(change) // 2, rank)


def _highest_possible_rank(change: Change) -> int:
    rank_of_pairs = _rank_of_pairs(change)
    if rank_of_pairs:
        return min(_smaller_side(change), rank_of_pairs)
    return _smaller_side(change)


def _finite(change: Change, size: float) -> float:
    """Return a change's squared size, or refuse it if that is NaN or infinite."""
    if not math.isfinite(size):
        raise WeightloomError(
            f"The change to {first_few([change.place.weight])} has NaN or infinity. An input holds those, "
            "or a strength is far too high. Lower the strength, or use another save of that input."
        )
    return size


def _noise(change: Change) -> float:
    """The squared size that the inputs' rounding is expected to add to a change, from the weight's first rows."""
    if not (change.before and change.rounding):
        return 0.0
    rows = torch.empty(min(_SAMPLED_ROWS, change.before.rows), change.before.columns)
    fill_for(change.before, rows.device)(rows, 0)
    return change.rounding**2 * energy(rows) * change.before.rows / len(rows)


def _noise_edge(fitted: Fitted) -> float:
    """The largest squared singular value that noise of this size has."""
    values = fitted.change.values
    variance = min(fitted.noise, fitted.total) / values.numel
    return variance * (math.sqrt(values.rows) + math.sqrt(values.columns)) ** 2


def _component_bytes(change: Change) -> int:
    """The cost of one more rank: a column of up and a row of down, in 16 bits."""
    return 2 * (change.values.rows + change.values.columns)


class _Offer(NamedTuple):
    """One thing that bytes can be spent on: a layer's next component, or a change that is stored whole."""

    gain_per_byte: float
    layer: int
    """Its position among the results."""
    cost: int


def _offers_of(fitted: Fitted, layer: int) -> list[_Offer]:
    """What can be kept of one change, best first."""
    place = fitted.change.place
    entry_bytes = _ENTRY_BYTES + len(ascii(place.module + place.suffixes.down))
    entries = 3 if place.suffixes.alpha else 2
    offers = []
    if fitted.components:
        component_bytes = _component_bytes(fitted.change)
        for position, gain in enumerate(fitted.components.energies.tolist()):
            cost = component_bytes
            if position == 0:  # the first also pays for the header's entries
                cost += entries * entry_bytes
            offers.append(_Offer(gain / component_bytes, layer, cost))
    elif fitted.whole:
        whole_bytes = fitted.change.values.nbytes
        offers.append(_Offer(fitted.total / whole_bytes, layer, whole_bytes + entry_bytes))
    return offers


def _spend(results: Sequence[Fitted], room: int, limit: int) -> None:
    """Cut the results down to `room` bytes, in place. `limit` is the user's figure, for the error.

    Across all layers, take what removes the most error for its bytes until no more fits.
    """
    offers = []
    for layer, fitted in enumerate(results):
        offers += _offers_of(fitted, layer)
    offers.sort(key=lambda offer: -offer.gain_per_byte)

    counts = [0] * len(results)
    closed_layers = set()  # a layer that misses one component takes no later one
    for offer in offers:
        if offer.layer in closed_layers or offer.cost > room:
            closed_layers.add(offer.layer)
        else:
            counts[offer.layer] += 1
            room -= offer.cost
    if offers and not any(counts):
        raise WeightloomError(f"A limit of {size_text(limit)} leaves no room for any layer. Raise it.")
    for fitted, count in zip(results, counts, strict=True):
        _keep_first(fitted, count)


def _keep_first(fitted: Fitted, count: int) -> None:
    """Cut a result down to the first `count` of its offers."""
    if count != fitted.rank:
        fitted.may_have_more = False
    if count == 0:
        fitted.components = None
        fitted.whole = False
    elif fitted.components:
        fitted.components = fitted.components.first(count)
