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
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.weights import Stored
from ..core.wording import size_text
from .formats import SAFETENSORS, Format
from .hashes import BLOCK_BYTES, block_buffer
from .limits import MAX_HEADER_BYTES
from .proof import HASH_FIELD, MODELSPEC_HASH_FIELD, PROOF_FIELD, Digest, proof_of, tensor_digest
from .stored import Extent, bytes_of, extents_of, padding_after

UNKNOWN_HASH = "0" * 64
"""Holds the place of a SHA-256 in a draft of the header."""
_QUEUE_BYTES = 48 << 20
_COPY_BYTES = 8 << 20
_FLUSH_BYTES = 64 << 20
_READ_AHEAD_BYTES = 128 << 20
_MIN_TENSORS_AHEAD = 2  # the current one and the next
_BEST_ALIGNMENT = 16

Metadata = Callable[[bool], Mapping[str, str]]
"""Gives the metadata. It is called with False for a draft, before the data is written, and with True afterwards.

The draft decides how much room the header gets, so the final metadata must not be longer.
"""


@dataclass(frozen=True)
class Written:
    """The hashes of a written file, which its metadata records too."""

    sha256: str = UNKNOWN_HASH
    """The hash of everything after the header."""
    proof: str = UNKNOWN_HASH
    """What `proof_of` gives for its tensors and metadata."""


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
    """Write, flush and check a new file.

    `label` names the file in messages. `advance` is given the size of each chunk that is written.
    """
    tensors = _in_aligned_order(tensors)
    header_length = _room_for_header(kind, label, tensors, draft_metadata=metadata(False))
    # The data is a row of segments: a tensor, its padding, the next tensor, and so on.
    segment_sizes = []
    for tensor in tensors.values():
        segment_sizes += [tensor.nbytes, padding_after(tensor.nbytes, kind.alignment)]
    with ExitStack() as stack:
        stream = _VerifiedStream(stack, path, header_length, segment_sizes)
        read_ahead = _ReadAhead(stack, list(tensors.values()))
        for tensor in tensors.values():
            read_ahead.next_tensor()
            for chunk in tensor.chunks():
                data = bytes_of(chunk)
                stream.append(data)
                advance(len(data))
            padding = padding_after(tensor.nbytes, kind.alignment)
            if padding:
                stream.append(memoryview(bytes(padding)))
        sha256, segment_digests = stream.end_data()
        assert stream.written == sum(segment_sizes)
        final_metadata = metadata(True)
        tensor_digests = dict(zip(tensors, segment_digests[::2], strict=True))
        written = Written(sha256, proof_of(tensors, tensor_digests, {**final_metadata, **kind.fields}))
        header = kind.header(tensors, _with_proofs(final_metadata, written), header_length)
        assert len(header) == header_length, "the header must fit the room that was left for it"
        stream.finish(header, label)
    _ask_library(kind, path, label)
    return written


def copy_file(
    path: Path, label: str, header: bytes, data: Extent, advance: Callable[[int], None], kind: Format
) -> None:
    """Write, flush and check a new file that has this header, and then another file's data."""
    _refuse_long_header(label, len(header), "Shorten its fields.")
    with ExitStack() as stack:
        stream = _VerifiedStream(stack, path, len(header), [data.length])
        for start in range(0, data.length, _COPY_BYTES):
            block = data.file.read_bytes(data.offset + start, min(_COPY_BYTES, data.length - start))
            stream.append(memoryview(block))
            advance(len(block))
        stream.end_data()
        stream.finish(header, label)
    _ask_library(kind, path, label)


def _ask_library(kind: Format, path: Path, label: str) -> None:
    objection = kind.objection(path)
    if objection:
        raise WeightloomError(
            f"{label} was not saved, because the {kind.library} library would not open it ({objection}). "
            "Update that library, or leave out the source that has such a tensor."
        )


def _in_aligned_order(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Put odd sizes last, so that every tensor is aligned for readers that map the file. Ties keep their order."""
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, _BEST_ALIGNMENT))
    return {name: tensors[name] for name in names}


def _room_for_header(kind: Format, label: str, tensors: Mapping[str, Stored], draft_metadata: Mapping[str, str]) -> int:
    """Return the length of a draft of the header, or refuse a header that we would not read."""
    length = len(kind.header(tensors, _with_proofs(draft_metadata, Written()), length=0))
    _refuse_long_header(label, length, "Save it without the workflow.")
    return length


def _refuse_long_header(label: str, length: int, remedy: str) -> None:
    if length > MAX_HEADER_BYTES:
        limit = size_text(MAX_HEADER_BYTES)
        raise WeightloomError(
            f"{label} would have a header of {size_text(length)}, over the limit of {limit}. {remedy}"
        )


class _SegmentDigests:
    """A digest of each segment in a stream of bytes, wherever the pieces that the stream comes in are cut."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes
        self._finished: list[str] = []
        self._current: Digest = tensor_digest()
        self._bytes_in_current = 0

    def update(self, data: memoryview) -> None:
        while len(self._finished) < len(self._sizes):
            remaining = self._sizes[len(self._finished)] - self._bytes_in_current
            self._current.update(data[:remaining])
            if len(data) < remaining:
                self._bytes_in_current += len(data)
                return
            self._finished.append(self._current.hexdigest())
            self._current = tensor_digest()
            self._bytes_in_current = 0
            data = data[remaining:]

    def result(self) -> list[str]:
        self.update(memoryview(b""))  # closes segments of no bytes
        return self._finished


def _worker_thread(stack: ExitStack, name: str) -> ThreadPoolExecutor:
    """Return a thread that runs tasks in order. When the stack closes, those that have not started are dropped."""
    pool = ThreadPoolExecutor(1, f"weightloom-{name}")
    stack.callback(pool.shutdown, cancel_futures=True)
    return pool


def _write_all(file: FileIO, data: memoryview) -> None:
    while len(data):
        count = file.write(data)
        data = data[count:]


class _QueuedWrite(NamedTuple):
    future: Future[None]
    size: int


class _VerifiedStream:
    """Writes a new file in the background, and reads it back to compare the drive's bytes with the intended ones.

    Call `append` for all the data, then `end_data`, then `finish`. The header goes in last, so an unfinished file is
    never a readable model.
    """

    def __init__(self, stack: ExitStack, path: Path, data_start: int, segment_sizes: list[int]) -> None:
        self._write_handle = stack.enter_context(open(path, "xb", buffering=0))  # noqa: SIM115
        # Open for writing too, since Windows flushes only such handles.
        self._check_handle = stack.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
        # The writer gives the checker work, so it is made last, which shuts it down first.
        self._checker = _worker_thread(stack, "verify")
        self._writer = _worker_thread(stack, "write")
        self._write_handle.seek(data_start)
        self._check_handle.seek(data_start)
        self._sha256 = hashlib.sha256()
        self._intended = _SegmentDigests(segment_sizes)
        self._on_disk = _SegmentDigests(segment_sizes)
        self._buffer = block_buffer()
        self._writes: deque[_QueuedWrite] = deque()
        self._checks: list[Future[None]] = []
        self._queued_bytes = 0
        self._bytes_sent_to_check = 0
        self.written = 0

    def append(self, data: memoryview) -> None:
        """Queue the next bytes. This waits while the queue is too long, and raises an earlier write's error."""
        future = self._writer.submit(self._write, data)
        self._writes.append(_QueuedWrite(future, len(data)))
        self._queued_bytes += len(data)
        while self._writes and (self._queued_bytes > _QUEUE_BYTES or self._writes[0].future.done()):
            oldest = self._writes.popleft()
            oldest.future.result()
            self._queued_bytes -= oldest.size

    def end_data(self) -> tuple[str, list[str]]:
        """Wait for the writes, and return the SHA-256 of all the data and the digest of each segment."""
        for write in self._writes:
            write.future.result()
        self._queue_check()
        return self._sha256.hexdigest(), self._intended.result()

    def finish(self, header: bytes, label: str) -> None:
        """Write the header, and raise unless the whole file reads back as it was written."""
        for check in self._checks:
            check.result()
        self._write_handle.seek(0)
        _write_all(self._write_handle, memoryview(header))
        self._flush(0, len(header))
        self._check_handle.seek(0)
        if self._check_handle.read(len(header)) != header or self._on_disk.result() != self._intended.result():
            raise WeightloomError(
                f"{label} was not saved: what was read back differs from what was written. "
                "The drive may be failing; check it, or save to another."
            )

    def _write(self, data: memoryview) -> None:
        self._sha256.update(data)
        self._intended.update(data)
        _write_all(self._write_handle, data)
        self.written += len(data)
        if self.written - self._bytes_sent_to_check >= _FLUSH_BYTES:
            self._queue_check()

    def _queue_check(self) -> None:
        """Have the checker read back what has been written since the last check."""
        size = self.written - self._bytes_sent_to_check
        self._bytes_sent_to_check = self.written
        self._checks.append(self._checker.submit(self._read_back, size))

    def _flush(self, offset: int, size: int) -> None:
        os.fsync(self._check_handle.fileno())
        if hasattr(os, "posix_fadvise"):  # make the read come from the drive, not from the cache
            os.posix_fadvise(self._check_handle.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def _read_back(self, size: int) -> None:
        self._flush(self._check_handle.tell(), size)
        while size:
            count = self._check_handle.readinto(self._buffer[: min(size, BLOCK_BYTES)])
            if not count:  # the file is short, which the digests will show
                return
            self._on_disk.update(self._buffer[:count])
            size -= count


class _ReadAhead:
    """Keeps the system's cache a little ahead of the tensor that is being computed."""

    def __init__(self, stack: ExitStack, tensors: list[Stored]) -> None:
        self._reader = _worker_thread(stack, "read")
        self._upcoming = deque(tensors)
        self._requested_sizes: deque[int] = deque()  # the source bytes of each tensor, from the current one on

    def next_tensor(self) -> None:
        """Move on to the next tensor, and ask for the sources of those that follow it."""
        if self._requested_sizes:
            self._requested_sizes.popleft()
        while self._upcoming and not self._is_far_enough_ahead():
            extents = extents_of(self._upcoming.popleft())
            size = sum(extent.length for extent in extents)
            self._requested_sizes.append(size)
            if size >= BLOCK_BYTES:
                self._reader.submit(_bring_into_cache, extents)

    def _is_far_enough_ahead(self) -> bool:
        return len(self._requested_sizes) >= _MIN_TENSORS_AHEAD and sum(self._requested_sizes) >= _READ_AHEAD_BYTES


def _bring_into_cache(extents: list[Extent]) -> None:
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
