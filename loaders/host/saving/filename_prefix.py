"""A filename_prefix: where in the output folder it leads, or why it cannot be used."""

from __future__ import annotations

import itertools
import os
import re
import time
from pathlib import Path, PureWindowsPath

from ...core.errors import WeightloomError
from ...files.container import GGUF_SUFFIX
from ...files.output import SUFFIX, Output
from ..api import host

_SYNONYMS = {"unet": "diffusion_models", "text_encoders": "clip"}
_MAX_NAME_BYTES = 200
# The frontend's letters, in which h is the hour of 24.
_DATE_FIELDS = {"yyyy": "%Y", "yy": "%y", "M": "%m", "d": "%d", "h": "%H", "m": "%M", "s": "%S"}
PRECISION_FIELD = "%precision%"


def _with_date(prefix: str) -> str:
    """Fill in each %date:...%. The browser does so too, but not for text that comes through a link or the API."""
    now = time.localtime()

    def field(match: re.Match[str]) -> str:
        letters = match[0]
        digits = time.strftime(_DATE_FIELDS.get(letters) or _DATE_FIELDS[letters[0]], now)
        return str(int(digits)) if len(letters) == 1 else digits  # one letter has no leading zero

    def date(match: re.Match[str]) -> str:
        return re.sub("yyyy|yy|MM?|dd?|hh?|mm?|ss?", field, match[1])

    return re.sub("%date:([^%]*)%", date, prefix)


def _objection(part: str, *, is_folder: bool) -> str | None:
    """Return what is wrong with one folder or file name, and the remedy. None if nothing is."""
    character = re.search(r'[<>:"|?*]', part)
    if character:
        return f"has a {character[0]}, which Windows does not allow in a name. Take it out"
    if re.search(r"[\x00-\x1f\ud800-\udfff]", part):
        return "has a line break or another unprintable character. Type it again"
    if not part:
        return "has a name that is only spaces. Type a name there"
    if part.startswith("."):
        return "has a name that starts with a dot, so the lists would hide the file. Take the dot out"
    if is_folder and part.endswith("."):
        return "has a folder that ends in a dot, which Windows does not allow. Take the dot out"
    device = re.match(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", part, re.IGNORECASE)
    if device:
        return f"uses the name {device[1]}, which Windows keeps for a device. Choose another"
    if len(part.encode()) > _MAX_NAME_BYTES:
        return f"has a name over the limit of {_MAX_NAME_BYTES} bytes. Shorten it"
    return None


def read_prefix(filename_prefix: str) -> list[str]:
    """Check a filename_prefix, and return its folders followed by its name."""

    def refusal(cause: str) -> WeightloomError:
        return WeightloomError(f"The filename_prefix {filename_prefix[:80]!r} {cause}.")

    typed = PureWindowsPath(_with_date(filename_prefix).strip().removesuffix(SUFFIX).removesuffix(GGUF_SUFFIX))
    parts = [part.strip(" ") for part in typed.parts]
    if typed.anchor:
        raise refusal("is a full path, and saves go inside ComfyUI's output folder. Use a name, or folder/name")
    if ".." in parts:
        raise refusal("leads outside the output folder. Take out the ..")
    if not parts:
        raise refusal("has no name in it. Type one, such as my_model")
    for position, part in enumerate(parts, 1):
        cause = _objection(part, is_folder=position < len(parts))
        if cause:
            raise refusal(cause)
    return parts


def with_ending(filename_prefix: str, ending: str) -> str:
    """Return a filename_prefix with more text at the end of its name."""
    return "/".join(read_prefix(filename_prefix)) + ending


def new_output(filename_prefix: str, folder: str, suffix: str, *, always_numbered: bool) -> Output:
    """Return an output in this part of ComfyUI's output folder. It takes the next free number, or none if it may."""
    parts = read_prefix(filename_prefix)
    if len(parts) > 1 and _SYNONYMS.get(parts[0], parts[0]) == folder:
        del parts[0]  # the user has typed the folder too
    locate = host("folder_paths:get_save_image_path")
    root = host("folder_paths:get_output_directory")()
    what = f"The filename_prefix {filename_prefix[:80]!r}"
    try:
        parent, stem, counter, *_ = locate("/".join([folder, *parts]), root)
    except OSError as error:
        raise WeightloomError(f"{what} names a folder that cannot be made ({error.strerror}). Change it.") from error
    except Exception as error:  # the host's is a bare one
        raise WeightloomError(f"{what} follows a link that leads out of the output folder. Change it.") from error

    inside = Path(os.path.relpath(parent, Path(root, folder)))
    listed_folders = [Path(listed, inside) for listed in host("folder_paths:get_folder_paths")(folder)]

    def is_free(name: str) -> bool:
        """A file of the same name in another folder of the list would hide the new one."""
        return not any(os.path.lexists(Path(place, name)) for place in (parent, *listed_folders))

    def free_name(attempt: int) -> Path:
        numbered = (f"{stem}_{number:05}_{suffix}" for number in itertools.count(counter + attempt))
        plain = [] if always_numbered else [stem + suffix]
        return Path(parent, next(filter(is_free, itertools.chain(plain, numbered))))

    return Output(free_name(0), another=free_name)
