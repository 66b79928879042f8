"""What a node asks to have saved where, and the one way that such a save starts and ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ...core.report import Chart, Report
from ...core.version import VERSION
from ...files.cache import recall, remember
from ...files.receipts import Receipt, find_receipt
from ...recipe.model_card import THUMBNAIL_FIELD
from ...sinks.account import Account
from ...sinks.options import SaveOptions
from ...sinks.save_job import AskHost, SaveJob, start_save
from ..api import host
from ..execution import compute_device, free_gpu_memory, progress_bar
from .filename_prefix import PRECISION_FIELD, new_output, read_prefix
from .identity import Identity
from .workflow import Embedded

NOT_SAVED = "Not saved. Press Save to keep it."


def _name_key(filename_prefix: str) -> object:
    return [host("folder_paths:get_output_directory")(), read_prefix(filename_prefix)]


def has_been_used(filename_prefix: str) -> bool:
    """Whether anything has been saved under this name. If not, no model need be loaded to know that it is not saved."""
    return bool(recall("names", _name_key(filename_prefix)))


@dataclass(frozen=True)
class SaveKey:
    """All that a saved file depends on. Saves with equal keys would write the same file in the same place."""

    contents: Identity
    place: object
    always_numbered: bool
    card: list[tuple[str, str]]
    keep_training: bool
    has_workflow: bool
    thumbnail: str
    workflow: str
    version: str = VERSION

    @property
    def of_the_model(self) -> SaveKey:
        """The key without what changes from run to run, and is not worth gigabytes each time."""
        return replace(self, thumbnail="any", workflow="any")


@dataclass(frozen=True)
class SaveRequest:
    """The inputs that every node which writes a file has, and the node's report."""

    filename_prefix: str
    options: SaveOptions
    report: Report
    always_numbered: bool = True
    is_pressed: bool = False
    """Whether it was asked for with the Save button, and not by a plain run."""
    workflow: Embedded = field(default_factory=Embedded)
    only_looks: bool = False
    """Whether it is only to say if the model has been saved, and write nothing."""
    descriptions: list[str] = field(default_factory=list)
    """Of the files that its jobs have written."""

    def once(self, contents: Identity, write: Callable[[], None]) -> None:
        """Call `write`, unless the same contents were saved with the same options and their files are still there."""
        if contents is None and self.only_looks:
            self.report.summary = "Another pack's change hides whether this model is saved. Press Save to keep it."
            return
        if contents is None:
            write()
            self.report.note("Another pack's change to this model cannot be compared, so each run saves it again.")
            return
        key = self._key(contents)
        receipt = find_receipt(key)
        if receipt is None and not self.is_pressed:
            receipt = find_receipt(key.of_the_model)
            if receipt:
                self._warn_of_what_is_new(key, receipt)
        if receipt:
            self._report_again(receipt)
            return
        if self.only_looks:
            self.report.summary = NOT_SAVED
            return

        write()
        self.report.thumbnail = key.thumbnail
        remember("names", _name_key(self.filename_prefix), True)
        details = {"descriptions": self.descriptions, "report": asdict(self.report)}
        receipt = Receipt.of(self.report.written, details | {"thumbnail": key.thumbnail, "workflow": key.workflow})
        receipt.store(key)
        receipt.store(key.of_the_model)

    def _key(self, contents: Identity) -> SaveKey:
        card = dict(self.options.card)
        thumbnail = card.pop(THUMBNAIL_FIELD, "")
        return SaveKey(
            contents=contents,
            place=_name_key(self.filename_prefix),
            always_numbered=self.always_numbered,
            card=sorted(card.items()),
            keep_training=self.options.keep_training,
            has_workflow=bool(self.workflow.fields),
            thumbnail=thumbnail,
            workflow=self.workflow.contents,
        )

    def _warn_of_what_is_new(self, key: SaveKey, receipt: Receipt) -> None:
        for part in ("thumbnail", "workflow"):
            if getattr(key, part) != receipt.details[part]:
                self.report.warn(
                    f"The {part} is new, and that file has the old one. Press Save to write a file with the new one."
                )

    def _report_again(self, receipt: Receipt) -> None:
        earlier = receipt.details["report"]
        self.report.summary = "; ".join(f"Already saved as {one}" for one in receipt.details["descriptions"])
        self.report.notes = list(dict.fromkeys([*earlier["notes"], *self.report.notes]))
        self.report.warnings = list(dict.fromkeys([*self.report.warnings, *earlier["warnings"]]))
        self.report.charts = [Chart(**chart) for chart in earlier["charts"]]
        self.report.written = [Path(path) for path in receipt.files]
        self.report.thumbnail = receipt.details["thumbnail"]
        self.report.already_saved = True

    @contextmanager
    def start(
        self, folder: str, suffix: str, precision: str, ask_host: AskHost | None, shared_account: Account | None = None
    ) -> Iterator[SaveJob]:
        """Yield a job that writes under a new name in this part of the output folder, on the host's GPU."""
        prefix = self.filename_prefix.replace(PRECISION_FIELD, precision)
        output = new_output(prefix, folder, suffix, always_numbered=self.always_numbered)
        options = replace(
            self.options,
            workflow=self.workflow.fields,
            is_release=not self.always_numbered,
            device=compute_device(),
            free_memory=free_gpu_memory,
            progress=progress_bar(),
        )
        with start_save(output, options, self.report, ask_host, shared_account) as job:
            yield job
        self.descriptions.append(job.description)
        self.report.summary = "; ".join(f"Saved {one}" for one in self.descriptions)
        if self.workflow.titles:
            self.report.note(f"Its workflow has only the nodes that lead to it: {', '.join(self.workflow.titles)}.")
        place = job.path.relative_to(host("folder_paths:get_output_directory")())
        self.report.notes.insert(0, f"In the output folder: {place.as_posix()}")
