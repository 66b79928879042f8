"""Read every way of describing quantised weights into the one way that we write."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from ..core import dtypes
from ..core.weights import Plain, Quant, Weight
from ..core.wording import first_few
from ..files.container import parse_json
from ..files.stored import OfUnknownType, small_bytes
from .codecs import CODECS
from .ggml import from_blocks
from .quantised import MARKER, SCALE, SMOOTHING, Codec, Marker, Quantised
from .scaled import Scaled
from .unreadable import Unreadable, foreign_layers

HEADER_FIELD = "_quantization_metadata"
INPUT_SCALE = "input_scale"
_ZERO_POINTS = "weight_correction"
# Each spelling of a tensor that goes with a weight, and ours.
SIDE_TENSORS = {
    **{suffix: suffix for codec in CODECS for suffix in (*codec.side_tensors, *codec.optional_tensors)},
    **{suffix: suffix for suffix in (INPUT_SCALE, SMOOTHING, MARKER, _ZERO_POINTS)},
    "scale_weight": SCALE,
    "weight_scale_inv": SCALE,  # despite its name, the weight is multiplied by it
    "scale_input": INPUT_SCALE,
}
_MAX_MARKER_BYTES = 4096
_DAMAGED = "The tool that made it went wrong; quantise it again, or use the unquantised model."
_TOO_NEW = "Use the loader that it was made for, or use the unquantised model here."
_COMMON_FIELDS = {"format", "full_precision_matrix_mult", "convrot", "convrot_groupsize"}
# They only describe what the tensors show, or where they came from.
_REMARKS = re.compile(
    r"orig(inal)?_(dtype|shape)|per_(row|channel)|(group|block)_size|(\w+_)?(version|error)"
    r"|tool|producer|quantizer|created_by|source|comment|notes?|description"
)
_OTHER_PACKS = {"int8_blockwise": "ComfyUI-QuantOps", "svdquant_w4a4": "ComfyUI-nunchaku"}


class _UnknownError(ValueError):
    """The layer may well be sound."""

    def __init__(self, cause: str, remedy: str = _TOO_NEW) -> None:
        super().__init__(cause)
        self.remedy = remedy


def attach_scales(name: str, tensors: Mapping[str, Plain], metadata: Mapping[str, str]) -> dict[str, Weight]:
    """Join each quantised weight with its scales and marker. A layer that cannot be read becomes an Unreadable."""
    weights: dict[str, Weight] = {}
    sides: dict[str, list[tuple[str, Plain]]] = {}
    legacy_full_precision = False
    for key, tensor in tensors.items():
        module, _, suffix = key.rpartition(".")
        if suffix == "scaled_fp8":
            legacy_full_precision = tensor.numel == 2
        elif suffix in SIDE_TENSORS:
            sides.setdefault(module, []).append((SIDE_TENSORS[suffix], tensor))
        else:
            weights[key] = from_blocks(tensor, name) if tensor.block_type else tensor
    described = cache(lambda: _header_markers(metadata, list(sides)))
    for module, found in sides.items():
        key, scales = f"{module}.weight", dict(found)
        try:
            if key not in tensors:
                raise ValueError("it has scales with no weight")
            if len(scales) < len(found):
                raise ValueError("it has two sets of scales")
            marker = _marker(scales.pop(MARKER)) if MARKER in scales else described().get(module, {})
            if legacy_full_precision:
                marker = {"full_precision_matrix_mult": True, **marker}
            weights[key] = _quantised(name, tensors[key], scales, marker)
        except ValueError as error:
            remedy = error.remedy if isinstance(error, _UnknownError) else _DAMAGED
            shape = tensors[key].shape if key in tensors else ()
            weights[key] = Unreadable(shape, f"{name} cannot be read at {first_few([module])}: {error}. {remedy}")
    return weights | _of_other_tools(name, tensors)


def _of_other_tools(name: str, tensors: Mapping[str, Plain]) -> dict[str, Weight]:
    unreadable: dict[str, Weight] = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, OfUnknownType):
            module, _, suffix = key.rpartition(".")
            owner = f"{module}.weight" if suffix in SIDE_TENSORS else key
            unreadable[owner] = Unreadable(tensor.shape, tensor.refusal)
    for module, quantiser in foreign_layers(tensors).items():
        weight = tensors.get(f"{module}.weight")
        unreadable[f"{module}.weight"] = Unreadable(weight.shape if weight else (), quantiser.refusal(name))
    return unreadable


def _marker(tensor: Plain) -> dict[str, Any]:
    if tensor.nbytes > _MAX_MARKER_BYTES:
        raise ValueError("its comfy_quant marker is too long")
    try:
        return parse_json(small_bytes(tensor).rstrip(b"\0"))
    except ValueError:
        raise ValueError("its comfy_quant marker is damaged") from None


def _header_markers(metadata: Mapping[str, str], modules: list[str]) -> dict[str, dict[str, Any]]:
    """The header's description of each module, whichever prefix either side was written with."""
    if HEADER_FIELD not in metadata:
        return {}
    try:
        layers = parse_json(metadata[HEADER_FIELD]).get("layers")
    except ValueError:
        layers = None
    if not isinstance(layers, dict):
        raise ValueError(f"the header has a damaged {HEADER_FIELD} field")
    markers = {layer: value if isinstance(value, dict) else {"format": value} for layer, value in layers.items()}
    by_tail: dict[str, list[str]] = {}
    for layer in markers:
        for head, tail in cuts(layer):
            by_tail.setdefault(tail, []).append(head)
    # The pair of prefixes that explains the most modules is the one that the two sides differ by.
    votes = Counter(
        (head, theirs) for module in modules for head, tail in cuts(module) for theirs in by_tail.get(tail, [])[:4]
    )
    ours, theirs = max(votes, key=lambda pair: (votes[pair], -len(pair[0])), default=("", ""))
    found = {module: markers.get(module) or markers.get(theirs + module.removeprefix(ours)) for module in modules}
    if any(marker is None for marker in found.values()) and len({repr(m) for m in markers.values()}) == 1:
        return dict.fromkeys(modules, next(iter(markers.values())))  # renamed layers, but only one format
    if not votes and modules and any(_flat(marker).get("convrot") for marker in markers.values()):
        raise ValueError("the header describes rotated layers under names that the file does not hold")
    return {module: marker for module, marker in found.items() if marker}


def cuts(name: str) -> list[tuple[str, str]]:
    """The ways to cut a name into a prefix and the rest, from the shortest prefix on."""
    starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
    return [(name[:start], name[start:]) for start in starts[:8]]


def _flat(marker: Marker) -> dict[str, Any]:
    nested = marker.get("params")
    if not isinstance(nested, dict):
        return {key: value for key, value in marker.items() if value is not None}
    return _flat({**nested, **marker, "params": None})


def _recognise(data: Plain, scales: Mapping[str, Plain], marker: Marker) -> tuple[Codec, str]:
    claimed = marker.get("format")
    claimant = next((codec for codec in CODECS if claimed in codec.formats), None)
    if claimed is not None and claimant is None:
        pack = _OTHER_PACKS.get(str(claimed))
        remedy = f"Load it with {pack}, or use the unquantised model here." if pack else _TOO_NEW
        raise _UnknownError(f"Weightloom does not know the format {str(claimed)[:40]!r}", remedy)
    if type(marker.get("group_size", 0)) is not int:
        raise ValueError("its marker's group_size is not a whole number")
    for codec in CODECS:
        if stored_format := codec.recognise(data, scales, marker):
            # Tools mislabel the formats that are a number times a scale, but the types settle those.
            if claimant not in (None, codec) and not isinstance(claimant, Scaled) and codec.formats:
                raise ValueError(f"its scales are not those of {claimed}")
            return codec, stored_format
    raise _UnknownError(f"its type, {data.dtype}, and its scales fit no format that Weightloom knows")


def _own_options(codec: Codec, marker: Marker) -> dict[str, object]:
    """The fields to pass on. One that we do not know may change what the numbers mean, so it is an error."""
    options: dict[str, object] = {}
    for field, value in marker.items():
        if field in codec.options and value in codec.options[field]:
            options |= {field: value} if value != codec.options[field][0] else {}
        elif field in codec.options or not (field in _COMMON_FIELDS or _REMARKS.fullmatch(field)):
            raise _UnknownError(
                f"its marker says {field[:40]}: {str(value)[:40]}, which Weightloom does not know and which may "
                "change what its numbers mean"
            )
    return options


def _rotation(codec: Codec, columns: int, marker: Marker) -> int:
    rotation = marker.get("convrot_groupsize", 256) if marker.get("convrot") or codec.always_rotated else 0
    if rotation and (type(rotation) is not int or rotation not in (4, 16, 64, 256, 1024) or columns % rotation):
        raise ValueError(f"its convrot group size, {str(rotation)[:20]}, does not fit its shape")
    return int(rotation or 0)


def _quantised(name: str, data: Plain, scales: dict[str, Plain], marker: Marker) -> Weight:
    marker = _flat(marker)
    codec, stored_format = _recognise(data, scales, marker)
    options = _own_options(codec, marker)
    if foreign := scales.keys() - {*codec.side_tensors, *codec.optional_tensors, INPUT_SCALE, SMOOTHING}:
        raise _UnknownError(f"it has a {min(foreign)}, which is no part of {codec.label} as ComfyUI runs it")
    if not scales.keys() >= set(codec.side_tensors):
        if codec.formats and (marker.get("format") or data.dtype not in dtypes.FLOATS):
            raise ValueError("its scale is missing")
        return data
    if len(data.shape) != 2 and not (isinstance(codec, Scaled) and (len(data.shape) > 2 or scales[SCALE].numel == 1)):
        raise ValueError("its scales do not fit its shape")
    rotation = _rotation(codec, math.prod(codec.shape(data)[1:]), marker)
    if codec.always_rotated:
        options["convrot_groupsize"] = rotation
    full_precision = bool(marker.get("full_precision_matrix_mult"))
    quant = Quant(stored_format, codec.label_of(rotation), rotation, full_precision, tuple(options.items()))
    return Quantised(codec, data, codec.usable_scales(data, scales), quant, name)
