"""Group a LoRA file's tensors into modules, and work out what kind of adapter each one is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain, Shape
from ..core.wording import first_few
from ..families.attention_config import is_attention_config
from ..families.relatives import is_embedding
from ..files.shards import Tensors
from .keys import Key, is_flux_control, parse_key
from .kinds import BIAS_ROLES, CHANGE_SIZES, KINDS, Roles, is_by_column
from .tucker import without_cores

_NOT_PART_OF_THE_KIND = {"alpha", "magnitude", *BIAS_ROLES}
_NAMES_IN_FILES = {"down": "lora_down", "up": "lora_up"}
_OLD_GLORA_ROLES = {"a1": "a2", "a2": "a1", "b1": "b2", "b2": "b1"}


@dataclass(frozen=True)
class Module:
    """The adapter of one layer."""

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
        """Its type, as reports give it."""
        if "magnitude" not in self.tensors:
            return self.kind
        if self.kind == "LoRA":
            return "DoRA"
        return f"{self.kind} with DoRA"

    @property
    def rank(self) -> int | None:
        """What alpha is divided by. None where there is no such rank, as in a diff or a LoKr of two full factors."""
        for role in KINDS[self.kind].rank_from:
            if role in self.tensors:
                return self.tensors[role].rows
        return None

    @property
    def changes_bias(self) -> bool:
        return any(role in self.tensors for role in BIAS_ROLES)

    @property
    def needs_weight(self) -> bool:
        """Whether its change depends on the weight that it is applied to."""
        return KINDS[self.kind].needs_weight or "magnitude" in self.tensors

    @property
    def factors(self) -> dict[str, Plain]:
        """The tensors of its change to the weight. One that changes only the bias has none."""
        return {role: tensor for role, tensor in self.tensors.items() if role not in ("alpha", *BIAS_ROLES)}

    @property
    def own_shape(self) -> Shape:
        """The shape of the weight, or lone bias, that it changes. One that `needs_weight` does not show it."""
        if self.kind == "diff":
            role = "diff" if "diff" in self.tensors else "diff_b"
            return self.tensors[role].shape
        rows, columns = CHANGE_SIZES[self.kind](self.tensors) or (0, 0)
        if "down" in self.tensors:  # it has a convolution's kernel dimensions too
            return (rows, *self.tensors["down"].shape[1:])
        return (rows, columns)

    def shape_on(self, shape: Shape) -> Shape:
        """The shape that a weight has once this module is applied to it."""
        if not self.grows or len(shape) != len(self.tensors["down"].shape):
            return shape
        own_shape = (self.tensors["up"].rows, *self.tensors["down"].shape[1:])
        return tuple(map(max, shape, own_shape))

    def fits(self, shape: Shape) -> bool:
        """Whether all its tensors have the right sizes for a weight of this shape."""
        shape = self.shape_on(shape)
        rows = shape[0] if shape else 1
        for role in BIAS_ROLES:
            if role in self.tensors and self.tensors[role].numel != rows:
                return False
        if "magnitude" in self.tensors and not _magnitude_fits(self.tensors["magnitude"], shape):
            return False
        return KINDS[self.kind].fits(self.tensors, shape)


def _magnitude_fits(magnitude: Plain, shape: Shape) -> bool:
    if len(shape) < 2:
        return False
    outputs, inputs = shape[:2]
    if is_by_column(magnitude.shape, outputs):
        return magnitude.numel == inputs
    return magnitude.numel == outputs


@dataclass
class LoraFile:
    """Every tensor of a LoRA file, sorted by what it is."""

    modules: list[Module] = field(default_factory=list)
    embeddings: list[str] = field(default_factory=list)
    """The names of the textual-inversion tensors that are bundled with it."""
    unknown: list[str] = field(default_factory=list)
    """The names of tensors of no adapter type that we know. A module that has one is not among `modules`."""
    attention_configs: dict[str, Plain] = field(default_factory=dict)


@dataclass
class _Grouping:
    """The adapter tensors of one file, gathered by module."""

    source: str
    by_module: dict[str, dict[str, Plain]] = field(default_factory=dict)
    peft_named: set[str] = field(default_factory=set)
    """The modules whose pair is called lora_A and lora_B."""
    growing: set[str] = field(default_factory=set)
    """The modules that ask for a larger weight."""

    def add(self, name: str, key: Key, tensor: Plain) -> None:
        if key.role == "reshape_weight":
            self.growing.add(key.module)
            return
        roles = self.by_module.setdefault(key.module, {})
        if key.role in roles:
            raise WeightloomError(f"{self.source} holds two adapters for {first_few([key.module])}. Save them apart.")
        if tensor.dtype not in dtypes.FLOATS and key.role != "alpha":
            raise WeightloomError(f"{self.source} stores {first_few([name])} as integers. Use the unquantised LoRA.")
        roles[key.role] = tensor
        if key.spelling.lower() == "lora_a":
            self.peft_named.add(key.module)

    def module(self, name: str) -> Module:
        roles = _usual_form(self.source, name, self.by_module[name])
        if "alpha" in roles and roles["alpha"].numel != 1:
            raise WeightloomError(
                f"{self.source} has an alpha that is not one number, in {first_few([name])}. Export it again."
            )
        kind = _kind_of(roles)
        if kind is None:
            raise _not_one_adapter(self.source, name, roles)
        grows = name in self.growing and kind == "LoRA"
        return Module(name, kind, roles, peft_names=name in self.peft_named, grows=grows)


def read_lora(tensors: Tensors) -> LoraFile:
    """Sort a file's tensors into modules, from their names and shapes. A file with no module is refused."""
    file = LoraFile()
    grouping = _Grouping(tensors.name)
    if is_flux_control(tensors.weights):
        grouping.growing.add("img_in")
    for name, tensor in tensors.weights.items():
        if is_embedding(name):
            file.embeddings.append(name)
        elif is_attention_config(name):
            file.attention_configs[name] = tensor
        elif key := parse_key(name):
            grouping.add(name, key, tensor)
        else:
            file.unknown.append(name)

    with_unknown_tensors = _dotted_prefixes(file.unknown)
    file.modules = [grouping.module(name) for name in grouping.by_module if name not in with_unknown_tensors]
    if not file.modules:
        raise unknown_type(tensors.name, file.unknown or list(tensors.weights))
    return file


def _dotted_prefixes(names: Iterable[str]) -> set[str]:
    """Whatever comes before a dot in any of the names: a and a.b, for a.b.c."""
    prefixes = set()
    for name in names:
        for dot in re.finditer(r"\.", name):
            prefixes.add(name[: dot.start()])
    return prefixes


def unknown_type(source: str, names: list[str], remedy: str = "") -> WeightloomError:
    """The error for tensors of no adapter type that we know."""
    remedy = remedy or "Convert it to a plain LoRA with the tool that trained it."
    return WeightloomError(
        f"{source} has tensors of an adapter type that Weightloom does not know: {first_few(names, 2)}. {remedy}"
    )


def _usual_form(source: str, name: str, tensors: Roles) -> dict[str, Plain]:
    """A module's tensors as its formula takes them: with Tucker cores folded in, and GLoRA's in today's order."""
    try:
        roles = without_cores(tensors)
    except ValueError as error:
        raise WeightloomError(
            f"{source} has a {error} tensor that does not go with the rest of {first_few([name])}. Export it again."
        ) from None
    # Older LyCORIS has each of GLoRA's two products the other way round.
    if "a1" in roles and roles["a1"].rows < roles["a1"].columns:
        return {_OLD_GLORA_ROLES.get(role, role): tensor for role, tensor in roles.items()}
    return roles


def _kind_of(tensors: Roles) -> str | None:
    """Which of KINDS a module's tensors make, or None if they do not make exactly one."""
    roles = set(tensors) - _NOT_PART_OF_THE_KIND
    is_bias_diff = set(tensors) - {"alpha"} == {"diff_b"}
    if not roles and not is_bias_diff:
        return None
    for label, kind in KINDS.items():
        if roles - kind.optional not in kind.complete:
            continue
        if label == "OFT" and len(tensors["oft_blocks"].shape) == 4:  # BOFT has a dimension for its stages
            return "BOFT"
        return label
    return None


def _not_one_adapter(source: str, name: str, tensors: Roles) -> WeightloomError:
    """The error for a module of no kind. It says what is missing, if more tensors would make one."""
    roles = set(tensors) - _NOT_PART_OF_THE_KIND
    completions = []
    for kind in KINDS.values():
        completions += [complete for complete in kind.complete if complete > roles - kind.optional]
    if not completions:
        return WeightloomError(f"{source} mixes adapter types in {first_few([name])}. Export it again.")
    problem = "has no weights"
    if roles:
        missing = min(completions, key=len) - roles
        problem = f"has {' and '.join(_as_in_files(roles))} but no {' or '.join(_as_in_files(missing))}"
    return WeightloomError(f"{source} is incomplete: layer {first_few([name])} {problem}. Export it again.")


def _as_in_files(roles: set[str]) -> list[str]:
    return [_NAMES_IN_FILES.get(role, role) for role in sorted(roles)]


def describe_modules(modules: Iterable[Module]) -> tuple[str, str]:
    """The adapter types, commonest first, and the ranks, as text."""
    modules = list(modules)
    counts = Counter(module.label for module in modules)
    kinds = " + ".join(label for label, _ in counts.most_common())
    ranks = sorted({module.rank for module in modules if module.rank})
    if not ranks:
        return kinds, "full rank"
    if len(ranks) == 1:
        return kinds, f"rank {ranks[0]}"
    return kinds, f"rank {ranks[0]}-{ranks[-1]}"


def is_finite(tensors: Mapping[str, Plain]) -> bool:
    """Read a module's tensors, and say whether they are free of NaN and infinity."""
    return all(tensor.read().float().isfinite().all() for tensor in tensors.values())
