"""What ComfyUI registers."""

from __future__ import annotations

from contextlib import suppress

from comfy_api.latest import ComfyExtension

from ..loaders.core.errors import WeightloomError
from ..loaders.host.api import host
from . import inspecting, loading, loras, merging, model_card, new_loras, routes, saving
from .common import Node

NODES: list[type[Node]] = [
    loading.WeightloomAnimaLoader,
    loading.WeightloomZImageLoader,
    loading.WeightloomZImageControlLoader,
    loading.WeightloomQwen3Loader,
    loading.WeightloomT5Loader,
    loading.WeightloomVAELoader,
    loras.WeightloomLoras,
    loras.WeightloomLoraStack,
    loras.WeightloomApplyLoras,
    merging.WeightloomMerge,
    merging.WeightloomMergeMany,
    model_card.WeightloomModelCard,
    saving.WeightloomSaveModel,
    saving.WeightloomSaveTextEncoder,
    saving.WeightloomSaveVAE,
    saving.WeightloomSaveCheckpoint,
    saving.WeightloomConvert,
    new_loras.WeightloomSaveLora,
    new_loras.WeightloomExtractLora,
    inspecting.WeightloomInspect,
]


class WeightloomExtension(ComfyExtension):  # type: ignore[misc]
    """Gives ComfyUI the nodes, and adds the routes that their panels ask."""

    async def on_load(self) -> None:
        with suppress(WeightloomError, AttributeError):  # with no server the nodes still work
            routes.add_routes(host("server:PromptServer").instance.routes, NODES)

    async def get_node_list(self) -> list[type[Node]]:
        return list(NODES)
