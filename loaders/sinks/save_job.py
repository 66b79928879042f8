"""The one path that every write takes: check the output, write under a hidden name, verify, and then publish."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..core.hints import hint
from ..core.report import Progress, Report
from ..core.weights import Stored
from ..files.container import Container
from ..files.editing import Changes, applied, edited_header
from ..files.formats import SAFETENSORS, Format, Gguf
from ..files.hashes import SourceHashes, civitai_note, sha256_of
from ..files.output import Component, Output
from ..files.staging import staged
from ..files.stored import Extent, SourceFile
from ..files.writer import UNKNOWN_HASH, Written, copy_file, write_file
from ..recipe.as_json import HashOf, Json, header_text, with_room_to_grow
from ..recipe.disclosure import what_it_tells
from ..recipe.metadata import KEEP_TRAINING, RECIPE_FIELD, WORKFLOW_FIELDS
from ..recipe.model_card import THUMBNAIL_FIELD, with_card
from ..recipe.privacy import Shareable, shareable
from ..recipe.tree import Provenance
from .account import Account, report_trimmed
from .options import SaveOptions

AskHost = Callable[[Path, Report], str]
"""Has ComfyUI look at a written file, reports whatever is amiss, and returns one of these verdicts."""
VERIFIED = "verified"
READ_BACK = "read back"
"""The bytes are right, and ComfyUI was not asked about the rest, or had no way to judge it."""
OWN_SIZE = "read back; its size needs Weightloom's loader"
MISREAD = "not right for ComfyUI's own nodes"


@dataclass(frozen=True)
class Header:
    """What a sink puts into each file's header. Both are asked for again once the weights have been read."""

    inherited: Callable[[], Mapping[str, str]]
    """Gives the fields that are carried over from the sources."""
    recipe: Callable[[HashOf], Json]
    """Gives the recipe's JSON."""
    keeps_unknown: bool = False
    """Whether it is a model with no loader here, which may need fields that we do not know."""


@dataclass(frozen=True)
class Original:
    """The file that a rebuild is to be the same as, whatever its sources are called now."""

    recipe: Json
    metadata: Mapping[str, str] | None
    """None if only its recipe is at hand."""
    check: Callable[[Iterable[SourceFile]], None]
    """Refuses sources that are not its own."""


class SaveJob:
    """One save, of one file or one folder. A sink calls `check_sources`, and then `write_file` inside `staging`.

    A rebuild gives its `original`. Jobs that divide one input among them have a `shared_account`, whose owner
    reports on it after the last.
    """

    def __init__(
        self,
        output: Output,
        options: SaveOptions,
        report: Report,
        hashes: SourceHashes,
        ask_host: AskHost | None = None,
        *,
        original: Original | None = None,
        shared_account: Account | None = None,
    ) -> None:
        self.output = output
        self.options = options
        self.report = report
        self.hashes = hashes
        self.original = original
        self.path = output.path
        """Where the result is, once it is published. Another save may have taken the first name meanwhile."""
        self.description = ""
        """The published result's name, what it is, and its verdict."""
        self.account = shared_account or Account()
        self._owns_account = shared_account is None
        self._ask_host = ask_host
        self._fields: Mapping[str, str] = {}
        """The header of the last file that was written."""
        self._sha256 = ""
        self._progress = options.progress
        self._done = 0
        self._total = 0

    def check_sources(self, files: Sequence[SourceFile], components: Sequence[Component] = ()) -> None:
        """Refuse an output that may not be written, and start hashing the files that will be read."""
        self.output.check(files, components)
        self.report.read += [file.path for file in files]
        self.hashes.start(files)
        if self.original:
            self.original.check(files)

    def protect(self, paths: Sequence[Path]) -> None:
        """Keep these files from being replaced, even if they will not be read."""
        self.output = replace(self.output, named=[*self.output.named, *paths])

    def expect(self, total: int, progress: Progress | None = None) -> None:
        """Say how many bytes `advance` will count. `progress` replaces the options' own, to show only part of a bar."""
        self._total = total
        self._progress = progress or self.options.progress

    def advance(self, size: int = 0) -> None:
        """Count bytes as done. This is also where a cancelled job stops."""
        self._done += size
        self._progress(self._done, self._total)

    @contextmanager
    def staging(self, size: int, components: Sequence[Component] = ()) -> Iterator[Path]:
        """Yield a hidden path for about `size` bytes, which is published if the block ends without an error."""
        with staged(self.output.path, size) as result:
            yield result.path
            # Civitai's hash takes a pass of its own, since the header comes first in the file and is written last.
            if (self.options.card or self.options.is_release) and not components:
                self._sha256 = sha256_of(SourceFile.at(result.path), on_block=lambda size: self.advance())
            self.advance()  # the last chance to cancel
            self.path = self.output.publish(result, self.report, components)
        self.report.written.append(self.path)

    def write_file(
        self, header: Header, path: Path, label: str, tensors: Mapping[str, Stored], kind: Format = SAFETENSORS
    ) -> Written:
        """Write one file and read it back. `label` is what messages call it."""
        written = write_file(path, label, tensors, partial(self.metadata, header), self.advance, kind)
        self._fields = self.metadata(header, final=True)
        self.account.add_file(tensors, self._fields)
        report_trimmed(self._inherited(header), self.report)
        return written

    def copy_file(self, source: Container, changes: Changes, path: Path) -> None:
        """Write a file's data again, under its header with these changes, and read it back."""
        data = Extent(source.file, source.data_start, source.file.size - source.data_start)
        kind = Gguf() if source.is_gguf else SAFETENSORS
        self.expect(data.length)
        copy_file(path, self.output.path.name, edited_header(source, changes), data, self.advance, kind)
        fields = {**source.metadata, **changes}
        self.account.add_file(source.weights, dict.fromkeys(fields, ""))  # the edit names what it was asked to remove
        self._fields = applied(source.metadata, changes)

    @property
    def holds_workflow(self) -> bool:
        return any(self._fields.get(key) for key in WORKFLOW_FIELDS)

    def summarise(self, facts: Sequence[str], verdict: str) -> None:
        """Give the report its first line, once the result is published."""
        parts = [self.path.name, *facts]
        if self.holds_workflow:
            parts.append("holds a workflow")
        self.description = " · ".join([*parts, verdict])
        self.report.summary = f"Saved {self.description}"

    def report_for_publishing(self) -> None:
        """Add to the finished report what matters to someone who is going to share the file."""
        told = what_it_tells(self._fields)
        if told:
            self.report.note(told)
        if self.holds_workflow:
            self.report.note(
                "Whoever has the file can read its workflow, with any prompts in it. "
                f"Edit File takes it out{hint('weightloom edit --remove workflow')}."
            )
        if self._sha256:
            self.report.note(civitai_note(self.path.name, self._sha256))

    def report_left_out(self, inputs: Iterable[Provenance]) -> None:
        """Name whatever these inputs hold and the output does not."""
        if self._owns_account:
            self.account.report_left_out(inputs, self.report)

    def verdict(self, path: Path) -> str:
        """Return the last words of the summary for a file that has been read back."""
        return self._ask_host(path, self.report) if self._ask_host else READ_BACK

    def metadata(self, header: Header, final: bool) -> dict[str, str]:
        """Return a file's header fields. Unless they are `final`, the sources' hashes are placeholders."""
        fields = {**self._inherited(header).fields, **self.options.workflow}
        recipe = header_text(self._recipe(header, final))
        if not final:
            recipe = with_room_to_grow(recipe)
        return {**with_card(fields, self.options.card), "format": "pt", RECIPE_FIELD: recipe}

    def _inherited(self, header: Header) -> Shareable:
        """Every new file's header passes through here."""
        keeps_training = self.options.keep_training
        if self.original and self.original.metadata is not None:  # which may have fields of its owner's own
            return shareable(self.original.metadata, keeps_unknown=True, keeps_training=keeps_training)
        return shareable(header.inherited(), keeps_unknown=header.keeps_unknown, keeps_training=keeps_training)

    def _recipe(self, header: Header, final: bool) -> Json:
        def hash_of(file: SourceFile) -> str:
            return self.hashes.result(file, self.advance) if final else UNKNOWN_HASH

        recipe = self.original.recipe if self.original else header.recipe(hash_of)
        if self.options.keep_training:
            recipe = {**recipe, KEEP_TRAINING: True}
        card = {key: value for key, value in self.options.card.items() if key != THUMBNAIL_FIELD}
        return {**recipe, "card": card} if card else recipe


@contextmanager
def start_save(
    output: Output,
    options: SaveOptions,
    report: Report | None = None,
    ask_host: AskHost | None = None,
    shared_account: Account | None = None,
) -> Iterator[SaveJob]:
    """Yield a job, and stop its background hashing afterwards. Only inside ComfyUI is there a host to ask."""
    with SourceHashes() as hashes:
        job = SaveJob(
            output, options, Report() if report is None else report, hashes, ask_host, shared_account=shared_account
        )
        yield job
        job.report_for_publishing()
