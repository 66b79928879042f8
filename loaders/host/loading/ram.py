"""How much RAM is free, and asking the host to give back what it can spare."""

from __future__ import annotations

import gc

import psutil

from ..api import host

_LEAST_HEADROOM = 2 << 30


def _available() -> int:
    """Asked of the system, since a newer host counts its pinned memory as free."""
    return int(psutil.virtual_memory().available)


def _headroom() -> int:
    """The bytes to leave free for sampling and for other programs, as the host's own cache does."""
    return max(_LEAST_HEADROOM, int(host("comfy.memory_management:RAM_CACHE_HEADROOM")))


def free_ram() -> int:
    """The bytes that can be had without swapping, once the host has given back its pinned copies of weights."""
    options = host("comfy.cli_args:args")
    if options.high_ram or options.fast_disk:  # under which it gives none back for want of RAM
        return _available()
    # Only dynamic VRAM makes copies. What the plain patcher pins is the weights themselves.
    patchers = [entry.model for entry in host("comfy.model_management:current_loaded_models")]
    return _available() + sum(int(patcher.loaded_ram_size()) for patcher in patchers if patcher is not None)


def shortfall(needed: int) -> int:
    """How many more bytes would have to be free for these to fit with room to spare. 0 if they fit."""
    return max(0, needed + _headroom() - _available())


def ask_host_for(needed: int) -> None:
    """If RAM is short, have the host give back its pinned copies, and then the results of earlier runs."""
    if shortfall(needed):
        host("comfy.model_management:ensure_pin_budget")(needed + _headroom() - _LEAST_HEADROOM)
    if shortfall(needed):
        host("comfy.memory_management:extra_ram_release")(needed + _headroom())
        gc.collect()
