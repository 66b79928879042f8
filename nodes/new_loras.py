"""The nodes that write LoRAs."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..loaders.core.errors import WeightloomError
from ..loaders.host.catalog.lora_stack import loras_in
from ..loaders.host.saving.loras import TunedAndBase, save_difference, save_stack
from ..loaders.host.saving.request import SaveRequest
from ..loaders.recipe.lora_export import DEFAULT_RANK, MAX_RANK, NAMES, LoraFormat, read_size
from .common import LoraStack
from .writing import Writer


def _rank_input(default: int, tooltip: str) -> Any:
    return io.Int.Input("rank", default=default, min=0, max=MAX_RANK, tooltip=tooltip)


def _size_input() -> Any:
    tooltip = "Keep the file under this size, and spend it on the layers that change most. 0 is no limit."
    return io.Float.Input(
        "max_size_mb", default=0.0, min=0.0, max=100_000.0, step=1.0, optional=True, advanced=True, tooltip=tooltip
    )


def _diffs_input() -> Any:
    tooltip = "Keep changes to norms, biases and embedding tables. Turn this off for diffusers, which refuses them."
    return io.Boolean.Input("diffs", default=True, optional=True, advanced=True, tooltip=tooltip)


def _names_input() -> Any:
    tooltip = (
        "Which program the LoRA is for. kohya is for sd-scripts and musubi-tuner. "
        "source keeps the names that your LoRA came with."
    )
    return io.Combo.Input("names", options=list(NAMES), default=NAMES[0], optional=True, advanced=True, tooltip=tooltip)


def _lora_format(inputs: dict[str, Any]) -> LoraFormat:
    return LoraFormat(
        rank=inputs["rank"],
        max_bytes=read_size(f"{inputs.get('max_size_mb', 0)}MB"),
        diffs=inputs.get("diffs", True),
        names=inputs.get("names", NAMES[0]),
    )


class WeightloomSaveLora(Writer):
    ID = "WeightloomSaveLora"
    TITLE = "Save LoRA"
    ABOUT = "Save a stack as one plain LoRA, to use at strength 1. It can fix, combine or shrink LoRAs."
    ALIASES = ("save lora", "merge loras", "combine loras", "resize lora", "shrink lora", "convert lora", "fix lora")

    @classmethod
    def own_inputs(cls) -> list[Any]:
        return [
            LoraStack.Input("lora_stack", tooltip="The LoRAs to combine, with their strengths and block weights."),
            cls.prefix_input("loras/combined"),
            _rank_input(0, "0 loses nothing. Any other rank makes a smaller file that comes as close as it can."),
            io.Model.Input(
                "base_model",
                optional=True,
                tooltip="Needed for DoRA and OFT. The node tells you when else it needs it.",
            ),
            _size_input(),
            cls.card_input(),
            io.Clip.Input("base_clip", optional=True, tooltip="Needed only for a DoRA or OFT of the text encoder."),
            _diffs_input(),
            cls.workflow_input(),
            _names_input(),
        ]

    @classmethod
    def inputs(cls) -> list[Any]:
        return [*super().inputs(), cls.keep_training_input()]

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        loras = loras_in(inputs["lora_stack"], request.report)
        save_stack(request, loras, inputs.get("base_model"), inputs.get("base_clip"), _lora_format(inputs))


class WeightloomExtractLora(Writer):
    ID = "WeightloomExtractLora"
    TITLE = "Extract LoRA"
    ABOUT = "Save the difference between a fine-tune or a merge and its base model as a LoRA."
    ALIASES = ("extract lora", "model difference", "checkpoint to lora", "subtract models")

    @classmethod
    def own_inputs(cls) -> list[Any]:
        return [
            io.Model.Input("model", tooltip="The fine-tune, or whatever the graph built."),
            io.Model.Input("base_model", tooltip="The model that the LoRA will be used on."),
            cls.prefix_input("loras/extracted"),
            _rank_input(
                DEFAULT_RANK, "Higher keeps more, in a larger file. With a size limit, 0 lets that decide alone."
            ),
            _size_input(),
            cls.card_input(),
            io.Clip.Input("clip", optional=True, tooltip="The fine-tune's text encoder, if that was trained too."),
            io.Clip.Input("base_clip", optional=True, tooltip="The text encoder that it was trained from."),
            _diffs_input(),
            cls.workflow_input(),
            _names_input(),
        ]

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        clip = inputs.get("clip")
        base_clip = inputs.get("base_clip")
        if (clip is None) != (base_clip is None):
            raise WeightloomError("Only one of clip and base_clip is connected. Connect both, or neither.")
        models = TunedAndBase(inputs["model"], inputs["base_model"])
        clips = None if clip is None else TunedAndBase(clip, base_clip)
        save_difference(request, models, clips, _lora_format(inputs))
