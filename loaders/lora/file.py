"""Group a LoRA file's tensors into modules, and work out what kind of adapter each one is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain, Shape
from ..core.wording import first_few
from ..families.attention_config import is_attention_config
from ..families.relatives import is_embedding
from ..files.shards import Tensors
from .keys import is_flux_control, parse_key
from .kinds import KINDS, Roles, is_by_column
from .tucker import without_cores

_BIASES = ("diff_b", "up_bias")
_BESIDE = {"alpha", "magnitude", *_BIASES}
_FILE_NAMES = {"down": "lora_down", "up": "lora_up"}


@dataclass(frozen=True)
class Module:
    name: str
    kind: str
    """One of KINDS."""
    tensors: Roles
    """By role: down, up, alpha, magnitude and so on."""
    peft_names: bool = False
    """Whether its pair is called lora_A and lora_B."""
    grows: bool = False
    """Whether it makes its weight larger, with zeros, before it changes it."""

    @property
    def label(self) -> str:
        if "magnitude" not in self.tensors:
            return self.kind
        return "DoRA" if self.kind == "LoRA" else f"{self.kind} with DoRA"

    @property
    def rank(self) -> int | None:
        """None where alpha has nothing to be divided by, as in a diff or a LoKr of two full factors."""
        return next((self.tensors[role].rows for role in KINDS[self.kind].inner if role in self.tensors), None)

    @property
    def needs_weight(self) -> bool:
        return KINDS[self.kind].needs_weight or "magnitude" in self.tensors

    @property
    def factors(self) -> dict[str, Plain]:
        """The tensors of its change to the weight. One that changes only the bias has none."""
        return {role: tensor for role, tensor in self.tensors.items() if role not in ("alpha", *_BIASES)}

    def shape_on(self, shape: Shape) -> Shape:
        """What a weight's shape becomes."""
        if not self.grows or len(shape) != len(self.tensors["down"].shape):
            return shape
        return tuple(map(max, shape, (self.tensors["up"].rows, *self.tensors["down"].shape[1:])))

    def fits(self, shape: Shape) -> bool:
        shape = self.shape_on(shape)
        rows = shape[0] if shape else 1
        if any(self.tensors[role].numel != rows for role in _BIASES if role in self.tensors):
            return False
        if (magnitude := self.tensors.get("magnitude")) is not None:
            by_column = is_by_column(magnitude.shape, rows)
            if len(shape) < 2 or magnitude.numel != shape[1 if by_column else 0]:
                return False
        return KINDS[self.kind].fits(self.tensors, shape)


@dataclass
class LoraFile:
    modules: list[Module] = field(default_factory=list)
    embeddings: list[str] = field(default_factory=list)
    """The names of the textual-inversion tensors that are bundled with it."""
    unknown: list[str] = field(default_factory=list)
    """The names of tensors of no adapter type that we know. A module that has one is not among `modules`."""
    attention_configs: dict[str, Plain] = field(default_factory=dict)


def read_lora(tensors: Tensors) -> LoraFile:
    source, file = tensors.name, LoraFile()
    grouped: dict[str, dict[str, Plain]] = {}
    peft_names, growing = set(), {"img_in"} if is_flux_control(tensors.weights) else set()
    for name, weight in tensors.weights.items():
        if is_embedding(name):
            file.embeddings.append(name)
        elif is_attention_config(name):
            file.attention_configs[name] = weight
        elif not (key := parse_key(name)):
            file.unknown.append(name)
        elif key.role == "reshape_weight":
            growing.add(key.module)
        elif key.role in grouped.setdefault(key.module, {}):
            raise WeightloomError(f"{source} holds two adapters for {first_few([key.module])}. Save them apart.")
        elif weight.dtype not in dtypes.FLOATS and key.role != "alpha":
            raise WeightloomError(f"{source} stores {first_few([name])} as integers. Use the unquantised LoRA.")
        else:
            grouped[key.module][key.role] = weight
            if key.spelling.lower() == "lora_a":
                peft_names.add(key.module)
    spoilt = {name[: dot.start()] for name in file.unknown for dot in re.finditer(r"\.", name)}
    for name, found in grouped.items():
        if name not in spoilt:
            roles = _usual_form(source, name, found)
            kind = _kind(source, name, roles)
            file.modules.append(Module(name, kind, roles, name in peft_names, name in growing and kind == "LoRA"))
    if not file.modules:
        raise unknown_type(source, file.unknown or list(tensors.weights))
    return file


def unknown_type(source: str, names: list[str], remedy: str = "") -> WeightloomError:
    return WeightloomError(
        f"{source} has tensors of an adapter type that Weightloom does not know: {first_few(names, 2)}. "
        + (remedy or "Convert it to a plain LoRA with the tool that trained it.")
    )


def _usual_form(source: str, name: str, tensors: Roles) -> dict[str, Plain]:
    try:
        roles = without_cores(tensors)
    except ValueError as error:
        raise WeightloomError(
            f"{source} has a {error} tensor that does not go with the rest of {first_few([name])}. Export it again."
        ) from None
    # Older LyCORIS has each of GLoRA's two products the other way round.
    if "a1" in roles and roles["a1"].rows < roles["a1"].columns:
        swapped = {"a1": "a2", "a2": "a1", "b1": "b2", "b2": "b1"}
        return {swapped.get(role, role): tensor for role, tensor in roles.items()}
    return roles


def _kind(source: str, name: str, tensors: Roles) -> str:
    roles = set(tensors) - _BESIDE
    if "alpha" in tensors and tensors["alpha"].numel != 1:
        raise WeightloomError(f"{source} has an alpha that is not one number, in {first_few([name])}. Export it again.")
    if roles or set(tensors) - {"alpha"} == {"diff_b"}:
        for label, kind in KINDS.items():
            if roles - kind.optional in kind.complete:
                return "BOFT" if label == "OFT" and len(tensors["oft_blocks"].shape) == 4 else label
    whole = (full for kind in KINDS.values() for full in kind.complete if full > roles - kind.optional)
    if (wanted := min(whole, key=len, default=None)) is None:
        raise WeightloomError(f"{source} mixes adapter types in {first_few([name])}. Export it again.")
    has, lacks = ([_FILE_NAMES.get(role, role) for role in sorted(names)] for names in (roles, wanted - roles))
    what = f"has {' and '.join(has)} but no {' or '.join(lacks)}" if roles else "has no weights"
    raise WeightloomError(f"{source} is incomplete: layer {first_few([name])} {what}. Export it again.")


def describe_modules(modules: Iterable[Module]) -> tuple[str, str]:
    """The adapter types and the ranks, as text."""
    modules = list(modules)
    ranks = sorted({module.rank for module in modules if module.rank})
    rank = "full rank" if not ranks else f"rank {ranks[0]}" + (f"-{ranks[-1]}" if len(ranks) > 1 else "")
    return " + ".join(label for label, _ in Counter(module.label for module in modules).most_common()), rank
