"""Remember what each save node wrote, so that an unchanged model is not written again while its file is there."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.errors import WeightloomError
from ...core.report import Chart, Report
from ...files.container import SUFFIXES
from ...files.hashes import cache_folder
from ...files.stored import SourceFile
from ..api import host
from ..graph import running_prompt
from ..prompts import Node, signatures_of

SAVE_WHEN = "save_when"


def save_signature(node_id: str | None, own_files: str) -> str | None:
    """A hash that is equal for saves that would write the same model, from any tab. None outside a run.

    `own_files` is the fingerprint of the files that the node itself reads.
    """
    prompt = dict(running_prompt())
    if node_id not in prompt:
        return None
    inputs = {name: value for name, value in prompt[node_id]["inputs"].items() if name != SAVE_WHEN}
    output_folder = host("folder_paths:get_output_directory")()
    state = [output_folder, own_files]  # in place of its fingerprint, which differs at each run
    prompt[node_id] = {"class_type": prompt[node_id]["class_type"], "inputs": inputs, "is_changed": state}
    return signatures_of(prompt, [node_id], more=_state_of)[node_id]


def _state_of(node: Node) -> object:
    """What can change a node's result while its inputs stay the same: its own fingerprint, and the files it names."""
    fingerprint = node.get("is_changed")
    if "NaN" in json.dumps(fingerprint, default=str):  # the host's way of saying that a node is never the same
        return os.urandom(8).hex()
    return [fingerprint, [_files_called(name) for name in _file_names_in(node["inputs"])]]


def _file_names_in(value: object) -> Iterator[str]:
    """Some nodes, such as Power Lora Loader, hold theirs inside objects."""
    if isinstance(value, str) and value.lower().endswith(SUFFIXES):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _file_names_in(inner)


def _files_called(name: str) -> list[str]:
    """The state of each model file of this name. The stock loaders have no fingerprint for theirs."""
    files = []
    for folder in host("folder_paths:folder_names_and_paths"):
        with suppress(WeightloomError, OSError, ValueError):
            path = host("folder_paths:get_full_path")(folder, name)
            if path:
                files.append(ascii(SourceFile.at(Path(path))))
    return sorted(set(files))


def _entry(signature: str) -> Path:
    return cache_folder() / "saves" / f"{signature}.json"


def _states(paths: Sequence[Path]) -> list[str]:
    """The state of each file, and of the files in each diffusers folder."""
    files = [file for path in paths for file in (path, *sorted(path.glob("*/*"))) if file.is_file()]
    return [ascii(SourceFile.at(file)) for file in files]


def remember(signature: str, read: Sequence[Path], report: Report) -> None:
    """Note what a save read, wrote and said. If that fails, it is only written again next time."""
    with suppress(OSError, WeightloomError):
        fields = {"read": read, "states": _states([*read, *report.written]), "report": asdict(report)}
        _entry(signature).parent.mkdir(parents=True, exist_ok=True)
        _entry(signature).write_text(json.dumps(fields, default=str), "utf-8")


def earlier_report(signature: str | None) -> Report | None:
    """The report of the same save, if it has been made and all that it read and wrote is still there, unchanged."""
    if signature is None:
        return None
    try:
        fields: dict[str, Any] = json.loads(_entry(signature).read_text("utf-8"))
        report = Report(**fields["report"])
        report.written = [Path(path) for path in report.written]
        if _states([*map(Path, fields["read"]), *report.written]) != fields["states"]:
            return None
        report.charts = [Chart(**chart) for chart in fields["report"]["charts"]]
    except (OSError, ValueError, KeyError, TypeError, WeightloomError):
        return None
    return report
