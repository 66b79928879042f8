"""Check a saved file against the hash in its header."""

from __future__ import annotations

from .errors import WeightloomError, counted, size_text
from .files.container import open_container
from .files.hashes import sha256_of
from .files.sources import Source
from .opening import survey
from .recipe import HASH_FIELD
from .report import Progress, Report, no_progress


def verify(source: Source, *, progress: Progress = no_progress) -> Report:
    """Read a file or folder that Weightloom saved, and raise WeightloomError unless it is intact."""
    contents = survey(source)
    if contents.errors:
        raise contents.errors[0]
    containers = [open_container(shard.path) for tensors in contents.sets for shard in tensors.shards]
    for container in containers:
        if HASH_FIELD not in container.metadata:
            raise WeightloomError(
                f"{container.file.name} has no Weightloom hash, so there is nothing to check it against. "
                "Use `weightloom inspect` to check its structure."
            )
    total, done = sum(container.file.size - container.data_start for container in containers), 0
    for container in containers:
        digest = sha256_of(container.file, container.data_start, lambda read: progress(done + read, total))  # noqa: B023
        if digest != container.metadata[HASH_FIELD]:
            raise WeightloomError(
                f"{container.file.name} is damaged: its data no longer matches the SHA-256 in its header. "
                "Save, copy or download it again."
            )
        done += container.file.size - container.data_start
    return Report(f"{contents.name} is intact: {size_text(total)} in {counted(len(containers), 'file')} verified.")
