"""PyTorch's own files (.pth, .pt, .bin, .ckpt), read with weights_only so that no code runs."""

from __future__ import annotations

import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping

import torch

from ..errors import WeightloomError
from ..weights import InMemory, Weight
from .container import check_tensor_count
from .stored import SourceFile

_MAX_NESTING = 4


def open_pickle(file: SourceFile, *, zipped: bool) -> dict[str, Weight]:
    if zipped and not zipfile.is_zipfile(file.path):
        raise WeightloomError(f"{file.name} is incomplete: its archive has no end. Download it again.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's advice about pickle protocols is not for our users
            content = _load(file, zipped)
        weights: dict[str, Weight] = {name: InMemory(tensor) for name, tensor in _tensors(content, "", 0)}
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise WeightloomError(
                f"{file.name} is a pickle that needs more than weights_only allows, so opening it could run code. "
                "Get a .safetensors version of it."
            ) from None
        raise WeightloomError(
            f"{file.name} is incomplete, damaged or not a PyTorch weights file. "
            "Download it again, and unpack it if it is a zip archive."
        ) from error
    check_tensor_count(file.name, len(weights))
    return weights


def _load(file: SourceFile, zipped: bool) -> object:
    # torch hands a path that ends in .safetensors to that library, whatever the file holds.
    if zipped and file.path.suffix != ".safetensors":
        return torch.load(file.path, map_location="cpu", weights_only=True, mmap=True)
    with file.path.open("rb") as stream:
        return torch.load(stream, map_location="cpu", weights_only=True)


def _tensors(value: object, name: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Wrappers such as {"state_dict": ...} become a prefix, which is found like any other."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping) and depth < _MAX_NESTING:
        for key, item in value.items():
            yield from _tensors(item, f"{name}.{key}" if name else str(key), depth + 1)
