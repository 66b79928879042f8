"""The loaders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from ..loaders.building.opening import names_of
from ..loaders.core.report import Report
from ..loaders.families import FAMILIES
from ..loaders.families.anima import ANIMA
from ..loaders.families.qwen3 import QWEN3
from ..loaders.families.t5 import T5, UMT5
from ..loaders.families.z_image import Z_IMAGE
from ..loaders.families.z_image_control import Z_IMAGE_CONTROL
from ..loaders.host.catalog.lora_stack import loras_in
from ..loaders.host.loading.control import load_control
from ..loaders.host.loading.diffusion import load_model
from ..loaders.host.loading.encoders import T5_TYPES, load_encoder
from ..loaders.host.loading.stock_advice import with_stock_advice
from ..loaders.host.loading.vae import load_vae
from ..loaders.recipe.tree import FromFile, Recipe, with_loras
from .common import (
    Node,
    adapter_input,
    allow_unmatched_input,
    chosen_precision,
    fast_fp8_input,
    lora_stack_input,
    precision_input,
    quantising_inputs,
)

_ANY_SHARD = "If it came in several parts, choose the first."


class _Loader(Node):
    @classmethod
    def load(cls, recipe: Recipe, inputs: dict[str, Any], report: Report) -> Any:
        raise NotImplementedError

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        with with_stock_advice(cls.path(next(iter(cls.FILES)), inputs)):
            return [cls.load(cls.recipe(inputs, report), inputs, report)]

    @classmethod
    def recipe(cls, inputs: dict[str, Any], report: Report) -> Recipe:
        """The recipe of the chosen file, with the stack's LoRAs baked in."""
        options = {"allow_unmatched": inputs.get("allow_unmatched", False), "for_encoder": io.Clip in cls.OUTPUTS}
        loras = loras_in(inputs.get("lora_stack"), report, **options)
        main_input = next(iter(cls.FILES))
        model = FromFile(cls.path(main_input, inputs), take=names_of(cls.LOADS), llm_adapter=cls.adapter_path(inputs))
        return with_loras(model, loras)


def _baking_inputs() -> list[Any]:
    """The optional inputs for baking LoRAs in and for quantising."""
    return [lora_stack_input(), *quantising_inputs(), allow_unmatched_input()]


class WeightloomZImageLoader(_Loader):
    ID = "WeightloomZImageLoader"
    TITLE = "Load Z-Image"
    ABOUT = "Load Z-Image. It can bake LoRAs in, and make the model smaller for a small GPU."
    ALIASES = ("z-image", "zimage", "z image turbo", "unet loader", "load diffusion model", "fp8")
    OUTPUTS = (io.Model,)
    FILES = {"model_name": "model"}
    LOADS = (Z_IMAGE,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            cls.file_input("model_name", f"The Z-Image file. {_ANY_SHARD}"),
            precision_input(),
            *_baking_inputs(),
            fast_fp8_input(),
        ]

    @classmethod
    def validate_inputs(cls, model_name: object) -> bool | str:
        return cls.check(model_name=model_name)

    @classmethod
    def load(cls, recipe: Recipe, inputs: dict[str, Any], report: Report) -> Any:
        return load_model(recipe, chosen_precision(inputs), report)


class WeightloomAnimaLoader(_Loader):
    ID = "WeightloomAnimaLoader"
    TITLE = "Load Anima"
    ABOUT = "Load Anima, or a deeper version of it. It can bake LoRAs in, and make the model smaller for a small GPU."
    ALIASES = ("anima", "cosmos", "unet loader", "load diffusion model", "fp8")
    OUTPUTS = (io.Model,)
    FILES = {"model_name": "model", "llm_adapter_name": "adapter"}
    LOADS = (ANIMA,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            cls.file_input("model_name", f"The Anima file. {_ANY_SHARD}"),
            precision_input(),
            adapter_input(),
            *_baking_inputs(),
            fast_fp8_input(),
        ]

    @classmethod
    def validate_inputs(cls, model_name: object, llm_adapter_name: object = None) -> bool | str:
        return cls.check(model_name=model_name, llm_adapter_name=llm_adapter_name)

    @classmethod
    def load(cls, recipe: Recipe, inputs: dict[str, Any], report: Report) -> Any:
        return load_model(recipe, chosen_precision(inputs), report)


class WeightloomZImageControlLoader(_Loader):
    ID = "WeightloomZImageControlLoader"
    TITLE = "Load Z-Image ControlNet"
    ABOUT = "Load a Z-Image Fun ControlNet, for the stock node that applies one."
    ALIASES = ("controlnet", "fun controlnet", "model patch", "z-image control")
    OUTPUTS = (io.Custom("MODEL_PATCH"),)
    FILES = {"patch_name": "control"}
    LOADS = (Z_IMAGE_CONTROL,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [cls.file_input("patch_name", "The ControlNet file. It may hold the base model too.")]

    @classmethod
    def validate_inputs(cls, patch_name: object) -> bool | str:
        return cls.check(patch_name=patch_name)

    @classmethod
    def load(cls, recipe: Recipe, inputs: dict[str, Any], report: Report) -> Any:
        return load_control(recipe, report)


class _EncoderLoader(_Loader):
    OUTPUTS = (io.Clip,)
    FILES = {"encoder_name": "text_encoder"}

    @classmethod
    def validate_inputs(cls, encoder_name: object) -> bool | str:
        return cls.check(encoder_name=encoder_name)

    @classmethod
    def load(cls, recipe: Recipe, inputs: dict[str, Any], report: Report) -> Any:
        return load_encoder(recipe, chosen_precision(inputs), inputs.get("type", ""), report)


class WeightloomQwen3Loader(_EncoderLoader):
    ID = "WeightloomQwen3Loader"
    TITLE = "Load Qwen3"
    ABOUT = "Load Anima's text encoder, Qwen3-0.6B, or Z-Image's, Qwen3-4B. For Flux 2, use the stock Load CLIP."
    ALIASES = ("qwen", "qwen3", "text encoder", "clip loader", "load clip")
    LOADS = (QWEN3,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [cls.file_input("encoder_name", f"The Qwen3 file. {_ANY_SHARD}"), precision_input(), *_baking_inputs()]


class WeightloomT5Loader(_EncoderLoader):
    ID = "WeightloomT5Loader"
    TITLE = "Load T5"
    ABOUT = "Load the T5-XXL or umt5-XXL text encoder, for Wan and some other models. Anima does not need it."
    ALIASES = ("t5", "umt5", "t5xxl", "text encoder", "clip loader", "load clip")
    LOADS = (T5, UMT5)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            cls.file_input("encoder_name", f"The T5 or umt5 file. {_ANY_SHARD}"),
            io.Combo.Input(
                "type", options=list(T5_TYPES), tooltip="The model that it is for. wan takes umt5; the rest take T5."
            ),
            precision_input(),
            *_baking_inputs(),
        ]


class WeightloomVAELoader(_Loader):
    ID = "WeightloomVAELoader"
    TITLE = "Load VAE"
    ABOUT = "Load the Qwen-Image VAE for Anima, the Flux VAE for Z-Image, or a Wan VAE."
    ALIASES = ("vae", "wan vae", "qwen image vae", "flux vae", "vae loader")
    OUTPUTS = (io.Vae,)
    FILES = {"vae_name": "vae"}
    LOADS = tuple(family for family in FAMILIES if family.kind == "vae")

    @classmethod
    def inputs(cls) -> list[Any]:
        return [cls.file_input("vae_name", "The VAE file, or a checkpoint that holds one.")]

    @classmethod
    def validate_inputs(cls, vae_name: object) -> bool | str:
        return cls.check(vae_name=vae_name)

    @classmethod
    def load(cls, recipe: Recipe, inputs: dict[str, Any], report: Report) -> Any:
        return load_vae(recipe, report)
