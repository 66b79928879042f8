"""What the writer needs to know about the two kinds of file that it writes."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..core.weights import Shape, Stored
from .gguf_reading import ALIGNMENT, ARRAY, MAGIC, NUMBERS, STRING

if TYPE_CHECKING:
    import torch

PADDING_FIELD = "weightloom.padding"


class Format(Protocol):
    library: str
    alignment: int
    """Each tensor is followed by zeros up to a multiple of this."""

    def header(self, tensors: Mapping[str, Stored], metadata: Mapping[str, str], length: int) -> bytes:
        """Padded to `length`, if that is more."""

    def objection(self, path: Path) -> str | None:
        """Why the library that every other tool reads with will not open this file."""


class Safetensors:
    library, alignment = "safetensors", 1

    def header(self, tensors: Mapping[str, Stored], metadata: Mapping[str, str], length: int) -> bytes:
        entries: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
        offset = 0
        for name, tensor in tensors.items():
            end = offset + tensor.nbytes
            entries[name], offset = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, end)}, end
        text = json.dumps(entries, separators=(",", ":")).encode("ascii").ljust(length - 8)
        text += b" " * (-(8 + len(text)) % 64)
        return len(text).to_bytes(8, "little") + text

    def objection(self, path: Path) -> str | None:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "numpy"):  # with "pt", Windows would reserve memory for the whole file
                return None
        except SafetensorError as error:
            return str(error)[:200]


SAFETENSORS = Safetensors()


class Blocks(Stored):
    """Bytes that stand for a tensor of one of GGUF's quantised types."""

    def __init__(self, data: Stored, block_type: str, values_shape: Shape) -> None:
        self._data, self.block_type, self.values_shape = data, block_type, values_shape
        self.shape, self.dtype, self.sources = data.shape, data.dtype, [data]

    def chunks(self) -> Iterator[torch.Tensor]:
        return self._data.chunks()


_KINDS = {letter: kind for kind, letter in NUMBERS.items()}


def _text(value: str) -> bytes:
    data = value.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def _field(key: str, value: str | bytes | bool | int | Sequence[Any]) -> bytes:
    if isinstance(value, str):
        return _text(key) + struct.pack("<I", STRING) + _text(value)
    if isinstance(value, int):
        letter = "?" if isinstance(value, bool) else "I"
        return _text(key) + struct.pack(f"<I{letter}", _KINDS[letter], value)
    if value and isinstance(value[0], str):
        return _text(key) + struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_text, value))  # type: ignore[arg-type]
    letter = "B" if isinstance(value, bytes) else "f" if value and isinstance(value[0], float) else "i"
    return _text(key) + struct.pack(f"<IIQ{len(value)}{letter}", ARRAY, _KINDS[letter], len(value), *value)


@dataclass
class Gguf:
    """The gguf package's writer puts the header first, and ours must come last."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    """Those that GGUF itself defines, which are not all text."""
    library: str = "gguf"
    alignment: int = ALIGNMENT

    def header(self, tensors: Mapping[str, Stored], metadata: Mapping[str, str], length: int) -> bytes:
        import gguf

        fields = {**self.fields, **{key: metadata[key] for key in sorted(metadata) if key not in self.fields}}
        start = MAGIC + struct.pack("<IQQ", 3, len(tensors), len(fields) + 1)
        start += b"".join(_field(key, value) for key, value in fields.items())
        entries, offset = [], 0
        for name, tensor in tensors.items():
            shape = tensor.values_shape if tensor.block_type else tensor.shape
            kind = gguf.GGMLQuantizationType[tensor.block_type or tensor.dtype]
            entries.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset))
            offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        end = b"".join(entries)
        size = len(start) + len(_field(PADDING_FIELD, "")) + len(end)
        return start + _field(PADDING_FIELD, " " * max(length - size, -size % ALIGNMENT)) + end

    def objection(self, path: Path) -> str | None:
        import gguf

        try:
            gguf.GGUFReader(path)  # and dropped at once, which unmaps the file
        except (ValueError, KeyError, IndexError) as error:
            return str(error)[:200]
        return None
