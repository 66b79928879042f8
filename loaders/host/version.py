"""The one check by version. Everything else is detected by feature."""

from __future__ import annotations

import logging
import re
from functools import cache

from ..core.errors import WeightloomError
from .api import host

OLDEST = (0, 30)
_UNKNOWN_VERSION = "0.0"


@cache
def refuse_old_host() -> bool:
    """True if this ComfyUI is too old, which is logged once. js/weightloom.js says so in the browser."""
    try:
        version = str(host("comfyui_version:__version__"))
    except WeightloomError:
        version = _UNKNOWN_VERSION
    major_and_minor = tuple(int(number) for number in re.findall("[0-9]+", version)[:2])
    if major_and_minor >= OLDEST:
        return False
    logging.getLogger("weightloom").error(
        "Weightloom needs ComfyUI %d.%d or newer, and this is %s. Update ComfyUI, then restart it.",
        *OLDEST,
        "an older one" if version == _UNKNOWN_VERSION else version,
    )
    return True
