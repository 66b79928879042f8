"""Decide what each weight is stored as. Whatever is already in the right form passes untouched."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import torch

from ..core import dtypes
from ..core.meter import Meter
from ..core.report import Report
from ..core.weights import InMemory, Weight
from ..core.wording import counted
from ..families.blocks import select_layers
from ..families.checkpoint import Checkpoint
from .choices import PLAIN, Precision
from .quantised import FP8, FP8_FORMATS, INT8, INT8_FORMAT, PACKED_FORMATS, SCALE, Quant, Quantised, with_one_scale
from .rounding import Rounder

CONVROT_GROUP = 256


@dataclass(frozen=True)
class Rounded:
    checkpoint: Checkpoint
    precision: Precision
    """What `keep` turned out to mean."""
    noise: Meter
    """Filled in as the weights are read."""


def with_precision(
    checkpoint: Checkpoint,
    precision: Precision,
    report: Report,
    *,
    device: torch.device | str = "cpu",
    row_scales: bool = False,
) -> Rounded:
    """Make every weight exact. `row_scales` says that the sink can run FP8 with a scale for each row.

    ComfyUI can on the CPU, but its CUDA kernel insists on a single scale.
    """
    precision = precision.after(checkpoint.loaded_as)
    precision.warn_of_idle_options(report)
    family = checkpoint.known_family
    if precision.quantises and not family.quantisable:
        report.warn(f"{checkpoint.name} is too sensitive to quantise, so it stays in high precision.")
    kept = select_layers(precision.keep_layers, checkpoint) if precision.quantises else set()
    planner = _Planner(Rounder(checkpoint.name, device, report), precision, row_scales, bool(family.quantisable))
    weights = {
        name: planner.store(name, weight, family.may_quantise(name), name in kept)
        for name, weight in checkpoint.weights.items()
    }
    for message, count in planner.warnings.items():
        report.warn(message.format(layers=counted(count, "layer"), name=checkpoint.name))
    return Rounded(replace(checkpoint, weights=weights, loaded_as=None), precision, planner.rounder.noise)


class _Planner:
    def __init__(self, rounder: Rounder, precision: Precision, row_scales: bool, runs_quantised: bool) -> None:
        self.rounder, self._precision = rounder, precision
        self._row_scales, self._runs_quantised = row_scales, runs_quantised
        self.warnings: Counter[str] = Counter()

    def store(self, name: str, weight: Weight, quantisable: bool, kept: bool) -> Weight:
        if not weight.quant and weight.dtype not in dtypes.FLOATS:
            return weight
        if self._precision.name in PLAIN:
            return self.rounder.cast(name, weight, PLAIN[self._precision.name])
        if isinstance(weight, Quantised) and weight.quant.is_fp8 and weight.scaling == "row":
            weight = with_one_scale(weight)
        is_matrix = len(weight.shape) == 2 and weight.numel > 0
        if self._precision.quantises and quantisable and is_matrix and not kept:
            rotates = self._precision.convrot and weight.columns % CONVROT_GROUP == 0
            if self._precision.convrot and self._precision.name == "int8" and not rotates:
                self.warnings[
                    f"convrot does nothing for {{layers}} of {{name}}, whose width is no multiple of {CONVROT_GROUP}."
                ] += 1
            int8 = replace(INT8, rotation=CONVROT_GROUP if rotates else 0)
            return self._quantised(name, weight, int8 if self._precision.name == "int8" else FP8)
        if not weight.narrow:
            return self.rounder.cast(name, weight, weight.dtype)
        if weight.exact and (not weight.quant or self._runs(weight)):
            if kept:
                self.warnings[
                    "keep_layers names {layers} that {name} has only in quantised form, so they stay as they are. "
                    "Start from the bf16 file."
                ] += 1
            return weight
        if weight.exact:
            self.warnings[
                "{name} has {layers} with scales that ComfyUI cannot run on a GPU; they were expanded to bf16. "
                "Precision fp8_scaled or int8 makes them small again."
            ] += 1
        elif quantisable and is_matrix and not kept and weight.dtype != "U8":
            is_int8 = weight.quant and weight.quant.format == INT8_FORMAT
            return self._quantised(name, weight, weight.quant if weight.quant and is_int8 else FP8)
        return self.rounder.cast(name, weight, "BF16")

    def _quantised(self, name: str, weight: Weight, quant: Quant) -> Weight:
        if weight.exact and weight.quant:
            same = weight.quant.label == quant.label and (weight.quant.rotation or not quant.rotation)
            if same and self._runs(weight):
                return weight
        elif weight.exact and weight.dtype in dtypes.FP8 and quant.is_fp8:
            one = InMemory(torch.ones((), dtype=torch.float32, device="cpu"))
            return Quantised(weight, {SCALE: one}, replace(FP8, format=FP8_FORMATS[weight.dtype]), self.rounder.source)
        if weight.narrow:
            self.warnings[
                "{name} had {layers} already quantised, now rounded a second time. "
                "Start from the bf16 file for the best result."
            ] += 1
        return self.rounder.quantise(name, weight, quant)

    def _runs(self, weight: Weight) -> bool:
        if not (isinstance(weight, Quantised) and self._runs_quantised and len(weight.shape) == 2):
            return False
        if weight.quant.is_fp8:
            return weight.scaling == "tensor" or (weight.scaling == "row" and self._row_scales)
        if weight.quant.format == INT8_FORMAT:
            return weight.scaling != "block"
        return weight.quant.format in PACKED_FORMATS
