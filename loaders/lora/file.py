"""Group a LoRA file's tensors into modules, and work out what kind of adapter each one is."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain, Shape
from ..core.wording import some
from ..files.shards import Tensors

_ROLES = {
    **dict.fromkeys(("lora_down", "lora_A", "lora_a", "lora.down", "lora_linear_layer.down"), "down"),
    **dict.fromkeys(("lora_up", "lora_B", "lora_b", "lora.up", "lora_linear_layer.up"), "up"),
    **dict.fromkeys(("dora_scale", "lora_magnitude_vector"), "magnitude"),
    **dict.fromkeys(("alpha", "lora_alpha"), "alpha"),
    **dict.fromkeys(("diff", "w_norm"), "diff"),
    **dict.fromkeys(("diff_b", "b_norm"), "diff_b"),
    **{name: name for name in ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")},
    **{f"lokr_w{side}{factor}": f"lokr_w{side}{factor}" for side in "12" for factor in ("", "_a", "_b")},
}
# After the role may come PEFT's name for the adapter, such as .default, and then .weight.
_KEY = re.compile(
    rf"(?P<module>.+?)[._/:](?P<role>{'|'.join(map(re.escape, sorted(_ROLES, key=len, reverse=True)))})"
    r"(?:[./](?!weight$|bias$)(?P<adapter>[\w-]+))?(?:[._/](?P<param>weight|bias))?"
)
_COMPLETE = {
    "LoRA": [{"down", "up"}],
    "LoHa": [{"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}],
    "LoKr": [
        first | second
        for first in ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
        for second in ({"lokr_w2"}, {"lokr_w2_a", "lokr_w2_b"})
    ],
    "diff": [{"diff"}, set()],
}
_BESIDE = {"alpha", "magnitude", "diff_b", "up_bias"}


@dataclass(frozen=True)
class Module:
    name: str
    kind: str
    """LoRA, LoHa, LoKr or diff."""
    tensors: Mapping[str, Plain]
    """By role: down, up, alpha, magnitude and so on."""

    @property
    def label(self) -> str:
        if "magnitude" not in self.tensors:
            return self.kind
        return "DoRA" if self.kind == "LoRA" else f"{self.kind} with DoRA"

    @property
    def rank(self) -> int | None:
        """None where alpha has nothing to be divided by: a diff, or a LoKr of two full factors."""
        inner = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
        return next((self.tensors[role].rows for role in inner if role in self.tensors), None)

    def product_shape(self) -> tuple[int, int] | None:
        """Rows and columns of the change, or None if its factors do not multiply."""

        def factor(first: str, second: str, whole: str = "") -> tuple[int, int] | None:
            if whole in self.tensors:
                return self.tensors[whole].rows, self.tensors[whole].columns
            left, right = self.tensors[first], self.tensors[second]
            return (left.rows, right.columns) if left.columns == right.rows > 0 else None

        if self.kind == "LoHa":
            shape = factor("hada_w1_a", "hada_w1_b")
            return shape if shape == factor("hada_w2_a", "hada_w2_b") else None
        if self.kind == "LoKr":
            outer, inner = (factor(f"{side}_a", f"{side}_b", side) for side in ("lokr_w1", "lokr_w2"))
            return (outer[0] * inner[0], outer[1] * inner[1]) if outer and inner else None
        return factor("up", "down", "diff")

    @property
    def changes_weight(self) -> bool:
        return self.kind != "diff" or "diff" in self.tensors

    def fits(self, shape: Shape) -> bool:
        rows = shape[0] if shape else 1
        if any(self.tensors[role].numel != rows for role in ("diff_b", "up_bias") if role in self.tensors):
            return False
        if (magnitude := self.tensors.get("magnitude")) is not None:
            by_column = is_by_column(magnitude.shape, rows)
            if len(shape) < 2 or magnitude.numel != shape[1 if by_column else 0]:
                return False
        return not self.changes_weight or self.product_shape() == (rows, math.prod(shape[1:]))


def is_by_column(magnitude: Shape, rows: int) -> bool:
    """Whether a DoRA magnitude has one value for each input. A flat one of either length is per output."""
    if len(magnitude) > 1:
        return magnitude[0] == 1 and math.prod(magnitude) > 1
    return math.prod(magnitude) != rows


def module_name(key: str) -> str:
    match = _KEY.fullmatch(key)
    return match["module"] if match else key.rpartition(".")[0]


def read_modules(tensors: Tensors) -> list[Module]:
    source = tensors.name
    grouped: dict[str, dict[str, Plain]] = {}
    unknown = []
    for key, weight in tensors.weights.items():
        match = _KEY.fullmatch(key)
        role = _ROLES[match["role"]] if match else ""
        if match and match["param"] == "bias":
            role = "up_bias" if role == "up" else ""
        if not match or not role:
            unknown.append(key)
        elif role in grouped.setdefault(match["module"], {}):
            raise WeightloomError(f"{source} holds two adapters for {some([match['module']])}. Save them apart.")
        elif weight.dtype not in dtypes.FLOATS and role != "alpha":
            raise WeightloomError(f"{source} stores {some([key])} as integers. Use the unquantised LoRA.")
        else:
            grouped[match["module"]][role] = weight
    if unknown:
        raise WeightloomError(
            f"{source} has tensors of an adapter type that Weightloom does not know: {some(unknown, 2)}. "
            "It applies LoRA, LoHa, LoKr, DoRA and full diffs; convert the file to one of those."
        )
    return [Module(name, _kind(source, name, found), found) for name, found in grouped.items()]


def _kind(source: str, name: str, tensors: Mapping[str, Plain]) -> str:
    roles = set(tensors) - _BESIDE
    if "alpha" in tensors and tensors["alpha"].numel != 1:
        raise WeightloomError(f"{source} has an alpha that is not one number, in {some([name])}. Export it again.")
    if roles or set(tensors) - {"alpha"} == {"diff_b"}:
        for kind, complete in _COMPLETE.items():
            if roles in complete:
                return kind
    wanted = min((full for sets in _COMPLETE.values() for full in sets if full > roles), key=len, default=None)
    if wanted is None:
        raise WeightloomError(f"{source} mixes adapter types in {some([name])}. Export it again.")
    lacks = f"has no {' or '.join(sorted(wanted - roles))} tensor" if roles else "has no weights"
    raise WeightloomError(f"{source} has half a pair: {some([name])} {lacks}. Download or export it again.")


def describe_modules(modules: Iterable[Module]) -> tuple[str, str]:
    """The adapter types and the ranks, as text."""
    modules = list(modules)
    ranks = sorted({module.rank for module in modules if module.rank})
    rank = "full rank" if not ranks else f"rank {ranks[0]}" + (f"-{ranks[-1]}" if len(ranks) > 1 else "")
    return " + ".join(label for label, _ in Counter(module.label for module in modules).most_common()), rank


def trigger_words(metadata: Mapping[str, str]) -> str:
    stated = (
        value for key, value in metadata.items() if re.search("trigger|activation.?text|trained.?words", key.lower())
    )
    if words := next(filter(None, stated), ""):
        return words[:300]
    counts: Counter[str] = Counter()
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        folders: Any = json.loads(metadata.get("ss_tag_frequency", "{}"))
        for tags in folders.values():
            counts.update({tag.strip(): int(count) for tag, count in tags.items()})
    return ", ".join(tag for tag, _ in counts.most_common(5))[:300] + " (its commonest training tags)" if counts else ""
