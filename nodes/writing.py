"""What the nodes that write a file share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from comfy_api.latest import io

from ..loaders.core.errors import WeightloomError
from ..loaders.core.report import Report
from ..loaders.host.graph import running_node_id
from ..loaders.host.saving.request import NOT_SAVED, SaveRequest, has_been_used
from ..loaders.host.saving.workflow import Embedded, embedded_workflow
from ..loaders.recipe.model_card import THUMBNAIL_FIELD, read_card, thumbnail_without_text
from ..loaders.sinks.options import SaveOptions
from .common import Node, for_artists
from .model_card import Card

SAVE_WHEN = "save_when"
EVERY_RUN = "every run"
WHEN_PRESSED = "I press Save"
NOW = "now"
"""What the Save button sends as save_when. It is no choice in the list."""
_ALWAYS = "always"
_IF_TAKEN = "if taken"
_RUNS = itertools.count()
_LIVE_TYPES = ("MODEL", "CLIP", "VAE")


class Writer(Node):
    """The base of every node that writes a file. A subclass gives `own_inputs` and `write`."""

    ALWAYS_RUNS = True

    @classmethod
    def own_inputs(cls) -> list[Any]:
        raise NotImplementedError

    @classmethod
    def write(cls, request: SaveRequest, inputs: dict[str, Any]) -> None:
        raise NotImplementedError

    @classmethod
    def inputs(cls) -> list[Any]:
        inputs = cls.own_inputs()
        for one in inputs:
            if one.io_type in _LIVE_TYPES:  # so that a run which writes nothing loads nothing for it
                one.lazy = True
        save_when = io.Combo.Input(
            SAVE_WHEN,
            options=[EVERY_RUN, WHEN_PRESSED],
            default=EVERY_RUN,
            optional=True,
            advanced=True,
            tooltip="With I press Save, a run writes nothing, so you can try settings and save only the best.",
        )
        add_number = io.Combo.Input(
            "add_number",
            options=[_ALWAYS, _IF_TAKEN],
            default=_ALWAYS,
            optional=True,
            advanced=True,
            tooltip="With if taken, the file gets just the name that you typed, unless a file has it already.",
        )
        return [*inputs, save_when, add_number]

    @classmethod
    def check_lazy_status(cls, **inputs: Any) -> list[str]:
        """Return the inputs that the host has yet to make, or none if the model is not needed."""
        with for_artists():
            return list(inputs) if cls._needs_the_model(inputs) else []

    @classmethod
    def _needs_the_model(cls, inputs: dict[str, Any]) -> bool:
        return inputs.get(SAVE_WHEN) != WHEN_PRESSED or has_been_used(inputs["filename_prefix"])

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        if inputs.get(SAVE_WHEN) != WHEN_PRESSED:
            cls.write(cls._request(inputs, report), inputs)
            return []
        found = Report()
        if cls._needs_the_model(inputs):
            with suppress(WeightloomError):  # what cannot be saved is not, and Save will say why
                cls.write(cls._request(inputs, found), inputs)
        if found.already_saved:
            vars(report).update(vars(found))
        else:
            report.summary = found.summary or NOT_SAVED
        return []

    @classmethod
    def _request(cls, inputs: dict[str, Any], report: Report) -> SaveRequest:
        card = _checked_card(inputs.get("card") or {})
        return SaveRequest(
            inputs["filename_prefix"],
            SaveOptions(card=card, keep_training=inputs.get("keep_training", False)),
            report,
            always_numbered=inputs.get("add_number", _ALWAYS) == _ALWAYS,
            is_pressed=inputs.get(SAVE_WHEN) == NOW,
            only_looks=inputs.get(SAVE_WHEN) == WHEN_PRESSED,
            workflow=cls._workflow() if inputs.get("embed_workflow") else Embedded(),
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: object, save_when: object = None) -> bool | str:
        return cls.check(filename_prefix=filename_prefix, save_when=save_when)

    @classmethod
    def check(cls, **values: object) -> bool | str:
        if values.get(SAVE_WHEN) not in (None, EVERY_RUN, WHEN_PRESSED, NOW):
            return f"{str(values[SAVE_WHEN])[:40]!r} is no choice for save_when. Choose {EVERY_RUN} or {WHEN_PRESSED}."
        return super().check(**values)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        """A new value each time, since the node itself tells whether its file is still there."""
        return str(next(_RUNS))

    @classmethod
    def prefix_input(cls, default: str) -> Any:
        tooltip = "A name, or folder/name, in the output folder. Nothing is ever overwritten."
        tooltip += " %date:yyyy-MM-dd% is today's date, and %precision% the precision."
        return io.String.Input("filename_prefix", default=default, tooltip=tooltip)

    @classmethod
    def workflow_input(cls) -> Any:
        tooltip = "Store the nodes that lead to this one in the file, with their settings, for anyone to read."
        return io.Boolean.Input("embed_workflow", default=False, optional=True, advanced=True, tooltip=tooltip)

    @classmethod
    def keep_training_input(cls) -> Any:
        tooltip = (
            "Keep what the trainer recorded, such as folders and captions. Leave it off for a file that you share."
        )
        return io.Boolean.Input("keep_training", default=False, optional=True, advanced=True, tooltip=tooltip)

    @classmethod
    def card_input(cls) -> Any:
        return Card.Input("card", optional=True, tooltip="Your title, name and picture for the file, from Model Card.")

    @classmethod
    def _workflow(cls) -> Embedded:
        node_id = running_node_id()
        if node_id is None:
            return Embedded()
        prompt = dict(cls.hidden.prompt)
        inputs = prompt[node_id]["inputs"]
        if SAVE_WHEN in inputs:  # Save sends what is no choice in the list, and a run must give the same workflow
            prompt[node_id] = {**prompt[node_id], "inputs": {**inputs, SAVE_WHEN: EVERY_RUN}}
        return embedded_workflow(prompt, (cls.hidden.extra_pnginfo or {}).get("workflow"), node_id)


def _checked_card(card: dict[str, Any]) -> dict[str, str]:
    """Check a model card again, since any pack can make one. Its thumbnail must be data by now, and never a path."""
    checked = read_card({key: value for key, value in card.items() if "thumbnail" not in key.lower()})
    thumbnail = thumbnail_without_text(str(card.get(THUMBNAIL_FIELD, "")))
    if thumbnail:
        checked[THUMBNAIL_FIELD] = thumbnail
    return checked
