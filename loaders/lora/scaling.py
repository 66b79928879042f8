"""The factor that a module's change was multiplied by in training. docs/loras.md lists the rules."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..core.wording import first_few
from ..files.container import parse_json
from ..files.shards import Tensors
from .file import Module
from .kinds import ROTATIONS
from .peft import MAX_ALPHA, PeftConfig, scale_in

_FROM_TENSORS = "alpha from its .alpha tensors"
_FROM_HEADER = "alpha and rank from its header"
_BF16_STEP = 2**-7


@dataclass(frozen=True)
class Scale:
    factor: float
    """For a rotation, the limit on its size instead, or 0."""
    origin: str
    """A few words for the report."""


@dataclass(frozen=True)
class _Training:
    """The settings that sd-scripts and its relatives, or SimpleTuner, write into a header."""

    rank: float | None
    alpha: float | None
    rs_lora: bool

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> _Training:
        options: dict[str, Any] = {}
        for field in ("lycoris_config", "ss_network_args"):
            with suppress(ValueError):
                options |= parse_json(metadata.get(field, "{}"))
        rank = _positive(metadata.get("ss_network_dim", options.get("linear_dim")))
        alpha = _positive(metadata.get("ss_network_alpha", options.get("linear_alpha")))
        rs_lora = any(str(options.get(key)).lower() in ("true", "1") for key in ("rs_lora", "rslora", "use_rslora"))
        return cls(rank, alpha, rs_lora)

    def divisor(self, rank: float) -> float:
        return math.sqrt(rank) if self.rs_lora else rank


def _positive(value: object) -> float | None:
    try:
        number = read_number(value)
    except ValueError:
        return None  # such as "Dynamic", after a resize
    return number if 1 / MAX_ALPHA <= number <= MAX_ALPHA else None


def _is_stored_form(stored: float, number: float | None) -> bool:
    """Whether a tensor of 16 bits holds this number, which in fp16 may be as infinity."""
    if number is None:
        return False
    return number > 65504 if stored == math.inf else math.isclose(stored, number, rel_tol=_BF16_STEP)


def _alpha_of(module: Module) -> float | None:
    return float(module.tensors["alpha"].read().double()) if "alpha" in module.tensors else None


class Scaling:
    def __init__(self, tensors: Tensors, modules: Sequence[Module], config: PeftConfig | None) -> None:
        self._source, self._modules, self._config = tensors.name, modules, config
        self._training = _Training.of(tensors.metadata)

    def of(self, module: Module) -> Scale:
        if module.kind in ("diff", "set_weight"):
            return Scale(1.0, "a type that has no alpha, so scale 1")
        alpha, rank = _alpha_of(module), module.rank
        if module.kind == "LoKr" and rank is None and alpha is not None:
            return self._of_full_lokr(alpha)
        if alpha is not None and not abs(alpha) <= MAX_ALPHA:
            what = f"{alpha:g}, over the limit of {MAX_ALPHA:g}," if math.isfinite(alpha) else "NaN or infinity"
            raise WeightloomError(
                f"{self._source} has {what} in the alpha of {first_few([module.name])}. Export it again."
            )
        if module.kind in ROTATIONS:
            return self._of_rotation(module, alpha or 0.0)
        if alpha is None or rank is None:
            return self._without_alpha(module)
        return self._with_alpha(module, alpha or rank, rank)  # trainers read an alpha of 0 as the rank

    def alpha_source(self) -> str:
        """For the whole file, without reading a tensor."""
        if any("alpha" in module.tensors for module in self._modules):
            return ".alpha tensors"
        if self._config:
            return self._config.origin
        return "its header" if any(self.of(module).origin == _FROM_HEADER for module in self._modules) else "its rank"

    def _with_alpha(self, module: Module, alpha: float, rank: int) -> Scale:
        """LyCORIS folds rs_lora into the alpha that it stores, except for GLoRA. Others store the alpha as set."""
        training = self._training
        is_linear_layer = all(len(factor.shape) <= 2 for factor in module.factors.values())  # others have conv_alpha
        is_as_set = is_linear_layer and rank == training.rank and _is_stored_form(alpha, training.alpha)
        if training.rs_lora and (module.kind == "GLoRA" or is_as_set):
            return Scale(alpha / math.sqrt(rank), f"{_FROM_TENSORS}, with its header's rs_lora")
        config = self._config
        if config and any(settings.get("use_rslora") for settings in config.by_component.values()):
            peft = scale_in(config, self._source, module)
            if peft and _is_stored_form(alpha, peft.alpha):
                return Scale(peft.scale, f"alpha from {config.origin}")
        return Scale(alpha / rank, _FROM_TENSORS)

    def _without_alpha(self, module: Module) -> Scale:
        if self._config and (peft := scale_in(self._config, self._source, module)):
            return Scale(peft.scale, f"alpha from {self._config.origin}")
        training = self._training
        if training.alpha and training.rank and module.rank == training.rank:
            if not module.peft_names:
                return Scale(training.alpha / training.divisor(training.rank), _FROM_HEADER)
            # Converters to these names fold the alpha into the weights, and keep the header.
            return Scale(1.0, "no alpha stored, so scale 1 (the header's alpha is taken to be in the weights)")
        return Scale(1.0, "no alpha stored, so scale 1")

    def _of_rotation(self, module: Module, alpha: float) -> Scale:
        """Trainers limit a rotation to alpha for each output. ComfyUI's own, known by its names, has alpha in all."""
        outputs = math.prod(module.tensors["oft_blocks"].shape[-3:-1])
        is_comfy = module.name.startswith("diffusion_model.") and self._training.rank is None
        return Scale(
            max(alpha, 0) * (1 if is_comfy else outputs), "limit from its .alpha tensors" if alpha else "no limit"
        )

    def _of_full_lokr(self, alpha: float) -> Scale:
        """Its tensors do not show the rank that it was trained with, so only the header can."""
        training = self._training
        if training.rank is None:
            return Scale(1.0, "scale 1 assumed for two full factors, since no header gives the rank")
        if training.alpha and self._stores_own_alpha:
            return Scale(training.alpha / training.divisor(training.rank), _FROM_HEADER)
        if not training.rs_lora:
            return Scale(1.0, "scale 1, as LyCORIS has for two full factors")
        # LyCORIS then stores the rank to the power of 1.5, and trains at its square root.
        is_main_rank = _is_stored_form(alpha, training.rank**1.5) or not 0 < alpha <= MAX_ALPHA
        return Scale(math.sqrt(training.rank) if is_main_rank else alpha ** (1 / 3), "scale from its header's rs_lora")

    @cached_property
    def _stores_own_alpha(self) -> bool:
        """LyCORIS stores the rank as such a module's alpha, whatever was set. AnimaLoraToolkit keeps what was set."""
        alphas = [_alpha_of(module) for module in self._modules if module.kind == "LoKr" and module.rank is None]
        return all(
            _is_stored_form(alpha, self._training.alpha) and not _is_stored_form(alpha, self._training.rank)
            for alpha in alphas
            if alpha is not None
        )
