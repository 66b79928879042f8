"""The factor that a module's change was multiplied by in training. docs/reference.md lists the rules.

It is alpha / rank (Hu et al. 2021, arXiv:2106.09685), or alpha / sqrt(rank) for rsLoRA (Kalajdzievski 2023,
arXiv:2312.03732). Trainers differ in where they record those, and in what they have folded in already.
"""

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
NO_ALPHA_BY_TYPE = "a type that has no alpha, so scale 1"
_FROM_HEADER = "alpha and rank from its header"
_BF16_STEP = 2**-7
_FP16_MAX = 65504


@dataclass(frozen=True)
class Scale:
    factor: float
    """What the change is multiplied by. For a rotation, the limit on its size instead, or 0."""
    origin: str
    """Where the factor came from, in a few words for the report."""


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
        """What alpha was divided by."""
        return math.sqrt(rank) if self.rs_lora else rank


def _positive(value: object) -> float | None:
    """A header's value as a positive number of a sensible size, or None if it is not one."""
    try:
        number = read_number(value)
    except ValueError:
        return None  # such as "Dynamic", after a resize
    return number if 1 / MAX_ALPHA <= number <= MAX_ALPHA else None


def _is_stored_form(stored: float, number: float | None) -> bool:
    """Whether a tensor of 16 bits holds this number, which in fp16 may be as infinity."""
    if number is None:
        return False
    if stored == math.inf:
        return number > _FP16_MAX
    return math.isclose(stored, number, rel_tol=_BF16_STEP)


def _alpha_of(module: Module) -> float | None:
    if "alpha" not in module.tensors:
        return None
    return float(module.tensors["alpha"].read().double())


class Scaling:
    """Works out the scale of each module in one file."""

    def __init__(self, tensors: Tensors, modules: Sequence[Module], config: PeftConfig | None) -> None:
        self._source = tensors.name
        self._modules = modules
        self._config = config
        self._training = _Training.of(tensors.metadata)

    def of(self, module: Module) -> Scale:
        """The scale that a module was trained at."""
        if module.kind in ("diff", "set_weight"):
            return Scale(1.0, NO_ALPHA_BY_TYPE)
        alpha = _alpha_of(module)
        rank = module.rank
        if module.kind == "LoKr" and rank is None and alpha is not None:
            return self._of_full_lokr(alpha)
        if alpha is not None:
            self._check_alpha(module, alpha)
        if module.kind in ROTATIONS:
            return self._of_rotation(module, alpha or 0.0)
        if alpha is None or rank is None:
            return self._without_alpha(module)
        return self._with_alpha(module, alpha or rank, rank)  # trainers read an alpha of 0 as the rank

    def alpha_source(self) -> str:
        """Where the whole file's alpha comes from, in a few words. No tensor is read."""
        if any("alpha" in module.tensors for module in self._modules):
            return ".alpha tensors"
        if self._config:
            return self._config.origin
        if any(self.of(module).origin == _FROM_HEADER for module in self._modules):
            return "its header"
        return "its rank"

    def _check_alpha(self, module: Module, alpha: float) -> None:
        if abs(alpha) <= MAX_ALPHA:
            return
        problem = "NaN or infinity"
        if math.isfinite(alpha):
            problem = f"{alpha:g}, over the limit of {MAX_ALPHA:g},"
        raise WeightloomError(
            f"{self._source} has {problem} in the alpha of {first_few([module.name])}. Export it again."
        )

    def _is_alpha_as_set(self, module: Module, alpha: float, rank: int) -> bool:
        """Whether a module stores the header's own alpha, with nothing folded into it."""
        is_linear_layer = all(len(factor.shape) <= 2 for factor in module.factors.values())  # others have conv_alpha
        return is_linear_layer and rank == self._training.rank and _is_stored_form(alpha, self._training.alpha)

    def _with_alpha(self, module: Module, alpha: float, rank: int) -> Scale:
        """The scale of a module that has an .alpha tensor.

        LyCORIS folds rs_lora into the alpha that it stores, except for GLoRA. Others store the alpha as set.
        """
        if self._training.rs_lora and (module.kind == "GLoRA" or self._is_alpha_as_set(module, alpha, rank)):
            return Scale(alpha / math.sqrt(rank), f"{_FROM_TENSORS}, with its header's rs_lora")
        config = self._config
        if config and any(settings.get("use_rslora") for settings in config.by_component.values()):
            peft = scale_in(config, self._source, module)
            if peft and _is_stored_form(alpha, peft.alpha):
                return Scale(peft.scale, f"alpha from {config.origin}")
        return Scale(alpha / rank, _FROM_TENSORS)

    def _without_alpha(self, module: Module) -> Scale:
        """The scale of a module that has no .alpha tensor: from PEFT's config, or the header, or else 1."""
        if self._config:
            peft = scale_in(self._config, self._source, module)
            if peft:
                return Scale(peft.scale, f"alpha from {self._config.origin}")
        training = self._training
        if training.alpha and training.rank and module.rank == training.rank:
            if not module.peft_names:
                return Scale(training.alpha / training.divisor(training.rank), _FROM_HEADER)
            # Converters to these names fold the alpha into the weights, and keep the header.
            return Scale(1.0, "no alpha stored, so scale 1 (the header's alpha is taken to be in the weights)")
        return Scale(1.0, "no alpha stored, so scale 1")

    def _of_rotation(self, module: Module, alpha: float) -> Scale:
        """The limit on a rotation's size.

        Trainers limit it to alpha for each output. ComfyUI's own trainer, known by its names, has alpha in all.
        """
        limit = max(alpha, 0)
        is_from_comfy = module.name.startswith("diffusion_model.") and self._training.rank is None
        if not is_from_comfy:
            outputs = math.prod(module.tensors["oft_blocks"].shape[-3:-1])
            limit *= outputs
        origin = "limit from its .alpha tensors" if alpha else "no limit"
        return Scale(limit, origin)

    def _of_full_lokr(self, alpha: float) -> Scale:
        """The scale of a LoKr of two full factors. Only the header can show the rank that it was trained with."""
        training = self._training
        if training.rank is None:
            return Scale(1.0, "scale 1 assumed for two full factors, since no header gives the rank")
        if training.alpha and self._stores_own_alpha:
            return Scale(training.alpha / training.divisor(training.rank), _FROM_HEADER)
        if not training.rs_lora:
            return Scale(1.0, "scale 1, as LyCORIS has for two full factors")
        # LyCORIS then stores the rank to the power of 1.5, and trains at its square root.
        is_main_rank = _is_stored_form(alpha, training.rank**1.5) or not 0 < alpha <= MAX_ALPHA
        factor = math.sqrt(training.rank) if is_main_rank else alpha ** (1 / 3)
        return Scale(factor, "scale from its header's rs_lora")

    @cached_property
    def _stores_own_alpha(self) -> bool:
        """Whether every LoKr of two full factors stores the alpha that was set, and not the rank.

        LyCORIS stores the rank as such a module's alpha, whatever was set. AnimaLoraToolkit keeps what was set.
        """
        training = self._training
        alphas = [_alpha_of(module) for module in self._modules if module.kind == "LoKr" and module.rank is None]
        for alpha in alphas:
            if alpha is None:
                continue
            if not _is_stored_form(alpha, training.alpha) or _is_stored_form(alpha, training.rank):
                return False
        return True
