"""Temporary names, and renames that wait for whoever is holding a file. Only our own temporaries are removed here."""

from __future__ import annotations

import errno
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.wording import size_text

TEMPORARY_SUFFIX = ".weightloom-part"
_LOCK_SUFFIX = ".weightloom-lock"
_KEEP_SUFFIX = ".weightloom-keep"
_SPARE_BYTES = 16 * 10**6
PATIENCE_SECONDS = 10.0


@dataclass
class Staged:
    """A file or folder that is being written under a hidden name."""

    path: Path
    kept: bool = False

    def keep(self, like: Path) -> Path:
        """Save a verified result that could not take its name from being cleared away, and say where it is."""
        self.kept = True
        stem, suffix = (like.name, "") if self.path.is_dir() else (like.stem, like.suffix)
        visible = self.path.with_name(f"{stem[:100]}_saved_{self.path.stem[1:9]}{suffix}")
        with suppress(OSError):
            return self.path.rename(visible)
        with suppress(OSError):
            self.path.with_suffix(_KEEP_SUFFIX).touch()
        return self.path


@contextmanager
def staged(target: Path, size: int) -> Iterator[Staged]:
    """A free temporary path beside `target`, removed on the way out unless it was published or kept.

    It is locked meanwhile. The system frees the lock of a killed process, which is how a later
    run tells leftovers from another save in progress.
    """
    from filelock import FileLock

    folder = (target.resolve() if os.path.isdir(target) else target).parent  # a linked folder may be on another drive
    result = Staged(folder / f".{uuid.uuid4().hex[:12]}{TEMPORARY_SUFFIX}")
    lock = result.path.with_suffix(_LOCK_SUFFIX)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(folder)
        if (free := shutil.disk_usage(folder).free) < size + _SPARE_BYTES:
            raise WeightloomError(
                f"{target.name} needs {size_text(size + _SPARE_BYTES)}, but its drive has {size_text(free)} free. "
                "Free some space, or choose a smaller precision."
            )
        with FileLock(lock):
            try:
                yield result
            finally:
                if not result.kept:
                    _remove(result.path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = "the disk is full or the file too large for it. Free some space or use another drive"
        else:
            cause = f"{error.strerror or error}. Check the folder and its permissions"
        raise WeightloomError(f"{target.name} was not saved: {cause}, then try again.") from error
    finally:
        _remove(lock)


def _remove(path: Path) -> None:
    with suppress(OSError):  # whatever stays is cleared by a later run
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _clear_leftovers(folder: Path) -> None:
    from filelock import FileLock

    for path in folder.glob(f".{'[0-9a-f]' * 12}.weightloom-*"):
        temporary, lock, keep = (path.with_suffix(end) for end in (TEMPORARY_SUFFIX, _LOCK_SUFFIX, _KEEP_SUFFIX))
        with suppress(OSError):  # includes filelock's Timeout: that save is still running
            # A new lock without its temporary belongs to a save that is just starting.
            if path == temporary or (path == lock and time.time() - path.stat().st_mtime > 60):
                with FileLock(lock, timeout=0):
                    if not keep.exists():
                        _remove(temporary)
                _remove(lock)
            elif path == keep and not temporary.exists():
                _remove(keep)


def retry_while_locked(action: Callable[[], object], seconds: float | None = None) -> None:
    """On Windows an antivirus or the search indexer holds a new file for a moment, and nobody can move it meanwhile."""
    deadline, pause = time.monotonic() + (PATIENCE_SECONDS if seconds is None else seconds), 0.02
    while True:
        try:
            action()
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def move(source: Path, target: Path) -> None:
    """Give something a name that is free. Raises FileExistsError if it is not."""
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    try:
        retry_while_locked(lambda: source.rename(target))
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        raise


def claim(source: Path, target: Path) -> None:
    """Like move, even when another save is racing for the name. `source` may still exist afterwards."""
    if os.name != "nt" and source.is_file():
        try:
            os.link(source, target)  # a POSIX rename overwrites, but a link fails
            return
        except FileExistsError:
            raise
        except OSError:  # exFAT and some network drives have no links
            pass
    move(source, target)


def write_new(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and needs no such flush
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
