"""Fill a module from shards that are on the disk only one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..core.weights import InMemory, Plain
from ..core.wording import first_few
from ..families.base import Family
from ..families.checkpoint import LoraEffect
from ..families.identify import is_stray
from ..families.layout import NATIVE
from ..files.container import open_container
from ..files.sources import Source, locate
from ..lora.apply import adapt, target_of
from ..lora.plan import plan_loras
from ..quant.markers import INPUT_SCALE, SIDE_TENSORS, attach_scales, cuts
from ..quant.quantised import MARKER, SCALE
from ..quant.unreadable import refuse_unreadable
from ..recipe.lora import Lora, OtherModel
from ..sinks.module_slots import ModuleSlots

_ALL_SHARDS = "The set of shards"
_QUANTISED_TYPES = ("I8", "U8", *dtypes.FP8)


def stream_into(
    slots: ModuleSlots, shards: Iterable[Source], loras: Sequence[Lora], report: Report, progress: Progress
) -> list[LoraEffect]:
    """Fill the module from each shard in turn, and return what each LoRA changed.

    Each shard is checked before any of it is used; what is missing can be known only at the end.
    """
    stream = _Stream(slots, loras, report, progress)
    for shard in shards:
        stream.add(shard)
    stream.fill(_ALL_SHARDS, stream.waiting)
    if stream.extra_parts:
        report.warn(f"Left out {first_few(stream.extra_parts)}, a part that {slots.label} does not have.")
    slots.check(_ALL_SHARDS, {}, complete=True)
    return [plan.effect for plan in stream.plans]


def _tensor_groups(family: Family | None, native_names: Collection[str]) -> dict[str, list[str]]:
    """Map each name that a weight has in any layout to all the tensors that make up the weight in that layout."""
    layouts = [NATIVE]
    if family:
        layouts += family.naming.layouts
    groups = {}
    for layout in layouts:
        for native_name in native_names:
            pieces = layout.names(native_name)
            for piece in pieces:
                groups[piece] = pieces
    if family:
        for name in family.naming.tied:
            groups[name] = [name]
    return groups


def _may_await_side_tensors(key: str, tensors: Mapping[str, Plain]) -> bool:
    """True if this is a quantised weight that a later shard may have a scale or a marker for.

    Those may be in any shard. FP8 and int8 are whole with one of each; the other formats have optional tensors, so
    they wait to the end.
    """
    tensor = tensors[key]
    if tensor.dtype not in _QUANTISED_TYPES or not key.endswith(".weight"):
        return False
    if tensor.block_type:  # GGUF's blocks hold their own scales
        return False
    if tensor.dtype == "U8":
        return True
    layer = key.removesuffix("weight")
    return layer + SCALE not in tensors or layer + MARKER not in tensors


class _Stream:
    """What has to be remembered from one shard to the next.

    A `key` is a tensor's name in the shards, and a `name` is that less the prefix.
    """

    def __init__(self, slots: ModuleSlots, loras: Sequence[Lora], report: Report, progress: Progress) -> None:
        self._slots = slots
        self._family = slots.family
        self._progress = progress
        self._groups = _tensor_groups(slots.family, slots.empty_model)
        self._unused_starts: list[str] = []
        if slots.family:
            self._unused_starts += slots.family.naming.unused
        if slots.absent_part:
            self._unused_starts.append(slots.absent_part.prefix)
        target = replace(target_of(slots.empty_model), only_a_part=slots.absent_part is not None)
        self.plans = plan_loras(loras, target, report, other=OtherModel.ABSENT)
        self._prefix: str | None = None
        """What the shards put before every name. None until a shard shows it."""
        self._metadata: dict[str, str] = {}
        self._seen_keys: set[str] = set()
        self._filled_keys: set[str] = set()
        self.extra_parts: dict[str, None] = {}
        """The parts that the shards have and the module has not, as an ordered set."""
        self.waiting: dict[str, Plain] = {}
        """Tensors whose partners (a scale, or the rest of a qkv) are in a later shard."""

    def add(self, shard: Source) -> None:
        """Fill the module with every weight that this shard completes, and keep the rest waiting."""
        container = open_container(locate(shard))
        source = container.file.name
        duplicates = sorted(self._seen_keys & container.weights.keys())
        if duplicates:
            raise WeightloomError(
                f"{source} has a duplicate of {first_few(duplicates)} from an earlier shard. Give each shard once."
            )
        self._seen_keys |= container.weights.keys()
        self._metadata |= container.metadata
        if self._prefix is None:
            self._prefix = self._find_prefix(container.weights)

        tensors = self.waiting | self._needed(source, container.weights)
        ready = {key: tensor for key, tensor in tensors.items() if self._is_ready(key, tensors)}
        self.fill(source, ready)

        still_waiting: dict[str, Plain] = {}
        for key, tensor in tensors.items():
            if key in ready:
                continue
            if key in self.waiting:
                still_waiting[key] = self.waiting[key]
            else:
                still_waiting[key] = InMemory(tensor.read())  # copied, because the caller may delete the shard now
        self.waiting = still_waiting

    def fill(self, source: str, tensors: Mapping[str, Plain]) -> None:
        """Make weights of these tensors, apply the LoRAs, check the result and put it into the module."""
        self._filled_keys |= tensors.keys()
        with_scales = attach_scales(source, tensors, self._metadata)
        refuse_unreadable(with_scales)
        prefix = self._prefix or ""
        weights = {key.removeprefix(prefix): weight for key, weight in with_scales.items()}
        if self._family:
            for second_name, first_name in self._family.naming.tied.items():
                if prefix + first_name in self._seen_keys:
                    weights.pop(second_name, None)
            weights = self._family.to_native(source, weights)
        renamed = self._slots.rename(adapt(weights, self.plans))
        self._slots.check(source, renamed, complete=False)
        self._slots.fill(source, renamed, self._progress)

    def _find_prefix(self, keys: Iterable[str]) -> str | None:
        """The commonest prefix before a name that the module has. None if no key ends in such a name."""
        votes: Counter[str] = Counter()
        for key in keys:
            if self._is_unused(key):
                continue
            for prefix, name in cuts(key):
                if name in self._groups:
                    votes[prefix] += 1
                    break
        if not votes:
            return None
        commonest, _ = votes.most_common(1)[0]
        return commonest

    def _is_unused(self, key: str) -> bool:
        """True for a tensor that may be in such a file, but that this module does not use."""
        if key in self._groups:
            return False
        return is_stray(key) or any(f".{start}" in f".{key}" for start in self._unused_starts)

    def _needed(self, source: str, tensors: Mapping[str, Plain]) -> dict[str, Plain]:
        """The tensors of a shard that are for the module. Extra parts are noted and left out."""
        needed = {}
        for key, tensor in tensors.items():
            part = self._extra_part(key)
            module, _, suffix = key.rpartition(".")
            if part:
                self.extra_parts[part] = None
            elif suffix in SIDE_TENSORS and f"{module}.weight" in self._filled_keys:
                _check_late_side_tensor(source, module, suffix)
            elif not self._is_unused(key):
                needed[key] = tensor
        return needed

    def _extra_part(self, key: str) -> str | None:
        """The part that a tensor is in, if that is one which a variant has added and the module lacks."""
        if self._family is None or self._prefix is None:
            return None
        part = self._family.extra_part(key.removeprefix(self._prefix))
        if not part or part in self._slots.empty_model.extra_parts:
            return None
        is_fp8_marker = key.rpartition(".")[2] == "scaled_fp8"
        if is_fp8_marker or self._is_unused(key):
            return None
        return part

    def _is_ready(self, key: str, tensors: Mapping[str, Plain]) -> bool:
        """True if `tensors` has everything that makes up the weight that this tensor belongs to."""
        prefix = self._prefix or ""
        module, _, suffix = key.rpartition(".")
        is_side_tensor = suffix in SIDE_TENSORS
        weight_key = f"{module}.weight" if is_side_tensor else key
        name = weight_key.removeprefix(prefix)
        for piece in self._groups.get(name, [name]):
            if prefix + piece not in tensors:
                # A weight that the module does not know has no partners to wait for.
                return not is_side_tensor and name not in self._groups
            if _may_await_side_tensors(prefix + piece, tensors):
                return False
        return True


def _check_late_side_tensor(source: str, module: str, suffix: str) -> None:
    """Refuse a scale or the like that comes after its weight was filled, unless a module has no use for it."""
    if SIDE_TENSORS[suffix] not in (INPUT_SCALE, MARKER):
        raise WeightloomError(
            f"{source} has a {suffix} for {first_few([module])}, which showed no sign of needing one and was filled "
            "from an earlier shard. Give this shard first, or give the whole folder."
        )
