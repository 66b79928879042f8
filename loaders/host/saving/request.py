"""What a node asks to have saved where, and the one way that such a save starts and ends."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.report import Report
from ...sinks.options import SaveOptions
from ...sinks.save_job import SaveJob, start_save
from ..api import host
from ..execution import compute_device, free_gpu_memory, progress_bar
from .filename_prefix import PRECISION_FIELD, new_output


@dataclass(frozen=True)
class SaveRequest:
    """The inputs that every node which writes a file has, and the node's report."""

    filename_prefix: str
    options: SaveOptions
    report: Report
    always_numbered: bool = True
    read: list[Path] = field(default_factory=list)
    """The files that its jobs have read."""

    @contextmanager
    def start(self, folder: str, suffix: str, precision: str) -> Iterator[SaveJob]:
        """Yield a job that writes under a new name in this part of the output folder, on the host's GPU."""
        prefix = self.filename_prefix.replace(PRECISION_FIELD, precision)
        output = new_output(prefix, folder, suffix, always_numbered=self.always_numbered)
        options = replace(self.options, device=compute_device(), free_memory=free_gpu_memory, progress=progress_bar())
        with start_save(output, options, self.report) as job:
            yield job
        self.read.extend(file.path for file in job.sources)
        place = job.path.relative_to(host("folder_paths:get_output_directory")())
        self.report.notes.insert(0, f"In the output folder: {place.as_posix()}")


def workflow_metadata(prompt: Mapping[str, Any] | None, extra: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the header fields in which ComfyUI looks for a workflow, unless it was started with --disable-metadata."""
    if host("comfy.cli_args:args").disable_metadata:
        return {}
    fields = {}
    if extra and "workflow" in extra:
        fields["workflow"] = json.dumps(extra["workflow"])
    if prompt:
        fields["prompt"] = json.dumps({node_id: _without_fingerprint(node) for node_id, node in prompt.items()})
    return fields


def _without_fingerprint(node: Mapping[str, Any]) -> dict[str, Any]:
    """The host notes each node's file fingerprint in the prompt, which would make equal jobs differ."""
    return {key: value for key, value in node.items() if key != "is_changed"}
