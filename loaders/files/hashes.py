"""SHA-256 of source files, worked out in the background and remembered while a file is unchanged."""

from __future__ import annotations

import hashlib
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from .cache import recall, remember
from .stored import SourceFile

BLOCK_BYTES = 1 << 20
_POLL_SECONDS = 0.2
_NICENESS = 10


def block_buffer() -> memoryview:
    """Return a page-aligned buffer of `BLOCK_BYTES`.

    A bytearray starts just past a page, where AMD processors copy five times slower.
    """
    return memoryview(mmap.mmap(-1, BLOCK_BYTES))


def sha256_of(file: SourceFile, start: int = 0, on_block: Callable[[int], None] = lambda size: None) -> str:
    """Return the hash of the file from byte `start`. `on_block` is given the size of each block as it is read."""
    digest = hashlib.sha256()
    buffer = block_buffer()
    with file.opened() as stream:
        stream.seek(start)
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
            on_block(count)
    return digest.hexdigest()


def civitai_hash(sha256: str) -> str:
    """Return the short hash that Civitai calls AutoV2, from the SHA-256 of a whole file."""
    return sha256[:10]


def civitai_note(name: str, sha256: str) -> str:
    """Say a whole file's hashes, for a report."""
    return (
        f"Civitai will show the hash of {name} as {civitai_hash(sha256).upper()} (AutoV2). "
        f"The whole file's SHA-256 is {sha256}."
    )


def _give_way() -> None:
    """Have this thread take the time that the job's other threads leave. Only Linux sets that for one thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(_NICENESS)


class _StoppedError(Exception):
    """Ends a hash that nobody is waiting for any more."""


_head_start: ContextVar[SourceHashes | None] = ContextVar("weightloom_head_start", default=None)


@contextmanager
def hashing_ahead(files: Iterable[SourceFile]) -> Iterator[None]:
    """Start on files that a job in this block will want hashed. The disk is idle while torch is imported."""
    with SourceHashes() as hashes:
        hashes.start(files)
        token = _head_start.set(hashes)
        try:
            yield
        finally:
            _head_start.reset(token)


class SourceHashes:
    """A context manager that hashes files in the background and stops when it is left."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "weightloom-hash", initializer=_give_way)
        ahead = _head_start.get()
        self._futures: dict[SourceFile, Future[str]] = dict(ahead._futures) if ahead else {}
        self._stopped = threading.Event()

    def __enter__(self) -> SourceHashes:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def start(self, files: Iterable[SourceFile]) -> None:
        """Queue each file that is not queued yet."""
        for file in files:
            if file not in self._futures:
                self._futures[file] = self._pool.submit(self._hash, file)

    def result(self, file: SourceFile, while_waiting: Callable[[], None] = lambda: None) -> str:
        """Wait for a file's hash and return it. `while_waiting` is called now and then, and may raise to cancel."""
        self.start([file])
        future = self._futures[file]
        while wait([future], timeout=_POLL_SECONDS).not_done:
            while_waiting()
        return future.result()

    def _check_stopped(self, size: int) -> None:
        if self._stopped.is_set():
            raise _StoppedError

    def _hash(self, file: SourceFile) -> str:
        key = [os.path.realpath(file.path), file.state]
        digest: str | None = recall("hashes", key)
        if digest is None:
            digest = sha256_of(file, on_block=self._check_stopped)
            remember("hashes", key, digest)
        return digest
