"""Look at the miniature's pictures: say what one shows, compare two, and lay several out with labels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont

from support import shapes

_MIN_SATURATION = 0.3
"""Grounds are grey, and every colour has a saturation of at least 0.55."""
_MIN_OVERLAP = 0.7
"""Of the coloured pixels with the nearest exact shape, as intersection over union. Below it, no shape is named."""


class Seen(NamedTuple):
    subject: shapes.Subject
    is_outline: bool = False
    is_striped: bool = False


@functools.cache
def _templates() -> tuple[list[tuple[str, bool]], torch.Tensor]:
    """Every shape, solid and as an outline, at many places and sizes: its kind, and its mask as a row."""
    centres = range(shapes.SIDE // 2 - shapes.MAX_SHIFT - 1, shapes.SIDE // 2 + shapes.MAX_SHIFT + 2)
    radii = range(shapes.RADII[0] - 1, shapes.RADII[1] + 2)
    kinds, masks = [], []
    for shape, x, y, radius in itertools.product(shapes.SHAPES, centres, centres, radii):
        distance = shapes.signed_distance(shape, x, y, radius)
        for is_outline in (False, True):
            kinds.append((shape, is_outline))
            masks.append(shapes.coverage(distance, outline=is_outline).flatten() > 0.5)
    return kinds, torch.stack(masks).float()


def look_at(picture: torch.Tensor) -> Seen | None:
    """What a picture [3, SIDE, SIDE] shows, or None if it is none of the shapes."""
    is_coloured = picture.amax(dim=0) - picture.amin(dim=0) > _MIN_SATURATION
    kinds, masks = _templates()
    shared = masks @ is_coloured.flatten().float()
    overlaps = shared / (masks.sum(dim=1) + is_coloured.sum() - shared)
    if overlaps.max() < _MIN_OVERLAP:
        return None
    shape, is_outline = kinds[int(overlaps.argmax())]

    paint = picture[:, is_coloured].mean(dim=1)
    colour = min(shapes.COLOURS, key=lambda name: float((paint - torch.tensor(shapes.COLOURS[name])).norm()))

    in_stripes = shapes.stripes()[:, None]
    plain_grey = float(picture[:, ~is_coloured & ~in_stripes].median())
    stripe_grey = float(picture[:, ~is_coloured & in_stripes].median())
    ground = min(shapes.GROUNDS, key=lambda name: abs(plain_grey - shapes.GROUNDS[name]))
    is_striped = abs(stripe_grey - shapes.STRIPE_GREY) < abs(stripe_grey - plain_grey)
    return Seen(shapes.Subject(colour, shape, ground), is_outline, is_striped)


def psnr(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The median picture's peak signal-to-noise ratio, in dB. Higher is nearer."""
    errors = (found - expected).square().flatten(1).mean(dim=1)
    return float(-10 * errors.median().log10())


def as_image(picture: torch.Tensor) -> Image.Image:
    return Image.fromarray((picture.movedim(0, -1) * 255).round().byte().numpy())


def read_picture(path: Path) -> torch.Tensor:
    with Image.open(path) as image:
        return torch.from_numpy(numpy.array(image.convert("RGB"))).movedim(-1, 0) / 255


def save_sheet(columns: Mapping[str, torch.Tensor], rows: Sequence[str], path: Path, side: int = 160) -> None:
    """Save a table of pictures, `side` pixels square, with a label over each column and under each picture."""
    gap, heading, caption = 12, 44, 26
    sheet = Image.new("RGB", (gap + len(columns) * (side + gap), heading + len(rows) * (side + caption)), "#dcdcdc")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for column, (title, pictures) in enumerate(columns.items()):
        left = gap + column * (side + gap)
        pen.multiline_text((left + side / 2, heading / 2), title, "black", font, anchor="mm", align="center")
        for row, (prompt, picture) in enumerate(zip(rows, pictures, strict=True)):
            top = heading + row * (side + caption)
            sheet.paste(as_image(picture).resize((side, side), Image.Resampling.LANCZOS), (left, top))
            pen.text((left + side / 2, top + side + 4), prompt, "#444444", font.font_variant(size=12), anchor="ma")
    sheet.save(path)
