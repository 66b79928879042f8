"""Read every way of describing quantised weights into the one way that we write."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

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
LEGACY_FLAG = "scaled_fp8"


def _side_tensor_spellings() -> dict[str, str]:
    suffixes: list[str] = []
    for codec in CODECS:
        suffixes += [*codec.side_tensors, *codec.optional_tensors]
    suffixes += [INPUT_SCALE, SMOOTHING, MARKER, _ZERO_POINTS]
    spellings = {suffix: suffix for suffix in suffixes}
    spellings["scale_weight"] = SCALE
    spellings["weight_scale_inv"] = SCALE  # despite its name, the weight is multiplied by it
    spellings["scale_input"] = INPUT_SCALE
    return spellings


SIDE_TENSORS = _side_tensor_spellings()
"""Each spelling of a tensor that goes with a weight, and ours."""

_MAX_MARKER_BYTES = 4096
_MOST_QUOTED = 40  # characters of a marker, in a message
_MOST_CUTS = 8
_MOST_PREFIXES_PER_NAME = 4
_ROTATIONS = (4, 16, 64, 256, 1024)
_DEFAULT_ROTATION = 256
_DAMAGED = "The tool that made it went wrong; quantise it again, or use the unquantised model."
_TOO_NEW = "Use the loader that it was made for, or use the unquantised model here."
_COMMON_FIELDS = {"format", "full_precision_matrix_mult", "convrot", "convrot_groupsize"}
# Fields that only describe what the tensors show, or where they came from.
_REMARKS = re.compile(
    r"orig(inal)?_(dtype|shape)|per_(row|channel)|(group|block)_size|(\w+_)?(version|error)"
    r"|tool|producer|quantizer|created_by|source|comment|notes?|description"
)
_OTHER_PACKS = {"int8_blockwise": "ComfyUI-QuantOps", "svdquant_w4a4": "ComfyUI-nunchaku"}


class _UnknownError(ValueError):
    """A layer is in a form that we do not know, though it may well be sound. Any other ValueError means damage."""

    def __init__(self, cause: str, remedy: str = _TOO_NEW) -> None:
        super().__init__(cause)
        self.remedy = remedy


class _SideTensor(NamedTuple):
    suffix: str
    """In our spelling."""
    tensor: Plain


class _Prefixes(NamedTuple):
    """What comes before a layer's name in the file's tensors, and in its header."""

    tensors: str
    header: str


def attach_scales(name: str, tensors: Mapping[str, Plain], metadata: Mapping[str, str]) -> dict[str, Weight]:
    """Join each quantised weight with its scales and marker. A layer that cannot be read becomes an Unreadable."""
    weights: dict[str, Weight] = {}
    sides_by_module: dict[str, list[_SideTensor]] = {}
    legacy_full_precision = False
    for key, tensor in tensors.items():
        module, _, suffix = key.rpartition(".")
        if suffix == LEGACY_FLAG:
            legacy_full_precision = tensor.numel == 2  # its length is what it says
        elif suffix in SIDE_TENSORS:
            sides_by_module.setdefault(module, []).append(_SideTensor(SIDE_TENSORS[suffix], tensor))
        elif tensor.block_type:
            weights[key] = from_blocks(tensor, name)
        else:
            weights[key] = tensor

    # Read only for a layer that has no marker of its own, so a damaged header spoils no other.
    header_markers = cache(lambda: _header_markers(metadata, list(sides_by_module)))
    for module, sides in sides_by_module.items():
        key = f"{module}.weight"
        try:
            if key not in tensors:
                raise ValueError("it has scales with no weight")
            scales, marker = _scales_and_marker(module, sides, header_markers)
            if legacy_full_precision:
                marker = {"full_precision_matrix_mult": True, **marker}
            weights[key] = _read_layer(name, tensors[key], scales, marker)
        except ValueError as error:
            weights[key] = _unreadable(name, module, tensors.get(key), error)
    return weights | _of_other_tools(name, tensors)


def _scales_and_marker(
    module: str, sides: list[_SideTensor], header_markers: Callable[[], Mapping[str, Marker]]
) -> tuple[dict[str, Plain], Marker]:
    """Return a layer's scales by suffix, and its own marker or else the header's."""
    scales = dict(sides)
    if len(scales) < len(sides):
        raise ValueError("it has two sets of scales")
    if MARKER in scales:
        marker = _parse_marker(scales.pop(MARKER))
        return scales, marker
    return scales, header_markers().get(module, {})


def _unreadable(name: str, module: str, data: Plain | None, error: ValueError) -> Unreadable:
    remedy = error.remedy if isinstance(error, _UnknownError) else _DAMAGED
    shape = data.shape if data else ()
    return Unreadable(shape, f"{name} cannot be read at {first_few([module])}: {error}. {remedy}")


def _of_other_tools(name: str, tensors: Mapping[str, Plain]) -> dict[str, Weight]:
    """Return an Unreadable for each weight that has a type we do not know, or is in another tool's format."""
    unreadable: dict[str, Weight] = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, OfUnknownType):
            module, _, suffix = key.rpartition(".")
            owner = f"{module}.weight" if suffix in SIDE_TENSORS else key
            unreadable[owner] = Unreadable(tensor.shape, tensor.refusal)
    for module, quantiser in foreign_layers(tensors).items():
        weight = tensors.get(f"{module}.weight")
        shape = weight.shape if weight else ()
        unreadable[f"{module}.weight"] = Unreadable(shape, quantiser.refusal(name))
    return unreadable


def _parse_marker(tensor: Plain) -> Marker:
    if tensor.nbytes > _MAX_MARKER_BYTES:
        raise ValueError("its comfy_quant marker is too long")
    try:
        return parse_json(small_bytes(tensor).rstrip(b"\0"))
    except ValueError:
        raise ValueError("its comfy_quant marker is damaged") from None


def _header_markers(metadata: Mapping[str, str], modules: list[str]) -> dict[str, Marker]:
    """Return the header's description of each module, whichever prefix either side was written with."""
    if HEADER_FIELD not in metadata:
        return {}
    markers = _parse_header_field(metadata[HEADER_FIELD])
    prefixes = _likeliest_prefixes(modules, markers)
    matches = {module: _marker_for(module, markers, prefixes) for module in modules}

    if None in matches.values() and _all_alike(markers.values()):  # renamed layers, but only one format
        only_marker = next(iter(markers.values()))
        return dict.fromkeys(modules, only_marker)
    if prefixes is None and modules and _any_rotated(markers.values()):
        raise ValueError("the header describes rotated layers under names that the file does not hold")
    return {module: marker for module, marker in matches.items() if marker}


def _parse_header_field(text: str) -> dict[str, Marker]:
    """Return the marker of each layer that the header names. It may give only the name of a format."""
    try:
        layers = parse_json(text).get("layers")
    except ValueError:
        layers = None
    if not isinstance(layers, dict):
        raise ValueError(f"the header has a damaged {HEADER_FIELD} field")
    markers: dict[str, Marker] = {}
    for layer, description in layers.items():
        if isinstance(description, dict):
            markers[layer] = description
        else:
            markers[layer] = {"format": description}
    return markers


def _likeliest_prefixes(modules: Iterable[str], header_layers: Iterable[str]) -> _Prefixes | None:
    """Return the pair of prefixes that explains the most modules, or None if no pair explains any."""
    header_prefixes: dict[str, list[str]] = {}
    for layer in header_layers:
        for prefix, rest in cuts(layer):
            header_prefixes.setdefault(rest, []).append(prefix)

    votes: Counter[_Prefixes] = Counter()
    for module in modules:
        for prefix, rest in cuts(module):
            for header_prefix in header_prefixes.get(rest, [])[:_MOST_PREFIXES_PER_NAME]:
                votes[_Prefixes(prefix, header_prefix)] += 1
    # In a tie, the one that takes least off the tensors' names wins.
    return max(votes, key=lambda pair: (votes[pair], -len(pair.tensors)), default=None)


def _marker_for(module: str, markers: Mapping[str, Marker], prefixes: _Prefixes | None) -> Marker | None:
    """Look a module up under its own name, and then with the header's prefix in place of its own."""
    marker = markers.get(module)
    if marker or prefixes is None:
        return marker
    return markers.get(prefixes.header + module.removeprefix(prefixes.tensors))


def _all_alike(markers: Iterable[Marker]) -> bool:
    return len({repr(marker) for marker in markers}) == 1


def _any_rotated(markers: Iterable[Marker]) -> bool:
    return any(_flattened(marker).get("convrot") for marker in markers)


def cuts(name: str) -> list[tuple[str, str]]:
    """The ways to cut a name into a prefix and the rest, from the shortest prefix on."""
    after_dots = [index + 1 for index, character in enumerate(name) if character == "."]
    starts = [0, *after_dots]
    return [(name[:start], name[start:]) for start in starts[:_MOST_CUTS]]


def _flattened(marker: Marker) -> Marker:
    """Return the marker without its null fields, and with those under `params` moved to the top."""
    nested = marker.get("params")
    if isinstance(nested, dict):
        marker = {**nested, **marker, "params": None}
    return {field: value for field, value in marker.items() if value is not None}


def _read_layer(name: str, data: Plain, scales: dict[str, Plain], marker: Marker) -> Weight:
    """Return a layer's tensors as one weight. Raises ValueError, with the cause, if they cannot be read."""
    marker = _flattened(marker)
    codec, stored_format = _recognise(data, scales, marker)
    options = _codec_options(codec, marker)
    foreign = scales.keys() - {*codec.side_tensors, *codec.optional_tensors, INPUT_SCALE, SMOOTHING}
    if foreign:
        raise _UnknownError(f"it has a {min(foreign)}, which is no part of {codec.label} as ComfyUI runs it")

    has_its_scales = scales.keys() >= set(codec.side_tensors)
    if not has_its_scales:
        if codec.formats and (marker.get("format") or data.dtype not in dtypes.FLOATS):
            raise ValueError("its scale is missing")
        return data  # plain floats, which need none
    if not _takes_dimensions(codec, data, scales):
        raise ValueError("its scales do not fit its shape")

    columns = math.prod(codec.shape(data)[1:])
    rotation = _rotation(codec, columns, marker)
    if codec.always_rotated:
        options["convrot_groupsize"] = rotation
    quant = Quant(
        format=stored_format,
        label=codec.label_of(rotation),
        rotation=rotation,
        full_precision=bool(marker.get("full_precision_matrix_mult")),
        options=tuple(options.items()),
    )
    return Quantised(codec, data, codec.usable_scales(data, scales), quant, name)


def _recognise(data: Plain, scales: Mapping[str, Plain], marker: Marker) -> tuple[Codec, str]:
    """Return the first codec that recognises these tensors, and the name of their format."""
    claimed_format = marker.get("format")
    claimed_codec = None if claimed_format is None else _codec_named(claimed_format)
    if type(marker.get("group_size", 0)) is not int:
        raise ValueError("its marker's group_size is not a whole number")
    # Tools mislabel the formats that are a number times a scale, but the types settle those.
    claim_is_binding = claimed_codec is not None and not isinstance(claimed_codec, Scaled)
    for codec in CODECS:
        stored_format = codec.recognise(data, scales, marker)
        if not stored_format:
            continue
        if claim_is_binding and codec is not claimed_codec and codec.formats:
            raise ValueError(f"its scales are not those of {claimed_format}")
        return codec, stored_format
    raise _UnknownError(f"its type, {data.dtype}, and its scales fit no format that Weightloom knows")


def _codec_named(claimed_format: object) -> Codec:
    """Return the codec of the format that a marker names, or refuse it."""
    for codec in CODECS:
        if claimed_format in codec.formats:
            return codec
    cause = f"Weightloom does not know the format {str(claimed_format)[:_MOST_QUOTED]!r}"
    pack = _OTHER_PACKS.get(str(claimed_format))
    if pack:
        raise _UnknownError(cause, remedy=f"Load it with {pack}, or use the unquantised model here.")
    raise _UnknownError(cause)


def _codec_options(codec: Codec, marker: Marker) -> dict[str, object]:
    """Return the fields to pass on. One that we do not know may change what the numbers mean, so it is an error."""
    options: dict[str, object] = {}
    for field, value in marker.items():
        if field in codec.options:
            readable = codec.options[field]
            if value not in readable:
                raise _unknown_field(field, value)
            usual = readable[0]
            if value != usual:
                options[field] = value
        elif field not in _COMMON_FIELDS and not _REMARKS.fullmatch(field):
            raise _unknown_field(field, value)
    return options


def _unknown_field(field: str, value: object) -> _UnknownError:
    return _UnknownError(
        f"its marker says {field[:_MOST_QUOTED]}: {str(value)[:_MOST_QUOTED]}, "
        "which Weightloom does not know and which may change what its numbers mean"
    )


def _takes_dimensions(codec: Codec, data: Plain, scales: Mapping[str, Plain]) -> bool:
    """True for a matrix. A scaled format also takes more dimensions, or fewer if there is a single scale."""
    if len(data.shape) == 2:
        return True
    if not isinstance(codec, Scaled):
        return False
    return len(data.shape) > 2 or scales[SCALE].numel == 1


def _rotation(codec: Codec, columns: int, marker: Marker) -> int:
    """Return the convrot group size, or 0 if the layer is not rotated."""
    if not (marker.get("convrot") or codec.always_rotated):
        return 0
    rotation = marker.get("convrot_groupsize", _DEFAULT_ROTATION)
    if not rotation:
        return 0
    if type(rotation) is not int or rotation not in _ROTATIONS or columns % rotation:
        raise ValueError(f"its convrot group size, {str(rotation)[:20]}, does not fit its shape")
    return rotation
