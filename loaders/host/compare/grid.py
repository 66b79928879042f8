"""Lay pictures out in a labelled grid. A picture is as the host has it: height, width and channels, from 0 to 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

_MIN_CELL = 192
_MAX_SIDE = 6144
_MAX_IN_A_STRIP = 6
_BACKGROUND = (255, 255, 255)
_LABEL_COLOUR = (0, 0, 0)
_CAPTION_COLOUR = (90, 90, 90)
_FONTS_FOR_ANY_SCRIPT = ("msyh.ttc", "DejaVuSans.ttf")  # Windows' and Linux's; Pillow's own has only Latin letters
_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class Tile(NamedTuple):
    """A picture, with the lines over it and under it."""

    picture: Image.Image
    labels: Sequence[str]
    captions: Sequence[str]


def as_image(picture: torch.Tensor) -> Image.Image:
    """Return a picture in 8 bits, as Save Image rounds it."""
    pixels = (picture.float().nan_to_num() * 255).clamp(0, 255).byte()
    return Image.fromarray(pixels.squeeze(-1).numpy())


def distance(picture: torch.Tensor, other: torch.Tensor) -> float | None:
    """The root mean square of two pictures' difference, where black to white is 1. None if their sizes differ."""
    if picture.shape != other.shape:
        return None
    return float((picture.float() - other.float()).nan_to_num().square().mean().sqrt())


def as_batch(pictures: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack pictures. A batch has one size, so a smaller picture is put in the top left corner of black."""
    height, width, channels = (max(picture.shape[axis] for picture in pictures) for axis in range(3))
    batch = torch.zeros(len(pictures), height, width, channels, dtype=pictures[0].dtype)
    batch[..., 3:] = 1  # a picture with no alpha is opaque
    for place, picture in zip(batch, pictures, strict=True):
        place[: picture.shape[0], : picture.shape[1], : picture.shape[2]] = picture
    return batch


def strip_columns(count: int) -> int:
    """How many cells of a single axis go in a row."""
    return count if count <= _MAX_IN_A_STRIP else math.ceil(math.sqrt(count))


def draw_grid(tiles: Sequence[Tile], columns: int) -> Image.Image:
    """Return the tiles row by row. Tiny pictures are enlarged to fit their labels, and a huge grid is made smaller."""
    rows = math.ceil(len(tiles) / columns)
    width = max(tile.picture.width for tile in tiles)
    height = max(tile.picture.height for tile in tiles)
    scale = min(math.ceil(_MIN_CELL / width), _MAX_SIDE / (columns * width), _MAX_SIDE / (rows * height))
    width, height = math.ceil(width * scale), math.ceil(height * scale)

    font_size = max(12, width // 22)
    font = _font_for("".join(label for tile in tiles for label in tile.labels), font_size)
    line = round(1.4 * font_size)
    gap = font_size // 2
    above = line * max(len(tile.labels) for tile in tiles)
    below = line * max(len(tile.captions) for tile in tiles)
    step_x, step_y = width + gap, above + height + below + gap

    grid = Image.new("RGB", (columns * step_x + gap, rows * step_y + gap), _BACKGROUND)
    draw = ImageDraw.Draw(grid)
    for index, tile in enumerate(tiles):
        left = gap + index % columns * step_x
        top = gap + index // columns * step_y
        grid.paste(_scaled(tile.picture, scale), (left, top + above))
        for number, label in enumerate(tile.labels):
            draw.text((left, top + number * line), _fitted(label, font, width), _LABEL_COLOUR, font)
        for number, caption in enumerate(tile.captions):
            place = (left, top + above + height + number * line + gap // 2)
            draw.text(place, _fitted(caption, font, width), _CAPTION_COLOUR, font)
    return grid


def as_picture(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).float().div_(255)


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return image.convert("RGB").resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS)


def _font_for(text: str, size: int) -> _Font:
    if not text.isascii():
        for name in _FONTS_FOR_ANY_SCRIPT:
            with suppress(OSError):
                return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _fitted(text: str, font: _Font, width: int) -> str:
    """Shorten a line in the middle, since values that are compared often differ only at one end."""
    kept = min(len(text), width) // 2
    shortened = text
    while kept > 1 and font.getlength(shortened[:width]) > width:
        kept -= 1
        shortened = f"{text[:kept]}...{text[-kept:]}"
    return shortened
