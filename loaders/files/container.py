"""Open one file of tensors, or say what it is instead."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain
from ..core.wording import size_text
from .formats import PADDING_FIELD, SAFETENSORS_LENGTH_BYTES
from .gguf_reading import MAGIC as GGUF_MAGIC
from .gguf_reading import read_header
from .limits import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    as_text,
    check_names,
    damaged_header,
    is_valid_size,
    refuse_if_short,
)
from .stored import FileWeight, OfUnknownType, SourceFile

MAX_JSON_DEPTH = 250
PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")
GGUF_SUFFIX = ".gguf"
SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
SUFFIXES = (*SAFETENSORS_SUFFIXES, GGUF_SUFFIX, *PICKLE_SUFFIXES)
_TYPE_NAME = re.compile(r"BOOL|[A-Z]{1,4}[0-9]{1,3}(_[A-Z0-9]{1,12})*")

_HEAD_BYTES = 512  # how much of a file is read to tell its kind
_SHORTEST_FILE_BYTES = 10  # a header's length, and "{}"
_PLAUSIBLE_HEADER_BYTES = 1 << 32
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGICS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # protocols 2 to 5
_BYTE_ORDER_MARKS_AND_SPACES = b"\xef\xbb\xbf\xff\xfe \t\r\n"
# What to say about a file that starts with any of these bytes.
_OTHER_FILES = {
    (b"Rar!", b"7z\xbc\xaf", b"\x1f\x8b"): "is an archive. Unpack it, and choose the model inside.",
    (b"\x89PNG", b"\xff\xd8\xff", b"RIFF"): "is a picture or other media, not a model. Choose the model's file.",
    (b"\x89HDF", b"\x93NUMPY"): "is a Keras or NumPy file, not a PyTorch one. Get the .safetensors version.",
    (b"\x08",): "looks like an ONNX model, which Weightloom does not read. Get the .safetensors version.",
}


@dataclass(frozen=True)
class Container:
    """The tensors and metadata of one safetensors, GGUF or PyTorch file."""

    file: SourceFile
    weights: dict[str, Plain]
    metadata: dict[str, str]
    data_start: int = 0
    """Where the header ends and the tensors' bytes begin. 0 for a pickle."""
    left_out: tuple[str, ...] = ()
    """The names of whatever else a pickle holds, such as settings or tensors in lists."""
    clashing: tuple[str, ...] = ()
    """Names that several of a pickle's tensors would get. Only the first is among the weights."""
    is_gguf: bool = False
    arrays: Mapping[str, Callable[[], list[Any]]] = field(default_factory=dict)
    """A GGUF file's lists, such as its tokenizer's. Each is read when it is called."""


def open_container(path: Path, *, any_type: bool = False) -> Container:
    """Open a file of tensors. Its kind is judged by its first bytes, since downloads get renamed.

    With `any_type`, a tensor of a type that we lack is no error until it is needed.
    """
    file = SourceFile.at(path)
    if not file.size:
        raise WeightloomError(f"{file.name} is empty (0 bytes). Download it again.")
    head = file.read_bytes(0, min(file.size, _HEAD_BYTES))
    if head.startswith(GGUF_MAGIC):
        container = _open_gguf(file)
    elif _looks_like_safetensors(head):
        container = _open_safetensors(file)
    elif head.startswith(_ZIP_MAGIC):
        return _open_pickle(file, zipped=True)
    elif head.startswith(_PICKLE_MAGICS):
        return _open_pickle(file, zipped=False)
    else:
        raise WeightloomError(f"{file.name} {_what_it_is(head)}")
    if not any_type:
        _refuse_unknown_types(container)
    return container


def _header_length(head: bytes) -> int:
    return int.from_bytes(head[:SAFETENSORS_LENGTH_BYTES], "little")


def _looks_like_safetensors(head: bytes) -> bool:
    """True if the file starts with a plausible length and then a JSON object."""
    header = head[SAFETENSORS_LENGTH_BYTES:]
    return _header_length(head) < _PLAUSIBLE_HEADER_BYTES and header.lstrip().startswith(b"{")


def _refuse_unknown_types(container: Container) -> None:
    for weight in container.weights.values():
        if isinstance(weight, OfUnknownType):
            raise WeightloomError(weight.refusal)


def _what_it_is(head: bytes) -> str:
    """Return the rest of the message, after the file's name, for a file that is no model."""
    text = head.replace(b"\0", b"")  # so that UTF-16 reads as ASCII
    text = text.lstrip(_BYTE_ORDER_MARKS_AND_SPACES).lower()
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if text.startswith(b"<"):
        return "is an HTML page saved under a model's name. Sign in if the site asks, and use its download link."
    if len(head) < _SHORTEST_FILE_BYTES or not any(head):
        return "is incomplete: it has no header. Download it again."
    if text.startswith((b"{", b"[")):
        return "is JSON text (perhaps a site's error message), not a model. Download the model file again."
    # A safetensors file can start with any four bytes, but the upper half of its header's length is zero.
    may_be_safetensors = not any(head[4:8])
    for magics, description in _OTHER_FILES.items():
        if head.startswith(magics) and not may_be_safetensors:
            return description
    return "is not a safetensors, GGUF or PyTorch file, or its header is damaged. Check where it came from."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a name appears twice")
    return result


def parse_json(text: bytes | str) -> dict[str, Any]:
    """Parse a JSON object, in any encoding that an editor saves. Raises ValueError for anything else."""
    value = parse_any_json(text)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def parse_any_json(text: bytes | str) -> object:
    """Parse any JSON value. Raises ValueError if it is invalid, repeats a key or is nested too deeply."""
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(value):
        raise too_deep
    return value


def _is_too_deep(value: object) -> bool:
    """True if objects and arrays nest deeper than the limit. It goes level by level, so that it needs no recursion."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        parents = [one for one in level if type(one) is dict or type(one) is list]
        if not parents:
            return False
        level = []
        for parent in parents:
            level.extend(parent.values() if type(parent) is dict else parent)
    return True


def read_json(file: SourceFile) -> dict[str, Any]:
    """Return the JSON object in a file, such as a config or a shard index."""
    if file.size > MAX_HEADER_BYTES:
        raise WeightloomError(
            f"{file.name} is over the limit of {size_text(MAX_HEADER_BYTES)} for a JSON file. Use the original."
        )
    try:
        return parse_json(file.read_bytes(0, file.size))
    except ValueError as error:
        raise WeightloomError(
            f"{file.name} is not valid JSON ({error}). Correct it, or restore the original."
        ) from None


def _open_gguf(file: SourceFile) -> Container:
    header = read_header(file)
    header.metadata.pop(PADDING_FIELD, None)
    return Container(file, header.weights, header.metadata, header.data_start, is_gguf=True, arrays=header.arrays)


def _open_pickle(file: SourceFile, *, zipped: bool) -> Container:
    from .pickles import open_pickle

    pickled = open_pickle(file, zipped=zipped)
    check_names(file.name, pickled.weights)
    return Container(
        file, pickled.weights, metadata={}, left_out=tuple(pickled.left_out), clashing=tuple(pickled.clashing)
    )


def _open_safetensors(file: SourceFile) -> Container:
    header, metadata, data_start = unchecked_header(file)
    try:
        check_names(file.name, header)
        weights = [_weight_from_entry(file, key, entry, data_start) for key, entry in header.items()]
        weights.sort(key=lambda weight: (weight.offset, weight.nbytes))
        end = _end_of_data(weights, data_start)
    except ValueError as error:
        raise damaged_header(file, error) from None
    refuse_if_short(file, end)
    if end < file.size:
        raise WeightloomError(
            f"{file.name} is damaged: it has {size_text(file.size - end)} more than its header lists. "
            "Download it again."
        )
    return Container(file, {weight.key: weight for weight in weights}, metadata, data_start)


def unchecked_header(file: SourceFile) -> tuple[dict[str, Any], dict[str, str], int]:
    """Return a safetensors file's table of tensors, its metadata and where its data starts."""
    length = _header_length(file.read_bytes(0, min(file.size, SAFETENSORS_LENGTH_BYTES)))
    data_start = SAFETENSORS_LENGTH_BYTES + length
    _check_header_length(file, length, data_start)
    try:
        table = parse_json(file.read_bytes(SAFETENSORS_LENGTH_BYTES, length))
        return table, _text_fields(table.pop("__metadata__", None) or {}), data_start
    except ValueError as error:
        raise damaged_header(file, error) from None


def _check_header_length(file: SourceFile, header_length: int, data_start: int) -> None:
    header_is_whole = data_start <= file.size
    if header_length > MAX_HEADER_BYTES:
        if header_is_whole:
            remedy = "Remove whatever is large in its metadata."
        else:
            remedy = "It is damaged; download it again."
        raise WeightloomError(
            f"{file.name} has a header of {size_text(header_length)}, "
            f"over the limit of {size_text(MAX_HEADER_BYTES)}. {remedy}"
        )
    if not header_is_whole:
        raise WeightloomError(f"{file.name} is incomplete: it ends inside its header. Download it again.")


def _end_of_data(weights: list[FileWeight], data_start: int) -> int:
    """Return where the last tensor ends. Raises ValueError unless each one starts where the one before it ends."""
    end = data_start
    for weight in weights:
        if weight.offset != end:
            raise ValueError(f"{weight.key!r} does not start where the tensor before it ends")
        end += weight.nbytes
    return end


def _text_fields(metadata: object) -> dict[str, str]:
    """Return a header's metadata with every value as text. Those of other types become their JSON."""
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a JSON object")
    fields = {}
    for key, value in metadata.items():
        fields[as_text(key)] = as_text(value) if isinstance(value, str) else json.dumps(value)
    return fields


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(map(is_valid_size, values))


def _weight_from_entry(file: SourceFile, key: str, entry: Any, data_start: int) -> FileWeight:
    """Return the tensor that an entry of a safetensors header describes. Raises ValueError if the entry is invalid."""
    if not (isinstance(entry, dict) and _are_sizes(entry.get("shape")) and _are_sizes(entry.get("data_offsets"))):
        raise ValueError(f"{key!r} has no valid shape and position")
    dtype = entry.get("dtype")
    shape = entry["shape"]
    offsets = entry["data_offsets"]
    if not isinstance(dtype, str) or not _TYPE_NAME.fullmatch(dtype):
        raise ValueError(f"{key!r} has the unknown type {dtype!r}")
    if len(shape) > MAX_DIMENSIONS or len(offsets) != 2 or offsets[1] < offsets[0]:
        raise ValueError(f"{key!r} has no valid shape and position")
    offset = data_start + offsets[0]
    length = offsets[1] - offsets[0]
    if dtype not in dtypes.ITEM_SIZES:
        return OfUnknownType(file, key, dtype, offset, length)
    if length != math.prod(shape) * dtypes.ITEM_SIZES[dtype]:
        raise ValueError(f"the shape of {key!r} does not match its length")
    return FileWeight(file, key, dtype, tuple(shape), offset)
