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

import torch

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import InMemory, Plain
from ..core.wording import first_few
from .stored import FileWeight, SourceFile

_MAX_NESTING = 4
_MAX_ENTRIES = 1_000_000  # a small pickle can refer to one dict many times over
AsWeight = Callable[[str, torch.Tensor], Plain]


@dataclass
class Pickled:
    weights: dict[str, Plain] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    clashing: list[str] = field(default_factory=list)


def _holds_a_pickle(file: SourceFile) -> bool:
    try:
        with zipfile.ZipFile(file.path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return True  # torch will say what is wrong


def open_pickle(file: SourceFile, *, zipped: bool) -> Pickled:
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
                content, as_weight = (zipped and _located(file, stream)) or _loaded(stream)
        except Exception as error:  # a damaged pickle can raise anything
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise WeightloomError(
                    f"{file.name} is a pickle that needs more than weights_only allows, so opening it could run code. "
                    "Get a .safetensors version of it."
                ) from None
            raise WeightloomError(
                f"{file.name} is incomplete, damaged or not a PyTorch weights file. Get a .safetensors version of it."
            ) from error
        return _flattened(file, content, as_weight)


def _loaded(stream: FileIO) -> tuple[object, AsWeight]:
    stream.seek(0)
    return torch.load(stream, map_location="cpu", weights_only=True), lambda name, tensor: InMemory(tensor)


def _records(stream: FileIO) -> dict[int, int] | None:
    """Where each storage starts in the archive, and its size. None unless all can be read as they lie."""
    records = {}
    with zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            inside = entry.filename.partition("/")[2]
            if entry.compress_type != zipfile.ZIP_STORED:
                return None
            if inside == "byteorder" and archive.read(entry) != sys.byteorder.encode():
                return None
            if inside.startswith("data/") and entry.file_size:
                stream.seek(entry.header_offset + 26)  # the lengths of its name and its padding end a 30-byte header
                records[entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))] = entry.file_size
    return records


def _located(file: SourceFile, stream: FileIO) -> tuple[object, AsWeight] | None:
    # torch hands a path that ends in .safetensors to that library, whatever the file holds.
    if file.path.suffix == ".safetensors" or not (records := _records(stream)):
        return None
    mapped: dict[int, int] = {}

    def note(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if storage.nbytes():
            mapped[storage.data_ptr()] = storage.nbytes()
        return storage

    content = torch.load(file.path, map_location=note, weights_only=True, mmap=True)  # type: ignore[arg-type]
    origin = min(mapped, default=0) - min(records)
    if {address - origin: size for address, size in mapped.items()} != records:
        return None

    def as_weight(name: str, tensor: torch.Tensor) -> Plain:
        in_file = tensor.untyped_storage().data_ptr() in mapped and not (tensor.is_conj() or tensor.is_neg())
        if not (in_file and tensor.numel() and tensor.is_contiguous()):
            return InMemory(copy.deepcopy(tensor.detach()))
        dtype = dtypes.from_torch(tensor.dtype)
        return FileWeight(file, name, dtype, tuple(tensor.shape), tensor.data_ptr() - origin)

    return content, as_weight


def _flattened(file: SourceFile, content: object, as_weight: AsWeight) -> Pickled:
    """Wrappers such as {"state_dict": ...} become a prefix, which is found like any other."""
    found = Pickled()

    def add(name: str, value: object, depth: int) -> None:
        if len(found.weights) + len(found.left_out) + len(found.clashing) > _MAX_ENTRIES:
            raise WeightloomError(f"{file.name} has over {_MAX_ENTRIES:,} entries. Check that it is a model file.")
        if isinstance(value, Mapping) and value and depth < _MAX_NESTING:
            for key, item in value.items():
                add(f"{name}.{key}" if name else str(key), item, depth + 1)
        elif not isinstance(value, torch.Tensor):
            found.left_out.append(name or "its contents")
        elif name in found.weights:
            found.clashing.append(name)
        else:
            _check_tensor(file, name, value)
            found.weights[name] = as_weight(name, value)

    add("", content, 0)
    return found


def _check_tensor(file: SourceFile, name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        cause, remedy = "a meta tensor, which has a shape but no values", "Save the model again once it is loaded"
    elif tensor.layout != torch.strided or tensor.is_nested:
        cause, remedy = "a sparse or nested tensor", "Save it again with dense tensors"
    elif not dtypes.is_known(tensor.dtype):
        cause, remedy = f"{tensor.dtype}, a type that safetensors lacks", "Save it again in bf16 or fp32"
    else:
        return
    raise WeightloomError(f"{file.name} holds {first_few([name])} as {cause}. {remedy}.")
