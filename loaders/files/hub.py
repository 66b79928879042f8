"""Models that are already in the local Hugging Face cache. Nothing is ever downloaded.

The library's own scan looks at every blob of every repository, which is too slow for a drop-down.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

PREFIX = "hf:"
_MODELS = "models--"
_ID = re.compile(r"(?:hf:)?(?P<repository>[\w][\w.-]*/[\w][\w.-]*)(?P<inside>(?:/[^/\\:]+)*)/?")


def looks_like_id(text: str) -> bool:
    match = _ID.fullmatch(text)
    return bool(match and not match["repository"].endswith(".safetensors") and ".." not in text.split("/"))


def cache_folder() -> Path | None:
    try:
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        return None
    return Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or HF_HUB_CACHE)).absolute()


def _snapshot(repository: Path) -> Path | None:
    """The main revision, or else the newest."""
    with suppress(OSError):
        snapshots = {folder.name: folder for folder in (repository / "snapshots").iterdir() if folder.is_dir()}
        with suppress(OSError, KeyError, ValueError):
            return snapshots[(repository / "refs/main").read_text("ascii").strip()]
        return max(snapshots.values(), key=os.path.getmtime, default=None)
    return None


def find(text: str) -> Path | None:
    """The path for `owner/name` or `owner/name/path/inside`, with or without `hf:`."""
    match = _ID.fullmatch(text)
    if not match or not looks_like_id(text) or not (cache := cache_folder()):
        return None
    snapshot = _snapshot(cache / (_MODELS + match["repository"].replace("/", "--")))
    path = snapshot and snapshot / match["inside"].lstrip("/")
    return path if path and os.path.exists(path) else None


def repositories() -> list[str]:
    """The folder of each cached model."""
    with suppress(OSError):
        if cache := cache_folder():
            return sorted(entry.path for entry in os.scandir(cache) if entry.name.startswith(_MODELS))
    return []


def files_of(repository: Path) -> tuple[dict[str, Path], list[str]]:
    """Its safetensors files, under names that find() accepts, and the paths that change when those do."""
    name = repository.name.removeprefix(_MODELS).replace("--", "/")
    files, watched = {}, [str(repository / "snapshots"), str(repository / "refs/main")]
    if snapshot := _snapshot(repository):
        for folder, _, names in os.walk(snapshot):
            watched.append(folder)
            for path in (Path(folder, file) for file in names if file.endswith(".safetensors")):
                files[f"{PREFIX}{name}/{path.relative_to(snapshot).as_posix()}"] = path
    return files, watched


def holds(path: Path) -> bool:
    """Whether this file, or the one it links to, is in any Hugging Face cache."""
    return any(
        parent.name in ("snapshots", "blobs") and re.match(r"(models|datasets|spaces)--", parent.parent.name)
        for candidate in (path, path.resolve())
        for parent in candidate.parents
    )
