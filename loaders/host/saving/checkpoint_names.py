"""The names in an all-in-one file of no known family, learnt by watching the host's own functions for saving one.

Those rename, fuse and transpose whole tensors. So they are given tiny ones, whose values tell where they are from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...core.errors import WeightloomError
from ...core.weights import InMemory, Weight
from ...core.wording import first_few
from ...families.arrangement import Joined, put_together
from ...families.checkpoint import Checkpoint
from ...recipe.tree import RENAMED, Opaque
from ..detection import copy_of_config

Tensors = dict[str, torch.Tensor]
_PROBE_SHAPE = (2, 3)
_VALUES_PER_PROBE = 8
_FIRST_VALUE = 1 << 20  # above any value that the host makes up, such as CLIP's positions


def model_prefix(config: Any) -> str:
    """What a checkpoint of this kind has before the names of its diffusion model."""
    (name,) = config.process_unet_state_dict_for_saving({"": torch.zeros(0)})
    return str(name)


def as_in_checkpoint(part: Checkpoint, config: Any, *, is_vae: bool) -> Checkpoint:
    """A text encoder under the host's keys, or a VAE, with the names that it has in a checkpoint of this kind."""
    config = copy_of_config(config)
    rename = config.process_vae_state_dict_for_saving if is_vae else config.process_clip_state_dict_for_saving
    weights = _renamed(part, rename)
    if not any(weight.is_float for weight in weights.values()):
        raise WeightloomError(
            f"{part.name} is not a text encoder that a {type(config).__name__} checkpoint holds. Connect its own."
        )
    recipe = Opaque(RENAMED, part.recipe, list(weights))
    kind = part.family_or_generic.kind
    return Checkpoint(part.name, weights, part.metadata, recipe, loras=part.loras, generic_kind=kind)


def _renamed(part: Checkpoint, rename: Callable[[Tensors], Tensors]) -> dict[str, Weight]:
    keys = list(part)
    probes = {key: _probe(number, len(part.shapes[key])) for number, key in enumerate(keys)}
    arrangement = {}
    made_up = {}
    for name, tensor in rename(dict(probes)).items():
        if not (tensor >= _FIRST_VALUE).any():
            made_up[name] = InMemory(tensor.contiguous())
            continue
        joined = _traced(tensor, keys, probes)
        if joined is None:
            raise WeightloomError(
                f"ComfyUI rearranges {first_few([name])} of {part.name} in a way that Weightloom cannot follow. "
                "Use the stock Save Checkpoint."
            )
        arrangement[name] = joined
    return put_together(part.weights, arrangement) | made_up


def _probe(number: int, dimensions: int) -> torch.Tensor:
    shape = (*_PROBE_SHAPE, *[1] * dimensions)[:dimensions]
    first = _FIRST_VALUE + number * _VALUES_PER_PROBE
    return torch.arange(first, first + torch.Size(shape).numel()).reshape(shape)


def _traced(tensor: torch.Tensor, keys: Sequence[str], probes: Mapping[str, torch.Tensor]) -> Joined | None:
    """Tell how a tensor was made from the probes. None if not by stacking and transposing."""
    numbers = ((tensor.flatten() - _FIRST_VALUE) // _VALUES_PER_PROBE).tolist()
    if min(numbers) < 0 or max(numbers) >= len(keys):
        return None
    pieces = tuple(keys[int(number)] for number in dict.fromkeys(numbers))
    stacked = probes[pieces[0]] if len(pieces) == 1 else torch.cat([probes[key] for key in pieces])
    if torch.equal(tensor, stacked):
        return Joined(pieces)
    if stacked.ndim == 2 and torch.equal(tensor, stacked.T):
        return Joined(pieces, is_transposed=True)
    return None
