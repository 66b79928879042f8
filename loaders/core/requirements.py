"""Say which package is missing, and how to install it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import WeightloomError

REQUIREMENTS = {
    "blake3": "blake3",
    "filelock": "filelock",
    "gguf": "gguf",
    "huggingface_hub": "huggingface_hub",
    "numpy": "numpy",
    "PIL": "pillow",
    "platformdirs": "platformdirs",
    "google": "protobuf",
    "psutil": "psutil",
    "regex": "regex",
    "safetensors": "safetensors",
    "sentencepiece": "sentencepiece",
    "tqdm": "tqdm",
    "transformers": "transformers",
}
"""The packages in requirements.txt, by the names that they are imported under."""
_LIST = Path(__file__).parents[2] / "requirements.txt"


class MissingRequirementError(WeightloomError):
    """A package in requirements.txt is not installed."""


@contextmanager
def requirements_named() -> Iterator[None]:
    """Turn a failed import of one of our requirements into an error with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = REQUIREMENTS.get((error.name or "").partition(".")[0])
        if package is None:
            raise
        terminal = "Command Prompt" if sys.platform == "win32" else "a terminal"  # PowerShell runs no quoted path
        raise MissingRequirementError(
            f"Weightloom needs the Python package {package}, which is not installed. "
            f"Close ComfyUI if it is open, and run this in {terminal}: {_install_command()}"
        ) from None


def _install_command() -> str:
    words = [sys.executable]
    if sys.flags.no_user_site:  # as in the portable build, which would not see a package in the user's own folder
        words.append("-s")
    words += ["-m", "pip", "install", "-r", str(_LIST)]
    return " ".join(f'"{word}"' if " " in word else word for word in words)
