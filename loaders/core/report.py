"""What a job tells its user: on the node, on the terminal, or as a return value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from .wording import one_line

Progress = Callable[[int, int], None]
"""Called with (bytes done, bytes in all). Raising from it cancels the job."""


def no_progress(done: int, total: int) -> None:
    pass


@dataclass
class Chart:
    """Relative sizes by block: a LoRA's change, the rounding noise, or both."""

    title: str
    blocks: list[str]
    change: list[float] = field(default_factory=list)
    noise: list[float] = field(default_factory=list)


@dataclass
class Report:
    summary: str = ""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)

    def note(self, text: str) -> None:
        if one_line(text) not in self.notes:
            self.notes.append(one_line(text))

    def warn(self, text: str) -> None:
        if one_line(text) not in self.warnings:
            self.warnings.append(one_line(text))

    def take_over(self, other: Report) -> None:
        """Add another's notes and warnings."""
        self.notes += [text for text in other.notes if text not in self.notes]
        self.warnings += [text for text in other.warnings if text not in self.warnings]

    def as_dict(self) -> dict[str, Any]:
        lines = {"warnings": list(map(one_line, self.warnings)), "notes": list(map(one_line, self.notes))}
        return asdict(self) | lines | {"summary": one_line(self.summary)}

    def __str__(self) -> str:
        lines = [self.summary, *(f"Warning: {text}" for text in self.warnings), *self.notes]
        for chart in self.charts:
            values = zip(chart.blocks, chart.change or chart.noise, strict=True)
            figures = ", ".join(f"{block}: {value:.2%}" for block, value in values)
            lines.append(f"{chart.title}, by block: {figures}")
        return "\n".join(one_line(line) for line in lines if line)
