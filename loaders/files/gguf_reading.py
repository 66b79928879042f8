"""Read a GGUF file's header. The gguf package's own reader maps the file, has no limits, and is slow on a tokenizer."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain, Shape
from ..core.wording import size_text
from .limits import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    check_names,
    damaged_header,
    is_valid_size,
    refuse_if_short,
)
from .stored import FileWeight, OfUnknownType, SourceFile, padding_after

MAGIC = b"GGUF"
ALIGNMENT = 32

# GGUF's types of value. Each type of number is given with struct's letter for it.
STRING = 8
ARRAY = 9
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_VERSIONS = (2, 3)
_BIG_ENDIAN_VERSIONS = (2 << 24, 3 << 24)  # the same, with their four bytes reversed
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_MAX_FIELDS = 100_000
_MAX_STRINGS = 2_000_000
_MAX_ALIGNMENT = 1 << 20
_FIRST_READ_BYTES = 1 << 18
_READ_GROWTH = 4
_TEXT_LENGTH = struct.Struct("<Q")


class BlockWeight(FileWeight):
    """The bytes of a tensor whose values are quantised in blocks. Its shape is given by `bytes_shape`."""

    def __init__(self, file: SourceFile, key: str, block_type: str, values_shape: Shape, offset: int) -> None:
        super().__init__(file, key, "U8", bytes_shape(block_type, values_shape), offset)
        self.block_type = block_type
        self.values_shape = values_shape


def block_sizes(block_type: str) -> tuple[int, int]:
    """Return how many values a block has, and how many bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[block_type]]


def bytes_shape(block_type: str, shape: Shape) -> Shape:
    """Return the shape of a quantised tensor's bytes: the same rows if they hold whole blocks, or else one long row."""
    block_values, block_bytes = block_sizes(block_type)
    columns = math.prod(shape[1:])
    if columns % block_values:
        return (1, math.prod(shape) // block_values * block_bytes)
    return (shape[0], columns // block_values * block_bytes)


@dataclass
class Header:
    """What a GGUF file's header says."""

    weights: dict[str, Plain] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    """The fields that are not arrays, as text."""
    arrays: dict[str, Callable[[], list[Any]]] = field(default_factory=dict)
    """The fields that are arrays. Each is read when it is called."""
    data_start: int = 0


class _Entry(NamedTuple):
    """One tensor in the header's list."""

    name: str
    shape: Shape
    type_number: int
    offset: int
    """Counted from the start of the data."""


class _Cursor:
    """A position in a header. The header's length is not known, so more of the file is read as the position moves."""

    def __init__(self, file: SourceFile, position: int = 0) -> None:
        self.file = file
        self.position = position
        self._data = b""

    def skip(self, size: int) -> int:
        """Move past `size` bytes, and return where they start."""
        start = self.position
        self.position += size
        if self.position > len(self._data):
            self._read_on()
        return start

    def _read_on(self) -> None:
        name = self.file.name
        if self.position > self.file.size:
            raise WeightloomError(f"{name} is incomplete or damaged: it ends inside its header. Download it again.")
        if self.position > MAX_HEADER_BYTES:
            raise WeightloomError(
                f"{name} has a header over the limit of {size_text(MAX_HEADER_BYTES)}. Check that it is a model file."
            )
        end = min(self.file.size, max(self.position, _FIRST_READ_BYTES, _READ_GROWTH * len(self._data)))
        self._data += self.file.read_bytes(len(self._data), end - len(self._data))

    def bytes_from(self, start: int) -> bytes:
        return self._data[start : self.position]

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(letter) * count)
        return struct.unpack_from(f"<{count}{letter}", self._data, start)

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def skip_text(self) -> int:
        """Move past a string, and return where its text starts."""
        start = self.skip(_TEXT_LENGTH.size)
        (length,) = _TEXT_LENGTH.unpack_from(self._data, start)
        return self.skip(length)

    def text(self) -> str:
        start = self.skip_text()
        return self._data[start : self.position].decode(errors="replace")


def read_header(file: SourceFile) -> Header:
    """Read and check the header of a file that starts with `MAGIC`."""
    cursor = _Cursor(file, len(MAGIC))
    _check_version(file, cursor.number("I"))
    tensor_count, field_count = cursor.numbers("Q", 2)
    if tensor_count > MAX_TENSORS or field_count > _MAX_FIELDS:
        raise WeightloomError(
            f"{file.name} lists {tensor_count:,} tensors and {field_count:,} fields, over the limit of "
            f"{MAX_TENSORS:,}. Check that it is a model file."
        )
    header = Header()
    try:
        original_shapes = _read_fields(cursor, field_count, header)
        entries = [_read_entry(cursor) for _ in range(tensor_count)]
        alignment = int(header.metadata.pop("general.alignment", ALIGNMENT))
        if not 0 < alignment <= _MAX_ALIGNMENT:
            raise ValueError("its alignment is not usable")
        header.data_start = cursor.position + padding_after(cursor.position, alignment)
        check_names(file.name, [entry.name for entry in entries])
        end = _add_weights(file, entries, original_shapes, header)
    except ValueError as error:
        raise damaged_header(file, error) from None
    if entries:
        refuse_if_short(file, end)
    return header


class RawHeader(NamedTuple):
    """A header's parts, as the bytes that they are."""

    version: int
    fields: dict[str, bytes]
    text_fields: set[str]
    tensor_list: bytes
    alignment: int


def raw_header(file: SourceFile) -> RawHeader:
    """Take apart a header that `read_header` has accepted."""
    cursor = _Cursor(file, len(MAGIC))
    version = cursor.number("I")
    tensor_count, field_count = cursor.numbers("Q", 2)
    header = Header()
    fields = {}
    text_fields = set()
    for _ in range(field_count):
        start = cursor.position
        key = cursor.text()
        if cursor.number("I") == STRING:
            text_fields.add(key)
        cursor.position = start
        _read_fields(cursor, 1, header)
        fields[key] = cursor.bytes_from(start)
    start = cursor.position
    for _ in range(tensor_count):
        _read_entry(cursor)
    alignment = int(header.metadata.get("general.alignment", ALIGNMENT))
    return RawHeader(version, fields, text_fields, cursor.bytes_from(start), alignment)


def _check_version(file: SourceFile, version: int) -> None:
    if version in _VERSIONS:
        return
    variant = "big-endian" if version in _BIG_ENDIAN_VERSIONS else f"version {version}"
    raise WeightloomError(f"{file.name} is a {variant} GGUF file, and Weightloom reads 2 and 3. Use another copy.")


def _read_fields(cursor: _Cursor, count: int, header: Header) -> dict[str, Shape]:
    """Read the fields into the header. Return the original shapes among them, which override the stored shapes."""
    original_shapes = {}
    string_count = 0
    for _ in range(count):
        key = cursor.text()
        value_type = cursor.number("I")
        if value_type != ARRAY:
            header.metadata[key] = _read_as_text(cursor, value_type)
            continue
        item_type = cursor.number("I")
        length = cursor.number("Q")
        if key.startswith(_ORIGINAL_SHAPE) and length <= MAX_DIMENSIONS:
            original_shapes[key.removeprefix(_ORIGINAL_SHAPE)] = cursor.numbers(_struct_letter(item_type), length)
            continue
        if item_type == STRING:
            string_count += length
        if string_count > _MAX_STRINGS:
            raise WeightloomError(
                f"{cursor.file.name} has more than the limit of {_MAX_STRINGS:,} words in its header. "
                "Check that it is a model file."
            )
        header.arrays[key] = partial(_read_array, cursor.file, cursor.position, item_type, length)
        _skip_array(cursor, item_type, length)
    return original_shapes


def _struct_letter(value_type: int) -> str:
    if value_type not in NUMBER_FORMATS:
        raise ValueError(f"a field has the unknown type {value_type}")
    return NUMBER_FORMATS[value_type]


def _read_as_text(cursor: _Cursor, value_type: int) -> str:
    if value_type == STRING:
        return cursor.text()
    return json.dumps(cursor.number(_struct_letter(value_type)))


def _skip_array(cursor: _Cursor, item_type: int, length: int) -> None:
    if item_type == STRING:
        for _ in range(length):
            cursor.skip_text()
    else:
        cursor.skip(struct.calcsize(_struct_letter(item_type)) * length)


def _read_array(file: SourceFile, position: int, item_type: int, length: int) -> list[Any]:
    cursor = _Cursor(file, position)
    if item_type == STRING:
        return [cursor.text() for _ in range(length)]
    return list(cursor.numbers(NUMBER_FORMATS[item_type], length))


def _read_entry(cursor: _Cursor) -> _Entry:
    name = cursor.text()
    dimensions = cursor.number("I")
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(f"{name!r} has no valid shape")
    shape = cursor.numbers("Q", dimensions)[::-1]  # GGUF lists the innermost axis first
    type_number = cursor.number("I")
    offset = cursor.number("Q")
    return _Entry(name, shape, type_number, offset)


def _add_weights(file: SourceFile, entries: list[_Entry], original_shapes: dict[str, Shape], header: Header) -> int:
    """Add each tensor to the header, in the order of their bytes, and return where the last one ends."""
    end = header.data_start
    for entry in sorted(entries, key=lambda entry: (entry.offset, math.prod(entry.shape))):
        offset = header.data_start + entry.offset
        if entry.name in header.weights or offset < end:
            raise ValueError(f"{entry.name!r} appears twice, or overlaps another tensor")
        shape = original_shapes.get(entry.name, entry.shape)
        weight = _weight_from_entry(file, entry, shape, offset)
        header.weights[entry.name] = weight
        end = weight.offset + weight.nbytes
    return end


def _weight_from_entry(file: SourceFile, entry: _Entry, shape: Shape, offset: int) -> FileWeight:
    """Return an entry's tensor under `shape`, which may differ from the stored one. Raises ValueError if invalid."""
    type_name = _type_name(entry.type_number)
    if not all(is_valid_size(size) for size in shape) or math.prod(shape) != math.prod(entry.shape):
        raise ValueError(f"{entry.name!r} has no valid shape")
    if type_name is None:
        return OfUnknownType(file, entry.name, f"GGUF type {entry.type_number}", offset, length=0)
    if type_name in dtypes.ITEM_SIZES:
        return FileWeight(file, entry.name, type_name, shape, offset)
    if not _can_decode(type_name):
        return OfUnknownType(file, entry.name, f"GGUF type {type_name}", offset, length=0)
    if not _holds_whole_blocks(entry.shape, type_name):
        raise ValueError(f"the width of {entry.name!r} does not fit its type")
    return BlockWeight(file, entry.name, type_name, shape, offset)


def _type_name(type_number: int) -> str | None:
    """Return ggml's name for a type of tensor, or None if the gguf package does not know it."""
    import gguf

    for ggml_type in gguf.GGMLQuantizationType:
        if ggml_type == type_number:
            return ggml_type.name
    return None


def _can_decode(block_type: str) -> bool:
    import gguf

    return hasattr(gguf.quants, block_type)


def _holds_whole_blocks(shape: Shape, block_type: str) -> bool:
    """True if the tensor is neither a scalar nor empty, and its last axis is a whole number of blocks."""
    if not shape or 0 in shape:
        return False
    block_values, _ = block_sizes(block_type)
    return shape[-1] % block_values == 0
