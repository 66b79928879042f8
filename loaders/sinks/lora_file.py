"""Write a new LoRA, with its scale folded in."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..core.devices import usable_device, working_bytes
from ..core.errors import WeightloomError
from ..core.report import Progress
from ..core.weights import InMemory, Shape, Stored
from ..core.wording import first_few, size_text
from ..lora_export.header import with_ranks
from ..lora_export.plan import NewLoraPlan
from ..lora_export.rank_allocation import Fitted, Fitter
from ..lora_export.report import kept_share, ranks_of, report_kept
from ..quant.rounding import Rounder
from ..recipe.as_json import lora_to_json
from .readers import report_lora_readers
from .save_job import MISREAD, Header, SaveJob

_FITTING_SHARE = 0.9  # of the progress bar
_MOST_SHORT_OF_ALL = 0.999  # so that a share does not round up to 100.0%
_PROOF_BYTES = 500  # room for the proof, the hash and this size itself, which the draft lacks


class _Identity(Stored):
    """The other factor of a change that is stored whole."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.dtype = shape, "BF16"

    def chunks(self) -> Iterator[torch.Tensor]:
        for start, stop in self.spans():
            yield (torch.arange(start, stop)[:, None] == torch.arange(self.columns)).to(torch.bfloat16)


def save_new_lora(job: SaveJob, plan: NewLoraPlan) -> None:
    """Fit a plan's changes into its rank or size, and write them."""
    plan = _with_room_for_header(job, plan)
    recipe = plan.recipe
    job.check_sources(recipe.files())
    results, device = _fit(job, plan)
    if not results:
        raise WeightloomError(plan.if_empty)
    if all(fitted.change.is_out_of_reach for fitted in results):
        changed = first_few([fitted.change.place.weight for fitted in results], 2)
        raise WeightloomError(f"All that has changed is {changed}, which no LoRA can hold. Use the model itself.")

    rounder = Rounder("The new LoRA", device, job.report)
    tensors: dict[str, Stored] = {}
    for fitted in results:
        tensors |= _tensors_of(fitted, rounder)
    if not tensors:
        raise WeightloomError("Only norms, biases or tables have changed, and diffs are off. Turn them on.")

    ranks = [fitted.rank for fitted in results if fitted.rank]
    header = _header(plan, with_ranks(plan.metadata, ranks))
    data_size = sum(tensor.nbytes for tensor in tensors.values())
    job.expect(data_size, _part_of_the_bar(job, plan, _FITTING_SHARE, 1))
    with job.staging(data_size) as path:
        job.write_file(header, path, job.output.path.name, tensors)
        file_size = path.stat().st_size
        verdict = job.verdict(path)

    kind = "LoRA" if plan.family.is_generic else f"{plan.family.label} LoRA"
    facts = [kind, f"rank {ranks_of(results)}", size_text(file_size), _keeps(plan, results)]
    job.summarise(facts, verdict)
    job.report.note("Read back from the disk and compared: every tensor.")
    report_kept(results, len(plan.changes), recipe.format, job.report)
    lost = {fitted.change.values for fitted in results if not fitted.kept}
    job.account.add_used(change.values for change in plan.changes if change.values not in lost)
    job.report_left_out(recipe.inputs())
    places = [fitted.change.place for fitted in results if fitted.kept]
    report_lora_readers(plan.names, plan.family, places, job.report, is_misread=verdict == MISREAD)


def _keeps(plan: NewLoraPlan, results: Sequence[Fitted]) -> str:
    share = kept_share(results)
    if not plan.is_all_measured:
        return f"keeps under {share:.0%}"
    if any(fitted.change.is_out_of_reach for fitted in results):
        share = min(share, _MOST_SHORT_OF_ALL)
    return f"keeps {share:.1%}"


def _header(plan: NewLoraPlan, metadata: Mapping[str, str]) -> Header:
    return Header(inherited=lambda: metadata, recipe=partial(lora_to_json, plan.recipe, plan.family.name))


def _fit(job: SaveJob, plan: NewLoraPlan) -> tuple[list[Fitted], torch.device]:
    """Return the fitted changes, and the device that the work ended on."""
    largest = max((change.values.numel for change in plan.changes if not change.is_out_of_reach), default=0)
    job.options.free_memory(working_bytes(largest, whole=True))
    device = usable_device(job.options.device, job.report)
    fitter = Fitter(plan.recipe.format, device, job.report, _part_of_the_bar(job, plan, 0, _FITTING_SHARE))
    return fitter.fit(plan.changes, header_bytes=plan.recipe.format.header_bytes), fitter.device


def _with_room_for_header(job: SaveJob, plan: NewLoraPlan) -> NewLoraPlan:
    """Note in the recipe how much of a size limit the header takes. A rebuild may have another, and the same ranks."""
    lora_format = plan.recipe.format
    if not lora_format.max_bytes or lora_format.header_bytes:
        return plan
    draft = job.metadata(_header(plan, plan.metadata), final=False)
    draft = with_ranks(draft, [])  # they are not known yet
    lora_format = replace(lora_format, header_bytes=len(json.dumps(draft)) + _PROOF_BYTES)
    return replace(plan, recipe=replace(plan.recipe, format=lora_format))


def _part_of_the_bar(job: SaveJob, plan: NewLoraPlan, start: float, end: float) -> Progress:
    """Return a Progress that fills the job's bar from `start` to `end`, which are shares of its length."""
    length = max(1, sum(change.values.nbytes for change in plan.changes))

    def show(done: int, total: int) -> None:
        share = start + (end - start) * done / max(total, 1)
        job.options.progress(int(length * share), length)

    return show


def _tensors_of(fitted: Fitted, rounder: Rounder) -> dict[str, Stored]:
    """Return the tensors that hold one change: a pair of factors for a matrix, and otherwise the difference itself."""
    if not fitted.kept:
        return {}
    place = fitted.change.place
    if not place.is_matrix:
        role = "diff_b" if place.weight.endswith(".bias") else "diff"
        return {f"{place.module}.{role}": rounder.cast(place.weight, fitted.change.values, "F32")}
    up, down = _factors_of(fitted, rounder)
    tensors = {place.module + place.suffixes.down: down, place.module + place.suffixes.up: up}
    if place.suffixes.alpha:  # readers multiply by alpha / rank, and the scale is in the factors already
        tensors[place.module + place.suffixes.alpha] = InMemory(torch.tensor(fitted.rank, dtype=torch.float32))
    return tensors


def _factors_of(fitted: Fitted, rounder: Rounder) -> tuple[Stored, Stored]:
    """Return up and down. A convolution has its kernel in down."""
    place = fitted.change.place
    values = fitted.change.values
    unit_kernel = [1 for _ in place.shape[2:]]
    up_shape = (values.rows, fitted.rank, *unit_kernel)
    down_shape = (fitted.rank, *place.shape[1:])

    factors = (fitted.components.up, fitted.components.down) if fitted.components else fitted.exact
    if factors:
        up, down = factors
        return InMemory(up.reshape(up_shape)), InMemory(down.reshape(down_shape))
    # At full rank the change itself is one factor, and an identity matrix the other.
    if fitted.rank == values.rows:
        return _Identity(up_shape), rounder.cast(place.weight, values, "F32")
    return rounder.cast(place.weight, values.part(0, up_shape), "F32"), _Identity(down_shape)
