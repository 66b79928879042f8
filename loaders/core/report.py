"""What a job tells its user: on the node, on the terminal, or as a return value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .wording import one_line

Progress = Callable[[int, int], None]
"""Called with (bytes done, bytes in all). Raising from it cancels the job."""


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a job that nobody is watching."""


@dataclass
class Chart:
    """Relative sizes by block: a LoRA's change, the rounding noise, or both."""

    title: str
    blocks: list[str]
    change: list[float] = field(default_factory=list)
    noise: list[float] = field(default_factory=list)


@dataclass
class Report:
    """The outcome of a job. A note or warning that is given twice appears once."""

    summary: str = ""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    thumbnail: str = ""
    """A picture of the file that it is about, as a data URL."""
    written: list[Path] = field(default_factory=list)
    """The files and folders that the job saved."""
    read: list[Path] = field(default_factory=list)
    """The files that it made them from."""
    already_saved: bool = False
    """Whether an earlier job had saved those, so that this one wrote nothing."""

    def note(self, text: str) -> None:
        line = one_line(text)
        if line not in self.notes:
            self.notes.append(line)

    def warn(self, text: str) -> None:
        line = one_line(text)
        if line not in self.warnings:
            self.warnings.append(line)

    def take_over(self, other: Report) -> None:
        """Add another report's notes and warnings."""
        self.notes += [text for text in other.notes if text not in self.notes]
        self.warnings += [text for text in other.warnings if text not in self.warnings]

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON data, with the summary, each warning and each note on one line."""
        fields = asdict(self)
        del fields["read"]
        fields["written"] = [path.name for path in self.written]
        fields["summary"] = one_line(self.summary)
        fields["warnings"] = [one_line(text) for text in self.warnings]
        fields["notes"] = [one_line(text) for text in self.notes]
        return fields

    def __str__(self) -> str:
        warnings = [f"Warning: {text}" for text in self.warnings]
        lines = [self.summary, *warnings, *self.notes]
        for chart in self.charts:
            values = zip(chart.blocks, chart.change or chart.noise, strict=True)
            figures = ", ".join(f"{block}: {value:.2%}" for block, value in values)
            lines.append(f"{chart.title}, by block: {figures}")
        return "\n".join(one_line(line) for line in lines if line)
