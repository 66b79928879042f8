"""Have the host build Anima at the sizes that its tensors have."""

from __future__ import annotations

from typing import Any

import torch

from ....families.anima import ANIMA_ADAPTER
from ....families.base import Sizes
from ...api import host


def unet_config(sizes: Sizes) -> dict[str, Any]:
    """The sizes, under the names of the host's model config."""
    return {
        "num_blocks": sizes["depth"],
        "num_heads": sizes["width"] // sizes["head"],
        "mlp_ratio": (sizes["mlp_width"] + 0.5) / sizes["width"],  # the host truncates the product
        "adaln_lora_dim": sizes["adaln_width"],
        "crossattn_emb_channels": sizes["context_width"],
    }


def resize_adapter(model: Any, config: Any, sizes: Sizes, storage_dtype: torch.dtype) -> None:
    """Give the model an LLM adapter of these sizes. The host's Anima always builds the published one."""
    if all(sizes[name] == size for name, size in ANIMA_ADAPTER.published[0].items()):
        return
    adapter = host("comfy.ldm.anima.model:LLMAdapter")(
        source_dim=sizes["encoder_width"],
        target_dim=sizes["context_width"],
        model_dim=sizes["adapter_width"],
        num_layers=sizes["adapter_depth"],
        num_heads=sizes["adapter_width"] // sizes["adapter_head"],
        dtype=storage_dtype,
        operations=host("comfy.ops:pick_operations")(storage_dtype, model.manual_cast_dtype, model_config=config),
    )
    model.diffusion_model.llm_adapter = adapter.requires_grad_(False).eval()
    host("comfy.model_management:archive_model_dtypes")(model.diffusion_model)
