"""The file-to-file jobs of the Python API. The CLI calls these too."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from ..building.build import build
from ..building.opening import names_of, open_model
from ..building.unknown import open_as_is
from ..core.errors import WeightloomError
from ..core.report import Progress, Report, no_progress
from ..families import FAMILIES
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC
from ..families.survey import survey
from ..files.hashes import SourceHashes
from ..files.output import Output
from ..files.sources import Source, files_behind, locate
from ..quant.precision import Precision
from ..recipe.lora import Lora, check_count
from ..recipe.tree import FromFile, Merged, Recipe, base_of, with_loras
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


def as_loras(loras: Loras) -> tuple[Lora, ...]:
    listed = [loras] if isinstance(loras, str | os.PathLike | Lora) else list(loras)
    check_count(listed)
    return tuple(
        lora if isinstance(lora, Lora) else Lora(*lora) if isinstance(lora, tuple | list) else Lora(lora)
        for lora in listed
    )


def families_for(component: str | None) -> tuple[str, ...]:
    if component is None:
        return ()
    if component not in COMPONENTS:
        raise WeightloomError(f"{component!r} is not a component. Choose one of {', '.join(COMPONENTS)}.")
    known = names_of([family for family in FAMILIES if family.kind == COMPONENTS[component]])
    return (*known, GENERIC) if COMPONENTS[component] == "model" else known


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
    return open_model(FromFile(path, families_for(component), llm_adapter), Report(), contents, whole=False)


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
    fast_fp8: bool = False,
) -> Report:
    """Merge `loras` into `source`, round once to `precision`, and write the verified result to `out`.

    `progress(done, total)` is called with bytes; raising from it cancels and leaves nothing behind.
    """
    options = SaveOptions(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix, checked_device(device))
    loras = as_loras(loras)
    named = [source, llm_adapter, *(lora.source for lora in loras)]
    output = Output.at(out, force=force, named=named, folder=layout == "diffusers", gguf=True)
    recipe = with_loras(FromFile(source, families_for(component), llm_adapter), loras)
    return write(recipe, output, options, progress)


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
    fast_fp8: bool = False,
) -> Report:
    """Write a + ratio * (b - a) for `blend`, or a + ratio * (b - c) for `add_difference`."""
    options = SaveOptions(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix, checked_device(device))
    output = Output.at(out, force=force, named=[a, b, c], folder=layout == "diffusers", gguf=True)
    inputs = tuple(FromFile(source) for source in (a, b, c) if source is not None)
    return write(Merged(method, inputs, ratio, block_ratios), output, options, progress)


def write(recipe: Recipe, output: Output, options: SaveOptions, progress: Progress | None = None) -> Report:
    report = Report()
    with SourceHashes() as hashes:
        # Hashing runs while torch is being imported and the LoRAs are being matched.
        if isinstance(base := base_of(recipe), FromFile):
            with suppress(WeightloomError):  # building says what is wrong
                if not (path := locate(base.source)).is_dir():
                    hashes.start(files_behind(path))
        save(build(recipe, report), output, options, report, hashes, progress or no_progress)
    return report
