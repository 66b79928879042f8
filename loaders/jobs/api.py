"""The file-to-file jobs of the Python API. The CLI calls these too."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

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
from ..merge.methods import BY_RATIO, OF_MANY, read_shares
from ..quant.precision import Precision
from ..recipe.lora import Lora, OtherModel, check_count
from ..recipe.model_card import read_card
from ..recipe.tree import DEFAULT_DENSITY, FromFile, Merged, Recipe, steps_in, with_loras
from ..sinks.model_file import SaveOptions, save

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

    from ..core.devices import is_out_of_memory

    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing backend
        if is_out_of_memory(error):  # it is there, and the job will move to the CPU
            return device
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
    metadata: Mapping[str, Any] | None = None,
    text_encoder: Source | None = None,
    vae: Source | None = None,
) -> Report:
    """Merge `loras` into `source`, round once to `precision`, and write the verified result to `out`.

    With a `text_encoder` and a `vae` it is an all-in-one checkpoint.
    `progress(done, total)` is called with bytes; raising from it cancels and leaves nothing behind.
    """
    options = _options(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix, device, metadata)
    loras = as_loras(loras)
    output = _output(out, options, force, [source, llm_adapter, text_encoder, vae], loras)
    recipe = with_loras(FromFile(source, families_for(component), llm_adapter), loras)
    if text_encoder is None and vae is None:
        return write(recipe, output, options, progress)
    if text_encoder is None or vae is None:
        raise WeightloomError("An all-in-one checkpoint needs a text encoder and a VAE. Give both, or neither.")
    encoder = with_loras(FromFile(text_encoder, families_for("text_encoder")), loras)
    return write(recipe, output, options, progress, (encoder, FromFile(vae, families_for("vae"))))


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
    metadata: Mapping[str, Any] | None = None,
    loras: Loras = (),
) -> Report:
    """Write a + ratio * (b - a) for `blend`, or a + ratio * (b - c) for `add_difference`, with `loras` on top."""
    if method in OF_MANY:
        raise WeightloomError(f"{method} takes weights, not a ratio. Use merge_many for it.")
    options = _options(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix, device, metadata)
    loras = as_loras(loras)
    inputs = tuple(FromFile(source) for source in (a, b, c) if source is not None)
    recipe = with_loras(Merged(method, inputs, ratio, block_ratios), loras)
    return write(recipe, _output(out, options, force, [a, b, c], loras), options, progress, measure=True)


def merge_many(
    models: Sequence[Source],
    out: Source,
    *,
    method: str = "average",
    weights: Sequence[float] | str = (),
    base: Source | None = None,
    density: float = DEFAULT_DENSITY,
    seed: int = 0,
    block_ratios: str = "",
    loras: Loras = (),
    precision: str = "keep",
    layout: str = "native",
    prefix: str | None = None,
    keep_layers: str = "",
    convrot: bool = False,
    fast_fp8: bool = False,
    metadata: Mapping[str, Any] | None = None,
    device: str = "cpu",
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Merge any number of models by `average`, two by `slerp`, or their changes from `base` by `ties` or `dare`."""
    if method in BY_RATIO:
        raise WeightloomError(f"{method} takes a ratio, not weights. Use merge for it.")
    options = _options(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix, device, metadata)
    loras, models = as_loras(loras), [models] if isinstance(models, str | os.PathLike) else list(models)
    inputs, against = tuple(map(FromFile, models)), None if base is None else FromFile(base)
    recipe = with_loras(Merged(method, inputs, 1.0, block_ratios, read_shares(weights), against, density, seed), loras)
    return write(recipe, _output(out, options, force, [*models, base], loras), options, progress, measure=True)


def _options(
    precision: Precision, layout: str, prefix: str | None, device: str, metadata: Mapping[str, Any] | None
) -> SaveOptions:
    return SaveOptions(precision, layout, prefix, checked_device(device), card=read_card(metadata))


def _output(
    out: Source, options: SaveOptions, force: bool, models: Sequence[Source | None], loras: Sequence[Lora]
) -> Output:
    named = [*models, *(lora.source for lora in loras)]
    return Output.at(out, force=force, named=named, folder=options.layout == "diffusers", gguf=True)


def write(
    recipe: Recipe,
    output: Output,
    options: SaveOptions,
    progress: Progress | None = None,
    companions: Sequence[Recipe] = (),
    *,
    measure: bool = False,
) -> Report:
    report = Report()
    other = OtherModel.SAME_REPORT if companions else OtherModel.ABSENT
    with SourceHashes() as hashes:
        # Hashing runs while torch is being imported and the LoRAs are being matched.
        for step in steps_in(recipe):
            with suppress(WeightloomError):  # building says what is wrong
                if isinstance(step, FromFile) and not (path := locate(step.source)).is_dir():
                    hashes.start(files_behind(path))
        model, *others = (build(one, report, other=other, measure=measure) for one in (recipe, *companions))
        save(model, output, options, report, hashes, progress or no_progress, others)
    return report
