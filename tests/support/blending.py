"""A merge is sampled from a blend made straight in bf16, and may be saved from one made in float32."""

import torch

from weightloom.loaders.core.weights import InMemory
from weightloom.loaders.merge.formulas import blend_in_bf16


def values_that_differ(device):
    """How many of several million differ between the two, on this device."""
    generator, count = torch.Generator().manual_seed(0), 0
    for columns in (1, 7, 2048, 2051):  # a CPU has other code for what is left over from its vectors
        a, b = (torch.randn(2, 500, columns, generator=generator) * torch.logspace(-6, 3, 500)[:, None]).bfloat16()
        for ratio in (-0.3, 0.2, 1 / 3, 0.5, 0.7, 1.0, 1.3):
            straight = torch.empty(a.shape, dtype=torch.bfloat16, device=device)
            blend_in_bf16(InMemory(a), InMemory(b), ratio)(straight, 0)
            rounded = a.to(device).float().lerp_(b.to(device).float(), ratio).bfloat16()
            count += int((straight != rounded).sum())
    return count
