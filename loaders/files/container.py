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
from .formats import PADDING_FIELD
from .gguf_reading import MAGIC, read_header
from .limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, as_text, check_names, refuse_if_short
from .stored import FileWeight, OfUnknownType, SourceFile

MAX_JSON_DEPTH = 250
PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")
GGUF_SUFFIX = ".gguf"
SUFFIXES = (".safetensors", ".sft", GGUF_SUFFIX, *PICKLE_SUFFIXES)
_TYPE_NAME = re.compile(r"BOOL|[A-Z]{1,4}[0-9]{1,3}(_[A-Z0-9]{1,12})*")
_OTHER_FILES = {
    (b"Rar!", b"7z\xbc\xaf", b"\x1f\x8b"): "is an archive. Unpack it, and choose the model inside.",
    (b"\x89PNG", b"\xff\xd8\xff", b"RIFF"): "is a picture or other media, not a model. Choose the model's file.",
    (
        b"\x89HDF",
        b"\x93NUMPY",
    ): "is a Keras or NumPy file, not a PyTorch one. Get the .safetensors version.",
    (b"\x08",): "looks like an ONNX model, which Weightloom does not read. Get the .safetensors version.",
}


@dataclass(frozen=True)
class Container:
    file: SourceFile
    weights: dict[str, Plain]
    metadata: dict[str, str]
    data_start: int = 0
    left_out: tuple[str, ...] = ()
    """The names of whatever else a pickle holds, such as settings or tensors in lists."""
    clashing: tuple[str, ...] = ()
    """Names that several of a pickle's tensors would get. Only the first is among the weights."""
    is_gguf: bool = False
    arrays: Mapping[str, Callable[[], list[Any]]] = field(default_factory=dict)
    """A GGUF file's lists, such as its tokenizer's."""


def open_container(path: Path, *, any_type: bool = False) -> Container:
    """The kind of file is judged by its first bytes, since downloads get renamed.

    With `any_type`, a tensor of a type that we lack is no error until it is needed.
    """
    file = SourceFile.at(path)
    if not file.size:
        raise WeightloomError(f"{file.name} is empty (0 bytes). Download it again.")
    head = file.read_bytes(0, min(file.size, 512))
    length = int.from_bytes(head[:8], "little")
    if head.startswith(MAGIC) or (length < 1 << 32 and head[8:].lstrip()[:1] == b"{"):
        container = _open_gguf(file) if head.startswith(MAGIC) else _open_safetensors(file, length)
        for weight in container.weights.values():
            if isinstance(weight, OfUnknownType) and not any_type:
                raise WeightloomError(weight.refusal)
        return container
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        from .pickles import open_pickle

        found = open_pickle(file, zipped=head.startswith(b"PK"))
        check_names(file.name, found.weights)
        return Container(file, found.weights, {}, 0, tuple(found.left_out), tuple(found.clashing))
    raise WeightloomError(f"{file.name} {_what_it_is(head)}")


def _what_it_is(head: bytes) -> str:
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if text.startswith(b"<"):
        return "is an HTML page saved under a model's name. Sign in if the site asks, and use its download link."
    if len(head) < 10 or not any(head):
        return "is incomplete: it has no header. Download it again."
    if text.startswith((b"{", b"[")):
        return "is JSON text (perhaps a site's error message), not a model. Download the model file again."
    for starts, what in _OTHER_FILES.items():
        if head.startswith(starts) and any(head[4:8]):  # unlike the length that opens a safetensors file
            return what
    return "is not a safetensors, GGUF or PyTorch file, or its header is damaged. Check where it came from."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a name appears twice")
    return result


def parse_json(text: bytes | str) -> dict[str, Any]:
    """A JSON object in any encoding that an editor saves. Raises ValueError for anything else."""
    if not isinstance(value := parse_any_json(text), dict):
        raise ValueError("it is not a JSON object")
    return value


def parse_any_json(text: bytes | str) -> object:
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return value
    raise too_deep


def read_json(file: SourceFile) -> dict[str, Any]:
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


def _open_safetensors(file: SourceFile, length: int) -> Container:
    if length > MAX_HEADER_BYTES:
        is_there = length <= file.size - 8
        raise WeightloomError(
            f"{file.name} has a header of {size_text(length)}, over the limit of {size_text(MAX_HEADER_BYTES)}. "
            + ("Remove whatever is large in its metadata." if is_there else "It is damaged; download it again.")
        )
    start = 8 + length
    if start > file.size:
        raise WeightloomError(f"{file.name} is incomplete: it ends inside its header. Download it again.")
    try:
        header = parse_json(file.read_bytes(8, length))
        metadata = _text_fields(header.pop("__metadata__", None) or {})
        check_names(file.name, header)
        weights = [_entry(file, key, entry, start) for key, entry in header.items()]
        weights.sort(key=lambda weight: (weight.offset, weight.nbytes))
        end = start
        for weight in weights:
            if weight.offset != end:
                raise ValueError(f"{weight.key!r} does not start where the tensor before it ends")
            end += weight.nbytes
    except ValueError as error:
        raise WeightloomError(f"{file.name} has a damaged header ({str(error)[:200]}). Download it again.") from None
    refuse_if_short(file, end)
    if end < file.size:
        raise WeightloomError(
            f"{file.name} is damaged: it has {size_text(file.size - end)} more than its header lists. "
            "Download it again."
        )
    return Container(file, {weight.key: weight for weight in weights}, metadata, start)


def _text_fields(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a JSON object")
    return {as_text(k): as_text(v) if isinstance(v, str) else json.dumps(v) for k, v in metadata.items()}


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 48 for value in values)


def _entry(file: SourceFile, key: str, entry: Any, start: int) -> FileWeight:
    if not (isinstance(entry, dict) and _are_sizes(entry.get("shape")) and _are_sizes(entry.get("data_offsets"))):
        raise ValueError(f"{key!r} has no valid shape and position")
    dtype, shape, offsets = entry.get("dtype"), entry["shape"], entry["data_offsets"]
    if not isinstance(dtype, str) or not _TYPE_NAME.fullmatch(dtype):
        raise ValueError(f"{key!r} has the unknown type {dtype!r}")
    if len(shape) > MAX_DIMENSIONS or len(offsets) != 2 or offsets[1] < offsets[0]:
        raise ValueError(f"{key!r} has no valid shape and position")
    if dtype not in dtypes.ITEM_SIZES:
        return OfUnknownType(file, key, dtype, start + offsets[0], offsets[1] - offsets[0])
    if offsets[1] - offsets[0] != math.prod(shape) * dtypes.ITEM_SIZES[dtype]:
        raise ValueError(f"the shape of {key!r} does not match its length")
    return FileWeight(file, key, dtype, tuple(shape), start + offsets[0])
