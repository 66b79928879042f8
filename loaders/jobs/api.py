"""The file-to-file jobs of the Python API. The CLI calls these too."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..building.opening import open_as_is, open_model, survey
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..families import FAMILIES
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.sources import Source
from ..merge.merging import merge_checkpoints
from ..quant.choices import Precision
from ..recipe.lora import Lora, check_count
from ..recipe.metadata import files_in
from ..sinks.save import SaveOptions, save

LoraLike = Lora | Source | tuple[Source, float]
"""A Lora, a path, or a path and a strength."""
Loras = Sequence[LoraLike]
COMPONENTS = {
    "model": "model",
    "transformer": "model",
    "text_conditioner": "adapter",
    "controlnet": "control",
    "text_encoder": "text_encoder",
    "vae": "vae",
}


def as_loras(loras: Loras) -> list[Lora]:
    listed = [loras] if isinstance(loras, str | os.PathLike | Lora) else list(loras)
    check_count(listed)
    return [
        lora if isinstance(lora, Lora) else Lora(*lora) if isinstance(lora, tuple | list) else Lora(lora)
        for lora in listed
    ]


def families_for(component: str | None) -> Sequence[Family]:
    if component is None:
        return FAMILIES
    if component not in COMPONENTS:
        raise WeightloomError(f"{component!r} is not a component. Choose one of {', '.join(COMPONENTS)}.")
    return [family for family in FAMILIES if family.kind == COMPONENTS[component]]


def merged_with(checkpoint: Checkpoint, loras: Loras, report: Report) -> Checkpoint:
    """Merge LoRAs into the only model of a job, where one that changes nothing is an error."""
    if not loras:
        return checkpoint
    from ..lora.apply import with_loras

    return with_loras(checkpoint, as_loras(loras), report, alone=True)


def checked_device(device: str) -> str:
    if device == "cpu":
        return device
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing backend
        raise WeightloomError(
            f"The device {device!r} is not available to torch. Use cpu, or check its name."
        ) from error
    return device


def open_checkpoint(path: Source, *, component: str | None = None, llm_adapter: Source | None = None) -> Checkpoint:
    """Open a file, shard, index, folder or cached repository id, reading only headers.

    A known model comes checked, under its native names with no prefix; `component` picks one out
    of several. Anything else comes under its own names, with `family` None.
    """
    contents = survey(path)
    if not contents.found and component is None:
        return open_as_is(contents)
    return open_model(contents, Report(), families_for(component), llm_adapter=llm_adapter, whole=False)


def convert(
    source: Source,
    out: Source,
    *,
    loras: Loras = (),
    precision: str = "keep",
    layout: str = "native",
    llm_adapter: Source | None = None,
    component: str | None = None,
    prefix: str | None = None,
    keep_layers: str = "",
    convrot: bool = False,
    device: str = "cpu",
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Merge `loras` into `source`, round once to `precision`, and write the verified result to `out`.

    `progress(done, total)` is called with bytes; raising from it cancels and leaves nothing behind.
    """
    options = SaveOptions(Precision(precision, keep_layers, convrot), layout, prefix, checked_device(device))
    loras = as_loras(loras)
    named = [source, llm_adapter, *(lora.source for lora in loras)]
    output, report = Output.at(out, force=force, named=named, folder=layout == "diffusers"), Report()
    checkpoint = open_model(source, report, families_for(component), llm_adapter=llm_adapter)
    with SourceHashes() as hashes:
        hashes.start(files_in(checkpoint.recipe))  # this runs while torch is being imported
        save(merged_with(checkpoint, loras, report), output, options, report, hashes, progress or no_progress)
    return report


def merge(
    a: Source,
    b: Source,
    c: Source | None = None,
    *,
    out: Source,
    method: str = "blend",
    ratio: float = 0.5,
    block_ratios: str = "",
    precision: str = "keep",
    layout: str = "native",
    prefix: str | None = None,
    keep_layers: str = "",
    convrot: bool = False,
    device: str = "cpu",
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a + ratio * (b - a) for `blend`, or a + ratio * (b - c) for `add_difference`."""
    options = SaveOptions(Precision(precision, keep_layers, convrot), layout, prefix, checked_device(device))
    output, report = Output.at(out, force=force, named=[a, b, c], folder=layout == "diffusers"), Report()
    third = None if c is None else open_model(c, report)
    merged = merge_checkpoints(open_model(a, report), open_model(b, report), third, method, ratio, block_ratios, report)
    with SourceHashes() as hashes:
        save(merged, output, options, report, hashes, progress or no_progress)
    return report
