"""Choose a dialect for each model that a new LoRA changes, from the names that the user asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.encoder_names import ENCODERS_IN_DIFFUSERS, cut_key, encoders_of, trainers_numbers
from ..families.layout import NATIVE
from ..lora.conventions import DIFFUSION_MODEL, FIRST_ENCODER, IN_DIFFUSERS, UNETS, LayerNames, is_sdxl, layer_names_of
from ..lora.names import Target
from ..lora.plan import LoraPlan
from . import dialects
from .dialects import KOHYA, PEFT, Dialect
from .module_name import cut_up


@dataclass(frozen=True)
class Changed:
    """One of the models that a new LoRA changes."""

    target: Target
    plans: Sequence[LoraPlan] = ()
    """The LoRAs that land on it. An extraction has none."""

    @property
    def is_nameless(self) -> bool:
        """Whether only the LoRAs' names for its layers are known. Its weights are then called PART.LAYER.weight."""
        return bool(self.target.aliases)

    @property
    def has_parts(self) -> bool:
        """Whether its names say which part of a pipeline each layer is in, as an unknown model's encoders' do."""
        return self.is_nameless or (self.target.family.is_generic and self.target.family.kind == "text_encoder")

    def part_and_layer(self, name: str) -> tuple[str, str]:
        """Cut up the name of a layer of a model that `has_parts`. The part is empty if trainers have no word for it."""
        if self.is_nameless:
            part, _, layer = name.partition(".")
            return part, layer
        encoder, layer = cut_key(name)
        if not layer:
            return "", f"text_encoders.{name}"
        return self._encoder_numbers[encoder][0], layer

    @cached_property
    def _encoder_numbers(self) -> dict[str, list[str]]:
        return trainers_numbers(self.target.shapes)

    @property
    def modules(self) -> list[str]:
        return [module for plan in self.plans for module in plan.modules]


class Naming(NamedTuple):
    names: str
    """The one of NAMES that the new LoRA really has."""
    dialects: list[Dialect]
    """One for each changed model."""


def choose_naming(names: str, models: Sequence[Changed], report: Report) -> Naming:
    """Name the changes to these models, the diffusion model first. The report says if other names had to be taken."""
    chooser = _Chooser(models, report)
    naming = chooser.choose(names)
    if names == "diffusers" and chooser.layer_names in UNETS:
        # diffusers gives every attention layer of a UNet the commonest alpha. With no alphas, each has its rank.
        return Naming(naming.names, [_without_alpha(dialect) for dialect in naming.dialects])
    return naming


def _without_alpha(dialect: Dialect) -> Dialect:
    return Dialect(dialect.pieces, dialect.suffixes._replace(alpha=""))


@dataclass
class _Chooser:
    models: Sequence[Changed]
    report: Report

    @property
    def main(self) -> Changed:
        return self.models[0]

    @cached_property
    def layer_names(self) -> LayerNames | None:
        """How a model of no known family names its layers."""
        if not self.main.target.family.is_generic:
            return None
        return layer_names_of(self.main.target.shapes)

    @cached_property
    def has_lost_its_dots(self) -> bool:
        """Whether some layers are known only by underscored names."""
        return any(model.is_nameless and dialects.is_underscored(model.modules) for model in self.models)

    def choose(self, names: str) -> Naming:
        if names == "comfyui" and self.main.is_nameless and not self.main.target.text:
            self.report.note("With no base model, its layers keep the names that they came with.")
            names = "source"
        if names == "diffusers":
            names = self._what_diffusers_converts()
        if names == "source":
            own_dialects = self._own_dialects()
            if own_dialects:
                return Naming(names, own_dialects)
            names = self._nearest_to_sources()
        if names == "kohya":
            self._check_layers_for_kohya()
        dialect_for = {"comfyui": self._for_comfyui, "kohya": self._for_kohya, "diffusers": self._for_diffusers}[names]
        return Naming(names, [dialect_for(model) for model in self.models])

    def _what_diffusers_converts(self) -> str:
        """The names to give diffusers. We lack its names for other models' layers, but it converts the trainers'."""
        if self.main.is_nameless and dialects.is_underscored(self.main.modules):
            self.report.note("It keeps the trainer's names, which diffusers converts as it loads them.")
            return "source"
        if self.layer_names in (LayerNames.UNET, LayerNames.FLUX) or self.has_lost_its_dots:
            self.report.note("For this model it has kohya's names, which diffusers converts as it loads them.")
            return "kohya"
        return "diffusers"

    def _own_dialects(self) -> list[Dialect] | None:
        """The inputs' own dialect for each model. None if there are no inputs, or if they have none in common."""
        own_dialects = []
        for model in self.models:
            if not model.plans or not dialects.are_named_alike(model.plans):
                return None
            dialect = dialects.as_in_sources(model.plans, model.target.family, dialects.suffixes_of(model.plans[0]))
            if dialect is None:
                return None
            own_dialects.append(dialect)
        return own_dialects

    def _nearest_to_sources(self) -> str:
        """The names that are most like the first input's."""
        if not self.main.plans:
            self.report.note("An extraction has no names to keep, so it has ComfyUI's.")
            return "comfyui"
        first_modules = self.main.plans[0].modules
        wrappers = {cut_up(module).wrapper for module in first_modules}
        names = "comfyui"
        if self.has_lost_its_dots or dialects.is_underscored(first_modules):
            names = "kohya"
        elif wrappers & {"transformer.", "unet."}:
            names = self._what_diffusers_converts()
        self.report.note(f"The names that its layers came with do not go together, so it has {names} names.")
        return names

    def _check_layers_for_kohya(self) -> None:
        """Refuse, or warn of, a model whose layers are not named as in the trainer."""
        remedy = "Choose the names source, or connect base_model in ComfyUI, which knows both."
        if self.layer_names is LayerNames.FLUX_IN_DIFFUSERS:
            raise WeightloomError(
                f"These layers have diffusers' names, and no program reads those with kohya's prefix. {remedy}"
            )
        is_xl = is_sdxl(self.main.target.shapes)
        if self.layer_names is LayerNames.UNET_IN_DIFFUSERS and is_xl:
            self.report.warn(f"sd-scripts has other names for SDXL's layers, so it will not apply them. {remedy}")
        if self.layer_names is LayerNames.UNET and not is_xl and not self.main.is_nameless:
            self.report.warn(
                "sd-scripts has diffusers' names for the layers of Stable Diffusion 1 and 2, so it will not apply "
                "these. ComfyUI and diffusers will. For a LoRA that it trained, choose the names source."
            )

    def _for_comfyui(self, model: Changed) -> Dialect:
        target = model.target
        if not model.is_nameless:
            return dialects.for_comfyui(target.family, target.shapes)
        if not target.text:
            return self._dotted(model, "diffusion_model.")
        dialect = dialects.as_in_sources(model.plans, target.family, PEFT)
        assert dialect, "an inferred model's weights are never cut up"
        return dialect

    def _for_diffusers(self, model: Changed) -> Dialect:
        family = model.target.family
        if family.lora.diffusers_prefix:
            return dialects.for_diffusers(family, family.lora.diffusers_prefix)
        if not family.is_generic:
            return self._for_comfyui(model)
        prefix = "diffusion_model."
        if self.layer_names is LayerNames.UNET_IN_DIFFUSERS:
            prefix = "unet."
        elif self.layer_names in IN_DIFFUSERS:
            prefix = "transformer."
        if model.has_parts:
            return self._dotted(model, prefix)
        return dialects.for_diffusers(family, prefix)

    def _dotted(self, model: Changed, model_prefix: str) -> Dialect:
        prefixes = {part: f"{name}." for part, name in ENCODERS_IN_DIFFUSERS.items()}
        prefixes[DIFFUSION_MODEL] = model_prefix

        def module_for(name: str) -> str:
            part, layer = model.part_and_layer(name)
            return prefixes.get(part, "") + layer

        return dialects.in_layout(model.target.family, NATIVE, module_for, PEFT)

    def _for_kohya(self, model: Changed) -> Dialect:
        family = model.target.family
        if not model.has_parts:
            return dialects.for_kohya(family, family.lora.kohya_prefix)
        has_one_encoder = self._has_one_encoder()

        def module_for(name: str) -> str:
            part, layer = model.part_and_layer(name)
            if not part:
                return layer
            if part == FIRST_ENCODER and has_one_encoder:
                part = "te"
            return f"lora_{part}_{layer.replace('.', '_')}"

        return dialects.in_layout(family, NATIVE, module_for, KOHYA)

    def _has_one_encoder(self) -> bool:
        """Whether kohya gives this model's text encoder no number, as for Stable Diffusion 1 and 2."""
        names = [cut_up(module) for model in self.models for module in model.modules]
        is_numbered = any(name.wrapper == "lora_te1_" or name.part in ("te2", "te3") for name in names)
        has_several = any(len(encoders_of(model.target.shapes)) > 1 for model in self.models if model.target.text)
        return not (
            is_numbered or has_several or self.layer_names is LayerNames.FLUX or is_sdxl(self.main.target.shapes)
        )
