"""Merge whole models: lazily, in float32, whatever their precisions and layouts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core.errors import WeightloomError
from ..core.numbers import check_factor
from ..core.report import Report
from ..core.weights import Derived, Fill, Weight
from ..core.wording import some
from ..families.anima import ANIMA, COMMUNITY_MAP, DEPTHS, block_map
from ..families.blocks import block_index, weights_by_name
from ..families.checkpoint import Checkpoint
from ..recipe.metadata import inherited

if TYPE_CHECKING:
    import torch

METHODS = ("blend", "add_difference")


class _Mixed(Derived):
    """a + ratio * (b - c), where a blend has a for c."""

    def __init__(self, a: Weight, b: Weight, c: Weight | None, ratio: float) -> None:
        super().__init__(a.shape, [a, b] if c is None else [a, b, c])
        self._ratio = ratio

    def filler(self, device: torch.device) -> Fill:
        import torch

        fill_a, fill_b, *fill_c = (source.filler(device) for source in self.sources)

        def fill(out: torch.Tensor, start: int) -> None:
            other = torch.empty_like(out)
            fill_b(other, start)
            if fill_c:
                fill_c[0](out, start)
                other.sub_(out)
            fill_a(out, start)
            if fill_c:
                out.add_(other, alpha=self._ratio)
            else:
                out.lerp_(other, self._ratio)

        return fill


def takes_shape_of_b(a: Checkpoint, b: Checkpoint) -> bool:
    """The result is as deep as the deeper of a and b."""
    return b.sizes.get("depth", 0) > a.sizes.get("depth", 0)


def merge_checkpoints(
    a: Checkpoint, b: Checkpoint, c: Checkpoint | None, method: str, ratio: float, block_ratios: str, report: Report
) -> Checkpoint:
    _check_job(method, ratio, c)
    inputs = [a, b] if c is None else [a, b, c]
    frame = b if takes_shape_of_b(a, b) else a
    aligned = [_aligned(checkpoint, frame, report) for checkpoint in inputs]
    ratios = weights_by_name(block_ratios, "block ratios", frame.weights, frame.family)
    weights = {}
    for name, own in frame.weights.items():
        in_a, in_b, *in_c = (found.get(name) for found in aligned)
        if name in frame.known_family.extras or in_a is None or in_b is None or None in in_c:
            weights[name] = own if in_a is None else in_a
        elif (share := ratios.get(name, ratio)) == 0:
            weights[name] = in_a
        else:
            weights[name] = _Mixed(in_a, in_b, in_c[0] if in_c else None, share)
    recipe: dict[str, Any] = {"merge": method, "ratio": float(ratio)}
    if block_ratios.strip():
        recipe["block_ratios"] = block_ratios.strip()
    recipe |= {letter: checkpoint.recipe for letter, checkpoint in zip("abc", inputs, strict=False)}
    formula = f"{a.name} + {ratio:g} × ({b.name} − {(a if c is None else c).name})"  # noqa: RUF001
    report.note(f"Merged as {formula}" + (f", with block ratios {block_ratios.strip()}." if ratios else "."))
    metadata = {**a.metadata, **inherited(checkpoint.metadata for checkpoint in inputs)}
    # The inputs' LoRAs are in the result only in part, so their own figures no longer describe it.
    return replace(frame, name="the merge", weights=weights, metadata=metadata, recipe=recipe, loras=())


def _check_job(method: str, ratio: float, c: Checkpoint | None) -> None:
    if method not in METHODS:
        raise WeightloomError(f"{method!r} is not a merge method. Choose {' or '.join(METHODS)}.")
    check_factor(ratio, "The merge ratio")
    if method == "add_difference" and c is None:
        raise WeightloomError("add_difference needs a third model, the one that b was trained from. Give it as c.")
    if method == "blend" and c is not None:
        raise WeightloomError(f"blend uses two models, so {c.name} would be ignored. Remove it, or use add_difference.")


def _aligned(checkpoint: Checkpoint, frame: Checkpoint, report: Report) -> Mapping[str, Weight]:
    """A model's weights under the block numbers that they have in the result."""
    family = frame.known_family
    if checkpoint.family is not family:
        raise WeightloomError(
            f"{frame.name} is {family.label} and {checkpoint.name} is {checkpoint.known_family.label}, "
            "which cannot be merged. Choose models of one family."
        )
    weights = checkpoint.weights
    depth, wanted = checkpoint.sizes.get("depth", 0), frame.sizes.get("depth", 0)
    if depth != wanted:
        places = block_map(depth, wanted) if family is ANIMA else None
        if places is None:
            raise WeightloomError(
                f"{checkpoint.name} has {depth} blocks and {frame.name} has {wanted}, and no block map joins them. "
                "Choose models of one depth."
            )
        weights = {}
        for name, weight in checkpoint.weights.items():
            if (index := block_index(name, family)) is None:
                weights[name] = weight
            elif index in places:
                weights[f"{family.stack}.{places[index]}.{name.split('.', 2)[2]}"] = weight
        report.note(
            f"The {depth} blocks of {checkpoint.name} were mapped onto {wanted}. "
            "A block that not every model has is copied, not merged."
        )
        if DEPTHS[-1] in (depth, wanted):
            report.note(COMMUNITY_MAP)
    if different := [
        size
        for size in {**frame.sizes, **checkpoint.sizes}
        if frame.sizes.get(size) != checkpoint.sizes.get(size) and size != "depth"
    ]:
        sizes = some(f"{size} {checkpoint.sizes.get(size)} against {frame.sizes.get(size)}" for size in different)
        raise WeightloomError(
            f"{checkpoint.name} and {frame.name} differ in size ({sizes}). Choose models of one size."
        )
    return weights
