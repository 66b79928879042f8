"""The arithmetic of each merge method, in float32. However many models there are, one is read at a time.

In the formulas, a model's delta is `model - base`, and its share is the weight that the user gave it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.weights import Fill, Plain
from .mixing import Mixing

if TYPE_CHECKING:
    import torch

_NEARLY_PARALLEL = 0.9995  # a cosine
_NO_SHARE = 1e-6  # shares that add up to less than this count as 0
_LARGEST_DRAW = 2**32 - 1


def _weighted_sum(mixing: Mixing, factors: Sequence[float]) -> Fill:
    def fill(out: torch.Tensor, start: int) -> None:
        out.zero_()
        for factor, (_, rows) in zip(factors, mixing.each_model(out, start), strict=True):
            out.add_(rows, alpha=factor)

    return fill


def blend(mixing: Mixing) -> Fill:
    """Interpolate between two models in a straight line.

        a + ratio * (b - a)

    It is a model soup of two: Wortsman et al. 2022, arXiv:2203.05482.
    """
    fill_a, fill_b = mixing.models

    def fill(out: torch.Tensor, start: int) -> None:
        b = out.new_empty(out.shape)
        fill_a(out, start)
        fill_b(b, start)
        out.lerp_(b, mixing.ratio)

    return fill


def blend_in_bf16(a: Plain, b: Plain, ratio: float) -> Fill:
    """The same for two bf16 weights and a bf16 result. torch computes each value in float32, and rounds it once."""
    import torch

    def fill(out: torch.Tensor, start: int) -> None:
        stop = start + len(out)
        torch.lerp(a.raw(start, stop).to(out.device), b.raw(start, stop).to(out.device), ratio, out=out)

    return fill


def add_difference(mixing: Mixing) -> Fill:
    """Add to a what b learnt when it was trained from c.

        a + ratio * (b - c)

    Task arithmetic: Ilharco et al. 2022, arXiv:2212.04089.
    """
    fill_a, fill_b, fill_c = mixing.models

    def fill(out: torch.Tensor, start: int) -> None:
        b = out.new_empty(out.shape)
        c = out.new_empty(out.shape)
        fill_a(out, start)
        fill_b(b, start)
        fill_c(c, start)
        out.add_(b.sub_(c), alpha=mixing.ratio)

    return fill


def average(mixing: Mixing) -> Fill:
    """Take the weighted mean of the models. The ratio moves from the first model to that mean.

        (1 - ratio) * first model + ratio * sum(share * model) / sum(share)

    Model soups: Wortsman et al. 2022, arXiv:2203.05482.
    """
    total_share = sum(mixing.shares)
    factors = [mixing.ratio * share / total_share for share in mixing.shares]
    factors[0] = factors[0] + 1 - mixing.ratio
    return _weighted_sum(mixing, factors)


def slerp(mixing: Mixing) -> Fill:
    """Interpolate along the arc between two weights, each taken as one long vector. With t as the ratio:

        (sin((1 - t) * angle) * a + sin(t * angle) * b) / sin(angle)

    Where they are nearly parallel, sin(angle) is nearly 0, so a straight line is used. SLERP: Shoemake 1985.
    """
    t = mixing.ratio
    cosine = _cosine(mixing)
    if math.isnan(cosine) or abs(cosine) > _NEARLY_PARALLEL:
        return _weighted_sum(mixing, [1 - t, t])
    angle = math.acos(cosine)
    factor_a = math.sin((1 - t) * angle) / math.sin(angle)
    factor_b = math.sin(t * angle) / math.sin(angle)
    return _weighted_sum(mixing, [factor_a, factor_b])


def _cosine(mixing: Mixing) -> float:
    """The cosine of the angle between the two models' weights, or 0 if either is all zeros."""
    fill_a, fill_b = mixing.models
    aa = ab = bb = 0.0
    for a, start in mixing.chunks():
        fill_a(a, start)
        b = a.new_empty(a.shape)
        fill_b(b, start)
        aa += _dot(a, a)
        ab += _dot(a, b)
        bb += _dot(b, b)
    if aa * bb > 0:
        return ab / math.sqrt(aa * bb)
    return 0.0


def _dot(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a * b).sum(dim=1).double().sum())


def ties(mixing: Mixing) -> Fill:
    """Merge the largest values of each model's delta, leaving out those that pull against the rest.

        delta   = model - base
        trimmed = delta, with all but the largest `density` of its values set to 0
        sign    = the sign of sum(share * trimmed)
        merged  = base + ratio * sum(share * trimmed) / sum(share)

    The last two sums are over only those models whose `share * trimmed` has the elected sign, value by value.
    TIES: Yadav et al. 2023, arXiv:2306.01708.
    """
    from .trimming import trims_for

    assert mixing.base
    fill_base = mixing.base
    trims = trims_for(mixing)

    def fill(out: torch.Tensor, start: int) -> None:
        fill_base(out, start)
        position = start * out.shape[1]
        votes = _SignVotes(like=out)
        for trim, (share, rows) in zip(trims, mixing.each_model(out, start), strict=True):
            delta = rows.sub_(out)
            trim.apply(delta, position)
            votes.add(delta, share)
        is_positive = votes.elect_sign()
        votes.disjoint_merge(is_positive, onto=out, ratio=mixing.ratio)

    return fill


class _SignVotes:
    """Running sums of the trimmed deltas of one chunk, for TIES.

    The sign is not known until every model has been read. Summing for both outcomes saves reading them again:
    the sums for a negative sign are the totals less the positive ones.
    """

    def __init__(self, like: torch.Tensor) -> None:
        sums: tuple[torch.Tensor, ...] = like.new_zeros((4, *like.shape)).unbind()
        self._all_deltas, self._positive_deltas, self._positive_shares, self._all_shares = sums

    def add(self, delta: torch.Tensor, share: float) -> None:
        """Count one model's trimmed delta, which is overwritten. Where that is 0, its share does not count."""
        weighted = delta.mul_(share)
        self._all_deltas.add_(weighted)
        self._positive_deltas.add_(weighted.clamp_min(0))
        signs = weighted.sign_()
        self._all_shares.add_(signs.abs(), alpha=share)
        self._positive_shares.add_(signs.clamp_min_(0), alpha=share)

    def elect_sign(self) -> torch.Tensor:
        """Return 0 where the deltas' sum is negative, and 1 elsewhere."""
        return self._all_deltas.sign().add_(1).clamp_max_(1)

    def disjoint_merge(self, is_positive: torch.Tensor, *, onto: torch.Tensor, ratio: float) -> None:
        """Add the mean of the deltas that have the elected sign, times the ratio. This uses up the sums."""
        import torch

        negative_deltas = self._all_deltas.sub_(self._positive_deltas)
        negative_shares = self._all_shares.sub_(self._positive_shares)
        # lerp with 0 or 1 chooses, and is several times as fast as torch.where.
        deltas = torch.lerp(negative_deltas, self._positive_deltas, is_positive)
        shares = torch.lerp(negative_shares, self._positive_shares, is_positive)
        shares.add_(shares.abs().lt_(_NO_SHARE))  # where no model agrees, divide by 1 and not by 0
        onto.addcdiv_(deltas, shares, value=ratio)


def dare(mixing: Mixing) -> Fill:
    """Drop values of each model's delta at random, rescale the rest to make up for them, and take the mean.

        mask   = 1 with a probability of `density`, or else 0
        merged = base + ratio * sum(share * mask * (model - base)) / (density * sum(share))

    DARE: Yu et al. 2023, arXiv:2311.03099.
    """
    assert mixing.base
    fill_base = mixing.base
    rescale = mixing.ratio / (mixing.density * sum(mixing.shares))

    def fill(out: torch.Tensor, start: int) -> None:
        fill_base(out, start)
        position = start * out.shape[1]
        total = out.new_zeros(out.shape)
        for number, (share, rows) in enumerate(mixing.each_model(out, start)):
            key = f"{mixing.seed} {number} {mixing.name}"
            mask = _random_mask(key, position, count=out.numel(), density=mixing.density)
            delta = rows.sub_(out)
            total.addcmul_(delta, mask.to(out).view(out.shape), value=share)
        out.add_(total, alpha=rescale)

    return fill


def _random_mask(key: str, position: int, *, count: int, density: float) -> torch.Tensor:
    """Draw whether to keep each of `count` values, from `position` on.

    A value's draw depends on the key and its position alone, so neither the chunks nor the device change it.
    """
    import numpy
    import torch

    seed = int.from_bytes(hashlib.sha256(key.encode()).digest(), "little")
    generator = numpy.random.PCG64(seed)
    # Each step of the generator gives 64 bits, which are the draws of two values.
    steps, first = divmod(position, 2)
    generator.advance(steps)
    draws = generator.random_raw(count // 2 + 1).view(numpy.uint32)
    return torch.from_numpy(draws[first : first + count] <= numpy.uint32(density * _LARGEST_DRAW))
