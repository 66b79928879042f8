"""Sample with regions in this process, and get the same from the stock hooks or from one model for each region."""

from typing import NamedTuple

import torch

from support.loras import stack_of

_SIXTHS = {"left half": (0, 3), "right half": (3, 6), "left third": (0, 2), "middle third": (2, 4)}


class Graph(NamedTuple):
    """What goes into a sampler."""

    model: object
    positive: list
    negative: list


class Part(NamedTuple):
    """A model, where it draws, and its prompt if it has its own."""

    model: object
    mask: torch.Tensor
    positive: list | None = None


class Scene:
    """Fixed noise and prompts for one model."""

    def __init__(self, host, model, size=48, *, tokens=6, foreign=None, steps=2, cfg=2.0):
        self.host, self.steps, self.cfg = host, steps, cfg
        self.noise, self._prompt = host.noise_and_prompt(model, size, tokens, foreign)
        self.plain = Graph(model, self.prompt(0), self.prompt(1))

    def prompt(self, seed):
        states, extra = self._prompt[0]
        return [[torch.randn(states.shape, generator=torch.Generator().manual_seed(seed)), extra]]

    def mask(self, place):
        """At the latent's size."""
        mask = torch.zeros(1, *self.noise.shape[-2:])
        left, right = (edge * mask.shape[-1] // 6 for edge in _SIXTHS[place])
        mask[..., left:right] = 1
        return mask

    def region(self, graph, where, *rows, feather=0.0, **inputs):
        """`where` is a place or a mask."""
        inputs |= {"place": where} if isinstance(where, str) else {"place": "top half", "mask": where}
        stack = stack_of(self.host, *rows)
        *outputs, self.used_mask = self.host.ours(
            "Region", **graph._asdict(), lora_stack=stack, feather=feather, **inputs
        )
        return Graph(*outputs)

    def with_hooks(self, rows_by_place, prompts=None):
        """The same with the stock nodes. A key may be a mask too."""
        model, *whole = self.plain
        pair = [[], []]
        for number, (where, rows) in enumerate(rows_by_place.items()):
            hooks = None
            for row in rows:
                inputs = {"lora_name": row["name"], "strength_model": row.get("strength", 1.0), "prev_hooks": hooks}
                hooks = self.host.stock("CreateHookLoraModelOnly", **inputs)
            pair = self.host.stock(
                "PairConditioningSetPropertiesAndCombine",
                **{"positive": pair[0], "positive_NEW": prompts[number] if prompts else whole[0]},
                **{"negative": pair[1], "negative_NEW": whole[1], "strength": 1.0, "set_cond_area": "default"},
                mask=self.mask(where) if isinstance(where, str) else where,
                hooks=hooks,
            )
        defaults = {"positive_DEFAULT": whole[0], "negative_DEFAULT": whole[1]}
        return Graph(
            model, *self.host.stock("PairConditioningSetDefaultCombine", positive=pair[0], negative=pair[1], **defaults)
        )

    def sample(self, graph, *, steps=None, on_step=None):
        """What the stock sampler makes of the noise, less the noise."""
        import comfy.sample

        settings = (steps or self.steps, self.cfg, "euler", "simple", *graph[1:], torch.zeros_like(self.noise))
        samples = comfy.sample.sample(graph.model, self.noise, *settings, callback=on_step, disable_pbar=True, seed=0)
        return graph.model.model.process_latent_in(samples).float().cpu() - self.noise

    def by_hand(self, *parts_by_step):
        """Each step is taken by each part's model alone, and the results are averaged by the masks.

        The plain model has what the masks leave. The last list of parts serves the remaining steps too.
        """
        import comfy.sample

        base, positive, negative = self.plain
        latent = torch.zeros_like(self.noise)
        for step in range(self.steps):
            parts = parts_by_step[min(step, len(parts_by_step) - 1)]
            rest = Part(base, (1 - sum(part.mask for part in parts)).relu())
            total = weights = 0
            for model, mask, own in (part for part in (*parts, rest) if part.mask.any()):
                settings = (self.steps, self.cfg, "euler", "simple", own or positive, negative, latent)
                only = {"start_step": step, "last_step": step + 1, "disable_pbar": True, "seed": 0}
                total += mask * comfy.sample.sample(model, self.noise * (step == 0), *settings, **only).cpu()
                weights += mask
            latent = total / weights
        return base.model.process_latent_in(latent).float().cpu() - self.noise
