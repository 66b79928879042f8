"""The merge node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from ..loaders.core.report import Report
from ..loaders.host.merging import merge_models
from ..loaders.merge.methods import METHODS
from .common import Node


class WeightloomMerge(Node):
    ID = "WeightloomMerge"
    TITLE = "Merge Models"
    ABOUT = "Merge models of one kind, from any loader, in float32, whatever their precisions, layouts and depths."
    ALIASES = ("merge", "model merge", "blend", "add difference", "block merge", "mix")
    OUTPUTS = (io.Model,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            io.Model.Input("model_a", tooltip="The starting point."),
            io.Model.Input("model_b", tooltip="The model to move towards."),
            io.Combo.Input(
                "method",
                options=list(METHODS),
                tooltip="blend is a + ratio * (b - a). add_difference is a + ratio * (b - c).",
            ),
            io.Float.Input("ratio", default=0.5, min=-10.0, max=10.0, step=0.01, tooltip="0 gives model_a unchanged."),
            io.Model.Input("model_c", optional=True, tooltip="For add_difference: the model that b was trained from."),
            io.String.Input(
                "block_ratios",
                default="",
                optional=True,
                tooltip="Ratios that replace the main one, such as 0-9=0.2, llm_adapter=0, embedders=0.",
            ),
        ]

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        models = inputs["model_a"], inputs["model_b"], inputs.get("model_c")
        return [merge_models(*models, inputs["method"], inputs["ratio"], inputs.get("block_ratios", ""), report)]
