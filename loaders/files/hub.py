"""Models that are already in the local Hugging Face cache. Nothing is ever downloaded."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ..core.environment import setting

PREFIX = "hf:"
_ID = re.compile(r"(?:hf:)?(?P<repository>[\w][\w.-]*/[\w][\w.-]*)(?P<inside>(?:/[^/\\:]+)*)/?")


def looks_like_id(text: str) -> bool:
    match = _ID.fullmatch(text)
    return bool(match and not match["repository"].endswith(".safetensors") and ".." not in text.split("/"))


def _revisions() -> dict[str, Any]:
    """Each cached model's main revision, or else its newest."""
    try:
        from huggingface_hub import scan_cache_dir
        from huggingface_hub.errors import CacheNotFound
    except ImportError:
        return {}
    try:
        repositories = scan_cache_dir(setting("HF_HUB_CACHE") or None).repos
    except (CacheNotFound, OSError, ValueError):
        return {}
    return {
        repository.repo_id: max(repository.revisions, key=lambda r: ("main" in r.refs, r.last_modified))
        for repository in repositories
        if repository.repo_type == "model" and repository.revisions
    }


def find(text: str) -> Path | None:
    """The path for `owner/name` or `owner/name/path/inside`, with or without `hf:`."""
    match = _ID.fullmatch(text)
    if not match or not looks_like_id(text) or not (revision := _revisions().get(match["repository"])):
        return None
    path = Path(revision.snapshot_path, match["inside"].lstrip("/"))
    return path if path.exists() else None


def cached_files() -> dict[str, Path]:
    """Every cached safetensors file, under a name that find() accepts."""
    return {
        f"{PREFIX}{repository}/{file.file_path.relative_to(revision.snapshot_path).as_posix()}": file.file_path
        for repository, revision in _revisions().items()
        for file in revision.files
        if file.file_path.suffix == ".safetensors"
    }


def holds(path: Path) -> bool:
    """Whether this file, or the one it links to, is in any Hugging Face cache."""
    return any(
        parent.name in ("snapshots", "blobs") and re.match(r"(models|datasets|spaces)--", parent.parent.name)
        for candidate in (path, path.resolve())
        for parent in candidate.parents
    )
