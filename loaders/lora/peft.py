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
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_MAX_PATTERN_LENGTH = 500
_MAX_PATTERNS = 5000
_PATTERN_SECONDS = 0.25
MAX_ALPHA = 1e12
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class PeftConfig:
    origin: str
    by_component: Mapping[str, Mapping[str, Any]]
    """diffusers writes one config for each component, such as `transformer.`; PEFT writes one, under ""."""
    file: SourceFile | None = None


def read_config(tensors: Tensors, report: Report | None = None) -> PeftConfig | None:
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
    """In a shared loras folder, a config must neither rescale nor block its neighbours."""
    path = tensors.shards[0].path.with_name(CONFIG_FILE)
    has_pefts_name = tensors.shards[0].path.stem == "adapter_model"
    has_owner = any(path.with_name(f"adapter_model{suffix}").exists() for suffix in (".safetensors", ".bin"))
    was_renamed = not has_owner and all(key.startswith(_PREFIX) for key in tensors.weights)
    if not path.is_file() or not (has_pefts_name or was_renamed):
        return None
    file = SourceFile.at(path)
    try:
        config, modules = read_json(file), read_lora(tensors).modules
        describes = _targets_all(config, modules) and (has_pefts_name or _has_ranks_of(config, modules))
    except (WeightloomError, ValueError):
        if has_pefts_name:  # it is this file's own, so whatever is wrong with it is reported where it is used
            return PeftConfig(CONFIG_FILE, {"": read_json(file)}, file)
        describes = False
    if not describes:
        report.warn(
            f"The {CONFIG_FILE} beside {tensors.name} does not describe it, so it was ignored. "
            "If the LoRA is too weak or too strong, put it in a folder with its own config."
        )
    return PeftConfig(CONFIG_FILE, {"": config}, file) if describes else None


def _targets_all(config: Mapping[str, Any], modules: Sequence[Module]) -> bool:
    targets, names = config.get("target_modules"), [module.name.removeprefix(_PREFIX) for module in modules]
    if isinstance(targets, list) and targets:
        endings = tuple(f".{target}" for target in targets)
        return all(f".{name}".endswith(endings) for name in names)
    if isinstance(targets, str) and targets != "all-linear":
        return all(_for_module({"target_modules": {targets: 1}}, "target_modules", name, 0) for name in names)
    return True


def _has_ranks_of(config: Mapping[str, Any], modules: Sequence[Module]) -> bool:
    return all(
        module.rank in (None, _for_module(config, "rank_pattern", module.name.removeprefix(_PREFIX), config.get("r")))
        for module in modules
    )


def _by_component(fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    prefixes = {key[: key.rfind(".") + 1] for key in fields if key.rpartition(".")[2] in _MARKERS}
    return {
        prefix: {key[len(prefix) :]: value for key, value in fields.items() if key.startswith(prefix)}
        for prefix in prefixes
    }


@dataclass(frozen=True)
class PeftScale:
    alpha: float
    scale: float


def scale_in(config: PeftConfig, source: str, module: Module) -> PeftScale | None:
    """None if the config has no settings for this module's component."""
    components = config.by_component
    prefix = max(
        (prefix for prefix in components if f".{prefix}" in f".{module.name}" or not prefix), key=len, default=None
    )
    if prefix is None and len(components) == 1 and not module.name.startswith("text_"):
        prefix = next(iter(components))  # the keys were renamed after saving, and the header kept
    if prefix is None:
        return None
    name = module.name.partition(prefix)[2] if prefix and prefix in module.name else module.name
    try:
        return _peft_scale(components[prefix], name.removeprefix(_PREFIX), module)
    except ValueError as error:
        raise WeightloomError(f"{source} cannot be applied as trained: in {config.origin}, {error}.") from None


def _peft_scale(config: Mapping[str, Any], name: str, module: Module) -> PeftScale:
    if str(config.get("peft_type") or "LORA").upper().rpartition(".")[2] not in _KNOWN_TYPES:
        raise ValueError(f"{str(config['peft_type'])[:40]} is not a type that Weightloom knows. Convert it to a LoRA")
    initialised = str(config.get("init_lora_weights")).lower()
    if option := next(
        (key for key in _UNMERGEABLE if config.get(key)), initialised.startswith(_CHANGES_THE_BASE) and initialised
    ):
        raise ValueError(
            f"{option[:40]} means that it is no plain change to the weights. Convert it to a LoRA with PEFT"
        )
    if config.get("fan_in_fan_out"):
        raise ValueError("fan_in_fan_out means that its layers are stored transposed. Merge it with PEFT")
    alpha = _for_module(config, "alpha_pattern", name, config.get("lora_alpha", config.get("alpha")))
    rank = _for_module(config, "rank_pattern", name, config.get("r", module.rank))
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
    return PeftScale(alpha, alpha / (math.sqrt(rank) if rslora else rank))


@lru_cache(maxsize=2 * _MAX_PATTERNS)
def _compiled(pattern: str) -> Any:
    import regex  # unlike re, it can be given a time limit

    if math.prod(int(count) + 1 for count in re.findall(r"\{([0-9]+)", pattern)) > 10_000:  # it unrolls these
        raise TimeoutError
    try:
        return regex.compile(rf"(.*\.)?({pattern})")
    except (regex.error, RecursionError):
        raise re.error(pattern) from None


def _first_match(patterns: Mapping[str, Any], name: str, default: object) -> object:
    """As in PEFT, the first pattern that matches the end of the name wins."""
    left = _PATTERN_SECONDS
    for pattern, value in patterns.items():
        compiled, start = _compiled(pattern), time.thread_time()
        if compiled.fullmatch(name, timeout=max(left, 0.001)):
            return value
        left -= time.thread_time() - start
    return default


def _for_module(config: Mapping[str, Any], field: str, name: str, default: object) -> float:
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
    if not abs(number) <= MAX_ALPHA:
        what = field.removesuffix("_pattern")
        raise ValueError(
            f"the {what} of {first_few([name])} is missing, not a number or over {MAX_ALPHA:g}. Correct it"
        )
    return number
