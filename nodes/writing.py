"""What the nodes that write a file share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..loaders.core.report import Report
from ..loaders.host.graph import upstream_signature
from ..loaders.host.saving.request import SaveRequest, workflow_metadata
from ..loaders.host.saving.saved_files import SavedFiles
from ..loaders.recipe.model_card import THUMBNAIL_FIELD, read_card
from ..loaders.sinks.options import SaveOptions
from .common import Node
from .model_card import Card

_SAVED = SavedFiles()


class Writer(Node):
    """The base of every node that writes a file. A subclass gives `inputs` and `write`."""

    ALWAYS_RUNS = True
    SAVES_A_FILE = True
    HIDDEN = (io.Hidden.unique_id,)

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> Path:
        """Do the save, and return where it went."""
        raise NotImplementedError

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        options = SaveOptions(card=_checked_card(inputs.get("card") or {}), workflow=cls._workflow(inputs))
        graph = upstream_signature(cls.node_id())
        path = cls.write(SaveRequest(inputs["filename_prefix"], options, report), inputs)
        _SAVED.remember(graph, path)
        return []

    @classmethod
    def validate_inputs(cls, filename_prefix: object) -> bool | str:
        return cls.check(filename_prefix=filename_prefix)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        sources = super().fingerprint_inputs(**inputs)
        losses = _SAVED.losses(upstream_signature(cls.node_id()))
        return f"{sources} {losses}"

    @classmethod
    def prefix_input(cls, default: str) -> Any:
        tooltip = "A name, or folder/name, in the output folder. A number is added, so nothing is overwritten."
        tooltip += " %date:yyyy-MM-dd% is today's date."
        return io.String.Input("filename_prefix", default=default, tooltip=tooltip)

    @classmethod
    def workflow_input(cls) -> Any:
        tooltip = "Store this workflow in the file. Turn it off to keep your prompts private."
        return io.Boolean.Input("embed_workflow", default=True, optional=True, tooltip=tooltip)

    @classmethod
    def card_input(cls) -> Any:
        return Card.Input("card", optional=True, tooltip="Your title, name and picture for the file, from Model Card.")

    @classmethod
    def _workflow(cls, inputs: dict[str, Any]) -> dict[str, str]:
        if not inputs.get("embed_workflow", True) or cls.hidden is None:
            return {}
        return workflow_metadata(cls.hidden.prompt, cls.hidden.extra_pnginfo)


def _checked_card(card: dict[str, Any]) -> dict[str, str]:
    """Check a model card again, since any pack can make one. Its thumbnail must be data by now, and never a path."""
    checked = read_card({key: value for key, value in card.items() if "thumbnail" not in key.lower()})
    if str(card.get(THUMBNAIL_FIELD)).startswith("data:"):
        checked[THUMBNAIL_FIELD] = card[THUMBNAIL_FIELD]
    return checked
