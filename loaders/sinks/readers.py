"""Which programs read each kind of file that we write. Reports and the table in docs/saving.md both come from here."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.hints import hint
from ..core.report import Report
from ..core.wording import counted, first_few
from ..families.base import Family

if TYPE_CHECKING:
    from ..lora_export.changes import Place


@dataclass(frozen=True)
class Readers:
    """What other programs make of one kind of file. One that is not named has not been tried."""

    file: str
    right: tuple[str, ...]
    wrong: str = ""
    """Whole sentences on what goes wrong with no error."""
    refused: str = ""

    def read_by(self, but_not: Collection[str] = ()) -> str:
        """List the programs that read it right. `but_not` is those that this very file does not suit."""
        *others, last = [name for name in self.right if name not in but_not] or ["Weightloom"]
        return f"{', '.join(others)} and {last}" if others else last

    def as_notes(self, but_not: Collection[str] = ()) -> list[str]:
        notes = [f"It is read by {self.read_by(but_not)}."]
        if self.refused:
            notes[0] += f" It is refused by {self.refused}."
        if self.wrong:
            notes.append(f"Take care, since there is no error: {self.wrong}")
        return notes


_TRAINERS = "sd-scripts and musubi-tuner"
_NOT_IN_TRAINERS = f"{_TRAINERS} apply none of it."

PLAIN_MODEL = Readers(
    "A model in `bf16`, `fp16` or `fp32`", ("ComfyUI", "sd-scripts", "musubi-tuner", "InvokeAI", "stable-diffusion.cpp")
)
FP8_MODEL = Readers(
    "A model in `fp8_scaled`",
    ("ComfyUI",),
    wrong="InvokeAI and stable-diffusion.cpp load it without its scales, and make wrong pictures.",
    refused=_TRAINERS,
)
CONVROT_MODEL = Readers(
    "A model in `int8_convrot`",
    ("ComfyUI",),
    wrong="InvokeAI makes wrong pictures with a Z-Image.",
    refused="sd-scripts, InvokeAI for Anima, and stable-diffusion.cpp before August 2026",
)
GGUF_MODEL = Readers("A model as GGUF", ("ComfyUI-GGUF", "stable-diffusion.cpp"), refused="InvokeAI")
OTHER_MODEL = Readers("A model in another precision, or with its text encoder and VAE", ("ComfyUI",))
FOLDER = Readers("A diffusers folder", ("diffusers", "transformers"))

COMFYUI_LORA = Readers(
    "A LoRA with `comfyui` names, for Anima or Z-Image",
    ("ComfyUI", "diffusers", "InvokeAI", "Forge Neo", "stable-diffusion.cpp"),
    wrong=f"{_NOT_IN_TRAINERS} InvokeAI and Forge Neo leave out any text-encoder layers.",
)
OTHER_COMFYUI_LORA = Readers(
    "A LoRA with `comfyui` names, for another model",
    ("ComfyUI",),
    wrong=f"{_NOT_IN_TRAINERS} Nor does diffusers, for Flux or SDXL.",
)
KOHYA_ANIMA_LORA = Readers(
    "A LoRA with `kohya` names, for Anima",
    ("sd-scripts", "ComfyUI", "Forge Neo"),
    wrong="stable-diffusion.cpp applies only half of it, and diffusers none.",
)
KOHYA_Z_IMAGE_LORA = Readers(
    "A LoRA with `kohya` names, for Z-Image",
    ("musubi-tuner", "diffusers", "Weightloom"),
    wrong="ComfyUI's own LoRA nodes leave out its attention layers.",
)
OTHER_KOHYA_LORA = Readers(
    "A LoRA with `kohya` names, for another model",
    ("the model's trainer", "ComfyUI", "diffusers"),
    wrong="diffusers misjudges the strength of a Stable Diffusion LoRA of mixed ranks, unless you chose its names.",
)
DIFFUSERS_ANIMA_LORA = Readers(
    "A LoRA with `diffusers` names, for Anima",
    ("diffusers", "Weightloom"),
    wrong="ComfyUI's own LoRA nodes and sd-scripts apply none of it.",
)
OTHER_DIFFUSERS_LORA = Readers(
    "A LoRA with `diffusers` names, for another model", ("diffusers", "ComfyUI"), wrong=_NOT_IN_TRAINERS
)
SOURCE_LORA = Readers("A LoRA with `source` names", ("the programs that read the LoRAs that it was made from",))

_MODELS = {
    **dict.fromkeys(("bf16", "fp16", "fp32"), PLAIN_MODEL),
    "fp8_scaled": FP8_MODEL,
    "int8_convrot": CONVROT_MODEL,
}
# By names and family. None stands for every other family.
_LORAS = {
    ("comfyui", "anima"): COMFYUI_LORA,
    ("comfyui", "z_image"): COMFYUI_LORA,
    ("comfyui", None): OTHER_COMFYUI_LORA,
    ("kohya", "anima"): KOHYA_ANIMA_LORA,
    ("kohya", "z_image"): KOHYA_Z_IMAGE_LORA,
    ("kohya", None): OTHER_KOHYA_LORA,
    ("diffusers", "anima"): DIFFUSERS_ANIMA_LORA,
    ("diffusers", None): OTHER_DIFFUSERS_LORA,
    ("source", None): SOURCE_LORA,
}
TABLE = (*dict.fromkeys(_MODELS.values()), GGUF_MODEL, OTHER_MODEL, FOLDER, *dict.fromkeys(_LORAS.values()))

_TRIED_FAMILIES = ("anima", "z_image")
# The modules that each family's trainer looks for in a LoRA. It passes over any other.
_TRAINED_MODULES = {
    "anima": r"lora_unet_(blocks|llm_adapter_blocks|x_embedder|t_embedder|final_layer)_|lora_te_layers_",
    "z_image": r"lora_unet_(layers|noise_refiner|context_refiner)_",
}
_USUALLY_TRAINED = r"lora_unet_\w*(block|layers_)|lora_te[0-9]?_\w*(block|layers)_"
_TRAINED_IN_FLUX = rf"{_USUALLY_TRAINED}|lora_unet_(img|txt|time|vector|guidance)_in"


def readers_of_model(precision: str, *, is_gguf: bool, is_all_in_one: bool) -> Readers:
    """Return the row for a single file that is mostly of this precision."""
    if is_gguf:
        return GGUF_MODEL
    readers = _MODELS.get(precision, OTHER_MODEL)
    if is_all_in_one and readers is PLAIN_MODEL:
        return OTHER_MODEL
    return readers


def report_model_readers(readers: Readers, family: Family, report: Report) -> None:
    """Say who reads a saved model."""
    notes = readers.as_notes()
    if family.name not in _TRIED_FAMILIES and readers not in (OTHER_MODEL, FOLDER):
        notes[0] += " That was tried with Anima and Z-Image, and not with this model."
    for note in notes:
        report.note(note)


def report_lora_readers(
    names: str, family: Family, places: Sequence[Place], report: Report, *, is_misread: bool
) -> None:
    """Say who reads a new LoRA that changes these places, and what in it the program that it is for cannot take."""
    readers = _LORAS.get((names, family.name)) or _LORAS[names, None]
    has_diffs = not all(place.is_layer for place in places)
    unsuited = {"ComfyUI": is_misread, "diffusers": has_diffs}
    for note in readers.as_notes(but_not=[name for name, is_so in unsuited.items() if is_so]):
        report.note(note)
    if names == "diffusers" and has_diffs:
        report.warn(
            f"diffusers will refuse it, since it changes norms, biases or tables. Turn off diffs{hint('--no-diffs')}."
        )
    if names == "kohya":
        is_flux = any("double_blocks" in place.module for place in places)
        trained = _TRAINED_MODULES.get(family.name, _TRAINED_IN_FLUX if is_flux else _USUALLY_TRAINED)
        passed_over = [place for place in places if not (place.is_layer and re.match(trained, place.module))]
        _warn_of_passed_over("The trainers", passed_over, report)
    if names == "diffusers" and family.name in _TRIED_FAMILIES:
        _warn_of_passed_over("diffusers", [place for place in places if place.block == "text_encoder"], report)


def _warn_of_passed_over(reader: str, places: Sequence[Place], report: Report) -> None:
    modules = dict.fromkeys(place.module for place in places)
    if modules:
        report.warn(f"{reader} cannot take {counted(len(modules), 'layer')} of it: {first_few(modules, 3)}.")
