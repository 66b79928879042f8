"""The choice of attention kernel that newer ComfyUIs read from a model or a LoRA: a small tensor of JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from ..core.report import Report
from ..core.wording import counted

SUFFIX = ".comfy_attention.config"
T = TypeVar("T")


def is_attention_config(name: str) -> bool:
    return name.endswith(SUFFIX)


def without_attention_configs(tensors: Mapping[str, T], source: str, reader: str, report: Report) -> dict[str, T]:
    """Return the other tensors, and report that these were left out because `reader` has no place for them."""
    others = {name: tensor for name, tensor in tensors.items() if not is_attention_config(name)}
    if len(others) < len(tensors):
        report_left_out(source, len(tensors) - len(others), reader, report)
    return others


def report_left_out(source: str, count: int, reader: str, report: Report) -> None:
    """Note that some attention configs were left out because `reader` has no place for them."""
    report.note(
        f"Left out {counted(count, 'attention setting')} of {source} (comfy_attention.config), which {reader} has no "
        "place for. The usual attention is used, which may be slower."
    )
