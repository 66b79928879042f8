"""Read every way of describing quantised weights into the one way that we write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain, Quant, Weight
from ..core.wording import some
from ..files.container import parse_json
from ..files.stored import small_bytes
from .codecs import CODECS
from .quantised import MARKER, SCALE, SMOOTHING, Codec, Quantised
from .scaled import Scaled

HEADER_FIELD = "_quantization_metadata"
# Each spelling of a tensor that goes with a weight, and ours.
SIDE_TENSORS = {
    **{suffix: suffix for codec in CODECS for suffix in codec.side_tensors},
    **{suffix: suffix for suffix in ("input_scale", SMOOTHING, MARKER)},
    "scale_weight": SCALE,
    "weight_scale_inv": SCALE,  # despite its name, the weight is multiplied by it
    "scale_input": "input_scale",
}
_MAX_MARKER_BYTES = 4096
_REMEDY = "Download it again, or use the unquantised model."


def attach_scales(name: str, tensors: Mapping[str, Plain], metadata: Mapping[str, str]) -> dict[str, Weight]:
    """Join each quantised weight with its scales and marker. The stored type outranks any marker."""
    weights: dict[str, Weight] = {}
    sides: dict[str, dict[str, Plain]] = {}
    legacy_full_precision = False
    for key, tensor in tensors.items():
        module, _, suffix = key.rpartition(".")
        if suffix == "scaled_fp8":
            legacy_full_precision = tensor.numel == 2
        elif suffix in SIDE_TENSORS:
            found = sides.setdefault(module, {})
            if SIDE_TENSORS[suffix] in found:
                raise WeightloomError(f"{name} has two sets of scales for {some([module])}. {_REMEDY}")
            found[SIDE_TENSORS[suffix]] = tensor
        else:
            weights[key] = tensor
    if orphans := [module for module in sides if f"{module}.weight" not in weights]:
        raise WeightloomError(f"{name} has scales with no weight, for {some(orphans)}. {_REMEDY}")
    described = _header_markers(name, metadata, list(sides))
    for module, scales in sides.items():
        try:
            marker = _marker(scales.pop(MARKER)) if MARKER in scales else described.get(module, {})
            if legacy_full_precision:
                marker = {"full_precision_matrix_mult": True, **marker}
            weights[f"{module}.weight"] = _quantised(name, tensors[f"{module}.weight"], scales, marker)
        except ValueError as error:
            raise WeightloomError(f"{name} cannot be read at {some([module])}: {error}. {_REMEDY}") from None
    return weights


def _marker(tensor: Plain) -> dict[str, Any]:
    if tensor.nbytes > _MAX_MARKER_BYTES:
        raise ValueError("its comfy_quant marker is too long")
    try:
        return parse_json(small_bytes(tensor).rstrip(b"\0"))
    except ValueError:
        raise ValueError("its comfy_quant marker is damaged") from None


def _header_markers(name: str, metadata: Mapping[str, str], modules: list[str]) -> dict[str, dict[str, Any]]:
    """The header's description of each module, whichever prefix either side was written with."""
    if HEADER_FIELD not in metadata:
        return {}
    try:
        layers = parse_json(metadata[HEADER_FIELD]).get("layers")
    except ValueError:
        layers = None
    if not isinstance(layers, dict):
        raise WeightloomError(f"{name} has a damaged {HEADER_FIELD} field. {_REMEDY}")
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
    if not votes and modules and any(_option(marker, "convrot") for marker in markers.values()):
        raise WeightloomError(f"{name} describes rotated layers under names that it does not hold. {_REMEDY}")
    return {module: marker for module, marker in found.items() if marker}


def cuts(name: str) -> list[tuple[str, str]]:
    """The ways to cut a name into a prefix and the rest, from the shortest prefix on."""
    starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
    return [(name[:start], name[start:]) for start in starts[:8]]


def _option(marker: Mapping[str, Any], key: str, default: object = None) -> Any:
    nested = marker.get("params")
    return marker.get(key, nested.get(key, default) if isinstance(nested, dict) else default)


def _recognise(data: Plain, scales: Mapping[str, Plain], claimed: object) -> tuple[Codec, str]:
    claimant = next((codec for codec in CODECS if claimed in codec.formats), None)
    if claimed is not None and claimant is None:
        raise ValueError(f"Weightloom does not know the format {str(claimed)[:40]!r}")
    for codec in CODECS:
        if stored_format := codec.recognise(data, scales):
            # Tools mislabel the formats that are a number times a scale, but the types settle those.
            if claimant not in (None, codec) and not isinstance(claimant, Scaled) and codec.formats:
                raise ValueError(f"its scales are not those of {claimed}")
            return codec, stored_format
    raise ValueError(f"its type, {data.dtype}, fits no format that Weightloom knows")


def _quantised(name: str, data: Plain, scales: dict[str, Plain], marker: Mapping[str, Any]) -> Weight:
    codec, stored_format = _recognise(data, scales, marker.get("format"))
    if SCALE not in scales:
        if codec.formats and (marker.get("format") or data.dtype not in dtypes.FLOATS):
            raise ValueError("its scale is missing")
        return data
    if len(data.shape) < 2 and scales[SCALE].numel != 1:
        raise ValueError("its scales do not fit its shape")
    rotation = _option(marker, "convrot_groupsize", 256) if _option(marker, "convrot") else 0
    if rotation and (type(rotation) is not int or rotation not in (4, 16, 64, 256, 1024) or data.columns % rotation):
        raise ValueError(f"its convrot group size, {str(rotation)[:20]}, does not fit its shape")
    quant = Quant(stored_format, codec.label, rotation, bool(marker.get("full_precision_matrix_mult")))
    return Quantised(codec, data, codec.usable_scales(data, scales), quant, name)
