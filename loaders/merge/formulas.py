"""The arithmetic of each merge method, in float32. However many models there are, one is read at a time."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.weights import Fill
from .mixing import Mixing

if TYPE_CHECKING:
    import torch

_NEARLY_PARALLEL = 0.9995


def _sum_of(mixing: Mixing, factors: Sequence[float]) -> Fill:
    def fill(out: torch.Tensor, start: int) -> None:
        out.zero_()
        for factor, (_, rows) in zip(factors, mixing.each(out, start), strict=True):
            out.add_(rows, alpha=factor)

    return fill


def blend(mixing: Mixing) -> Fill:
    def fill(out: torch.Tensor, start: int) -> None:
        a, b = out, out.new_empty(out.shape)
        mixing.models[0](a, start)
        mixing.models[1](b, start)
        a.lerp_(b, mixing.ratio)

    return fill


def add_difference(mixing: Mixing) -> Fill:
    def fill(out: torch.Tensor, start: int) -> None:
        a, b, c = out, out.new_empty(out.shape), out.new_empty(out.shape)
        for model, rows in zip(mixing.models, (a, b, c), strict=True):
            model(rows, start)
        a.add_(b.sub_(c), alpha=mixing.ratio)

    return fill


def average(mixing: Mixing) -> Fill:
    """The ratio moves from the first model to the weighted mean."""
    first, *others = (mixing.ratio * share / sum(mixing.shares) for share in mixing.shares)
    return _sum_of(mixing, [first + 1 - mixing.ratio, *others])


def slerp(mixing: Mixing) -> Fill:
    """Along the arc between the two, each taken as one long vector."""
    aa = ab = bb = 0.0
    for a, start in mixing.chunks():
        mixing.models[0](a, start)
        mixing.models[1](b := a.new_empty(a.shape), start)
        aa, ab, bb = (
            total + float((x * y).sum(dim=1).double().sum()) for total, x, y in ((aa, a, a), (ab, a, b), (bb, b, b))
        )
    cosine, t = ab / math.sqrt(aa * bb) if aa * bb > 0 else 0.0, mixing.ratio
    if not abs(cosine) <= _NEARLY_PARALLEL:
        return _sum_of(mixing, [1 - t, t])
    angle = math.acos(cosine)
    return _sum_of(mixing, [math.sin((1 - t) * angle) / math.sin(angle), math.sin(t * angle) / math.sin(angle)])


def ties(mixing: Mixing) -> Fill:
    """Keep the largest of each model's changes. Each value then gets the mean of those with the sign of their sum."""
    import torch

    from .trimming import trims_for

    assert mixing.base
    base, trims = mixing.base, trims_for(mixing)

    def fill(out: torch.Tensor, start: int) -> None:
        base(out, start)
        total, rising, rising_shares, all_shares = out.new_zeros((4, *out.shape))
        for trim, (share, change) in zip(trims, mixing.each(out, start), strict=True):
            trim.apply(change.sub_(out), start * out.shape[1])
            total.add_(change.mul_(share))
            rising.add_(change.clamp_min(0))
            all_shares.add_(change.sign_().abs(), alpha=share)
            rising_shares.add_(change.clamp_min_(0), alpha=share)
        rises = total.sign().add_(1).clamp_max_(1)
        # lerp with 0 or 1 chooses, and is several times as fast as torch.where.
        agreeing = torch.lerp(total.sub_(rising), rising, rises)
        shares = torch.lerp(all_shares.sub_(rising_shares), rising_shares, rises)
        out.addcdiv_(agreeing, shares.add_(shares.abs().lt_(1e-6)), value=mixing.ratio)

    return fill


def dare(mixing: Mixing) -> Fill:
    """Keep each of a model's changes by chance, make up for those dropped, and take the mean."""
    assert mixing.base
    base, gain = mixing.base, mixing.ratio / (mixing.density * sum(mixing.shares))

    def fill(out: torch.Tensor, start: int) -> None:
        base(out, start)
        total = out.new_zeros(out.shape)
        for number, (share, change) in enumerate(mixing.each(out, start)):
            kept = _by_chance(
                f"{mixing.seed} {number} {mixing.name}", start * out.shape[1], out.numel(), mixing.density
            )
            total.addcmul_(change.sub_(out), kept.to(out).view(out.shape), value=share)
        out.add_(total, alpha=gain)

    return fill


def _by_chance(key: str, position: int, count: int, chance: float) -> torch.Tensor:
    """A value's draw depends on the key and its position alone, so neither the chunks nor the device change it."""
    import numpy
    import torch

    generator = numpy.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest(), "little"))
    generator.advance(position // 2)
    draws = generator.random_raw(count // 2 + 1).view(numpy.uint32)[position % 2 :][:count]
    return torch.from_numpy(draws <= numpy.uint32(chance * (2**32 - 1)))
