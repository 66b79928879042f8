"""The factor that a module's change was multiplied by in training."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..core.errors import WeightloomError
from ..core.numbers import read_number
from ..core.wording import some
from ..files.container import parse_json, read_json
from ..files.shards import Tensors
from ..files.stored import SourceFile
from .file import Module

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
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MAX_PATTERN_LENGTH = 500
_MAX_PATTERNS = 5000
_PATTERN_SECONDS = 0.25
_MAX_ALPHA = 1e12


@dataclass(frozen=True)
class PeftConfig:
    origin: str
    by_component: Mapping[str, Mapping[str, Any]]
    """diffusers writes one config for each component, such as `transformer.`; PEFT writes one, under ""."""
    file: SourceFile | None = None


def read_config(tensors: Tensors) -> PeftConfig | None:
    if HEADER_FIELD in tensors.metadata:
        try:
            fields = parse_json(tensors.metadata[HEADER_FIELD])
        except ValueError:
            raise WeightloomError(
                f"{tensors.name} has a damaged {HEADER_FIELD} field, so its strength is unknown. Export it again."
            ) from None
        if fields:
            return PeftConfig(f"the header's {HEADER_FIELD}", _by_component(fields))
    path = tensors.shards[0].path.with_name(CONFIG_FILE)
    # A config describes PEFT's own file. In a shared loras folder it must not rescale the neighbours.
    is_peft = any(re.search(r"lora_A|^base_model\.", key) for key in tensors.weights)
    owner = any(path.with_name(f"adapter_model{suffix}").exists() for suffix in (".safetensors", ".bin"))
    if not path.is_file() or not (tensors.shards[0].path.stem == "adapter_model" or (is_peft and not owner)):
        return None
    file = SourceFile.at(path)
    return PeftConfig(CONFIG_FILE, {"": read_json(file)}, file)


def _by_component(fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    prefixes = {key[: key.rfind(".") + 1] for key in fields if key.rpartition(".")[2] in _MARKERS}
    return {
        prefix: {key[len(prefix) :]: value for key, value in fields.items() if key.startswith(prefix)}
        for prefix in prefixes
    }


def trained_scale(source: str, module: Module, config: PeftConfig | None) -> tuple[float, str]:
    """The factor, and a few words on where it came from."""
    if module.kind == "diff":
        return 1.0, "no alpha needed"
    rank = module.rank
    if "alpha" in module.tensors:
        alpha = float(module.tensors["alpha"].read().float())
        if not abs(alpha) <= _MAX_ALPHA:
            what = f"{alpha:g}, over the limit of {_MAX_ALPHA:g}," if math.isfinite(alpha) else "NaN or infinity"
            raise WeightloomError(f"{source} has {what} in the alpha of {some([module.name])}. Export it again.")
        if rank is None:
            return 1.0, "scale 1 whatever the alpha, as LyCORIS does for two full factors"
        return (alpha or rank) / rank, "alpha from its .alpha tensors"  # trainers read an alpha of 0 as the rank
    components = config.by_component if config else {}
    prefix = max(
        (prefix for prefix in components if f".{prefix}" in f".{module.name}" or not prefix), key=len, default=None
    )
    if prefix is None and len(components) == 1 and not module.name.startswith("text_"):
        prefix = next(iter(components))  # the keys were renamed after saving, and the header kept
    if config is None or prefix is None:
        return 1.0, "no alpha, so it equals the rank"
    name = module.name.partition(prefix)[2] if prefix and prefix in module.name else module.name
    try:
        return _peft_scale(
            components[prefix], name.removeprefix("base_model.model."), module
        ), f"alpha from {config.origin}"
    except ValueError as error:
        raise WeightloomError(f"{source} cannot be applied as trained: in {config.origin}, {error}.") from None


def _peft_scale(config: Mapping[str, Any], name: str, module: Module) -> float:
    if str(config.get("peft_type") or "LORA").upper().rpartition(".")[2] not in _KNOWN_TYPES:
        raise ValueError(f"{str(config['peft_type'])[:40]} is not a type that Weightloom knows. Convert it to a LoRA")
    initialised = str(config.get("init_lora_weights")).lower()
    if option := next(
        (key for key in _UNMERGEABLE if config.get(key)), initialised.startswith(_CHANGES_THE_BASE) and initialised
    ):
        raise ValueError(
            f"{option[:40]} means that it is no plain change to the weights. Convert it to a LoRA with PEFT"
        )
    alpha = _for_module(config, "alpha_pattern", name, config.get("lora_alpha", config.get("alpha")))
    rank = _for_module(config, "rank_pattern", name, config.get("r", module.rank))
    if module.rank and rank != module.rank:
        raise ValueError(
            f"the rank of {some([name])} is {rank:g}, but its tensors have rank {module.rank}. "
            "That config belongs to another LoRA or was edited; restore the right one, or remove it"
        )
    if rank < 1:
        raise ValueError("the rank is not positive. Correct it")
    rslora = config.get("use_rslora")
    if rslora not in (True, False, None):
        raise ValueError("use_rslora is neither true nor false. Correct it")
    return alpha / (math.sqrt(rank) if rslora else rank)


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
    if not abs(number) <= _MAX_ALPHA:
        what = field.removesuffix("_pattern")
        raise ValueError(f"the {what} of {some([name])} is missing, not a number or over {_MAX_ALPHA:g}. Correct it")
    return number
