"""PyTorch's own files (.pth, .pt, .bin, .ckpt), read with weights_only so that no code runs.

torch maps the file only to tell us where each tensor is. The data is then read like any other file's: a map would
kill the process if the file were cut short, show another model if it were rewritten, and lock it on Windows.
"""

from __future__ import annotations

import copy
import pickle
import struct
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from io import FileIO
from typing import NamedTuple

import torch

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import InMemory, Plain
from ..core.wording import first_few
from .stored import FileWeight, SourceFile

_MAX_NESTING = 4
_MAX_ENTRIES = 1_000_000  # a small pickle can refer to one dict many times over
# A record in a zip archive has a header of 30 bytes, which ends with the lengths of the name and padding that follow.
_ZIP_HEADER_BYTES = 30
_ZIP_LENGTHS = struct.Struct("<HH")

AsWeight = Callable[[str, torch.Tensor], Plain]


@dataclass
class Pickled:
    """What a pickle holds, by dotted name. The fields mean what `Container`'s do."""

    weights: dict[str, Plain] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    clashing: list[str] = field(default_factory=list)


class _Loaded(NamedTuple):
    content: object
    """What torch.load returned."""
    as_weight: AsWeight
    """Turns one of its tensors, with its name, into a weight that does not depend on a map of the file."""


def _holds_a_pickle(file: SourceFile) -> bool:
    try:
        with zipfile.ZipFile(file.path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return True  # torch will say what is wrong


def open_pickle(file: SourceFile, *, zipped: bool) -> Pickled:
    """Find the tensors in a PyTorch file. `zipped` says that it is a zip archive, as torch 1.6 and later save."""
    if zipped and not zipfile.is_zipfile(file.path):
        raise WeightloomError(f"{file.name} is incomplete: its archive has no end. Download it again.")
    if zipped and not _holds_a_pickle(file):
        raise WeightloomError(
            f"{file.name} is a zip archive, not a PyTorch file. Unpack it, and choose the model inside."
        )
    with file.opened() as stream:  # which notices a change while we look
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's advice about pickle protocols is not for our users
                loaded = _load(file, stream, zipped=zipped)
        except Exception as error:  # a damaged pickle can raise anything
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise WeightloomError(
                    f"{file.name} is a pickle that needs more than weights_only allows, so opening it could run code. "
                    "Get a .safetensors version of it."
                ) from None
            raise WeightloomError(
                f"{file.name} is incomplete, damaged or not a PyTorch weights file. Get a .safetensors version of it."
            ) from error
        return _flattened(file, loaded.content, loaded.as_weight)


def _load(file: SourceFile, stream: FileIO, *, zipped: bool) -> _Loaded:
    """Leave the tensors in the file if they can be read from there later, or else read them all now."""
    if zipped:
        loaded = _load_lazily(file, stream)
        if loaded is not None:
            return loaded
    stream.seek(0)
    content = torch.load(stream, map_location="cpu", weights_only=True)
    return _Loaded(content, as_weight=lambda name, tensor: InMemory(tensor))


def _storage_sizes_by_offset(stream: FileIO) -> dict[int, int] | None:
    """Return where each storage starts in the archive, and its size. None unless all can be read as they lie."""
    sizes = {}
    with zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            _, _, name = entry.filename.partition("/")  # everything is inside one top folder
            if entry.compress_type != zipfile.ZIP_STORED:
                return None
            if name == "byteorder" and archive.read(entry) != sys.byteorder.encode():
                return None
            if name.startswith("data/") and entry.file_size:
                sizes[_data_offset(stream, entry)] = entry.file_size
    return sizes


def _data_offset(stream: FileIO, entry: zipfile.ZipInfo) -> int:
    header_end = entry.header_offset + _ZIP_HEADER_BYTES
    stream.seek(header_end - _ZIP_LENGTHS.size)
    lengths: tuple[int, int] = _ZIP_LENGTHS.unpack(stream.read(_ZIP_LENGTHS.size))
    return header_end + sum(lengths)


def _load_lazily(file: SourceFile, stream: FileIO) -> _Loaded | None:
    """Map the archive to learn where in the file each tensor lies. Return None if that cannot be told for certain."""
    # torch hands a path that ends in .safetensors to that library, whatever the file holds.
    if file.path.suffix == ".safetensors":
        return None
    sizes_by_offset = _storage_sizes_by_offset(stream)
    if not sizes_by_offset:
        return None
    sizes_by_address: dict[int, int] = {}

    def record(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if storage.nbytes():
            sizes_by_address[storage.data_ptr()] = storage.nbytes()
        return storage

    content = torch.load(file.path, map_location=record, weights_only=True, mmap=True)  # type: ignore[arg-type]
    # The first storage in memory is the first in the file, which gives the map's address. All the others must agree.
    map_address = min(sizes_by_address, default=0) - min(sizes_by_offset)
    mapped_sizes_by_offset = {address - map_address: size for address, size in sizes_by_address.items()}
    if mapped_sizes_by_offset != sizes_by_offset:
        return None

    def as_weight(name: str, tensor: torch.Tensor) -> Plain:
        is_mapped = tensor.untyped_storage().data_ptr() in sizes_by_address
        if not (is_mapped and _is_one_run_of_bytes(tensor)):
            return InMemory(copy.deepcopy(tensor.detach()))
        dtype = dtypes.from_torch(tensor.dtype)
        return FileWeight(file, name, dtype, tuple(tensor.shape), offset=tensor.data_ptr() - map_address)

    return _Loaded(content, as_weight)


def _is_one_run_of_bytes(tensor: torch.Tensor) -> bool:
    """True if the tensor has values, and they are just the bytes from its address on."""
    if tensor.is_conj() or tensor.is_neg():  # views that change the values as they are read
        return False
    return tensor.numel() > 0 and tensor.is_contiguous()


def _flattened(file: SourceFile, content: object, as_weight: AsWeight) -> Pickled:
    """Name everything in nested dicts by its keys, joined with dots.

    So a wrapper such as {"state_dict": ...} becomes a prefix, which is found like any other.
    """
    pickled = Pickled()

    def add(name: str, value: object, depth: int) -> None:
        if len(pickled.weights) + len(pickled.left_out) + len(pickled.clashing) > _MAX_ENTRIES:
            raise WeightloomError(f"{file.name} has over {_MAX_ENTRIES:,} entries. Check that it is a model file.")
        if isinstance(value, Mapping) and value and depth < _MAX_NESTING:
            for key, item in value.items():
                item_name = f"{name}.{key}" if name else str(key)
                add(item_name, item, depth + 1)
        elif not isinstance(value, torch.Tensor):
            pickled.left_out.append(name or "its contents")
        elif name in pickled.weights:
            pickled.clashing.append(name)
        else:
            _check_tensor(file, name, value)
            pickled.weights[name] = as_weight(name, value)

    add("", content, depth=0)
    return pickled


def _check_tensor(file: SourceFile, name: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor that could not be saved as safetensors."""
    if tensor.is_meta:
        cause = "a meta tensor, which has a shape but no values"
        remedy = "Save the model again once it is loaded"
    elif tensor.layout != torch.strided or tensor.is_nested:
        cause = "a sparse or nested tensor"
        remedy = "Save it again with dense tensors"
    elif not dtypes.is_known(tensor.dtype):
        cause = f"{tensor.dtype}, a type that safetensors lacks"
        remedy = "Save it again in bf16 or fp32"
    else:
        return
    raise WeightloomError(f"{file.name} holds {first_few([name])} as {cause}. {remedy}.")
