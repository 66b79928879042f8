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
_ID_LENGTH = 12  # hex digits in a temporary's name
_SPARE_BYTES = 16 * 10**6
_STALE_LOCK_SECONDS = 60
_MAX_KEPT_STEM = 100
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
PATIENCE_SECONDS = 10.0
"""How long `retry_while_locked` keeps trying, unless it is told otherwise."""


@dataclass
class Staged:
    """A file or folder that is being written under a hidden name."""

    path: Path
    kept: bool = False

    def keep(self, like: Path) -> Path:
        """Protect a verified result that could not take its name from being cleared away, and return where it is.

        It gets a visible name that resembles `like`. If even that fails, it stays hidden with a marker next to it.
        """
        self.kept = True
        if self.path.is_dir():
            stem = like.name
            suffix = ""
        else:
            stem = like.stem
            suffix = like.suffix
        short_id = self.path.stem[1:9]  # after the dot that hides it
        visible = self.path.with_name(f"{stem[:_MAX_KEPT_STEM]}_saved_{short_id}{suffix}")
        with suppress(OSError):
            return self.path.rename(visible)
        with suppress(OSError):
            self.path.with_suffix(_KEEP_SUFFIX).touch()
        return self.path


@contextmanager
def staged(target: Path, size: int) -> Iterator[Staged]:
    """Yield a free temporary path next to `target`, and remove it on the way out unless it was published or kept.

    The drive must have room for `size` bytes. The path is locked meanwhile. The system frees the lock of a killed
    process, which is how a later run tells leftovers from another save in progress.
    """
    from filelock import FileLock

    # A linked folder may be on another drive.
    real_target = target.resolve() if os.path.isdir(target) else target
    folder = real_target.parent
    result = Staged(folder / f".{uuid.uuid4().hex[:_ID_LENGTH]}{TEMPORARY_SUFFIX}")
    lock = result.path.with_suffix(_LOCK_SUFFIX)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(folder)
        _refuse_if_no_room(folder, target, size + _SPARE_BYTES)
        with FileLock(lock):
            try:
                yield result
            finally:
                if not result.kept:
                    _remove(result.path)
    except OSError as error:
        raise _not_saved(target, error) from error
    finally:
        _remove(lock)


def _refuse_if_no_room(folder: Path, target: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise WeightloomError(
            f"{target.name} needs {size_text(needed)}, but its drive has {size_text(free)} free. "
            "Free some space, or choose a smaller precision."
        )


def _not_saved(target: Path, error: OSError) -> WeightloomError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        cause = "the disk is full or the file too large for it. Free some space or use another drive"
    else:
        cause = f"{error.strerror or error}. Check the folder and its permissions"
    return WeightloomError(f"{target.name} was not saved: {cause}, then try again.")


def _remove(path: Path) -> None:
    with suppress(OSError):  # whatever stays is cleared by a later run
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _clear_leftovers(folder: Path) -> None:
    """Remove the temporaries, locks and markers of earlier saves, except those that are running or were kept."""
    from filelock import FileLock

    any_id = "[0-9a-f]" * _ID_LENGTH
    for path in folder.glob(f".{any_id}.weightloom-*"):
        temporary = path.with_suffix(TEMPORARY_SUFFIX)
        lock = path.with_suffix(_LOCK_SUFFIX)
        keep_marker = path.with_suffix(_KEEP_SUFFIX)
        with suppress(OSError):  # includes filelock's Timeout: that save is still running
            if path == temporary or (path == lock and _is_stale(lock)):
                with FileLock(lock, timeout=0):
                    if not keep_marker.exists():
                        _remove(temporary)
                _remove(lock)
            elif path == keep_marker and not temporary.exists():
                _remove(keep_marker)


def _is_stale(lock: Path) -> bool:
    """True if the lock is old. A new lock without its temporary belongs to a save that is just starting."""
    return time.time() - lock.stat().st_mtime > _STALE_LOCK_SECONDS


def retry_while_locked(action: Callable[[], object], seconds: float | None = None) -> None:
    """Run `action`, and try it again for up to `seconds` while it raises PermissionError.

    On Windows an antivirus or the search indexer holds a new file for a moment, and nobody can move it meanwhile.
    """
    if seconds is None:
        seconds = PATIENCE_SECONDS
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            action()
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def move(source: Path, target: Path) -> None:
    """Rename a file or folder to a name that is free. Raises FileExistsError if it is not."""
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    try:
        retry_while_locked(lambda: source.rename(target))
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        raise


def claim(source: Path, target: Path) -> None:
    """Do as `move` does, even when another save is racing for the name. `source` may still exist afterwards."""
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
    """Write a small file and flush it to the drive. Raises FileExistsError if the name is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def flush_folder(folder: Path) -> None:
    """Flush a folder's list of names to the drive, so that a rename in it survives a power cut."""
    with suppress(OSError):  # Windows cannot open a folder, and needs no such flush
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
