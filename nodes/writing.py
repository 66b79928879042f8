"""What the nodes that write a file share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..loaders.core.report import Report
from ..loaders.host.graph import upstream_signature
from ..loaders.host.saving.models import SavedFiles, workflow_metadata
from ..loaders.recipe.model_card import THUMBNAIL_FIELD, read_card
from .common import Node
from .model_card import Card

_SAVED = SavedFiles()


class Writer(Node):
    """A subclass gives `inputs` and `write`."""

    ALWAYS_RUNS = SAVES_A_FILE = True
    HIDDEN = (io.Hidden.unique_id,)

    @classmethod
    def write(cls, report: Report, inputs: dict[str, Any]) -> Path:
        raise NotImplementedError

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        _SAVED.remember(upstream_signature(cls.node_id()), cls.write(report, inputs))
        return []

    @classmethod
    def validate_inputs(cls, filename_prefix: object) -> bool | str:
        return cls.check(filename_prefix=filename_prefix)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return f"{super().fingerprint_inputs(**inputs)} {_SAVED.losses(upstream_signature(cls.node_id()))}"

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
    def card(cls, inputs: dict[str, Any]) -> dict[str, str]:
        card = inputs.get("card") or {}
        # Checked again, since any pack can make one. Its thumbnail is data by now, and never a path.
        thumbnail = {
            key: value for key, value in card.items() if key == THUMBNAIL_FIELD and str(value).startswith("data:")
        }
        return read_card({key: value for key, value in card.items() if "thumbnail" not in key.lower()}) | thumbnail

    @classmethod
    def metadata(cls, inputs: dict[str, Any]) -> dict[str, str]:
        embeds = inputs.get("embed_workflow", True) and cls.hidden is not None
        return workflow_metadata(cls.hidden.prompt, cls.hidden.extra_pnginfo) if embeds else {}
