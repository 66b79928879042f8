"""Temporary names, and the rename that makes a finished result appear all at once."""

from __future__ import annotations

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import WeightloomError, size_text

TEMPORARY_SUFFIX = ".weightloom-part"
_LOCK_SUFFIX = ".weightloom-lock"
_SPARE_BYTES = 16 * 10**6


@contextmanager
def staged(target: Path, size: int) -> Iterator[Path]:
    """A free temporary path beside `target`, removed on the way out unless it was published.

    It is locked meanwhile. The system frees the lock of a killed process, which is how a later
    run tells leftovers from another save in progress.
    """
    from filelock import FileLock

    folder = target.parent
    path = folder / f".{uuid.uuid4().hex[:12]}{TEMPORARY_SUFFIX}"
    lock = path.with_suffix(_LOCK_SUFFIX)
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
                yield path
            finally:
                remove(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = "the disk is full or the file too large for it. Free some space or use another drive"
        else:
            cause = f"{error.strerror or error}. Check the folder and its permissions"
        raise WeightloomError(f"{target.name} was not saved: {cause}, then try again.") from error
    finally:
        remove(lock)


def remove(path: Path) -> None:
    with suppress(OSError):  # whatever stays is cleared by a later run
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _clear_leftovers(folder: Path) -> None:
    from filelock import FileLock

    for path in folder.glob(".*.weightloom-*"):
        lock = path.with_suffix(_LOCK_SUFFIX)
        with suppress(OSError):  # includes filelock's Timeout: that save is still running
            # A new lock without its temporary belongs to a save that is just starting.
            if path.suffix == TEMPORARY_SUFFIX or (path == lock and time.time() - path.stat().st_mtime > 60):
                with FileLock(lock, timeout=0):
                    remove(path.with_suffix(TEMPORARY_SUFFIX))
                remove(lock)


def publish(temporary: Path, target: Path) -> bool:
    """Give the result its name, unless that name is taken."""
    if os.path.lexists(target):
        return False
    try:
        if os.name == "nt" or temporary.is_dir() or not _link(temporary, target):
            temporary.rename(target)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            return False
        raise
    _flush_folder(target.parent)
    return True


def _link(temporary: Path, target: Path) -> bool:
    """A POSIX rename overwrites, but a link fails if another save took the name first."""
    try:
        os.link(temporary, target)
    except FileExistsError:
        raise
    except OSError:  # exFAT and some network drives have no links
        return False
    return True


def overwrite(temporary: Path, target: Path) -> None:
    """Replace a file, or in a folder replace only the components that were written."""
    if temporary.is_dir() and target.is_dir():
        for component in sorted(temporary.iterdir()):
            destination = target / component.name
            # Not a temporary name: if we are killed here, no later run may delete the old files.
            old = target / f"{component.name}.replaced-{uuid.uuid4().hex[:8]}"
            if os.path.lexists(destination):
                destination.rename(old)
            component.rename(destination)
            remove(old)
    else:
        temporary.replace(target)
    _flush_folder(target.parent)


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and needs no such flush
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
