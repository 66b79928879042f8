"""The nodes that write models."""

from __future__ import annotations

from typing import Any, ClassVar

from comfy_api.latest import io

from ..loaders.families.base import Kind
from ..loaders.host.catalog.lora_stack import loras_in
from ..loaders.host.saving.models import convert_file, save_checkpoint, save_live
from ..loaders.host.saving.request import SaveRequest
from ..loaders.recipe.tree import FromFile, with_loras
from ..loaders.sinks.options import LAYOUTS, ModelFormat
from .common import (
    adapter_input,
    allow_unmatched_input,
    chosen_precision,
    fast_fp8_input,
    lora_stack_input,
    precision_input,
    quantising_inputs,
    vae_precision_input,
)
from .writing import Writer


class _ModelWriter(Writer):
    """The base of the nodes that write a model, with the inputs that choose its format."""

    @classmethod
    def precision_input(cls) -> Any:
        return precision_input(saves=True)

    @classmethod
    def file_inputs(cls, default_prefix: str) -> list[Any]:
        return [
            cls.prefix_input(default_prefix),
            cls.precision_input(),
            io.Combo.Input(
                "layout",
                options=list(LAYOUTS),
                advanced=True,
                tooltip="native is one file, for ComfyUI. diffusers is a folder, for Python programs.",
            ),
        ]

    @classmethod
    def advanced_inputs(cls) -> list[Any]:
        return [
            cls.workflow_input(),
            io.String.Input(
                "key_prefix",
                default="",
                optional=True,
                advanced=True,
                tooltip="Leave it empty unless another program wants a prefix on tensor names. none is no prefix.",
            ),
            *quantising_inputs(),
        ]

    @classmethod
    def model_format(cls, inputs: dict[str, Any]) -> ModelFormat:
        prefix = inputs.get("key_prefix", "").strip() or None
        return ModelFormat(chosen_precision(inputs), inputs.get("layout", "native"), prefix)


class _LiveWriter(_ModelWriter):
    """Saves one MODEL, CLIP or VAE from the graph."""

    INPUT_NAME: ClassVar[str]
    INPUT_TYPE: ClassVar[Any]
    KIND: ClassVar[Kind]
    DEFAULT_PREFIX: ClassVar[str]

    @classmethod
    def own_inputs(cls) -> list[Any]:
        tooltip = "From any loader, with whatever LoRAs and merges the graph added."
        inputs = [
            cls.INPUT_TYPE.Input(cls.INPUT_NAME, tooltip=tooltip),
            *cls.file_inputs(cls.DEFAULT_PREFIX),
            *cls.advanced_inputs(),
        ]
        if cls.KIND == "model":
            inputs.append(fast_fp8_input())
        return [*inputs, cls.card_input()]

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        save_live(request, inputs[cls.INPUT_NAME], cls.KIND, cls.model_format(inputs))


class WeightloomSaveModel(_LiveWriter):
    ID = "WeightloomSaveModel"
    TITLE = "Save Model"
    ABOUT = "Save the model that you built, with its LoRAs and merges baked in."
    ALIASES = ("save model", "export", "gguf", "quantize", "quantise", "fp8", "bake lora")
    INPUT_NAME = "model"
    INPUT_TYPE = io.Model
    KIND = "model"
    DEFAULT_PREFIX = "diffusion_models/weightloom"


class WeightloomSaveTextEncoder(_LiveWriter):
    ID = "WeightloomSaveTextEncoder"
    TITLE = "Save Text Encoder"
    ABOUT = "Save a text encoder, with its LoRAs baked in."
    ALIASES = ("save clip", "export text encoder", "save qwen", "save t5")
    INPUT_NAME = "clip"
    INPUT_TYPE = io.Clip
    KIND = "text_encoder"
    DEFAULT_PREFIX = "clip/weightloom"


class WeightloomSaveVAE(_LiveWriter):
    ID = "WeightloomSaveVAE"
    TITLE = "Save VAE"
    ABOUT = "Save a VAE. It is never quantised."
    ALIASES = ("save vae", "export vae")
    INPUT_NAME = "vae"
    INPUT_TYPE = io.Vae
    KIND = "vae"
    DEFAULT_PREFIX = "vae/weightloom"

    @classmethod
    def precision_input(cls) -> Any:
        return vae_precision_input()


class WeightloomSaveCheckpoint(_ModelWriter):
    ID = "WeightloomSaveCheckpoint"
    TITLE = "Save Checkpoint"
    ABOUT = "Save a model with its text encoder and VAE in one file, which the stock Load Checkpoint opens."
    ALIASES = ("save checkpoint", "all in one", "aio", "export checkpoint")

    @classmethod
    def own_inputs(cls) -> list[Any]:
        return [
            io.Model.Input("model", tooltip="From any loader, with whatever LoRAs and merges the graph added."),
            io.Clip.Input("clip", tooltip="Its text encoder, such as Qwen3-0.6B for Anima or Qwen3-4B for Z-Image."),
            io.Vae.Input("vae", tooltip="Its VAE, which is never quantised."),
            cls.prefix_input("checkpoints/weightloom"),
            precision_input(),
            cls.card_input(),
            cls.workflow_input(),
            *quantising_inputs(),
            fast_fp8_input(),
        ]

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        save_checkpoint(request, inputs["model"], inputs["clip"], inputs["vae"], cls.model_format(inputs))


class WeightloomConvert(_ModelWriter):
    ID = "WeightloomConvert"
    TITLE = "Convert Model File"
    ABOUT = "Make a smaller copy of a model file, or bake LoRAs into one, without loading it."
    ALIASES = ("convert", "quantize", "quantise", "fp8", "int8", "diffusers", "bake lora")
    FILES = {"file_name": "any_model", "llm_adapter_name": "adapter"}

    @classmethod
    def own_inputs(cls) -> list[Any]:
        return [
            cls.file_input("file_name", "Any diffusion model, checkpoint, ControlNet, text encoder or VAE."),
            *cls.file_inputs("converted"),
            lora_stack_input(),
            *cls.advanced_inputs(),
            allow_unmatched_input(),
            adapter_input(),
            fast_fp8_input(),
            cls.card_input(),
        ]

    @classmethod
    def inputs(cls) -> list[Any]:
        return [*super().inputs(), cls.keep_training_input()]

    @classmethod
    def validate_inputs(
        cls,
        filename_prefix: object,
        save_when: object = None,
        file_name: object = None,
        llm_adapter_name: object = None,
    ) -> bool | str:
        return cls.check(
            file_name=file_name, llm_adapter_name=llm_adapter_name, filename_prefix=filename_prefix, save_when=save_when
        )

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        allow_unmatched = inputs.get("allow_unmatched", False)
        loras = loras_in(inputs.get("lora_stack"), request.report, allow_unmatched=allow_unmatched)
        source = FromFile(cls.path("file_name", inputs), llm_adapter=cls.adapter_path(inputs))
        convert_file(request, with_loras(source, loras), inputs["file_name"], cls.model_format(inputs))
