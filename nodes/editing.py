"""The Edit File node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..loaders.host.saving.models import edit_file
from ..loaders.host.saving.request import SaveRequest
from .writing import Writer


class WeightloomEditFile(Writer):
    ID = "WeightloomEditFile"
    TITLE = "Edit File"
    ABOUT = "Save a copy of a model or LoRA with another title or other trigger words, or without what is private."
    ALIASES = ("edit metadata", "trigger words", "rename", "remove workflow", "strip metadata", "title", "thumbnail")
    FILES = {"file_name": "anything"}

    @classmethod
    def own_inputs(cls) -> list[Any]:
        return [
            cls.file_input("file_name", "Any model or LoRA that is one file. It is left as it is."),
            cls.prefix_input("edited"),
            cls.card_input(),
            io.Boolean.Input(
                "remove_workflow",
                default=False,
                optional=True,
                tooltip="Take out the workflow and the prompts that were stored in the file.",
            ),
        ]

    @classmethod
    def inputs(cls) -> list[Any]:
        tooltip = "Take out what the trainer recorded: your folders, captions and settings. The LoRA works as before."
        remove_training = io.Boolean.Input("remove_training", default=False, optional=True, tooltip=tooltip)
        tooltip = "Take out the names and hashes of the files that it was made from. Their licences and credits stay."
        remove_recipe = io.Boolean.Input("remove_recipe", default=False, optional=True, tooltip=tooltip)
        return [*super().inputs(), remove_training, remove_recipe]

    @classmethod
    def validate_inputs(cls, filename_prefix: object, save_when: object = None, file_name: object = None) -> bool | str:
        return cls.check(file_name=file_name, filename_prefix=filename_prefix, save_when=save_when)

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        removals = [name for name in ("workflow", "training", "recipe") if inputs.get(f"remove_{name}")]
        edit_file(request, cls.path("file_name", inputs), inputs["file_name"], removals)
