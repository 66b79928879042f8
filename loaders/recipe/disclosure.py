"""What a file's recipe tells of its sources, and what must stay of them when it is taken out."""

from __future__ import annotations

from collections.abc import Mapping

from ..core.hints import hint
from ..core.wording import counted, first_few
from .mentions import objects_in
from .metadata import CREDITS_FIELD, inherited, read_recipe


def what_it_tells(metadata: Mapping[str, str]) -> str:
    """One line for a report. It is empty for a file with no recipe."""
    recipe = read_recipe(metadata)
    if recipe is None:
        return ""
    sources = [step for step in objects_in(recipe) if "source" in step and "files" in step]
    if not sources:
        return "Its recipe names no source file."
    names = list(dict.fromkeys(str(step["source"]) for step in sources))
    facts = ["names", "hashes"]
    for key, fact in (("credit", "credits"), ("trigger_words", "trigger words")):
        if any(step.get(key) for step in sources):
            facts.append(fact)
    return (
        f"Its recipe tells anyone the {', '.join(facts[:-1])} and {facts[-1]} of {counted(len(names), 'source')}: "
        f"{first_few(names)}. Edit File's remove_recipe takes it out{hint('weightloom edit --remove recipe')}."
    )


def licences_and_credits(metadata: Mapping[str, str]) -> dict[str, str]:
    """The header's licences and credits, with those that only its recipe has."""
    found = []
    for step in objects_in(read_recipe(metadata)):
        licence, credit = step.get("licence"), step.get("credit")
        if isinstance(licence, dict):
            found.append({key: str(text) for key, text in licence.items()})
        if isinstance(credit, dict) and credit:
            found.append({CREDITS_FIELD: " by ".join(str(credit[key]) for key in ("title", "author") if key in credit)})
    return inherited([], licences_from=[metadata, *found])
