"""Take out of a picture the text that programs put into it, such as a workflow or a prompt."""

from __future__ import annotations

import io

WORKFLOW_MARK = b"class_type"
"""Every workflow that ComfyUI embeds, in a picture or a video, has this."""
_ABOUT_THE_PIXELS = ("icc_profile", "transparency", "version", "extension")
_JPEG_QUALITY = 95


def without_text(data: bytes) -> bytes | None:
    """Return a picture's file with no text in it: the same bytes if it has none. None if it is no picture."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data)) as image:
            image.load()  # a PNG's text may follow its pixels
            texts = [key for key, value in image.info.items() if isinstance(value, str | bytes)]
            if set(texts) <= set(_ABOUT_THE_PIXELS) and WORKFLOW_MARK not in data:
                return data
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
            upright = image if is_animated else ImageOps.exif_transpose(image)
            upright.info = {key: value for key, value in image.info.items() if key in _ABOUT_THE_PIXELS}
            result = io.BytesIO()
            upright.save(result, image.format, save_all=is_animated, quality=_JPEG_QUALITY, comment=b"")
    except Exception:  # Pillow raises whatever the damage leads it to
        return None
    return result.getvalue()
