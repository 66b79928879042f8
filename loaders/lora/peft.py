"""PEFT's settings for a LoRA, from its header or from the adapter_config.json that describes it."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..core.report import Report
from ..core.wording import first_few
from ..files.container import parse_json, read_json
from ..files.shards import Tensors
from ..files.stored import SourceFile
from .file import Module, read_lora

HEADER_FIELD = "lora_adapter_metadata"
CONFIG_FILE = "adapter_config.json"
# A field with one of these names shows where a component's settings are.
_MARKERS = ("r", "lora_alpha", "alpha", "peft_type")
_KNOWN_TYPES = ("LORA", "LOHA", "LOKR")
# With these set, the tensors are not simply a change to be added to the original weights.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "layer_replication",
)
# These ways to initialise a LoRA also change the weights that it is trained on.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_MAX_PATTERN_LENGTH = 500
_MAX_PATTERNS = 5000
_PATTERN_SECONDS = 0.25
_SHORTEST_TIMEOUT = 0.001
_MAX_UNROLLED_REPEATS = 10_000
_MAX_QUOTED_LENGTH = 40
MAX_ALPHA = 1e12
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class PeftConfig:
    origin: str
    """What messages call the place that it was read from."""
    by_component: Mapping[str, Mapping[str, Any]]
    """diffusers writes one config for each component, such as `transformer.`; PEFT writes one, under ""."""
    file: SourceFile | None = None
    """The sidecar, if it came from one."""


def read_config(tensors: Tensors, report: Report | None = None) -> PeftConfig | None:
    """A LoRA's PEFT settings, from its header or else from a sidecar. None if it has neither."""
    if HEADER_FIELD in tensors.metadata:
        try:
            fields = parse_json(tensors.metadata[HEADER_FIELD])
        except ValueError:
            raise WeightloomError(
                f"{tensors.name} has a damaged {HEADER_FIELD} field, so its strength is unknown. Export it again."
            ) from None
        if fields:
            return PeftConfig(f"the header's {HEADER_FIELD}", _by_component(fields))
    return _sidecar_config(tensors, report or Report())


def _sidecar_config(tensors: Tensors, report: Report) -> PeftConfig | None:
    """The adapter_config.json in the LoRA's folder, if it describes this LoRA.

    In a shared loras folder, a config must neither rescale nor block its neighbours.
    """
    lora_path = tensors.shards[0].path
    config_path = lora_path.with_name(CONFIG_FILE)
    has_pefts_name = lora_path.stem == "adapter_model"
    was_renamed = _may_be_renamed_adapter(tensors)
    if not config_path.is_file() or not (has_pefts_name or was_renamed):
        return None

    file = SourceFile.at(config_path)
    try:
        config = read_json(file)
        modules = read_lora(tensors).modules
        describes_it = _targets_all(config, modules) and (has_pefts_name or _has_ranks_of(config, modules))
    except (WeightloomError, ValueError):
        if has_pefts_name:  # it is this file's own, so whatever is wrong with it is reported where it is used
            return PeftConfig(CONFIG_FILE, {"": read_json(file)}, file)
        describes_it = False
    if describes_it:
        return PeftConfig(CONFIG_FILE, {"": config}, file)
    report.warn(
        f"The {CONFIG_FILE} beside {tensors.name} does not describe it, so it was ignored. "
        "If the LoRA is too weak or too strong, put it in a folder with its own config."
    )
    return None


def _may_be_renamed_adapter(tensors: Tensors) -> bool:
    """Whether every tensor is named as PEFT names them, and the folder has no adapter_model to own the config."""
    path = tensors.shards[0].path
    has_owner = any(path.with_name(f"adapter_model{suffix}").exists() for suffix in (".safetensors", ".bin"))
    return not has_owner and all(key.startswith(_PREFIX) for key in tensors.weights)


def _targets_all(config: Mapping[str, Any], modules: Sequence[Module]) -> bool:
    """Whether every module is among the config's target_modules, which is a list of endings or one pattern."""
    targets = config.get("target_modules")
    names = [module.name.removeprefix(_PREFIX) for module in modules]
    if isinstance(targets, list) and targets:
        endings = tuple(f".{target}" for target in targets)
        return all(f".{name}".endswith(endings) for name in names)
    if isinstance(targets, str) and targets != "all-linear":
        # As a table of one pattern, so that it is matched under the same limits as the others.
        as_table = {"target_modules": {targets: 1}}
        return all(_number_for(as_table, "target_modules", name, default=0) for name in names)
    return True


def _has_ranks_of(config: Mapping[str, Any], modules: Sequence[Module]) -> bool:
    """Whether the config gives every module the rank that its tensors have."""
    for module in modules:
        name = module.name.removeprefix(_PREFIX)
        rank = _number_for(config, "rank_pattern", name, default=config.get("r"))
        if module.rank is not None and module.rank != rank:
            return False
    return True


def _by_component(fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group the header's fields by prefix, so that `transformer.r` becomes `r` under `transformer.`."""
    prefixes = set()
    for key in fields:
        component, dot, setting = key.rpartition(".")
        if setting in _MARKERS:
            prefixes.add(component + dot)
    components = {}
    for prefix in prefixes:
        components[prefix] = {key[len(prefix) :]: value for key, value in fields.items() if key.startswith(prefix)}
    return components


@dataclass(frozen=True)
class PeftScale:
    alpha: float
    scale: float


def scale_in(config: PeftConfig, source: str, module: Module) -> PeftScale | None:
    """The alpha and scale that a config gives a module, or None if it has no settings for the module's component."""
    prefix = _component_of(module.name, config)
    if prefix is None:
        return None
    name = module.name
    if prefix and prefix in name:
        name = name.partition(prefix)[2]
    try:
        return _peft_scale(config.by_component[prefix], name.removeprefix(_PREFIX), module)
    except ValueError as error:
        raise WeightloomError(f"{source} cannot be applied as trained: in {config.origin}, {error}.") from None


def _component_of(name: str, config: PeftConfig) -> str | None:
    """The prefix of the component that a module is in: the longest one that is in its name."""
    prefixes = list(config.by_component)
    matching = [prefix for prefix in prefixes if not prefix or f".{prefix}" in f".{name}"]
    if matching:
        return max(matching, key=len)
    if len(prefixes) == 1 and not name.startswith("text_"):
        return prefixes[0]  # the keys were renamed after saving, and the header kept
    return None


def _peft_scale(config: Mapping[str, Any], name: str, module: Module) -> PeftScale:
    """alpha / rank, or alpha / sqrt(rank) for rsLoRA. Raises ValueError for a config that cannot be followed."""
    _check_is_plain_change(config)
    default_alpha = config.get("lora_alpha", config.get("alpha"))
    alpha = _number_for(config, "alpha_pattern", name, default=default_alpha)
    rank = _number_for(config, "rank_pattern", name, default=config.get("r", module.rank))
    if module.rank and rank != module.rank:
        raise ValueError(
            f"the rank of {first_few([name])} is {rank:g}, but its tensors have rank {module.rank}. "
            "That config belongs to another LoRA or was edited; restore the right one, or remove it"
        )
    if rank < 1:
        raise ValueError("the rank is not positive. Correct it")
    rslora = config.get("use_rslora")
    if rslora not in (True, False, None):
        raise ValueError("use_rslora is neither true nor false. Correct it")
    divisor = math.sqrt(rank) if rslora else rank
    return PeftScale(alpha, alpha / divisor)


def _check_is_plain_change(config: Mapping[str, Any]) -> None:
    """Raise ValueError unless the tensors are simply a change to be added to the original weights."""
    peft_type = str(config.get("peft_type") or "LORA")
    if peft_type.upper().rpartition(".")[2] not in _KNOWN_TYPES:
        raise ValueError(f"{peft_type[:_MAX_QUOTED_LENGTH]} is not a type that Weightloom knows. Convert it to a LoRA")
    option = _unmergeable_option(config)
    if option:
        raise ValueError(
            f"{option[:_MAX_QUOTED_LENGTH]} means that it is no plain change to the weights. "
            "Convert it to a LoRA with PEFT"
        )
    if config.get("fan_in_fan_out"):
        raise ValueError("fan_in_fan_out means that its layers are stored transposed. Merge it with PEFT")


def _unmergeable_option(config: Mapping[str, Any]) -> str | None:
    for option in _UNMERGEABLE:
        if config.get(option):
            return option
    initialisation = str(config.get("init_lora_weights")).lower()
    if initialisation.startswith(_CHANGES_THE_BASE):
        return initialisation
    return None


@lru_cache(maxsize=2 * _MAX_PATTERNS)
def _compiled(pattern: str) -> Any:
    """Compile a pattern to match the end of a name. Raises re.error if it is invalid, and TimeoutError if too large."""
    import regex  # unlike re, it can be given a time limit

    repeat_counts = re.findall(r"\{([0-9]+)", pattern)
    unrolled = math.prod(int(count) + 1 for count in repeat_counts)
    if unrolled > _MAX_UNROLLED_REPEATS:  # regex unrolls counted repeats as it compiles
        raise TimeoutError
    try:
        return regex.compile(rf"(.*\.)?({pattern})")
    except (regex.error, RecursionError):
        raise re.error(pattern) from None


def _first_match(patterns: Mapping[str, Any], name: str, default: object) -> object:
    """The value of the first pattern that matches the end of the name, as in PEFT. They share one time limit."""
    seconds_left = _PATTERN_SECONDS
    for pattern, value in patterns.items():
        compiled = _compiled(pattern)
        start = time.thread_time()
        if compiled.fullmatch(name, timeout=max(seconds_left, _SHORTEST_TIMEOUT)):
            return value
        seconds_left -= time.thread_time() - start
    return default


def _number_for(config: Mapping[str, Any], field: str, name: str, *, default: object) -> float:
    """The number that a table of patterns, such as rank_pattern, gives a module. Raises ValueError for a bad one."""
    patterns = config.get(field) or {}
    if not isinstance(patterns, dict):
        raise ValueError(f"{field} is not a table of names. Correct it")
    if len(patterns) > _MAX_PATTERNS or any(len(pattern) > _MAX_PATTERN_LENGTH for pattern in patterns):
        limit = f"{_MAX_PATTERNS:,} patterns of {_MAX_PATTERN_LENGTH} characters"
        raise ValueError(f"{field} is over the limit of {limit}. Shorten it")
    try:
        number = read_number(_first_match(patterns, name, default))
    except re.error:
        raise ValueError(f"{field} holds an invalid pattern. Correct it") from None
    except TimeoutError:
        raise ValueError(f"{field} holds a pattern that takes too long to match. Write the layer's name") from None
    except ValueError:
        number = math.nan
    if math.isnan(number) or abs(number) > MAX_ALPHA:
        what = field.removesuffix("_pattern")
        raise ValueError(
            f"the {what} of {first_few([name])} is missing, not a number or over {MAX_ALPHA:g}. Correct it"
        )
    return number
