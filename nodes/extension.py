"""What ComfyUI registers."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension

from ..loaders.host.api import running_server
from ..loaders.host.compare.steps import add_drawing_nodes
from ..loaders.host.graph import note_queueing
from . import comparing, editing, inspecting, loading, loras, merging, model_card, new_loras, regions, routes, saving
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
    regions.WeightloomRegion,
    merging.WeightloomMerge,
    merging.WeightloomMergeMany,
    comparing.WeightloomCompare,
    model_card.WeightloomModelCard,
    saving.WeightloomSaveModel,
    saving.WeightloomSaveTextEncoder,
    saving.WeightloomSaveVAE,
    saving.WeightloomSaveCheckpoint,
    saving.WeightloomConvert,
    new_loras.WeightloomSaveLora,
    new_loras.WeightloomExtractLora,
    editing.WeightloomEditFile,
    inspecting.WeightloomInspect,
]


class WeightloomExtension(ComfyExtension):  # type: ignore[misc]
    """Gives ComfyUI the nodes, and adds the routes that their panels ask."""

    async def on_load(self) -> None:
        server = running_server()
        if server is not None:  # the nodes work without one
            routes.add_routes(server.routes, NODES)
            server.add_on_prompt_handler(note_queueing)
            server.add_on_prompt_handler(add_drawing_nodes)

    async def get_node_list(self) -> list[type[Node]]:
        return list(NODES)
