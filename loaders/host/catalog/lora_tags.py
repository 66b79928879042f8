"""LoRA tags in a prompt, such as <lora:name:0.8>, and the tags and hashes that credit a stack."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...core.errors import WeightloomError
from ...core.numbers import MAX_FACTOR, is_factor, read_number
from ...core.wording import first_few
from ...files.container import SUFFIXES
from ...files.hashes import SourceHashes, civitai_hash
from ...files.sources import locate
from ...recipe.lora import MAX_LORAS, Lora
from ..execution import progress_bar
from . import dropdowns

_TAG = re.compile(r"<(?:lora|lyco):([^<>]*)>", re.IGNORECASE)
_MOST_CANDIDATES = 8
_PEFT_NAME = "adapter_model"


class Tag(NamedTuple):
    """One tag. Its name is as it was typed, until `find_lora` is asked."""

    name: str
    strength: float
    strength_clip: float


def read_tags(text: str) -> list[Tag]:
    """Parse the tags in a text. With two numbers, the first is the model's and the second the text encoder's."""
    found = _TAG.findall(text)
    if len(found) > MAX_LORAS:
        raise WeightloomError(f"The text has {len(found):,} LoRA tags, over the limit of {MAX_LORAS}. Remove some.")
    return [_read_tag(inside) for inside in found]


def _read_tag(inside: str) -> Tag:
    name, *numbers = (part.strip() for part in inside.split(":"))
    try:
        strengths = [read_number(number or "1") for number in numbers] or [1.0]
    except ValueError:
        strengths = []
    if not name or len(strengths) not in (1, 2) or not all(map(is_factor, strengths)):
        raise WeightloomError(
            f"The tag <lora:{inside[:120]}> cannot be read. Write <lora:name:0.8>, or <lora:name:0.8:0.5> for the "
            f"model and the text encoder, within ±{MAX_FACTOR:,}."
        )
    return Tag(name, strengths[0], strengths[-1])


def without_tags(text: str) -> str:
    """Return the text less its tags, and less the commas and spaces that only kept them apart from the rest."""
    pieces = _TAG.split(text)[::2]
    result = pieces[0]
    for piece in pieces[1:]:
        before, after = result.rstrip(" "), piece.lstrip(" ")
        if not before.strip() or before.endswith((",", "\n")):
            after = after.removeprefix(",").lstrip(" ")
        needs_space = before and after and not before.endswith(("\n", "(")) and not after.startswith((",", "\n", ")"))
        result = f"{before} {after}" if needs_space else before + after
    return result.strip(", \r\n") if len(pieces) > 1 else result


def _spelling(name: str) -> str:
    """A name as it is compared: in any case, with either slash."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def find_lora(name: str) -> str:
    """Return the listed LoRA that a tag's name means: by its whole path, or else by the end of it."""
    wanted = _spelling(name)
    spellings = {}
    for listed in dropdowns.names_on("lora"):
        spellings[listed] = _spelling(listed if wanted.endswith(SUFFIXES) else _without_suffix(listed))
    matches = [listed for listed, spelling in spellings.items() if spelling == wanted]
    matches = matches or [listed for listed, spelling in spellings.items() if spelling.endswith(f"/{wanted}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise WeightloomError(
            f"The tag's name {name[:120]!r} fits several LoRAs: {first_few(matches, _MOST_CANDIDATES)}. "
            "Write one of those in the tag."
        )
    by_bare_name = {spelling.rpartition("/")[2]: listed for listed, spelling in spellings.items()}
    alike = difflib.get_close_matches(wanted.rpartition("/")[2][:200], by_bare_name, _MOST_CANDIDATES)
    nearest = f" The nearest are {first_few([by_bare_name[one] for one in alike], _MOST_CANDIDATES)}." if alike else ""
    raise WeightloomError(
        f"No LoRA is called {name[:120]!r}.{nearest} Correct the tag, or put the file in models/loras and press R."
    )


def tags_of(entries: Sequence[tuple[str, float, float]]) -> str:
    """Return a tag for each listed LoRA and its strengths. It has a folder only where a bare name would not tell."""
    counts = Counter(_bare_name(listed).casefold() for listed in dropdowns.names_on("lora"))
    tags = []
    for listed, strength, strength_clip in entries:
        name = _bare_name(listed)
        if counts[name.casefold()] > 1 or name == _PEFT_NAME:
            name = _without_suffix(listed).replace("\\", "/")
        numbers = f"{strength:g}" if strength == strength_clip else f"{strength:g}:{strength_clip:g}"
        tags.append(f"<lora:{name}:{numbers}>")
    return " ".join(tags)


def _bare_name(listed: str) -> str:
    return _without_suffix(listed).replace("\\", "/").rpartition("/")[2]


def hashes_of(loras: Sequence[Lora]) -> str:
    """Return name:hash:weight for each LoRA, as image savers take them. A file's hash is remembered."""
    progress = progress_bar()
    entries = []
    with SourceHashes() as hashes:
        for number, lora in enumerate(loras):
            file = dropdowns.files_of_lora(locate(lora.source))[0]
            sha256 = hashes.result(file, while_waiting=partial(progress, number, len(loras)))
            name = re.sub("[:,]", "_", _without_suffix(file.name))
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
