"""A quick checksum of a tensor's bytes. It notices accidents, such as another node's edit, and is no proof."""

from __future__ import annotations

import torch
from blake3 import blake3

_WORDS_IN_A_ROW = 509  # a prime, so that no matrix has its rows or columns in step with ours
_ROW_BYTES = 8 * _WORDS_IN_A_ROW
_FEWEST_ROWS = 16
_ROWS_AT_ONCE = 512  # which stay in the CPU's cache for the second sum


def checksum(tensor: torch.Tensor) -> str:
    """Return text that is equal for equal bytes, whatever their shape and device.

    The bytes are taken as a matrix of 64-bit integers, and the sums of its rows and of its columns are hashed. A value
    that changes or moves alters one sum or the other.
    """
    flat = tensor.cpu().contiguous().view(-1)  # a full GPU has no room even for the sums
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a tensor of one value may have any stride
    rows = len(data) // _ROW_BYTES if len(data) >= _FEWEST_ROWS * _ROW_BYTES else 0
    parts = [data[rows * _ROW_BYTES :]]
    if rows:
        for part in torch.split(data[: rows * _ROW_BYTES], _ROWS_AT_ONCE * _ROW_BYTES):
            is_aligned = part.storage_offset() % 8 == 0 and part.data_ptr() % 8 == 0
            words = (part if is_aligned else part.clone()).view(torch.int64).view(-1, _WORDS_IN_A_ROW)
            parts += [words.sum(dim=1).view(torch.uint8), words.sum(dim=0).view(torch.uint8)]
    return blake3(torch.cat(parts).numpy().data).hexdigest()
