"""What the nodes share: their base class and the inputs that several of them have."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from comfy_api.latest import io

from ..loaders.core.errors import WeightloomError
from ..loaders.core.hints import without_hints
from ..loaders.core.report import Report
from ..loaders.core.requirements import requirements_named
from ..loaders.families.base import Family
from ..loaders.families.blocks import parse_weights
from ..loaders.host.api import explained
from ..loaders.host.catalog import dropdowns
from ..loaders.host.catalog.dropdowns import ListedFile
from ..loaders.host.catalog.lora_rows import check_rows
from ..loaders.host.catalog.lora_stack import our_settings_in
from ..loaders.host.catalog.watching import watch
from ..loaders.host.compare.measuring import note_warnings
from ..loaders.host.graph import is_for_a_job, was_queued_in_browser
from ..loaders.host.saving.filename_prefix import read_prefix
from ..loaders.merge.methods import read_shares
from ..loaders.quant.precision import PRECISIONS, RUNNABLE, Precision

LoraStack = io.Custom("LORA_STACK")
FROM_THE_MODEL = "from the model file"
_TEXT_CHECKS: dict[str, Callable[[str], object]] = {
    "filename_prefix": read_prefix,
    "block_weights": partial(parse_weights, what="block weights"),
    "block_ratios": partial(parse_weights, what="block ratios"),
    "weights": read_shares,
    "loras": check_rows,
}


class Node(io.ComfyNode):  # type: ignore[misc]
    """The base of every node. A subclass fills in the names below, and gives `inputs` and `run`."""

    ID: ClassVar[str]
    TITLE: ClassVar[str]
    ABOUT: ClassVar[str]
    ALIASES: ClassVar[tuple[str, ...]]
    OUTPUTS: ClassVar[tuple[Any, ...]] = ()
    FILES: ClassVar[dict[str, str]] = {}
    """For each file input, the drop-down list that it chooses from."""
    LOADS: ClassVar[tuple[Family, ...]] = ()
    """The families that a loader takes."""
    ALWAYS_RUNS: ClassVar[bool] = False
    """Whether it is an output node, which runs with nothing connected after it."""
    HIDDEN: ClassVar[tuple[Any, ...]] = ()

    @classmethod
    def inputs(cls) -> list[Any]:
        """Return the schema's inputs. Saved workflows depend on their order, so a new one goes last."""
        raise NotImplementedError

    @classmethod
    def outputs(cls) -> list[Any]:
        """Return the schema's outputs. A node whose outputs have names of their own overrides it."""
        return [kind.Output() for kind in cls.OUTPUTS]

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        """Do the node's work, and return its outputs."""
        raise NotImplementedError

    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id=cls.ID,
            display_name=f"{cls.TITLE} (Weightloom)",
            category="weightloom",
            description=cls.ABOUT,
            search_aliases=list(cls.ALIASES),
            inputs=cls.inputs(),
            outputs=cls.outputs(),
            hidden=list(cls.HIDDEN),
            is_output_node=cls.ALWAYS_RUNS,
            has_intermediate_output=not cls.ALWAYS_RUNS,  # so that a cached run still sends the report
        )

    @classmethod
    def execute(cls, **inputs: Any) -> Any:
        report = Report()
        with for_artists():
            outputs = cls.run(report, **inputs)
        for warning in report.warnings:
            logging.getLogger("weightloom").warning(warning)
        note_warnings(report.warnings)
        files, others = cls.files(inputs), report.written or report.read
        token = watch(files, others) if files or others else ""
        return io.NodeOutput(*outputs, ui=shown(report, watch=token, **cls.stack_settings(inputs, outputs)))

    @classmethod
    def stack_settings(cls, inputs: Mapping[str, Any], outputs: Sequence[Any]) -> dict[str, list[str]]:
        """Return the ranges and block weights that it took from a stack, or gave to one.

        After a run, the browser warns of any that were given and not taken.
        """
        return {"took": our_settings_in(inputs.get("lora_stack"))}

    @classmethod
    def files(cls, inputs: Mapping[str, Any]) -> list[ListedFile]:
        """Return the files that are chosen in the node."""
        chosen = [name for name in cls.FILES if is_chosen(inputs.get(name))]
        return [ListedFile(cls.FILES[name], inputs[name]) for name in chosen]

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        """Return text that changes when a chosen file does, so that the host runs the node again."""
        return ",".join(dropdowns.fingerprint(*file) for file in cls.files(inputs))

    @classmethod
    def node_id(cls) -> str | None:
        """Return the node's id in the running workflow, if it asks for that in HIDDEN."""
        return cls.hidden.unique_id if cls.hidden else None

    @classmethod
    def file_input(cls, name: str, tooltip: str, first: str | None = None) -> Any:
        """Return a drop-down of files. `first` is an entry to put above them."""
        # The host asks several times for each node of a job. The node looks for its own file then, and needs no list.
        options = dropdowns.names_on(cls.FILES[name], first, may_be_old=is_for_a_job())
        return io.Combo.Input(name, options=options, tooltip=tooltip)

    @classmethod
    def path(cls, name: str, inputs: dict[str, Any]) -> Path:
        """Return the file that is chosen in this input."""
        return dropdowns.resolve(cls.FILES[name], inputs[name])

    @classmethod
    def adapter_path(cls, inputs: dict[str, Any]) -> Path | None:
        return cls.path("llm_adapter_name", inputs) if is_chosen(inputs.get("llm_adapter_name")) else None

    @classmethod
    def check(cls, **values: object) -> bool | str:
        """Check inputs when a job is queued: return True, or what is wrong. A linked input is None here.

        For a file it stands in for the host's check, which would refuse a folder, an index or another shard.
        """
        try:
            for name, value in values.items():
                if name in cls.FILES and is_chosen(value):
                    cls.path(name, values)
                elif name in _TEXT_CHECKS and isinstance(value, str):
                    _TEXT_CHECKS[name](value)
        except WeightloomError as error:
            return str(error)
        return True


@contextmanager
def for_artists() -> Iterator[None]:
    """Word whatever is reported or refused meanwhile for someone who has only nodes."""
    with without_hints(), explained(), requirements_named():
        yield


def shown(report: Report, **for_browser: object) -> dict[str, Any]:
    """Return a report as a node's UI output."""
    fields: object = report.as_dict()
    if was_queued_in_browser():  # whose Assets panel counts every object in a node's output as a file
        fields = json.dumps({**report.as_dict(), **for_browser})
    return {"weightloom": [fields], "text": [str(report)]}


def is_chosen(value: object) -> bool:
    """Whether a drop-down's value names a file."""
    return isinstance(value, str) and value not in (FROM_THE_MODEL, "None", "none", "")


def vae_precision_input() -> Any:
    tooltip = "Only bf16, fp16 and fp32 change a VAE. The smaller ones would spoil it, so they save it as keep does."
    return io.Combo.Input("precision", options=list(PRECISIONS), default="keep", tooltip=tooltip)


def precision_input(*, saves: bool = False) -> Any:
    about = "Leave it on keep unless you need a smaller model. int8_convrot is half the size of bf16, and loses little."
    options = list(RUNNABLE)
    if saves:
        options = list(PRECISIONS)
        about += " Those that start with q make a GGUF file, for small GPUs."
    return io.Combo.Input("precision", options=options, default="keep", tooltip=about)


def lora_stack_input() -> Any:
    return LoraStack.Input(
        "lora_stack", optional=True, tooltip="LoRAs to bake in, from the LoRAs node or another pack."
    )


def adapter_input() -> Any:
    return io.Combo.Input(
        "llm_adapter_name",
        options=dropdowns.names_on("adapter", FROM_THE_MODEL, may_be_old=is_for_a_job()),
        default=FROM_THE_MODEL,
        advanced=True,
        optional=True,
        tooltip="Only for an Anima that lacks its LLM adapter: choose a complete Anima file to take that from.",
    )


def allow_unmatched_input() -> Any:
    tooltip = "Use a LoRA even if some of its layers have no place in the model. You get a warning."
    return io.Boolean.Input("allow_unmatched", default=False, optional=True, advanced=True, tooltip=tooltip)


def quantising_inputs() -> list[Any]:
    return [
        io.String.Input(
            "keep_layers",
            default="",
            optional=True,
            advanced=True,
            tooltip="Parts to leave at full quality when the rest is made smaller, such as 0, 26-27, cross_attn.",
        ),
        io.Boolean.Input(
            "convrot",
            default=False,
            optional=True,
            advanced=True,
            tooltip="Makes int8 the same as int8_convrot, which is more accurate.",
        ),
    ]


def fast_fp8_input() -> Any:
    tooltip = "With fp8_scaled, lets an RTX 40 or later use its FP8 hardware. That is less accurate."
    return io.Boolean.Input("fast_fp8", default=False, optional=True, advanced=True, tooltip=tooltip)


def chosen_precision(inputs: dict[str, Any]) -> Precision:
    return Precision(
        inputs.get("precision", "keep"),
        keep_layers=inputs.get("keep_layers", ""),
        convrot=inputs.get("convrot", False),
        fast_fp8=inputs.get("fast_fp8", False),
    )
