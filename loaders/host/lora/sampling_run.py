"""One run of a sampler. It has the patches that may be runtime LoRAs act as those, and decides which act in each call.

To every other node a LoRA is an ordinary patch. A wrapper around sampling takes those patches out before the host loads
the model, and puts them back when the run ends.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...core.wording import counted, first_few
from ..api import host
from ..execution import warn_in_browser
from ..patcher.patches import LoraChange, Region, Scope
from .acted import note_steps
from .model_loras import ModelLoras
from .region_prompts import REGION, prepare_regions
from .runtime_patches import remedy_for, runtime_patches_out
from .step_ranges import Schedule

SAMPLING_KEY = "weightloom"
"""What our wrappers and injections are filed under in a patcher."""


def sample_with_runtime_loras(patcher: Any) -> None:
    """Have the host tell us when a sampler is given this patcher, or a clone of it."""
    sampling = host("comfy.patcher_extension:WrappersMP").OUTER_SAMPLE
    if not patcher.get_wrappers(sampling, SAMPLING_KEY):
        patcher.add_wrapper_with_key(sampling, SAMPLING_KEY, _sample)


def _sample(sample: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    levels = sigmas.tolist()
    run = SamplingRun(Schedule(levels, adds_noise=bool(noise.any()), sigma=levels[0]))
    with run.opened(sample.class_obj, noise):
        result = sample(noise, latent, sampler, sigmas, *args, **kwargs)
        if len(levels) > 1:  # one noise level means no step
            run.report()
    return result


class SamplingRun:
    """Follows a guider's steps, for each of its models. Some guiders have two."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._models: list[_SampledModel] = []

    @contextmanager
    def opened(self, guider: Any, noise: torch.Tensor) -> Iterator[None]:
        patcher_class = host("comfy.model_patcher:ModelPatcher")
        others = [value for value in vars(guider).values() if isinstance(value, patcher_class)]
        with ExitStack() as until_the_end:
            taken = {
                patcher: until_the_end.enter_context(runtime_patches_out(patcher))
                for patcher in dict.fromkeys([guider.model_patcher, *others])
            }
            drawn = prepare_regions(guider.conds, [_regions_of(by_key) for by_key in taken.values()], noise)
            for patcher, by_key in taken.items():
                if by_key:
                    self._models.append(_SampledModel(patcher, by_key, self._schedule, drawn))
                    until_the_end.callback(self._models[-1].close)
            if self._models:
                self._add_wrappers(guider.model_options)
            yield

    def _add_wrappers(self, model_options: dict[str, Any]) -> None:
        """Add them to the guider's options, which are this run's own copy. They go first, ahead of any cache."""
        kinds = host("comfy.patcher_extension:WrappersMP")
        wrappers = model_options["transformer_options"]["wrappers"]
        for kind, wrapper in (
            (kinds.PREDICT_NOISE, self._predict_noise),
            (kinds.CALC_COND_BATCH, self._calc_cond_batch),  # for a sampler that goes around the guider
            (kinds.APPLY_MODEL, self._apply_model),
        ):
            wrappers[kind] = {SAMPLING_KEY: [wrapper], **wrappers.get(kind, {})}

    def _predict_noise(self, predict: Any, x: Any, sigma: torch.Tensor, options: Any, *args: Any, **kwargs: Any) -> Any:
        self._move_to(sigma, options)
        return predict(x, sigma, options, *args, **kwargs)

    def _calc_cond_batch(
        self, calculate: Any, model: Any, conds: Any, x: Any, sigma: torch.Tensor, options: Any
    ) -> Any:
        self._move_to(sigma, options)
        return calculate(model, conds, x, sigma, options)

    def _apply_model(self, apply: Any, *args: Any, **kwargs: Any) -> Any:
        """One pass. With several GPUs, each copy of the model makes its own, in its own thread."""
        region = kwargs.pop(REGION, None)
        for model in self._models:
            if apply.class_obj in model.copies:
                model.copies[apply.class_obj].enter_region(region)
        return apply(*args, **kwargs)

    def _move_to(self, sigma: torch.Tensor, model_options: dict[str, Any]) -> None:
        self._schedule.move_to(float(sigma.flatten()[0]))
        before = [model.in_step for model in self._models]
        for model in self._models:
            model.follow_schedule()
        cache = model_options.get("transformer_options", {}).get("easycache")
        if cache is not None and before != [model.in_step for model in self._models]:
            cache.reset()
            cache.relative_transformation_rate = None  # reset() leaves 0, at which it would skip every later step

    def report(self) -> None:
        for model in self._models:
            model.report_steps()
            model.warn_of_skipped_layers()


def _regions_of(by_key: Mapping[str, Sequence[LoraChange]]) -> list[Region]:
    regions = dict.fromkeys(change.scope.region for changes in by_key.values() for change in changes)
    return [region for region in regions if region]


class _SampledModel:
    """One of a guider's models. The host makes a copy of it for each further GPU."""

    def __init__(
        self, patcher: Any, by_key: Mapping[str, Sequence[LoraChange]], schedule: Schedule, drawn: Collection[Region]
    ) -> None:
        self._by_key = by_key
        self._changes = [change for changes in by_key.values() for change in changes]
        self._changes = [change for change in self._changes if change.scope.region in (None, *drawn)]
        self._schedule = schedule
        self._to_sigma = patcher.get_model_object("model_sampling").percent_to_sigma
        self._acted_in: dict[Scope, set[int]] = {change.scope: set() for change in self._changes}
        self.copies: dict[Any, ModelLoras] = {}
        self._patchers = {patcher}
        self.in_step = self._scopes_in_step()
        patcher.set_injections(
            SAMPLING_KEY, [host("comfy.patcher_extension:PatcherInjection")(self._bind, self._unbind)]
        )

    def _scopes_in_step(self) -> frozenset[Scope]:
        return frozenset(scope for scope in self._acted_in if self._schedule.is_in(scope.steps, self._to_sigma))

    def _bind(self, patcher: Any) -> None:
        self._patchers.add(patcher)
        if patcher.model not in self.copies:
            self.copies[patcher.model] = ModelLoras(self._by_key)
        self.copies[patcher.model].enter_step(self.in_step)
        self.copies[patcher.model].bind(patcher)

    def _unbind(self, patcher: Any) -> None:
        loras = self.copies.get(patcher.model)
        if loras and loras.patcher is patcher:  # a clone that was never loaded is ejected too, when it is collected
            loras.unbind()

    def close(self) -> None:
        for patcher in self._patchers:
            patcher.remove_injections(SAMPLING_KEY)
        for loras in self.copies.values():
            loras.unbind()

    def follow_schedule(self) -> None:
        self.in_step = self._scopes_in_step()
        for loras in self.copies.values():
            if loras.patcher is not None:
                loras.enter_step(self.in_step)
                for scope in self.in_step:
                    self._acted_in[scope].add(self._schedule.step)

    def report_steps(self) -> None:
        was_run = any(loras.patcher is not None for loras in self.copies.values())
        for name, scope in dict.fromkeys((change.listed_as, change.scope) for change in self._changes):
            steps, cause = sorted(self._acted_in[scope]), ""
            if not was_run:
                cause = "the guider never ran its model. Raise cfg above 1, and give each model a loader of its own."
            elif not steps:
                cause = self._schedule.why_never_in(scope.steps, self._to_sigma)
            if scope.has_range:
                note_steps(name, scope.steps, steps, len(self._schedule.steps), cause)

    def warn_of_skipped_layers(self) -> None:
        """Warn of LoRAs that should have acted, in layers that the host never ran."""
        ran: dict[str, bool] = {}
        for loras in self.copies.values():
            for key, layer in loras.layers.items():
                ran[key] = ran.get(key, False) or layer.has_run
        skipped = {}
        for key in ran:
            changes = [change for change in self._by_key[key] if self._acted_in.get(change.scope)]
            if changes and not ran[key]:
                skipped[key.removesuffix(".weight")] = changes
        if skipped:
            changes = [change for of_layer in skipped.values() for change in of_layer]
            files = first_few(dict.fromkeys(change.update.source for change in changes))
            warn_in_browser(
                f"{files} did nothing in {counted(len(skipped), 'layer')} that ComfyUI did not run in the usual way: "
                f"{first_few(skipped, 2)}. If this workflow uses those layers, {remedy_for(changes)}."
            )
