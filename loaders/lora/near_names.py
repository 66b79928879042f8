"""Find the texts that are nearly what someone typed, among tens of thousands."""

from __future__ import annotations

import heapq
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher

_LONGEST = 200
_SHORTLIST = 100
_LEAST_ALIKE = 0.6
_LEAST_CONTAINED = 0.8


def _plain(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text[:_LONGEST]).casefold()))


def _triples(text: str) -> set[str]:
    padded = f" {text} "
    return {padded[start : start + 3] for start in range(len(text))}


def _likeness(typed: str, text: str) -> float:
    """How alike two texts are, or a text and some words in a row of the other. 0 if they are not."""
    whole = SequenceMatcher(None, typed, text).ratio()
    words, count = text.split(), len(typed.split())
    parts = (" ".join(words[start : start + count]) for start in range(len(words)))
    part = max(SequenceMatcher(None, typed, part).ratio() for part in parts)
    return max(whole if whole >= _LEAST_ALIKE else 0, part if part >= _LEAST_CONTAINED else 0)


class NearNames:
    """Some names, each to be found by one or more texts."""

    def __init__(self, texts_and_names: Iterable[tuple[str, str]]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for text, name in texts_and_names:
            self._names[_plain(text)].append(name)
        self._with_triple: dict[str, list[str]] = defaultdict(list)
        for text in self._names:
            for triple in _triples(text):
                self._with_triple[triple].append(text)

    def near(self, typed: str, count: int) -> list[str]:
        """The names whose texts have all the typed words, and then those that are spelt nearly like them."""
        typed = _plain(typed)
        containing = list(self._names) if typed else []
        for word in typed.split():
            containing = [text for text in containing if word in text]

        shared: Counter[str] = Counter()
        for triple in _triples(typed):
            shared.update(self._with_triple.get(triple, ()))
        shortlist = heapq.nsmallest(_SHORTLIST, shared, key=lambda text: (-shared[text], len(text), text))
        likeness = {text: _likeness(typed, text) for text in shortlist}
        alike = sorted(filter(likeness.get, shortlist), key=lambda text: -likeness[text])
        texts = [*heapq.nsmallest(count, containing, key=len), *alike]
        return list(dict.fromkeys(name for text in texts for name in self._names[text]))[:count]
