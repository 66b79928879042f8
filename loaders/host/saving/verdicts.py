"""Ask ComfyUI what it makes of a file that has been written, before the file is called verified.

A file that it would misread is still saved, with a warning, since it may be for another program.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...building.opening import names_of, open_model
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.wording import counted, first_few
from ...families.checkpoint import Checkpoint
from ...files.container import open_container
from ...lora.keys import module_name
from ...lora.names import is_text_module
from ...lora_export.plan import NewLoraPlan
from ...recipe.tree import FromFile
from ...sinks.save_job import MISREAD, OWN_SIZE, READ_BACK, VERIFIED
from ..api import host
from ..bake.beyond_weights import saved_sampling
from ..detection import Detected, detect, differing_settings, header_tensors
from ..loading.builders import BUILDERS, DiffusionBuilder, EncoderBuilder, find_builder
from ..lora.spellings import HostPlace, name_table, name_table_of_family
from ..stock_models import (
    Fit,
    encoder_kind,
    fit_of_encoder,
    fit_of_model,
    fit_of_vae,
    fits_of_companions,
    unpacked_tensors,
)

_SIGMA_TOLERANCE = 1e-4
_PREFIX_REMEDY = "For ComfyUI, save it again with no key_prefix."
_LOADER_REMEDY = "It needs the nodes that load its source."


@dataclass(frozen=True)
class ModelCheck:
    """Holds a saved diffusion model against the live one, or with none, against its source."""

    checkpoint: Checkpoint
    patcher: Any
    """None for a file that was converted without being loaded."""
    as_checkpoint: bool
    """Whether Load Checkpoint will open it, and not Load Diffusion Model."""
    has_key_prefix: bool

    def __call__(self, path: Path, report: Report) -> str:
        # The host may misjudge one of our families at a size that it does not expect, so its source is the measure.
        is_live = self.patcher is not None and self.checkpoint.family is None
        source = None if is_live else self._detect(self.checkpoint.weights, self.checkpoint.metadata)
        if is_live:
            config = self.patcher.model.model_config
        elif source:
            config = source.config
        else:
            report.note(f"ComfyUI does not know {self.checkpoint.name} as a diffusion model, so it could not check it.")
            return READ_BACK

        container = open_container(path)
        saved = self._detect(container.weights, container.metadata)
        problem = _other_model(config, saved)
        if saved and not problem and _may_be_sampled_otherwise(config, self.checkpoint):
            sampling = saved_sampling(self.patcher) if is_live else _sampling_of(source)
            problem = _other_sampling(sampling, _sampling_of(saved))
        if not problem:
            return check_model(path, report, as_checkpoint=self.as_checkpoint, is_known=bool(self.checkpoint.family))
        loader = "Load Checkpoint" if self.as_checkpoint else "Load Diffusion Model"
        remedy = _PREFIX_REMEDY if self.has_key_prefix else _LOADER_REMEDY
        report.warn(f"The stock {loader} {problem}. {remedy}")
        return MISREAD

    def _detect(self, weights: Mapping[str, Any], metadata: Mapping[str, str]) -> Detected | None:
        return detect(header_tensors(weights), metadata, as_checkpoint=self.as_checkpoint)


def check_model(path: Path, report: Report, *, as_checkpoint: bool, is_known: bool) -> str:
    """The verdict on a diffusion model's names and shapes. `is_known` says that it is of one of our families."""
    container = open_container(path)
    tensors = unpacked_tensors(container)
    detected = detect(tensors, container.metadata, as_checkpoint=as_checkpoint)
    fits = [fit_of_model(detected) if detected else None]
    if detected and as_checkpoint:
        fits += fits_of_companions(detected.config, tensors, container.metadata)
    return _verdict(
        path, fits, "Load Checkpoint" if as_checkpoint else "Load Diffusion Model", report, is_known=is_known
    )


def check_encoder(path: Path, report: Report, *, is_known: bool) -> str:
    """The same for a text encoder."""
    container = open_container(path)
    # ComfyUI-GGUF renames a GGUF file's tensors before the host sees them.
    fit = None if container.is_gguf else fit_of_encoder(unpacked_tensors(container))
    return _verdict(path, [fit], "Load CLIP", report, is_known=is_known)


def check_vae(path: Path, report: Report, *, is_known: bool) -> str:
    """The same for a VAE. One that we do not know may have names which the host converts."""
    container = open_container(path)
    fit = fit_of_vae(unpacked_tensors(container), container.metadata)
    if fit and fit.missing and not is_known:
        fit = None
    return _verdict(path, [fit], "Load VAE", report, is_known=is_known)


def _verdict(path: Path, fits: Sequence[Fit | None], loader: str, report: Report, *, is_known: bool) -> str:
    """A model that we do not know may well have tensors that are only for training, and so may go unused."""
    for fit in filter(None, fits):
        if fit.missing or fit.misshapen or (fit.unused and is_known):
            ours = _our_loader_for(path) if is_known else None
            if ours and fit.misshapen and len(fits) == 1:
                report.note(f"Like its source, it has a size that the stock {loader} cannot build. {ours} reads it.")
                return OWN_SIZE
            report.warn(f"The stock {loader} {fit.problem()}. {f'{ours} reads it.' if ours else _LOADER_REMEDY}")
            return MISREAD
        if fit.unused:
            report.note(f"The stock {loader} {fit.problem()}.")
    if None in fits:
        report.note("ComfyUI could not build all of it from its header, so it could not check it.")
        return READ_BACK
    return VERIFIED


def _our_loader_for(path: Path) -> str | None:
    """The title of the node of ours that builds this file's model at any size, if there is one."""
    try:
        checkpoint = open_model(FromFile(path, names_of(list(BUILDERS))), Report())
        encoder = find_builder(checkpoint, EncoderBuilder)
        if encoder:
            encoder.choose(checkpoint, "")
    except WeightloomError:
        return None
    can_build = encoder or find_builder(checkpoint, DiffusionBuilder)
    return checkpoint.family_or_generic.remedy.removeprefix("use ") if can_build else None


def _other_model(config: Any, saved: Detected | None) -> str:
    """Say how the host's idea of a file differs from this config. Empty if it does not."""
    kind = type(config).__name__
    if saved is None:
        return f"will not recognise this file as {kind}"
    saved_kind = type(saved.config).__name__
    if saved_kind != kind:
        return f"will take this file for {saved_kind}, not {kind}"
    settings = differing_settings(config, saved.config)
    if settings:
        return f"will build this file's {kind} with another {first_few(settings)}"
    return ""


def _may_be_sampled_otherwise(config: Any, checkpoint: Checkpoint) -> bool:
    """False where the kind of model settles how it is sampled, which spares building it."""
    looks_at_the_file = type(config).model_type is not host("comfy.supported_models_base:BASE").model_type
    return looks_at_the_file or "v_pred" in checkpoint


def _sampling_of(detected: Detected | None) -> Any:
    model = detected.empty_model() if detected else None
    if model is None:
        return None
    return host("comfy.model_base:model_sampling")(model.model_config, model.model_type)


def _other_sampling(sampling: Any, saved: Any) -> str:
    if sampling is None or saved is None:
        return "may not sample this file as the model was"
    prediction = type(sampling).__bases__[-1].__name__.lower()
    saved_prediction = type(saved).__bases__[-1].__name__.lower()
    if prediction != saved_prediction:
        return f"will sample this file as {saved_prediction}, not {prediction}"
    for end in ("sigma_min", "sigma_max"):
        if not torch.isclose(getattr(sampling, end).cpu(), getattr(saved, end), rtol=_SIGMA_TOLERANCE):
            return "will sample this file with another noise schedule"
    return ""


@dataclass(frozen=True)
class EncoderCheck:
    """Holds a saved text encoder against what the host takes its source for."""

    checkpoint: Checkpoint

    def __call__(self, path: Path, report: Report) -> str:
        container = open_container(path)
        if container.is_gguf:
            return check_encoder(path, report, is_known=True)
        prefix = self.checkpoint.family_or_generic.naming.prefix or self.checkpoint.prefix
        kind = encoder_kind(header_tensors({prefix + name: one for name, one in self.checkpoint.weights.items()}))
        saved_kind = encoder_kind(header_tensors(container.weights))
        if kind != saved_kind:
            report.warn(f"The stock Load CLIP will not take this file for the same text encoder. {_PREFIX_REMEDY}")
            return MISREAD
        if kind is None and self.checkpoint.family is None:
            report.note(f"ComfyUI does not know {self.checkpoint.name} by its names, so it could not check it.")
            return READ_BACK
        return check_encoder(path, report, is_known=bool(self.checkpoint.family))


@dataclass(frozen=True)
class LoraCheck:
    """Looks up each module of a new LoRA in the host's tables of names."""

    plan: NewLoraPlan
    model: Any
    """The host's model that it is for, if one is connected."""
    encoders: Any

    def __call__(self, path: Path, report: Report) -> str:
        tables = self._tables()
        modules = {module_name(name) for name in open_container(path).weights}
        places: dict[str, HostPlace] = {}
        for table in tables.values():
            places |= {module: table[module] for module in modules if module in table}
        not_found = sorted(modules.difference(places))
        unchecked = [module for module in not_found if is_text_module(module) not in tables]

        uses = Counter((place.key, place.offset) for place in places.values())
        lost = [module for module in not_found if module not in unchecked]
        lost += [module for module, place in places.items() if uses[place.key, place.offset] > 1]
        lost += self._misplaced(places)
        if lost:
            report.warn(
                f"ComfyUI's own LoRA nodes will not apply {counted(len(set(lost)), 'layer')} of it as they should: "
                f"{first_few(sorted(set(lost)), 3)}. For those nodes, set names to comfyui and connect the base models."
            )
            return MISREAD
        if unchecked:
            report.note(
                f"ComfyUI could not check the names of {counted(len(unchecked), 'layer')}. "
                "For that, connect base_model, and base_clip for a text encoder's."
            )
            return READ_BACK
        return VERIFIED

    def _tables(self) -> dict[bool, Mapping[str, HostPlace]]:
        """The table of each model that the host has or can build, by whether it is a text encoder."""
        tables: dict[bool, Mapping[str, HostPlace]] = {}
        for target in self.plan.targets:
            live = self.encoders if target.text else self.model
            table = name_table(live, text=target.text) if live else name_table_of_family(target)
            if table:
                tables[target.text] = table
        return tables

    def _misplaced(self, places: Mapping[str, HostPlace]) -> list[str]:
        """The modules that the host would put on another layer than ours."""
        nameless = {name for target in self.plan.targets if target.aliases for name in target.shapes}
        misplaced = []
        for change in self.plan.changes:
            ours = change.place
            if ours.module not in places or ours.weight in nameless:
                continue
            layer = ours.weight.removesuffix(".bias").removesuffix(".weight")
            if not f".{places[ours.module].key}".removesuffix(".weight").endswith(f".{layer}"):
                misplaced.append(ours.module)
        return misplaced
