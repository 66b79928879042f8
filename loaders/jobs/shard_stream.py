"""Fill a module from shards that are on the disk only one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..core.weights import InMemory, Plain, Weight
from ..core.wording import first_few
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


def stream_into(
    slots: ModuleSlots, shards: Iterable[Source], loras: Sequence[Lora], report: Report, progress: Progress
) -> list[LoraEffect]:
    """Each shard is checked before any of it is used; what is missing can be known only at the end."""
    stream = _Stream(slots, loras, report, progress)
    for shard in shards:
        stream.add(shard)
    stream.use("The set of shards", stream.waiting)
    if stream.extra_parts:
        report.warn(f"Left out {first_few(stream.extra_parts)}, a part that {slots.label} does not have.")
    slots.check("The set of shards", {}, complete=True)
    return [plan.effect for plan in stream.plans]


class _Stream:
    def __init__(self, slots: ModuleSlots, loras: Sequence[Lora], report: Report, progress: Progress) -> None:
        self._slots, self._family, self._progress = slots, slots.family, progress
        outline = slots.empty_model
        layouts = (NATIVE, *(self._family.naming.layouts if self._family else ()))
        # Each spelling of a weight, and all the tensors that it takes to make that weight in that layout.
        self._groups = {name: layout.names(n) for layout in layouts for n in outline for name in layout.names(n)}
        self._groups |= {name: [name] for name in (self._family.naming.tied if self._family else ())}
        self._absent = slots.absent_part
        target = replace(target_of(outline), only_a_part=self._absent is not None)
        self.plans = plan_loras(loras, target, report, other=OtherModel.ABSENT)
        self._prefix: str | None = None
        self._metadata: dict[str, str] = {}
        self._seen: set[str] = set()
        self._used: set[str] = set()
        self.extra_parts: dict[str, None] = {}
        self.waiting: dict[str, Plain] = {}
        """Tensors whose partners (a scale, or the rest of a qkv) are in a later shard."""

    def add(self, shard: Source) -> None:
        container = open_container(locate(shard))
        name = container.file.name
        if twice := sorted(self._seen & container.weights.keys()):
            raise WeightloomError(
                f"{name} has a duplicate of {first_few(twice)} from an earlier shard. Give each shard once."
            )
        self._seen |= container.weights.keys()
        self._metadata |= container.metadata
        if self._prefix is None:
            self._prefix = self._find_prefix(container.weights)
        tensors = self.waiting | {key: t for key, t in container.weights.items() if self._is_needed(name, key)}
        ready = {key: tensor for key, tensor in tensors.items() if self._is_ready(key, tensors)}
        self.use(name, ready)
        # Copied, because the caller may delete the shard now.
        self.waiting = {
            key: self.waiting.get(key) or InMemory(t.read()) for key, t in tensors.items() if key not in ready
        }

    def use(self, source: str, tensors: Mapping[str, Plain]) -> None:
        self._used |= tensors.keys()
        joined = attach_scales(source, tensors, self._metadata)
        refuse_unreadable(joined)
        weights = {key.removeprefix(self._prefix or ""): weight for key, weight in joined.items()}
        if self._family:
            repeats = [
                name for name, same in self._family.naming.tied.items() if (self._prefix or "") + same in self._seen
            ]
            weights = self._family.to_native(source, {n: w for n, w in weights.items() if n not in repeats})
        renamed = self._slots.rename(adapt(weights, self.plans))
        self._slots.check(source, renamed, complete=False)
        self._slots.fill(source, renamed, self._progress)

    def _find_prefix(self, tensors: Mapping[str, Weight]) -> str | None:
        votes: Counter[str] = Counter()
        for key in filter(lambda key: not self._is_unused(key), tensors):
            votes.update([prefix for prefix, rest in cuts(key) if rest in self._groups][:1])
        return next((prefix for prefix, _ in votes.most_common(1)), None)

    def _is_unused(self, key: str) -> bool:
        unused = (
            *(self._family.naming.unused if self._family else ()),
            *([self._absent.prefix] if self._absent else ()),
        )
        return key not in self._groups and (is_stray(key) or any(f".{start}" in f".{key}" for start in unused))

    def _is_needed(self, source: str, key: str) -> bool:
        name, (module, _, suffix) = key.removeprefix(self._prefix or ""), key.rpartition(".")
        part = self._family.extra_part(name) if self._family and self._prefix is not None else None
        if (
            part
            and part not in self._slots.empty_model.extra_parts
            and suffix != "scaled_fp8"
            and not self._is_unused(key)
        ):
            self.extra_parts[part] = None
            return False
        if suffix in SIDE_TENSORS and f"{module}.weight" in self._used:
            if SIDE_TENSORS[suffix] in (INPUT_SCALE, MARKER):  # a module has no use for them
                return False
            raise WeightloomError(
                f"{source} has a {suffix} for {first_few([module])}, "
                "which showed no sign of needing one and was filled "
                "from an earlier shard. Give this shard first, or give the whole folder."
            )
        return not self._is_unused(key)

    def _is_ready(self, key: str, tensors: Mapping[str, Plain]) -> bool:
        prefix = self._prefix or ""
        module, _, suffix = key.rpartition(".")
        name = f"{module}.weight" if suffix in SIDE_TENSORS else key
        for partner in (prefix + n for n in self._groups.get(name.removeprefix(prefix), [name.removeprefix(prefix)])):
            if partner not in tensors:
                return key == name and name.removeprefix(prefix) not in self._groups
            # A scale or a marker may be in any shard. FP8 and int8 are whole with one of each; the other formats
            # have optional tensors, so they wait to the end.
            dtype, layer = tensors[partner].dtype, partner.removesuffix("weight")
            is_whole = tensors[partner].block_type or (
                dtype != "U8" and {layer + SCALE, layer + MARKER} <= tensors.keys()
            )
            if dtype in ("I8", "U8", *dtypes.FP8) and partner.endswith(".weight") and not is_whole:
                return False
        return True
