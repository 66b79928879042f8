"""A checkpoint as a GGUF file that ComfyUI-GGUF loads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Plain, Stored, Weight, uses
from ..core.wording import first_few, with_article
from ..families.attention_config import without_attention_configs
from ..families.checkpoint import Checkpoint, main_precision
from ..families.generic import is_all_in_one
from ..families.gguf_tokenizer import tokenizer_fields
from ..files.formats import Blocks, Gguf
from ..files.stored import small_bytes
from ..quant.ggml import is_ggml
from ..quant.policy import Capabilities
from ..quant.precision import Precision
from ..quant.quantised import Runner
from .stored_model import StoredModel, store

if TYPE_CHECKING:
    import torch

ARCHITECTURE_FIELD = "general.architecture"
_GGUF = Capabilities("a GGUF file", Runner.GGUF, stays_quantised=True, checks_values=True)
_PLAIN_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")
_FILE_TYPES = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16", **{f"q{n}_k": f"MOSTLY_Q{n}_K_S" for n in (3, 4, 5)}}


def wants_gguf(checkpoint: Checkpoint, precision: Precision) -> bool:
    """Where no file name says which."""
    precision = precision.after(checkpoint.loaded_as)
    is_packed = any(is_ggml(used) for weight in checkpoint.weights.values() for used in uses(weight) if weight.quant)
    return precision.is_gguf or (precision.name == "keep" and is_packed)


def _needed_type(name: str, weight: Weight, *, keeps: bool) -> str | None:
    """ComfyUI-GGUF unpacks only in the layers that it replaces, and to it bf16 is a packed type."""
    is_in_a_layer = name.endswith((".weight", ".bias"))
    if is_in_a_layer and (len(weight.shape) == 2 or (keeps and len(weight.shape) == 1 and not weight.is_low_precision)):
        return None
    return "F16" if is_in_a_layer and len(weight.shape) > 2 and weight.dtype == "F16" else "F32"


def store_as_gguf(
    checkpoint: Checkpoint, precision: Precision, report: Report, device: torch.device | str
) -> tuple[StoredModel, dict[str, Stored], Gguf]:
    family, precision = checkpoint.family_or_generic, precision.after(checkpoint.loaded_as)
    if is_all_in_one(family):
        raise WeightloomError(f"{checkpoint.name} holds several models, and a GGUF file one. Add --component model.")
    if not (family.gguf.architecture or family.is_generic):
        raise WeightloomError(
            f"{checkpoint.name} is {with_article(family.label)}, which ComfyUI-GGUF cannot load. "
            "Save it as .safetensors."
        )
    fields: dict[str, Any] = {}
    if architecture := family.gguf.architecture or checkpoint.metadata.get(ARCHITECTURE_FIELD):
        fields[ARCHITECTURE_FIELD] = architecture
    else:
        report.warn(f"Weightloom does not know {checkpoint.name}'s architecture, so ComfyUI-GGUF may not load it.")
    weights = {name: weight for name, weight in checkpoint.weights.items() if name not in family.naming.extras}
    weights = without_attention_configs(weights, checkpoint.name, "a GGUF file", report)
    if family.companions.tokenizer and isinstance(
        tokenizer := checkpoint.weights.get(family.companions.tokenizer.tensor), Plain
    ):
        fields |= tokenizer_fields(checkpoint.name, small_bytes(tokenizer))
    types = {name: _needed_type(name, weight, keeps=precision.name == "keep") for name, weight in weights.items()}
    model = store(replace(checkpoint, weights=weights), precision, _GGUF, report, device, types)
    if odd := [name for name, weight in model.weights.items() if not weight.quant and weight.dtype not in _PLAIN_TYPES]:
        raise WeightloomError(
            f"{checkpoint.name} has {first_few(odd, 2)} in a type that GGUF lacks. Save it as .safetensors."
        )
    tensors = {
        family.gguf.layout.names(name)[0]: Blocks(w.data, w.quant.format, w.shape) if w.quant else w.data
        for name, w in model.weights.items()
    }
    return model, tensors, Gguf(fields | _type_fields(precision, model.weights))


def _type_fields(precision: Precision, weights: Mapping[str, Any]) -> dict[str, int]:
    import gguf

    label = precision.name if precision.name.endswith("_m") else main_precision(weights.values())
    name = _FILE_TYPES.get(label, f"MOSTLY_{label.upper()}")
    file_type = gguf.LlamaFileType.__members__.get(name, gguf.LlamaFileType.GUESSED)
    return {"general.quantization_version": gguf.GGML_QUANT_VERSION, "general.file_type": int(file_type)}
