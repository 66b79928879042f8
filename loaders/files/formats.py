"""What the writer needs to know about the two kinds of file that it writes."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from ..core.weights import Shape, Stored
from .gguf_reading import ALIGNMENT, ARRAY, MAGIC, NUMBER_FORMATS, STRING
from .limits import MAX_CAUSE_LENGTH
from .stored import padding_after

if TYPE_CHECKING:
    import torch

PADDING_FIELD = "weightloom.padding"
"""A GGUF field of spaces, which fills the header out to the room that was left for it."""
SAFETENSORS_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, in this many bytes."""
_SAFETENSORS_DATA_ALIGNMENT = 64
_GGUF_VERSION = 3


class Format(Protocol):
    """A kind of file: how to make its header, and how to have a finished file checked."""

    library: str
    """The name of the library that every other tool reads such files with."""
    alignment: int
    """Each tensor is followed by zeros up to a multiple of this."""
    fields: Mapping[str, Any]
    """The fields that the format itself defines. Unlike metadata, they are not all text."""

    def header(self, tensors: Mapping[str, Stored], metadata: Mapping[str, str], length: int) -> bytes:
        """Return everything that comes before the first tensor, padded to `length` bytes if it is shorter."""

    def objection(self, path: Path) -> str | None:
        """Return why the library will not open this file, or None if it will."""


def framed(text: bytes) -> bytes:
    """Return a safetensors header's JSON with its length before it, and the spaces after it that align the data."""
    text += b" " * padding_after(SAFETENSORS_LENGTH_BYTES + len(text), _SAFETENSORS_DATA_ALIGNMENT)
    return len(text).to_bytes(SAFETENSORS_LENGTH_BYTES, "little") + text


class Safetensors:
    library = "safetensors"
    alignment = 1
    fields: Mapping[str, Any] = MappingProxyType({})

    def header(self, tensors: Mapping[str, Stored], metadata: Mapping[str, str], length: int) -> bytes:
        entries: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
        offset = 0
        for name, tensor in tensors.items():
            end = offset + tensor.nbytes
            entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, end)}
            offset = end
        text = json.dumps(entries, separators=(",", ":")).encode("ascii")
        return framed(text.ljust(length - SAFETENSORS_LENGTH_BYTES))

    def objection(self, path: Path) -> str | None:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "numpy"):  # with "pt", Windows would reserve memory for the whole file
                return None
        except SafetensorError as error:
            return str(error)[:MAX_CAUSE_LENGTH]


SAFETENSORS = Safetensors()


class Blocks(Stored):
    """Bytes that stand for a tensor of one of GGUF's quantised types."""

    def __init__(self, data: Stored, block_type: str, values_shape: Shape) -> None:
        self._data = data
        self.block_type = block_type
        self.values_shape = values_shape
        self.shape = data.shape
        self.dtype = data.dtype
        self.sources = [data]

    def chunks(self) -> Iterator[torch.Tensor]:
        return self._data.chunks()


_VALUE_TYPES = {letter: value_type for value_type, letter in NUMBER_FORMATS.items()}
"""GGUF's type of value for each of struct's letters."""


def _pack_text(value: str) -> bytes:
    data = value.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def pack_field(key: str, value: str | bytes | bool | int | Sequence[Any]) -> bytes:
    """Return a GGUF field: its key, the type of its value, and the value."""
    if isinstance(value, str):
        return _pack_text(key) + struct.pack("<I", STRING) + _pack_text(value)
    if isinstance(value, int):
        letter = "?" if isinstance(value, bool) else "I"
        return _pack_text(key) + struct.pack(f"<I{letter}", _VALUE_TYPES[letter], value)
    return _pack_text(key) + struct.pack("<I", ARRAY) + _pack_array(value)


def _pack_array(items: Sequence[Any]) -> bytes:
    """Return a GGUF array: the type of its items, their number, and the items. The first item decides the type."""
    if items and isinstance(items[0], str):
        return struct.pack("<IQ", STRING, len(items)) + b"".join(map(_pack_text, items))
    if isinstance(items, bytes):
        letter = "B"
    elif items and isinstance(items[0], float):
        letter = "f"
    else:
        letter = "i"
    return struct.pack(f"<IQ{len(items)}{letter}", _VALUE_TYPES[letter], len(items), *items)


def _pack_tensor_list(tensors: Mapping[str, Stored]) -> bytes:
    """Return the part of a GGUF header that gives each tensor's name, shape, type and offset."""
    import gguf

    entries = []
    offset = 0
    for name, tensor in tensors.items():
        shape = tensor.values_shape if tensor.block_type else tensor.shape
        ggml_type = gguf.GGMLQuantizationType[tensor.block_type or tensor.dtype]
        entries.append(_pack_text(name))
        entries.append(struct.pack(f"<I{len(shape)}Q", len(shape), *reversed(shape)))  # innermost axis first
        entries.append(struct.pack("<IQ", ggml_type, offset))
        offset += tensor.nbytes + padding_after(tensor.nbytes, ALIGNMENT)
    return b"".join(entries)


@dataclass
class Gguf:
    """The GGUF format. It is packed by hand, since the gguf package writes the header first and we write it last."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    library: str = "gguf"
    alignment: int = ALIGNMENT

    def header(self, tensors: Mapping[str, Stored], metadata: Mapping[str, str], length: int) -> bytes:
        fields = dict(self.fields)
        for key in sorted(metadata):
            fields.setdefault(key, metadata[key])
        field_count = len(fields) + 1  # with the padding field
        before_padding = MAGIC + struct.pack("<IQQ", _GGUF_VERSION, len(tensors), field_count)
        before_padding += b"".join(pack_field(key, value) for key, value in fields.items())
        tensor_list = _pack_tensor_list(tensors)
        unpadded_length = len(before_padding) + len(pack_field(PADDING_FIELD, "")) + len(tensor_list)
        spaces = max(length - unpadded_length, padding_after(unpadded_length, ALIGNMENT))
        return before_padding + pack_field(PADDING_FIELD, " " * spaces) + tensor_list

    def objection(self, path: Path) -> str | None:
        import gguf

        try:
            gguf.GGUFReader(path)  # and dropped at once, which unmaps the file
        except (ValueError, KeyError, IndexError) as error:
            return str(error)[:MAX_CAUSE_LENGTH]
        return None
