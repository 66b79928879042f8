"""Find a LoRA among someone's files, by a name as other people's machines and prompts give it."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.wording import first_few
from ..files.container import SUFFIXES
from .output_names import output_names

_MOST_CANDIDATES = 8
_NAMED_BY_THEIR_FOLDERS = ("adapter_model", "pytorch_lora_weights")
_NOT_IN_A_TAG = re.compile("[:<>\uff1a\uff1c\uff1e]")


class Match(NamedTuple):
    """The LoRA that a name means."""

    name: str
    note: str = ""
    """How it was found, unless it is just where the name says."""


class NoMatchError(WeightloomError):
    """A name means no LoRA, or several."""

    def __init__(self, message: str, candidates: Sequence[str]) -> None:
        super().__init__(message)
        self.candidates = list(candidates[:_MOST_CANDIDATES])


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _parts(name: str) -> tuple[str, ...]:
    """A name's folders and file, as they are compared: in any case, with any slashes, and without stray spaces."""
    plain = _NOT_IN_A_TAG.sub("_", unicodedata.normalize("NFC", name).casefold())
    parts = [" ".join(part.split()) for part in re.split(r"[\\/]", plain.strip("\"' \ufeff"))]
    return tuple(part for part in parts if part not in ("", ".")) or ("",)


def _stem(file: str) -> str:
    return without_suffix(file).strip()


def _shared_folders(one: Sequence[str], other: Sequence[str]) -> int:
    """How many folders, from the innermost outwards, two names share."""
    count = 0
    for ours, theirs in zip(reversed(one[:-1]), reversed(other[:-1]), strict=False):
        if ours != theirs:
            break
        count += 1
    return count


class Library:
    """The names of some LoRAs. `place` says where they are, and `remedy` how to add one."""

    def __init__(self, names: Sequence[str], path_of: Callable[[str], Path | None], place: str, remedy: str) -> None:
        self._names = names
        self._path_of = path_of
        self._place = place
        self._remedy = remedy
        self._by_stem: dict[str, list[str]] = {}
        for name in names:
            self._by_stem.setdefault(_stem(_parts(name)[-1]), []).append(name)
        self._by_output_name: dict[str, list[str]] = {}

    def find(self, name: str) -> Match:
        """Return the LoRA with this file name, or failing that, the one that was trained under this name."""
        matches = self._with_file_name(name)
        if len(matches) == 1:
            is_there = _shared_folders(_parts(name), _parts(matches[0])) == len(_parts(name)) - 1
            return Match(matches[0], "" if is_there else f"{name[:200]} was found in another folder: {matches[0]}.")
        if not matches and name == without_suffix(name):
            matches = self._trained_as(name)
            if len(matches) == 1:
                return Match(matches[0], f"{name[:200]} is the name that {matches[0]} was trained under.")
        if matches:
            listed = first_few(matches, _MOST_CANDIDATES)
            raise NoMatchError(f"The name {name[:200]!r} fits several LoRAs: {listed}. Choose one of those.", matches)
        alike = self._alike(name)
        nearest = f" The nearest are {first_few(alike, _MOST_CANDIDATES)}." if alike else ""
        raise NoMatchError(f"{name[:200]} is not in {self._place}.{nearest} {self._remedy}", alike)

    def name_for_tag(self, listed: str) -> str:
        """The shortest name that a tag can have for this LoRA."""
        path = _NOT_IN_A_TAG.sub("_", listed.replace("\\", "/"))
        bare = without_suffix(path).rpartition("/")[2]
        is_its_own = len(self._by_stem.get(_parts(bare)[-1], ())) == 1 and bare not in _NAMED_BY_THEIR_FOLDERS
        for name in (bare, without_suffix(path)) if is_its_own else (without_suffix(path),):
            if self._with_file_name(name.strip()) == [listed]:
                return name
        return path

    def _with_file_name(self, name: str) -> list[str]:
        """The LoRAs of this file name whose folders fit best."""
        wanted = _parts(name)
        file = wanted[-1]
        suffix = file.removeprefix(without_suffix(file))
        matches = []
        if suffix:
            matches = [one for one in self._by_stem.get(_stem(file), ()) if one.lower().endswith(suffix)]
        matches = matches or self._by_stem.get(file, [])

        def fit(listed: str) -> tuple[bool, bool, int]:
            parts = _parts(listed)
            is_exact = name.replace("\\", "/") in (listed.replace("\\", "/"), without_suffix(listed).replace("\\", "/"))
            return is_exact, parts[:-1] == wanted[:-1], _shared_folders(parts, wanted)

        best = max(map(fit, matches), default=None)
        if best and len(wanted) > 1 and not best[2] and _stem(file) in _NAMED_BY_THEIR_FOLDERS:
            return []
        return [listed for listed in matches if fit(listed) == best]

    def _trained_as(self, name: str) -> list[str]:
        """The LoRAs with this ss_output_name, which A1111 and Forge write in tags."""
        key = "/".join(_parts(name))
        known = self._by_output_name.get(key, [])
        if known and self._read_output_names(known) == {key: known}:
            return known
        self._by_output_name = self._read_output_names(self._names)
        return self._by_output_name.get(key, [])

    def _read_output_names(self, names: Sequence[str]) -> dict[str, list[str]]:
        paths = {name: path for name in names if (path := self._path_of(name))}
        by_output_name: dict[str, list[str]] = {}
        for name, output_name in zip(paths, output_names(list(paths.values())), strict=True):
            if output_name:
                by_output_name.setdefault("/".join(_parts(output_name)), []).append(name)
        return by_output_name

    def _alike(self, name: str) -> list[str]:
        """The LoRAs whose names have all of this one's words, and then those that are spelt nearly like it."""
        stem = _stem(_parts(name)[-1])[:200]
        words = re.findall(r"[^\W_]+", stem)
        stems = [one for one in self._by_stem if words and all(word in one for word in words)]
        stems.sort(key=len)
        stems += difflib.get_close_matches(stem, self._by_stem, _MOST_CANDIDATES)
        return [listed for one in dict.fromkeys(stems) for listed in self._by_stem[one]][:_MOST_CANDIDATES]


def library_in(folders: Sequence[Path]) -> Library:
    """The LoRAs in some folders and their subfolders, each named by its whole path."""
    files = [path for folder in folders for path in sorted(folder.rglob("*")) if path.suffix.lower() in SUFFIXES]
    place = first_few(str(folder.absolute()) for folder in folders)
    return Library(
        list(dict.fromkeys(map(str, files))), Path, place, f"Correct the name, or name its folder{hint('--search')}."
    )
