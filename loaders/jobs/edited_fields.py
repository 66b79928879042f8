"""Work out which fields of a header an edit changes."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few
from ..families.settings import SETTINGS_FIELD
from ..families.survey import holds_a_lora
from ..files.container import Container
from ..files.editing import Changes, applied
from ..files.gguf_reading import raw_header
from ..files.proof import PROOF_FIELD, proven_keys
from ..files.shards import open_set
from ..files.sources import has_library_name, one_set
from ..lora.peft import CONFIG_FILE, read_config
from ..lora.peft import HEADER_FIELD as PEFT_FIELD
from ..lora.sidecars import header_triggers, triggers_of
from ..recipe.as_json import header_text
from ..recipe.disclosure import licences_and_credits
from ..recipe.mentions import other_mentions_removed
from ..recipe.metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS, is_made_anew, read_recipe
from ..recipe.model_card import (
    SPEC,
    THUMBNAIL_FIELD,
    other_spellings,
    settable_key,
    spec_version,
    thumbnail_without_text,
)
from ..recipe.privacy import shareable
from ..sinks.account import report_trimmed
from .api import open_checkpoint
from .verify import proof_for

_MOST_QUOTED = 300
_TRAINING = "training"
_RECIPE = "recipe"
_NAMES_OF_TRIGGERS = (TRIGGER_FIELD, TRIGGER_FIELD.removeprefix(SPEC))
_HASHES_OF_THE_DATA = ("sshs_model_hash", "sshs_legacy_hash")
"""A1111 knows a LoRA by these, and an edit leaves them true."""


class NothingToRemoveError(WeightloomError):
    """The file lacks what was to be taken out."""


def asked_changes(container: Container, card: Mapping[str, str], removals: Sequence[str], report: Report) -> Changes:
    """Return the fields that really change. Where a header says one thing twice, or the recipe repeats it, all do."""
    metadata = container.metadata
    wanted: dict[str, str | None] = {}
    absent = []
    for name in removals:
        removal = _removal(name, container, applied(metadata, wanted))
        if any(key in removal and removal[key] is None for key in card):
            raise WeightloomError(f"{name[:60]!r} is both given a value and removed. Choose one.")
        if not _real_changes(container, _removal(name, container, metadata)):
            absent.append(name)
        wanted |= removal

    if TRIGGER_FIELD in card and card[TRIGGER_FIELD] != metadata.get(TRIGGER_FIELD):
        wanted |= _with_new_triggers(applied(metadata, wanted), card[TRIGGER_FIELD])
    for key, value in card.items():
        wanted |= dict.fromkeys([key, *other_spellings(key, metadata)], value)
    changes = _real_changes(container, wanted)

    for name in absent:
        lack = f"{container.file.name} has no {name[:60]} to take out"
        # After a mistyped name, the copy would pass for cleaned.
        if not changes or not _is_known_name(name.strip()):
            raise NothingToRemoveError(f"{lack}, so nothing was written. Inspect lists the fields that it has.")
        report.note(f"{lack}.")
    _refuse_other_types(container, changes)
    return changes


def _real_changes(container: Container, wanted: Changes) -> Changes:
    changes = {}
    for key, text in wanted.items():
        removes_an_array = text is None and key in container.arrays
        if container.metadata.get(key) != text or removes_an_array:
            changes[key] = text
    return changes


def _is_known_name(name: str) -> bool:
    """True for a name that cannot be a slip: a field of a model card, or a group of fields."""
    return name.lower() in (_TRAINING, _RECIPE, *WORKFLOW_FIELDS, RECIPE_FIELD) or settable_key(name) != name


def _removal(name: str, container: Container, metadata: Mapping[str, str]) -> Changes:
    """Return the changes that take a field, or a group of fields, out of this metadata."""
    name = name.strip()
    if name.lower() == "workflow":
        return {**dict.fromkeys(WORKFLOW_FIELDS), **plain_thumbnail(metadata)}
    if name.lower() == _TRAINING:
        return _without_training(metadata, is_lora=holds_a_lora(container.weights))
    if name.lower() in (_RECIPE, RECIPE_FIELD):
        return {**licences_and_credits(metadata), RECIPE_FIELD: None}
    if name in WORKFLOW_FIELDS:
        return {name: None}
    try:
        key = settable_key(name)
    except WeightloomError:
        raise WeightloomError(f"{name[:60]!r} is needed to read or check the file, so it stays. Leave it in.") from None
    keys = [key, *other_spellings(key, metadata)]
    return {**other_mentions_removed(metadata, keys), **dict.fromkeys(keys)}


def _without_training(metadata: Mapping[str, str], *, is_lora: bool) -> Changes:
    """Leave what a new file could have. What its owner typed stays too, and so do its workflow and its hashes."""
    allowed = shareable(metadata, keeps_unknown=not is_lora).fields
    card = (read_recipe(metadata) or {}).get("card")
    staying = (*(card if isinstance(card, dict) else ()), *WORKFLOW_FIELDS, *_HASHES_OF_THE_DATA)
    return {key: allowed.get(key) for key in metadata if key not in staying and not is_made_anew(key)}


def plain_thumbnail(metadata: Mapping[str, str]) -> Changes:
    """Return the change that takes any workflow or prompt out of the thumbnail."""
    url = metadata.get(THUMBNAIL_FIELD, "")
    plain = thumbnail_without_text(url) if url else ""
    return {THUMBNAIL_FIELD: plain} if plain and plain != url else {}


def _with_new_triggers(metadata: Mapping[str, str], words: str) -> Changes:
    """Return the changes that leave the old trigger words nowhere, and have a rebuild give these."""
    changes = other_mentions_removed(metadata, [TRIGGER_FIELD])
    recipe = read_recipe({**metadata, **changes})
    if recipe and isinstance(recipe.setdefault("card", {}), dict):
        recipe["card"][TRIGGER_FIELD] = words
        changes[RECIPE_FIELD] = header_text(recipe)
    return changes


def _refuse_other_types(container: Container, changes: Changes) -> None:
    """A GGUF file's numbers and lists would no longer be read if they became text."""
    if not container.is_gguf:
        return
    raw = raw_header(container.file)
    for key, value in changes.items():
        if value is not None and key in raw.fields and key not in raw.text_fields:
            raise WeightloomError(
                f"{key[:60]} in {container.file.name} is not text, so it cannot be set. Leave it out."
            )


def from_sidecars(container: Container, asked: Changes, removals: Sequence[str], report: Report) -> Changes:
    """Return the fields that the copy needs in order to act as its source, which had them from the files beside it."""
    metadata = container.metadata
    tensors = open_set(one_set(container.file.path), any_type=True)
    fields: dict[str, str] = {}
    config = None if PEFT_FIELD in metadata else read_config(tensors)
    if config:
        settings = shareable({PEFT_FIELD: json.dumps(config.by_component[""])}, keeps_unknown=False)
        fields |= settings.fields
        report_trimmed(settings, report)
        report.note(f"Its strength was in {CONFIG_FILE}, and is now in its header.")
    if has_library_name(container.file.path):
        with suppress(WeightloomError):  # a model that does not open has no settings to keep
            checkpoint = open_checkpoint(container.file.path)
            if SETTINGS_FIELD in checkpoint.metadata:
                fields[SETTINGS_FIELD] = checkpoint.metadata[SETTINGS_FIELD]

    remaining = applied(metadata, asked)
    is_named = TRIGGER_FIELD in asked or any(name.strip().lower() in _NAMES_OF_TRIGGERS for name in removals)
    words = triggers_of(tensors, report)
    if words and words != header_triggers(remaining) and not is_named:
        fields |= dict.fromkeys([TRIGGER_FIELD, *other_spellings(TRIGGER_FIELD, remaining)], words)
        report.note(f"Its trigger words are now in its header: {words[:_MOST_QUOTED]}")
    return {key: value for key, value in fields.items() if metadata.get(key) != value}


def own_fields(
    container: Container, changes: Changes, card_keys: Collection[str], report: Report, on_read: Callable[[int], None]
) -> Changes:
    """Return what must change as well for the header to stay true. A new proof takes a pass over the file."""
    metadata = container.metadata
    given = applied({}, changes)
    edited = applied(metadata, changes)
    fields: dict[str, str | None] = {key: value for key, value in spec_version(given).items() if key not in metadata}

    recipe = read_recipe(edited) or {}
    card = recipe.get("card")
    if isinstance(card, dict) and card.keys() & given.keys():  # or a rebuild would bring the old value back
        card = {key: given.get(key, value) for key, value in card.items()}
        fields[RECIPE_FIELD] = header_text({**recipe, "card": card})

    meaningful = [key for key in proven_keys({**metadata, **changes}) if key in changes]
    chosen = [key for key in meaningful if key in card_keys or changes[key] is None]
    if chosen:
        report.warn(f"Programs go by {first_few(chosen)} when they use this file, so it may now draw differently.")
    if meaningful and PROOF_FIELD in metadata:
        arrays = {key: read for key, read in container.arrays.items() if key not in changes}
        fields[PROOF_FIELD] = proof_for(replace(container, metadata=edited, arrays=arrays), on_read)
    return fields
