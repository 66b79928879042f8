"""Read a GGUF file's header. The gguf package's own reader maps the file, has no limits, and is slow on a tokenizer."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Plain, Shape
from ..core.wording import size_text
from .limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_TENSORS, check_names, refuse_if_short
from .stored import FileWeight, OfUnknownType, SourceFile

MAGIC = b"GGUF"
ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""struct's letter for each type of value."""
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_MAX_FIELDS, _MAX_STRINGS = 100_000, 2_000_000
_FIRST_READ = 1 << 18
_LENGTH = struct.Struct("<Q")


class BlockWeight(FileWeight):
    """The bytes of a tensor whose values are quantised in blocks: by rows, where those hold whole blocks."""

    def __init__(self, file: SourceFile, key: str, block_type: str, values_shape: Shape, offset: int) -> None:
        super().__init__(file, key, "U8", bytes_shape(block_type, values_shape), offset)
        self.block_type, self.values_shape = block_type, values_shape


def block_sizes(block_type: str) -> tuple[int, int]:
    """How many values a block has, and how many bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[block_type]]


def bytes_shape(block_type: str, shape: Shape) -> Shape:
    values, size = block_sizes(block_type)
    columns = math.prod(shape[1:])
    return (1, math.prod(shape) // values * size) if columns % values else (shape[0], columns // values * size)


@dataclass
class Header:
    weights: dict[str, Plain] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, Callable[[], list[Any]]] = field(default_factory=dict)
    """Each is read when it is called."""
    data_start: int = 0


class _Cursor:
    def __init__(self, file: SourceFile, position: int = 0) -> None:
        self.file, self.position, self._data = file, position, b""

    def skip(self, size: int) -> int:
        """Returns where those bytes start."""
        start, self.position = self.position, self.position + size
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
        end = min(self.file.size, max(self.position, _FIRST_READ, 4 * len(self._data)))
        self._data += self.file.read_bytes(len(self._data), end - len(self._data))

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(letter) * count)
        return struct.unpack_from(f"<{count}{letter}", self._data, start)

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def skip_text(self) -> int:
        start = self.skip(8)
        return self.skip(_LENGTH.unpack_from(self._data, start)[0])

    def text(self) -> str:
        start = self.skip_text()
        return self._data[start : self.position].decode(errors="replace")


def read_header(file: SourceFile) -> Header:
    cursor, header = _Cursor(file, len(MAGIC)), Header()
    if (version := cursor.number("I")) not in (2, 3):
        what = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise WeightloomError(f"{file.name} is a {what} GGUF file, and Weightloom reads 2 and 3. Use another copy.")
    tensor_count, field_count = cursor.numbers("Q", 2)
    if tensor_count > MAX_TENSORS or field_count > _MAX_FIELDS:
        raise WeightloomError(
            f"{file.name} lists {tensor_count:,} tensors and {field_count:,} fields, over the limit of "
            f"{MAX_TENSORS:,}. Check that it is a model file."
        )
    try:
        shapes = _read_fields(cursor, field_count, header)
        entries = [_read_entry(cursor) for _ in range(tensor_count)]
        alignment = int(header.metadata.pop("general.alignment", ALIGNMENT))
        if not 0 < alignment <= 1 << 20:
            raise ValueError("its alignment is not usable")
        header.data_start = end = cursor.position + -cursor.position % alignment
        check_names(file.name, [name for name, *_ in entries])
        for name, shape, type_number, offset in sorted(entries, key=lambda entry: (entry[3], math.prod(entry[1]))):
            if name in header.weights or header.data_start + offset < end:
                raise ValueError(f"{name!r} appears twice, or overlaps another tensor")
            weight = _weight(file, name, shapes.get(name, shape), shape, type_number, header.data_start + offset)
            header.weights[name], end = weight, weight.offset + weight.nbytes
    except ValueError as error:
        raise WeightloomError(f"{file.name} has a damaged header ({str(error)[:200]}). Download it again.") from None
    refuse_if_short(file, end if entries else 0)
    return header


def _read_fields(cursor: _Cursor, count: int, header: Header) -> dict[str, Shape]:
    """Returns the shapes that override the stored ones."""
    shapes, strings = {}, 0
    for _ in range(count):
        key, kind = cursor.text(), cursor.number("I")
        if kind != ARRAY:
            header.metadata[key] = cursor.text() if kind == STRING else json.dumps(cursor.number(_letter(kind)))
            continue
        kind, length = cursor.number("I"), cursor.number("Q")
        if key.startswith(_ORIGINAL_SHAPE) and length <= MAX_DIMENSIONS:
            shapes[key.removeprefix(_ORIGINAL_SHAPE)] = cursor.numbers(_letter(kind), length)
            continue
        header.arrays[key] = partial(_read_array, cursor.file, cursor.position, kind, length)
        if kind != STRING:
            cursor.skip(struct.calcsize(_letter(kind)) * length)
        elif (strings := strings + length) > _MAX_STRINGS:
            raise WeightloomError(
                f"{cursor.file.name} has more than the limit of {_MAX_STRINGS:,} words in its header. "
                "Check that it is a model file."
            )
        else:
            for _ in range(length):
                cursor.skip_text()
    return shapes


def _letter(kind: int) -> str:
    if kind not in NUMBERS:
        raise ValueError(f"a field has the unknown type {kind}")
    return NUMBERS[kind]


def _read_array(file: SourceFile, position: int, kind: int, length: int) -> list[Any]:
    cursor = _Cursor(file, position)
    return [cursor.text() for _ in range(length)] if kind == STRING else list(cursor.numbers(NUMBERS[kind], length))


def _read_entry(cursor: _Cursor) -> tuple[str, Shape, int, int]:
    name, dimensions = cursor.text(), cursor.number("I")
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(f"{name!r} has no valid shape")
    return name, cursor.numbers("Q", dimensions)[::-1], cursor.number("I"), cursor.number("Q")


def _weight(file: SourceFile, name: str, shape: Shape, stored: Shape, type_number: int, offset: int) -> FileWeight:
    import gguf

    if not all(type(size) is int and 0 <= size < 1 << 48 for size in shape) or math.prod(shape) != math.prod(stored):
        raise ValueError(f"{name!r} has no valid shape")
    kind = next((kind for kind in gguf.GGMLQuantizationType if kind == type_number), None)
    if kind is not None and kind.name in dtypes.ITEM_SIZES:
        return FileWeight(file, name, kind.name, shape, offset)
    if kind is None or not can_decode(kind.name):
        return OfUnknownType(file, name, f"GGUF type {type_number if kind is None else kind.name}", offset, 0)
    if not (stored and all(stored)) or stored[-1] % block_sizes(kind.name)[0]:
        raise ValueError(f"the width of {name!r} does not fit its type")
    return BlockWeight(file, name, kind.name, shape, offset)


def can_decode(block_type: str) -> bool:
    import gguf

    return hasattr(gguf.quants, block_type)
