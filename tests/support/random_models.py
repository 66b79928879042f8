"""Random-weight models and LoRAs in the published layouts, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from environment import import_pack
from safetensors.torch import save_file

import_pack()

from weightloom.loaders.families import FAMILIES  # noqa: E402

BY_NAME = {family.name: family for family in FAMILIES}
Tensors = dict[str, torch.Tensor]

_SMALL_ADAPTER = {"adapter_depth": 2, "adapter_width": 32, "adapter_head": 16, "context_width": 32}
_SMALL_BLOCKS = {"width": 256, "mlp_width": 682}
_SMALL_T5 = {"depth": 2, "width": 32, "mlp_width": 48, "heads": 2, "head": 8}
# How each small model differs from the first published one.
SMALL = {
    "anima": {"depth": 2, "width": 64, "head": 32, "mlp_width": 256, "adaln_width": 8, **_SMALL_ADAPTER},
    "anima_llm_adapter": _SMALL_ADAPTER,
    "z_image": {**_SMALL_BLOCKS, "depth": 2, "time_width": 256},
    "ming_image": {**_SMALL_BLOCKS, "depth": 2, "time_width": 256},
    "z_image_control": {**_SMALL_BLOCKS, "depth": 3, "channels": 33, "refiner_control": 1},
    "qwen3": {"depth": 2, "mlp_width": 64, "heads": 2, "kv_heads": 1},
    "t5": _SMALL_T5,
    "umt5": {**_SMALL_T5, "vocabulary": 64},
    "wan2.1_vae": {"width": 8, "encoder": 8},
    "wan2.2_vae": {"width": 8, "encoder": 8},
    "flux_vae": {"width": 32, "encoder": 32},
    "wan_animate_2": {"depth": 2, "width": 128, "mlp_width": 192, "encoder_width": 32},
}
# The smallest Anima that the stock loader builds correctly.
STOCK_ANIMA = {**BY_NAME["anima"].published[0], "depth": 10, "width": 192, "head": 12, "mlp_width": 768}
# The same with an adapter of a third of the size, for the `narrow_adapter` fixture.
NARROW_ANIMA = {**STOCK_ANIMA, "adapter_depth": 1, "adapter_width": 64, "adapter_head": 4}
_POOL = 1_000_003  # a prime, so that no two rows of a large tensor are alike


def shapes_of(family: str, **sizes: int) -> dict[str, tuple[int, ...]]:
    return BY_NAME[family].shapes({**BY_NAME[family].published[0], **SMALL[family], **sizes})


def random_tensor(name: str, shape: tuple[int, ...], generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
    """Scaled so that activations stay near 1. A large tensor repeats its numbers, which is much quicker."""
    count = math.prod(shape)
    values = torch.randn(min(count, _POOL), generator=generator)
    if name.endswith(".bias"):
        values *= 0.05
    elif len(shape) == 1 or name.endswith(".gamma"):
        values = 1 + 0.1 * values
    else:
        values /= math.sqrt(math.prod(shape[1:]))
    return values.to(dtype).repeat(-(-count // len(values)))[:count].reshape(shape)


def random_model(family: str, *, seed: int = 0, dtype: torch.dtype = torch.bfloat16, **sizes: int) -> Tensors:
    """A small model under native names with no prefix."""
    generator = torch.Generator().manual_seed(seed)
    return {name: random_tensor(name, shape, generator, dtype) for name, shape in shapes_of(family, **sizes).items()}


def random_lora(
    shapes: Mapping[str, Iterable[int]], wrapper: str = "lora_unet", *, rank: int = 4, size: float = 0.1, seed: int = 1
) -> Tensors:
    """An sd-scripts LoRA that changes each of these weights by about `size` of its norm."""
    generator = torch.Generator().manual_seed(seed)
    lora = {}
    for name, (rows, columns) in shapes.items():
        module = f"{wrapper}_{name.removesuffix('.weight').replace('.', '_')}"
        lora[f"{module}.lora_down.weight"] = torch.randn(rank, columns, generator=generator) / math.sqrt(columns)
        lora[f"{module}.lora_up.weight"] = torch.randn(rows, rank, generator=generator) * 2 * size / math.sqrt(rank)
        lora[f"{module}.alpha"] = torch.tensor(rank / 2)
    return {name: tensor.to(torch.bfloat16) for name, tensor in lora.items()}


def main_layers(family: str, **sizes: int) -> dict[str, tuple[int, ...]]:
    """The attention and MLP weights, which is what LoRAs are usually trained on."""
    return {name: shape for name, shape in shapes_of(family, **sizes).items() if BY_NAME[family].may_quantise(name)}


def write(path: Path, tensors: Tensors, prefix: str = "", metadata: dict[str, str] | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({prefix + name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path
