"""Where a region is, as a mask [count, height, width] from 0 to 1."""

from __future__ import annotations

import torch

EVERYWHERE = "everywhere"
PLACES = {
    "left half": (0, 0, 3, 6),
    "right half": (3, 0, 6, 6),
    "top half": (0, 0, 6, 3),
    "bottom half": (0, 3, 6, 6),
    "left third": (0, 0, 2, 6),
    "middle third": (2, 0, 4, 6),
    "right third": (4, 0, 6, 6),
    EVERYWHERE: (0, 0, 6, 6),
}
"""Left, top, right and bottom, in sixths of the picture. js/region.js has the same."""
_SIXTH = 128
"""In pixels. The host scales a mask to each latent."""


def mask_of(place: str) -> torch.Tensor:
    left, top, right, bottom = (edge * _SIXTH for edge in PLACES[place])
    mask = torch.zeros(1, 6 * _SIXTH, 6 * _SIXTH)
    mask[:, top:bottom, left:right] = 1
    return mask


def feathered(mask: torch.Tensor, feather: float) -> torch.Tensor:
    """Turn each edge into a ramp, `feather` of the mask's width wide, with its middle where the edge was.

    So masks that covered the picture between them still do.
    """
    mask = mask.reshape(-1, *mask.shape[-2:]).to("cpu", torch.float32).nan_to_num().clamp(0, 1)
    reach = round(feather * mask.shape[-1] / 2)
    if not reach:
        return mask
    return torch.stack([_means_along_rows(_means_along_rows(one, reach).T, reach).T for one in mask])


def _means_along_rows(mask: torch.Tensor, reach: int) -> torch.Tensor:
    """For each pixel, the mean of those in its row that are within reach."""
    sums = torch.nn.functional.pad(mask.double().cumsum(dim=1), (1, 0))
    columns = torch.arange(mask.shape[1])
    first, last = (columns - reach).clamp(min=0), (columns + reach + 1).clamp(max=len(columns))
    return ((sums[:, last] - sums[:, first]) / (last - first)).float()
