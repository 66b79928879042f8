"""A checkpoint as a GGUF file that ComfyUI-GGUF loads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.hints import hint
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
from ..quant.quantised import Encoded, Runner
from .stored_model import StoredModel, store

if TYPE_CHECKING:
    import torch

ARCHITECTURE_FIELD = "general.architecture"
_GGUF = Capabilities("a GGUF file", Runner.GGUF, stays_quantised=True, checks_values=True)
_PLAIN_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")
# GGUF's name for a file's type, where that is not MOSTLY_ and our own name in capitals.
_FILE_TYPES = {
    "fp32": "ALL_F32",
    "fp16": "MOSTLY_F16",
    "q3_k": "MOSTLY_Q3_K_S",
    "q4_k": "MOSTLY_Q4_K_S",
    "q5_k": "MOSTLY_Q5_K_S",
}


def wants_gguf(checkpoint: Checkpoint, precision: Precision) -> bool:
    """True if a model at this precision belongs in a GGUF file. It decides where no file name does."""
    precision = precision.after(checkpoint.loaded_as)
    if precision.is_gguf:
        return True
    return precision.name == "keep" and any(_is_ggml_quantised(weight) for weight in checkpoint.weights.values())


def _is_ggml_quantised(weight: Weight) -> bool:
    return bool(weight.quant) and any(is_ggml(source) for source in uses(weight))


def _needed_type(name: str, weight: Weight, *, keeps_precision: bool) -> str | None:
    """The type that ComfyUI-GGUF needs a tensor to have, or None if any will do.

    It unpacks only in the layers that it replaces, and to it bf16 is a packed type.
    """
    if not name.endswith((".weight", ".bias")):
        return "F32"
    dimensions = len(weight.shape)
    if dimensions == 2:
        return None
    if dimensions == 1 and keeps_precision and not weight.is_low_precision:
        return None
    if dimensions > 2 and weight.dtype == "F16":
        return "F16"
    return "F32"


def store_as_gguf(
    checkpoint: Checkpoint, precision: Precision, report: Report, device: torch.device | str
) -> tuple[StoredModel, dict[str, Stored], Gguf]:
    """Return the stored model, its tensors under GGUF's names, and the file format with its header's fields."""
    family = checkpoint.family_or_generic
    precision = precision.after(checkpoint.loaded_as)
    _refuse_unsupported_family(checkpoint)
    fields = _architecture_fields(checkpoint, report)
    weights = {name: weight for name, weight in checkpoint.weights.items() if name not in family.naming.extras}
    weights = without_attention_configs(weights, checkpoint.name, "a GGUF file", report)
    fields |= _tokenizer_fields(checkpoint)

    keeps_precision = precision.name == "keep"
    types = {name: _needed_type(name, weight, keeps_precision=keeps_precision) for name, weight in weights.items()}
    model = store(replace(checkpoint, weights=weights), precision, _GGUF, report, device=device, types=types)
    _refuse_unsupported_types(model)

    tensors: dict[str, Stored] = {}
    for name, weight in model.weights.items():
        gguf_name = family.gguf.layout.names(name)[0]
        if weight.quant:
            tensors[gguf_name] = Blocks(weight.data, weight.quant.format, weight.shape)
        else:
            tensors[gguf_name] = weight.data
    return model, tensors, Gguf(fields | _type_fields(precision, model.weights))


def _refuse_unsupported_family(checkpoint: Checkpoint) -> None:
    family = checkpoint.family_or_generic
    if is_all_in_one(family):
        raise WeightloomError(
            f"{checkpoint.name} holds several models, and a GGUF file one. "
            f"Connect only its diffusion model to Save Model{hint('or add --component model')}."
        )
    if not (family.gguf.architecture or family.is_generic):
        raise WeightloomError(
            f"{checkpoint.name} is {with_article(family.label)}, which ComfyUI-GGUF cannot load. "
            "Save it as .safetensors."
        )


def _refuse_unsupported_types(model: StoredModel) -> None:
    names = [name for name, weight in model.weights.items() if not weight.quant and weight.dtype not in _PLAIN_TYPES]
    if names:
        raise WeightloomError(
            f"{model.source.name} has {first_few(names, 2)} in a type that GGUF lacks. Save it as .safetensors."
        )


def _architecture_fields(checkpoint: Checkpoint, report: Report) -> dict[str, object]:
    """The header field that names the architecture, from the family or else the source. Warns if neither has it."""
    architecture = checkpoint.family_or_generic.gguf.architecture or checkpoint.metadata.get(ARCHITECTURE_FIELD)
    if not architecture:
        report.warn(f"Weightloom does not know {checkpoint.name}'s architecture, so ComfyUI-GGUF may not load it.")
        return {}
    return {ARCHITECTURE_FIELD: architecture}


def _tokenizer_fields(checkpoint: Checkpoint) -> Mapping[str, object]:
    """The header fields that stand for the model's tokenizer tensor, if it has one."""
    tokenizer = checkpoint.family_or_generic.companions.tokenizer
    if tokenizer is None:
        return {}
    tensor = checkpoint.weights.get(tokenizer.tensor)
    if not isinstance(tensor, Plain):
        return {}
    return tokenizer_fields(checkpoint.name, small_bytes(tensor))


def _type_fields(precision: Precision, weights: Mapping[str, Encoded]) -> dict[str, int]:
    """The header fields that say how the file is quantised."""
    import gguf

    is_mix = precision.name.endswith("_m")
    label = precision.name if is_mix else main_precision(weights.values())
    name = _FILE_TYPES.get(label, f"MOSTLY_{label.upper()}")
    file_type = gguf.LlamaFileType.__members__.get(name, gguf.LlamaFileType.GUESSED)
    return {"general.quantization_version": gguf.GGML_QUANT_VERSION, "general.file_type": int(file_type)}
