"""The options of a save: those that every save has, and the format of a saved model.

To add an option to every save, give it a field in SaveOptions and a keyword in SaveKeywords and from_keywords. Every
Python function then takes it. The command offers it in arguments.py, and the nodes in nodes/writing.py.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from ..core.errors import WeightloomError
from ..core.report import Progress, no_progress
from ..quant.precision import KEEP, Precision
from ..recipe.model_card import read_card

if TYPE_CHECKING:
    import torch

LAYOUTS = ("native", "diffusers")
SHARD_BYTES = 5 * 10**9
NO_PREFIX = "none"


class SaveKeywords(TypedDict, total=False):
    """The keywords that every Python function which writes a file takes."""

    force: bool
    """Replace the output if it exists."""
    progress: Progress | None
    """Called as progress(done, total), in bytes. Raising from it cancels the job and leaves nothing behind."""
    metadata: Mapping[str, Any] | None
    """The model card's fields, such as its title."""


@dataclass(frozen=True)
class SaveOptions:
    """What every save takes, whether it writes a model, a LoRA or a repack."""

    force: bool = False
    progress: Progress = no_progress
    card: Mapping[str, str] = field(default_factory=dict)
    """The model card, checked and under ModelSpec's names."""
    workflow: Mapping[str, str] = field(default_factory=dict)
    """The header fields that hold the workflow which made the file."""
    keep_training: bool = False
    """Whether the file keeps what a trainer recorded in its sources."""
    is_release: bool = False
    """Whether it is saved to be published, though it has no model card."""
    device: torch.device | str = "cpu"
    """Where the arithmetic runs."""
    free_memory: Callable[[int], None] = lambda size: None
    """Called before the work with the bytes that it needs on the device."""

    @classmethod
    def from_keywords(
        cls,
        device: str = "cpu",
        /,
        *,
        force: bool = False,
        progress: Progress | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> SaveOptions:
        """Check what a Python function was given."""
        _check_device(device)
        return cls(force=force, progress=progress or no_progress, card=read_card(metadata), device=device)


@dataclass(frozen=True)
class ModelFormat:
    """How a model is stored."""

    precision: Precision = KEEP
    layout: str = "native"
    prefix: str | None = None
    """What goes before every name in a native file, as the user typed it. None is the published one."""
    shard_bytes: int = SHARD_BYTES

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise WeightloomError(f"{self.layout!r} is not a layout. Choose {' or '.join(LAYOUTS)}.")
        if self.is_folder and self.prefix is not None:
            raise WeightloomError("A diffusers folder cannot have a key prefix. Clear it, or use layout native.")

    @property
    def is_folder(self) -> bool:
        return self.layout == "diffusers"


def key_prefix(text: str) -> str:
    """Return a prefix that a user typed, with its closing dot."""
    text = text.strip().strip("\"'")
    if not re.fullmatch(r"[\w.-]{0,200}", text):
        raise WeightloomError(f"{text[:60]!r} is not a key prefix. Use letters, digits and dots, as in transformer.")
    if text.lower() == NO_PREFIX or not text.strip("."):
        return ""
    return text.strip(".") + "."


def _check_device(device: str) -> None:
    if device == "cpu":
        return
    import torch

    from ..core.devices import is_out_of_memory

    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for a missing backend
        if is_out_of_memory(error):  # it is there, and the job will move to the CPU
            return
        raise WeightloomError(
            f"The device {device!r} is not available to torch. Use cpu, or check its name."
        ) from error
