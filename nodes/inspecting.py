"""The Inspect node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from ..loaders.core.report import Report
from ..loaders.jobs.inspection import inspect
from ..loaders.lora.sidecars import sidecar_picture
from ..loaders.recipe.model_card import thumbnail_of
from .common import Node


class WeightloomInspect(Node):
    ID = "WeightloomInspect"
    TITLE = "Inspect Model File"
    ABOUT = "Find out what a model or LoRA file is, what goes with it, and why it will not load."
    ALIASES = ("inspect", "model info", "lora info", "metadata", "what is this file", "trigger words")
    OUTPUTS = (io.String,)
    FILES = {"file_name": "anything"}
    ALWAYS_RUNS = True

    @classmethod
    def inputs(cls) -> list[Any]:
        return [cls.file_input("file_name", "Any model or LoRA in the model folders.")]

    @classmethod
    def validate_inputs(cls, file_name: object) -> bool | str:
        return cls.check(file_name=file_name)

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        path = cls.path("file_name", inputs)
        inspection = inspect(path)
        findings = inspection.as_report()
        report.thumbnail = thumbnail_of(inspection.metadata, sidecar_picture(path))
        report.summary = findings.summary
        report.warnings = findings.warnings
        report.notes = findings.notes
        return [str(report)]
