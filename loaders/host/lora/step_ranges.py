"""Switch the LoRAs that have a range on and off as a sampler passes through its steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ..api import host
from ..execution import warn_in_browser
from ..patcher.patches import LoraChange, LoraChanges, Ranged, acting, layer_of
from .runtime_lora import CALLBACK_KEY, ranges_in_called_layers, select_ranges

_SIGMA_TOLERANCE = 1e-5
"""A step's sigma is a float32, so one that is meant to lie on the edge of a range may be just beside it."""


@dataclass(frozen=True)
class SampledModel:
    """A model as one sampling run uses it."""

    patcher: Any
    ranged: Sequence[Ranged] = ()
    small_changes: Mapping[str, Sequence[LoraChange]] = field(default_factory=dict)
    """Changes to norms, biases and the like, which take no runtime LoRA. They are made around each step."""


class StepSwitch:
    """For one sampling run. The first model is the guider's own."""

    def __init__(self, guider: Any, models: Sequence[SampledModel], latent_shapes: object) -> None:
        self._guider = guider
        self._models = models
        self._latent_shapes = latent_shapes
        self._sigmas = {ranged: _sigmas_of(ranged, model.patcher) for model in models for ranged in model.ranged}
        self._active: set[Ranged] = set()
        self._acted: set[Ranged] = set()
        self._is_in_step = False
        self._prompt_ranges: set[Ranged] = set()
        """Those on layers that read the prompt once, before the first step, as Anima's adapter does."""
        self._prompt_read_with: set[Ranged] | None = set()
        self._read_prompt: Callable[[], None] = lambda: None

    def install(self) -> None:
        """Add our wrappers to the guider's options, which are this run's own copy."""
        kinds, add = host("comfy.patcher_extension:WrappersMP"), host("comfy.patcher_extension:add_wrapper_with_key")
        wrappers = {
            kinds.SAMPLER_SAMPLE: self._sample,
            kinds.PREDICT_NOISE: self._predict_noise,
            kinds.CALC_COND_BATCH: self._calc_cond_batch,  # for a sampler that goes around the guider
        }
        for kind, wrapper in wrappers.items():
            add(kind, CALLBACK_KEY, wrapper, self._guider.model_options, is_model_options=True)

    def warn_of_unused(self, sigmas: torch.Tensor) -> None:
        """Warn of each range that no step fell inside, unless it belongs to another part of a split run."""
        first, last = float(sigmas[0]), float(sigmas[-1])
        for ranged, (start, end) in self._sigmas.items():
            is_still_to_come = 0 < start <= last * (1 + 2 * _SIGMA_TOLERANCE)
            is_over = ranged.has_acted and first <= end
            if not (ranged in self._acted or is_still_to_come or is_over):
                warn_in_browser(
                    f"{ranged.name} did nothing: it acts {ranged.steps}, and no step of this sampler fell there. "
                    "Widen its range, or use more steps or more denoise."
                )

    def _sample(
        self, sample: Any, guider: Any, sigmas: torch.Tensor, options: Any, callback: Any, noise: Any, *others: Any
    ) -> Any:
        """Called once the host has read the prompt, which it did with no range active."""
        own = self._models[0]
        self._prompt_ranges = ranges_in_called_layers(own.patcher)
        if own.small_changes:  # there is no telling which of those were read
            self._prompt_ranges.update(own.ranged)
            self._prompt_read_with = None
        latent, mask = others[:2]
        details = {"latent_image": latent, "denoise_mask": mask, "seed": options.get("seed")}

        def read_prompt() -> None:
            encode = host("comfy.samplers:encode_model_conds")
            for name, conds in guider.conds.items():  # it changes each list in place
                extra_conds = guider.inner_model.extra_conds
                encode(extra_conds, conds, noise, noise.device, name, latent_shapes=self._latent_shapes, **details)

        self._read_prompt = read_prompt
        return sample(guider, sigmas, options, callback, noise, *others)

    def _predict_noise(self, predict: Any, x: torch.Tensor, sigma: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._step(sigma):
            return predict(x, sigma, *args, **kwargs)

    def _calc_cond_batch(
        self, calculate: Any, model: Any, conds: Any, x: torch.Tensor, sigma: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        with self._step(sigma):
            return calculate(model, conds, x, sigma, *args, **kwargs)

    @contextmanager
    def _step(self, sigma: torch.Tensor) -> Iterator[None]:
        """Have the models act as they should at this noise level."""
        if self._is_in_step:
            yield
            return
        self._select(float(sigma.flatten()[0]))
        self._is_in_step = True
        try:
            with ExitStack() as changed:
                for model in self._models:
                    for key, changes in model.small_changes.items():
                        changed.enter_context(_changed(model.patcher, key, acting(changes, self._active)))
                if self._prompt_read_with != self._active & self._prompt_ranges:
                    self._prompt_read_with = self._active & self._prompt_ranges
                    self._read_prompt()
                yield
        finally:
            self._is_in_step = False

    def _select(self, sigma: float) -> None:
        active = {ranged for ranged, (start, end) in self._sigmas.items() if end < sigma <= start}
        if active == self._active:
            return
        self._active = active
        self._acted |= active
        for ranged in active:
            ranged.has_acted = True
        for model in self._models:
            select_ranges(model.patcher, active)


def _sigmas_of(ranged: Ranged, patcher: Any) -> tuple[float, float]:
    """The sigmas at which a range starts and ends. A step that begins at its end is outside it."""
    to_sigma = patcher.get_model_object("model_sampling").percent_to_sigma
    start, end = ranged.steps
    return (
        float(to_sigma(start)) * (1 + _SIGMA_TOLERANCE) if start > 0 else math.inf,
        float(to_sigma(end)) * (1 + _SIGMA_TOLERANCE) if end < 1 else -math.inf,
    )


@contextmanager
def _changed(patcher: Any, key: str, changes: Sequence[LoraChange]) -> Iterator[None]:
    """Have a layer use a changed copy of a small parameter meanwhile."""
    if not changes:
        yield
        return
    layer, name, change = layer_of(patcher, key), key.rpartition(".")[2], LoraChanges(changes)
    replacement: object
    if hasattr(layer, "_v") and name in ("weight", "bias"):  # under dynamic VRAM it computes with a copy of its own
        name = f"{name}_function"
        replacement = [*getattr(layer, name), change]
    else:
        parameter = getattr(layer, name)
        dtype = parameter.dtype if parameter.element_size() > 1 else patcher.model.get_dtype_inference()
        replacement = torch.nn.Parameter(change.in_float32(parameter).to(dtype), requires_grad=False)
    usual = getattr(layer, name)
    setattr(layer, name, replacement)
    try:
        yield
    finally:
        setattr(layer, name, usual)
