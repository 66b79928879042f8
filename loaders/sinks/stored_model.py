"""A whole checkpoint as a sink will store it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.report import Report
from ..core.weights import Stored
from ..core.wording import size_text
from ..families.blocks import select_layers
from ..families.checkpoint import Checkpoint, main_precision
from ..quant.codecs import codec_of
from ..quant.policy import Capabilities, Layer, Policy
from ..quant.precision import Precision
from ..quant.quantised import Encoded, Runner
from .fidelity import report_fidelity

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class StoredModel:
    source: Checkpoint
    weights: Mapping[str, Encoded]
    policy: Policy
    """Its precision is what `keep` turned out to mean."""

    def tensors(self) -> dict[str, Stored]:
        """Every tensor that a file of it holds, scales and markers included."""
        return {key: part for name, weight in self.weights.items() for key, part in weight.parts(name).items()}

    def summary(self) -> str:
        size = size_text(sum(weight.nbytes for weight in self.weights.values()))
        return " · ".join(
            [*self.source.family_or_generic.describe(self.source.sizes), main_precision(self.weights.values()), size]
        )

    def note_needs(self, report: Report) -> None:
        """For a file, which will be run elsewhere."""
        quants = dict.fromkeys(weight.quant for weight in self.weights.values() if weight.quant)
        for codec in filter(None, map(codec_of, quants)):
            report.note(f"Its {'GGUF' if codec.runner is Runner.GGUF else codec.label} layers need {codec.needs}.")

    def report_fidelity(self, report: Report) -> None:
        """Once every weight has been read."""
        report_fidelity(report, self.source.family_or_generic, self.source.loras, self.policy.rounder.noise)


def store(
    checkpoint: Checkpoint,
    precision: Precision,
    sink: Capabilities,
    report: Report,
    device: torch.device | str = "cpu",
    types: Mapping[str, str | None] | None = None,
) -> StoredModel:
    """`types` are those that the sink insists on."""
    precision, family = precision.after(checkpoint.loaded_as), checkpoint.family_or_generic
    kept: set[str] = set()
    if precision.quantises:
        kept = select_layers(precision.keep_layers, checkpoint)
        family.explain_quantising(checkpoint.name, report)
        if precision.codec().bits < 5 and family.quantising.four_bit_warning:
            report.warn(family.quantising.four_bit_warning)
    policy = Policy(checkpoint.name, precision, sink, report, device=device, masks=family.is_generic)
    can_be_narrow = bool(family.quantising.layers) or family.is_generic
    weights = {}
    for name, weight in checkpoint.weights.items():
        steps, dtype = family.sensitivity(name), (types or {}).get(name)
        layer = Layer(family.may_quantise(name), can_be_narrow, name in kept, steps, family.may_pack(name), dtype)
        weights[name] = policy.store(name, weight, layer)
    policy.report_choices()
    return StoredModel(checkpoint, weights, policy)
