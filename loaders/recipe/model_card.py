"""The model card of a saved file: its title, author and so on, as ModelSpec names them."""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from ..core.errors import WeightloomError
from ..files.limits import as_text
from ..files.previews import without_text
from .metadata import TRIGGER_FIELD, inherited, is_licence, is_made_anew, is_trigger_field, joined_triggers

SPEC = "modelspec."
THUMBNAIL_FIELD = SPEC + "thumbnail"
THUMBNAIL_SIDE = 512
MAX_FIELD_LENGTH = 100_000
_SPEC_VERSION = "1.0.1"
_JPEG_QUALITY = 85
# The fields that say which model it is, and whose.
_IDENTITY = ("title", "author", "description", "thumbnail", "date", "tags", "usage_hint", "merged_from")
# The fields that a user may name without the prefix.
_SHORT_NAMES = (*_IDENTITY, "license", "trigger_phrase", "architecture", "implementation", "resolution")
# ModelSpec's further fields, which say how the model is run.
_HOW_IT_RUNS = (
    *("sai_model_spec", "prediction_type", "timestep_range", "encoder_layer", "preprocessor"),
    *("is_negative_embedding", "unet_dtype", "vae_dtype", "data_format", "format_type", "language", "format_template"),
)
SPEC_FIELDS = frozenset(SPEC + name for name in (*_SHORT_NAMES, *_HOW_IT_RUNS))
# The fields that change how a file is read.
_RESERVED = re.compile(
    r"weightloom\..*|config|_quantization_metadata|lora_adapter_metadata|prompt|workflow|__metadata__"
    r"|general\.(architecture|alignment|file_type|quantization_version)|tokenizer\..*|comfy\.gguf\..*",
    re.DOTALL,
)


def read_card(metadata: Mapping[str, Any] | None) -> dict[str, str]:
    """A user's fields under their full names. A thumbnail may be a picture, or the path of one."""
    model_card = {}
    for given_name, value in (metadata or {}).items():
        name = as_text(str(given_name)).strip()
        key = settable_key(name)
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if key == THUMBNAIL_FIELD:
            model_card[key] = thumbnail_url(value)
        elif len(key) + len(str(value)) > MAX_FIELD_LENGTH:
            raise WeightloomError(f"The {name[:60]} is over the limit of {MAX_FIELD_LENGTH:,} characters. Shorten it.")
        else:
            model_card[key] = as_text(str(value)).strip()
    return model_card


def settable_key(name: str) -> str:
    """The full name of a user's field. Refuses a field that users may not set."""
    short_name = name.lower()
    if short_name == "licence":
        short_name = "license"
    key = SPEC + short_name if short_name in _SHORT_NAMES else name
    if not key or is_made_anew(key.lower()) or _RESERVED.fullmatch(key.lower()):
        raise WeightloomError(f"{name[:60]!r} is not a field that you can set. Choose another name, such as title.")
    return key


def thumbnail_url(picture: Any) -> str:
    """A small JPEG as a data URL, from a PIL image, a path or another data URL."""
    from PIL import Image

    label = "The thumbnail"
    if isinstance(picture, str | os.PathLike):
        label = os.path.basename(picture)[:60]
    try:
        if isinstance(picture, str) and picture.startswith("data:"):
            picture = io.BytesIO(base64.b64decode(picture.partition(",")[2]))
        # The caller's own image is copied, so that it stays open.
        image = picture.copy() if isinstance(picture, Image.Image) else Image.open(picture)
        with image as opened:
            small = _as_rgb(_upright(opened))
    except (OSError, ValueError, AttributeError, Image.DecompressionBombError):
        raise WeightloomError(f"{label} cannot be read as a picture. Choose a PNG, JPEG or WebP file.") from None
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    small.info = {}  # Pillow would write the picture's comment, in which some programs keep the prompt
    jpeg = io.BytesIO()
    small.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def thumbnail_without_text(url: str) -> str:
    """A header's thumbnail with no workflow or other text inside it. Empty if it is no picture."""
    kind, _, encoded = url.partition(",")
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        return ""
    plain = without_text(data) if kind.startswith("data:") else None
    if plain is None:
        return ""
    return url if plain == data else f"{kind},{base64.b64encode(plain).decode()}"


def _upright(image: Any) -> Any:
    """The picture, turned as its EXIF says. Damaged EXIF is ignored, as viewers do."""
    from PIL import ImageOps

    image.load()
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # Pillow raises whatever the damage leads it to
        return image


def _as_rgb(image: Any) -> Any:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would cut off at 255 and not scale
        image = image.convert("I").point(lambda value: value / 257)
    return image.convert("RGB")


def thumbnail_of(metadata: Mapping[str, str], sidecar: os.PathLike[str] | None) -> str:
    """A file's picture, from its header or else a sidecar, made anew so that it is safe to show. It may be empty."""
    stated = metadata.get(THUMBNAIL_FIELD, "")
    picture = stated if stated.startswith("data:") else sidecar  # a header may not name a file
    try:
        return thumbnail_url(picture) if picture else ""
    except WeightloomError:
        return ""


def other_spellings(key: str, metadata: Mapping[str, str]) -> list[str]:
    """The further fields in which a header says what this one of ModelSpec's does."""
    if key == TRIGGER_FIELD:
        return [other for other in metadata if other != key and is_trigger_field(other)]
    name = key.removeprefix(SPEC)
    if name == key or name not in (*_IDENTITY, "license"):
        return []
    spellings = [name, "general.name" if name == "title" else f"general.{name}"]
    return [other for other in spellings if other in metadata]


def without_identity(metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata less its title, author and the like, whether under ModelSpec's names, bare ones or GGUF's."""
    identity_keys: set[str] = set()
    for prefix in (SPEC, "", "general."):
        identity_keys.update(prefix + name for name in (*_IDENTITY, "name"))
    return {key: value for key, value in metadata.items() if key not in identity_keys}


def spec_version(model_card: Mapping[str, str]) -> dict[str, str]:
    """The field by which readers know that a header follows ModelSpec, if this model card makes it do so."""
    return {SPEC + "sai_model_spec": _SPEC_VERSION} if any(key.startswith(SPEC) for key in model_card) else {}


def with_card(metadata: Mapping[str, str], model_card: Mapping[str, str]) -> dict[str, str]:
    """The sources' metadata with a model card's fields.

    The model card's licence and trigger phrase are added to the sources', and its other fields replace theirs.
    """
    if not model_card:
        return dict(metadata)
    fields = spec_version(model_card)
    fields.update(metadata)
    fields.update(model_card)
    for key, value in inherited([model_card, metadata]).items():
        if is_licence(key):
            fields[key] = value
    if TRIGGER_FIELD in model_card:
        fields.update(joined_triggers([model_card, metadata]))
    return fields
