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
from pathlib import Path
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import first_few
from . import hub, staging
from .container import GGUF_SUFFIX, SAFETENSORS_SUFFIXES, SUFFIXES, open_container
from .shards import UNFINISHED, entries
from .sources import Source, files_behind, locate
from .staging import TEMPORARY_SUFFIX, Staged
from .stored import SourceFile

SUFFIX = ".safetensors"
CONFIG = "config.json"
_SHARD = r"(-[0-9]+-of-[0-9]+)?"
_UNFINISHED_TEXT = b"Weightloom was stopped while it replaced this folder's model. Run the same save again.\r\n"
_SHORT_PATIENCE_SECONDS = 2
_LOCK_KEY_LENGTH = 24
_WINDOWS_ACCESS_DENIED = 5


class _Move(NamedTuple):
    source: Path
    target: Path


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
        """True if the file is named like this component's weights, or a shard of them."""
        return bool(re.fullmatch(rf"{self.stem}{_SHARD}\{SUFFIX}", path.name))

    def is_variant(self, path: Path) -> bool:
        """True if the file is this component in another precision or format, which a library loads only if asked to."""
        pattern = rf"({self.stem}|pytorch_model)(\.\w+)?{_SHARD}(\.\w+)?\.(safetensors|bin)"
        return bool(re.fullmatch(pattern, path.name)) and not self.is_weights(path)

    def is_any_version(self, path: Path) -> bool:
        return self.is_weights(path) or self.is_variant(path)

    def own_files(self, root: Path) -> list[Path]:
        """Return this component's config, index and weights under `root`, in that order.

        That is the order to take them away in, since no library loads what is left once the config is gone.
        """
        folder = root / self.name
        if not folder.is_dir():
            return []
        files = entries(folder)
        config = [path for path in files if path.name == CONFIG]
        index = [path for path in files if path.name == self.index_name]
        weights = [path for path in files if self.is_weights(path)]
        return config + index + weights


@dataclass(frozen=True)
class Output:
    """Where a job's result goes, and what it may replace there.

    A job calls `check` before the work, writes under a temporary name, and then calls `publish`. Both take the
    `components` that a folder will have; with none, the output is a single file.
    """

    path: Path
    force: bool = False
    another: Callable[[int], Path] | None = None
    """If set, a taken name is no error: this is called with 1, 2 and so on for further names to try."""
    named: Sequence[Source] = ()
    """Every input that the user named, whether or not the job turns out to read it."""

    @classmethod
    def at(
        cls, out: Source, *, force: bool, named: Iterable[Source | None], folder: bool = False, gguf: bool = False
    ) -> Output:
        """Return the output for a path that the user gave, if the path suits what the job writes.

        `folder` says that the job writes a folder, and `gguf` that it can write a GGUF file as well as safetensors.
        """
        path = Path(os.path.abspath(os.path.expanduser(out)))
        _refuse_wrong_kind(path, folder=folder)
        if not folder:
            _refuse_wrong_suffix(path, gguf=gguf)
        return cls(path, force=force, named=[source for source in named if source is not None])

    def check(self, read: Iterable[SourceFile], components: Sequence[Component] = ()) -> None:
        """Refuse before the work whatever would be refused after it. `read` has the files that the job reads."""
        if self.another or not os.path.exists(self.path):
            return
        inputs = [file.path for file in read] + self._named_paths()
        for path in inputs:
            if self._is_or_holds(path):
                raise WeightloomError(
                    f"{self.path.name} is, or holds, one of this job's inputs ({path.name}). Choose another output."
                )
        for path in self._files_to_replace(components):
            _refuse_if_in_use(path)

    def publish(self, result: Staged, report: Report, components: Sequence[Component] = ()) -> Path:
        """Give a verified result its name, and return its path. If that fails, the result is kept under another."""
        try:
            if components:
                _name_shards(result.path)
            path = self._place(result.path, report, components)
        except (OSError, WeightloomError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else str(error)
            kept_as = result.keep(self.path)
            raise WeightloomError(
                f"{self.path.name} is finished and verified, but could not be put in place: {cause} "
                f"It was kept as {kept_as}; close whatever is using the file, then rename it."
            ) from error
        staging.flush_folder(path.parent)
        return path

    def has_another(self, inside: str, data: bytes) -> bool:
        """True if the folder has something other than `data` at `inside`, a path outside the components.

        Such a file, like a pipeline's tokenizer, is never replaced.
        """
        path = self.path / inside
        if self.another or not os.path.lexists(path):
            return False
        return not path.is_file() or path.read_bytes() != data

    def _named_paths(self) -> list[Path]:
        """Return the path of each named input, and of every file behind it."""
        paths = []
        for source in self.named:
            with suppress(WeightloomError):  # whoever opens it says what is wrong with it
                path = locate(source)
                paths.append(path)
                paths += [file.path for file in files_behind(path)]
        return paths

    def _is_or_holds(self, path: Path) -> bool:
        """True if the output is this path, or a folder above it or above what it links to."""
        places = (path, *path.parents, *path.resolve().parents)
        return any(place.exists() and place.samefile(self.path) for place in places)

    def _already_exists(self) -> WeightloomError:
        return WeightloomError(f"{self.path.name} already exists. Choose another name, or use --force to replace it.")

    def _files_to_replace(self, components: Sequence[Component]) -> list[Path]:
        """Return the files that this save replaces in an output that exists, or refuse if it may not replace them."""
        if components:
            return self._component_files_to_replace(components)
        if not self.force:
            raise self._already_exists()
        return [self.path]

    def _component_files_to_replace(self, components: Sequence[Component]) -> list[Path]:
        """Do as `_files_to_replace` does, for a folder. Every config comes before any other file."""
        for component in components:
            _refuse_foreign_folder(self.path, component)
        # The rest of a stopped save may be replaced by whoever was allowed to start it.
        resumes = any(marker.exists() for marker in self._unfinished_markers(components))
        is_empty = not any(files for _, _, files in os.walk(self.path))
        if not (self.force or resumes or is_empty):
            raise self._already_exists()
        old_files = []
        for component in components:
            old_files += component.own_files(self.path)
        return sorted(old_files, key=lambda path: path.name != CONFIG)

    def _unfinished_markers(self, components: Sequence[Component]) -> list[Path]:
        return [self.path / component.name / UNFINISHED for component in components]

    def _place(self, temporary: Path, report: Report, components: Sequence[Component]) -> Path:
        """Move the result to a free name, or else over the output if that is allowed. Return where it now is."""
        claimed = self._claim_free_name(temporary)
        if claimed is not None:
            return claimed
        if components:
            self._swap_components(temporary, components)
            self._warn_of_variants(components, report)
        elif self.force:
            staging.retry_while_locked(lambda: temporary.replace(self.path))
        else:
            raise self._already_exists()
        return self.path

    def _claim_free_name(self, temporary: Path) -> Path | None:
        """Give the result the first name that is free, and return it. None if the only name is taken."""
        path = self.path
        attempt = 0
        while True:
            with suppress(FileExistsError):
                staging.claim(temporary, path)
                return path
            if self.another is None:
                return None
            attempt += 1
            path = self.another(attempt)

    def _swap_components(self, temporary: Path, components: Sequence[Component]) -> None:
        """Put new components into a folder that exists. Two saves to the same folder take turns.

        The old files are moved into the temporary folder, so they can be put back until that is removed.
        """
        from filelock import FileLock

        with FileLock(_lock_path_for(self.path)):
            old_files = self._component_files_to_replace(components)
            new_files = self._files_to_move_in(temporary, components)
            moves = []
            for number, path in enumerate(old_files):
                moves.append(_Move(path, temporary / f"{number}.old"))
            for path in new_files:
                moves.append(_Move(path, self.path / path.relative_to(temporary)))
            _move_all(moves, self._unfinished_markers(components))

    def _files_to_move_in(self, temporary: Path, components: Sequence[Component]) -> list[Path]:
        """Return the new files in the order to move them: extras such as a tokenizer first, and the configs last.

        An extra is left out if the output already has a file of its name.
        """
        new_files: list[Path] = []
        for component in components:
            new_files += reversed(component.own_files(temporary))
        new_files.sort(key=lambda path: path.name == CONFIG)
        extras = set(temporary.glob("*/*")) - set(new_files)
        for extra in sorted(extras):
            if not os.path.lexists(self.path / extra.relative_to(temporary)):
                new_files.insert(0, extra)
        return new_files

    def _warn_of_variants(self, components: Sequence[Component], report: Report) -> None:
        for component in components:
            variants = [path.name for path in entries(self.path / component.name) if component.is_variant(path)]
            if variants:
                report.warn(
                    f"{component.name} still has the earlier model as {first_few(variants, 2)}, which was left."
                )


def _refuse_wrong_kind(path: Path, *, folder: bool) -> None:
    """Refuse a file where the job writes a folder, and the reverse."""
    if not os.path.exists(path) or path.is_dir() == folder:
        return
    if folder:
        raise WeightloomError(f"{path.name} is a file, but this job writes a folder. Choose another name.")
    raise WeightloomError(f"{path.name} is a folder, but this job writes a file. Choose another name.")


def _refuse_wrong_suffix(path: Path, *, gguf: bool) -> None:
    allowed = list(SAFETENSORS_SUFFIXES)
    suggested = SUFFIX
    if gguf:
        allowed.append(GGUF_SUFFIX)
        suggested += f" or {GGUF_SUFFIX}"
    if path.suffix.lower() not in allowed:
        raise WeightloomError(f"{path.name} would not be recognised. End its name with {suggested}.")


def _name_shards(temporary: Path) -> None:
    """Give the shards in a temporary folder their real suffix, in place of the one that hid them from model lists."""
    shards = list(temporary.glob(f"*/*{TEMPORARY_SUFFIX}"))  # listed in full before any is renamed
    for shard in shards:
        staging.move(shard, shard.with_suffix(SUFFIX))


def _lock_path_for(folder: Path) -> Path:
    """Return the lock file that every save to this folder shares, however each of them spells its path."""
    real_path = os.path.normcase(folder.resolve())
    key = hashlib.sha256(os.fsencode(real_path)).hexdigest()[:_LOCK_KEY_LENGTH]
    return Path(tempfile.gettempdir(), f"weightloom-{key}.lock")


def _move_all(moves: Sequence[_Move], markers: Sequence[Path]) -> None:
    """Make all of the moves or, after an error or Ctrl+C, none of them.

    The marker files exist meanwhile. After a kill they stay, and readers refuse the folder.
    """
    new_markers = [marker for marker in markers if not marker.exists()]
    begun = 0
    try:
        for marker in new_markers:
            staging.write_new(marker, _UNFINISHED_TEXT)
            staging.flush_folder(marker.parent)
        for source, target in moves:
            begun += 1
            target.parent.mkdir(exist_ok=True)
            staging.move(source, target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            if not os.path.lexists(source):  # the last move may not have happened
                staging.move(target, source)
        for marker in new_markers:
            marker.unlink(missing_ok=True)
        raise
    for marker in markers:
        staging.flush_folder(marker.parent)
        staging.retry_while_locked(marker.unlink)


def _name_patterns(tensor_names: Iterable[str]) -> set[str]:
    """Return the last three parts of each name, with # for its numbers.

    Models of one kind have these in common, whatever their prefix and depth.
    """
    patterns = set()
    for name in tensor_names:
        parts = re.sub(r"[0-9]+", "#", name).split(".")
        patterns.add(".".join(parts[-3:]))
    return patterns


def _refuse_foreign_folder(root: Path, component: Component) -> None:
    """Refuse to write a component where something other than an earlier version of it is, even with force."""
    folder = root / component.name
    shown = f"{root.name}/{component.name}"

    def refusal(cause: str) -> WeightloomError:
        return WeightloomError(f"{shown} {cause}, so Weightloom will not write into it. Save to a new folder.")

    if not os.path.lexists(folder):
        return
    if not folder.is_dir() or folder.resolve() != root.resolve() / component.name:
        raise refusal("is a link or a file, not a folder of its own")
    models = [path for path in entries(folder) if path.suffix.lower() in SUFFIXES]
    others = [path.name for path in models if not component.is_any_version(path)]
    if others:
        raise refusal(f"holds other models ({first_few(others, 2)})")
    if (folder / UNFINISHED).exists():  # a stopped save of ours, which may have moved the config away
        return
    if models and not (folder / CONFIG).exists():
        raise refusal(f"holds {models[0].name} with no {CONFIG} and is not a diffusers component")
    if _is_another_kind(models, component):
        raise refusal("holds another kind of model")


def _is_another_kind(models: list[Path], component: Component) -> bool:
    """True if the component shares fewer than half of the name patterns of the weights that it would replace."""
    old_patterns: set[str] = set()
    for path in models:
        if component.is_weights(path):
            with suppress(WeightloomError):  # a damaged one may be just what the user wants replaced
                old_patterns |= _name_patterns(open_container(path).weights)
    if not old_patterns:
        return False
    shared = old_patterns & _name_patterns(component.tensor_names)
    return len(shared) * 2 < len(old_patterns)


def _refuse_if_in_use(path: Path) -> None:
    """Refuse a file that could not be replaced because it is open or read-only. Only Windows has that limit."""
    if sys.platform != "win32":
        return
    import _winapi

    def open_exclusively() -> None:
        no_sharing = 0
        handle = _winapi.CreateFile(str(path), _winapi.GENERIC_WRITE, no_sharing, 0, _winapi.OPEN_EXISTING, 0, 0)
        _winapi.CloseHandle(handle)

    try:
        staging.retry_while_locked(open_exclusively, seconds=_SHORT_PATIENCE_SECONDS)
    except OSError as error:
        if error.errno == errno.EACCES:
            if error.winerror == _WINDOWS_ACCESS_DENIED:
                cause = "read-only"
            else:
                cause = "open in another program, such as ComfyUI"
            raise WeightloomError(
                f"{path.name} is {cause}, so Windows will not let it be replaced. Free it, or choose another name."
            ) from error


def remove_source(file: SourceFile, is_as_copied: bool, report: Report) -> bool:
    """Delete a file that was wholly copied into a verified output. Return True if it was deleted, or else report why.

    `is_as_copied` says that the file's hash is still the one that it had when it was copied.
    """
    if hub.holds(file.path):
        report.note("Files in the Hugging Face cache were left in place.")
    elif not is_as_copied or file.changed():
        report.warn(f"{file.name} changed during the job, so it was not removed.")
    else:
        try:
            staging.retry_while_locked(file.path.unlink, seconds=_SHORT_PATIENCE_SECONDS)
            return True
        except OSError as error:
            report.warn(f"{file.name} could not be removed ({error.strerror}). Delete it by hand.")
    return False
