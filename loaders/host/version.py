"""The one check by version. Everything else is detected by feature."""

from __future__ import annotations

import logging
import re
from functools import cache

from ..core.errors import WeightloomError
from .api import host

OLDEST = (0, 30)


@cache
def refuse_old_host() -> bool:
    """Whether this ComfyUI is too old, said once in the log. js/weightloom.js says it in the browser."""
    try:
        version = str(host("comfyui_version:__version__"))
    except WeightloomError:
        version = "0.0"
    if tuple(int(number) for number in re.findall("[0-9]+", version)[:2]) >= OLDEST:
        return False
    logging.getLogger("weightloom").error(
        "Weightloom needs ComfyUI %d.%d or newer, and this is %s. Update ComfyUI, then restart it.",
        *OLDEST,
        "an older one" if version == "0.0" else version,
    )
    return True
