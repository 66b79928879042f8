"""Models that are already in the local Hugging Face cache. Nothing is ever downloaded.

The library's own scan looks at every blob of every repository, which is too slow for a drop-down.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

PREFIX = "hf:"
_MODEL_FOLDER_PREFIX = "models--"
_ID = re.compile(r"(?:hf:)?(?P<repository>[\w][\w.-]*/[\w][\w.-]*)(?P<inside>(?:/[^/\\:]+)*)/?")
_REPOSITORY_FOLDER = re.compile(r"(models|datasets|spaces)--")


def looks_like_id(text: str) -> bool:
    """True if the text could be `owner/name` or `owner/name/path/inside`, with or without `hf:`."""
    match = _ID.fullmatch(text)
    if not match:
        return False
    return not match["repository"].endswith(".safetensors") and ".." not in text.split("/")


def cache_folder() -> Path | None:
    """Return the cache's folder, or None if huggingface_hub is not installed."""
    try:
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        return None
    folder = os.environ.get("HF_HUB_CACHE") or HF_HUB_CACHE
    return Path(os.path.expanduser(folder)).absolute()


def _snapshot(repository: Path) -> Path | None:
    """Return the folder of a repository's main revision, or else of its newest, or None if it has none."""
    with suppress(OSError):
        snapshots = {folder.name: folder for folder in (repository / "snapshots").iterdir() if folder.is_dir()}
        with suppress(OSError, KeyError, ValueError):
            main_revision = (repository / "refs/main").read_text("ascii").strip()
            return snapshots[main_revision]
        return max(snapshots.values(), key=os.path.getmtime, default=None)
    return None


def find(text: str) -> Path | None:
    """Return the cached path for `owner/name` or `owner/name/path/inside`, with or without `hf:`, if there is one."""
    match = _ID.fullmatch(text)
    if not match or not looks_like_id(text):
        return None
    cache = cache_folder()
    if cache is None:
        return None
    folder_name = _MODEL_FOLDER_PREFIX + match["repository"].replace("/", "--")
    snapshot = _snapshot(cache / folder_name)
    if snapshot is None:
        return None
    path = snapshot / match["inside"].lstrip("/")
    return path if os.path.exists(path) else None


def repositories() -> list[str]:
    """Return the folder of each cached model."""
    with suppress(OSError):
        cache = cache_folder()
        if cache is not None:
            return sorted(entry.path for entry in os.scandir(cache) if entry.name.startswith(_MODEL_FOLDER_PREFIX))
    return []


def files_of(repository: Path) -> tuple[dict[str, Path], list[str]]:
    """Return a repository's safetensors files, under names that `find` accepts, and the paths that change with them."""
    repository_id = repository.name.removeprefix(_MODEL_FOLDER_PREFIX).replace("--", "/")
    files: dict[str, Path] = {}
    watched = [str(repository / "snapshots"), str(repository / "refs/main")]
    snapshot = _snapshot(repository)
    if snapshot is None:
        return files, watched
    for folder, _, file_names in os.walk(snapshot):
        watched.append(folder)
        for file_name in file_names:
            if file_name.endswith(".safetensors"):
                path = Path(folder, file_name)
                inside = path.relative_to(snapshot).as_posix()
                files[f"{PREFIX}{repository_id}/{inside}"] = path
    return files, watched


def holds(path: Path) -> bool:
    """True if this file, or the one that it links to, is in any Hugging Face cache."""
    for folder in (*path.parents, *path.resolve().parents):
        if folder.name in ("snapshots", "blobs") and _REPOSITORY_FOLDER.match(folder.parent.name):
            return True
    return False
