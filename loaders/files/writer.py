"""Write a file of tensors as they come, and prove that the disk holds what was meant.

The caller's thread computes. A second thread hashes and writes, a third flushes what has been
written and reads it back, and a fourth asks the system for the source data that comes next.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.weights import Stored
from ..core.wording import size_text
from .formats import SAFETENSORS, Format
from .hashes import BLOCK_BYTES, block_buffer
from .limits import MAX_HEADER_BYTES
from .proof import HASH_FIELD, MODELSPEC_HASH_FIELD, PROOF_FIELD, Digest, proof_of, tensor_digest
from .stored import Extent, bytes_of, extents_of

UNKNOWN_HASH = "0" * 64
_QUEUE_BYTES = 48 << 20
_FLUSH_BYTES = 64 << 20
_READ_AHEAD_BYTES = 128 << 20

Metadata = Callable[[bool], Mapping[str, str]]
"""Gives the metadata: with False a draft, before the data is written, and with True the last word, no longer."""


@dataclass(frozen=True)
class Written:
    sha256: str = UNKNOWN_HASH
    """Of everything after the header."""
    proof: str = UNKNOWN_HASH


def _with_proofs(metadata: Mapping[str, str], written: Written) -> dict[str, str]:
    fields = {**metadata, HASH_FIELD: written.sha256, PROOF_FIELD: written.proof}
    if any(key.startswith("modelspec.") for key in fields):
        fields[MODELSPEC_HASH_FIELD] = f"0x{written.sha256}"
    return fields


def write_file(
    path: Path,
    label: str,
    tensors: Mapping[str, Stored],
    metadata: Metadata,
    advance: Callable[[int], None],
    kind: Format = SAFETENSORS,
) -> Written:
    """Write, flush and check a new file."""
    # Odd sizes go last, so that every tensor is aligned for readers that map the file.
    tensors = dict(sorted(tensors.items(), key=lambda item: -math.gcd(item[1].nbytes, 16)))
    length = len(kind.header(tensors, _with_proofs(metadata(False), Written()), 0))
    if length > MAX_HEADER_BYTES:
        raise WeightloomError(
            f"{label} would have a header of {size_text(length)}, over the limit of {size_text(MAX_HEADER_BYTES)}. "
            "Save it without the workflow."
        )
    sizes = [size for tensor in tensors.values() for size in (tensor.nbytes, -tensor.nbytes % kind.alignment)]
    with ExitStack() as stack:
        stream = _VerifiedStream(stack, path, length, sizes)
        read_ahead = _ReadAhead(stack, list(tensors.values()))
        for tensor, padding in zip(tensors.values(), sizes[1::2], strict=True):
            read_ahead.next_tensor()
            for chunk in tensor.chunks():
                data = bytes_of(chunk)
                stream.append(data)
                advance(len(data))
            if padding:
                stream.append(memoryview(bytes(padding)))
        sha256, digests = stream.end_data()
        assert stream.written == sum(sizes)
        fields = metadata(True)
        written = Written(sha256, proof_of(tensors, dict(zip(tensors, digests[::2], strict=True)), fields))
        header = kind.header(tensors, _with_proofs(fields, written), length)
        assert len(header) == length, "the header must fit the room that was left for it"
        if not stream.finish(header):
            raise WeightloomError(
                f"{label} was not saved: what was read back differs from what was written. "
                "The drive may be failing; check it, or save to another."
            )
    if objection := kind.objection(path):
        raise WeightloomError(
            f"{label} was not saved, because the {kind.library} library would not open it ({objection}). "
            "Update that library, or leave out the source that has such a tensor."
        )
    return written


class _TensorDigests:
    """A digest of each tensor in a stream of bytes, wherever the pieces that it comes in are cut."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes, self._done = sizes, list[str]()
        self._digest: Digest = tensor_digest()
        self._seen = 0

    def update(self, data: memoryview) -> None:
        while len(self._done) < len(self._sizes):
            wanted = self._sizes[len(self._done)] - self._seen
            self._digest.update(data[:wanted])
            if len(data) < wanted:
                self._seen += len(data)
                return
            self._done.append(self._digest.hexdigest())
            data, self._digest, self._seen = data[wanted:], tensor_digest(), 0

    def result(self) -> list[str]:
        self.update(memoryview(b""))  # closes tensors of no bytes
        return self._done


def _thread(stack: ExitStack, name: str) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(1, f"weightloom-{name}")
    stack.callback(pool.shutdown, cancel_futures=True)
    return pool


def _write_all(file: FileIO, data: memoryview) -> None:
    while len(data):
        data = data[file.write(data) :]


class _VerifiedStream:
    """The header goes in last, so an unfinished file is never a readable model."""

    def __init__(self, stack: ExitStack, path: Path, data_start: int, sizes: list[int]) -> None:
        self._out = stack.enter_context(open(path, "xb", buffering=0))  # noqa: SIM115
        # Open for writing too, since Windows flushes only such handles.
        self._back = stack.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
        self._checker, self._writer = _thread(stack, "verify"), _thread(stack, "write")
        self._out.seek(data_start)
        self._back.seek(data_start)
        self._sha256, self._meant, self._found = hashlib.sha256(), _TensorDigests(sizes), _TensorDigests(sizes)
        self._buffer = block_buffer()
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._checks: list[Future[None]] = []
        self._queued = self._sent_to_check = self.written = 0

    def append(self, data: memoryview) -> None:
        self._writes.append((self._writer.submit(self._write, data), len(data)))
        self._queued += len(data)
        while self._writes and (self._queued > _QUEUE_BYTES or self._writes[0][0].done()):
            future, size = self._writes.popleft()
            future.result()
            self._queued -= size

    def end_data(self) -> tuple[str, list[str]]:
        """The SHA-256 of all the data, and each tensor's digest."""
        for future, _ in self._writes:
            future.result()
        self._check_written()
        return self._sha256.hexdigest(), self._meant.result()

    def finish(self, header: bytes) -> bool:
        for check in self._checks:
            check.result()
        self._out.seek(0)
        _write_all(self._out, memoryview(header))
        self._flush(0, len(header))
        self._back.seek(0)
        return self._back.read(len(header)) == header and self._found.result() == self._meant.result()

    def _write(self, data: memoryview) -> None:
        self._sha256.update(data)
        self._meant.update(data)
        _write_all(self._out, data)
        self.written += len(data)
        if self.written - self._sent_to_check >= _FLUSH_BYTES:
            self._check_written()

    def _check_written(self) -> None:
        size, self._sent_to_check = self.written - self._sent_to_check, self.written
        self._checks.append(self._checker.submit(self._read_back, size))

    def _flush(self, offset: int, size: int) -> None:
        os.fsync(self._back.fileno())
        if hasattr(os, "posix_fadvise"):  # make the read come from the drive, not from the cache
            os.posix_fadvise(self._back.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def _read_back(self, size: int) -> None:
        self._flush(self._back.tell(), size)
        while size and (count := self._back.readinto(self._buffer[: min(size, BLOCK_BYTES)])):
            self._found.update(self._buffer[:count])
            size -= count


class _ReadAhead:
    """Keeps the system's cache a little ahead of the tensor that is being computed."""

    def __init__(self, stack: ExitStack, tensors: list[Stored]) -> None:
        self._pool = _thread(stack, "read")
        self._upcoming = deque(tensors)
        self._ahead: deque[int] = deque()

    def next_tensor(self) -> None:
        if self._ahead:
            self._ahead.popleft()
        while self._upcoming and (len(self._ahead) < 2 or sum(self._ahead) < _READ_AHEAD_BYTES):
            extents = extents_of(self._upcoming.popleft())
            self._ahead.append(sum(extent.length for extent in extents))
            if self._ahead[-1] >= BLOCK_BYTES:
                self._pool.submit(_warm, extents)


def _warm(extents: list[Extent]) -> None:
    with suppress(WeightloomError):  # the real read reports it
        for file, offset, length in extents:
            with file.opened() as stream:
                for start in range(offset, offset + length, BLOCK_BYTES):
                    size = min(BLOCK_BYTES, offset + length - start)
                    if hasattr(os, "posix_fadvise"):
                        os.posix_fadvise(stream.fileno(), start, size, os.POSIX_FADV_WILLNEED)
                    else:
                        stream.seek(start)
                        stream.read(size)
