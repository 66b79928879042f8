"""Tell whether a text names a file or a folder of someone's machine."""

from __future__ import annotations

import re

_WEB_ADDRESS = re.compile(r"\bhttps?://[^\s\"']+", re.IGNORECASE)
_ROOT = (
    r"[a-z]:[\\/]"  # C:\name
    r"|(~[\w.-]*|\.\.?|%\w+%|\$\{?\w+\}?)[\\/]+[\w.]"  # ~/name, ./name, %HOME%\name, $HOME/name
    r"|(\\\\+|//)[\w.?$-]+[\\/]"  # \\nas\name, //nas/name
    r"|/[\w.@-][^/\n\"]{0,255}(?<!\s)/[\w.]"  # /home/name
    r"|(file|smb|nfs|s?ftp|s3|gs)://"
)
_FILE_ENDINGS = "safetensors|sft|ckpt|pth?|bin|gguf|toml|ya?ml|jsonl?|txt|csv|png|jpe?g|webp|zip"
_RELATIVE = (
    rf"\w[\\/]+[\w.-][^\\/\n\"]{{0,255}}\.({_FILE_ENDINGS})\b"  # models/name.safetensors
    r"|\w\\+(?![nrtu\"()\[\]])\w[^\\\n\"]{0,255}\\+(?![nrtu\"()\[\]])\w"  # data\name\pictures, and no escapes
)
_AT_THE_START = re.compile(_ROOT, re.IGNORECASE)
_ANYWHERE = re.compile(rf"(?<![a-z0-9_/\\.:<>)-])({_ROOT})|(?<=[=:])(/[\w.-]+/\w|[a-z]:\\)|{_RELATIVE}", re.IGNORECASE)
_FOLDERS_ALONE = re.compile(r"[^\s\\/<]+(\\\w[^\\/]*|/[^\s\\/]+/\S*|/)|/[\w.-]+")


def is_path(text: str) -> bool:
    """Whether a text starts as a path does."""
    return bool(_AT_THE_START.match(text.strip()))


def has_path(text: str) -> bool:
    """Whether there is a path anywhere in a text. A web address is none, and nor is a name such as Z-Image/lora."""
    text = _WEB_ADDRESS.sub("", text).strip()
    return bool(_ANYWHERE.search(text) or _FOLDERS_ALONE.fullmatch(text))
