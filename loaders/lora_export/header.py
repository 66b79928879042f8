"""The header of a new LoRA: what is still true of its inputs', and what it says of its base model."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence

from ..core.report import Report
from ..core.wording import first_few
from ..lora.conventions import base_model_of
from ..lora.depth import DEPTH_FIELD
from ..lora.names import Target
from ..lora.plan import LoraPlan
from ..recipe.metadata import TAGS_FIELD, common_tags, inherited, is_made_anew, joined_triggers

Header = Mapping[str, str]

RANK_FIELDS = ("ss_network_dim", "ss_network_alpha")
_BASE_MODEL_FIELDS = ("ss_base_model_version", "modelspec.architecture")
# The fields that describe an input's own tensors or bytes, or the workflow that made it.
_UNTRUE_OF_A_REWRITE = (
    *("ss_network_args", "lycoris_config", "lora_adapter_metadata"),
    *("sshs_model_hash", "sshs_legacy_hash", "prompt", "workflow"),
)
_ADAPTER_TYPE_FIELD = "ss_network_module"


def of_one_lora(target: Target, plans: Sequence[LoraPlan], bases: Sequence[Header], report: Report) -> dict[str, str]:
    """The header of one LoRA, rewritten: all that is still true. `plans` are those for each model that it changes."""
    untrue = list(_UNTRUE_OF_A_REWRITE)
    updates = [update for plan in plans for update in plan.updates]
    if any(update.kind not in ("LoRA", "diff") or update.needs_weight for update in updates):
        untrue.append(_ADAPTER_TYPE_FIELD)

    original = plans[0].metadata
    left_out = [key for key in untrue if key in original]
    if left_out:
        report.note(f"Left out of its header, since they describe the old file: {first_few(left_out, len(untrue))}.")
    kept = {key: value for key, value in original.items() if key not in untrue and not is_made_anew(key)}
    licences = inherited([], licences_from=[original, *bases])
    return {**_base_model(target, []), **kept, **licences, **_depth(target)}


def of_several(
    target: Target, *, loras: Sequence[Header] = (), tuned: Sequence[Header] = (), licensed: Sequence[Header]
) -> dict[str, str]:
    """The header of a combination of `loras`, or of an extraction from `tuned` models, with all these licences."""
    trained = [*loras, *tuned]
    header = {**_base_model(target, loras), **inherited([], licences_from=licensed), **joined_triggers(trained)}
    tags: dict[str, int] = {}
    for source in trained:
        tags.update(common_tags(source))
    if tags:
        header[TAGS_FIELD] = json.dumps({"merged": tags})
    return header | _depth(target)


def with_ranks(header: Header, ranks: Collection[int]) -> dict[str, str]:
    """The header with the new LoRA's rank, which is its alpha too, if it stated the old one's."""
    distinct = set(ranks)
    rank = str(distinct.pop()) if len(distinct) == 1 else "Dynamic"  # as sd-scripts writes after resizing
    return {key: rank if key in RANK_FIELDS else value for key, value in header.items()}


def _base_model(target: Target, loras: Sequence[Header]) -> dict[str, str]:
    """The fields that state the base model: as the LoRAs do if they agree, and otherwise as its trainers would."""
    family = target.family
    fields = dict(base_model_of(target.shapes) if family.is_generic else family.lora.base_model)
    for key in _BASE_MODEL_FIELDS:
        stated = {header[key] for header in loras if header.get(key)}
        if len(stated) == 1:
            fields[key] = stated.pop()
    return fields


def _depth(target: Target) -> dict[str, str]:
    return {DEPTH_FIELD: str(target.depth)} if target.family.blocks.depths else {}
