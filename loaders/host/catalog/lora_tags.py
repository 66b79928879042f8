"""The LoRAs in ComfyUI's folders that rows and tags name, and the tags and hashes that credit a stack."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from ...core.errors import WeightloomError
from ...files.hashes import SourceHashes, civitai_hash
from ...files.sources import locate
from ...lora.library import Library, Match, without_suffix
from ...recipe.lora import MAX_LORAS, Lora
from ..execution import progress_bar
from . import dropdowns
from .listing import Listing, in_folder, in_hub


def library() -> Library:
    """The LoRAs in the drop-downs."""
    return _library(in_folder("loras"), in_hub())


@lru_cache(maxsize=1)
def _library(*listings: Listing) -> Library:
    """The listings are only the cache's key."""
    remedy = "Put it there and press R to refresh, or choose another."
    return Library(dropdowns.names_on("lora"), partial(dropdowns.in_model_folders, "lora"), "models/loras", remedy)


def find_lora(name: str) -> Match:
    """Return the LoRA that a row names. It is usually just there, and then no list is needed."""
    if not re.search(r"[\\/]{2}", name):  # which other packs would not find
        with suppress(WeightloomError):
            dropdowns.resolve("lora", name)
            return Match(name)
    return library().find(name)


def hashes_of(loras: Sequence[Lora]) -> str:
    """Return name:hash:weight for each LoRA, as image savers take them. A file's hash is remembered."""
    progress = progress_bar()
    entries = []
    with SourceHashes() as hashes:
        for number, lora in enumerate(loras):
            file = dropdowns.files_of_lora(locate(lora.source))[0]
            sha256 = hashes.result(file, while_waiting=partial(progress, number, len(loras)))
            name = re.sub("[:,]", "_", without_suffix(file.name))
            entries.append(f"{name}:{civitai_hash(sha256)}:{lora.strength:g}")
    return ",".join(entries)


class TaggedFiles:
    """Notices when a LoRA that a tag named is replaced. The host asks that before a linked text is known."""

    def __init__(self) -> None:
        self._fingerprints: dict[str, str] = {}
        self._changes = 0

    def note(self, name: str) -> None:
        self._fingerprints.pop(name, None)
        self._fingerprints[name] = dropdowns.fingerprint("lora", name)
        if len(self._fingerprints) > MAX_LORAS:
            del self._fingerprints[next(iter(self._fingerprints))]

    def changes(self) -> int:
        """How often one has been found changed."""
        for name, fingerprint in list(self._fingerprints.items()):
            if dropdowns.fingerprint("lora", name) != fingerprint:
                del self._fingerprints[name]
                self._changes += 1
        return self._changes
