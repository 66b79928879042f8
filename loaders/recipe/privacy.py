"""What may go from other files' headers into a new one. It is a list of what is allowed, since trainers keep adding."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..files.container import parse_json
from ..files.proof import proven_keys
from .metadata import CREDITS_FIELD, WORKFLOW_FIELDS, is_licence, is_trigger_field
from .model_card import SPEC, SPEC_FIELDS, THUMBNAIL_FIELD, thumbnail_without_text
from .paths import has_path, is_path

_TO_RUN_OR_FIND_IT = ("ss_network_module", "ss_base_model_version", "ss_v2", "ss_output_name")
_CREDIT = ("title", "author", CREDITS_FIELD)
# What trainers record. It counts only for a model with no loader here, whose other fields are kept.
_TRAINING = re.compile(
    r"(ss|sshs|ot|diffusion_pipe|simpletuner)_.*|software|.*(?<!pre)train(?!ed.?words).*|.*(dataset|caption(?!_ch)).*",
    re.IGNORECASE | re.DOTALL,
)
# The settings by which kohya's scripts, LyCORIS and PEFT build and scale an adapter.
_ADAPTER_SETTING = re.compile(
    r"(.*\.)?("
    r"algo|factor|rank|r|\w*(dim|dims|alpha|alphas)|(use_)?rs_?lora|dora_wd|wd_on_out(put)?|use_dora|use_tucker"
    r"|use_scalar|use_cp|use_conv_cp|full_matrix|decompose_(both|factor)|unbalanced_factorization|rescaled|constraint?"
    r"|split_qkv|train_(norm|llm_adapter|t5xxl|blocks)|peft_type|task_type|(rank|alpha)_pattern|bias|lora_bias"
    r"|(target|exclude)_modules|target_parameters|modules_to_save|layers_(to_transform|pattern)|fan_in_fan_out"
    r"|init_lora_weights|use_effective_conv2d|trainable_token_indices|alora_invocation_tokens|use_qalora|use_bdlora"
    r"|qalora_group_size|arrow_config|kasa_config|layer_replication"
    r")"
)
_ADAPTER_FIELDS = ("ss_network_args", "lycoris_config", "lora_adapter_metadata")


@dataclass
class Shareable:
    """The part of a header that may go into a new file."""

    fields: dict[str, str] = field(default_factory=dict)
    trimmed: list[str] = field(default_factory=list)
    """What was taken out of the fields that stay, each in a few words."""


def is_training(key: str) -> bool:
    """Whether a field has a name that trainers use."""
    return bool(_TRAINING.fullmatch(key))


def shareable(metadata: Mapping[str, str], *, keeps_unknown: bool, keeps_training: bool = False) -> Shareable:
    """Keep what programs need to run a file or find it, its licences and its model card.

    A model with no loader here may need fields that we do not know, so it `keeps_unknown`.
    """
    needed = {*proven_keys(metadata), *(key for key in metadata if key.startswith("weightloom."))}
    result = Shareable()
    for key, value in metadata.items():
        if key in WORKFLOW_FIELDS:
            continue
        if key == THUMBNAIL_FIELD:
            _add_thumbnail(value, result)
        elif keeps_training:
            result.fields[key] = value
        elif key in _ADAPTER_FIELDS:
            _add_settings(key, value, _is_adapter_setting, result)
        elif key == "config":
            _add_settings(key, value, _is_model_setting, result)
        elif key in needed or _is_allowed(key, value, keeps_unknown):
            result.fields[key] = value
    return result


def _is_allowed(key: str, value: str, keeps_unknown: bool) -> bool:
    if is_licence(key) or is_trigger_field(key):  # which may well have slashes
        return not is_path(value)
    if key in SPEC_FIELDS or key in (*_TO_RUN_OR_FIND_IT, *_CREDIT):
        return not has_path(value)
    return keeps_unknown and not (key.startswith(SPEC) or is_training(key) or has_path(value))


def _add_thumbnail(url: str, result: Shareable) -> None:
    plain = thumbnail_without_text(url)
    if plain:
        result.fields[THUMBNAIL_FIELD] = plain
        if plain != url:
            result.trimmed.append("the text inside its thumbnail")


def _is_adapter_setting(name: str, value: object) -> bool:
    return bool(_ADAPTER_SETTING.fullmatch(name)) and not (isinstance(value, str) and is_path(value))


def _is_model_setting(name: str, value: object) -> bool:
    texts = value if isinstance(value, list) else [value]
    return not any(isinstance(text, str) and has_path(text) for text in texts)


def _add_settings(key: str, text: str, is_allowed: Callable[[str, Any], bool], result: Shareable) -> None:
    """Add a field that holds JSON, with only the allowed settings. If those are all, its text stays as it is."""
    try:
        settings = parse_json(text)
    except ValueError:
        if key not in _ADAPTER_FIELDS and not has_path(text):
            result.fields[key] = text
        return
    left_out: list[str] = []

    def allowed_in(group: Mapping[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in group.items():
            if not is_allowed(name, value):
                left_out.append(name)
            elif isinstance(value, dict) and key not in _ADAPTER_FIELDS:
                kept[name] = allowed_in(value)
            else:
                kept[name] = value
        return kept

    kept = allowed_in(settings)
    result.fields[key] = json.dumps(kept) if left_out else text
    result.trimmed += [f"{name} in {key}" for name in left_out]
