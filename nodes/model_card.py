"""The Model Card node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io
from PIL import Image

from ..loaders.core.report import Report
from ..loaders.recipe.model_card import SPEC, THUMBNAIL_FIELD, read_card
from .common import Node

Card = io.Custom("WEIGHTLOOM_CARD")


class WeightloomModelCard(Node):
    ID = "WeightloomModelCard"
    TITLE = "Model Card"
    ABOUT = "Put your title, name, licence and picture into the file that a save node writes."
    ALIASES = ("model card", "metadata", "modelspec", "title", "author", "thumbnail")
    OUTPUTS = (Card,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            io.String.Input("title", default="", tooltip="What your model is called."),
            io.String.Input("author", default="", tooltip="Your name."),
            io.String.Input("description", default="", multiline=True, tooltip="What it is for, and how to use it."),
            io.String.Input("license", default="", tooltip="Your own terms. A save keeps the sources' licences too."),
            io.String.Input(
                "trigger_phrase", default="", tooltip="Words for the prompt. A save adds the sources' to them."
            ),
            io.Image.Input("thumbnail", optional=True, tooltip="A picture for model browsers. It is made small."),
        ]

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        batch = inputs.get("thumbnail")
        if batch is not None:
            pixels = (batch[0].clamp(0, 1) * 255).round().byte()
            inputs["thumbnail"] = Image.fromarray(pixels.squeeze(-1).cpu().numpy())
        model_card = read_card(inputs)
        fields = ", ".join(key.removeprefix(SPEC).replace("_", " ") for key in model_card)
        report.summary = f"Sets {fields or 'nothing'}"
        report.thumbnail = model_card.get(THUMBNAIL_FIELD, "")
        return [model_card]
