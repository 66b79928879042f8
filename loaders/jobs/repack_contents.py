"""What a repack's output holds: its tensors and its metadata, and what it lacks of each source."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.report import Report
from ..core.weights import Plain, Stored
from ..core.wording import first_few
from ..files.container import Container, parse_json
from ..files.shards import Tensors
from ..lora.peft import HEADER_FIELD as PEFT_FIELD
from ..lora.peft import read_config
from ..quant.markers import HEADER_FIELD as QUANTISATION_FIELD
from ..quant.markers import SIDE_TENSORS
from ..quant.policy import Capabilities, Layer, Policy
from ..quant.precision import KEEP
from ..recipe.metadata import CREDITS_FIELD, inherited, is_licence, is_made_anew

_REPACK = Capabilities("a repack")
_GIVE_A_PREFIX = "Give one of them a prefix, as in PREFIX=SOURCE."


@dataclass(frozen=True, eq=False)
class ShardSet:
    """One set of shards, and what becomes of it."""

    tensors: Tensors
    prefix: str
    dtype: str | None
    """What its floating-point tensors are cast to, if anything."""

    def casts(self, key: str, weight: Plain) -> bool:
        """Whether this tensor changes its type. Quantised data and its scales mean something only as they are."""
        if self.dtype is None or self.dtype == weight.dtype:
            return False
        is_scale = key.rpartition(".")[2] in (*SIDE_TENSORS, "scaled_fp8")
        return weight.dtype in dtypes.FLOATS - dtypes.FP8 and not is_scale

    @property
    def is_rounded(self) -> bool:
        """Whether the cast loses anything."""
        cast_from = {weight.dtype for key, weight in self.tensors.weights.items() if self.casts(key, weight)}
        if self.dtype == "F32":
            return "F64" in cast_from
        return bool(cast_from)


def named_tensors(sets: Sequence[ShardSet], report: Report) -> tuple[dict[str, Plain], dict[str, Stored]]:
    """Return every tensor under its new name, twice: as it is in its source, and as it will be stored."""
    originals: dict[str, Plain] = {}
    stored: dict[str, Stored] = {}
    source_names: dict[str, str] = {}
    for shard_set in sets:
        source_name = shard_set.tensors.name
        policy = Policy(source_name, KEEP, _REPACK, report, masks=True)
        for key, weight in shard_set.tensors.weights.items():
            name = shard_set.prefix + key
            if name in source_names:
                raise WeightloomError(
                    f"{first_few([name])} is a duplicate: it is in both {source_names[name]} and {source_name}. "
                    f"{_GIVE_A_PREFIX}"
                )
            source_names[name] = source_name
            originals[name] = weight
            dtype = shard_set.dtype if shard_set.casts(key, weight) else weight.dtype
            stored[name] = policy.store(name, weight, Layer(dtype=dtype)).data
    return originals, stored


def joined_metadata(sets: Sequence[ShardSet]) -> dict[str, str]:
    """Return the output's metadata. The first source to have a field gives it. Those that name layers are joined."""
    fields: dict[str, str] = {}
    for shard_set in reversed(sets):
        fields |= shard_set.tensors.metadata
    containers: list[Container] = []
    for shard_set in sets:
        containers += shard_set.tensors.containers
    fields |= inherited(container.metadata for container in containers)

    layers: dict[str, object] = {}
    peft_settings: dict[str, object] = {}
    for shard_set in sets:
        layers |= _quantised_layers(shard_set)
        _add_peft_settings(shard_set, peft_settings)
    if layers:
        fields[QUANTISATION_FIELD] = json.dumps({"format_version": "1.0", "layers": layers})
    if peft_settings:
        fields[PEFT_FIELD] = json.dumps(peft_settings)
    return {key: value for key, value in fields.items() if not is_made_anew(key)}


def _quantised_layers(shard_set: ShardSet) -> dict[str, object]:
    """Return what its headers say of its quantised layers, under the layers' new names."""
    layers: dict[str, object] = {}
    for container in shard_set.tensors.containers:
        if QUANTISATION_FIELD not in container.metadata:
            continue
        try:
            described = parse_json(container.metadata[QUANTISATION_FIELD])["layers"]
            layers |= {shard_set.prefix + name: value for name, value in described.items()}
        except (ValueError, KeyError, AttributeError):
            raise WeightloomError(
                f"{container.file.name} has a damaged {QUANTISATION_FIELD} field. Quantise it again."
            ) from None
    return layers


def _add_peft_settings(shard_set: ShardSet, settings: dict[str, object]) -> None:
    """Add a LoRA's PEFT settings to those of the earlier sources, which they must not contradict."""
    config = read_config(shard_set.tensors)
    if not config:
        return
    for component, values in config.by_component.items():
        for key, value in values.items():
            if settings.setdefault(shard_set.prefix + component + key, value) != value:
                raise WeightloomError(
                    f"{shard_set.tensors.name} and another source are LoRAs with different settings "
                    f"({first_few([key])}). {_GIVE_A_PREFIX}"
                )


def not_wholly_copied(
    sets: Sequence[ShardSet], joined: Mapping[str, str], written: Mapping[str, str], report: Report
) -> dict[ShardSet, str]:
    """Return the sets that must not be removed, each with the reason. A set is of no use in part, so it stays whole.

    `joined` is the sources' metadata, and `written` what may be shared of it.
    """
    reasons = {}
    for shard_set in sets:
        lost = []
        for container in shard_set.tensors.containers:
            lacking = " or ".join(_lost_from(container, joined, written))
            if lacking:
                report.warn(f"Not copied from {container.file.name}: {lacking}.")
                lost.append(f"its {lacking}")
        if shard_set.dtype and shard_set.is_rounded:
            lost.append(f"its exact values, which were rounded to {dtypes.label(shard_set.dtype)}")
        if lost:
            reasons[shard_set] = f"{shard_set.tensors.name} was kept, because the output does not have {lost[0]}."
    return reasons


def _lost_from(container: Container, joined: Mapping[str, str], written: Mapping[str, str]) -> list[str]:
    """Return a phrase for each kind of thing in one file that the output lacks."""
    overruled, private = [], []
    for key, value in container.metadata.items():
        if is_made_anew(key):
            continue
        is_joined = is_licence(key) or key in (QUANTISATION_FIELD, PEFT_FIELD, CREDITS_FIELD)
        if joined.get(key) != value and not is_joined:
            overruled.append(key)
        elif written.get(key) != joined.get(key):
            private.append(key)
    lost = {
        "entries that are not named tensors": container.left_out,
        "a second tensor of the same name": container.clashing,
        "metadata that another source has too": overruled,
        f"workflow, training data or paths{hint('--keep-training copies the last two')}": private,
    }
    return [f"{what} ({first_few(names, 3)})" for what, names in lost.items() if names]
