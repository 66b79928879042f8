"""Files on disk and the tensors in them.

Here a file is opened for each read, and not mapped: nothing stays resident, Windows can replace or
delete it at any time, and a change since the header was read is noticed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.weights import Described, Plain, Shape, Stored, uses
from ..core.wording import first_few

if TYPE_CHECKING:
    import torch

_GENERIC_STEMS = ("diffusion_pytorch_model", "pytorch_model", "adapter_model", "model.", "model-")


def display_name(path: Path) -> str:
    """Return the file's name for a message, with its folder if every model's file has that name."""
    if path.name.startswith(_GENERIC_STEMS):
        return f"{path.parent.name}/{path.name}"
    return path.name


def unreadable(path: Path, error: OSError) -> WeightloomError:
    """Return the error to show for a file or folder that could not be read."""
    if isinstance(error, FileNotFoundError):
        return WeightloomError(f"{display_name(path)} does not exist. Check the name, or put the file back.")
    return WeightloomError(
        f"{display_name(path)} could not be read ({error.strerror or error}). "
        "Check the drive and the file's permissions, then try again."
    )


class SourceChangedError(WeightloomError):
    """A file is no longer as it was when it was opened."""

    count = 0
    """How many there have been. Whoever keeps opened files between jobs should open them again when it grows."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has changed on disk since it was opened. Run the job again.")
        SourceChangedError.count += 1


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when we first looked at it."""

    path: Path
    size: int
    modified: int
    """The modification time, in nanoseconds."""
    inode: int
    status_changed: int
    """A copy can restore a modification time, but not the inode and this time as well."""

    @classmethod
    def at(cls, path: Path) -> SourceFile:
        """Record the file as it is now."""
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    @property
    def state(self) -> list[int]:
        """What tells it from any other file that has had its path, as JSON data."""
        return [self.size, self.modified, self.inode, self.status_changed]

    @property
    def name(self) -> str:
        return display_name(self.path)

    def changed(self) -> bool:
        """True if the file is gone, has been written to, or has been replaced."""
        try:
            return SourceFile.at(self.path) != self
        except WeightloomError:
            return True

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        """Open the file for reading, and raise an error on the way out if it has changed."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                yield file
        except OSError as error:
            raise unreadable(self.path, error) from error
        if self.changed():
            raise SourceChangedError(self.name)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer with the bytes from `offset`."""
        with self.opened() as file:
            file.seek(offset)
            while len(buffer):
                count = file.readinto(buffer)
                if not count:
                    raise SourceChangedError(self.name)
                buffer = buffer[count:]

    def read_bytes(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)


class Extent(NamedTuple):
    """A run of bytes in a file."""

    file: SourceFile
    offset: int
    length: int


class FileWeight(Plain):
    """A tensor that lies in a file, from byte `offset`, under the name `key`."""

    def __init__(self, file: SourceFile, key: str, dtype: str, shape: Shape, offset: int) -> None:
        self.file = file
        self.key = key
        self.dtype = dtype
        self.shape = shape
        self.offset = offset

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        out = torch.empty((stop - start, self.columns), dtype=dtypes.to_torch(self.dtype), device="cpu")
        if out.numel():
            row_bytes = self.columns * out.element_size()
            self.file.read_into(bytes_of(out), self.offset + start * row_bytes)
        return out

    def read(self) -> torch.Tensor:
        return self.raw(0, self.rows).reshape(self.shape)


class OfUnknownType(FileWeight):
    """The bytes of a tensor whose type is newer than our table. `refusal` is the message for whoever needs it."""

    def __init__(self, file: SourceFile, key: str, dtype: str, offset: int, length: int) -> None:
        super().__init__(file, key, "U8", (length,), offset)
        self.refusal = (
            f"{file.name} stores {first_few([key])} as {dtype}, a type that Weightloom cannot read. "
            "Use the loader that it was made for, or the bf16 or FP8 model here."
        )


def extents_of(tensor: Described) -> list[Extent]:
    """Return the runs of bytes in files that reading this tensor will touch."""
    return [Extent(used.file, used.offset, used.nbytes) for used in uses(tensor) if isinstance(used, FileWeight)]


def padding_after(size: int, alignment: int) -> int:
    """Return how many bytes must follow `size` bytes to reach a multiple of `alignment`."""
    return -size % alignment


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a view of the tensor's own memory if it is contiguous and on the CPU, or else of a copy."""
    import torch

    flat = tensor.cpu().contiguous().view(-1)
    # A tensor of one value counts as contiguous with any stride, but a view as bytes needs a stride of 1.
    flat = flat.as_strided(flat.shape, (1,))
    return memoryview(flat.view(torch.uint8).numpy())  # type: ignore[arg-type]


def small_bytes(weight: Stored) -> bytes:
    """Return the bytes of a marker or a tokenizer, without importing torch where that is possible."""
    if isinstance(weight, FileWeight):
        return weight.file.read_bytes(weight.offset, weight.nbytes)
    return bytes(bytes_of(weight.read()))
