"""The LoRA nodes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..loaders.core.errors import WeightloomError
from ..loaders.core.report import Report
from ..loaders.core.wording import counted
from ..loaders.families.anima import DEPTHS
from ..loaders.families.blocks import parse_weights
from ..loaders.files.shards import Tensors
from ..loaders.files.stored import SourceChangedError
from ..loaders.host.catalog import dropdowns
from ..loaders.host.catalog.dropdowns import ListedFile
from ..loaders.host.catalog.lora_rows import Row, read_rows
from ..loaders.host.catalog.lora_stack import (
    LoraName,
    loras_with_steps,
    our_settings_in,
    tags_of,
    trigger_words_of,
    warn_of_repeats,
)
from ..loaders.host.catalog.lora_tags import TaggedFiles, find_lora, hashes_of, library
from ..loaders.host.execution import progress_bar
from ..loaders.host.graph import is_used
from ..loaders.host.loading.stock_advice import with_stock_advice
from ..loaders.host.lora.applying import ON_QUANTISED, apply_in_graph
from ..loaders.jobs.inspection import inspect
from ..loaders.lora.named_loras import NamedLora, find_named
from ..loaders.lora.plan import open_lora
from ..loaders.recipe.lora import Lora
from ..loaders.recipe.steps import ALL_STEPS, LAST_STEP, StepRange
from .common import LoraStack, Node, allow_unmatched_input, is_chosen

_TEXT_OUTPUTS = ("trigger_words", "text", "tags", "hashes")
_TAGGED = TaggedFiles()


def _strength_input(name: str, part: str) -> Any:
    tooltip = f"How strongly to change the {part}. 1 is as trained; it may be negative."
    return io.Float.Input(name, default=1.0, min=-100.0, max=100.0, step=0.01, tooltip=tooltip)


def _denoising_input(name: str, default: float, tooltip: str) -> Any:
    return io.Float.Input(
        name, default=default, min=0.0, max=1.0, step=0.01, optional=True, advanced=True, tooltip=tooltip
    )


def _step_input(name: str, default: int, tooltip: str) -> Any:
    return io.Int.Input(name, default=default, min=0, max=LAST_STEP, optional=True, advanced=True, tooltip=tooltip)


def _range_in(inputs: Mapping[str, Any]) -> StepRange:
    """The range that a node is set to. While a job is checked, an edge that comes through a link is None."""
    return StepRange(**{name: inputs[name] for name in StepRange._fields if inputs.get(name) is not None})


def _as_listed(name: str) -> ListedFile:
    with suppress(WeightloomError):  # which the node's check says
        name = find_lora(name).name
    return ListedFile("lora", name)


class _Stacker(Node):
    """A node that adds LoRAs to a stack."""

    @classmethod
    def stack_settings(cls, inputs: Mapping[str, Any], outputs: Sequence[Any]) -> dict[str, list[str]]:
        return {"gave": our_settings_in(outputs[0][len(inputs.get("lora_stack") or ()) :])}


def _earlier_stack_input() -> Any:
    return LoraStack.Input("lora_stack", optional=True, tooltip="LoRAs that come first, from this or another pack.")


class WeightloomLoraStack(_Stacker):
    ID = "WeightloomLoraStack"
    TITLE = "LoRA Stack"
    ABOUT = "Add one LoRA to a stack. For several, the LoRAs node takes less room."
    ALIASES = ("lora", "load lora", "lora loader", "lycoris", "lokr", "loha", "dora", "block weights")
    OUTPUTS = (LoraStack,)
    FILES = {"lora_name": "lora"}

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            cls.file_input(
                "lora_name",
                "Your LoRA. LoHa, LoKr, DoRA and the other kinds that ComfyUI knows work too.",
                first="None",
            ),
            _strength_input("strength_model", "diffusion model"),
            _strength_input("strength_clip", "text encoder"),
            _earlier_stack_input(),
            io.String.Input(
                "block_weights",
                default="",
                optional=True,
                tooltip="Weaken or boost some blocks: 0-9=0.5, 27=0 halves the first ten, and turns off block 27.",
            ),
            io.Combo.Input(
                "depth",
                options=["auto", *map(str, DEPTHS)],
                default="auto",
                optional=True,
                advanced=True,
                tooltip="How many blocks the Anima that it was trained on had. Change it only if auto is wrong.",
            ),
            allow_unmatched_input(),
            _denoising_input(
                "start", 0.0, "Where in the denoising it starts to act, from 0 to 1, as start_percent counts."
            ),
            _denoising_input(
                "end", 1.0, "Where it stops. Below 1 it shapes the picture, and leaves the details alone."
            ),
            _step_input("start_at_step", 0, "In place of start and end: how many of each sampler's steps it sits out."),
            _step_input("end_at_step", LAST_STEP, "After how many steps it stops. With 2, it acts in the first two."),
        ]

    @classmethod
    def validate_inputs(
        cls,
        lora_name: object,
        block_weights: object = None,
        start: float | None = None,
        end: float | None = None,
        start_at_step: int | None = None,
        end_at_step: int | None = None,
    ) -> bool | str:
        edges = {"start": start, "end": end, "start_at_step": start_at_step, "end_at_step": end_at_step}
        try:
            _range_in(edges).check(str(lora_name or "The LoRA"))
            if is_chosen(lora_name):
                find_lora(str(lora_name))
        except WeightloomError as error:
            return str(error)
        return cls.check(block_weights=block_weights)

    @classmethod
    def files(cls, inputs: Mapping[str, Any]) -> list[ListedFile]:
        return [_as_listed(file.name) for file in super().files(inputs)]

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        stack = list(inputs.get("lora_stack") or ())
        if not is_chosen(inputs["lora_name"]):
            report.summary = "No LoRA chosen"
            return [stack]
        name = name_with_options(inputs, _range_in(inputs)).found(report)
        inspection = inspect(dropdowns.resolve("lora", name))
        name.steps.check(name)
        parse_weights(name.block_weights, f"block weights of {inspection.name}")  # raises if they are malformed
        strength_model = inputs["strength_model"]
        strength_clip = inputs["strength_clip"]
        if strength_model or strength_clip:
            report.summary = f"{inspection.summary} · number {len(stack) + 1} in the stack"
        else:
            report.summary = f"{inspection.summary} · strength 0, so it does nothing"
        if name.steps != ALL_STEPS:
            report.summary += f" · {name.steps}"
        report.warnings += inspection.problems
        if inspection.lora and inspection.lora["trigger_words"]:
            report.note(f"Trigger words: {inspection.lora['trigger_words']}")
        added = [(name, strength_model, strength_clip)]
        warn_of_repeats(stack, added, report)
        return [stack + added]


def name_with_options(inputs: Mapping[str, Any], steps: StepRange = ALL_STEPS) -> LoraName:
    """The chosen LoRA's name, carrying the options that an entry of a stack has no other place for."""
    depth = str(inputs.get("depth"))
    return LoraName(
        inputs["lora_name"],
        block_weights=inputs.get("block_weights", ""),
        allow_unmatched=inputs.get("allow_unmatched", False),
        depth=int(depth) if re.fullmatch("[0-9]{1,4}", depth) else None,
        steps=steps,
    )


class WeightloomLoras(_Stacker):
    ID = "WeightloomLoras"
    TITLE = "LoRAs"
    ABOUT = "All your LoRAs in one node, one to a row. Give the stack to Apply LoRAs, a loader or a save node."
    ALIASES = (
        "lora",
        "multiple loras",
        "power lora loader",
        "lora stacker",
        "lora tags",
        "trigger words",
        "block weights",
    )
    HIDDEN = (io.Hidden.unique_id,)

    @classmethod
    def inputs(cls) -> list[Any]:
        about_text = "A prompt with tags such as <lora:name:0.8>, or a picture's whole text. Its LoRAs follow the rows."
        return [
            io.String.Input("loras", default="[]", tooltip="The rows. Through the API they are a JSON list."),
            _earlier_stack_input(),
            io.String.Input("text", optional=True, force_input=True, tooltip=about_text),
        ]

    @classmethod
    def outputs(cls) -> list[Any]:
        return [LoraStack.Output(), *(io.String.Output(display_name=name) for name in _TEXT_OUTPUTS)]

    @classmethod
    def validate_inputs(cls, loras: object) -> bool | str:
        return cls.check(loras=loras)

    @classmethod
    def files(cls, inputs: Mapping[str, Any]) -> list[ListedFile]:
        return [_as_listed(row.name) for row in read_rows(inputs.get("loras") or "") if row.on]

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        """A value that changes when a LoRA that is on or one of its sidecars does, or the hashes are first wanted."""
        tag_changes = _TAGGED.changes() if "text" in inputs else 0
        return f"{super().fingerprint_inputs(**inputs)} {tag_changes} {cls._wants_hashes()}"

    @classmethod
    def _wants_hashes(cls) -> bool:
        return is_used(cls.node_id(), 1 + _TEXT_OUTPUTS.index("hashes"))

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        named = find_named(inputs.get("text") or "", library(), _read_on)
        rows = read_rows(inputs["loras"]) + [_row_of(lora, report) for lora in named.checked(report)]
        rows_on = [replace(row, name=row.name.found(report)) for row in rows if row.on]
        opened = _open_files(rows_on, report)
        earlier = list(inputs.get("lora_stack") or ())
        added = [(row.name, row.strength, row.strength_clip) for row in rows_on]
        warn_of_repeats(earlier, added, report)
        stack = earlier + added

        words = trigger_words_of(stack, opened, report)
        if rows:
            report.summary = f"{len(rows_on)} of {counted(len(rows), 'LoRA')} on"
        else:
            report.summary = "No LoRA chosen"
        if words:
            report.note(f"Trigger words: {words}")
        tags = tags_of(stack)
        hashes = hashes_of([one.lora for one in loras_with_steps(stack, Report())]) if cls._wants_hashes() else ""
        return [stack, words, named.prompt, tags, hashes]


def _read_on(done: int, total: int) -> bool:
    """A run reads as many files as it takes to find a hash. It shows how far it is, and can be cancelled."""
    progress_bar()(done, total)
    return True


def _row_of(lora: NamedLora, report: Report) -> Row:
    _TAGGED.note(lora.listed)
    report.read.append(dropdowns.resolve("lora", lora.listed))
    tag = lora.tag
    name = LoraName(lora.listed, block_weights=tag.block_weights, steps=tag.steps, depth=tag.depth)
    return Row(name, True, tag.strength, tag.strength_clip)


def _open_files(rows: Sequence[Row], report: Report) -> dict[str, Tensors]:
    """Read each row's header, by its name, and refuse a file that is no LoRA."""
    opened: dict[str, Tensors] = {}
    for row in rows:
        path = dropdowns.resolve("lora", row.name)
        with with_stock_advice(path):
            opened[row.name] = open_lora(Lora(path))
        if row.strength == row.strength_clip == 0:
            report.note(f"{row.name} has strength 0, so it does nothing.")
    return opened


class Applier(Node):
    """A node that puts a stack on a live model."""

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        """A value that changes once a job has met a changed source, which another pack's stack would not notice."""
        return str(SourceChangedError.count)


class WeightloomApplyLoras(Applier):
    ID = "WeightloomApplyLoras"
    TITLE = "Apply LoRAs"
    ABOUT = "Put LoRAs on a model and its text encoder. Changing a strength does not load the model again."
    ALIASES = ("lora", "apply lora stack", "lora loader", "bypass lora")
    OUTPUTS = (io.Model, io.Clip)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            io.Model.Input("model", tooltip="From a Weightloom loader, or a stock one."),
            LoraStack.Input("lora_stack", tooltip="From the LoRAs node, or from another pack."),
            io.Clip.Input("clip", optional=True, tooltip="For LoRAs that change the text encoder too."),
            io.Combo.Input(
                "on_quantised",
                options=list(ON_QUANTISED),
                default=ON_QUANTISED[0],
                optional=True,
                advanced=True,
                tooltip="For FP8 and smaller models. keep_beside is accurate. merge is faster, but can lose detail.",
            ),
            allow_unmatched_input(),
            io.Float.Input(
                "strength",
                default=1.0,
                min=-100.0,
                max=100.0,
                step=0.01,
                optional=True,
                tooltip="Multiplies every LoRA's strength. Lower it for a gentler hires pass from the same list.",
            ),
        ]

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        allow_unmatched, strength = inputs.get("allow_unmatched", False), inputs.get("strength", 1.0)
        loras = loras_with_steps(inputs["lora_stack"], report, allow_unmatched=allow_unmatched, strength=strength)
        on_quantised = inputs.get("on_quantised", ON_QUANTISED[0])
        outputs = apply_in_graph(inputs["model"], inputs.get("clip"), loras, on_quantised, report)
        if strength != 1:
            report.summary += f" · strengths times {strength:g}"
        return outputs
