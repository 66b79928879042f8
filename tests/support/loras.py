"""Stacks and LoRA files for the tests that sample in this process."""

import json

import torch

from support.random_models import random_model


def stack_of(host, *rows):
    return host.ours("Loras", loras=json.dumps(rows))[0]


def apply(host, model, *rows, **inputs):
    return host.ours("ApplyLoras", model=model, lora_stack=stack_of(host, *rows), **inputs)[0]


def everywhere(host, family, **sizes):
    """A LoRA with a diff for every weight: norms, biases, pad tokens and Anima's adapter too."""
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, weight in random_model(family, **sizes).items():
        module = name.removesuffix(".weight").removesuffix(".bias")
        role = "diff_b" if name.endswith(".bias") else "diff"
        if "llm_adapter.embed" not in name:
            size = float(weight.float().square().mean().sqrt()) / 5
            tensors[f"diffusion_model.{module}.{role}"] = torch.randn(weight.shape, generator=generator) * size
    return host.put("loras", "everywhere", tensors)
