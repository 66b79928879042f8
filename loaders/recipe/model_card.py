"""Whose model a saved file is: its title, author and so on, as ModelSpec names them."""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from ..core.errors import WeightloomError
from ..files.limits import as_text
from .metadata import TRIGGER_FIELD, inherited, is_licence, is_made_anew, joined_triggers

SPEC = "modelspec."
THUMBNAIL_FIELD = SPEC + "thumbnail"
THUMBNAIL_SIDE = 512
MAX_FIELD_LENGTH = 100_000
_IDENTITY = ("title", "author", "description", "thumbnail", "date", "tags", "usage_hint", "merged_from")
_SHORT_NAMES = (*_IDENTITY, "license", "trigger_phrase", "architecture", "implementation", "resolution")
# Those that change how a file is read.
_RESERVED = re.compile(
    r"weightloom\..*|config|_quantization_metadata|lora_adapter_metadata|prompt|workflow|__metadata__"
    r"|general\.(architecture|alignment|file_type|quantization_version)|tokenizer\..*|comfy\.gguf\..*",
    re.DOTALL,
)


def read_card(metadata: Mapping[str, Any] | None) -> dict[str, str]:
    """A user's fields under their full names. A thumbnail may be a picture, or the path of one."""
    card = {}
    for name, value in (metadata or {}).items():
        name = as_text(str(name)).strip()
        short = "license" if name.lower() == "licence" else name.lower()
        key = SPEC + short if short in _SHORT_NAMES else name
        if not key or is_made_anew(key.lower()) or _RESERVED.fullmatch(key.lower()):
            raise WeightloomError(f"{name[:60]!r} is not a field that you can set. Choose another name, such as title.")
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if key == THUMBNAIL_FIELD:
            card[key] = _thumbnail(value)
        elif len(key) + len(str(value)) > MAX_FIELD_LENGTH:
            raise WeightloomError(f"The {name[:60]} is over the limit of {MAX_FIELD_LENGTH:,} characters. Shorten it.")
        else:
            card[key] = as_text(str(value)).strip()
    return card


def _thumbnail(picture: Any) -> str:
    from PIL import Image, ImageOps

    label = os.path.basename(picture)[:60] if isinstance(picture, str | os.PathLike) else "The thumbnail"
    try:
        if isinstance(picture, str) and picture.startswith("data:"):
            picture = io.BytesIO(base64.b64decode(picture.partition(",")[2]))
        with picture.copy() if isinstance(picture, Image.Image) else Image.open(picture) as opened:
            small = ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, ValueError, AttributeError, Image.DecompressionBombError):
        raise WeightloomError(f"{label} cannot be read as a picture. Choose a PNG, JPEG or WebP file.") from None
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    small.save(data := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()


def without_identity(metadata: Mapping[str, str]) -> dict[str, str]:
    names = {prefix + name for prefix in (SPEC, "", "general.") for name in (*_IDENTITY, "name")}
    return {key: value for key, value in metadata.items() if key not in names}


def with_card(metadata: Mapping[str, str], card: Mapping[str, str]) -> dict[str, str]:
    """Its licence and trigger phrase are added to the sources', and its other fields replace theirs."""
    if not card:
        return dict(metadata)
    licences = {key: value for key, value in inherited([card, metadata]).items() if is_licence(key)}
    triggers = joined_triggers([card, metadata]) if TRIGGER_FIELD in card else {}
    version = {SPEC + "sai_model_spec": "1.0.1"} if any(key.startswith(SPEC) for key in card) else {}
    return {**version, **metadata, **card, **licences, **triggers}
