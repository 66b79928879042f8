"""Read every way of describing quantised weights into the one way that we write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Weight
from ..core.wording import some
from ..files.container import parse_json
from ..files.stored import small_bytes
from .quantised import FP8_FORMATS, INT8_FORMAT, PACKED_FORMATS, SCALE, Quant, Quantised, Scale

HEADER_FIELD = "_quantization_metadata"
SIDE_TENSORS = {
    SCALE: SCALE,
    "scale_weight": SCALE,
    "weight_scale_inv": SCALE,  # despite its name, the weight is multiplied by it
    "weight_scale_2": "weight_scale_2",
    "input_scale": "input_scale",
    "scale_input": "input_scale",
    "pre_quant_scale": "pre_quant_scale",
    "comfy_quant": "comfy_quant",
}
_MAX_MARKER_BYTES = 4096
_REMEDY = "Download it again, or use the unquantised model."


def attach_scales(name: str, tensors: Mapping[str, Weight], metadata: Mapping[str, str]) -> dict[str, Weight]:
    """Join each quantised weight with its scales and marker. The stored type outranks any marker."""
    weights: dict[str, Weight] = {}
    sides: dict[str, dict[str, Weight]] = {}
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
            marker = _marker(scales.pop("comfy_quant")) if "comfy_quant" in scales else described.get(module, {})
            if legacy_full_precision:
                marker = {"full_precision_matrix_mult": True, **marker}
            weights[f"{module}.weight"] = _quantised(name, weights[f"{module}.weight"], scales, marker)
        except ValueError as error:
            raise WeightloomError(f"{name} cannot be read at {some([module])}: {error}. {_REMEDY}") from None
    return weights


def _marker(tensor: Weight) -> dict[str, Any]:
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
        for head, tail in _cuts(layer):
            by_tail.setdefault(tail, []).append(head)
    # The pair of prefixes that explains the most modules is the one that the two sides differ by.
    votes = Counter(
        (head, theirs) for module in modules for head, tail in _cuts(module) for theirs in by_tail.get(tail, [])[:4]
    )
    ours, theirs = max(votes, key=lambda pair: (votes[pair], -len(pair[0])), default=("", ""))
    found = {module: markers.get(module) or markers.get(theirs + module.removeprefix(ours)) for module in modules}
    if any(marker is None for marker in found.values()) and len({repr(m) for m in markers.values()}) == 1:
        return dict.fromkeys(modules, next(iter(markers.values())))  # renamed layers, but only one format
    if not votes and modules and any(_option(marker, "convrot") for marker in markers.values()):
        raise WeightloomError(f"{name} describes rotated layers under names that it does not hold. {_REMEDY}")
    return {module: marker for module, marker in found.items() if marker}


def _cuts(name: str) -> list[tuple[str, str]]:
    starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
    return [(name[:start], name[start:]) for start in starts[:8]]


def _option(marker: Mapping[str, Any], key: str, default: object = None) -> Any:
    nested = marker.get("params")
    return marker.get(key, nested.get(key, default) if isinstance(nested, dict) else default)


def _format(data: Weight, scales: Mapping[str, Weight], claimed: object) -> str | None:
    scale = scales.get(SCALE)
    if claimed is not None and claimed not in (*FP8_FORMATS.values(), INT8_FORMAT, *PACKED_FORMATS):
        raise ValueError(f"Weightloom does not know the format {str(claimed)[:40]!r}")
    if data.dtype == "U8" and "weight_scale_2" in scales:
        return "nvfp4"
    if data.dtype == "F8_E4M3" and scale and scale.dtype in ("U8", "F8_E8M0"):
        return "mxfp8"
    if data.dtype not in dtypes.FLOATS and data.dtype != "I8":
        raise ValueError(f"its type, {data.dtype}, fits no format that Weightloom knows")
    if claimed in PACKED_FORMATS and data.dtype in ("I8", *dtypes.FP8):
        raise ValueError(f"its scales are not those of {claimed}")
    return INT8_FORMAT if data.dtype == "I8" else FP8_FORMATS.get(data.dtype)


def _quantised(name: str, data: Weight, scales: dict[str, Weight], marker: Mapping[str, Any]) -> Weight:
    stored_format = _format(data, scales, marker.get("format"))
    if SCALE not in scales:
        if stored_format and (marker.get("format") or stored_format not in FP8_FORMATS.values()):
            raise ValueError("its scale is missing")
        return data
    if len(data.shape) < 2 and scales[SCALE].numel != 1:
        raise ValueError("its scales do not fit its shape")
    rotation = _option(marker, "convrot_groupsize", 256) if _option(marker, "convrot") else 0
    if rotation and (type(rotation) is not int or rotation not in (4, 16, 64, 256, 1024) or data.columns % rotation):
        raise ValueError(f"its convrot group size, {str(rotation)[:20]}, does not fit its shape")
    if stored_format not in PACKED_FORMATS:
        scales[SCALE] = _usable_scale(data, scales[SCALE])
    # A weight that was cast up with its scales left beside it still has to be multiplied by them.
    quant = Quant(stored_format or "scaled", rotation, bool(marker.get("full_precision_matrix_mult")))
    return Quantised(data, scales, quant, name)


def _usable_scale(data: Weight, scale: Weight) -> Weight:
    if scale.dtype not in dtypes.FLOATS or not scale.numel or not data.numel:
        raise ValueError("its scales are not numbers that Weightloom can use")
    if scale.numel == 1:
        return Scale([(scale, 1)], ())
    if scale.rows == scale.numel == data.rows:
        return Scale([(scale, data.rows)], (data.rows, 1))
    if len(scale.shape) < 2 or data.rows % scale.rows or data.columns % scale.columns:
        raise ValueError(f"scales of shape {list(scale.shape)} do not fit a weight of shape {list(data.shape)}")
    return scale
