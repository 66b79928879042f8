"""Work out which fields of a header an edit changes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few
from ..families.settings import SETTINGS_FIELD
from ..files.container import Container
from ..files.editing import Changes
from ..files.gguf_reading import raw_header
from ..files.proof import PROOF_FIELD, proven_keys
from ..files.shards import open_set
from ..files.sources import has_library_name, one_set
from ..lora.peft import CONFIG_FILE, read_config
from ..lora.peft import HEADER_FIELD as PEFT_FIELD
from ..lora.sidecars import header_triggers, triggers_of
from ..recipe.as_json import header_text
from ..recipe.metadata import RECIPE_FIELD, TRIGGER_FIELD, WORKFLOW_FIELDS, read_recipe
from ..recipe.model_card import other_spellings, settable_key, spec_version
from ..recipe.privacy import other_mentions_removed, training_keys
from .api import open_checkpoint
from .verify import proof_for

_MOST_QUOTED = 300
_TRAINING = "training"


class NothingToRemoveError(WeightloomError):
    """The file lacks what was to be taken out."""


def asked_changes(container: Container, card: Mapping[str, str], removals: Sequence[str], report: Report) -> Changes:
    """Return the fields that really change. Where a header says one thing twice, or the recipe repeats it, all do."""
    metadata = container.metadata
    removed: list[str] = []
    absent = []
    for name in removals:
        keys = _keys_to_remove(name, metadata)
        if card.keys() & keys:
            raise WeightloomError(f"{name[:60]!r} is both given a value and removed. Choose one.")
        if not _holds_any(container, keys):
            absent.append(name)
        removed += keys

    wanted = {**other_mentions_removed(metadata, removed), **dict.fromkeys(removed)}
    for key, value in card.items():
        wanted |= dict.fromkeys(other_spellings(key, metadata), value)
    wanted |= card
    changes = {}
    for key, text in wanted.items():
        removes_an_array = text is None and key in container.arrays
        if metadata.get(key) != text or removes_an_array:
            changes[key] = text

    for name in absent:
        lack = f"{container.file.name} has no {name[:60]} to take out"
        # After a mistyped name, the copy would pass for cleaned.
        if not changes or not _is_known_name(name.strip()):
            raise NothingToRemoveError(f"{lack}, so nothing was written. Inspect lists the fields that it has.")
        report.note(f"{lack}.")
    _refuse_other_types(container, changes)
    return changes


def _holds_any(container: Container, keys: list[str]) -> bool:
    """True if one of these is a field of the header, or is repeated inside another field."""
    fields = {*container.metadata, *container.arrays}
    return not fields.isdisjoint(keys) or bool(other_mentions_removed(container.metadata, keys))


def _is_known_name(name: str) -> bool:
    """True for a name that cannot be a slip: a field of a model card, or a group of fields."""
    return name.lower() in (_TRAINING, *WORKFLOW_FIELDS, RECIPE_FIELD) or settable_key(name) != name


def _keys_to_remove(name: str, metadata: Mapping[str, str]) -> list[str]:
    name = name.strip()
    if name.lower() == "workflow":
        return list(WORKFLOW_FIELDS)
    if name.lower() == _TRAINING:
        return training_keys(metadata)
    if name in (*WORKFLOW_FIELDS, RECIPE_FIELD):
        return [name]
    try:
        key = settable_key(name)
    except WeightloomError:
        raise WeightloomError(f"{name[:60]!r} is needed to read or check the file, so it stays. Leave it in.") from None
    return [key, *other_spellings(key, metadata)]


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
    fields = {}
    config = None if PEFT_FIELD in metadata else read_config(tensors)
    if config:
        settings = dict(config.by_component[""])
        settings.pop("base_model_name_or_path", None)
        fields[PEFT_FIELD] = json.dumps(settings)
        report.note(f"Its strength was in {CONFIG_FILE}, and is now in its header.")
    if has_library_name(container.file.path):
        with suppress(WeightloomError):  # a model that does not open has no settings to keep
            checkpoint = open_checkpoint(container.file.path)
            if SETTINGS_FIELD in checkpoint.metadata:
                fields[SETTINGS_FIELD] = checkpoint.metadata[SETTINGS_FIELD]

    removed: list[str] = []
    for name in removals:
        removed += _keys_to_remove(name, metadata)
    remaining = applied(metadata, dict.fromkeys(removed))
    words = triggers_of(tensors, report)
    if words and words != header_triggers(remaining) and TRIGGER_FIELD not in (*asked, *removed):
        fields |= dict.fromkeys([TRIGGER_FIELD, *other_spellings(TRIGGER_FIELD, remaining)], words)
        report.note(f"Its trigger words are now in its header: {words[:_MOST_QUOTED]}")
    return {key: value for key, value in fields.items() if metadata.get(key) != value}


def applied(metadata: Mapping[str, str], changes: Changes) -> dict[str, str]:
    """Return a header's fields as they are after these changes."""
    return {key: value for key, value in {**metadata, **changes}.items() if value is not None}


def own_fields(
    container: Container, changes: Changes, asked: Changes, report: Report, on_read: Callable[[int], None]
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
    chosen = [key for key in meaningful if key in asked]
    if chosen:
        report.warn(f"Programs go by {first_few(chosen)} when they use this file, so it may now draw differently.")
    if meaningful and PROOF_FIELD in metadata:
        arrays = {key: read for key, read in container.arrays.items() if key not in changes}
        fields[PROOF_FIELD] = proof_for(replace(container, metadata=edited, arrays=arrays), on_read)
    return fields
