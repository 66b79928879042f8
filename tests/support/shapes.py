"""The pictures that the miniature was trained on: one coloured shape on a plain or striped ground, 64 pixels square."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

SIDE = 64
SHAPES = ("circle", "square", "triangle")
COLOURS = {"red": (0.9, 0.15, 0.15), "green": (0.15, 0.7, 0.25), "blue": (0.15, 0.3, 0.9), "yellow": (0.95, 0.8, 0.1)}
GROUNDS = {"white": 0.95, "black": 0.08}
STYLES = ("solid", "outline", "striped")
MAX_SHIFT = 6
"""How far a shape's centre may be from the picture's, in pixels."""
RADII = (16, 23)
OUTLINE_WIDTH = 5
STRIPE_WIDTH = 8
STRIPE_GREY = 0.52


class Subject(NamedTuple):
    colour: str
    shape: str
    ground: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} on {self.ground}"


SUBJECTS = [Subject(*choice) for choice in itertools.product(COLOURS, SHAPES, GROUNDS)]


def signed_distance(shape: str, centre_x: float, centre_y: float, radius: float) -> torch.Tensor:
    """Each pixel's distance from the shape's edge, negative inside it."""
    pixels = torch.arange(SIDE) + 0.5
    x = (pixels - centre_x)[None, :]
    y = (pixels - centre_y)[:, None]
    if shape == "circle":
        return torch.hypot(x, y) - radius
    if shape == "square":
        return torch.maximum(x.abs(), y.abs()) - 0.87 * radius
    y = y - 0.25 * radius  # so that the triangle's box is centred
    return torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.62 * radius


def coverage(distance: torch.Tensor, *, outline: bool) -> torch.Tensor:
    """How much of each pixel is painted, from 0 to 1."""
    painted = (0.5 - distance).clamp(0, 1)
    if outline:
        painted = painted * (0.5 + distance + OUTLINE_WIDTH).clamp(0, 1)
    return painted


def stripes() -> torch.Tensor:
    """True in each row of pixels that the striped style makes grey."""
    return torch.arange(SIDE) // STRIPE_WIDTH % 2 == 1


def draw(subject: Subject, style: str, generator: torch.Generator, *, centred: bool = False) -> torch.Tensor:
    """An RGB picture [3, SIDE, SIDE] from 0 to 1. The shape has a random place and size, or is large and centred."""
    across, down, size = (0.5, 0.5, 0.9) if centred else torch.rand(3, generator=generator).tolist()
    centre_x = SIDE / 2 + MAX_SHIFT * (2 * across - 1)
    centre_y = SIDE / 2 + MAX_SHIFT * (2 * down - 1)
    radius = RADII[0] + size * (RADII[1] - RADII[0])
    painted = coverage(signed_distance(subject.shape, centre_x, centre_y, radius), outline=style == "outline")

    ground = torch.full((3, SIDE, SIDE), GROUNDS[subject.ground])
    if style == "striped":
        ground[:, stripes()] = STRIPE_GREY
    colour = torch.tensor(COLOURS[subject.colour]).view(3, 1, 1)
    return torch.lerp(ground, colour, painted)
