"""Write a new LoRA, under names that ComfyUI, Forge and diffusers all read, with its scale folded in."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from ..core.devices import usable_device
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..core.weights import InMemory, Shape, Stored
from ..core.wording import size_text
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.staging import staged
from ..lora_export.plan import NewLoraPlan
from ..lora_export.rank_allocation import Fitted, Fitter
from ..lora_export.report import give_account, kept_share, ranks_of
from ..quant.rounding import Rounder
from ..recipe.as_json import lora_to_json
from .save_job import FileJob, Original

_FITTING_SHARE = 0.9  # of the progress bar
_PROOF_BYTES = 500


class _Identity(Stored):
    """The other factor of a change that is stored whole."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.dtype = shape, "BF16"

    def chunks(self) -> Iterator[torch.Tensor]:
        for start, stop in self.spans():
            yield (torch.arange(start, stop)[:, None] == torch.arange(self.columns)).to(torch.bfloat16)


def _tensors_of(fitted: Fitted, rounder: Rounder) -> dict[str, Stored]:
    place, values = fitted.change.place, fitted.change.values
    if not fitted.kept:
        return {}
    if not place.is_matrix:
        role = "diff_b" if place.weight.endswith(".bias") else "diff"
        return {f"{place.module}.{role}": rounder.cast(place.weight, values, "F32")}
    up_shape, down_shape = (values.rows, fitted.rank, *[1] * len(place.shape[2:])), (fitted.rank, *place.shape[1:])
    up: Stored
    down: Stored
    if factors := (fitted.components.up, fitted.components.down) if fitted.components else fitted.exact:
        up, down = InMemory(factors[0].reshape(up_shape)), InMemory(factors[1].reshape(down_shape))
    elif fitted.rank == values.rows:
        up, down = _Identity(up_shape), rounder.cast(place.weight, values, "F32")
    else:
        up, down = rounder.cast(place.weight, values.part(0, up_shape), "F32"), _Identity(down_shape)
    return {f"{place.module}.lora_A.weight": down, f"{place.module}.lora_B.weight": up}


def save_new_lora(
    plan: NewLoraPlan,
    output: Output,
    metadata: Mapping[str, str],
    device: torch.device | str,
    report: Report,
    progress: Progress = no_progress,
    card: Mapping[str, str] | None = None,
    original: Original | None = None,
) -> Path:
    recipe, work = plan.recipe, max(1, sum(change.values.nbytes for change in plan.changes))
    output.check(recipe.files())
    if original:
        original.check(recipe.files())

    def progress_of(first: float, last: float) -> Progress:
        return lambda done, total: progress(int(work * (first + (last - first) * done / max(total, 1))), work)

    with SourceHashes() as hashes:
        hashes.start(recipe.files())
        job = FileJob(
            lambda: {**plan.metadata, **metadata},
            lambda hash_of, draft: lora_to_json(recipe, plan.family.name, hash_of, draft=draft),
            hashes,
            progress_of(_FITTING_SHARE, 1),
            total=0,  # known once the ranks are
            card=card,
            original=original,
        )
        fitter = Fitter(recipe.size, usable_device(device, report), report, progress_of(0, _FITTING_SHARE))
        results = fitter.fit(plan.changes, len(json.dumps(job.metadata(final=False))) + _PROOF_BYTES)
        if not results:
            raise WeightloomError(plan.if_empty)
        rounder = Rounder("The new LoRA", fitter.device, report)
        del fitter  # and its buffer
        tensors = {name: tensor for fitted in results for name, tensor in _tensors_of(fitted, rounder).items()}
        if not tensors:
            raise WeightloomError("Only norms, biases or tables have changed, and diffs are off. Turn them on.")
        job.total = sum(tensor.nbytes for tensor in tensors.values())
        with staged(output.path, job.total) as result:
            job.write(result.path, output.path.name, tensors)
            size = result.path.stat().st_size
            job.advance()  # the last chance to cancel
            path = output.publish(result, report)
    kind = "LoRA" if plan.family.is_generic else f"{plan.family.label} LoRA"
    facts = [kind, f"rank {ranks_of(results)}", size_text(size), f"keeps {kept_share(results):.1%}"]
    report.summary = " · ".join([f"Saved {path.name}", *facts, "verified"])
    report.note("Read back from the disk and compared: every tensor.")
    give_account(results, len(plan.changes), recipe.size, report)
    return path
