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

_WARN_BELOW_BITS = 5


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A checkpoint, and the form that each of its weights will be stored in."""

    source: Checkpoint
    weights: Mapping[str, Encoded]
    policy: Policy
    """Its precision is what `keep` turned out to mean."""

    def tensors(self) -> dict[str, Stored]:
        """Every tensor that a file of it holds, scales and markers included."""
        tensors: dict[str, Stored] = {}
        for name, weight in self.weights.items():
            tensors.update(weight.parts(name))
        return tensors

    def summary(self) -> str:
        """One line with the kind of model, its precision and its size."""
        size = size_text(sum(weight.nbytes for weight in self.weights.values()))
        description = self.source.family_or_generic.describe(self.source.sizes)
        return " · ".join([*description, main_precision(self.weights.values()), size])

    def note_needs(self, report: Report) -> None:
        """Note what it takes to run each quantised format. It is for a file, which will be run elsewhere."""
        quants = dict.fromkeys(weight.quant for weight in self.weights.values() if weight.quant)
        for quant in quants:
            codec = codec_of(quant)
            if codec:
                label = "GGUF" if codec.runner is Runner.GGUF else codec.label
                report.note(f"Its {label} layers need {codec.needs}.")

    def report_fidelity(self, report: Report) -> None:
        """Report the rounding error and each LoRA's change. Call it once every weight has been read."""
        report_fidelity(report, self.source.family_or_generic, self.source.loras, self.policy.rounder.noise)


def store(
    checkpoint: Checkpoint,
    precision: Precision,
    sink: Capabilities,
    report: Report,
    device: torch.device | str = "cpu",
    types: Mapping[str, str | None] | None = None,
) -> StoredModel:
    """Decide what each weight is stored as in this sink. `types` are the dtypes that the sink insists on, by name."""
    precision = precision.after(checkpoint.loaded_as)
    family = checkpoint.family_or_generic
    types = types or {}
    keep_layers: set[str] = set()
    if precision.quantises:
        keep_layers = select_layers(precision.keep_layers, checkpoint)
        family.explain_quantising(checkpoint.name, report)
        if precision.codec().bits < _WARN_BELOW_BITS and family.quantising.four_bit_warning:
            report.warn(family.quantising.four_bit_warning)
    policy = Policy(checkpoint.name, precision, sink, report, device=device, masks=family.is_generic)
    may_stay_quantised = bool(family.quantising.layers) or family.is_generic
    weights = {}
    for name, weight in checkpoint.weights.items():
        layer = Layer(
            family.may_quantise(name),
            may_stay_quantised,
            name in keep_layers,
            family.sensitivity(name),
            family.may_pack(name),
            dtype=types.get(name),
        )
        weights[name] = policy.store(name, weight, layer)
    policy.report_choices()
    return StoredModel(checkpoint, weights, policy)
