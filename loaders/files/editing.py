"""A file's header with some text fields changed, and all else as it was."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping

from .container import Container, unchecked_header
from .formats import PADDING_FIELD, framed, pack_field
from .gguf_reading import MAGIC, raw_header
from .stored import padding_after

Changes = Mapping[str, str | None]
"""The new text of each field that changes. None takes it out."""


def applied(metadata: Mapping[str, str], changes: Changes) -> dict[str, str]:
    """Return a header's fields as they are after these changes."""
    return {key: value for key, value in {**metadata, **changes}.items() if value is not None}


def edited_header(container: Container, changes: Changes) -> bytes:
    """Return everything that comes before the first tensor. Tensors' positions count from its end, and so hold."""
    if not changes:
        return container.file.read_bytes(0, container.data_start)
    if container.is_gguf:
        return _gguf_header(container, changes)
    tensors, _, _ = unchecked_header(container.file)
    metadata = applied(container.metadata, changes)
    return framed(json.dumps({"__metadata__": metadata, **tensors}, separators=(",", ":")).encode("ascii"))


def _gguf_header(container: Container, changes: Changes) -> bytes:
    raw = raw_header(container.file)
    fields = dict(raw.fields)
    fields.pop(PADDING_FIELD, None)
    for key, value in changes.items():
        if value is None:
            del fields[key]
        else:
            fields[key] = pack_field(key, value)
    counts = struct.pack("<IQQ", raw.version, len(container.weights), len(fields))
    header = MAGIC + counts + b"".join(fields.values()) + raw.tensor_list
    return header + bytes(padding_after(len(header), raw.alignment))
