"""The one owner of "may this be replaced or removed?". Nothing else in Weightloom touches a file that it did not make.

- A file is replaced only if it was named as the output, with force, and is none of the job's inputs.
- In a folder, that extends to the weights, index and config of the components that are written, and no further.
- A source is removed only if it was named, is unchanged, and is wholly in a verified output.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few
from . import hub, staging
from .container import GGUF_SUFFIX, SUFFIXES, open_container
from .shards import UNFINISHED, entries
from .sources import Source, files_behind, locate
from .staging import TEMPORARY_SUFFIX, Staged
from .stored import SourceFile

SUFFIX = ".safetensors"
CONFIG = "config.json"
_SHARD = r"(-[0-9]+-of-[0-9]+)?"
_UNFINISHED_TEXT = b"Weightloom was stopped while it replaced this folder's model. Run the same save again.\r\n"


@dataclass(frozen=True)
class Component:
    """A subfolder that a save is going to write."""

    name: str
    stem: str
    """What its library calls its weights, such as diffusion_pytorch_model."""
    tensor_names: Collection[str]

    @property
    def index_name(self) -> str:
        return f"{self.stem}{SUFFIX}.index.json"

    def is_weights(self, path: Path) -> bool:
        return bool(re.fullmatch(rf"{self.stem}{_SHARD}\{SUFFIX}", path.name))

    def is_variant(self, path: Path) -> bool:
        """The same component in another precision or format, which a library loads only when asked to."""
        pattern = rf"({self.stem}|pytorch_model)(\.\w+)?{_SHARD}(\.\w+)?\.(safetensors|bin)"
        return bool(re.fullmatch(pattern, path.name)) and not self.is_weights(path)

    def own_files(self, root: Path) -> list[Path]:
        """Its config first, without which no library loads what is left."""
        folder = root / self.name
        files = entries(folder) if folder.is_dir() else []
        own = [path for path in files if self.is_weights(path) or path.name in (CONFIG, self.index_name)]
        return sorted(own, key=lambda path: (path.name != CONFIG, path.name != self.index_name))


@dataclass(frozen=True)
class Output:
    path: Path
    force: bool = False
    another: Callable[[int], Path] | None = None
    """Gives further names to try, where a taken one is no error."""
    named: Sequence[Source] = ()
    """Every input that the user named, whether or not the job turns out to read it."""

    @classmethod
    def at(
        cls, out: Source, *, force: bool, named: Iterable[Source | None], folder: bool = False, gguf: bool = False
    ) -> Output:
        """`gguf` says that the job can write that kind of file too."""
        path = Path(os.path.abspath(os.path.expanduser(out)))
        if os.path.exists(path) and path.is_dir() != folder:
            is_a, needs = ("file", "folder") if folder else ("folder", "file")
            raise WeightloomError(f"{path.name} is a {is_a}, but this job writes a {needs}. Choose another name.")
        if not folder and path.suffix.lower() not in (SUFFIX, ".sft", *[GGUF_SUFFIX] * gguf):
            raise WeightloomError(
                f"{path.name} would not be recognised. End its name with {SUFFIX}{f' or {GGUF_SUFFIX}' * gguf}."
            )
        return cls(path, force, named=[source for source in named if source is not None])

    def check(self, read: Iterable[SourceFile], components: Sequence[Component] = ()) -> None:
        """Refuse before the work whatever would be refused after it."""
        if self.another or not os.path.exists(self.path):
            return
        for path in [*(file.path for file in read), *self._named_paths()]:
            places = (path, *path.parents, *path.resolve().parents)
            if any(place.exists() and place.samefile(self.path) for place in places):
                raise WeightloomError(
                    f"{self.path.name} is, or holds, one of this job's inputs ({path.name}). Choose another output."
                )
        for path in self._replaceable(components):
            _refuse_if_in_use(path)

    def publish(self, result: Staged, report: Report, components: Sequence[Component] = ()) -> Path:
        """Give a verified result its name. If that fails, the result is kept under another."""
        try:
            for part in list(result.path.glob(f"*/*{TEMPORARY_SUFFIX}")) if components else ():
                staging.move(part, part.with_suffix(SUFFIX))
            path = self._place(result.path, report, components)
        except (OSError, WeightloomError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else str(error)
            raise WeightloomError(
                f"{self.path.name} is finished and verified, but could not be put in place: {cause} "
                f"It was kept as {result.keep(self.path)}; close whatever is using the file, then rename it."
            ) from error
        staging.flush_folder(path.parent)
        return path

    def has_another(self, inside: str, data: bytes) -> bool:
        """Whether the folder has its own version of a file beside the components. It is never replaced."""
        path = self.path / inside
        return not self.another and os.path.lexists(path) and not (path.is_file() and path.read_bytes() == data)

    def _named_paths(self) -> list[Path]:
        paths = []
        for source in self.named:
            with suppress(WeightloomError):  # whoever opens it says what is wrong with it
                paths.append(locate(source))
                paths += [file.path for file in files_behind(paths[-1])]
        return paths

    def _replaceable(self, components: Sequence[Component]) -> list[Path]:
        """The files that this save replaces, if it may."""
        for component in components:
            _refuse_anothers_folder(self.path, component)
        # The rest of a stopped save may be replaced by whoever was allowed to start it.
        resumes = components and any((self.path / component.name / UNFINISHED).exists() for component in components)
        is_empty = components and not any(files for _, _, files in os.walk(self.path))
        if not (self.force or resumes or is_empty):
            raise WeightloomError(
                f"{self.path.name} already exists. Choose another name, or use --force to replace it."
            )
        own = [path for component in components for path in component.own_files(self.path)]
        return sorted(own, key=lambda path: path.name != CONFIG) if components else [self.path]

    def _place(self, temporary: Path, report: Report, components: Sequence[Component]) -> Path:
        path = self.path
        for attempt in count(1):
            with suppress(FileExistsError):
                staging.claim(temporary, path)
                return path
            if self.another is None:
                break
            path = self.another(attempt)
        if components:
            self._swap(temporary, report, components)
        else:
            self._replaceable(())
            staging.retry_while_locked(lambda: temporary.replace(path))
        return path

    def _swap(self, temporary: Path, report: Report, components: Sequence[Component]) -> None:
        """Put new components into a folder that exists. Two saves take turns."""
        from filelock import FileLock

        key = hashlib.sha256(os.fsencode(os.path.normcase(self.path.resolve()))).hexdigest()[:24]
        with FileLock(Path(tempfile.gettempdir(), f"weightloom-{key}.lock")):
            old = self._replaceable(components)
            new = [path for component in components for path in reversed(component.own_files(temporary))]
            new.sort(key=lambda path: path.name == CONFIG)
            for extra in sorted(set(temporary.glob("*/*")) - set(new)):
                if not os.path.lexists(self.path / extra.relative_to(temporary)):
                    new.insert(0, extra)
            moves = [(path, temporary / f"{index}.old") for index, path in enumerate(old)]
            moves += [(path, self.path / path.relative_to(temporary)) for path in new]
            _move_all(moves, [self.path / component.name / UNFINISHED for component in components])
        for component in components:
            if variants := [path.name for path in entries(self.path / component.name) if component.is_variant(path)]:
                report.warn(
                    f"{component.name} still has the earlier model as {first_few(variants, 2)}, which was left."
                )


def _move_all(moves: Sequence[tuple[Path, Path]], markers: Sequence[Path]) -> None:
    """All of them or, after an error or Ctrl+C, none. After a kill the markers stay, and readers refuse the folder."""
    added = [marker for marker in markers if not marker.exists()]
    begun = 0
    try:
        for marker in added:
            staging.write_new(marker, _UNFINISHED_TEXT)
            staging.flush_folder(marker.parent)
        for source, target in moves:
            begun += 1
            target.parent.mkdir(exist_ok=True)
            staging.move(source, target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            if not os.path.lexists(source):
                staging.move(target, source)
        for marker in added:
            marker.unlink(missing_ok=True)
        raise
    for marker in markers:
        staging.flush_folder(marker.parent)
        staging.retry_while_locked(marker.unlink)


def _kinds_of(names: Iterable[str]) -> set[str]:
    """What a model's tensor names have in common with any other model's of its kind, whatever its prefix and depth."""
    return {".".join(re.sub(r"[0-9]+", "#", name).split(".")[-3:]) for name in names}


def _refuse_anothers_folder(root: Path, component: Component) -> None:
    folder, shown = root / component.name, f"{root.name}/{component.name}"

    def refusal(cause: str) -> WeightloomError:
        return WeightloomError(f"{shown} {cause}, so Weightloom will not write into it. Save to a new folder.")

    if not os.path.lexists(folder):
        return
    if not folder.is_dir() or folder.resolve() != root.resolve() / component.name:
        raise refusal("is a link or a file, not a folder of its own")
    models = [path for path in entries(folder) if path.suffix.lower() in SUFFIXES]
    if others := [path.name for path in models if not (component.is_weights(path) or component.is_variant(path))]:
        raise refusal(f"holds other models ({first_few(others, 2)})")
    if (folder / UNFINISHED).exists():
        return
    if models and not (folder / CONFIG).exists():
        raise refusal(f"holds {models[0].name} with no {CONFIG} and is not a diffusers component")
    there: set[str] = set()
    for path in filter(component.is_weights, models):
        with suppress(WeightloomError):  # a damaged one may be just what the user wants replaced
            there |= _kinds_of(open_container(path).weights)
    if there and len(there & _kinds_of(component.tensor_names)) * 2 < len(there):
        raise refusal("holds another kind of model")


def _refuse_if_in_use(path: Path) -> None:
    """Only Windows refuses to replace a file that is open."""
    if sys.platform != "win32":
        return
    import _winapi

    def open_alone() -> None:
        _winapi.CloseHandle(_winapi.CreateFile(str(path), _winapi.GENERIC_WRITE, 0, 0, _winapi.OPEN_EXISTING, 0, 0))

    try:
        staging.retry_while_locked(open_alone, seconds=2)
    except OSError as error:
        if error.errno == errno.EACCES:
            cause = "read-only" if error.winerror == 5 else "open in another program, such as ComfyUI"
            raise WeightloomError(
                f"{path.name} is {cause}, so Windows will not let it be replaced. Free it, or choose another name."
            ) from error


def remove_source(file: SourceFile, is_as_copied: bool, report: Report) -> bool:
    """Delete a file that was wholly copied into a verified output."""
    if hub.holds(file.path):
        report.note("Files in the Hugging Face cache were left in place.")
    elif not is_as_copied or file.changed():
        report.warn(f"{file.name} changed during the job, so it was not removed.")
    else:
        try:
            staging.retry_while_locked(file.path.unlink, seconds=2)
            return True
        except OSError as error:
            report.warn(f"{file.name} could not be removed ({error.strerror}). Delete it by hand.")
    return False
