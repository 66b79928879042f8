"""The file-to-file jobs of the Python API. The CLI calls these too."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ..building.build import build
from ..building.opening import names_of, open_model
from ..building.unknown import open_as_is
from ..core.errors import WeightloomError
from ..core.report import Report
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
from ..recipe.tree import DEFAULT_DENSITY, FromFile, Merged, Recipe, steps_in, with_loras
from ..sinks.model_file import save_model
from ..sinks.options import ModelFormat, SaveKeywords, SaveOptions
from ..sinks.save_job import start_save

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    """Return Lora objects for whatever a caller gave: one or several Loras, paths, or paths with strengths."""
    given = [loras] if isinstance(loras, str | os.PathLike | Lora) else list(loras)
    check_count(given)
    return tuple(_as_lora(lora) for lora in given)


def _as_lora(lora: LoraLike) -> Lora:
    if isinstance(lora, Lora):
        return lora
    if isinstance(lora, tuple | list):
        return Lora(*lora)
    return Lora(lora)


def families_for(component: str | None) -> tuple[str, ...]:
    """Return the names of the families that a component can be of. No component gives none, which means any."""
    if component is None:
        return ()
    if component not in COMPONENTS:
        raise WeightloomError(f"{component!r} is not a component. Choose one of {', '.join(COMPONENTS)}.")
    kind = COMPONENTS[component]
    known = names_of([family for family in FAMILIES if family.kind == kind])
    return (*known, GENERIC) if kind == "model" else known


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
    fast_fp8: bool = False,
    text_encoder: Source | None = None,
    vae: Source | None = None,
    device: str = "cpu",
    keep_training: bool = False,
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Merge `loras` into `source`, round once to `precision`, and write the verified result to `out`.

    With a `text_encoder` and a `vae` it is an all-in-one checkpoint. `keep_training` keeps what its trainer recorded.
    It also takes `force`, `progress` and `metadata`.
    """
    model_format = ModelFormat(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix)
    options = replace(SaveOptions.from_keywords(device, **save_keywords), keep_training=keep_training)
    loras = as_loras(loras)
    output = _output(out, model_format, options, [source, llm_adapter, text_encoder, vae], loras)
    recipe = with_loras(FromFile(source, families_for(component), llm_adapter), loras)
    if text_encoder is None and vae is None:
        return write_model(recipe, output, model_format, options)
    if text_encoder is None or vae is None:
        raise WeightloomError("An all-in-one checkpoint needs a text encoder and a VAE. Give both, or neither.")
    encoder = with_loras(FromFile(text_encoder, families_for("text_encoder")), loras)
    return write_model(recipe, output, model_format, options, companions=(encoder, FromFile(vae, families_for("vae"))))


def merge(
    a: Source,
    b: Source,
    c: Source | None = None,
    *,
    out: Source,
    method: str = "blend",
    ratio: float = 0.5,
    block_ratios: str = "",
    loras: Loras = (),
    precision: str = "keep",
    layout: str = "native",
    prefix: str | None = None,
    keep_layers: str = "",
    convrot: bool = False,
    fast_fp8: bool = False,
    device: str = "cpu",
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Write a + ratio * (b - a) for `blend`, or a + ratio * (b - c) for `add_difference`, with `loras` on top.

    It also takes `force`, `progress` and `metadata`.
    """
    if method in OF_MANY:
        raise WeightloomError(f"{method} takes weights, not a ratio. Use merge_many for it.")
    model_format = ModelFormat(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix)
    options = SaveOptions.from_keywords(device, **save_keywords)
    loras = as_loras(loras)
    inputs = tuple(FromFile(source) for source in (a, b, c) if source is not None)
    recipe = with_loras(Merged(method, inputs, ratio, block_ratios), loras)
    output = _output(out, model_format, options, [a, b, c], loras)
    return write_model(recipe, output, model_format, options, measure=True)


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
    device: str = "cpu",
    **save_keywords: Unpack[SaveKeywords],
) -> Report:
    """Merge any number of models by `average`, two by `slerp`, or their changes from `base` by `ties` or `dare`.

    It also takes `force`, `progress` and `metadata`.
    """
    if method in BY_RATIO:
        raise WeightloomError(f"{method} takes a ratio, not weights. Use merge for it.")
    model_format = ModelFormat(Precision(precision, keep_layers, convrot, fast_fp8), layout, prefix)
    options = SaveOptions.from_keywords(device, **save_keywords)
    loras = as_loras(loras)
    sources = [models] if isinstance(models, str | os.PathLike) else list(models)
    inputs = tuple(FromFile(source) for source in sources)
    base_model = None if base is None else FromFile(base)
    merged = Merged(method, inputs, 1.0, block_ratios, read_shares(weights), base_model, density, seed)
    recipe = with_loras(merged, loras)
    output = _output(out, model_format, options, [*sources, base], loras)
    return write_model(recipe, output, model_format, options, measure=True)


def _output(
    out: Source, model_format: ModelFormat, options: SaveOptions, models: Sequence[Source | None], loras: Sequence[Lora]
) -> Output:
    named = [*models, *(lora.source for lora in loras)]
    return Output.at(out, force=options.force, named=named, folder=model_format.is_folder, gguf=True)


def write_model(
    recipe: Recipe,
    output: Output,
    model_format: ModelFormat,
    options: SaveOptions,
    companions: Sequence[Recipe] = (),
    *,
    measure: bool = False,
) -> Report:
    """Build a recipe and save the result. `measure` also reports how far a merge is from each of its inputs."""
    other = OtherModel.SAME_REPORT if companions else OtherModel.ABSENT
    with start_save(output, options) as job:
        _start_hashing(recipe, job.hashes)
        model = build(recipe, job.report, other=other, measure=measure)
        built_companions = [build(companion, job.report, other=other) for companion in companions]
        save_model(job, model, model_format, built_companions)
    return job.report


def _start_hashing(recipe: Recipe, hashes: SourceHashes) -> None:
    """Hash a recipe's model files in the background, while torch is being imported and the LoRAs are being matched."""
    for step in steps_in(recipe):
        if not isinstance(step, FromFile):
            continue
        with suppress(WeightloomError):  # building says what is wrong
            path = locate(step.source)
            if not path.is_dir():
                hashes.start(files_behind(path))
