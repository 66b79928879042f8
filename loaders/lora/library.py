"""Find a LoRA among someone's files, by a name as other people's machines and prompts give it."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.wording import first_few
from ..files.container import SUFFIXES
from ..files.hashes import SourceHashes
from ..files.sources import weights_files_under
from ..files.stored import SourceFile
from ..recipe.metadata import phrases_of
from .index import HASH_DIGITS, Entry, by_weights, first_with_hash, learn_data_hash, remembered, store_index, up_to_date
from .near_names import NearNames

MayRead = Callable[[int, int], bool]
"""Asked before each file is read whole, with how many have been and how many there are."""

_MOST_CANDIDATES = 8
_PHRASES_SEARCHED = 3
NAMED_BY_THEIR_FOLDERS = ("adapter_model", "pytorch_lora_weights")
_NOT_IN_A_TAG = re.compile("[:<>\uff1a\uff1c\uff1e]")


class Match(NamedTuple):
    """The LoRA that a name means."""

    name: str
    note: str = ""
    """How it was found, unless it is just where the name says."""
    warning: str = ""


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


def read_all(done: int, total: int) -> bool:
    """Let a search read as many files as it takes."""
    return True


def _first_of_each(keys: Mapping[str, object]) -> list[str]:
    """The names, less any that has the same key as an earlier one."""
    first_names: dict[object, str] = {}
    for name, key in keys.items():
        first_names.setdefault(key, name)
    return list(first_names.values())


class Library:
    """The names of some LoRAs. `place` says where they are, and `remedy` how to add one."""

    def __init__(self, names: Sequence[str], path_of: Callable[[str], Path | None], place: str, remedy: str) -> None:
        self._names = names
        self._path_of = cache(path_of)
        self._place = place
        self._remedy = remedy
        self._by_stem: dict[str, list[str]] = {}
        for name in names:
            self._by_stem.setdefault(_stem(_parts(name)[-1]), []).append(name)
        self._entries: dict[str, Entry] = {}
        self._are_entries_fresh = False
        self._by_output_name: dict[str, list[str]] = {}
        self._near_names: tuple[NearNames, NearNames] | None = None

    def look_again(self) -> None:
        """Have the next name that is not found check every file for changes. Later ones then share that look."""
        self._are_entries_fresh = False

    def find(self, name: str, sha256: str = "", may_read: MayRead = read_all) -> Match:
        """Return the LoRA with this hash, or else this file name, or else the one that was trained under this name."""
        by_hash = self._with_hash(name, sha256, may_read) if sha256 else None
        if by_hash:
            is_its_name = self._with_file_name(name) == [by_hash]
            return Match(by_hash, "" if is_its_name else f"{name[:200]} was found by its hash: {by_hash}.")
        match = self._with_name(name)
        if not sha256:
            return match
        return match._replace(warning=f"{match.name} has another hash than the picture's. It may be another version.")

    def with_version(self, version: int) -> str | None:
        """The LoRA whose sidecar has this id of Civitai's."""
        return next((name for name, entry in self._all_entries().items() if version in entry.versions), None)

    def count_unread(self) -> int:
        """How many LoRAs would have to be read whole before a hash is known to be none of theirs."""
        return sum(not entry.has_data_hash for entry in self._all_entries().values())

    def _with_name(self, name: str) -> Match:
        matches = self._each_file_once(self._with_file_name(name))
        if len(matches) == 1:
            is_there = _shared_folders(_parts(name), _parts(matches[0])) == len(_parts(name)) - 1
            return Match(matches[0], "" if is_there else f"{name[:200]} was found in another folder: {matches[0]}.")
        if not matches and name == without_suffix(name):
            matches = self._originals(self._trained_as(name))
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
        is_its_own = len(self._by_stem.get(_parts(bare)[-1], ())) == 1 and bare not in NAMED_BY_THEIR_FOLDERS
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
        if best and len(wanted) > 1 and not best[2] and _stem(file) in NAMED_BY_THEIR_FOLDERS:
            return []
        return [listed for listed in matches if fit(listed) == best]

    def _paths(self, names: Iterable[str]) -> dict[str, Path]:
        return {name: path for name in names if (path := self._path_of(name))}

    def _all_entries(self) -> dict[str, Entry]:
        if not self._are_entries_fresh:
            entries = up_to_date(self._paths(self._names))
            if entries != self._entries:
                self._entries, self._near_names = entries, None
                self._by_output_name = _by_output_name(entries)
            self._are_entries_fresh = True
        return self._entries

    def _trained_as(self, name: str) -> list[str]:
        """The LoRAs with this ss_output_name, which A1111 and Forge write in tags."""
        key = "/".join(_parts(name))
        known = self._by_output_name.get(key, [])
        if known and _by_output_name(up_to_date(self._paths(known))) == {key: known}:
            return known
        self._all_entries()
        return self._by_output_name.get(key, [])

    def _each_file_once(self, names: Sequence[str]) -> list[str]:
        """A linked folder may list one file under several names."""
        if len(names) < 2:
            return list(names)
        return _first_of_each({name: os.path.realpath(self._path_of(name) or name) for name in names})

    def _originals(self, names: Sequence[str]) -> list[str]:
        """Leave out edited and shrunk copies, which keep the name that their source was trained under."""
        if len(names) < 2:
            return list(names)
        paths = self._paths([name for name in names if not self._entries[name].is_our_copy] or names)
        weights = by_weights(paths.values())
        return _first_of_each({name: weights[path] for name, path in paths.items()})

    def _with_hash(self, name: str, sha256: str, may_read: MayRead) -> str | None:
        """The LoRA whose hash starts so. No file is read whole while a header or a sidecar may tell."""
        namesakes = self._paths([*self._with_file_name(name), *self._by_stem.get(_stem(_parts(name)[-1]), ())])
        for entries in (partial(up_to_date, namesakes), self._all_entries):
            found = first_with_hash(entries(), sha256)
            if found:
                return found
        if len(sha256) != HASH_DIGITS:  # then it is of the whole file, which it takes too long to read all for
            with SourceHashes() as hashes:
                whole = ((listed, hashes.result(SourceFile.at(path))) for listed, path in namesakes.items())
                return next((listed for listed, digits in whole if digits.startswith(sha256)), None)
        if not self.count_unread():
            return None
        return self._read_until_found(sha256, [*namesakes, *self._trained_as(name), *self._alike(name)], may_read)

    def _read_until_found(self, sha256: str, likeliest: Sequence[str], may_read: MayRead) -> str | None:
        entries = {listed: self._entries[listed] for listed in likeliest if listed in self._entries} | self._entries
        unread = self._paths(listed for listed, entry in entries.items() if not entry.has_data_hash)
        try:
            for done, (listed, path) in enumerate(unread.items()):
                if not may_read(done, len(unread)):
                    break
                learn_data_hash(path, entries[listed])
                if first_with_hash({listed: entries[listed]}, sha256):
                    return listed
        finally:
            store_index()
        return None

    def _alike(self, name: str) -> list[str]:
        """The LoRAs with nearly this file name or trigger word. No header is read just to suggest one."""
        if self._near_names is None:
            words = []
            for listed, entry in (self._entries or remembered(self._paths(self._names))).items():
                words += [(phrase, listed) for phrase in phrases_of(entry.trigger_words)[:_PHRASES_SEARCHED]]
            stems = ((stem, listed) for stem, names in self._by_stem.items() for listed in names)
            self._near_names = NearNames(stems), NearNames(words)
        by_name, by_word = (one.near(_stem(_parts(name)[-1]), _MOST_CANDIDATES) for one in self._near_names)
        half = _MOST_CANDIDATES // 2
        return list(dict.fromkeys([*by_name[:half], *by_word[:half], *by_name, *by_word]))[:_MOST_CANDIDATES]


def _by_output_name(entries: Mapping[str, Entry]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, entry in entries.items():
        if entry.output_name:
            names.setdefault("/".join(_parts(entry.output_name)), []).append(name)
    return names


def library_in(folders: Sequence[Path]) -> Library:
    """The LoRAs in some folders and their subfolders, each named by its whole path."""
    files = weights_files_under(folders)
    place = first_few(str(folder.absolute()) for folder in folders)
    return Library(
        list(dict.fromkeys(map(str, files))), Path, place, f"Correct the name, or name its folder{hint('--search')}."
    )
